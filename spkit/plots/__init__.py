"""Table in, Figure out. None of this needs ranks, so `load_results` is enough to redraw a run's figures."""

from spkit.plots.curves import error, quality, sawtooth, time, tradeoff, volume
from spkit.plots.drawing import lines
from spkit.plots.grids import cheapest, experts, support, traffic
from spkit.plots.panels import Quantity
from spkit.plots.pictures import exchange, layouts, padding, tiles
from spkit.plots.sliders import attention_sliders, padding_sliders, planner_sliders
from spkit.plots.steps import planned, step_parts, step_parts_data
from spkit.plots.summary import overview
from spkit.plots.verdicts import cases, depth

__all__ = [
    "Quantity",
    "attention_sliders",
    "cases",
    "cheapest",
    "depth",
    "error",
    "exchange",
    "experts",
    "layouts",
    "lines",
    "overview",
    "padding",
    "padding_sliders",
    "planned",
    "planner_sliders",
    "quality",
    "sawtooth",
    "step_parts",
    "step_parts_data",
    "support",
    "tiles",
    "time",
    "tradeoff",
    "traffic",
    "volume",
]

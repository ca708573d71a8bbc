"""Sliders for S, P and the model, over predicted cost. They need no ranks, and under papermill they just sit there."""

from collections.abc import Callable
from functools import lru_cache
from html import escape
from typing import Any

from spkit.layout.chips import DTYPE_BYTES
from spkit.layout.padding import Padding
from spkit.layout.problem import Problem
from spkit.models import MODELS, PRESETS, Geometry
from spkit.planner.answer import answer_table
from spkit.planner.layer import HEADER, compare
from spkit.planner.question import answers, plan
from spkit.planner.work import PHASES
from spkit.plots.steps import planned
from spkit.text.display import bytes_text, html_table
from spkit.text.values import integer

_LENGTHS = sorted({*range(1, 18), *(2**n + odd for n in range(5, 21) for odd in (0, 1))})


def _sliders(model: Geometry, describe: Callable[[Geometry, int, int], str]) -> Any:
    import ipywidgets as widgets  # slow to load, and only notebooks want it

    models = {model.name: model, **PRESETS}
    choice = widgets.Dropdown(options=list(models), description="model")
    # A slider's own readout takes typing, and then ignores any value that is not one of its steps.
    slider = widgets.SelectionSlider(options=_LENGTHS, value=4097, description="S", readout=False)
    length = widgets.Text("4097", description="S =", continuous_update=False)  # a box for integers drops the k of 4k
    ranks, table = widgets.IntSlider(4, min=1, max=64, description="P"), widgets.HTML()
    widgets.dlink((slider, "value"), (length, "value"), str)

    def update() -> None:
        try:
            seq_len = integer("S", length.value)
            table.value = f"<p>S = {seq_len:,}</p>" + _spaced(describe(models[choice.value], seq_len, ranks.value))
        except ValueError as error:
            table.value = f"<p>{escape(str(error))}</p>"

    return _panel([choice, slider, length, ranks], [table], update)


def _panel(controls: list[Any], outputs: list[Any], update: Callable[[], None]) -> Any:
    """`update` sets the outputs, now and whenever a control changes."""
    import ipywidgets as widgets

    for control in controls:
        control.layout.width, control.style.description_width = "36em", "8em"
        control.observe(lambda change: update(), "value")
    update()
    return widgets.VBox([*controls, *outputs])


def _spaced(table: str) -> str:
    """A table that is too wide scrolls, since a browser would otherwise break its cells into single words."""
    cells = table.replace("text-align:left", "text-align:left; padding-right:1.5em; white-space:nowrap")
    return f"<div style='overflow-x:auto'>{cells}</div>"


def attention_sliders(model: Geometry, dtype: str = "float16") -> Any:
    def describe(model: Geometry, seq_len: int, world_size: int) -> str:
        caption = (
            f"Predicted, for one forward pass of non-causal attention: S = {seq_len:,}, P = {world_size}, "
            f"{model.heads}/{model.kv_heads} heads, {dtype}. {model.note}"
        )
        return html_table(caption, HEADER, compare(Problem.of(model, seq_len, world_size, dtype=dtype)))

    return _sliders(model, describe)


def padding_sliders(model: Geometry, dtype: str = "float16") -> Any:
    def describe(model: Geometry, seq_len: int, world_size: int) -> str:
        padding, row_bytes = Padding(seq_len, world_size), 2 * (world_size - 1) * model.hidden_size * DTYPE_BYTES[dtype]
        ways = {"all-reduce": seq_len, "reduce-scatter and all-gather": padding.padded_len}
        return html_table(
            f"Predicted, for one block: S = {seq_len:,}, P = {world_size}, "
            f"hidden size {model.hidden_size}, {dtype}, shards of {padding.shard_len} rows",
            ("collectives", "pad rows", "bytes", "over the all-reduce"),
            (
                (way, rows - seq_len, bytes_text(rows * row_bytes), f"{rows / seq_len:.3f}")
                for way, rows in ways.items()
            ),
        )

    return _sliders(model, describe)


def planner_sliders(model: Any, seq_len: Any, **options: Any) -> Any:
    """`spkit.plan`'s table and figure, starting from those arguments. A speed or a memory of 0 stands for unknown."""
    import ipywidgets as widgets

    start = answers(model, seq_len, **options)
    cluster, lengths = start[0].cluster, sorted({answer.work.seq_len for answer in start})
    models = {**MODELS, start[0].work.model.name: start[0].work.model}

    def slider(kind: Any, label: str, value: float | None, least: float, most: float) -> Any:
        most = max(most, value or 0)
        return kind(value or 0, min=least, max=most, step=1, description=label, continuous_update=False)

    controls = {
        "model": widgets.Dropdown(options=list(models), value=start[0].work.model.name, description="model"),
        "phase": widgets.Dropdown(options=PHASES, value=start[0].work.phase, description="phase"),
        "batch": slider(widgets.IntSlider, "B", start[0].work.batch, 1, 256),
        "servers": slider(widgets.IntSlider, "servers", cluster.servers, 1, 8),
        "cards": slider(widgets.IntSlider, "cards each", cluster.cards_per_server, 1, 16),
        "memory": slider(widgets.FloatSlider, "GiB a card", (cluster.memory_bytes or 0) / 2**30, 0, 192),
        "tflops": slider(widgets.FloatSlider, "TFLOP/s", cluster.tflops, 0, 1000),
        "within": slider(widgets.FloatSlider, "GB/s within", cluster.link_gb_s.get("within"), 0, 500),
        "between": slider(widgets.FloatSlider, "GB/s between", cluster.link_gb_s.get("between"), 0, 100),
    }
    length = widgets.SelectionSlider(options=lengths, description="S", readout=False, continuous_update=False)
    table, figure = widgets.HTML(), widgets.Image(format="png")

    def question(**set_to: Any) -> dict[str, Any]:
        links = (set_to["within"], set_to["between"]) if set_to["servers"] > 1 else (set_to["within"],)
        return options | {
            "model": models[set_to["model"]], "phase": set_to["phase"], "batch": set_to["batch"],
            "nodes": (set_to["servers"], set_to["cards"]), "memory": set_to["memory"] * 2**30 or None,
            "tflops": set_to["tflops"] or None, "link_gb_s": links if all(links) else None,
        }  # fmt: skip

    @lru_cache(maxsize=8)
    def picture(**set_to: Any) -> bytes:
        return planned(plan(seq_len=lengths, **question(**set_to)), size=(10, 7))._repr_png_()  # type: ignore[attr-defined]

    def update() -> None:
        set_to = {name: control.value for name, control in controls.items()}
        controls["between"].disabled = set_to["servers"] == 1
        try:
            answer = answers(seq_len=length.value, **question(**set_to))[0]
            words = "".join(f"<p>{escape(line)}</p>" for line in (answer.conclusion, *answer.notes))
            caption = f"{answer.heading}. TP × SP is P = {answer.cluster.cards}."
            table.value = _spaced(html_table(caption, *answer_table(answer))) + words
            figure.value = picture(**set_to)
        except ValueError as error:
            table.value, figure.value = f"<p>{escape(str(error))}</p>", b""

    return _panel([length, *controls.values()], [table, figure], update)

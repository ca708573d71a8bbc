"""Sliders for S, P and the model, over predicted cost. They need no ranks, and under papermill they just sit there."""

from collections.abc import Callable
from typing import Any

from spkit.layout.chips import DTYPE_BYTES
from spkit.layout.comparison import HEADER, compare
from spkit.layout.display import bytes_text, html_table
from spkit.layout.limits import MAX_SEQ_LEN
from spkit.layout.models import PRESETS, Geometry
from spkit.layout.padding import Padding
from spkit.layout.problem import Problem

_LENGTHS = sorted({*range(1, 18), *(2**n + odd for n in range(5, 21) for odd in (0, 1))})


def _sliders(model: Geometry, describe: Callable[[Geometry, int, int], str]) -> Any:
    import ipywidgets as widgets  # slow to load, and only notebooks want it

    models = {model.name: model, **PRESETS}
    choice = widgets.Dropdown(options=list(models), description="model")
    # A slider's own readout takes typing, and then ignores any value that is not one of its steps.
    slider = widgets.SelectionSlider(options=_LENGTHS, value=4097, description="S", readout=False)
    length = widgets.BoundedIntText(4097, min=1, max=MAX_SEQ_LEN, description="S =")
    ranks, table = widgets.IntSlider(4, min=1, max=64, description="P"), widgets.HTML()
    widgets.dlink((slider, "value"), (length, "value"))

    def update(_: object = None) -> None:
        html = describe(models[choice.value], length.value, ranks.value)
        table.value = html.replace("text-align:left", "text-align:left; padding-right:1.5em")

    controls = [choice, slider, length, ranks]
    for control in controls:
        control.layout.width = "36em"
        control.observe(update, "value")
    update()
    return widgets.VBox([*controls, table])


def attention_sliders(model: Geometry, dtype: str = "float16") -> Any:
    def describe(model: Geometry, seq_len: int, world_size: int) -> str:
        caption = (
            f"Predicted, for one forward pass of non-causal attention: {model.heads}/{model.kv_heads} heads, {dtype}"
        )
        return html_table(caption, HEADER, compare(Problem.of(model, seq_len, world_size, dtype=dtype)))

    return _sliders(model, describe)


def padding_sliders(model: Geometry, dtype: str = "float16") -> Any:
    def describe(model: Geometry, seq_len: int, world_size: int) -> str:
        padding, row_bytes = Padding(seq_len, world_size), 2 * (world_size - 1) * model.hidden_size * DTYPE_BYTES[dtype]
        ways = {"all-reduce": seq_len, "reduce-scatter and all-gather": padding.padded_len}
        return html_table(
            f"Predicted, for one block: hidden size {model.hidden_size}, {dtype}, shards of {padding.shard_len} rows",
            ("collectives", "pad rows", "bytes", "over the all-reduce"),
            (
                (way, rows - seq_len, bytes_text(rows * row_bytes), f"{rows / seq_len:.3f}")
                for way, rows in ways.items()
            ),
        )

    return _sliders(model, describe)

"""Error against depth: where in a module the sharded result parts from the unsharded one."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from spkit.plots.scales import log_axis
from spkit.plots.style import BLUE, GREEN, PINK, RED, TOLERANCE, canvas, legend, literal, styled

if TYPE_CHECKING:
    from spkit.checks.module import ModuleCheck

_MOST_LABELS = 60


@styled
def depth(verdicts: "ModuleCheck | Mapping[str, ModuleCheck]", seq_len: int | None = None, **page: Any) -> Figure:
    """Each submodule's output error in one verdict of `check_module`, or in several by their labels.

    By default it is at the longest length at which the first verdict's outputs are wrong, or else at its longest.
    """
    verdicts = verdicts if isinstance(verdicts, Mapping) else {"sharded": verdicts}
    first = next(iter(verdicts.values()))
    wrong = [failure.seq_len for failure in first.failures if failure.part == "output"]
    seq_len = seq_len or max(wrong, default=first.longest)
    curves = {
        label: verdict.table[(verdict.table.seq_len == seq_len) & (verdict.table.kind == "submodule")].set_index("name")
        for label, verdict in verdicts.items()
    }
    names = list(dict.fromkeys(name for rows in curves.values() for name in rows.index))
    size = (min(max(0.3 * len(names), 7.5), 16), 4.2)
    figure, panels = canvas("Error against depth, in each submodule's output", 1 if names else 0, size, **page)
    entries: dict[str, Any] = {}
    for axes in panels:
        errors = {label: rows.excess.astype(float).reindex(names) for label, rows in curves.items()}
        place = log_axis(axes, [*errors.values(), pd.Series([1.0])])
        axes.set_ylabel("worst error over its tolerance")
        for index, (label, verdict) in enumerate(verdicts.items()):
            colour = (BLUE, GREEN)[index % 2] if verdict.ok else (RED, PINK)[index % 2]
            heights = place(errors[label])
            entries[label] = {"marker": "o", "color": colour, "zorder": 9 - index}
            axes.plot(np.arange(len(names)), heights, **entries[label])
            blamed = [f.first_divergence for f in verdict.failures if f.seq_len == seq_len and f.part == "output"]
            for at in (names.index(name) for name in blamed if name in names):
                axes.axvspan(at - 0.3, at + 0.3, color=colour, alpha=0.15, linewidth=0)
                axes.text(at + 0.4, 0.5, "first divergence", color=colour, transform=axes.get_xaxis_transform())
        axes.axhline(1, **TOLERANCE)
        step = 1 + len(names) // _MOST_LABELS
        labels = [literal(name or "the whole module") for name in names[::step]]
        axes.set_xticks(range(0, len(names), step), labels, rotation=40, ha="right", rotation_mode="anchor")
        axes.set_xlabel("submodules, in the order in which they finish")
        axes.grid(True)
        axes.set_title(literal(f"S = {seq_len:,} · {first.setting}"))
    legend(panels, entries | {"tolerance": TOLERANCE})
    return figure

"""The figures of a check: the error in each of its cases, and in each submodule."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from spkit.plots.scales import log_axis
from spkit.plots.style import BLUE, GREEN, PINK, RED, TOLERANCE, canvas, entitle, legend, literal, styled, with_numbers

if TYPE_CHECKING:
    from spkit.checks.module_verdict import ModuleCheck
    from spkit.checks.verdict import Verdict

_MOST_LABELS = 60


@styled
def cases(verdicts: "Verdict | Mapping[str, Verdict]", **page: Any) -> Figure:
    """Each case's worst error against its length, with a panel for each verdict of `check` or `check_module`."""
    verdicts = verdicts if isinstance(verdicts, Mapping) else {"checked": verdicts}
    figure, panels = canvas("Error in each case of the check", len(verdicts), (5.5, 3.8), **page)
    styles: dict[str, Any] = {
        "ok": {"marker": "o", "color": BLUE, "linestyle": "none", "alpha": 0.5},
        "wrong": {"marker": "x", "color": RED, "linestyle": "none"},
    }
    errors = [verdict.cases.excess.astype(float) for verdict in verdicts.values()]
    for axes, (label, verdict) in zip(panels, verdicts.items()):
        place = log_axis(axes, [*errors, pd.Series([1.0])])
        for status, style in styles.items():
            rows = verdict.cases[verdict.cases.status == status]
            axes.plot(rows.seq_len, place(rows.excess.astype(float)), **style)
        axes.axhline(1, **TOLERANCE)
        axes.set(xscale="log", xlabel="sequence length S (tokens)", ylabel="worst error over its tolerance")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.grid(True)
        counts = ", ".join(f"{count} {status}" for status, count in verdict.cases.status.value_counts().items())
        entitle(axes, f"{label}: {counts}\n{verdict.setting}")
    legend(panels, styles | {"tolerance": TOLERANCE})
    numbers = _stacked({label: verdict.cases for label, verdict in verdicts.items()})
    return with_numbers(figure, numbers.drop(columns="place"))  # a path on this machine, of no use to a reader


def _stacked(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, names=["verdict"]).reset_index("verdict")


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
            jumps = [at for at, name in enumerate(names) if curves[label].status.get(name) == "differs"]
            for name, at in zip(blamed, jumps):  # the blame may be on a module that finishes later, around this one
                axes.axvspan(at - 1 if at else -0.3, at, color=colour, alpha=0.15, linewidth=0)
                words, is_late = literal(f"first divergence: {name or 'the whole module'}"), at > len(names) / 2
                x, side = (at - 1.1, "right") if is_late else (at + 0.1, "left")
                axes.text(x, 0.5, words, ha=side, color=colour, transform=axes.get_xaxis_transform())
        axes.axhline(1, **TOLERANCE)
        step = 1 + len(names) // _MOST_LABELS
        labels = [literal(name or "the whole module") for name in names[::step]]
        axes.set_xticks(range(0, len(names), step), labels, rotation=40, ha="right", rotation_mode="anchor")
        axes.set_xlabel("submodules, in the order in which they finish")
        axes.grid(True)
        entitle(axes, f"S = {seq_len:,} · {first.setting}")
    legend(panels, entries | {"tolerance": TOLERANCE})
    return with_numbers(figure, _stacked({label: rows.reset_index() for label, rows in curves.items()}))

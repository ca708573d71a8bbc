"""`spkit compare`"""

from pathlib import Path

from spkit.lab import changes
from spkit.lab.columns import cell_text
from spkit.text.display import count_text, text_table


def compare(old: Path, new: Path, error_ratio: float | None, time_ratio: float | None) -> int:
    table = changes.compare(old, new, error_ratio=error_ratio, time_ratio=time_ratio)
    if len(table):
        point = table.columns[: list(table).index("control")]
        shown = [name for name in point if name in ("method", "seq_len") or table[name].nunique(dropna=False) > 1]
        shown += ["what", "old", "new"]
        rows = table.sort_values("regression", ascending=False, kind="stable").to_dict("records")
        lines = ([*(_text(row[name]) for name in shown), "REGRESSION" if row["regression"] else ""] for row in rows)
        print(text_table([*shown, ""], lines), end="\n\n")
    if table.attrs["rehearsal"]:
        print("The old run is a rehearsal on CPU ranks, so points that the new one lacks are no regression.")
    print(
        f"{count_text(table.attrs['points'], 'point')} in both runs: {count_text(len(table), 'change')}, "
        f"{count_text(table.regression.sum(), 'regression')}."
    )
    return int(table.regression.any())


def _text(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else cell_text(value) or "-"

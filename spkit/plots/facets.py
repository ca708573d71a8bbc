"""Which rows share a panel, which share a curve, and what each is called. It all follows from the table's axes."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from spkit.lab.columns import COLUMNS, own_axes, to_table
from spkit.lab.documents import without_checksum
from spkit.lab.study import AXES
from spkit.text.display import count_text

_AXES = {axis.name: axis for axis in AXES}
_CHOSEN_BY_METHODS = ("causal", "order")  # a method that is fixed to one of these still belongs beside the others
_LONG_LABEL = 24  # characters
# Predicted in any row, whatever its source.
_PREDICTED_COLUMNS = ("bytes_predicted", "bytes_backward_predicted", "work_imbalance", "gather_share", "pad_share")


def complete(table: pd.DataFrame) -> pd.DataFrame:
    """With a fresh index, and with empty values for what an older table or a join of tables lacks."""
    whole = table.reset_index(drop=True)
    blank = to_table([{axis.name: axis.default for axis in AXES if axis.optional}])
    for name, kind in COLUMNS.items():
        if name not in whole:
            whole[name] = blank[name].repeat(len(whole)).reset_index(drop=True)
        elif kind is str:
            whole[name] = whole[name].fillna("")
        elif kind is not bool and whole[name].dtype == object:
            whole[name] = whole[name].astype(blank[name].dtype)
    return whole


def axes_of(table: pd.DataFrame) -> list[str]:
    return [*_AXES, *(name for name in own_axes(table["axes"].unique()) if name in table)]


def groups(rows: pd.DataFrame, keys: Sequence[str]) -> list[pd.DataFrame]:
    if not keys:
        return [rows] if len(rows) else []
    return [group for _, group in rows.groupby(list(keys), sort=False, dropna=False)]


def panel_keys(table: pd.DataFrame, *taken: str) -> list[str]:
    """The columns that split a table into panels, apart from those that are `taken` for something else."""
    keys = [key for key in ("family", *axes_of(table)) if key not in taken]
    swept = [key for key in _CHOSEN_BY_METHODS if (table.groupby("method")[key].nunique() > 1).any()]
    return [key for key in keys if key in swept or key not in _CHOSEN_BY_METHODS]


def varying(rows: pd.DataFrame, names: Sequence[str]) -> list[str]:
    return [name for name in names if name in rows and rows[name].nunique(dropna=False) > 1]


def value_text(name: str, row: Any) -> str:
    """One column of a row, in a title or a legend."""
    value = row[name]
    if name == "chip":
        return ("emulated " if row["source"] == "emulated" else "") + value.upper() if value else "no limits"
    if pd.isna(value) or value == "":
        return f"no {name}"
    if name in _AXES:
        return _AXES[name].text(value)
    return str(value) if name in (*COLUMNS, "run", "notebook") else f"{name} = {value}"


def not_run(rows: pd.DataFrame) -> pd.Series:
    """Which rows were worked out, and not run on ranks."""
    return rows.source.isin(["predicted", "traced"])


def labelled(column: str, label: str) -> str:
    """An axis's label, which says so where the column is a prediction even in a row that was measured."""
    if column not in _PREDICTED_COLUMNS or "predicted" in label:
        return label
    return f"{label}\n(predicted)" if len(label) > _LONG_LABEL else f"{label} (predicted)"


def short_name(row: Any) -> str:
    """A method's name, less what its panel's title says already."""
    return str(row["method"]).removeprefix(f"{row['family']}: ")


def setting(
    rows: pd.DataFrame, whole: pd.DataFrame, x: str = "seq_len", what: str = "", split_by: Sequence[str] = ()
) -> str:
    """A panel's title: what was run, and on what. `whole` is the figure's table."""
    first = rows.iloc[0]
    shared = [name for name in axes_of(rows) if name != x and not varying(rows, [name])]
    if pd.isna(first["world_size"]):  # a table of the user's own making, which may lack any of spkit's axes
        shared = [name for name in shared if name not in _AXES or varying(whole, [name])]
    top = [what, first["family"]]
    if first["dtype"] != "int64" and "model" in shared:  # integer traffic is no model's
        top.append(first["model"])
    if "dtype" in shared:
        top.append(first["dtype"])

    bottom = list(_hardware(rows, "world_size" in shared))
    for name in shared:
        is_set = name not in _AXES or not (pd.isna(first[name]) or first[name] in ("", _AXES[name].default))
        is_worth_saying = (
            is_set or name == "seq_len" or varying(whole, [name]) or (name == "causal" and _has_plans(rows))
        )
        if is_worth_saying and name not in ("model", "dtype", "world_size"):
            bottom.append(value_text(name, first))
    bottom += [
        value_text(name, first)
        for name in split_by
        if name not in shared and varying(whole, [name]) and name != "family"
    ]
    title = "\n".join(" · ".join(filter(None, line)) for line in (top, bottom))
    stored = set(whole.documents.dropna()) if "documents" in whole else set()
    are_told_apart = len(set(map(without_checksum, stored))) == len(stored)
    return without_checksum(title) if are_told_apart else title


def _has_plans(rows: pd.DataFrame) -> bool:
    return "work_imbalance" in rows and bool(rows.work_imbalance.notna().any())


def _hardware(rows: pd.DataFrame, one_world_size: bool) -> Iterator[str]:
    real = rows[rows.source.isin(["measured", "emulated"])]
    noun = f"{' and '.join(real.device.unique()).upper()} rank".strip()
    only = " where measured" if len(real) and not_run(rows).any() else ""
    if one_world_size:
        yield count_text(rows.world_size.iloc[0], noun) + only
    elif len(real):
        yield f"{noun}s{only}"
    said = real if len(real) else rows
    phrases = {"measured": "{}", "emulated": "emulated {}", "predicted": "{} limits", "traced": "{} limits"}
    yield from dict.fromkeys(
        phrases[source].format(chip.upper()) for source, chip in zip(said.source, said.chip) if chip
    )
    if only:
        yield "predicted elsewhere"
    elif real.empty and rows.source.any():
        yield f"{' and '.join(rows.source.unique())}, not measured"

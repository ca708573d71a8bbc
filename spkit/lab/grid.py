"""From a run's settings to its points."""

import math
from collections.abc import Iterable, Mapping
from itertools import islice, product
from typing import Any

import psutil

from spkit.lab import parameters
from spkit.lab.columns import COLUMNS, FORMAT_1_EXTRAS, key_text, plain_cell
from spkit.lab.study import AXES, Method, Point
from spkit.layout.display import bytes_text
from spkit.layout.errors import suggestion
from spkit.layout.limits import MAX_POINTS
from spkit.ranks.hosts import on_cluster, require_local_limit

# Stored beside rows that they had no part in, these would be taken for what was measured.
_NOT_APPLIED = {
    "cu_seqlens": "Pass the documents' lengths as documents",
    "batch_size": "Pass batch",
    "strategy": "Pass it to studies.attention.methods",
    "head_ranks": "Fix it in a function for studies.attention.method, and give the setting another name",
    "scale": "spkit.check tries scales. If it means something else to your code, give it another name",
}
_RESERVED = {*COLUMNS, *FORMAT_1_EXTRAS, *parameters.PARSERS, "run", "notebook", "q", "k", "v", "group"}


def require_applied(names: Iterable[str]) -> None:
    for name in _NOT_APPLIED.keys() & set(names):
        raise ValueError(f"{name} would change what is measured, but a sweep does not apply it. {_NOT_APPLIED[name]}.")


def parse_own_axes(axes: Any) -> dict[str, list[Any]]:
    """Each name's values. One value stands for a list of it, and repeats count once."""
    if not isinstance(axes, Mapping):
        raise ValueError(f"axes must give each name its values, as in {{'block': [64, 128]}}, not {axes!r}.")
    require_applied(axes)
    parsed = {}
    for name, given in axes.items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f"axes: {name!r} cannot be a column and a keyword. Use letters, digits and underscores.")
        if name in _RESERVED:
            raise ValueError(
                f"axes: spkit uses the name {name!r} itself. Pass it to Run as a setting, or pick another."
            )
        if isinstance(given, str):  # as from the command line
            given = parameters.own_values(name, given)
        is_several = isinstance(given, Iterable) and not isinstance(given, Mapping)
        values = list(islice(given, MAX_POINTS + 1)) if is_several else [given]
        if not values:
            raise ValueError(f"axes: {name} is empty. Give at least one value.")
        by_cell: dict[Any, Any] = {}
        for value in values:
            cell = plain_cell(value)
            first = by_cell.setdefault(key_text(cell), value)
            if first is not value and repr(first) != repr(value):
                raise ValueError(f"axes: two values of {name} would both be stored as {cell!r}.")
        parsed[name] = list(by_cell.values())
    return parsed


def points(settings: Mapping[str, Any], own_axes: Mapping[str, list[Any]], changes: Mapping[str, Any]) -> list[Point]:
    """Every combination of the settings, with `changes` to them."""
    changeable = [*(axis.setting for axis in AXES), "chip", "seed", *own_axes]
    require_applied(changes)
    for name in changes:
        if name not in changeable:
            raise ValueError(
                f"A sweep cannot change {name!r}.{suggestion(name, changeable)} It can change {', '.join(changeable)}."
            )
    own = {**own_axes, **parse_own_axes({name: changes[name] for name in own_axes if name in changes})}
    chosen = {**settings, **parameters.parse({name: value for name, value in changes.items() if name not in own})}
    if chosen["seed"] != settings["seed"]:  # or its rows would pass for those of the run's seed
        own["seed"] = [chosen["seed"]]

    values = [*own.values(), *(chosen[axis.setting] for axis in AXES)]
    if (count := math.prod(map(len, values))) > MAX_POINTS:
        raise ValueError(f"These parameters make {count:,} points a method, past the limit of {MAX_POINTS:,}.")
    return [
        Point(
            **{axis.name: value for axis, value in zip(AXES, combination[len(own) :])},
            chip=chosen["chip"],
            seed=chosen["seed"],
            axes=dict(zip(own, combination)),
        )
        for combination in product(*values)
    ]


def require_methods(methods: list[Method], points: list[Point]) -> None:
    if strays := [method for method in methods if not isinstance(method, Method)]:
        raise ValueError(
            f"sweep takes methods, not {strays[0]!r}. Make them with studies.attention.methods([strategy, ...]), "
            "studies.attention.method(fn) or spkit.Method."
        )
    named = [(method.name, method.fixed.get("chip", "")) for method in methods]
    if repeated := [name for name, chip in named if named.count((name, chip)) > 1]:
        raise ValueError(f"Two methods are named {repeated[0]!r}. Give each a name of its own.")
    for method in methods:
        ignored = [method.ignores(method.at(point)) for point in points]
        if all(ignored) and not method.control:
            raise ValueError(
                f"{method.name} does not apply {ignored[0][0]}, which is set at every point. A function applies window "
                "by naming it, and documents by naming cu_seqlens. A spkit.Method lists them in `applies`."
            )


def require_fit(points: list[Point], token_bytes: int | None) -> None:
    """Refuses a local run whose inputs alone would not fit in memory."""
    if on_cluster():
        return
    ranks, seq_len = max(point.world_size for point in points), max(point.seq_len for point in points)
    batch = max(point.batch for point in points)
    require_local_limit(ranks)
    # Each rank draws the whole input in float32, and the reference holds it again in float64.
    width = max(min(p.model.hidden_size, sum(heads * dim for heads, dim in p.model.shapes)) for p in points)
    needed, memory = ranks * batch * seq_len * (token_bytes or width * (4 + 8)), psutil.virtual_memory().total
    if needed > memory:
        raise ValueError(
            f"seq_lens: {batch * seq_len:,} tokens on {ranks} local ranks need at least {bytes_text(needed)}, and this "
            f"machine has {bytes_text(memory)}. Use shorter lengths, or `spkit plan`, which needs no memory."
        )

"""A sweep: from a run's settings to its points, and from one point on the ranks to its row."""

import json
import math
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import islice, product
from typing import Any

import numpy as np
import psutil

from spkit.errors import MAX_POINTS, Unsupported, suggestion
from spkit.lab import parameters
from spkit.lab.columns import COLUMNS, FORMAT_1_EXTRAS, joined, key_text, plain_cell
from spkit.lab.study import AXES, Method, Point, Row
from spkit.layout.chips import first_supported
from spkit.oracle.harness import Attempt, Job, attempt, require_dtype
from spkit.oracle.harness import Trial as Trial
from spkit.ranks.hosts import on_cluster, require_local_limit
from spkit.ranks.ranks import Ranks
from spkit.text.display import bytes_text
from spkit.text.values import numbers_or_text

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
            given = numbers_or_text(name, given)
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


def lengths_for_controls(points: list[Point], most: int | None) -> set[int]:
    """So many of the points' lengths, from short to long. Those with pad rows show the most faults, and go first."""
    lengths = sorted({point.seq_len for point in points})
    if most is None:
        return set(lengths)
    hiding = {
        p.seq_len for p in points if p.world_size > 1 and (p.seq_len < p.world_size or p.seq_len % p.world_size == 0)
    }
    telling = [length for length in lengths if length not in hiding]
    if len(telling) < most:
        return {*telling, *sorted(hiding, reverse=True)[: most - len(telling)]}
    return {telling[round(index)] for index in np.linspace(0, len(telling) - 1, most)}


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


def require_runnable(point: Point, ranks: Ranks) -> None:
    require_dtype(ranks, point.dtype)
    if point.chip:
        point.chip.require_servers(sum(first < point.world_size for first, *_ in ranks.servers))
        first_supported(point.chip, ["all_gather"], point.dtype, point.world_size)


def measure(ranks: Ranks, method: Method, point: Point, repeats: int) -> Row:
    """The columns that `point.row` leaves open."""
    try:
        require_runnable(point, ranks)
        if ignored := method.ignores(point):
            raise Unsupported(f"It does not apply {ignored[0]}, so its result would not be of this point.")
        predicted = dict(method.predict(point))
    except Unsupported as error:
        return {"status": "unsupported", "reason": str(error)}
    members = method.members(point.world_size)
    links = predicted.pop("links", len(members))  # nccl-tests shares bytes among all ranks, or a broadcast's receivers
    job = Job(partial(method.prepare, point), members, point.chip, method.refusals, None if method.control else repeats)
    found = attempt(ranks, job)
    if found.status == "unsupported":
        return {"status": "unsupported", "reason": found.reason}
    if found.status in ("hung", "crashed"):
        return {**predicted, "status": "failed", "reason": found.reason}

    row = joined(predicted | found.samples[0].extras, found.errors.columns, _costs(found, members, links))
    faults = found.errors.faults
    if row["bytes_metered"] is not None and row.get("bytes_predicted") not in (None, row["bytes_metered"]):
        faults.append(f"{row['bytes_metered']} bytes were metered, and {row['bytes_predicted']} predicted")
    notes = ["The meter's count is incomplete, so it is left empty."] if found.calls_missed else []
    return {**row, "status": "wrong" if faults else "ok", "reason": " ".join(faults + notes)}


def _costs(found: Attempt, members: range, links: int) -> Row:
    row: Row = {
        "bytes_metered": found.bytes_sent,
        "bytes_backward": found.bytes_backward,
        "calls_metered": sum(len(sample.forward.calls) for sample in found.samples),
        "calls_missed": found.calls_missed,
    }
    for name, combine in (("bytes_wire", sum), ("peak_memory_bytes", max), ("time_ms", max)):
        by_rank = [getattr(sample, name) for sample in found.samples]
        row[name] = None if None in by_rank else combine(by_rank)
    if found.bytes_sent is not None:
        traffic = [[sample.forward.bytes_to.get(rank, 0) for rank in members] for sample in found.samples]
        row["traffic"] = json.dumps(traffic, separators=(",", ":"))
        if row["time_ms"] and links:
            row["busbw_gb_s"] = found.bytes_sent / links / row["time_ms"] / 1e6
    return row

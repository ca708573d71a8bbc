"""A sweep: from a run's settings to its points, and from one point on the ranks to its row."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice, product
from typing import Any

import numpy as np

from spkit.errors import MAX_POINTS, Unsupported, suggestion
from spkit.lab import parameters
from spkit.lab.columns import COLUMNS, FORMAT_1_EXTRAS, joined, key_text, plain_cell
from spkit.lab.study import AXES, Method, Point, Row
from spkit.layout.chips import first_supported
from spkit.oracle import conventions
from spkit.oracle.harness import Attempt, Job, Timing, attempt, require_dtype
from spkit.oracle.harness import Trial as Trial
from spkit.ranks.ranks import Ranks
from spkit.text.values import numbers_or_text

# Stored beside rows that they had no part in, these would be taken for what was measured.
_NOT_APPLIED = {
    "cu_seqlens": "Pass the documents' lengths as documents",
    "batch_size": "Pass batch",
    "strategy": "Pass it to studies.attention.methods",
    "head_ranks": "Fix it in a function for studies.attention.method, and give the setting another name",
    "scale": "spkit.check tries scales. If it means something else to your code, give it another name",
}
_LEAST_TIMED_S = 0.1
_LARGE_SHARD = 8192  # tokens
_PREDICTIONS = {
    "bytes": ("bytes_metered", "bytes_predicted"),
    "bytes of backward": ("bytes_backward", "bytes_backward_predicted"),
}
_ONCE_FREE = {
    "backward_ms",
    "exchange_ms",
    "exchange_gb_s",
    "caveat",
}  # a study may have had these of its own, and keeps them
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
    timing = None if method.control else Timing(repeats, _LEAST_TIMED_S)
    is_large = point.batch * point.seq_len >= _LARGE_SHARD * point.world_size
    job = Job(partial(method.prepare, point), members, point.chip, method.refusals, timing, is_large)
    with method.around(ranks, point) as unjudged:
        found = attempt(ranks, job)
    if found.status == "unsupported":
        caveat = "It refused for what looks more like a bug than a limit." if found.looks_like_a_bug else ""
        return {"status": "unsupported", "reason": found.reason, "caveat": caveat}
    if found.status in ("hung", "crashed"):
        return {**predicted, "status": "failed", "reason": found.reason}

    own = predicted | found.samples[0].extras
    measured = _costs(found, members, links) | {"caveat": " ".join(_caveats(found, unjudged))}
    costs = {name: value for name, value in measured.items() if name not in _ONCE_FREE & {*own}}
    row, faults = joined(own, found.errors.columns, costs), found.errors.faults
    for which, (metered, prediction) in _PREDICTIONS.items():
        if row[metered] is not None and row.get(prediction) not in (None, row[metered]):
            faults.append(f"{row[metered]} {which} were metered, and {row[prediction]} predicted")
    notes = ["The meter's count is incomplete, so it is left empty."] if found.calls_missed else []
    return {**row, "status": "wrong" if faults else "ok", "reason": " ".join(faults + notes)}


def _caveats(found: Attempt, also_unjudged: list[str]) -> Iterator[str]:
    if unjudged := [*found.errors.not_judged, *also_unjudged]:
        yield f"Not judged: {'; '.join(unjudged)}."
    readings = conventions.readings_of([found])
    yield from conventions.in_words({part: name for part, name in readings.items() if name != conventions.WHOLE.name})


def _costs(found: Attempt, members: range, links: int) -> Row:
    row: Row = {
        "bytes_metered": found.bytes_sent,
        "bytes_backward": found.bytes_backward,
        "calls_metered": sum(len(sample.forward.calls) for sample in found.samples),
        "calls_missed": found.calls_missed,
    }
    by_rank = [{"peak_memory_bytes": sample.peak_memory_bytes, **sample.laps._asdict()} for sample in found.samples]
    for name in by_rank[0]:
        values = [its[name] for its in by_rank]
        combine = sum if name == "bytes_wire" else max
        row[name] = None if None in values else combine(values)
    if found.bytes_sent is not None:
        traffic = [[sample.forward.bytes_to.get(rank, 0) for rank in members] for sample in found.samples]
        row["traffic"] = json.dumps(traffic, separators=(",", ":"))
        for rate, time in (("busbw_gb_s", "time_ms"), ("exchange_gb_s", "exchange_ms")):
            if row[time] and links:
                row[rate] = found.bytes_sent / links / row[time] / 1e6
    return row

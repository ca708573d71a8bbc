"""One point of a sweep: run on the ranks, and summed up as a row."""

import json
from functools import partial

from spkit.lab.columns import joined
from spkit.lab.harness import Attempt, Job, attempt, require_dtype
from spkit.lab.harness import Trial as Trial
from spkit.lab.study import Method, Point, Row
from spkit.layout.chips import first_supported
from spkit.layout.errors import Unsupported
from spkit.ranks.ranks import Ranks


def require_runnable(point: Point, ranks: Ranks) -> None:
    require_dtype(ranks, point.dtype)
    if point.chip:
        point.chip.require_servers(len({(rank["host"], rank["node"]) for rank in ranks.hardware[: point.world_size]}))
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

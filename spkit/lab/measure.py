"""One point of a sweep: run on the ranks, and summed up as a row."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spkit.ascend.emulation import emulate
from spkit.ascend.stand_ins import shims
from spkit.lab.results import Row
from spkit.lab.verdict import Errors
from spkit.layout.chips import Chip, first_supported
from spkit.layout.errors import Unsupported
from spkit.layout.models import Geometry
from spkit.layout.padding import Padding
from spkit.layout.problem import Problem
from spkit.meter import wire
from spkit.meter.meter import Meter
from spkit.ops.transport import Group, assume
from spkit.ranks import devices
from spkit.ranks.blame import RankError
from spkit.ranks.ranks import Ranks

# A quick point is repeated beyond `repeats` until it has had this long, since its laps are the noisy ones.
_QUICK_S, _MOST_LAPS = 0.1, 25


@dataclass(frozen=True)
class Point:
    model: Geometry
    world_size: int
    seq_len: int
    dtype: str
    causal: bool
    order: str
    chip: Chip | None
    seed: int

    @property
    def padding(self) -> Padding:
        return Padding(self.seq_len, self.world_size, self.order)

    @property
    def problem(self) -> Problem:
        return Problem.of(
            self.model,
            self.seq_len,
            self.world_size,
            dtype=self.dtype,
            causal=self.causal,
            order=self.order,
            chip=self.chip,
        )

    def row(self, method: str, device: str, source: str, control: bool = False) -> Row:
        return {
            "method": method, "control": control, "model": self.model.name, "world_size": self.world_size,
            "seq_len": self.seq_len, "dtype": self.dtype, "causal": self.causal, "order": self.order,
            "device": device, "chip": self.chip.name if self.chip else "", "source": source,
        }  # fmt: skip


@dataclass(frozen=True)
class Trial:
    """A method at one point, ready to run on one rank. Only `forward` and `backward` are metered."""

    forward: Callable[[], Tensor]
    judge: Callable[[Tensor, Any], Errors]  # of the output, and of what `backward` returned
    backward: Callable[[Tensor], Any] | None = None
    extras: Callable[[Tensor], Row] = lambda out: {}  # more columns; the first rank's count


@dataclass(frozen=True)
class Method:
    name: str
    prepare: Callable[[Point, Group], Trial]  # on each rank
    predict: Callable[[Point], Row] = lambda point: {}  # in the kernel: bytes_predicted and the like
    control: bool = False  # wrong on purpose, to show that the check can fail
    fixed: Mapping[str, Any] = field(default_factory=dict)  # what it sets of a point, whatever the sweep says
    members: Callable[[int], range] = range  # which ranks take part, by the world size
    refusals: tuple[type[Exception], ...] = (Unsupported,)  # raised before any communication, these mean "unsupported"
    editable: bool = False  # defined in a notebook, so rows stored under its name may be of other code


class Refused(Exception):
    """Carries an exception that came before any communication."""


@contextmanager
def metered(refusals: tuple[type[Exception], ...]) -> Iterator[Meter]:
    with Meter() as meter:
        try:
            yield meter
        except refusals as error:
            if meter.calls:
                raise
            said = str(error) if isinstance(error, Unsupported) else f"{type(error).__name__}: {error}"
            raise Refused(said) from error


def refusal_of(error: RankError, members: range) -> str | None:
    """The message, where every member refused the call."""
    refused = {rank: raised.message for rank, raised in error.raised.items() if raised.type == Refused.__name__}
    return refused[members[0]] if error.kind == "raised" and refused.keys() == set(members) else None


def is_emulated(chip: Chip | None, ranks: Ranks) -> bool:
    return chip is not None and chip.name != ranks.chip


@contextmanager
def on_chip(chip: Chip | None, emulated: bool) -> Iterator[None]:
    """Ranks as they would be on that chip: with its limits, and on a 310P with the shims."""
    with ExitStack() as stack:
        if chip:
            stack.enter_context(emulate(chip) if emulated else assume(chip))
        if chip and chip.name == "310p":
            stack.enter_context(shims())
        yield


def require_runnable(point: Point, ranks: Ranks) -> None:
    if ranks.device == "npu" and point.dtype == "float64":
        raise Unsupported("An NPU turns float64 into float32. Use float32.")
    if point.chip:
        point.chip.require_servers(len({(rank["host"], rank["node"]) for rank in ranks.hardware[: point.world_size]}))
        first_supported(point.chip, ["all_gather"], point.dtype, point.world_size)


def measure(ranks: Ranks, method: Method, point: Point, repeats: int) -> Row:
    """The columns that `point.row` leaves open."""
    members = method.members(point.world_size)
    try:
        require_runnable(point, ranks)
        row = dict(method.predict(point))
        samples = ranks.run(_on_rank, method, point, is_emulated(point.chip, ranks), repeats)
    except Unsupported as error:
        return {"status": "unsupported", "reason": str(error)}
    except RankError as error:
        if reason := refusal_of(error, members):
            return {"status": "unsupported", "reason": reason}
        return {**row, "status": "failed", "reason": f"Rank {error.rank} {error.summary}"[:1000]}
    return _sum_up(row, [samples[rank] for rank in members], members)


def _on_rank(method: Method, point: Point, emulated: bool, repeats: int) -> dict[str, Any] | None:
    members = method.members(point.world_size)
    group = devices.subgroup(members)
    if dist.get_rank() not in members:
        return None
    trial = method.prepare(point, group)
    backward = None if method.control else trial.backward
    devices.take_peak_memory()
    with on_chip(point.chip, emulated), torch.set_grad_enabled(backward is not None):  # also the warm-up
        with metered(method.refusals) as meter:
            out = trial.forward()
        with Meter() as backward_meter:
            grads = backward(out) if backward else None
    sample = {
        "peak_memory_bytes": devices.take_peak_memory(),
        "bytes_to": meter.bytes_to,
        "bytes_backward": backward_meter.bytes_sent if backward else None,
        "errors": trial.judge(out, grads),
        "extras": trial.extras(out),
    }
    del out, grads
    if not method.control:
        with on_chip(point.chip, emulated), torch.no_grad():
            sample["bytes_wire"], time_ms = _laps(trial.forward, group, 0 if emulated else repeats)
        sample["time_ms"] = None if emulated else time_ms  # emulation slows every operator, and models no speed
    return sample


def _laps(forward: Callable[[], Tensor], group: Group, repeats: int) -> tuple[int | None, float]:
    """The last lap's wire bytes on this rank, and the median of the slowest rank's times."""
    times: list[float] = []
    while not times or len(times) < repeats or (repeats and sum(times) < _QUICK_S and len(times) < _MOST_LAPS):
        devices.largest(0, group)
        before, start = wire.bytes_written(), time.perf_counter()
        on_cpu = forward().device.type == "cpu"
        devices.synchronize()
        seconds, after = time.perf_counter() - start, wire.bytes_written()
        times.append(devices.largest(seconds, group))
    return (after - before if on_cpu and before is not None and after is not None else None), 1e3 * median(times)


def _sum_up(row: Row, samples: Sequence[dict[str, Any]], members: range) -> Row:
    def over_ranks(combine: Callable[[list[Any]], Any], values: Iterator[Any]) -> Any:
        found = list(values)
        return None if None in found else combine(found)

    errors = Errors(*(over_ranks(max, iter(values)) for values in zip(*(sample["errors"] for sample in samples))))
    row |= errors._asdict() | samples[0]["extras"]
    for name, combine in (("bytes_wire", sum), ("bytes_backward", sum), ("peak_memory_bytes", max), ("time_ms", max)):
        row[name] = over_ranks(combine, (sample.get(name) for sample in samples))  # type: ignore[arg-type]
    traffic = [[sample["bytes_to"].get(rank, 0) for rank in members] for sample in samples]
    row["traffic"] = json.dumps(traffic, separators=(",", ":"))
    row["bytes_metered"] = sum(sum(sample["bytes_to"].values()) for sample in samples)
    links = row.pop("links", len(members))  # nccl-tests shares the bytes among all ranks, or a broadcast's receivers
    if row["time_ms"] and links:
        row["busbw_gb_s"] = row["bytes_metered"] / links / row["time_ms"] / 1e6

    faults = errors.faults
    if row.get("bytes_predicted") not in (None, row["bytes_metered"]):
        faults.append(f"{row['bytes_metered']} bytes were metered, and {row['bytes_predicted']} predicted")
    return {**row, "status": "wrong" if faults else "ok", "reason": "; ".join(faults)}

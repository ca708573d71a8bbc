"""The one harness: a trial is prepared on the ranks, run under the meter, judged and timed.

Sweeps, `check` and `check_module` all come through `attempt`.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from spkit.errors import Unsupported
from spkit.layout.chips import Chip
from spkit.meter.emulation import on_chip
from spkit.meter.internals import always_compiled
from spkit.meter.meter import Meter
from spkit.meter.pairing import find_unanswered, may_spoil_later_calls
from spkit.meter.replay import Recording
from spkit.ops.groups import Group
from spkit.oracle.comparison import Comparison
from spkit.oracle.crash import Crash, examined
from spkit.oracle.errors import Errors
from spkit.oracle.unwritten import MeterWithDirtyMemory
from spkit.ranks import devices
from spkit.ranks.blame import RankError
from spkit.ranks.parcel import Parcel
from spkit.ranks.ranks import Ranks

_MOST_LAPS, _MOST_LAPS_OF_THE_EXCHANGE = 25, 7
_LONGEST_REASON = 1000
_PHASES = (
    "setting up",
    "forward",
    "the first collective after forward, which may have left one of its own open",
    "backward",
)
_LEFT_OPEN = "The step ended all the same, but that would spoil or hang a later call."
WRITES_ABOVE = "what backward writes to the gradient from above, which a residual would share"


def later_writes_to(output: object) -> str:
    return f"what backward or a later call writes to {output}, which is judged as forward returned it"


@dataclass(frozen=True)
class Trial:
    """Code under test, ready to run on one rank. The bytes are those of `forward` and of `backward`."""

    forward: Callable[[], Any]
    judge: Callable[[Any, Any], Errors]  # of the output, and of what `backward` returned, or None where it did not run
    backward: Callable[[Any], Any] | None = None
    extras: Callable[[Any], dict[str, Any]] = lambda out: {}  # more columns; the first rank's count
    setup: Callable[[], Any] = lambda: None  # code under test that runs once, before `forward`
    can_backward: Callable[[Any], bool] = lambda out: True
    before_backward: Callable[[Any], None] = lambda out: None  # to keep, for the judge, what backward may overwrite

    def with_not_compared(self, more: list[str]) -> "Trial":
        return replace(self, judge=lambda out, grads: self.judge(out, grads).with_not_compared(more))


class Timing(NamedTuple):
    repeats: int  # the fewest laps
    least_seconds: float  # a quick point is repeated beyond those until it has had this long, since its laps are noisy


@dataclass(frozen=True)
class Job:
    prepare: Callable[[Group], Trial]  # on each member. It makes inputs and right answers, and runs no code under test.
    members: range
    chip: Chip | None
    refusals: tuple[type[Exception], ...]  # raised before any communication, these mean "unsupported"
    timing: Timing | None = None  # None for no lap, and so no time and no wire bytes.
    is_large: bool = False  # so that memory matters more than the time that it takes to get it


class Laps(NamedTuple):
    """What the runs without the meter showed. Times are medians of the slowest rank's."""

    bytes_wire: int | None = None  # of this rank, in a forward pass
    time_ms: float | None = None
    backward_ms: float | None = None
    exchange_ms: float | None = None  # of the forward pass's collectives, by themselves


@dataclass(frozen=True)
class Sample:
    """What one rank saw."""

    errors: Errors
    extras: dict[str, Any]
    forward: Meter
    backward: Meter | None
    peak_memory_bytes: int | None
    laps: Laps


@dataclass(frozen=True)
class Attempt:
    status: str  # ok, wrong, unsupported, hung or crashed
    reason: str = ""
    rank: int | None = None  # the one that hung or crashed
    crash: Crash | None = None  # where a rank raised, even to refuse
    samples: tuple[Sample, ...] = ()  # by member, where it ran to the end
    when_wider: "Attempt | None" = None  # the same in the next wider dtype, where it was wrong and that was tried
    phase: str = ""  # in which it hung or crashed
    broke_the_ranks: bool = False  # by that, so that they need new processes

    @property
    def passes_when_wider(self) -> bool:
        return self.when_wider is not None and self.when_wider.status == "ok"

    @property
    def is_right_when_wider(self) -> bool:
        return self.when_wider is not None and self.when_wider.clears(self)

    def clears(self, failed: "Attempt") -> bool:
        """It passes, and not just since a wider tolerance lets the same errors through."""
        return self.status == "ok" and self.errors.are_smaller_than(failed.errors)

    @property
    def was_refused(self) -> bool:
        """By the code under test, and not by the oracle."""
        return self.status == "unsupported" and self.crash is not None and self.crash.site.phase != "preparing"

    @property
    def looks_like_a_bug(self) -> bool:
        return self.was_refused and self.crash is not None and not self.crash.is_deliberate

    @property
    def errors(self) -> Errors:
        return _worst(self.samples)

    @property
    def first_bad(self) -> Comparison | None:
        return self.errors.first_bad if self.status == "wrong" else None

    @property
    def excess(self) -> float | None:
        return max(found.excess for found in self.errors.comparisons) if self.samples else None

    @property
    def bytes_sent(self) -> int | None:
        return _bytes_sent([sample.forward for sample in self.samples])

    @property
    def bytes_backward(self) -> int | None:
        return _bytes_sent([sample.backward for sample in self.samples])

    @property
    def calls_missed(self) -> int:
        return sum(meter.calls_missed for s in self.samples for meter in (s.forward, s.backward) if meter)


def _worst(samples: tuple[Sample, ...]) -> Errors:
    return max((sample.errors for sample in samples), key=_severity)


def _severity(errors: Errors) -> tuple[bool, bool, float]:
    return not errors.ok, not errors.too_noisy, errors.max_abs_error


def _bytes_sent(meters: list[Meter | None]) -> int | None:
    """A count that is known to be too low is no count."""
    counts = [meter.bytes_sent for meter in meters if meter and meter.complete]
    return sum(counts) if meters and len(counts) == len(meters) else None


def is_emulated(chip: Chip | None, ranks: Ranks) -> bool:
    return chip is not None and chip.name != ranks.chip


def require_dtype(ranks: Ranks, dtype: str) -> None:
    if ranks.device == "npu" and dtype == "float64":
        raise Unsupported("An NPU turns float64 into float32. Use float32.")


def attempt(ranks: Ranks, job: Job, deadline: AbstractContextManager[Any] | None = None) -> Attempt:
    """`deadline` holds for the code under test alone, and not for restarts, new groups or the oracle.

    Each phase is a call of its own. Otherwise a rank that skips one of the user's collectives would enter one of
    spkit's in its place, and its peers would get the blame.
    """
    phase = "preparing"
    meters: dict[int, list[Meter]] = {rank: [] for rank in range(ranks.world_size)}
    try:
        ranks.run(_begin, Parcel(job), is_emulated(job.chip, ranks))
        with deadline or nullcontext():
            for phase in _PHASES:  # noqa: B007
                for rank, meter in enumerate(ranks.run(_next_phase, job.is_large)):
                    meters[rank] += [meter] if meter else []
        if unanswered := find_unanswered({rank: meters[rank] for rank in job.members}):
            ranks.restart()
            return Attempt("hung", f"{unanswered.words} {_LEFT_OPEN}", unanswered.missing)
        phase = "judging"
        by_rank = ranks.run(_next_phase, job.is_large)
    except RankError as error:
        crashes: dict[int, Crash] = {rank: raised.details for rank, raised in error.raised.items() if raised.details}
        for rank, crash in crashes.items():
            meters[rank] += [crash.meter] if crash.meter else []
        if may_spoil_later_calls(meters):
            ranks.restart()
        return replace(_stopped(error, crashes, phase, job.members), broke_the_ranks=not ranks.are_up)
    if may_spoil_later_calls(meters):
        ranks.restart()
    samples = tuple(by_rank[rank] for rank in job.members)
    errors = _worst(samples)
    if errors.too_noisy:
        return Attempt("unsupported", errors.too_noisy)
    return Attempt("ok" if errors.ok else "wrong", " ".join(errors.faults), samples=samples)


def _stopped(error: RankError, crashes: dict[int, Crash], phase: str, members: range) -> Attempt:
    crash = crashes.get(error.rank) if error.kind == "raised" else None
    all_refused = all(rank in crashes and crashes[rank].is_refusal for rank in members)
    if crash and crash.is_refusal and (all_refused or phase == "preparing"):  # where the first rank alone may solve
        first = crashes.get(members[0], crash)
        return Attempt("unsupported", first.message, crash=first)

    what = f"Rank {error.rank} {error.summary}"[:_LONGEST_REASON].rstrip().removesuffix(".")
    where = f"That was in {crash.site.phase}{crash.site.place}" if crash else f"That was in {phase}"
    if crash and crash.is_spkits:
        where = f"That is an error in spkit itself, and says nothing of the code under test.\n{error.traceback}"
    status = "hung" if error.kind == "stuck" else "crashed"
    return Attempt(status, f"{what}. {where}.", error.rank, crash, phase=phase)


_Report = Sample | Meter | None  # of a rank, at the end of a phase
_running: list[Iterator[_Report]] = []  # on each rank, from one of `attempt`'s calls to the next


def _begin(parcel: Parcel, emulated: bool) -> None:
    job, lost_writes = parcel.open()
    _running[:] = [_restoring_autocast(_phases(job, emulated, lost_writes))]
    _next_phase(job.is_large)


def _restoring_autocast(phases: Iterator[_Report]) -> Iterator[_Report]:
    """Code under test may leave it on, and later right answers and their tolerances would be computed under it."""
    with keeping_autocast():
        yield from phases


def keeping_autocast() -> AbstractContextManager[None]:
    return _with_autocast(torch.is_autocast_enabled("cpu"))


@contextmanager
def _with_autocast(is_on: bool) -> Iterator[None]:
    """The CPU's, where the oracle runs. Not torch.autocast, which would keep the casts of blocks within it."""
    before = torch.is_autocast_enabled("cpu")
    torch.set_autocast_enabled("cpu", is_on)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cpu", before)


def _next_phase(is_large: bool) -> _Report:
    with always_compiled(), devices.returning_memory() if is_large else nullcontext():
        try:
            report = next(_running[0], None)
        except RuntimeError as error:  # into which a generator turns the StopIteration of the code under test
            raise error.__cause__ if isinstance(error.__cause__, StopIteration) else error  # noqa: B904
        if isinstance(report, Sample):
            _running.clear()
        return report


def _phases(job: Job, emulated: bool, lost_writes: Callable[[], list[str]]) -> Iterator[_Report]:
    group = devices.subgroup(job.members)
    if dist.get_rank() not in job.members:
        return
    with examined("preparing", (Unsupported,)):
        devices.largest(0, group)  # a group's first collective builds its communicator
        trial, had_autocast = job.prepare(group), torch.is_autocast_enabled("cpu")
    yield None

    recording, meter, backward_meter, grads = Recording(), MeterWithDirtyMemory(), None, None
    is_timed = job.timing is not None and not emulated  # emulation slows every operator, and models no speed
    with (
        on_chip(job.chip, emulated),
        torch.set_grad_enabled(trial.backward is not None),
        _under_test("setting up", setup_meter := MeterWithDirtyMemory(), job.refusals),
    ):
        trial.setup()
    yield setup_meter

    with on_chip(job.chip, emulated), torch.set_grad_enabled(trial.backward is not None):  # also the laps' warm-up
        devices.take_peak_memory()
        with _under_test("forward", meter, job.refusals), recording if is_timed else nullcontext():
            out = trial.forward()
    yield meter

    with examined("judging"):
        all_can = _get_ready_for_backward(trial, out, group)
    yield None

    if trial.backward and all_can:
        with on_chip(job.chip, emulated), _under_test("backward", backward_meter := MeterWithDirtyMemory()):
            grads = trial.backward(out)
    peak_memory_bytes = devices.take_peak_memory()
    yield backward_meter

    with examined("judging"), _with_autocast(had_autocast):
        errors, extras = trial.judge(out, grads).with_not_compared(lost_writes()), trial.extras(out)
    if backward_meter and errors.grad_error is None:
        errors = errors.with_not_compared(["the gradients, which the judge did not compare"])
    del out, grads

    laps, forward_lap = Laps(), partial(devices.timed_lap, torch.no_grad()(trial.forward), group, count_wire=True)
    with examined("a timed lap"), on_chip(job.chip, emulated):
        if job.timing and emulated:
            laps = Laps(forward_lap().bytes_wire)
        elif job.timing:
            forward = _repeat(forward_lap, job.timing, _MOST_LAPS)
            backward_ms = _backward_ms(trial, group, job.timing.repeats) if backward_meter else None
            exchange_ms = _exchange_ms(recording, meter, group, job.timing)
            laps = Laps(forward[-1].bytes_wire, _median_ms(forward), backward_ms, exchange_ms)
    yield Sample(errors, extras, meter, backward_meter, peak_memory_bytes, laps)


@contextmanager
def _under_test(phase: str, meter: Meter, refusals: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """A device runs behind its host. Its fault must show in the phase that queued it, and not in spkit's next step."""
    with examined(phase, refusals, meter):
        with meter:
            yield
        devices.finish_queue()


def _get_ready_for_backward(trial: Trial, out: Any, group: Group) -> bool:
    """Whether it is to run. It communicates, so it is for all ranks or for none."""
    if trial.backward is None:
        return False
    trial.before_backward(out)
    return not devices.largest(not trial.can_backward(out), group)


def _exchange_ms(recording: Recording, meter: Meter, group: Group, timing: Timing) -> float | None:
    if devices.largest(not (meter.complete and recording.can_replay), group):
        return None
    if not devices.largest(not recording.is_empty, group):
        return 0.0
    lap = partial(devices.timed_lap, recording.replay(), group)
    lap()  # the first touch of new memory is slow
    return _median_ms(_repeat(lap, timing, _MOST_LAPS_OF_THE_EXCHANGE))


def _backward_ms(trial: Trial, group: Group, repeats: int) -> float | None:
    """Each lap follows a forward pass of its own. The judge sees the last, since it may be what clears gradients."""
    laps: list[devices.Lap] = []
    results: dict[str, Any] = {}

    def backward() -> None:
        assert trial.backward
        with suppress(RuntimeError):  # as where `prepare` built part of the graph, which the first backward has freed
            results["grads"] = trial.backward(results["out"])

    with torch.enable_grad():
        for lap in range(1, repeats + 1):
            results.clear()
            results["out"] = trial.forward()
            if lap == repeats:
                _get_ready_for_backward(trial, results["out"], group)
            laps.append(devices.timed_lap(backward, group))
            if devices.largest("grads" not in results, group):
                return None
    trial.judge(results["out"], results["grads"])
    return _median_ms(laps)


def _repeat(lap: Callable[[], devices.Lap], timing: Timing, most: int) -> list[devices.Lap]:
    laps = [lap() for _ in range(timing.repeats)]
    while len(laps) < most and sum(each.seconds for each in laps) < timing.least_seconds:
        laps.append(lap())
    return laps


def _median_ms(laps: list[devices.Lap]) -> float:
    return 1e3 * median(lap.seconds for lap in laps)

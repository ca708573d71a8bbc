"""The one harness: a trial is prepared on the ranks, run under the meter, judged and timed.

Sweeps, `check` and `check_module` all come through `attempt`.
"""

import dis
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from spkit.errors import Unsupported
from spkit.layout.chips import Chip
from spkit.meter.emulation import on_chip
from spkit.meter.meter import Meter
from spkit.meter.replay import Recording
from spkit.ops.groups import Group
from spkit.oracle.comparison import Comparison, Errors
from spkit.ranks import devices
from spkit.ranks.blame import RankError
from spkit.ranks.ranks import Ranks

_MOST_LAPS, _MOST_LAPS_OF_THE_EXCHANGE = 25, 7
_LONGEST_REASON = 1000
LIMITS = (ValueError, AssertionError, NotImplementedError)  # what code raises on purpose, to refuse an input


@dataclass(frozen=True)
class Trial:
    """Code under test, ready to run on one rank. The bytes are those of `forward` and of `backward`."""

    forward: Callable[[], Any]
    judge: Callable[[Any, Any], Errors]  # of the output, and of what `backward` returned, or None where it did not run
    backward: Callable[[Any], Any] | None = None
    extras: Callable[[Any], dict[str, Any]] = lambda out: {}  # more columns; the first rank's count
    setup: Callable[[], Any] = lambda: None  # code under test that runs once, before `forward`
    can_backward: Callable[[Any], bool] = lambda out: True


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
    refusal: str = ""  # the name of the exception's class, where the code under test refused
    samples: tuple[Sample, ...] = ()  # by member, where it ran to the end

    @property
    def errors(self) -> Errors:
        return _worst(self.samples)

    @property
    def first_bad(self) -> Comparison | None:
        return self.errors.first_bad if self.samples else None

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
    return max((sample.errors for sample in samples), key=lambda errors: (not errors.ok, errors.max_abs_error))


def _bytes_sent(meters: list[Meter | None]) -> int | None:
    """A count that is known to be too low is no count."""
    counts = [meter.bytes_sent for meter in meters if meter and meter.complete]
    return sum(counts) if meters and len(counts) == len(meters) else None


class Refused(Exception):
    """Carries an exception that came before any communication."""


def is_emulated(chip: Chip | None, ranks: Ranks) -> bool:
    return chip is not None and chip.name != ranks.chip


def require_dtype(ranks: Ranks, dtype: str) -> None:
    if ranks.device == "npu" and dtype == "float64":
        raise Unsupported("An NPU turns float64 into float32. Use float32.")


def attempt(ranks: Ranks, job: Job, deadline: AbstractContextManager[Any] | None = None) -> Attempt:
    """`deadline` holds for the code under test alone: restarts, new groups and the oracle come before it."""
    try:
        ranks.run(_phase, job.is_large, _prepare, job.prepare, job.members)
    except RankError as error:
        if error.kind == "raised" and error.raised[error.rank].type == Unsupported.__name__:
            return Attempt("unsupported", error.raised[error.rank].message)
        return _failure(error)
    try:
        with deadline or nullcontext():
            emulated = is_emulated(job.chip, ranks)
            by_rank = ranks.run(_phase, job.is_large, _run, job.chip, emulated, job.refusals, job.timing)
    except RankError as error:
        refused = {rank: raised for rank, raised in error.raised.items() if raised.type == Refused.__name__}
        if error.kind == "raised" and refused.keys() == set(job.members):
            first = refused[job.members[0]]
            return Attempt("unsupported", first.message, refusal=first.cause)
        return _failure(error)
    samples = tuple(by_rank[rank] for rank in job.members)
    faults = _worst(samples).faults
    return Attempt("wrong" if faults else "ok", " ".join(faults), samples=samples)


def _failure(error: RankError) -> Attempt:
    summary = error.summary
    if error.kind == "raised" and error.raised[error.rank].type == Refused.__name__:
        summary = f"raised {error.raised[error.rank].message}"
    reason = f"Rank {error.rank} {summary}"[:_LONGEST_REASON]
    return Attempt("hung" if error.kind == "stuck" else "crashed", reason, error.rank)


_prepared: list[tuple[Trial, Group]] = []  # on a member, from one of `attempt`'s two calls to the other


def _phase(is_large: bool, phase: Callable[..., Any], *args: Any) -> Any:
    with devices.returning_memory() if is_large else nullcontext():
        return phase(*args)


def _prepare(prepare: Callable[[Group], Trial], members: range) -> None:
    _prepared.clear()
    group = devices.subgroup(members)
    if dist.get_rank() in members:
        devices.largest(0, group)  # a group's first collective builds its communicator
        _prepared.append((prepare(group), group))


def _run(
    chip: Chip | None, emulated: bool, refusals: tuple[type[Exception], ...], timing: Timing | None
) -> Sample | None:
    if not _prepared:
        return None
    trial, group = _prepared.pop()
    grads = backward_meter = None
    recording = Recording()
    is_timed = timing is not None and not emulated  # emulation slows every operator, and models no speed
    with on_chip(chip, emulated), torch.set_grad_enabled(trial.backward is not None):  # also the laps' warm-up
        with _metered(refusals):
            trial.setup()
        devices.take_peak_memory()
        with _metered(refusals) as meter, recording if is_timed else nullcontext():
            out = trial.forward()
        # Backward communicates, so it is for all ranks or for none.
        if trial.backward and not devices.largest(not trial.can_backward(out), group):
            with Meter() as backward_meter:
                grads = trial.backward(out)
    peak_memory_bytes = devices.take_peak_memory()
    errors, extras = trial.judge(out, grads), trial.extras(out)
    del out, grads

    laps, forward_lap = Laps(), partial(devices.timed_lap, torch.no_grad()(trial.forward), group, count_wire=True)
    with on_chip(chip, emulated):
        if timing and emulated:
            laps = Laps(forward_lap().bytes_wire)
        elif timing:
            forward = _repeat(forward_lap, timing, _MOST_LAPS)
            backward_ms = _backward_ms(trial, group, timing.repeats) if backward_meter else None
            exchange_ms = _exchange_ms(recording, meter, group, timing)
            laps = Laps(forward[-1].bytes_wire, _median_ms(forward), backward_ms, exchange_ms)
    return Sample(errors, extras, meter, backward_meter, peak_memory_bytes, laps)


@contextmanager
def _metered(refusals: tuple[type[Exception], ...]) -> Iterator[Meter]:
    meter = Meter()
    try:
        with meter:
            yield meter
    except refusals as error:
        if meter.calls or not meter.complete or _is_slip(error):
            raise
        raise Refused(str(error) if isinstance(error, Unsupported) else f"{type(error).__name__}: {error}") from error


def _is_slip(error: Exception) -> bool:
    """Whether the code is at fault whatever its input: a name that is not there, or a call with the wrong arguments."""
    if isinstance(error, TypeError):  # a limit where a `raise` statement made it, and not Python itself
        origin = error.__traceback__
        while origin and origin.tb_next:
            origin = origin.tb_next
        return not origin or dis.opname[origin.tb_frame.f_code.co_code[origin.tb_lasti]] != "RAISE_VARARGS"
    return isinstance(error, NameError | AttributeError)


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
        for _ in range(repeats):
            results.clear()
            results["out"] = trial.forward()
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

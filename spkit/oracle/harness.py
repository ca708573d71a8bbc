"""The one harness: a trial is prepared on the ranks, run under the meter, judged and timed.

Sweeps, `check` and `check_module` all come through `attempt`.
"""

import dis
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from spkit.errors import Unsupported
from spkit.layout.chips import Chip
from spkit.meter.emulation import on_chip
from spkit.meter.meter import Meter
from spkit.ops.groups import Group
from spkit.oracle.comparison import Comparison, Errors
from spkit.ranks import devices
from spkit.ranks.blame import RankError
from spkit.ranks.ranks import Ranks

# A quick point is repeated beyond `repeats` until it has had this long, since its laps are the noisy ones.
_QUICK_S, _MOST_LAPS = 0.1, 25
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


@dataclass(frozen=True)
class Job:
    prepare: Callable[[Group], Trial]  # on each member. It makes inputs and right answers, and runs no code under test.
    members: range
    chip: Chip | None
    refusals: tuple[type[Exception], ...]  # raised before any communication, these mean "unsupported"
    repeats: int | None = None  # the fewest timed laps. None for no lap, and so no time and no wire bytes.


@dataclass(frozen=True)
class Sample:
    """What one rank saw."""

    errors: Errors
    extras: dict[str, Any]
    forward: Meter
    backward: Meter | None
    peak_memory_bytes: int | None
    bytes_wire: int | None
    time_ms: float | None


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
        ranks.run(_prepare, job.prepare, job.members)
    except RankError as error:
        if error.kind == "raised" and error.raised[error.rank].type == Unsupported.__name__:
            return Attempt("unsupported", error.raised[error.rank].message)
        return _failure(error)
    try:
        with deadline or nullcontext():
            by_rank = ranks.run(_run, job.chip, is_emulated(job.chip, ranks), job.refusals, job.repeats)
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


def _prepare(prepare: Callable[[Group], Trial], members: range) -> None:
    _prepared.clear()
    group = devices.subgroup(members)
    if dist.get_rank() in members:
        devices.largest(0, group)  # a group's first collective builds its communicator
        _prepared.append((prepare(group), group))


def _run(
    chip: Chip | None, emulated: bool, refusals: tuple[type[Exception], ...], repeats: int | None
) -> Sample | None:
    if not _prepared:
        return None
    trial, group = _prepared.pop()
    grads = backward_meter = None
    with on_chip(chip, emulated), torch.set_grad_enabled(trial.backward is not None):  # also the laps' warm-up
        with _metered(refusals):
            trial.setup()
        devices.take_peak_memory()
        with _metered(refusals) as meter:
            out = trial.forward()
        # Backward communicates, so it is for all ranks or for none.
        if trial.backward and not devices.largest(not trial.can_backward(out), group):
            with Meter() as backward_meter:
                grads = trial.backward(out)
    peak_memory_bytes = devices.take_peak_memory()
    errors, extras = trial.judge(out, grads), trial.extras(out)
    del out, grads

    bytes_wire = time_ms = None
    if repeats is not None:
        with on_chip(chip, emulated), torch.no_grad():
            bytes_wire, time_ms = _laps(trial.forward, group, 0 if emulated else repeats)
    if emulated:  # emulation slows every operator, and models no speed
        time_ms = None
    return Sample(errors, extras, meter, backward_meter, peak_memory_bytes, bytes_wire, time_ms)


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


def _laps(forward: Callable[[], Any], group: Group, repeats: int) -> tuple[int | None, float]:
    """The last lap's wire bytes on this rank, and the median of the slowest rank's times in ms."""
    laps = [devices.timed_lap(forward, group, count_wire=True) for _ in range(max(repeats, 1))]
    while repeats and len(laps) < _MOST_LAPS and sum(lap.seconds for lap in laps) < _QUICK_S:
        laps.append(devices.timed_lap(forward, group, count_wire=True))
    return laps[-1].bytes_wire, 1e3 * median(lap.seconds for lap in laps)

"""What an exception on a rank says: where it came from, and whether it is a limit, a bug, or spkit's own fault."""

import dis
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any, NamedTuple

import torch

from spkit.errors import Unsupported
from spkit.meter.meter import Meter

LIMITS = (ValueError, AssertionError, NotImplementedError)  # what code raises on purpose, to refuse an input
_NOT_UNDER_TEST = {"spkit", "torch", "torch_npu", *sys.stdlib_module_names}
_HAND_ON = ("call", "__torch_dispatch__")  # the meter's functions that only pass the user's arguments on


class Site(NamedTuple):
    """Crashes with the same one are one fault."""

    exception: str
    phase: str
    file: str = ""  # the innermost that is not torch's, spkit's or Python's own, if there is any
    line: int = 0
    function: str = ""

    @property
    def place(self) -> str:
        """To end a sentence with."""
        return f", in {self.function} at {self.file}:{self.line}" if self.file else ""


class Crash(NamedTuple):
    site: Site
    message: str
    is_refusal: bool  # it may stand for a limit, and came before any communication
    is_deliberate: bool  # as a limit usually is
    is_slip: bool  # the code is at fault whatever its input: a name that is not there, or a call that does not fit
    is_spkits: bool
    default_device: str = "cpu"  # torch's, at the time
    meter: Meter | None = None  # of the phase, as far as it got


@contextmanager
def examined(phase: str, refusals: tuple[type[Exception], ...] = (), meter: Meter | None = None) -> Iterator[None]:
    """An exception from the block takes its `Crash` to the driver."""
    try:
        yield
    except Exception as error:
        has_communicated = meter is not None and (bool(meter.calls) or not meter.complete)
        crash = _examine(error, phase, () if has_communicated else refusals)
        error.spkit_details = crash._replace(meter=meter)  # type: ignore[attr-defined]
        raise


def _examine(error: Exception, phase: str, refusals: tuple[type[Exception], ...]) -> Crash:
    frames = list(_frames(error.__traceback__))
    under_test = [frame for frame in frames if _module(frame).partition(".")[0] not in _NOT_UNDER_TEST]
    where: tuple[Any, ...] = ()
    if under_test:
        code = under_test[-1].tb_frame.f_code
        where = code.co_filename, under_test[-1].tb_lineno, code.co_name

    last = frames[-1]
    by_a_statement = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    is_deliberate = by_a_statement and (isinstance(error, LIMITS) or last in under_test)
    is_slip = isinstance(error, NameError | AttributeError | ImportError) or (
        isinstance(error, TypeError) and not by_a_statement
    )
    in_the_meter = _module(last).startswith("spkit.meter") and last.tb_frame.f_code.co_name not in _HAND_ON
    in_the_oracle = phase in ("preparing", "judging") and not under_test
    is_spkits = (in_the_meter or in_the_oracle) and not by_a_statement
    return Crash(
        Site(type(error).__name__, phase, *where),
        str(error) if isinstance(error, Unsupported) else f"{type(error).__name__}: {error}",
        is_refusal=isinstance(error, refusals) and not is_slip and not is_spkits,
        is_deliberate=is_deliberate or isinstance(error, NotImplementedError),
        is_slip=is_slip,
        is_spkits=is_spkits,
        default_device=torch.get_default_device().type,
    )


def _frames(frame: TracebackType | None) -> Iterator[TracebackType]:
    while frame:
        yield frame
        frame = frame.tb_next


def _module(frame: TracebackType) -> str:
    return str(frame.tb_frame.f_globals.get("__name__"))

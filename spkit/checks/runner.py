"""What the cases of one check share: the ranks, the settings, and a fair deadline."""

import time
from collections.abc import Callable
from dataclasses import replace
from pickle import PickleError
from typing import Any

from spkit.checks import never_tried
from spkit.checks.settings import unlike_here
from spkit.checks.verdict import FAILING
from spkit.errors import one_of, seconds, whole
from spkit.layout.chips import CHIPS, Chip, find_chip
from spkit.layout.padding import ALL_ORDERS, Layout, find_layout
from spkit.layout.problem import float_dtype
from spkit.ops.groups import Group
from spkit.oracle.comparison import PLAIN_ROUNDING
from spkit.oracle.harness import Attempt, Job, Trial, attempt, is_emulated, require_dtype
from spkit.ranks.blame import RankError
from spkit.ranks.ranks import Ranks
from spkit.text.display import count_text
from spkit.text.values import flag

_COLD_START_S = 10  # added to the deadline of the first call in a process, which may load libraries
_EXTENSIONS = 9  # of the deadline, for ranks that are computing or compiling and not waiting
_HANGS_S = 30  # once hangs have taken this long, cases like them are left out
_JUST_PAST = 2  # times the tolerance
_USED_BEFORE = "These ranks ran other code before the check. If only this case fails, try after ranks.restart()."
KEPT_STATE = "ranks that keep what was set up on them before the check, since these got new processes on the way"

WHOLE = "whole"  # the order in which the code under test does the cutting
Prepare = Callable[[Group], Trial]
Where = Callable[[Any], Any] | None


def is_just_past(found: Attempt) -> bool:
    return found.status == "wrong" and (found.excess or 0) <= _JUST_PAST


def is_rounding(found: Attempt) -> bool:
    """Just past the tolerance, and gone in a wider dtype. A tiny error may stay, from steps that are always float32."""
    is_tiny = all(each.row_error <= PLAIN_ROUNDING for each in found.errors.wrong)
    return is_just_past(found) and (found.passes_when_wider if is_tiny else found.is_right_when_wider)


class Runner:
    def __init__(
        self,
        ranks: Ranks,
        *,
        chip: str | Chip | None,
        dtype: object,
        order: str | Layout,
        seed: int,
        timeout: float,
        backward: bool,
        refusals: tuple[type[Exception], ...],
        where: Where = None,
        strict: bool = False,
    ) -> None:
        if not isinstance(ranks, Ranks):
            raise ValueError(f"ranks must be a spkit.Ranks, such as spkit.Ranks(4), not {ranks!r}.")
        self.ranks, self.timeout, self.refusals = ranks, seconds("timeout", timeout), refusals
        self.chip = find_chip(chip) if chip else CHIPS.get(ranks.chip)
        self.dtype, self.cuts_itself = float_dtype(dtype), order == WHOLE
        self.order = "contiguous" if self.cuts_itself else order
        if isinstance(order, Layout):
            find_layout(order, order.seq_len, ranks.world_size)
        else:
            one_of("order", order, (*ALL_ORDERS, WHOLE))
        self.seed, self.backward = whole("seed", seed, 0), flag("backward", backward)
        if where is not None and not callable(where):
            raise ValueError(f"where must be a function of a case, such as lambda case: case.causal, not {where!r}.")
        self.where, self.strict = where or (lambda case: True), flag("strict", strict)
        require_dtype(ranks, self.dtype)
        self.before_each_run: Callable[[], None] = lambda: None
        self._warm_up: Job | None = None  # one that is known to finish
        self._first_start, self._warmed_start = ranks.starts, 0
        self._start_with_a_past = None if ranks.are_new else ranks.starts
        self._hung_traits: list[set[str]] = []
        self._hung_s = 0.0
        self._other_settings: list[str] = []

    def require_sendable(self, code: object, words: str) -> None:
        """Code that cannot be loaded on the ranks is an error, and no verdict."""
        try:
            self._other_settings = list(unlike_here(self.ranks, code))
        except (TypeError, PickleError) as error:
            raise ValueError(f"spkit cannot send {words} to the ranks: {error}") from error
        except RankError as error:
            summary = f"could not load {words}. It {error.summary}"
            raise RankError(error.rank, error.kind, summary, error.traceback, error.raised) from None

    def run(self, prepare: Callable[[str], Prepare], members: range, traits: set[str], dtype: str) -> Attempt | None:
        """`prepare` takes a dtype. An error just past the tolerance that is gone in a wider one is rounding."""
        found = self.run_once(prepare(dtype), members, traits)
        if not found or not is_just_past(found):
            return found
        found = self.with_wider_run(found, prepare, members, dtype)
        return self.as_rounding(found, dtype) if is_rounding(found) else found

    def with_wider_run(self, found: Attempt, prepare: Callable[[str], Prepare], members: range, dtype: str) -> Attempt:
        wider = self.wider_than(dtype)
        if found.when_wider or not wider:
            return found
        return replace(found, when_wider=self.run_once(prepare(wider), members, set()))

    def as_rounding(self, found: Attempt, dtype: str) -> Attempt:
        reason = f"{found.reason} It counts as rounding, since {self.wider_than(dtype)} passes."
        reason += " A slight fault in this dtype alone, or in what is kept for it, would look the same."
        return replace(found, status="ok", reason=reason)

    def wider_than(self, dtype: str) -> str | None:
        if dtype in ("float16", "bfloat16"):
            return "float32"
        return "float64" if dtype == "float32" and self.ranks.device != "npu" else None

    def fails(self, found: Attempt) -> bool:
        return found.status in FAILING or (self.strict and found.was_refused)

    def run_once(self, prepare: Prepare, members: range, traits: set[str]) -> Attempt | None:
        """None where the case has all the `traits` that the hung ones share, and those have taken long enough."""
        if self._hung_s > _HANGS_S and set.intersection(*self._hung_traits) <= traits:
            return None
        start = time.monotonic()
        self.ranks.run(int)  # restarts them, if the last case left them unusable
        if self._warm_up and self._warmed_start != self.ranks.starts:
            self._attempt(self._warm_up)
        job = Job(prepare, members, self.chip, self.refusals)
        found = self._attempt(job)
        if found.status == "hung":
            self._hung_traits.append(traits)
            self._hung_s += time.monotonic() - start
        elif found.samples and len(members) == self.ranks.world_size:
            self._warm_up = self._warm_up or job
        return found

    def run_afresh(self, prepare: Prepare, members: range) -> Attempt:
        """As the first call that its processes ever make."""
        self.ranks.restart()
        self.ranks.run(int)
        return self._attempt(Job(prepare, members, self.chip, self.refusals))

    def _attempt(self, job: Job) -> Attempt:
        self.before_each_run()
        is_cold = self._warmed_start != self.ranks.starts
        timeout = self.timeout + _COLD_START_S if is_cold else self.timeout
        found = attempt(self.ranks, job, self.ranks.deadline(timeout, extensions=_EXTENSIONS))
        if found.crash and not found.crash.site.file and found.crash.default_device != "cpu":
            self.ranks.restart()
            raise ValueError(
                f"torch's default device on the ranks is {found.crash.default_device}, and spkit's own steps need the "
                "CPU. In place of torch.set_default_device, put your code in `with torch.device(...)`."
            )
        if found.crash and found.crash.is_spkits:
            raise RuntimeError(found.reason)
        if found.broke_the_ranks and self.ranks.starts == self._start_with_a_past:
            return replace(found, reason=f"{found.reason} {_USED_BEFORE}")
        if found.samples:
            self._warmed_start = self.ranks.starts
        return found

    @property
    def not_tried(self) -> list[str]:
        return [
            *self._other_settings,
            *(never_tried.OF_BACKWARD if self.backward else ["backward", "forward with gradients enabled"]),
            f"more than {count_text(self.ranks.world_size, 'rank')}",
            *([KEPT_STATE] if self.ranks.starts != self._first_start else []),
            *(() if self.cuts_itself else never_tried.OF_SHARDS),
            *never_tried.OF_ANY,
        ]

    def __str__(self) -> str:
        words = [f"{count_text(self.ranks.world_size, f'{self.ranks.device} rank')} in {self.dtype}"]
        if isinstance(self.order, Layout):
            words.append(f"a {self.order.name} layout of {count_text(self.order.seq_len, 'token')}")
        elif self.order != "contiguous":
            words.append(f"{self.order} order")
        elif self.cuts_itself:
            words.append("with whole inputs")
        if self.ranks.cpu_kernels:
            words.append("with CPU substitutes for accelerator kernels")
        if self.chip and is_emulated(self.chip, self.ranks):
            words.append(f"emulating the {self.chip.name.upper()}")
        if not self.backward:
            words.append("forward only")
        if self.strict:
            words.append("strictly")
        return ", ".join(words)

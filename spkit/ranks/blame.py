"""Which rank is at fault, when a call fails on some and its peers fail or wait because of that."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_PEER_HAS_GONE = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")


class Raised(NamedTuple):
    type: str
    message: str
    traceback: str
    cause: str = ""  # the type of the exception that this one was raised from


class State(NamedTuple):
    entered: dict[str, int]  # how many collectives the rank has entered during this call, in each of its groups
    stack: str  # where its main thread is


class RankError(RuntimeError):
    """A rank raised, died or was stuck. `rank` is the one that failed first, and `kind` says which of the three."""

    def __init__(
        self, rank: int, kind: str, summary: str, traceback: str = "", raised: dict[int, Raised] | None = None
    ) -> None:
        super().__init__(f"Rank {rank} {summary}" + (f"\n\n{traceback.rstrip()}" if traceback else ""))
        self.rank, self.kind, self.summary, self.traceback = rank, kind, summary, traceback
        self.raised = raised or {}  # every rank's exception, in the order in which they came

    def __reduce__(self) -> tuple[Any, ...]:
        return RankError, (self.rank, self.kind, self.summary, self.traceback, self.raised)


@dataclass
class Outcome:
    """What is known of one call so far, by rank."""

    world_size: int
    results: dict[int, bytes] = field(default_factory=dict)
    raised: dict[int, Raised] = field(default_factory=dict)
    lost: dict[int, str] = field(default_factory=dict)
    states: dict[int, State] = field(default_factory=dict)
    cpu_seconds: dict[int, float] = field(default_factory=dict)

    @property
    def pending(self) -> list[int]:
        answered = self.results.keys() | self.raised.keys() | self.lost.keys()
        return [rank for rank in range(self.world_size) if rank not in answered]

    @property
    def decided(self) -> bool:
        """All have answered, or one has failed."""
        return not self.pending or bool(self.raised or self.lost)

    @property
    def own_faults(self) -> list[int]:
        return [rank for rank, error in self.raised.items() if not _PEER_HAS_GONE.search(error.message)]

    def lead(self, rank: int) -> tuple[bool, bool]:
        """Whether the rank has entered more collectives than some peer, and whether fewer."""
        entered = self.states[rank].entered if rank in self.states else {}
        gaps = [
            n - theirs[group] for theirs, _ in self.states.values() for group, n in entered.items() if group in theirs
        ]
        return any(gap > 0 for gap in gaps), any(gap < 0 for gap in gaps)

    def error(self, timeout_s: float, last_words: dict[int, str]) -> RankError:
        if self.lost:
            rank, how = next(iter(self.lost.items()))
            return RankError(rank, "died", how, last_words.get(rank, "")[-4000:], self.raised)
        if self.raised:
            rank = (self.own_faults or list(self.raised))[0]
            raised = self.raised[rank]
            return RankError(rank, "raised", f"raised {raised.type}: {raised.message}", raised.traceback, self.raised)
        rank = min(range(self.world_size), key=self._innocence)
        if rank not in self.states:
            return RankError(rank, "stuck", f"was stuck past the deadline of {timeout_s:g} s, and does not answer.")
        if rank in self.pending:
            summary = f"was stuck past the deadline of {timeout_s:g} s."
            return RankError(rank, "stuck", summary, "It was here:\n" + self.states[rank].stack)
        waiting = self.pending[0]
        summary = f"returned without entering a collective in which rank {waiting} was stuck for {timeout_s:g} s."
        return RankError(rank, "stuck", summary, f"Rank {waiting} was here:\n" + self.states[waiting].stack)

    def _innocence(self, rank: int) -> tuple[bool, ...]:
        """All ranks time out together. The culprit is silent, or behind the others, or not waiting for them."""
        if rank not in self.states:
            return (False,)
        ahead, behind = self.lead(rank)
        return True, ahead, not behind, rank not in self.pending, "torch/distributed" in self.states[rank].stack

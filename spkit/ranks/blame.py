"""Which rank is at fault, when a call fails on some and its peers fail or wait because of that."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, NamedTuple

_PEER_HAS_GONE = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")
_IN_SEND_OR_RECV = re.compile(r'distributed_c10d.py", line \d+, in (send|recv)\w*$', re.MULTILINE)


class Raised(NamedTuple):
    type: str
    message: str
    traceback: str
    details: Any = None  # what the exception carried as `spkit_details`


class State(NamedTuple):
    entered: dict[str, int]  # how many collectives the rank has entered during this call, in each of its groups
    stack: str  # where its main thread is

    @property
    def waits_for_one_peer(self) -> bool:
        return bool(_IN_SEND_OR_RECV.search(self.stack))

    @property
    def is_in_a_collective(self) -> bool:
        """For certain. A wait for a handle shows no frame of torch's, and may be for a send."""
        return "distributed_c10d.py" in self.stack and not self.waits_for_one_peer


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

    def _is_ahead_of(self, rank: int, peer: int) -> bool:
        """In a group of both, it has entered more collectives."""
        if rank not in self.states or peer not in self.states:
            return False
        theirs = self.states[peer].entered
        return any(count > theirs.get(group, count) for group, count in self.states[rank].entered.items())

    def is_ahead(self, rank: int) -> bool:
        return any(self._is_ahead_of(rank, peer) for peer in self.states)

    def _is_behind(self, rank: int) -> bool:
        return any(self._is_ahead_of(peer, rank) for peer in self.states)

    @property
    def all_wait_for_one_that_returned(self) -> bool:
        return all(any(self._is_ahead_of(rank, peer) for peer in self.results) for rank in self.pending)

    def has_communicated(self, rank: int) -> bool:
        return rank in self.states and any(self.states[rank].entered.values())

    @property
    def ranks_can_go_on(self) -> bool:
        """All are back, with no collective half entered and no connection broken."""
        in_step = all(state.entered and not self.is_ahead(rank) for rank, state in self.states.items())
        from_backend = any("gloo" in raised.message for raised in self.raised.values())  # it has no class of its own
        return in_step and not (self.pending or self.lost or from_backend)

    def error(self, timeout_s: float, last_words: dict[int, str]) -> RankError:
        if self.lost:
            rank, how = next(iter(self.lost.items()))
            return RankError(rank, "died", how, last_words.get(rank, "")[-4000:], self.raised)
        if self.raised:
            rank = (self.own_faults or list(self.raised))[0]
            raised = self.raised[rank]
            return RankError(rank, "raised", f"raised {raised.type}: {raised.message}", raised.traceback, self.raised)
        for rank, peer in combinations(self.pending, 2):
            if self._is_ahead_of(rank, peer) and self._is_ahead_of(peer, rank):
                summary = (
                    f"was stuck past the deadline of {timeout_s:g} s. It and rank {peer} have each entered a call "
                    "that the other has not, so either may be at fault."
                )
                return RankError(rank, "stuck", summary, "It was here:\n" + self.states[rank].stack)
        rank = self._stuck_rank()
        if rank not in self.states:
            return RankError(rank, "stuck", f"was stuck past the deadline of {timeout_s:g} s, and does not answer.")
        if rank in self.pending:
            summary = f"was stuck past the deadline of {timeout_s:g} s."
            return RankError(rank, "stuck", summary, "It was here:\n" + self.states[rank].stack)
        return self._after_a_return(rank, timeout_s)

    def _after_a_return(self, returned: int, timeout_s: float) -> RankError:
        """The counts include sends, which a rank that has nothing to send rightly leaves out."""
        ahead = [rank for rank in self.pending if self._is_ahead_of(rank, returned)]
        waiting = (ahead or self.pending)[0]
        state = self.states[waiting]
        here, stuck = f"Rank {waiting} was here:\n{state.stack}", f"was stuck for {timeout_s:g} s"
        if ahead and state.is_in_a_collective:
            summary = f"returned without entering a collective in which rank {waiting} {stuck}."
            return RankError(returned, "stuck", summary, here)
        advice = f"See whether rank {returned} left out a call, or two ranks both send first."
        if state.waits_for_one_peer and len(self.pending) > 1:
            summary = f"{stuck} in a send or a receive, while rank {returned} had returned. {advice}"
            return RankError(waiting, "stuck", summary, here)
        return RankError(returned, "stuck", f"returned, while rank {waiting} {stuck}. {advice}", here)

    def _stuck_rank(self) -> int:
        """All ranks time out together. Each clue, strongest first, narrows the suspects if it fits any of them."""
        suspects = list(range(self.world_size))
        if silent := [rank for rank in suspects if rank not in self.states]:
            return silent[0]
        clues: list[Callable[[int], bool]] = [
            self._is_behind,
            lambda rank: not self.is_ahead(rank),
            lambda rank: rank in self.pending,
            lambda rank: "torch/distributed" not in self.states[rank].stack,  # so it is waiting for nobody
        ]
        for clue in clues:
            suspects = list(filter(clue, suspects)) or suspects
        return suspects[0]

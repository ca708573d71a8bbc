"""Metered bytes: what a rank hands to torch.distributed for other ranks."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from warnings import warn

import torch.distributed as dist

from spkit.layout.display import bytes_text, count_text
from spkit.meter.calls import Call as Call
from spkit.meter.calls import Calls
from spkit.meter.collective import Collective
from spkit.meter.origin import find_origin
from spkit.meter.watch import Watch
from spkit.ops.internals import collectives_by_group, collectives_entered

_counting = threading.Lock()


class Meter(Watch):
    """Counts what this rank sends within the block. It slows every operator, so time with it off.

    The backend numbers every call that reaches it. Numbers that the meter did not see are `calls_missed`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls = Calls()
        self.calls_missed = 0
        self._numbers: dict[str, int] = {}  # by group, the backend's number up to which all is accounted for
        self._in_flight: Counter[str] = Counter()  # by group, over all threads

    def __enter__(self) -> "Meter":
        self._numbers = collectives_by_group()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        for name, number in collectives_by_group().items():
            self._count_missed(name, number)
        if self.calls_missed and exception[0] is None:
            warn(self._caveat.strip(), RuntimeWarning, stacklevel=2)

    @contextmanager
    def around(self, collective: Collective) -> Iterator[None]:
        self.calls.append(call := Call.of(collective, find_origin()))
        try:
            with self.accounting(collective.group):
                yield
        except BaseException:  # refused, so nothing was sent
            self.calls.remove(call)
            raise

    @contextmanager
    def accounting(self, group: dist.ProcessGroup) -> Iterator[None]:
        """The numbers taken within are seen. One call may take several, as gloo's reduce-scatter of a list does."""
        name = group.group_name
        with _counting:
            if not self._in_flight[name]:
                self._count_missed(name, collectives_entered(group) or 0)
            self._in_flight[name] += 1
        try:
            yield
            with _counting:
                self._numbers[name] = collectives_entered(group) or 0
        finally:
            with _counting:
                self._in_flight[name] -= 1

    def _count_missed(self, group_name: str, number: int) -> None:
        if (calls := number - self._numbers.get(group_name, 0)) > 0:  # below 0 where a group was made anew
            self.missed(calls)
        self._numbers[group_name] = number

    def missed(self, calls: int) -> None:
        self.calls_missed += calls

    @property
    def complete(self) -> bool:
        """False where calls reached the backend unseen, so that the byte counts are too low."""
        return not self.calls_missed

    @property
    def _caveat(self) -> str:
        if self.complete:
            return ""
        return f" The meter's count is incomplete: {count_text(self.calls_missed, 'call')} reached the backend unseen."

    @property
    def bytes_sent(self) -> int:
        return sum(call.bytes_sent for call in self.calls)

    @property
    def bytes_to(self) -> dict[int, int]:
        """By global rank of the receiver: one row of the traffic matrix."""
        return dict(sum((Counter(call.bytes_to) for call in self.calls), Counter()))

    def __repr__(self) -> str:
        missed = "" if self.complete else f", incomplete: calls_missed={self.calls_missed}"
        return f"Meter(bytes_sent={self.bytes_sent}, calls={len(self.calls)}{missed})"

    def _repr_html_(self) -> str:
        calls = count_text(len(self.calls), "call")
        return self.calls._repr_html_(f"{bytes_text(self.bytes_sent)} sent in {calls}.{self._caveat}")

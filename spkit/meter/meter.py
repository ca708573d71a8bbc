"""Metered bytes: what a rank hands to torch.distributed for other ranks."""

import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from warnings import warn

import torch.distributed as dist
from torch import Tensor

from spkit.layout.chips import dtype_name
from spkit.meter.collective import Collective, Origin, find_origin
from spkit.meter.internals import collectives_by_group, collectives_entered
from spkit.meter.watch import Watch
from spkit.text.display import bytes_text, count_text, html_table, spans_text


@dataclass(frozen=True)
class Call:
    kind: str
    dtype: str
    bytes_to: dict[int, int]  # by global rank
    op: str = ""  # of a reduction
    shape: tuple[int, ...] = ()
    group: tuple[int, ...] = ()  # its global ranks
    phase: str = "forward"  # or "backward"
    file: str = ""  # and line: the innermost of the user's own code
    line: int = 0

    @classmethod
    def of(cls, collective: Collective, origin: Origin) -> "Call":
        group, tensors = collective.group, collective.inputs or collective.outputs
        ranks = tuple(dist.get_process_group_ranks(group))
        sent = {ranks[peer]: n for peer, n in collective.addressed().items() if n and peer != group.rank()}
        dtype = dtype_name(tensors[0].dtype) if tensors else ""
        where = origin.phase, origin.file, origin.line
        return cls(collective.kind, dtype, sent, collective.op, _shape(tensors), ranks, *where)

    @property
    def bytes_sent(self) -> int:
        return sum(self.bytes_to.values())

    @property
    def site(self) -> "Site":
        return Site(*(getattr(self, name) for name in Site._fields))


class Started(NamedTuple):
    call: Call
    peer: int | None  # by global rank: the root, or the other end of a send or a receive


def _shape(tensors: list[Tensor]) -> tuple[int, ...]:
    """Several tensors count as their stack or, where their shapes differ, as one flat buffer."""
    shapes = [tuple(x.shape) for x in tensors]
    if len(shapes) < 2:
        return shapes[0] if shapes else ()
    return (len(shapes), *shapes[0]) if len(set(shapes)) == 1 else (sum(x.numel() for x in tensors),)


def ranks_text(ranks: Iterable[int]) -> str:
    """(0, 1, 2, 7) -> '0-2, 7'"""
    spans: list[range] = []
    for rank in ranks:
        start = spans.pop().start if spans and spans[-1].stop == rank else rank
        spans.append(range(start, rank + 1))
    return spans_text(*spans)


class Site(NamedTuple):
    """What the calls in one row of the table have in common."""

    file: str
    line: int
    kind: str
    op: str
    dtype: str
    shape: tuple[int, ...]
    group: tuple[int, ...]
    phase: str

    @property
    def where(self) -> str:
        return f"{self.file.removeprefix(os.getcwd() + os.sep)}:{self.line}" if self.file else "inside a library"

    @property
    def collective(self) -> str:
        return f"{self.kind} ({self.op})" if self.op else self.kind


@dataclass
class Total:
    calls: int = 0
    bytes_sent: int = 0


class ByLine(dict[Site, Total]):
    """Calls and bytes for each site, in the order of their first calls."""

    HEADER = ("line", "collective", "dtype", "shape", "group", "phase", "calls", "bytes sent")

    def add(self, call: Call) -> None:
        total = self.setdefault(call.site, Total())
        total.calls += 1
        total.bytes_sent += call.bytes_sent

    def rows(self) -> Iterable[tuple[object, ...]]:
        for site, total in self.items():
            what = site.collective, site.dtype, list(site.shape), ranks_text(site.group), site.phase
            yield site.where, *what, f"{total.calls:,}", f"{total.bytes_sent:,}"


class Calls(list[Call]):
    """A list, which a notebook displays as the table by line."""

    def by_line(self) -> ByLine:
        table = ByLine()
        for call in self:
            table.add(call)
        return table

    def _repr_html_(self, caption: str = "") -> str:
        return html_table(caption, ByLine.HEADER, self.by_line().rows())


_counting = threading.Lock()


class Meter(Watch):
    """Counts what this rank sends within the block. It slows every operator, so time with it off.

    The backend numbers every call that reaches it. Numbers that the meter did not see are `calls_missed`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls = Calls()
        self.started: list[Started] = []
        self.groups_made = 0  # by the kind of new_group that every rank must call
        self.calls_missed = 0
        self._numbers: dict[str, int] = {}  # by group, the backend's number up to which all is accounted for
        self._in_flight: Counter[str] = Counter()  # by group, over all threads

    def __enter__(self) -> "Meter":
        self._numbers, self._groups_before = collectives_by_group(), dist.get_pg_count()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self.groups_made += dist.get_pg_count() - self._groups_before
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
        self.started.append(Started(call, collective.global_peer))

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

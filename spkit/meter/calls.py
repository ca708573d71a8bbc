"""A call as the meter records it, and the table of calls by line."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from spkit.layout.chips import dtype_name
from spkit.layout.display import html_table, spans_text
from spkit.meter.collective import Collective
from spkit.meter.origin import Origin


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

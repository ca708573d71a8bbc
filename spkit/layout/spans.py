"""Sets of token positions, as rising runs."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from operator import attrgetter

Spans = tuple[range, ...]


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def count(spans: Iterable[range]) -> int:
    return sum(map(len, spans))


def union(spans: Iterable[range]) -> Spans:
    """The same positions as sorted runs that do not touch."""
    runs: list[range] = []
    for span in sorted(spans, key=attrgetter("start")):
        if runs and span.start <= runs[-1].stop:
            runs[-1] = range(runs[-1].start, max(runs[-1].stop, span.stop))
        else:
            runs.append(span)
    return tuple(runs)


def intersection(a: Spans, b: Spans) -> Spans:
    """The positions in both. It takes time for each run of the shorter, and for each run that it returns."""
    if len(a) > len(b):
        a, b = b, a
    return tuple(both for span in a for both in _within(span, b))


def _within(span: range, spans: Spans) -> Iterator[range]:
    first = bisect_right(spans, span.start, key=attrgetter("stop"))
    last = bisect_left(spans, span.stop, key=attrgetter("start"))
    return (overlap(span, other) for other in spans[first:last])


class Tally:
    """Counts the positions of some runs that lie below a given one. Where runs overlap, each of them counts."""

    def __init__(self, spans: Iterable[range]) -> None:
        edges = sorted(edge for span in spans for edge in ((span.start, 1), (span.stop, -1)))
        self._edges = [at for at, _ in edges]
        self._open = [0, *accumulate(sign for _, sign in edges)]
        self._sums = [0, *accumulate(sign * at for at, sign in edges)]
        self._squares = [0, *accumulate(sign * at * (at + 1) for at, sign in edges)]

    def below(self, n: int) -> int:
        passed = bisect_left(self._edges, n)
        return n * self._open[passed] - self._sums[passed]

    def within(self, spans: Iterable[range]) -> int:
        return sum(self.below(span.stop) - self.below(span.start) for span in spans)

    def sum_below(self, n: int) -> int:
        """sum(self.below(i) for i in range(n))"""
        passed = bisect_left(self._edges, n)
        return (n * (n - 1) * self._open[passed] - 2 * n * self._sums[passed] + self._squares[passed]) // 2

"""Which keys a query may see, as arithmetic on positions."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from spkit.errors import whole
from spkit.layout.spans import Spans, Tally, overlap, union


@dataclass(frozen=True)
class Mask:
    """Token i sees token j where they share a document, |i - j| < window and, if causal, j <= i."""

    bounds: tuple[int, ...]  # of the documents: strictly rising from 0 to S
    causal: bool
    window: int | None

    @classmethod
    def of(
        cls, seq_len: int, causal: bool = False, cu_seqlens: Iterable[int] | None = None, window: int | None = None
    ) -> "Mask":
        bounds = [0, seq_len] if cu_seqlens is None else [whole("Each of cu_seqlens", n, 0) for n in cu_seqlens]
        if fault := _first_fault(bounds, seq_len):
            raise ValueError(
                f"cu_seqlens must rise from 0 to seq_len, {seq_len}, but {fault}. "
                "Pass the documents' bounds in the whole, unpadded sequence."
            )
        if window is not None:
            window = whole("window", window)
        return cls(tuple(dict.fromkeys(bounds)), bool(causal), window if window and window < seq_len else None)

    @property
    def behind(self) -> int:
        """How many earlier tokens a query can see at most."""
        return (self.window or self.bounds[-1]) - 1

    @property
    def ahead(self) -> int:
        return 0 if self.causal else self.behind

    def by_document(self, queries: range) -> Iterator[tuple[range, range]]:
        """Each document that `queries` touch, with their part of it."""
        first, last = bisect_right(self.bounds, queries.start) - 1, bisect_right(self.bounds, queries.stop - 1)
        for start, stop in pairwise(self.bounds[first : last + 1]):
            yield range(start, stop), overlap(range(start, stop), queries)

    def keys(self, queries: range) -> range:
        """The keys that some of `queries` see. They are one run, since every token sees itself."""
        start = self.bounds[bisect_right(self.bounds, queries.start) - 1]
        stop = self.bounds[bisect_right(self.bounds, queries.stop - 1)]
        return overlap(range(start, stop), range(queries.start - self.behind, queries.stop + self.ahead))

    def seen_by(self, queries: Spans) -> Spans:
        return union(map(self.keys, queries))

    def pairs(self, queries: range, keys: Tally | None = None) -> int:
        """How many query-key pairs are visible, among all keys or among those given."""
        keys = keys or Tally([range(self.bounds[-1])])
        return sum(
            _keys_before(keys, rows, self.ahead + 1, document) - _keys_before(keys, rows, -self.behind, document)
            for document, rows in self.by_document(queries)
        )


def _keys_before(keys: Tally, queries: range, shift: int, document: range) -> int:
    """Over the queries, the sum of the keys before position `query + shift`, which is held within the document."""
    start, stop = queries.start + shift, queries.stop + shift
    early, late = len(range(start, min(stop, document.start))), len(range(max(start, document.stop), stop))
    total = early * keys.below(document.start) + late * keys.below(document.stop)
    if inside := overlap(range(start, stop), document):
        total += keys.sum_below(inside.stop) - keys.sum_below(inside.start)
    return total


def _first_fault(bounds: list[int], seq_len: int) -> str:
    if bounds[:1] != [0]:
        return f"it starts at {bounds[0]}" if bounds else "it is empty"
    for index, (before, bound) in enumerate(pairwise(bounds), 1):
        if not before <= bound <= seq_len:
            return f"entry {index} is {bound}, after {before}"
    return f"it ends at {bounds[-1]}" if bounds[-1] != seq_len else ""

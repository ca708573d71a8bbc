"""A plan: which query heads and query tokens each rank computes, and so which keys it needs."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from spkit.layout.display import html_table, spans_text
from spkit.layout.mask import Mask, union
from spkit.layout.padding import Padding


class Share(NamedTuple):
    """The part of q, or of k and v, that one rank computes with."""

    rows: tuple[range, ...]
    heads: range

    @property
    def row_count(self) -> int:
        return sum(map(len, self.rows))

    @property
    def size(self) -> int:
        return self.row_count * len(self.heads)


@dataclass(frozen=True)
class Plan:
    """Each team of `head_ranks` neighbouring ranks pools its queries and splits the heads.

    One team of all the ranks is Ulysses. Teams of one keep their queries and gather K and V. The rest are hybrids.
    """

    padding: Padding
    mask: Mask
    heads: int
    kv_heads: int
    head_ranks: int

    @cached_property
    def held(self) -> tuple[tuple[range, ...], ...]:
        """By rank, the tokens of its shard."""
        return tuple(self.padding.spans(rank) for rank in range(self.padding.world_size))

    @cached_property
    def queries(self) -> tuple[Share, ...]:
        """By rank, the queries that it computes."""
        shares = []
        for first in range(0, self.padding.world_size, self.head_ranks):
            rows = union(span for spans in self.held[first : first + self.head_ranks] for span in spans)
            for heads in split_heads(self.heads, self.kv_heads, self.head_ranks):
                shares.append(Share(rows, heads) if rows and heads else Share((), range(0)))
        return tuple(shares)

    @cached_property
    def keys(self) -> tuple[Share, ...]:
        """By rank, the keys and values that its queries see."""
        per_kv = self.heads // self.kv_heads
        return tuple(Share(union(map(self.mask.keys, rows)), _kv_heads(heads, per_kv)) for rows, heads in self.queries)

    @property
    def name(self) -> str:
        if self.head_ranks == self.padding.world_size:
            return "ulysses"
        return "gather_kv" if self.head_ranks == 1 else f"hybrid {self.head_ranks}"

    def queries_per_kv_head(self, rank: int) -> list[int]:
        """How many of `rank`'s query heads use each of its K/V heads."""
        per_kv, heads = self.heads // self.kv_heads, self.queries[rank].heads
        return [min(heads.stop, (j + 1) * per_kv) - max(heads.start, j * per_kv) for j in self.keys[rank].heads]

    def _repr_html_(self) -> str:
        return html_table(
            f"{self.name}: {self.padding.seq_len} tokens, {self.heads} query heads, {self.kv_heads} K/V heads",
            ("rank", "holds tokens", "query tokens", "query heads", "key tokens", "K/V heads"),
            (
                (rank, *(spans_text(*spans) for spans in (held, q.rows, [q.heads], k.rows, [k.heads])))
                for rank, (held, q, k) in enumerate(zip(self.held, self.queries, self.keys))
            ),
        )


def _kv_heads(heads: range, per_kv: int) -> range:
    return range(heads.start // per_kv, (heads.stop - 1) // per_kv + 1) if heads else range(0)


@lru_cache(maxsize=256)
def split_heads(heads: int, kv_heads: int, ways: int) -> tuple[range, ...]:
    """Runs of at most ceil(heads / ways) query heads that need the fewest copies of K/V heads.

    Ties give heads to the low ranks, and a rank may get none: 9/3 heads split four ways are 3, 3, 3, 0.
    """
    most, per_kv = -(-heads // ways), heads // kv_heads
    best: dict[int, tuple[int, tuple[int, ...]]] = {0: (0, ())}  # heads given out -> (copies, run lengths)
    for _ in range(min(ways, heads)):
        for start, (copies, runs) in list(best.items()):
            for stop in range(start + 1, min(start + most, heads) + 1):
                rival = (copies + len(_kv_heads(range(start, stop), per_kv)), (*runs, stop - start))
                if stop not in best or (-rival[0], rival[1]) > (-best[stop][0], best[stop][1]):
                    best[stop] = rival
    runs = best[heads][1]
    return tuple(range(a, b) for a, b in pairwise(accumulate([0, *runs, *[0] * (ways - len(runs))])))

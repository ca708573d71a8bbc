"""A plan: the tile of heads × queries × keys that each rank computes, in one step or in several."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from spkit.layout.mask import Mask
from spkit.layout.padding import Layout
from spkit.layout.spans import Spans, count, intersection, union
from spkit.text.display import html_table, spans_text


class Share(NamedTuple):
    """Some heads of some tokens: the part of q, or of k and v, that one rank holds or computes with."""

    rows: Spans
    heads: range

    @property
    def row_count(self) -> int:
        return count(self.rows)

    @property
    def size(self) -> int:
        return self.row_count * len(self.heads)


NOTHING = Share((), range(0))


@dataclass(frozen=True)
class Plan:
    """Each Ulysses group, of `head_ranks` neighbouring ranks, pools its tokens and splits the heads.

    One group of all the ranks is Ulysses. Groups of one keep their queries and gather K and V. The rest are hybrids.

    With `key_ranks`, the groups stand in a grid of that many columns. Each takes the queries of its row and the keys of
    its column, and a query's partial results are merged. In a `ring`, a group takes its keys from one group at a time.
    """

    padding: Layout
    mask: Mask
    heads: int
    kv_heads: int
    head_ranks: int
    key_ranks: int = 1
    ring: bool = False

    @property
    def ulysses_groups(self) -> int:
        return self.padding.world_size // self.head_ranks

    @property
    def steps(self) -> int:
        return self.ulysses_groups if self.ring else 1

    @property
    def moves_queries(self) -> bool:
        return self.head_ranks * self.key_ranks > 1

    def group_ranks(self, group: int) -> range:
        first = group % self.ulysses_groups * self.head_ranks
        return range(first, first + self.head_ranks)

    @cached_property
    def held(self) -> tuple[Spans, ...]:
        """By rank, the tokens of its shard."""
        return _held(self.padding)

    @cached_property
    def _group_tokens(self) -> list[Spans]:
        return [
            union(span for rank in self.group_ranks(group) for span in self.held[rank])
            for group in range(self.ulysses_groups)
        ]

    def _pooled(self, groups: slice) -> Spans:
        return union(span for spans in self._group_tokens[groups] for span in spans)

    @cached_property
    def group_queries(self) -> list[Spans]:
        rows = [
            self._pooled(slice(first, first + self.key_ranks))
            for first in range(0, self.ulysses_groups, self.key_ranks)
        ]
        return [row for row in rows for _ in range(self.key_ranks)]

    @cached_property
    def group_keys(self) -> list[Spans]:
        """Only those that the group's queries see."""
        columns = [self._pooled(slice(first, None, self.key_ranks)) for first in range(self.key_ranks)]
        seen_by_row = map(self.mask.seen_by, self.group_queries[:: self.key_ranks])
        return [intersection(seen, column) for seen in seen_by_row for column in columns]

    @cached_property
    def member_heads(self) -> tuple[range, ...]:
        return split_heads(self.heads, self.kv_heads, self.head_ranks)

    @cached_property
    def member_kv_heads(self) -> tuple[range, ...]:
        per_kv = self.heads // self.kv_heads
        return tuple(
            range(heads.start // per_kv, (heads.stop - 1) // per_kv + 1) if heads else range(0)
            for heads in self.member_heads
        )

    @cached_property
    def queries(self) -> tuple[Share, ...]:
        """By rank, the queries that it computes."""
        return tuple(_share(rows, heads) for rows in self.group_queries for heads in self.member_heads)

    @cached_property
    def keys(self) -> tuple[Share, ...]:
        """By rank, the keys and values that it computes with, over all steps."""
        return tuple(_share(rows, heads) for rows in self.group_keys for heads in self.member_kv_heads)

    def keys_in_step(self, rank: int, step: int) -> Share:
        """A ring starts with the group's own keys, and goes back one group at each step."""
        rows, heads = self.keys[rank]
        if self.ring:
            rows = intersection(rows, self._group_tokens[(rank // self.head_ranks - step) % self.ulysses_groups])
        return _share(rows, heads)

    def queries_per_kv_head(self, rank: int) -> list[int]:
        """How many of `rank`'s query heads use each of its K/V heads."""
        per_kv, heads = self.heads // self.kv_heads, self.queries[rank].heads
        return [min(heads.stop, (j + 1) * per_kv) - max(heads.start, j * per_kv) for j in self.keys[rank].heads]

    @property
    def name(self) -> str:
        if self.ring:
            return "ring" if self.head_ranks == 1 else f"ring {self.head_ranks}"
        if self.key_ranks > 1:
            return f"hybrid {self.head_ranks} keys {self.key_ranks}"
        if self.head_ranks == self.padding.world_size:
            return "ulysses"
        return "gather_kv" if self.head_ranks == 1 else f"hybrid {self.head_ranks}"

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `spkit.attention` and `spkit.predict` that ask for this plan."""
        if self.ring:
            return {"strategy": "ring", "head_ranks": self.head_ranks}
        if self.key_ranks > 1:
            return {"strategy": "hybrid", "head_ranks": self.head_ranks, "key_ranks": self.key_ranks}
        if self.head_ranks in (1, self.padding.world_size):
            return {"strategy": self.name}
        return {"strategy": "hybrid", "head_ranks": self.head_ranks}

    def _repr_html_(self) -> str:
        return html_table(
            f"{self.name}: {self.padding.seq_len} tokens, {self.heads} query heads, {self.kv_heads} K/V heads",
            ("rank", "holds tokens", "query tokens", "query heads", "key tokens", "K/V heads"),
            (
                (rank, *(spans_text(*spans) for spans in (held, q.rows, [q.heads], k.rows, [k.heads])))
                for rank, (held, q, k) in enumerate(zip(self.held, self.queries, self.keys))
            ),
        )


# These were released when a Ulysses group was called a team.
Plan.teams, Plan.team_queries, Plan.team_keys = Plan.ulysses_groups, Plan.group_queries, Plan.group_keys  # type: ignore[attr-defined]
Plan.members = lambda self, team: self.group_ranks(team)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class InnerSP:
    """xtuner's inner SP, the baseline. `size` neighbouring ranks compute the same heads, so it has no tiles."""

    size: int
    name = "inner"

    @property
    def options(self) -> dict[str, Any]:
        return {"strategy": "inner"}


Strategy = Plan | InnerSP


def _share(rows: Spans, heads: range) -> Share:
    return Share(rows, heads) if rows and heads else NOTHING


@lru_cache(maxsize=8)
def _held(layout: Layout) -> tuple[Spans, ...]:
    return tuple(layout.spans(rank) for rank in range(layout.world_size))


@lru_cache(maxsize=256)
def split_heads(heads: int, kv_heads: int, ways: int) -> tuple[range, ...]:
    """Runs of at most ceil(heads / ways) query heads that need the fewest copies of K/V heads.

    Ties give heads to the low ranks, and a rank may get none: 9/3 heads split four ways are 3, 3, 3, 0.
    """
    most, per_kv = -(-heads // ways), heads // kv_heads

    def stops(start: int, runs_left: int) -> list[int]:
        """A run is as long as it may be, or ends with a K/V head's last query head, which saves a copy."""
        longest = min(start + most, heads)
        tidy = longest - longest % per_kv
        if start < tidy < longest and heads - tidy <= runs_left * most:
            return [longest, tidy]
        return [longest]

    starts = [{0}]  # by run
    for run in range(ways):
        starts.append({stop for start in starts[run] for stop in stops(start, ways - run - 1)})
    copies = [dict.fromkeys(options, 0) for options in starts]  # by run and its start, the fewest from there on
    for run in reversed(range(ways)):
        for start in starts[run]:
            later = min(copies[run + 1][stop] for stop in stops(start, ways - run - 1))
            copies[run][start] = later + 1 if start % per_kv else later

    runs, start = [], 0
    for run in range(ways):
        stop = min(stops(start, ways - run - 1), key=copies[run + 1].__getitem__)
        runs.append(range(start, stop))
        start = stop
    return tuple(runs)

"""The inputs of `spkit.check`, and the one table of what can make them difficult.

A difficulty is known by what its case would be without it. Everything else follows from that row: how a case is
described, which parameters a function must name to be given it, what is listed as not tried, how a failure is shrunk,
and what its cause is.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from math import lcm
from typing import Any, NamedTuple

from spkit.layout.chips import Chip
from spkit.layout.mask import Mask
from spkit.layout.padding import Layout, find_layout
from spkit.layout.problem import Problem
from spkit.models import Geometry
from spkit.oracle.decode_case import DecodeCase

PROBES = {"tokens": "Q=K=0, V=token number", "heads": "Q=K=0, V=head number"}  # whose answers can be worked out by hand
STATE = "state from the first call is being reused, or backward reads a later call's"
_DECODE_HEAD_DIM = 16


@dataclass(frozen=True, kw_only=True)
class Case:
    """What a prefill and a decode step have in common."""

    world_size: int  # of the group that takes part
    heads: int
    kv_heads: int
    narrow_v: bool = False
    window: int | None = None
    scale: float | None = None
    values: str = "random"  # or "large", whose scores overflow an exponential, or in a prefill one of PROBES
    dirty: bool = False  # rows that hold no token hold a large value, not zeros
    subgroup: bool = False  # it starts at rank 1
    stride: int = 1  # from one of a subgroup's ranks to the next
    again: str = ""  # what was otherwise in a call of the same shape that has just run: "values", or a setting too
    name: str = field(default="grid", compare=False)
    # For experiments on a failure.
    draw: int = 0  # another one has other random values
    dtype: str | None = None  # in place of the check's

    @property
    def members(self) -> range:
        first = 1 if self.subgroup else 0
        return range(first, first + self.stride * (self.world_size - 1) + 1, self.stride)

    @property
    def earlier(self) -> "Case | None":
        """What runs first in the same process, if anything does."""
        raise NotImplementedError

    def simpler(self) -> Iterator[tuple["Difficulty", Any]]:
        """Each difficulty that it has, with the case that is left without it."""
        for difficulty in DIFFICULTIES:
            if isinstance(self, difficulty.of):
                yield from ((difficulty, other) for other in difficulty.without(self) if other != self)

    @property
    def needs(self) -> list[str]:
        """The optional parameters that a function must name to be given this case."""
        return [difficulty.parameter for difficulty, _ in self.simpler() if difficulty.parameter]

    @property
    def difficulties(self) -> list[str]:
        return list(dict.fromkeys(difficulty.name for difficulty, _ in self.simpler()))

    @property
    def traits(self) -> list[str]:
        """What sets it apart, beyond its sizes."""
        return [difficulty.label.format(self) for difficulty, _ in self.simpler() if difficulty.label][::-1]


@dataclass(frozen=True, kw_only=True)
class Prefill(Case):
    seq_len: int
    causal: bool = False
    batch: int = 1
    order: str | Layout = "contiguous"
    packed: bool = False
    document_multiple: int = 1  # of each document's length
    documents: str = "uneven"  # or "one over all ranks", or "growing"
    backwards: bool = False  # the documents come in the opposite order
    head_multiple: int = 16  # of the head's size
    second: bool = False  # another geometry has just run in the same process

    @property
    def padding(self) -> Layout:
        mask = Mask.of(self.seq_len, self.causal, self.cu_seqlens)
        return find_layout(self.order, self.seq_len, self.world_size, mask)

    @property
    def fits_layout(self) -> bool:
        """A Layout is for one length and one number of ranks, and a name is for all."""
        order = self.order
        return isinstance(order, str) or (order.seq_len, order.world_size) == (self.seq_len, self.world_size)

    @property
    def padded(self) -> bool:
        return self.padding.pad_len > 0

    @property
    def multiple(self) -> int:
        """The shortest length that needs no padding."""
        return 2 * self.world_size if self.order in ("zigzag", "thd") else self.world_size

    @property
    def cu_seqlens(self) -> list[int] | None:
        """Documents of uneven lengths, one of them as short as can be."""
        units = self.seq_len // self.document_multiple
        within = {
            "uneven": (units // 5, units // 5 + 1, 2 * units // 3),
            "one over all ranks": (1, max(units - 1, 0)),
            "growing": (1, units // 3),
        }[self.documents]
        cuts = {min(cut, units) * self.document_multiple for cut in (0, *within)}
        bounds = {self.seq_len - cut if self.backwards else cut for cut in (*cuts, self.seq_len)}
        return sorted(bounds) if self.packed else None

    @property
    def head_dim(self) -> int:
        """Fused kernels like multiples of 8, and inner SP needs one of P. Half of it must suit both."""
        return lcm(self.head_multiple, 2 * self.world_size)

    @property
    def v_dim(self) -> int:
        return self.head_dim // 2 if self.narrow_v else self.head_dim

    def problem(self, dtype: str, chip: Chip | None) -> Problem:
        return Problem.of(
            Geometry(self.heads, self.kv_heads, self.head_dim, self.v_dim),
            self.seq_len,
            self.world_size,
            dtype=dtype,
            batch=self.batch,
            causal=self.causal,
            cu_seqlens=self.cu_seqlens,
            window=self.window,
            order=self.order,
            chip=chip,
        )

    @property
    def earlier(self) -> "Prefill | None":
        if self.second:  # more heads, and P divides them
            heads = 2 * self.world_size * -(-self.heads // self.world_size)
            seq_len = 2 * self.padding.padded_len if isinstance(self.order, str) else self.seq_len
            return replace(self, second=False, seq_len=seq_len, heads=heads, kv_heads=heads, values="random")
        if not self.again:
            return None
        settings: dict[str, dict[str, Any]] = {
            "lengths": {"seq_len": self.padding.padded_len if isinstance(self.order, str) else self.seq_len},
            "masks": {"causal": not self.causal},
            "documents": {"backwards": True},
            "windows": {"window": self.window and self.window + 1},
            "scales": {"scale": self.scale and self.scale / 2},
        }
        return replace(self, again="", values="random", **settings.get(self.again, {}))

    @property
    def difficulties(self) -> list[str]:
        names = ["causal masks" if self.causal else "attention that is not causal", *super().difficulties]
        if self.padded:
            names.append("lengths that need padding")
        return names

    @property
    def traits(self) -> list[str]:
        words = ["causal" if self.causal else "non-causal"]
        if self.order != "contiguous":
            words.append(self.padding.name)
        words += super().traits
        if self.head_dim != Prefill.head_multiple:
            words.append(f"d={self.head_dim}")
        if self.values in PROBES:
            words.append(PROBES[self.values])
        return words

    def __str__(self) -> str:
        return ", ".join([f"S={self.seq_len}, P={self.world_size}, H={self.heads}, K={self.kv_heads}", *self.traits])


@dataclass(frozen=True, kw_only=True)
class Decode(Case):
    cache_lens: tuple[int, ...]
    tokens: int = 1
    interleave: int = 1
    latent: bool = False
    # Known mistakes, made in the expected answer. Code that then passes makes just that mistake.
    causal: bool = True
    lse_factor: float = 1

    @property
    def seq_len(self) -> int:
        return max(self.cache_lens)

    @property
    def batch(self) -> int:
        return len(self.cache_lens)

    @property
    def cu_seqlens(self) -> None:
        return None

    @property
    def head_dim(self) -> int:
        return _DECODE_HEAD_DIM

    @property
    def v_dim(self) -> int:
        return self.head_dim // 2 if self.narrow_v or self.latent else self.head_dim

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.heads, self.kv_heads, self.head_dim, self.v_dim)

    @property
    def turn(self) -> int:
        """So many tokens give every rank one run."""
        return self.interleave * self.world_size

    @property
    def earlier(self) -> "Decode | None":
        """The step before."""
        shorter = tuple(length - 1 for length in self.cache_lens)
        return replace(self, again="", cache_lens=shorter) if self.again else None

    def data(self, dtype: str, seed: int) -> DecodeCase:
        return DecodeCase(
            self.geometry, self.world_size, self.cache_lens, self.tokens, self.interleave, self.window, self.scale,
            latent=self.latent, dirty=self.dirty, large=self.values == "large", dtype=dtype, seed=seed,
            causal=self.causal, lse_factor=self.lse_factor,
        )  # fmt: skip

    def __str__(self) -> str:
        sizes = f"cache_lens={list(self.cache_lens)}, P={self.world_size}, H={self.heads}, K={self.kv_heads}"
        return ", ".join([sizes, *self.traits])


Without = Callable[[Any], list[Any]]  # the ways to take a difficulty away. Where a case lacks it: none, or that case.


class Difficulty(NamedTuple):
    of: type[Case]
    name: str
    without: Without
    finding: str  # what it shows, where a failing case passes without it
    advice: str = ""  # where to look, if the output is what is wrong. No experiment has shown that.
    label: str = ""  # in a case's description, as a format for the case. Empty where its sizes tell.
    parameter: str = ""  # that a function must name


def _with(**plain: Any) -> Without:
    return lambda case: [replace(case, **plain)]


def _on_all_ranks(case: Case) -> list[Case]:
    if not case.subgroup:
        return []
    ranks = case.members.stop
    moved = replace(case, subgroup=False, stride=1, world_size=ranks, heads=ranks, kv_heads=ranks)
    if isinstance(moved, Decode):
        return [replace(moved, heads=2 * ranks, kv_heads=1, cache_lens=(4 * ranks,))]
    assert isinstance(case, Prefill) and isinstance(moved, Prefill)
    moved = replace(moved, head_multiple=case.head_dim)  # or the fault might go with the head size
    if case.padded:  # with shards as long, or the fault might go only since each rank has a single token
        return [replace(moved, seq_len=case.padding.shard_len * ranks - case.padding.pad_len)]
    return [replace(moved, seq_len=moved.padding.padded_len)]


def _with_the_usual_head_size(case: Prefill) -> list[Prefill]:
    usual = replace(case, head_multiple=Prefill.head_multiple)
    return [usual] if case.head_dim.bit_count() > 1 and usual.head_dim.bit_count() == 1 else []


def _with_small_scores(case: Case) -> list[Case]:
    return [replace(case, values="random")] if case.values == "large" else []


def _without_uneven_heads(case: Prefill) -> list[Prefill]:
    return [replace(case, heads=case.world_size, kv_heads=case.world_size)] if case.heads % case.world_size else []


def _with_one_head_a_rank(case: Prefill) -> list[Prefill]:
    has_several = case.heads > case.world_size and case.heads % case.world_size == 0
    return [replace(case, heads=case.world_size, kv_heads=case.world_size)] if has_several else []


def _with_keys_on_every_rank(case: Decode) -> list[Decode]:
    """A rank is empty where it has no key that the first new token of some request sees."""
    if min(case.cache_lens) - case.tokens >= case.turn - case.interleave:
        return []
    return [replace(case, cache_lens=tuple(length + case.turn for length in case.cache_lens))]


def _with_one_request(case: Decode) -> list[Decode]:
    return [replace(case, cache_lens=(length,)) for length in case.cache_lens]


def _with_equal_shares(case: Decode) -> list[Decode]:
    return [replace(case, cache_lens=tuple(length + -length % case.turn for length in case.cache_lens))]


_PLACEMENT = "token x lives on rank (x // interleave) % P"
_GROUPING = "Query head h must use K/V head h // (H / K)"

# They are tried in this order, so one that could pass for another comes before it.
DIFFICULTIES = (
    Difficulty(
        Prefill, "a second geometry", _with(second=False), f"Only after another geometry: {STATE}",
        label="after another geometry",
    ),
    Difficulty(
        Case, "a second call", _with(again=""), f"Only after another call of the same shape: {STATE}",
        label="after other {.again} of the same shape",
    ),
    Difficulty(
        Case, "ranks that are not adjacent", _with(stride=1),
        "Only where the group's ranks are not adjacent, as beside tensor parallelism. Look for a peer's global rank "
        "that is found by adding to its own",
        label="every other rank",
    ),
    Difficulty(
        Case, "a subgroup", _on_all_ranks,
        "Only in a subgroup, on that many ranks, or at the head size that they get. Look for the default group, or a "
        "global rank in place of the group's",
        label="subgroup without rank 0",
    ),
    Difficulty(
        Prefill, "a head size that is no power of two", _with_the_usual_head_size,
        "It passes at a smaller head size. This one is no power of two, and either that or its size may matter",
        "Look for the scale of a padded size, or a tile that is left out",
    ),
    Difficulty(
        Decode, "a rank without keys", _with_keys_on_every_rank,
        "It passes with more keys, so that no query has an empty rank. See whether such a rank gives 0, and an LSE "
        "with no weight in the merge (neither 0 nor NaN), or whether the few scores are all far below 0",
        label="a rank without keys",
    ),
    Difficulty(
        Case, "large scores", _with_small_scores, "Only with large scores",
        "Look for an exponential that overflows, or for a finite mask that is too small", label="large scores",
    ),
    Difficulty(
        Prefill, "packed documents", _with(packed=False, documents="uneven", backwards=False), "Only with cu_seqlens",
        "Look for documents' bounds that are ignored or misplaced",
        label="cu_seqlens={.cu_seqlens}", parameter="cu_seqlens",
    ),
    Difficulty(
        Case, "a window", _with(window=None), "Only with a window", "Token i must see j just where |i - j| < window",
        label="window={.window}", parameter="window",
    ),
    Difficulty(
        Case, "a scale", _with(scale=None), "Only with a scale",
        "See whether it takes the place of 1 / sqrt(d), or larger scores matter",
        label="scale={.scale}", parameter="scale",
    ),
    Difficulty(
        Decode, "a latent", _with(latent=False), "Only with v_dim", "The values are the first channels of k_cache",
        label="v_dim={.v_dim}", parameter="v_dim",
    ),
    Difficulty(
        Prefill, "dirty pad rows", _with(dirty=False),
        "Only where pad rows are not zero: their contents reach real rows", label="dirty pad rows",
    ),
    Difficulty(
        Decode, "dirty spare rows", _with(dirty=False),
        "Only where rows past a request's share are not zero: they reach the output", label="dirty spare rows",
    ),
    Difficulty(
        Decode, "an interleave", _with(interleave=1), "Only where interleave is not 1",
        f"See whether the interleave is wrong: {_PLACEMENT}", label="interleave={.interleave}",
    ),
    Difficulty(
        Decode, "several query tokens", _with(tokens=1), "Only with several query tokens",
        "See whether the causal mask goes by global positions, or tokens are mixed with heads", label="T={.tokens}",
    ),
    Difficulty(
        Prefill, "a batch", _with(batch=1), "Only where B > 1", "Look for the batch mixed with another dimension",
        label="B={.batch}",
    ),
    Difficulty(Case, "dv other than d", _with(narrow_v=False), "Only where dv differs from d", label="dv=d/2"),
    Difficulty(
        Prefill, "fewer K/V heads than query heads", lambda case: [replace(case, kv_heads=case.heads)],
        "Only with fewer K/V heads than query heads", _GROUPING,
    ),
    Difficulty(Decode, "several K/V heads", _with(kv_heads=1), "Only with K > 1", _GROUPING),
    Difficulty(
        Prefill, "heads that P does not divide", _without_uneven_heads, "Only where P does not divide H",
        "Look for heads that are split as if it did",
    ),
    Difficulty(
        Prefill, "several heads a rank", _with_one_head_a_rank, "Only with several heads a rank",
        "Look for heads that come back in another order",
    ),
    Difficulty(
        Decode, "several requests", _with_one_request, "Only with several requests",
        "Each has a length and rows of its own",
    ),
    Difficulty(
        Decode, "unequal shares of the cache", _with_equal_shares, "Only where ranks hold unequal shares",
        f"See whether spare rows are attended, or the interleave is wrong: {_PLACEMENT}",
    ),
)  # fmt: skip

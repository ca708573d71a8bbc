"""The attention inputs that `spkit.check` tries, and the simpler neighbours of each."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import lcm

from spkit.layout.chips import Chip
from spkit.layout.mask import Mask
from spkit.layout.padding import Layout, find_layout
from spkit.layout.problem import Problem
from spkit.models import Geometry

_VALUES = {
    "large": "large scores",
    "tokens": "Q=K=0, V=token number",
    "heads": "Q=K=0, V=head number",
}


@dataclass(frozen=True)
class Case:
    world_size: int  # of the group that takes part
    seq_len: int
    heads: int
    kv_heads: int
    causal: bool = False
    batch: int = 1
    narrow_v: bool = False
    dirty: bool = False  # pad rows hold a large value, not zeros
    subgroup: bool = False  # every rank but rank 0
    second: bool = False  # another geometry has just run in the same process
    values: str = "random"
    name: str = field(default="grid", compare=False)
    order: str | Layout = "contiguous"
    again: bool = False  # other values of the same shape have just run in the same process
    packed: bool = False
    window: int | None = None
    scale: float | None = None

    @property
    def members(self) -> range:
        first = 1 if self.subgroup else 0
        return range(first, first + self.world_size)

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
        return 2 * self.world_size if self.order == "zigzag" else self.world_size

    @property
    def cu_seqlens(self) -> list[int] | None:
        """Documents of uneven lengths, one of them a single token."""
        cuts = {0, self.seq_len // 5, self.seq_len // 5 + 1, 2 * self.seq_len // 3, self.seq_len}
        return sorted(cuts) if self.packed else None

    @property
    def needs(self) -> list[str]:
        """The optional parameters that a function must name to be given this case."""
        settings = {"cu_seqlens": self.packed, "window": self.window, "scale": self.scale}
        return [name for name, value in settings.items() if value]

    def problem(self, dtype: str, chip: Chip | None) -> Problem:
        dim = lcm(8, self.world_size)  # fused kernels like multiples of 8, and inner SP needs one of P
        return Problem.of(
            Geometry(self.heads, self.kv_heads, 2 * dim, dim if self.narrow_v else 2 * dim),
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
    def earlier(self) -> "Case | None":
        """What runs first in the same process, if anything does."""
        if self.second:  # more heads, and P divides them
            heads = 2 * self.world_size * -(-self.heads // self.world_size)
            seq_len = 3 * self.multiple if isinstance(self.order, str) else self.seq_len
            return Case(self.world_size, seq_len, heads, heads, order=self.order)
        return replace(self, again=False, values="random") if self.again else None

    def on_all_ranks(self) -> "Case":
        """The like of a subgroup's case, with rank 0 taking part."""
        ranks = self.members.stop
        moved = replace(self, subgroup=False, world_size=ranks, heads=ranks, kv_heads=ranks)
        return moved if self.padded else replace(moved, seq_len=moved.padding.padded_len)

    def simpler(self) -> Iterator["Case"]:
        """Each has one difficulty fewer, or is this very case."""
        lengths = {1, 2, 3, self.world_size, self.world_size + 1, 2 * self.world_size}
        yield from (replace(self, seq_len=length) for length in sorted(lengths) if length < self.seq_len)
        yield self.on_all_ranks()
        yield from (replace(self, second=False), replace(self, again=False), replace(self, dirty=False))
        yield from (replace(self, packed=False), replace(self, window=None), replace(self, scale=None))
        yield from (replace(self, narrow_v=False), replace(self, batch=1), replace(self, kv_heads=self.heads))
        if self.values == "large":
            yield replace(self, values="random")

    @property
    def traits(self) -> list[str]:
        """What sets it apart, beyond its sizes."""
        present = {
            "causal": self.causal,
            "non-causal": not self.causal,
            self.padding.name: self.order != "contiguous",
            f"B={self.batch}": self.batch > 1,
            "dv=d/2": self.narrow_v,
            f"cu_seqlens={self.cu_seqlens}": self.packed,
            f"window={self.window}": self.window,
            f"scale={self.scale}": self.scale,
            "dirty pad rows": self.dirty,
            "subgroup without rank 0": self.subgroup,
            "after another geometry": self.second,
            "after other values of the same shape": self.again,
            _VALUES.get(self.values, ""): self.values != "random",
        }
        return [trait for trait, is_present in present.items() if is_present]

    def __str__(self) -> str:
        return ", ".join([f"S={self.seq_len}, P={self.world_size}, H={self.heads}, K={self.kv_heads}", *self.traits])


def cases(p: int, seed: int, order: str | Layout = "contiguous") -> list[Case]:
    """For `p` ranks. Named cases have one difficulty each, so that a refusal of one hides no other."""
    plain = Case(p, 2 * p, p, p, order=order)
    causal = replace(plain, causal=True)
    long = 2 * p * (max(2048 // (2 * p), 256) + 8)  # past 2,048 tokens, and past 256 rows in each half of a shard
    named = {
        "plain": plain,
        "plain, causal": causal,
        "two heads a rank": replace(plain, heads=2 * p, kv_heads=2 * p),
        "output keeps its length": replace(causal, seq_len=p + 1, values="tokens"),
        "pad keys take no weight": replace(plain, seq_len=max(p - 1, 3), values="tokens"),
        "the tail is kept": replace(causal, seq_len=3 * p - 1),
        "one token": replace(plain, seq_len=1, values="tokens"),
        "fewer tokens than ranks": replace(causal, seq_len=max(p - 1, 1)),
        "P does not divide H": replace(plain, heads=7, kv_heads=7),
        "one K/V head": replace(plain, heads=7, kv_heads=1),
        "grouped heads": replace(plain, heads=4 * p, kv_heads=2 * p),
        "fewer K/V heads than ranks": replace(plain, seq_len=plain.multiple, heads=2 * p, kv_heads=2, values="heads"),
        "a batch": replace(plain, batch=3),
        "narrow values": replace(plain, narrow_v=True),
        "dirty pad rows": replace(plain, seq_len=3 * p - 1, dirty=True),
        "dirty pad rows, causal": replace(causal, seq_len=2 * p + 1, dirty=True),
        "a second geometry": replace(plain, second=True),
        "a second geometry, awkward heads": replace(plain, second=True, heads=p + 2, kv_heads=p + 2),
        "new values in a shape already seen": replace(plain, again=True),
        "new values in a shape already seen, causal": replace(causal, again=True),
        "large scores": replace(plain, seq_len=16 * p, values="large"),
        "large scores, causal": replace(causal, seq_len=16 * p, values="large"),
        "a scale": replace(plain, scale=0.4),
        "a scale, causal": replace(causal, scale=0.4),
        "packed documents": replace(plain, seq_len=6 * p, packed=True),
        "packed documents, causal": replace(causal, seq_len=6 * p, packed=True),
        "packed documents, padded": replace(plain, seq_len=6 * p + 1, packed=True, dirty=True),
        "a window": replace(plain, seq_len=6 * p, window=3),
        "a window, causal": replace(causal, seq_len=6 * p, window=3),
        "a window wider than a shard, padded": replace(causal, seq_len=6 * p + 1, window=9),
        "a window within documents": replace(causal, seq_len=16 * p, packed=True, window=5),
    }
    if p > 1:
        subgroup = Case(p - 1, 2 * (p - 1), p - 1, p - 1, subgroup=True, order=order)
        named["a subgroup"] = subgroup
        named["a subgroup, padded"] = replace(subgroup, seq_len=p + 1, causal=True)
    longest = {
        "long": replace(plain, seq_len=long),
        "long, causal": replace(causal, seq_len=long),
        "long, padded": replace(plain, seq_len=long // 2 + 3, dirty=True),
        "long, padded and causal": replace(causal, seq_len=long // 2 + 3, dirty=True),
        "long documents": replace(causal, seq_len=long // 2, packed=True),
        "a long window": replace(causal, seq_len=long // 2, window=300),
    }

    def at_its_length(case: Case) -> Case:
        return case if isinstance(order, str) else replace(case, seq_len=order.seq_len)

    pick, grid = random.Random(seed).choice, []
    geometries = [(p, p), (2 * p, p), (2 * p, 2 * p), (3 * p, p), (9, 3), (14, 2), (6, 6), (2 * p, 1), (1, 1)]
    for length in (1, 2, p + 1, 3 * p - 1, 4 * p, 13, 31, 16 * p, 131):
        for is_causal in (False, True, False, True):
            case = Case(p, length, *pick(geometries), is_causal, pick([1, 2]), order=order)
            grid.append(replace(case, dirty=at_its_length(case).padded and pick([False, True])))
    named_cases, long_cases = ([replace(case, name=name) for name, case in some.items()] for some in (named, longest))
    every = dict.fromkeys(map(at_its_length, [*named_cases, *grid, *long_cases]))
    return [case for case in every if case.fits_layout]

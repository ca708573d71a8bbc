"""The small attention inputs that `spkit.check` tries, and the simpler neighbours of each."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import lcm

from spkit.layout.chips import Chip
from spkit.layout.models import Geometry
from spkit.layout.problem import Problem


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

    @property
    def members(self) -> range:
        return range(self.subgroup, self.subgroup + self.world_size)

    @property
    def padded(self) -> bool:
        return self.seq_len % self.world_size != 0

    def problem(self, dtype: str, chip: Chip | None) -> Problem:
        dim = lcm(8, self.world_size)  # fused kernels like multiples of 8, and inner SP needs one of P
        geometry = Geometry(self.heads, self.kv_heads, 2 * dim, dim if self.narrow_v else 2 * dim)
        sizes = (geometry, self.seq_len, self.world_size)
        return Problem.of(*sizes, dtype=dtype, batch=self.batch, causal=self.causal, chip=chip)

    @property
    def earlier(self) -> "Case":
        """The geometry that runs first, where this is the second: more heads, and P divides them."""
        heads = 2 * self.world_size * -(-self.heads // self.world_size)
        return Case(self.world_size, 3 * self.world_size, heads, heads)

    def simpler(self) -> Iterator["Case"]:
        ranks = self.world_size + self.subgroup
        yield replace(self, subgroup=False, world_size=ranks, heads=ranks, kv_heads=ranks)
        yield from (replace(self, second=False), replace(self, dirty=False), replace(self, narrow_v=False))
        yield replace(self, batch=1)
        yield replace(self, heads=self.world_size, kv_heads=self.world_size)
        yield replace(self, kv_heads=self.heads)
        lengths = {1, 2, 3, self.world_size, self.world_size + 1, 2 * self.world_size}
        yield from (replace(self, seq_len=length) for length in sorted(lengths) if length < self.seq_len)
        if self.values == "random":
            yield replace(self, values="tokens")

    def __str__(self) -> str:
        traits = {
            "causal": self.causal,
            "non-causal": not self.causal,
            f"B={self.batch}": self.batch > 1,
            "dv=d/2": self.narrow_v,
            "dirty pad rows": self.dirty,
            "subgroup without rank 0": self.subgroup,
            "after another geometry": self.second,
            "Q=K=0, V=token number": self.values == "tokens",
            "Q=K=0, V=head number": self.values == "heads",
        }
        sizes = f"S={self.seq_len}, P={self.world_size}, H={self.heads}, K={self.kv_heads}"
        return ", ".join([sizes, *(trait for trait, present in traits.items() if present)])


def cases(p: int, seed: int) -> list[Case]:
    """For `p` ranks. Named cases have one difficulty each, so that a refusal of one hides no other."""
    plain = Case(p, 2 * p, p, p)
    named = {
        "plain": plain,
        "plain, causal": replace(plain, causal=True),
        "two heads a rank": replace(plain, heads=2 * p, kv_heads=2 * p),
        "output keeps its length": replace(plain, seq_len=p + 1, causal=True, values="tokens"),
        "pad keys take no weight": replace(plain, seq_len=max(p - 1, 3), values="tokens"),
        "the tail is kept": replace(plain, seq_len=3 * p - 1, causal=True),
        "one token": replace(plain, seq_len=1, values="tokens"),
        "fewer tokens than ranks": replace(plain, seq_len=max(p - 1, 1), causal=True),
        "P does not divide H": replace(plain, heads=7, kv_heads=7),
        "one K/V head": replace(plain, heads=7, kv_heads=1),
        "grouped heads": replace(plain, heads=4 * p, kv_heads=2 * p),
        "fewer K/V heads than ranks": replace(plain, seq_len=p, heads=2 * p, kv_heads=2, values="heads"),
        "a batch": replace(plain, batch=3),
        "narrow values": replace(plain, narrow_v=True),
        "dirty pad rows": replace(plain, seq_len=3 * p - 1, dirty=True),
        "dirty pad rows, causal": replace(plain, seq_len=2 * p + 1, dirty=True, causal=True),
        "a second geometry": replace(plain, second=True),
        "a second geometry, awkward heads": replace(plain, second=True, heads=p + 2, kv_heads=p + 2),
    }
    if p > 1:
        named["a subgroup"] = Case(p - 1, 2 * (p - 1), p - 1, p - 1, subgroup=True)
        named["a subgroup, padded"] = Case(p - 1, p + 1, p - 1, p - 1, subgroup=True, causal=True)
    pick = random.Random(seed).choice
    heads = [(p, p), (2 * p, p), (2 * p, 2 * p), (3 * p, p), (9, 3), (14, 2), (6, 6), (2 * p, 1), (1, 1)]
    grid = [
        Case(p, length, *pick(heads), causal, pick([1, 2]), dirty=length % p != 0 and pick([False, True]))
        for length in (1, 2, p + 1, 3 * p - 1, 4 * p, 13, 31, 16 * p, 131)
        for causal in (False, True, False, True)
    ]
    return list(dict.fromkeys([*(replace(case, name=name) for name, case in named.items()), *grid]))

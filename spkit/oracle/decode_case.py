"""Seeded inputs of one decode step, and the judge of what the ranks make of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from spkit.models import Geometry
from spkit.ops.groups import Group, current_device, rank_and_size
from spkit.oracle.attention_case import DIRT, large_gain
from spkit.oracle.comparison import OUTPUT, Errors, Expected
from spkit.oracle.harness import Trial
from spkit.oracle.reference import Kernel, by_definition, by_merging, by_torch
from spkit.oracle.tolerance import Convert, Results, expect
from spkit.ranks.devices import on_first_rank


@dataclass(frozen=True)
class DecodeCase:
    """A row of the result is one new token of one request. It shares no code with the library."""

    geometry: Geometry
    world_size: int
    cache_lens: tuple[int, ...]
    tokens: int = 1
    interleave: int = 1
    window: int | None = None
    scale: float | None = None
    latent: bool = False
    dirty: bool = True  # rows past a request's share hold a large value, not zeros
    large: bool = False  # the scores overflow an exponential
    dtype: str = "float32"
    seed: int = 0
    # Known mistakes, made in the expected answer. Code that then passes makes just that mistake.
    causal: bool = True
    lse_factor: float = 1

    @property
    def seq_len(self) -> int:
        return max(self.cache_lens)

    def holders(self, length: int) -> Tensor:
        return torch.arange(length) // self.interleave % self.world_size

    @cached_property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """q with all heads, and the whole caches."""
        generator, rows = torch.Generator().manual_seed(self.seed), (self.tokens, self.seq_len, self.seq_len)
        shapes = ((len(self.cache_lens), count, *shape) for count, shape in zip(rows, self.geometry.shapes))
        q, k, v = (torch.randn(shape, generator=generator) for shape in shapes)
        if self.large:
            q, k = q * large_gain(self.dtype), k * large_gain(self.dtype)
        if self.latent:
            v = k[..., : self.geometry.v_dim]
        dtype = getattr(torch, self.dtype)
        return q.to(dtype), k.to(dtype), v.to(dtype)

    def shards(self, rank: int, fill: float = DIRT) -> tuple[Tensor, Tensor, Tensor | None]:
        """Every rank's caches have as many rows as the fullest needs."""
        q, k, v = self.tensors
        rows = int((self.holders(self.seq_len) == 0).sum())

        def cut(whole: Tensor) -> Tensor:
            cache = whole.new_full((len(whole), rows, *whole.shape[2:]), fill if self.dirty else 0)
            for request, length in enumerate(self.cache_lens):
                mine = whole[request, :length][self.holders(length) == rank]
                cache[request, : len(mine)] = mine
            return cache.to(current_device())

        my_heads = q.chunk(self.world_size, 2)[rank].clone(memory_format=torch.contiguous_format)
        return my_heads.to(current_device()), cut(k), None if self.latent else cut(v)

    def trial(self, call: Callable[..., Tensor], group: Group, fill: float = DIRT) -> Trial:
        rank = rank_and_size(group)[0]
        inputs = self.shards(rank, fill)
        if rank == 0:
            _ = self._expected

        def judge(out: object, _: object) -> Errors:
            return on_first_rank(self._compare, out.detach().cpu() if isinstance(out, Tensor) else None, group)

        return Trial(lambda: call(*inputs), judge)

    def _compare(self, by_rank: list[Tensor | None]) -> Errors:
        shape = [len(self.cache_lens), self.tokens, self.geometry.heads // self.world_size, self.geometry.v_dim]
        outs = []
        for rank, out in enumerate(by_rank):
            if out is None or list(out.shape) != shape:
                got = "no tensor" if out is None else list(out.shape)
                return Errors.of([self._expected.flawed("shape", f"Rank {rank} returned {got}, not {shape}.", rank)])
            outs.append(out)
        return Errors.of([self._expected.compare(torch.cat(outs, 2).flatten(0, 1))])

    @cached_property
    def _expected(self) -> Expected:
        kernels: list[Kernel] = [by_definition, by_torch, partial(by_merging, self.world_size)]
        if self.lse_factor != 1:
            kernels = [self._by_misweighting]
        solves = [partial(self._solve, kernel) for kernel in kernels]
        return expect(solves[0], self.tensors[0].dtype, current_device(), kernels=solves)[OUTPUT]

    def _solve(self, attend: Kernel, convert: Convert) -> Results:
        """The query heads of one K/V head are taken as more rows, so that the cache is never repeated."""
        geometry, outs = self.geometry, []
        per_kv = geometry.heads // geometry.kv_heads
        for q, k, v, length in zip(*self.tensors, self.cache_lens):
            i, j = torch.arange(length - self.tokens, length).repeat(per_kv)[:, None], torch.arange(length)
            visible = i - j < (self.window or length)
            if self.causal:
                visible &= j <= i
            q = convert(q).transpose(0, 1).reshape(1, geometry.kv_heads, -1, geometry.head_dim)
            k, v = (convert(x[:length]).transpose(0, 1)[None] for x in (k, v))
            out = attend(q, k, v, visible.to(q.device), self.scale or geometry.head_dim**-0.5)
            outs.append(out.reshape(geometry.heads, self.tokens, -1).transpose(0, 1))
        return {OUTPUT: torch.cat(outs)}

    def _by_misweighting(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> Tensor:
        """As if each rank's LSE were multiplied by `lse_factor` before the merge."""
        scores = (q @ k.mT * scale).masked_fill(~visible, torch.finfo(q.dtype).min / 4)
        for rank in range(self.world_size):
            if len(keys := (self.holders(k.size(2)) == rank).nonzero()[:, 0].to(q.device)):
                scores[..., keys] += (self.lse_factor - 1) * scores[..., keys].logsumexp(-1, keepdim=True)
        return scores.softmax(-1) @ v

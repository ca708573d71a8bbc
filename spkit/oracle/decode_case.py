"""Seeded inputs of one decode step, and the judge of what the ranks make of them.

A rank draws its own part of the cache alone, and solves all queries against it. The parts merge by their log-sum-exp.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from spkit.models import Geometry
from spkit.ops.groups import Group, current_device, rank_and_size
from spkit.oracle.comparison import OUTPUT, Expected
from spkit.oracle.errors import Errors
from spkit.oracle.harness import Trial
from spkit.oracle.inputs import DIRT, large_gain, normal_rows
from spkit.oracle.leaves import other_dtype_than
from spkit.oracle.reference import masked_scores, matmul, softmax
from spkit.oracle.runs import Convert, Results
from spkit.oracle.together import solved_once, stacked
from spkit.oracle.tolerance import expect, wide
from spkit.ranks.devices import largest, on_first_rank

_VALUES_AT_ONCE = 2**19  # of scores, keys and values
_NO_KEYS = -1e30  # as a log-sum-exp. A 310P has no infinity.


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
    _kept: dict[int, Expected] = field(default_factory=dict, init=False, compare=False, repr=False)  # by rank

    @property
    def seq_len(self) -> int:
        return max(self.cache_lens)

    def tokens_of(self, rank: int, length: int) -> np.ndarray:
        """Of a request of that length. The ranks take turns, each with a run of `interleave` tokens."""
        starts = np.arange(rank * self.interleave, length, self.world_size * self.interleave)
        tokens = (starts[:, None] + np.arange(min(self.interleave, length))).flatten()
        return tokens[tokens < length]

    def _draw(self, name: str, request: int, tokens: np.ndarray) -> Tensor:
        stream = "qkv".index(name)
        x = normal_rows((self.seed, stream, request), tokens, self.geometry.shapes[stream])
        if self.large and name != "v":
            x *= large_gain(self.dtype)
        return x.to(getattr(torch, self.dtype))

    def _cache(self, name: str, rank: int, fill: float) -> Tensor:
        """Every rank's has as many rows as the fullest needs."""
        shape = (len(self.cache_lens), len(self.tokens_of(0, self.seq_len)), *self.geometry.shapes["qkv".index(name)])
        cache = torch.full(shape, fill if self.dirty else 0, dtype=getattr(torch, self.dtype))
        for request, length in enumerate(self.cache_lens):
            tokens = self.tokens_of(rank, length)
            cache[request, : len(tokens)] = self._draw(name, request, tokens)
        return cache

    def trial(self, call: Callable[..., Tensor], group: Group, fill: float = DIRT) -> Trial:
        rank, device = rank_and_size(group)[0], current_device()
        q = torch.stack([self._draw("q", request, np.arange(self.tokens)) for request in range(len(self.cache_lens))])
        k = self._cache("k", rank, fill)
        v = k[..., : self.geometry.v_dim] if self.latent else self._cache("v", rank, fill)

        solve = partial(self._solve, q, k, v, group)
        expected = solved_once(self._kept, lambda: expect(solve, q.dtype, device)[OUTPUT], group)

        my_heads = q.chunk(self.world_size, 2)[rank].clone(memory_format=torch.contiguous_format)
        inputs = my_heads.to(device), k.to(device), None if self.latent else v.to(device)

        def count_writes() -> int:
            return sum(cache._version for cache in inputs[1:] if cache is not None)

        def judge(out: object, _: object) -> Errors:
            mine = out.detach().cpu() if isinstance(out, Tensor) else None
            errors = on_first_rank(partial(self._compare, expected), mine, group)
            has_written = largest(count_writes() > writes_before, group)
            writes = ["what it writes to the cache"] if has_written else []
            return errors.with_not_compared([*writes, *other_dtype_than(q, out)])

        writes_before = count_writes()
        return Trial(lambda: call(*inputs), judge)

    def _compare(self, expected: Expected, by_rank: list[Tensor | None]) -> Errors:
        shape = [len(self.cache_lens), self.tokens, self.geometry.heads // self.world_size, self.geometry.v_dim]
        outs = []
        for rank, out in enumerate(by_rank):
            if out is None or list(out.shape) != shape:
                got = "no tensor" if out is None else list(out.shape)
                return Errors.of([expected.flawed("shape", f"Rank {rank} returned {got}, not {shape}.", rank)])
            outs.append(out)
        return Errors.of([expected.compare(torch.cat(outs, 2).flatten(0, 1))])

    def _solve(self, q: Tensor, k: Tensor, v: Tensor, group: Group, convert: Convert) -> Results:
        rank, q = rank_and_size(group)[0], convert(q)
        mine = [
            self._solve_request(q[request], k[request], v[request], length, rank, convert)
            for request, length in enumerate(self.cache_lens)
        ]
        by_rank = stacked(torch.cat(mine), group)
        lse = by_rank[..., -1]
        lse[lse > _NO_KEYS / 2] *= self.lse_factor
        return {OUTPUT: _merged(by_rank)[..., :-1].to(q.dtype)}

    def _solve_request(self, q: Tensor, k: Tensor, v: Tensor, length: int, rank: int, convert: Convert) -> Tensor:
        """[T, H, dv + 1]: the output for this rank's keys, and their log-sum-exp as one more channel.

        The query heads of one K/V head are taken as more rows, so that the cache is never repeated.
        """
        geometry, scale = self.geometry, self.scale or self.geometry.head_dim**-0.5
        q = q.transpose(0, 1).reshape(1, geometry.kv_heads, -1, geometry.head_dim)
        i = torch.arange(length - self.tokens, length).repeat(geometry.heads // geometry.kv_heads)[:, None]
        tokens, window = self.tokens_of(rank, length), self.window or length
        in_reach = range(tokens.searchsorted(length - self.tokens - window + 1), len(tokens))
        per_key = geometry.heads * self.tokens + geometry.kv_heads * (geometry.head_dim + geometry.v_dim)
        keys_at_once = max(_VALUES_AT_ONCE // per_key, 512)

        parts = [q.new_zeros((*q.shape[:3], geometry.v_dim + 1), dtype=wide(q.dtype))]
        parts[0][..., -1] = _NO_KEYS
        for start in in_reach[::keys_at_once]:
            rows = slice(start, min(start + keys_at_once, in_reach.stop))
            behind = i - torch.from_numpy(tokens[rows])
            visible = behind < window
            if self.causal:
                visible &= behind >= 0
            visible = visible.to(q.device)
            its_k, its_v = (convert(x[rows]).transpose(0, 1)[None] for x in (k, v))
            scores = masked_scores(q, its_k, visible, scale)
            out = matmul(softmax(scores, -1), its_v).to(wide(q.dtype))
            lse = scores.to(out.dtype).logsumexp(-1, keepdim=True)
            parts.append(torch.cat([out, lse], -1).where(visible.any(-1, keepdim=True), parts[0]))
        return _merged(torch.stack(parts)).reshape(geometry.heads, self.tokens, -1).transpose(0, 1)


def _merged(parts: Tensor) -> Tensor:
    """[parts, ..., dv + 1] -> [..., dv + 1]"""
    out, lse = parts[..., :-1], parts[..., -1:]
    total = lse.logsumexp(0)
    return torch.cat([(out * (lse - total).exp()).sum(0), total], -1)

"""Attention and its gradients for some queries of a long sequence. It shares no code with the library's.

The keys are drawn one shard at a time, and of those only blocks that a query sees are computed. So memory follows a
shard, and work follows the visible pairs.

Inside, tensors are [batch, K/V heads, rows, dim], and each query head of a token is a row of its K/V head.
"""

from collections.abc import Iterator
from math import isqrt
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spkit.oracle.inputs import Inputs, tokens_of
from spkit.oracle.runs import Convert
from spkit.oracle.tolerance import wide

_SCORES_AT_ONCE = {"cpu": 2**19, "accelerator": 2**26}  # the first stay in a cache, and the second are worth a launch
_GAIN = 256  # on weights that go into a matmul. A 310P multiplies in fp16, where 1/S would underflow.


class Rows(NamedTuple):
    """Of one result."""

    values: Tensor  # [rows, batch, heads, dim]
    terms: Tensor  # [rows]: the mean square that each would have if none of its terms cancelled


class KeyGradients(NamedTuple):
    """What the queries add to the gradients of some rows of a shard."""

    first_row: int
    dk: Rows
    dv: Rows


class _Block(NamedTuple):
    rows: slice
    keys: slice
    visible: Tensor | None  # [rows, keys], of ones and zeros. None where all are.

    def exp_(self, x: Tensor) -> Tensor:
        """0 where the key is hidden. The exponential is kept from those, since it is very slow to underflow."""
        return x.exp_() if self.visible is None else x.mul_(self.visible).exp_().mul_(self.visible)


class Blockwise:
    """The queries are tokens of `rank`. Forward runs at once. `dq` is whole after `backward` on every shard.

    It sums in float32 or wider, and rounds to the dtype that `convert` gives where a fused kernel does.

    Args:
        keys_at_once: Fewer keys make more partial sums, and so more rounding.
        any_kernel: It also rounds the scores, as the textbook formula does. On the CPU it rounds dq's running sum
            too, since torch's kernel there keeps its gradients in the inputs' dtype.
    """

    def __init__(
        self,
        inputs: Inputs,
        rank: int,
        queries: np.ndarray,
        convert: Convert,
        keys_at_once: int | None = None,
        any_kernel: bool = False,
    ) -> None:
        problem, geometry = inputs.problem, inputs.problem.geometry
        self._inputs, self._convert, self._any_kernel = inputs, convert, any_kernel
        self._per_kv = geometry.heads // geometry.kv_heads
        self._dtype = convert(inputs.draw("q", queries[:0])).dtype
        self._q, self._upstream = self._draw("q", queries), self._draw("upstream", queries)
        self._first_key, self._stop_key = self._reach(queries.repeat(self._per_kv))

        scores = _SCORES_AT_ONCE["cpu" if self._q.is_cpu else "accelerator"]
        side = max(isqrt(scores // (problem.batch * geometry.kv_heads)), 32)
        self._rows_at_once, self._keys_at_once = side // 2, keys_at_once or 2 * side

        size = problem.padding.world_size
        self.shards = [(rank + step) % size for step in range(size)]  # its own first, where every query sees a key
        self._out, self._lse = self._forward()
        self._delta = (self._upstream * self._rounded(self._out)).sum(-1, keepdim=True)
        self._dq, self._q2, self._upstream2 = torch.zeros_like(self._q), _square(self._q), _square(self._upstream)
        self._out_terms, self._dq_terms = torch.zeros_like(self._lse), torch.zeros_like(self._lse)

    def _forward(self) -> tuple[Tensor, Tensor]:
        """A running softmax within a shard. Shards merge by their log-sum-exp, as in a ring, which rounds it."""
        out, total = torch.zeros_like(self._upstream), self._q.new_zeros((*self._q.shape[:3], 1))
        top = torch.full_like(total, _lowest(total))
        for shard in self.shards:
            _, k, v, blocks = self._keys_of(shard)
            for block in blocks:
                its_out, its_total, its_top = (x[:, :, block.rows] for x in (out, total, top))
                scores = self._scores(block, k)
                new_top = its_top.maximum(scores.amax(-1, keepdim=True))
                weights, fade = block.exp_(scores.sub_(new_top)), (its_top - new_top).exp()
                its_total.mul_(fade).add_(weights.sum(-1, keepdim=True))
                its_out.mul_(fade).add_(self._rounded(weights) @ v[:, :, block.keys])
                its_top.copy_(new_top)
            if k.numel():
                lse = top + total.log()
                out, total, top = out.mul_((top - lse).exp()), total.fill_(1), lse
        return out, top

    def backward(self, shard: int) -> KeyGradients:
        first_row, k, v, blocks = self._keys_of(shard)
        scale, k2, v2 = self._inputs.scale, _square(k), _square(v)
        dk, dv, dk_terms, dv_terms = map(torch.zeros_like, (k, v, k2, v2))
        for nth, block in enumerate(blocks):
            rows, keys = np.s_[:, :, block.rows], np.s_[:, :, block.keys]
            weights = block.exp_(self._scores(block, k).sub_(self._lse[rows]))
            weight_grads = self._upstream[rows] @ v[keys].mT
            if self._any_kernel:
                weight_grads = self._rounded(weight_grads)
            score_grads = self._rounded(weight_grads.sub_(self._delta[rows]).mul_(weights)).mul_(scale * _GAIN)
            self._dq[rows].add_(score_grads @ k[keys], alpha=1 / _GAIN)
            if self._any_kernel and self._dq.is_cpu and nth % 2:  # torch's adds to a sum once in 256 rows or more
                self._dq[rows] = self._rounded(self._dq[rows])
            dk[keys].add_(score_grads.mT @ self._q[rows], alpha=1 / _GAIN)
            dv[keys].add_((self._rounded(weights) * _GAIN).mT @ self._upstream[rows], alpha=1 / _GAIN)

            weights2, upstream2 = weights.square_(), self._upstream2[rows]
            by_query = weights2 @ torch.cat([v2[keys], v2[keys] * k2[keys]], -1)
            by_key = weights2.mT @ torch.cat([upstream2, upstream2 * self._q2[rows]], -1)
            self._out_terms[rows].add_(by_query[..., :1])
            self._dq_terms[rows].add_(by_query[..., 1:] * upstream2, alpha=scale**2 * v.size(-1))
            dv_terms[keys].add_(by_key[..., :1])
            dk_terms[keys].add_(by_key[..., 1:] * v2[keys], alpha=scale**2 * v.size(-1))
        return KeyGradients(first_row, self._by_token(dk, dk_terms, 1), self._by_token(dv, dv_terms, 1))

    @property
    def out(self) -> Rows:
        return self._by_token(self._out, self._out_terms, self._per_kv)

    @property
    def dq(self) -> Rows:
        return self._by_token(self._dq, self._dq_terms, self._per_kv)

    def _reach(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By query, the first token that it sees, and the one after its last."""
        mask, bounds = self._inputs.problem.mask, np.array(self._inputs.problem.mask.bounds)
        document = np.digitize(queries, bounds)
        first, stop = bounds[document - 1], queries + 1 if mask.causal else bounds[document]
        if mask.window:
            first, stop = first.clip(min=queries - mask.window + 1), stop.clip(max=queries + mask.window)
        return first, stop

    def _keys_of(self, shard: int) -> tuple[int, Tensor, Tensor, Iterator[_Block]]:
        """The first row of the shard that is seen, k and v from there to the last, and the blocks within those."""
        tokens = tokens_of(self._inputs.problem.padding, shard)
        first, stop = tokens.searchsorted(self._first_key), tokens.searchsorted(self._stop_key)
        seeing = np.flatnonzero(first < stop)
        rows = range(seeing[0], seeing[-1] + 1) if len(seeing) else range(0)
        seen = range(first[rows[0]], stop[rows[-1]]) if rows else range(0)
        k, v = (self._draw(name, tokens[seen.start : seen.stop]) for name in "kv")
        return seen.start, k, v, self._blocks(rows, first - seen.start, stop - seen.start)

    def _blocks(self, seeing: range, first: np.ndarray, stop: np.ndarray) -> Iterator[_Block]:
        for start in seeing[:: self._rows_at_once]:
            rows = slice(start, min(start + self._rows_at_once, seeing.stop))
            its_first, its_stop = first[rows, None], stop[rows, None]
            for key in range(first[start], stop[rows.stop - 1], self._keys_at_once):
                keys = slice(key, min(key + self._keys_at_once, stop[rows.stop - 1]))
                if (its_first <= keys.start).all() and (its_stop >= keys.stop).all():
                    yield _Block(rows, keys, None)
                elif (its_first.clip(min=keys.start) < its_stop.clip(max=keys.stop)).any():
                    at = np.arange(keys.start, keys.stop)
                    yield _Block(rows, keys, torch.from_numpy((its_first <= at) & (at < its_stop)).to(self._q))

    def _scores(self, block: _Block, k: Tensor) -> Tensor:
        products = self._q[:, :, block.rows] @ k[:, :, block.keys].mT
        if self._any_kernel:
            scores = self._rounded(self._rounded(products).mul_(self._inputs.scale))
        else:
            scores = products.mul_(self._inputs.scale)
        return scores if block.visible is None else scores.add_(1 - block.visible, alpha=_lowest(scores))

    def _rounded(self, x: Tensor) -> Tensor:
        return x.to(self._dtype).to(x.dtype)

    def _draw(self, name: str, tokens: np.ndarray) -> Tensor:
        x = self._convert(self._inputs.draw(name, tokens)).to(wide(self._dtype))
        kv_heads = self._inputs.problem.geometry.kv_heads
        return x.unflatten(2, (kv_heads, x.size(2) // kv_heads)).transpose(1, 2).flatten(2, 3).contiguous()

    def _by_token(self, values: Tensor, terms: Tensor, per_kv: int) -> Rows:
        values, terms = (x.unflatten(2, (x.size(2) // per_kv, per_kv)).movedim(2, 0) for x in (values, terms))
        return Rows(values.to(self._dtype).cpu().flatten(2, 3), terms.cpu().flatten(1).mean(1))


def _square(x: Tensor) -> Tensor:
    """Each vector's mean square."""
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.size(-1)


def _lowest(like: Tensor) -> float:
    return torch.finfo(like.dtype).min / 2  # a 310P has no infinity

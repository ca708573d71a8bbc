"""The one attention behind every substitute. It shares no code with the oracle, which judges it.

Tensors are [batch, heads, tokens, dim]. All arithmetic is in float32, and each result is rounded once.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

_BLOCK_ROWS = 128


class Document(NamedTuple):
    """Rows that attend to keys. Counting within both, row i sees the keys from i + lowest to i + highest."""

    rows: range
    keys: range
    lowest: int | None = None  # None is no limit
    highest: int | None = None
    hidden: Tensor | None = None  # [..., rows, keys]: what else they do not see


def require(holds: Any, rule: str) -> None:
    """For what the real kernel refuses, or answers wrongly without a word."""
    if not holds:
        raise RuntimeError(rule)


def refuse(kernel: str, **is_given: Any) -> None:
    """For what the real kernel does and its substitute does not."""
    if names := [name for name, given in is_given.items() if given]:
        raise NotImplementedError(
            f"spkit's CPU substitute for {kernel} lacks {', '.join(names)}. Leave that out, or use an accelerator."
        )


def require_matching(q: Tensor, k: Tensor, v: Tensor, *like_out: Tensor) -> None:
    dtypes = [x.dtype for x in (q, k, v, *like_out)]
    require(len(set(dtypes)) == 1, f"The tensors must have one dtype, not {dtypes}.")
    shapes = f"As [batch, heads, tokens, dim], q, k and v are {[list(x.shape) for x in (q, k, v)]}."
    require(k.shape[:3] == v.shape[:3], f"k and v must have the same batch, heads and tokens. {shapes}")
    require(len(q) == len(k) > 0 and q.size(3) == k.size(3), f"q and k must share a batch and a head size. {shapes}")
    require(k.size(1) and q.size(1) % k.size(1) == 0, f"The K/V heads must divide the query heads. {shapes}")
    for x in like_out:
        fits = x.shape == (*q.shape[:3], v.size(3))
        require(fits, f"The output and its gradient need q's rows and v's head size, not {list(x.shape)}. {shapes}")


class Attention(torch.autograd.Function):
    """Returns the output, each row's largest score, and the sum of exp(score - largest).

    For a row that sees no key they are 0, -inf and 0. Rows of no document are NaN: real kernels leave them unwritten.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, documents: list[Document], scale: float) -> Any:
        wide_q, wide_k, wide_v = _widened(q, k, v)
        out = wide_q.new_full((*q.shape[:3], v.size(3)), torch.nan)
        largest, total = (wide_q.new_full(q.shape[:3], torch.nan) for _ in range(2))
        with torch.autocast("cpu", enabled=False):
            for rows, keys, scores in _blocks(wide_q, wide_k, documents, scale):
                largest[:, :, rows] = scores.amax(3) if scores.size(3) else -torch.inf
                weights = _exp_above(scores, largest[:, :, rows])
                total[:, :, rows] = weights.sum(3)
                # The largest score adds 1, so only a row without keys has a smaller sum.
                out[:, :, rows] = weights @ wide_v[:, :, keys] / total[:, :, rows, None].clamp(min=1)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, largest, total.clamp(min=1))
        ctx.mark_non_differentiable(largest, total)
        ctx.settings = documents, scale
        return out, largest, total

    @staticmethod
    def backward(ctx: Any, dout: Tensor, *unused: Tensor) -> Any:
        return *gradients(dout, *ctx.saved_tensors, *ctx.settings), None, None


@torch.no_grad()
def gradients(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, largest: Tensor, total: Tensor,
    documents: list[Document], scale: float,
) -> tuple[Tensor, ...]:  # fmt: skip
    """dq, dk and dv, for the weights exp(score - largest) / total.

    Like a real kernel, it trusts `out`, `largest` and `total`. A ring passes those of all keys to get one block's share
    of the gradients, and a ring that passes others must get wrong gradients here too.
    """
    wide_q, wide_k, wide_v = _widened(q, k, v)
    dq, dk, dv = (torch.full_like(x, torch.nan) for x in (wide_q, wide_k, wide_v))
    for document in documents:
        dk[:, :, _slice(document.keys)] = dv[:, :, _slice(document.keys)] = 0
    dout = dout.float()
    along_out = (dout * out.float()).sum(3, keepdim=True)
    with torch.autocast("cpu", enabled=False):
        for rows, keys, scores in _blocks(wide_q, wide_k, documents, scale):
            weights = _exp_above(scores, largest[:, :, rows]).div_(total[:, :, rows, None])
            score_grads = (dout[:, :, rows] @ wide_v[:, :, keys].mT).sub_(along_out[:, :, rows]).mul_(weights)
            dq[:, :, rows] = score_grads @ wide_k[:, :, keys] * scale
            dk[:, :, keys] += score_grads.mT @ wide_q[:, :, rows] * scale
            dv[:, :, keys] += weights.mT @ dout[:, :, rows]
    dk, dv = (x.unflatten(1, (k.size(1), -1)).sum(2) for x in (dk, dv))
    return tuple(x.to(q.dtype) for x in (dq, dk, dv))


def _widened(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """In float32, and with a K/V head for each query head."""
    return [x.float().repeat_interleave(q.size(1) // x.size(1), 1) for x in (q, k, v)]


def _blocks(q: Tensor, k: Tensor, documents: list[Document], scale: float) -> Iterator[tuple[slice, slice, Tensor]]:
    """A few rows at a time, the keys within their reach, and their scores, which are -inf where hidden."""
    for rows, keys, lowest, highest, hidden in documents:
        lowest, highest = -len(rows) if lowest is None else lowest, len(keys) if highest is None else highest
        for top in range(0, len(rows), _BLOCK_ROWS):
            i = range(len(rows))[top : top + _BLOCK_ROWS]
            j = range(len(keys))[max(i.start + lowest, 0) : max(i.stop + highest, 0)]
            block_rows, block_keys = _slice(rows[_slice(i)]), _slice(keys[_slice(j)])
            scores = (q[:, :, block_rows] @ k[:, :, block_keys].mT).mul_(scale)
            ahead = j.start + torch.arange(len(j)) - torch.arange(i.start, i.stop)[:, None]
            scores.masked_fill_((ahead < lowest) | (ahead > highest), -torch.inf)
            if hidden is not None:
                scores.masked_fill_(hidden[..., _slice(i), _slice(j)], -torch.inf)
            yield block_rows, block_keys, scores


def _exp_above(scores: Tensor, largest: Tensor) -> Tensor:
    return scores.sub_(largest.masked_fill(largest == -torch.inf, 0)[..., None]).exp_()


def _slice(tokens: range) -> slice:
    return slice(tokens.start, tokens.stop)

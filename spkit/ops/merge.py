"""The merge: attention over some keys and attention over others make attention over both.

A result's log-sum-exp (LSE) is the log of its softmax's denominator, so results are averaged with weights exp(LSE).
Outputs of 0 and 10, with denominators 2 and 8, merge to 8.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from spkit.ops.groups import sum_dtype


def no_weight(dtype: torch.dtype) -> float:
    """A score or LSE that counts for nothing. It is finite, since the 310P and 910A have no infinities."""
    return torch.finfo(dtype).min / 2


class Partial(NamedTuple):
    """The result for some of each query's keys."""

    out: Tensor  # [batch, rows, heads, dv]
    lse: Tensor  # [batch, rows, heads, 1], in base e, and in fp32 at least

    @classmethod
    def of_no_keys(cls, q: Tensor, v_dim: int) -> "Partial":
        wide = sum_dtype(q.dtype)
        return cls(
            q.new_zeros((*q.shape[:3], v_dim), dtype=wide), q.new_full((*q.shape[:3], 1), no_weight(wide), dtype=wide)
        )

    def absorb(self, other: "Partial") -> None:
        """Merge in place."""
        self.out.lerp_(other.out.to(self.out.dtype), torch.sigmoid(other.lse - self.lse))
        self.lse.copy_(torch.logaddexp(self.lse, other.lse))

    def merged(self, dim: int) -> "Partial":
        """Of results that are stacked along `dim`."""
        return Partial((self.out * self.lse.softmax(dim)).sum(dim), self.lse.logsumexp(dim))

    def packed(self, dtype: torch.dtype) -> Tensor:
        """As bytes, so that the output in `dtype` and the wider LSE travel in one call."""
        return torch.cat([_bits(self.out.to(dtype), torch.uint8), _bits(self.lse, torch.uint8)], -1)

    @classmethod
    def unpacked(cls, packed: Tensor, dtype: torch.dtype) -> "Partial":
        wide = sum_dtype(dtype)
        return cls(_bits(packed[..., : -wide.itemsize], dtype), _bits(packed[..., -wide.itemsize :], wide))


def _bits(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes as another dtype. A view needs them aligned and in a row, which only a copy makes sure of."""
    copy = x.new_empty(x.numel())
    copy.view(x.shape).copy_(x)
    return copy.view(dtype).view(*x.shape[:-1], x.size(-1) * x.itemsize // dtype.itemsize)

"""Entries that stand far above the rest of a result, as masked ones do at -1e9, -inf or their dtype's minimum.

Left as they are, they would set the size of their row, and hide any fault beside them. So they are levelled: brought
down to the size of the other entries, with their relative error kept.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

_GAP = 5  # they are set apart by so many empty powers of two, somewhere above 1
_ALWAYS = 1e30  # or they are this large
_LEAST_FILL = 1e3  # of a mask whose value depends on the dtype


@dataclass(frozen=True)
class Masked:
    where: Tensor
    values: Tensor  # what those entries should be, in float64
    size: float  # of the other entries
    further: Tensor  # those of them that stand far above even the rest of them

    @classmethod
    def find(cls, right: Tensor) -> "Masked | None":
        """`right` is [rows, ...], in float64."""
        magnitudes = right.abs()
        if not magnitudes.max() > 2**_GAP:
            return None
        powers = magnitudes.clamp(1, _ALWAYS).log2().floor().unique()
        bounds = [*(2 ** powers[1:][powers.diff() > _GAP]).tolist(), _ALWAYS, _ALWAYS]
        where = magnitudes >= bounds[0]
        if not where.any():
            return None
        size = float(right[~where].square().mean().sqrt().nan_to_num()) or 1
        return cls(where, right, size, further=magnitudes >= bounds[1])

    def as_in(self, plain: Tensor) -> "Masked":
        """With the mask's value as the unsharded run in the dtype under test has it, where that is another one."""
        is_another = (plain.abs() > _LEAST_FILL) & ~plain.isclose(self.values, rtol=0.25)
        return replace(self, values=plain.where(is_another, self.values))

    def levelled(self, x: Tensor) -> Tensor:
        unit, further = self.values.abs().reshape(len(x), -1), self.further.reshape(len(x), -1)
        # Where a whole row stands out, its entries go by the row's size, as any do.
        is_whole_row = self.where.reshape(len(x), -1).all(1, keepdim=True)
        row_size = unit.masked_fill(further, 0).mean(1, keepdim=True)
        unit = torch.where(is_whole_row, row_size.maximum(unit), unit).view(x.shape)
        relative_error = ((x - self.values) / unit).nan_to_num(1, 1, 1).where(x != self.values, 0)
        return torch.where(self.where & ~x.isnan(), self.size * (1 + relative_error), x)

    def are_times(self, factor: float, x: Tensor) -> bool:
        """Whether a factor that holds for the levelled entries holds for the real ones."""
        return x[self.where].allclose(factor * self.values[self.where], rtol=0.02)

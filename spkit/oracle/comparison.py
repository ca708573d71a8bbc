"""A result beside its right value, row by row: how far off it is, and where it first goes wrong."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from spkit.layout.padding import Layout
from spkit.layout.problem import FLOATS

_ROWS_AT_ONCE = 1024  # bounds the float64 copies of a long result
_LEAST_FACTOR = 0.005  # one that is nearer to 1 than this explains nothing
_SHOWN = 8  # rows whose values a failure quotes


class Part(NamedTuple):
    kind: str  # output, gradient or submodule
    name: str

    def __str__(self) -> str:
        if self.kind == "gradient":
            return f"the gradient of {self.name}"
        return f"the {self.kind} {self.name}".rstrip()


OUTPUT = Part("output", "")


def in_float64(x: Tensor) -> Tensor:
    return x.detach().cpu().double()  # to the CPU first, since an NPU's float64 is float32


class Gaps(NamedTuple):
    """By row, two measures of a difference. The first finds one bad value, and the second a small fault in them all."""

    largest: Tensor
    rms: Tensor


def row_gaps(got: Tensor, expected: Tensor | float = 0) -> Gaps:
    """NaN is infinitely far."""
    largest, rms = [], []
    for a, b in zip(got.split(_ROWS_AT_ONCE), torch.as_tensor(expected).expand(got.shape).split(_ROWS_AT_ONCE)):
        gap = (in_float64(a) - in_float64(b)).abs().reshape(len(a), -1)
        largest.append(gap.amax(1))
        rms.append(gap.square_().mean(1).sqrt())
    return Gaps(torch.cat(largest).nan_to_num(inf, inf), torch.cat(rms).nan_to_num(inf, inf))


@dataclass(frozen=True)
class Comparison:
    part: Part
    error: float  # the largest absolute one
    tolerance: float | None  # None for rows that a cheaper oracle judged
    row_error: float  # of the worst row, over its size, by the measure that is nearer to its tolerance
    row_tolerance: float
    blunt: bool = False  # the unsharded result is so far off that half the right one would pass
    # The rest describe what is wrong, if anything is.
    flaw: str = ""  # where there are no values to compare: "shape", "no gradient" or "missing"
    note: str = ""  # the flaw, in words
    row: int | None = None  # the first bad one, as a position in the whole sequence
    rank: int | None = None  # whose result it is
    shard_row: int | None = None
    expected: tuple[float, ...] = ()  # that row's worst channel, in the rows up to it
    got: tuple[float, ...] = ()
    factor: float | None = None  # where the whole result is one multiple of the right one
    fits: tuple[str, ...] = ()  # the dtypes that hold all its values exactly

    @property
    def row_ok(self) -> bool:
        return self.row_error <= self.row_tolerance

    @property
    def ok(self) -> bool:
        return self.row_ok and (self.tolerance is None or self.error <= self.tolerance)

    @property
    def excess(self) -> float:
        """The error as a multiple of what is allowed, by the stricter of the two rules."""
        absolute = self.error / self.tolerance if self.tolerance else 0.0
        return max(self.row_error / self.row_tolerance, absolute)

    def placed(self, layout: Layout) -> "Comparison":
        """With the rank that holds the first bad row."""
        if self.row is None:
            return self
        rank, shard_row = layout.holder(self.row)
        return replace(self, rank=rank, shard_row=shard_row)

    def __str__(self) -> str:
        if self.flaw:
            return self.note
        if self.error == inf:
            how = "is not finite"
        elif self.row_ok:
            how = f"is off by up to {self.error:.3g}, and the tolerance is {self.tolerance:.3g}"
        else:
            how = f"is off by up to {self.row_error:.3g} of a row's size, and the tolerance is {self.row_tolerance:.3g}"
        where = ""
        if self.shard_row is not None:
            where = f" The first bad row is token {self.row}, which is row {self.shard_row} on rank {self.rank}."
        elif self.row is not None:
            where = f" The first bad row is {self.row}."
        elif self.rank is not None:
            where = f" That is on rank {self.rank}."
        return f"T{str(self.part)[1:]} {how}.{where}"


@dataclass(frozen=True)
class Expected:
    """One part's right values, and the error that they may have."""

    part: Part
    values: Tensor  # [rows, ...]
    sizes: Tensor  # by row, what its error is measured against
    row_tolerances: tuple[float, ...]  # for each measure in `Gaps`
    tolerance: float | None
    rows: Tensor | None = None  # which rows of the result these are, where they are not all of them

    @property
    def blunt(self) -> bool:
        return min(self.row_tolerances) >= 0.5

    def flawed(self, flaw: str, note: str, rank: int | None = None) -> Comparison:
        return Comparison(self.part, inf, self.tolerance, inf, self.row_tolerances[0], flaw=flaw, note=note, rank=rank)

    def compare(self, got: Tensor) -> Comparison:
        got = got.detach().cpu() if self.rows is None else got.detach().cpu()[self.rows]
        if got.shape != self.values.shape:
            return self.flawed("shape", f"{self.part} is {list(got.shape)}, and should be {list(self.values.shape)}.")
        gaps = row_gaps(got, self.values)
        measures = [(gap / self.sizes, limit) for gap, limit in zip(gaps, self.row_tolerances)]
        errors, limit = max(measures, key=lambda measure: float(measure[0].max()) / measure[1])
        found = Comparison(self.part, float(gaps.largest.max()), self.tolerance, float(errors.max()), limit, self.blunt)
        if found.ok:
            return found

        is_bad = gaps.largest > (inf if self.tolerance is None else self.tolerance)
        for errors, limit in measures:
            is_bad |= errors > limit
        first = int(is_bad.nonzero()[0])
        shown = slice(max(first + 1 - _SHOWN, 0), first + 1)
        right, theirs = (in_float64(x[shown]).reshape(len(x[shown]), -1) for x in (self.values, got))
        channel = (theirs[-1] - right[-1]).abs().nan_to_num(inf).argmax()
        return replace(
            found,
            row=first if self.rows is None else int(self.rows[first]),
            expected=tuple(float(f"{value:.5g}") for value in right[:, channel]),
            got=tuple(float(f"{value:.5g}") for value in theirs[:, channel]),
            factor=self._factor(got),
            fits=tuple(name for name in FLOATS if got.to(getattr(torch, name)).to(got.dtype).equal(got)),
        )

    def _factor(self, got: Tensor) -> float | None:
        if self.tolerance is None or self.values.numel() == 1:  # too many rows, or one number, which has any factor
            return None
        factor = float((in_float64(got) * self.values).sum() / self.values.square().sum())
        rest = row_gaps(got, factor * self.values).rms / self.sizes
        is_constant = rest.max() <= self.row_tolerances[1] * abs(factor)
        return factor if is_constant and abs(factor - 1) > _LEAST_FACTOR else None


class Errors(NamedTuple):
    """The worst errors of a point's outputs and of its gradients. An exact method needs only the first two."""

    max_abs_error: float
    tolerance: float
    grad_error: float | None = None
    grad_tolerance: float | None = None
    row_error: float | None = None
    row_tolerance: float | None = None
    grad_row_error: float | None = None
    grad_row_tolerance: float | None = None
    comparisons: tuple[Comparison, ...] = ()  # what the numbers come from

    @classmethod
    def of(cls, comparisons: Iterable[Comparison]) -> "Errors":
        comparisons = tuple(comparisons)
        numbers: dict[str, float] = {}
        for kind, names in _COLUMNS_OF.items():
            if found := [c for c in comparisons if c.part.kind == kind]:
                # Only float64's rows have an absolute error, but no row may be anything but finite.
                error = max(c.error for c in found if c.tolerance is not None or c.error == inf)
                tolerance = max(c.tolerance or 0.0 for c in found)
                worst = max(found, key=lambda c: c.row_error / c.row_tolerance)
                numbers |= dict(zip(names, (error, tolerance, worst.row_error, worst.row_tolerance)))
        return cls(**numbers, comparisons=comparisons)

    @property
    def columns(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for names in _COLUMNS_OF.values() for name in names}

    @property
    def first_bad(self) -> Comparison | None:
        """The first output that is wrong, or failing that the first gradient, at its first bad row."""
        for kind in _COLUMNS_OF:
            if bad := [c for c in self.comparisons if c.part.kind == kind and not c.ok]:
                return min((c for c in bad if c.part == bad[0].part), key=lambda c: c.row or 0)
        return None

    @property
    def faults(self) -> list[str]:
        if self.comparisons:
            return [str(self.first_bad)] if self.first_bad else []
        parts = {"output": (self.max_abs_error, self.tolerance), "gradient": (self.grad_error, self.grad_tolerance)}
        return [
            f"The {part} error {error:.3g} is above the tolerance {limit:.3g}."
            for part, (error, limit) in parts.items()
            if error is not None and limit is not None and not error <= limit
        ]

    @property
    def ok(self) -> bool:
        return not self.faults


_COLUMNS_OF = {
    "output": ("max_abs_error", "tolerance", "row_error", "row_tolerance"),
    "gradient": ("grad_error", "grad_tolerance", "grad_row_error", "grad_row_tolerance"),
}

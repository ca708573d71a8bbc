"""A result beside its right value, row by row: how far off it is, and where it first goes wrong."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, isclose, isfinite
from typing import NamedTuple

import torch
from torch import Tensor

from spkit.layout.padding import Layout
from spkit.layout.problem import FLOATS
from spkit.oracle.masked import Masked

NOT_FINITE = "is not finite"
PLAIN_ROUNDING = 1e-3  # of a row's size. Float32 errs by less, even where terms cancel.
_LEVELLED = "Its huge entries, such as a mask's, count as if they had the size of the rest."
_ROWS_AT_ONCE = 1024  # bounds the float64 copies of a long result
_LEAST_FACTOR = 0.005  # one that is nearer to 1 than this explains nothing
_FEWEST_OF_A_CHANNEL = 16  # values. Fewer may all be small by chance.
_FAINT = 8  # times the tolerance by row. A channel that is off by more, of its own size, differs.
_SHOWN = 8  # rows whose values a failure quotes


class Part(NamedTuple):
    kind: str  # output, buffer, gradient or submodule
    name: str

    def __str__(self) -> str:
        if self.kind == "gradient":
            return f"the gradient of {self.name}"
        if self.kind == "buffer":  # or a parameter that forward changes
            return f"the value of {self.name}"
        return f"the {self.kind} {self.name}".rstrip()


OUTPUT = Part("output", "")


def in_float64(x: Tensor) -> Tensor:
    x = x.detach().cpu()  # to the CPU first, since an NPU's float64 is float32
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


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
    all_zeros: bool = False  # the right value is, so that leaving its computation out would pass
    should_be_zeros: bool = False  # exactly, and not only within rounding
    blind_spot: str = ""  # in words, where something much larger could hide a fault
    let_off: tuple[str, ...] = ()  # in words, where it passes whatever it holds
    reading: str = ""  # how the ranks' values were put together, where there are several ways
    right_readings: tuple[str, ...] = ()  # those by which it passes, and "whole" where the mean of equal wholes does
    # The rest describe what is wrong, if anything is.
    flaw: str = ""  # where there are no values to compare: "shape", "no gradient", "missing" or "changed"
    note: str = ""  # the flaw in words, or else how the error was counted
    row: int | None = None  # the first bad one, as a position in the whole sequence
    rank: int | None = None  # whose result it is
    shard_row: int | None = None
    expected: tuple[float, ...] = ()  # that row's worst channel, in the rows up to it
    got: tuple[float, ...] = ()
    factor: float | None = None  # where the whole result is one multiple of the right one
    is_reordered: bool = False  # it is a parameter's gradient, with the right entries in another order
    would_pass_as: str = ""  # a reading that was not allowed
    ranks_differ: bool = False  # in what they hold
    right_on: tuple[int, ...] = ()  # the other ranks, where each holds the whole and theirs is right
    fits: tuple[str, ...] = ()  # the dtypes that hold all its values exactly

    @property
    def row_ok(self) -> bool:
        return self.row_error <= self.row_tolerance

    @property
    def ok(self) -> bool:
        return self.row_ok and (self.tolerance is None or self.error <= self.tolerance)

    @property
    def is_exact(self) -> bool:
        return self.row_tolerance == 0

    @property
    def row_excess(self) -> float:
        if self.is_exact:
            return inf if self.row_error else 0.0
        return self.row_error / self.row_tolerance

    @property
    def excess(self) -> float:
        """The error as a multiple of what is allowed, by the stricter of the two rules."""
        return max(self.row_excess, self.error / self.tolerance if self.tolerance else 0.0)

    @property
    def why_unjudged(self) -> str:
        """Where passing shows little."""
        zeros = "all zeros" if self.should_be_zeros else "too near 0 to tell from it"
        if self.all_zeros and self.part.kind == "gradient":
            return f"the right value from the judged outputs is {zeros}"
        if self.all_zeros:
            return f"the right value is {zeros}"
        return "the unsharded result is too noisy in this dtype" if self.blunt else ""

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
            starts_finite = self.got and isfinite(self.got[-1])
            how = f"is wrong, and further on {NOT_FINITE}" if starts_finite else NOT_FINITE
        elif self.is_exact:
            how = f"is off by up to {self.error:.6g}, and must be exact"
        elif self.should_be_zeros and not self.tolerance:
            how = f"is off by up to {self.error:.3g}, and is exactly 0 unsharded, with no rounding to allow for"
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
        return f"T{str(self.part)[1:]} {how}.{where} {self.note}".rstrip()


@dataclass(frozen=True)
class Expected:
    """One part's right values, and the error that they may have."""

    part: Part
    values: Tensor  # [rows, ...]
    sizes: Tensor  # by row, what its error is measured against
    row_tolerances: tuple[float, ...]  # for each measure in `Gaps`
    tolerance: float | None
    rows: Tensor | None = None  # which rows of the result these are, where they are not all of them
    masked: Masked | None = None  # where there are such entries, `values` are levelled
    all_zeros: bool = False
    underflows: bool = False  # so that its rows are measured against the dtype's least normal number
    is_faint: bool = False  # a gradient so far below the others that its branch hardly moves the result
    faint_limits: Tensor | float = inf  # by row, for tiny ones: what their own size would allow, or for 0 a usual one
    may_mix_scales: bool = False  # in its channels, as an output in physical units does
    plain_rounding: float = inf  # of a row's size. An error above that is named, even where it passes.

    @property
    def blunt(self) -> bool:
        return min(self.row_tolerances) >= 0.5

    @cached_property
    def should_be_zeros(self) -> bool:
        return not self.values.any()

    @cached_property
    def blind_spot(self) -> str:
        if self.part.kind != "gradient" or len(self.values) > 1 or self.all_zeros:  # a parameter's is one row
            return ""
        entries = self.values[self.values != 0].abs()
        if entries.median() < min(self.row_tolerances) * self.sizes[0]:
            if entries.max() < self.sizes[0] or len(entries) == 1:  # which then comes from its terms
                return "in entries that are near 0 by chance, beside their terms"
            return "in the smaller entries, which a few huge ones hide"
        if self.is_faint:
            return "in what that branch passes on, which is too faint beside the rest, as behind a layer scale"
        return ""

    def flawed(self, flaw: str, note: str, rank: int | None = None) -> Comparison:
        return Comparison(self.part, inf, self.tolerance, inf, self.row_tolerances[0], flaw=flaw, note=note, rank=rank)

    def missing(self, rank: int | None = None) -> Comparison:
        return self.flawed("missing", f"T{str(self.part)[1:]} is missing, or is no number or tensor.", rank)

    def left_in_pad_rows(self, shards: Sequence[Tensor], layout: Layout) -> list[str]:
        """In words, if a gradient's shards are not 0 there. That is harmless only if the layer before masks it."""
        rows = torch.cat([x[layout.is_padding(rank)] for rank, x in enumerate(shards)])
        is_zero = (in_float64(rows).abs() <= self.row_tolerances[0] * self.sizes.median()).all()
        return [] if is_zero else [f"{self.part} in pad rows, which is not 0 there"]

    def compare(self, got: Tensor) -> Comparison:
        got = as_real(got.detach().cpu() if self.rows is None else got.detach().cpu()[self.rows])
        if got.shape != self.values.shape:
            return self.flawed("shape", f"{self.part} is {list(got.shape)}, and should be {list(self.values.shape)}.")
        if not self.masked:
            return self._compare(got)
        got = in_float64(got)
        found = self._compare(self.masked.levelled(got))
        if found.factor and not self.masked.are_times(found.factor, got):
            found = replace(found, factor=None)
        return found if found.ok else replace(found, note=_LEVELLED)

    def _compare(self, got: Tensor) -> Comparison:
        gaps = row_gaps(got, self.values)
        measures = [(gap / self.sizes, limit) for gap, limit in zip(gaps, self.row_tolerances)]
        errors, limit = max(measures, key=lambda measure: float(measure[0].max()) / measure[1])
        found = Comparison(self.part, float(gaps.largest.max()), self.tolerance, float(errors.max()), limit)
        found = replace(found, should_be_zeros=self.should_be_zeros)
        if found.ok:
            found = replace(found, let_off=tuple(self._let_off(got, gaps)))
            return replace(found, blunt=self.blunt, all_zeros=self.all_zeros, blind_spot=self.blind_spot)

        is_bad = gaps.largest > (inf if self.tolerance is None else self.tolerance)
        for errors, limit in measures:
            is_bad |= errors > limit
        first = int(is_bad.nonzero()[0])
        shown = slice(max(first + 1 - _SHOWN, 0), first + 1)
        rows = [in_float64(x[shown]).reshape(len(x[shown]), -1) for x in (self.values, got)]
        channel = (rows[1][-1] - rows[0][-1]).abs().nan_to_num(inf).argmax()
        right, theirs = (x[:, channel].tolist() for x in rows)
        digits = next((n for n in (5, 9) if f"{right[-1]:.{n}g}" != f"{theirs[-1]:.{n}g}"), 17)
        return replace(
            found,
            row=first if self.rows is None else int(self.rows[first]),
            expected=tuple(float(f"{value:.{digits}g}") for value in right),
            got=tuple(float(f"{value:.{digits}g}") for value in theirs),
            factor=self._factor(got),
            is_reordered=self._is_reordered(got),
            fits=tuple(name for name in FLOATS if got.to(getattr(torch, name)).to(got.dtype).equal(got)),
        )

    def _let_off(self, got: Tensor, gaps: Gaps) -> Iterator[str]:
        if self.underflows:
            yield "where it underflows in this dtype"
            return  # and so its rows and channels have no size of their own
        if not (self.blunt or self.all_zeros) and (gaps.rms > self.plain_rounding * self.sizes).any():
            yield (
                "where it is off by far more than this dtype rounds, since the unsharded result moves as much in "
                "float64 or with its inputs' last bits, as at a threshold or a sentinel, under autocast or TF32, or "
                "with an eps that follows the dtype"
            )
        if (gaps.rms > self.faint_limits).any():
            yield "in rows that differ, and are too small beside the others or their terms to count"
        may_have_faint_channels = self.may_mix_scales and not self.all_zeros
        if may_have_faint_channels and any(self._has_faint_channels(got, dim) for dim in range(1, got.ndim)):
            yield "in channels that differ, and are too small beside the others to count"

    def _has_faint_channels(self, got: Tensor, dim: int) -> bool:
        if got.numel() < _FEWEST_OF_A_CHANNEL * got.size(dim):
            return False
        theirs, right = got.movedim(dim, 0), self.values.movedim(dim, 0)
        return bool((row_gaps(theirs, right).rms > _FAINT * max(self.row_tolerances) * row_gaps(right).rms).any())

    def _is_reordered(self, got: Tensor) -> bool:
        if self.part.kind != "gradient" or len(self.values) > 1 or self.tolerance is None:
            return False
        theirs, right = (in_float64(x).flatten().msort() for x in (got, self.values))
        return bool((theirs - right).abs().max() <= self.tolerance)

    def _factor(self, got: Tensor) -> float | None:
        if self.tolerance is None or self.all_zeros:  # too many rows, or only noise to divide by
            return None
        factor = float((in_float64(got) * self.values).sum() / self.values.square().sum())
        if not isfinite(factor):
            return None
        if self.values.numel() == 1:  # one number has any factor, so only a whole one, or its inverse, tells anything
            size = max(factor, 1 / factor) if factor > 0 else 1
            is_whole = 1.5 < size < inf and isclose(size, round(size), rel_tol=self.row_tolerances[1])
            return factor if is_whole else None
        rest = row_gaps(got, factor * self.values).rms / self.sizes
        is_constant = rest.max() <= min(self.row_tolerances[1] * abs(factor), abs(factor - 1) / 4)
        return factor if is_constant and abs(factor - 1) > _LEAST_FACTOR else None


@dataclass(frozen=True)
class Exact(Expected):
    """Integers and bools. One that is made from floats, as an argmax is, may still rightly change with rounding."""

    roundings: Callable[[], Iterable[Tensor]] = tuple  # the unsharded result, rounded anew each time

    @classmethod
    def of(cls, part: Part, values: Tensor, roundings: Callable[[], Iterable[Tensor]] = tuple) -> "Exact":
        return cls(part, values.cpu(), torch.ones(()), (0.0,), 0.0, roundings=roundings)

    def _compare(self, got: Tensor) -> Comparison:
        # Each test alone would lose something: float64 the last bits of an int64, and int64 a fraction.
        differs = (got.double() != self.values.double()) | (got.long() != self.values.long())
        is_steady = torch.ones_like(differs)
        for other in self.roundings() if differs.any() else ():
            if other.shape == self.values.shape:
                is_steady &= other.cpu() == self.values
        is_bad = differs & is_steady
        if not is_bad.any():
            blunt = bool(is_steady.sum() < is_steady.numel() / 2)
            zeros, found = self.should_be_zeros, Comparison(self.part, 0.0, 0.0, 0.0, 0.0, blunt)
            flips = ("in the entries that change with rounding even unsharded",) if differs.any() else ()
            is_cleared = self.part.kind == "buffer" and not self.values.numel()  # which its shape shows in full
            return replace(found, all_zeros=zeros and not is_cleared, should_be_zeros=zeros, let_off=flips)
        gaps = (got.double() - self.values.double()).abs().nan_to_num(inf)
        if not got.is_floating_point():
            gaps = gaps.where(gaps > 2**53, (got.long() - self.values.long()).abs())
        error = float(gaps[is_bad].max()) or 1.0  # a float may differ by less than it can show
        first = tuple(is_bad.nonzero()[0].tolist())
        right, theirs = self.values[first].item(), got[first].item()
        found = Comparison(self.part, error, 0.0, error, 0.0, row=first[0], expected=(right,), got=(theirs,))
        if len(uncounted := (differs & ~is_steady).nonzero()):
            note = f"That leaves out the entries that change with rounding even unsharded, of which {len(uncounted)}"
            return replace(found, note=f"{note} differ too, from row {int(uncounted[0, 0])} on.")
        return found

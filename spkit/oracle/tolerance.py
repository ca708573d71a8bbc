"""The one oracle: the unsharded computation in float64, with a tolerance that is measured and never tuned.

Results are laid out [rows, ...]. A row is one token's values, or the whole of a tensor that has no tokens.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from math import ceil, inf
from statistics import median_high

import torch
from torch import Tensor

from spkit.errors import Unsupported
from spkit.oracle.comparison import PLAIN_ROUNDING, Exact, Expected, Gaps, Part, as_real, in_float64, row_gaps
from spkit.oracle.masked import Masked
from spkit.oracle.runs import Convert, Results, Runs, Solve
from spkit.oracle.terms import sizes_of_terms
from spkit.oracle.widening import InFloat64, widened

SLACK = 4  # times the error of the same computation, unsharded, in the same dtype
_STEADY_VALUES = 1024  # fewer may all happen to round well, so a smaller result's error is measured several times
MOST_DRAWS = 8
_DRAWS_OF_INTEGERS = 32  # made only where one differs, to see whether it changes with rounding
FEW_VALUES = 4  # in a row
_NO_SIZE = 2**-22  # a row below this share of the largest one is rounding noise around a right value of 0
_MAY_BE_ZERO = 1e-3  # the terms of a larger scalar are not looked at, which saves two runs
_MOST_ROUNDING = 0.01  # of the largest value. A result that float32 changes by more has flipped.
_NARROWER = 256  # times the dtype's epsilon. An error above that comes from steps in a narrower dtype.


class NotFinite(Unsupported, ArithmeticError):
    """There is no right answer in this dtype."""


@dataclass(frozen=True)
class _Noise:
    """How far one part's unsharded result was from float64's, at worst."""

    values: Tensor  # in float64, and levelled
    gaps: Gaps
    masked: Masked | None


def expect(
    solve: Solve,
    dtype: torch.dtype,
    device: torch.device,
    *,
    kernels: Sequence[Solve] = (),
    least_sizes: Mapping[Part, Tensor] | None = None,
    least_draws: int = 1,
    is_unknown: bool = False,
) -> dict[Part, Expected]:
    """The right results of `solve`, each with the error that it may have in `dtype` on `device`.

    Args:
        kernels: Other right ways to the same results. Where there are some, the worst of them sets the tolerance.
        least_sizes: By row, for parts whose terms may cancel. Rounding follows the terms, however small their sum is.
        least_draws: How often the error is measured, even for a large result.
        is_unknown: It is a user's code, which may test a mask for equality, or compute in float32 whatever it is given.
    """
    # Fused kernels hide their operators from the modes that widen or cut them. But torch.cond must be traced.
    solve, *kernels = (torch.compiler.set_stance(force_backend="eager")(each) for each in (solve, *kernels))
    results, precisely = _in_float64_or_throughout(solve) if is_unknown else (solve(widened), solve)
    reference = {part: as_real(x) for part, x in results.items()}
    floats = {part: in_float64(x) for part, x in reference.items() if x.is_floating_point() and x.numel()}
    exact = [part for part in reference if part not in floats]

    runs = Runs(dtype, device, keeps_round_numbers=is_unknown)
    measure = partial(_measure, floats, precisely, kernels or [solve], least_draws)
    noise, runs = _measure_unknown(measure, solve, runs) if is_unknown else (measure(runs), runs)
    # Attention's tiny rows are products of weights that underflow, which kernels may do at any point.
    allow = partial(_allow, info=torch.finfo(dtype), least_sizes=least_sizes or {}, notes_faint_values=is_unknown)
    expected: dict[Part, Expected] = {}
    for kind in dict.fromkeys(part.kind for part in noise):
        of_kind = {part: found for part, found in noise.items() if part.kind == kind}
        # Gradients come from one backward pass, so one that should be 0 is noise beside the others. Outputs have
        # no common scale.
        if kind == "gradient":
            expected |= allow(of_kind, has_outliers=is_unknown)
        for part, found in of_kind.items():
            is_no_noise = found.gaps.largest.max() < found.values.abs().max() / SLACK**2  # however small it is
            if part not in expected or (expected[part].all_zeros and is_no_noise):
                expected |= allow({part: found})
    if is_unknown:
        expected |= {part: replace(expected[part], is_faint=True) for part in _faint(noise, dtype)}

    @cache
    def rounded_anew(draw: int) -> Results:
        try:
            results = runs.nudged(solve, draw)(lambda x: x.to(device))
        except Exception:  # it refuses these inputs, which lets no entry off
            return {}
        return {part: results[part] for part in exact if part in results}

    def roundings(part: Part) -> list[Tensor]:
        return [results[part] for results in map(rounded_anew, range(_DRAWS_OF_INTEGERS)) if part in results]

    expected |= {part: Exact.of(part, reference[part], partial(roundings, part)) for part in exact}
    return {part: expected[part] for part in reference}


def _in_float64_or_throughout(solve: Solve) -> tuple[Results, Solve]:
    """The reference, and what gave it. Code that casts a mask of float64's least to float32 makes NaN of its own."""
    results = solve(widened)
    if any(x.isnan().any() for x in results.values()):
        with suppress(Exception):  # it needs its own dtypes
            return _in_float64_throughout(solve, widened), partial(_in_float64_throughout, solve)
    return results, solve


def _measure_unknown(
    measure: Callable[[Runs], dict[Part, _Noise]], solve: Solve, runs: Runs
) -> tuple[dict[Part, _Noise], Runs]:
    """The noise of a user's code, and the runs that bring it out."""

    def in_its_own_steps(runs: Runs) -> tuple[dict[Part, _Noise], Runs]:
        noise, moved_further = measure(runs), runs
        if (error := _typical_error(noise)) > _NARROWER * torch.finfo(runs.dtype).eps and runs.dtype == torch.float32:
            # As under autocast, where a nudge of the last bits makes nothing round anew.
            moved_further = replace(runs, least_step=min(error, torch.finfo(torch.bfloat16).eps))
            noise = measure(moved_further)
        return noise | _where_the_reference_rounds_alike(noise, solve, runs), moved_further

    try:
        noise, runs = in_its_own_steps(runs)
    except Exception:
        noise, runs = in_its_own_steps(runs.sparing_what_is_refused(solve, in_its_own_steps))
    if runs.dtype.itemsize >= 4:
        noise |= _with_the_references_own_rounding(noise, solve)
    return noise | _where_terms_cancel(noise, solve, runs.dtype), runs


def _in_float64_throughout(solve: Solve, convert: Convert) -> Results:
    with InFloat64():
        return solve(convert)


def _allow(
    noise: dict[Part, _Noise],
    info: torch.finfo,
    least_sizes: Mapping[Part, Tensor],
    notes_faint_values: bool,
    has_outliers: bool = False,
) -> dict[Part, Expected]:
    """These parts share an absolute tolerance. An outlier is a huge row, such as a normalised zero's gradient."""
    values = {part: row_gaps(found.values) for part, found in noise.items()}  # their distance from 0
    worst_gap = max(float(found.gaps.largest.max()) for found in noise.values())
    tolerance = SLACK * worst_gap + info.eps * max(float(value.largest.max()) for value in values.values())
    no_size = _NO_SIZE * max(float(value.rms.max()) for value in values.values())
    plain_rounding = PLAIN_ROUNDING if notes_faint_values and info.bits >= 32 else inf

    expected = {}
    for part, found in noise.items():
        size = values[part].rms.maximum(least_sizes[part]) if part in least_sizes else values[part].rms
        if found.values[0].numel() < FEW_VALUES and found.values.min() < 0 < found.values.max():
            size = size.clamp(min=size.median())  # such a row is near 0 by chance, and its terms are no smaller
        has_size, is_raised = size > no_size, size > values[part].rms
        is_no_noise = found.gaps.rms < size / SLACK**2
        if has_outliers and len(size) > 1:
            has_size |= is_no_noise & (size > _NO_SIZE * size[is_no_noise].median())
        usual = size[has_size].median()
        size = size.clamp(min=info.tiny)  # below that, the dtype's steps stop getting smaller
        limits = []
        for gap, value in zip(found.gaps, values[part]):
            rounding = info.eps * max(float((value / size).where(has_size, 0).max()), 1)
            measured = float((gap / size).where(has_size, 0).max())
            limits.append(SLACK * max(measured, rounding / 2) + rounding)
        faint_limits: Tensor | float = inf
        if notes_faint_values:
            own_or_usual = size.where(is_no_noise, usual.clamp(min=info.tiny))
            faint_limits = (SLACK * (found.gaps.rms + max(limits) * own_or_usual)).where(~has_size, inf)
            by_own_size = SLACK * found.gaps.rms + values[part].rms / SLACK
            faint_limits = by_own_size.where(has_size & is_raised, faint_limits)
        size = size.where(has_size, max(tolerance / min(limits), info.tiny))  # held to the absolute tolerance
        expected[part] = Expected(
            part, found.values, size, tuple(limits), tolerance, masked=found.masked, all_zeros=not has_size.any(),
            underflows=bool(usual < info.tiny / SLACK), faint_limits=faint_limits,
            may_mix_scales=notes_faint_values and part.kind in ("output", "buffer"),
            plain_rounding=plain_rounding,
        )  # fmt: skip
    return expected


def _faint(noise: dict[Part, _Noise], dtype: torch.dtype) -> list[Part]:
    """The parameters whose gradients come near the rounding of the largest one."""
    sizes = {part: float(found.values.abs().max()) for part, found in noise.items() if _is_a_parameters(part, found)}
    share = min(1024 * torch.finfo(dtype).eps, 1e-3)
    return [part for part, size in sizes.items() if size < share * max(sizes.values())]


def _measure(
    reference: Results, solve: Solve, kernels: Sequence[Solve], least_draws: int, runs: Runs
) -> dict[Part, _Noise]:
    if not reference:
        return {}
    gaps = {part: row_gaps(torch.zeros(len(values))) for part, values in reference.items()}
    masks = {part: _find_masked(part, values) for part, values in reference.items()}
    fewest = min(int((~masked.where).sum()) if masked else reference[part].numel() for part, masked in masks.items())
    for draw in range(max(min(ceil(_STEADY_VALUES / max(fewest, 1)), MOST_DRAWS), least_draws)):
        solved = runs.nudged(solve, draw)(widened) if draw else reference
        for kernel in kernels:
            for part, plain in runs.in_dtype(runs.nudged(kernel, draw)):
                # A nudge may send a token to another expert, and so change which results there are.
                if part not in gaps or part not in solved:
                    continue
                right, plain = as_real(solved[part]), as_real(plain)
                if plain.shape != right.shape or right.shape != reference[part].shape:
                    continue
                if masks[part] and (masked := _find_masked(part, right := in_float64(right))):
                    in_dtype = masked.as_in(plain := in_float64(plain))
                    right, plain = masked.levelled(right), in_dtype.levelled(plain)
                    masks[part] = masks[part] if draw else in_dtype
                gaps[part] = Gaps(*map(torch.maximum, gaps[part], row_gaps(plain, right)))
    if overflowed := [part for part in gaps if gaps[part].largest.isinf().any()]:
        raise NotFinite(f"Even unsharded, {overflowed[0]} is not finite in {runs.dtype}. Use a wider dtype.")
    return {
        part: _Noise(values.masked_fill(masked.where, masked.size) if masked else values, gaps[part], masked)
        for (part, values), masked in zip(reference.items(), masks.values())
    }


def _where_the_reference_rounds_alike(noise: dict[Part, _Noise], solve: Solve, runs: Runs) -> dict[Part, _Noise]:
    """Code that calls .float() has the same errors in its float64 copy, and so shows none. A nudge brings them out.

    In float64 the same goes for code that is given only round numbers, so now those are moved too.
    """
    blind = {part: found for part, found in noise.items() if not found.gaps.largest.any() and not found.masked}
    if not blind or runs.dtype.itemsize < 4:
        return {}
    if runs.dtype == torch.float64:
        results = replace(runs, keeps_round_numbers=False).in_dtype(solve)
    else:
        results = (found for draw in (1, 2) for found in runs.in_dtype(runs.nudged(solve, draw)))
    for part, plain in results:
        if part in blind and as_real(plain).shape == blind[part].values.shape:
            gaps = map(torch.maximum, blind[part].gaps, row_gaps(as_real(plain), blind[part].values))
            blind[part] = replace(blind[part], gaps=Gaps(*gaps))
    most = 128 * torch.finfo(runs.dtype).eps  # what changes by more than this has flipped, and was no rounding
    return {part: found for part, found in blind.items() if found.gaps.largest.max() <= most * found.values.abs().max()}


def _with_the_references_own_rounding(noise: dict[Part, _Noise], solve: Solve) -> dict[Part, _Noise]:
    """A step that is always in float32, as a rotary angle is, errs alike in all these runs, but not on ranks."""
    try:
        exact = _in_float64_throughout(solve, widened)
    except Exception:  # it needs its own dtypes, as for tricks with bits
        return {}
    wider = {}
    for part, found in noise.items():
        if not found.masked and part in exact and as_real(exact[part]).shape == found.values.shape:
            gaps = row_gaps(as_real(exact[part]), found.values)
            if gaps.largest.max() <= _MOST_ROUNDING * found.values.abs().max():
                wider[part] = replace(found, gaps=Gaps(*map(torch.maximum, found.gaps, gaps)))
    return wider


def _where_terms_cancel(noise: dict[Part, _Noise], solve: Solve, dtype: torch.dtype) -> dict[Part, _Noise]:
    """A scalar that they bring to 0 may come out exact in one order of summing, and in no other."""
    outputs = {part: found.values for part, found in noise.items() if part.kind == "output" and not found.masked}
    near_zero = {part: x for part, x in outputs.items() if x.numel() == 1 and x.abs() < _MAY_BE_ZERO}
    try:
        sizes = sizes_of_terms(solve, near_zero) if near_zero else {}
    except Exception:  # it refuses a moved sum, as when it asserts that probabilities add up to 1
        return {}
    wider = {}
    for part, size in sizes.items():
        if near_zero[part].abs() < _NO_SIZE * size:
            gaps = (gap.clamp(min=torch.finfo(dtype).eps / 2 * size) for gap in noise[part].gaps)
            wider[part] = replace(noise[part], gaps=Gaps(*gaps))
    return wider


def _typical_error(noise: dict[Part, _Noise]) -> float:
    """As a share of a result's largest value, among the results that are more than noise."""
    errors = [float(found.gaps.largest.max() / found.values.abs().max()) for found in noise.values()]
    return median_high([error for error in errors if error < 1 / SLACK**2] or [0.0])


def _is_a_parameters(part: Part, found: _Noise) -> bool:
    """Such a gradient is one row."""
    return part.kind == "gradient" and len(found.values) == 1


def _find_masked(part: Part, right: Tensor) -> Masked | None:
    """A gradient's largest entries are no mask. They are the terms whose rounding the others carry."""
    return None if part.kind == "gradient" else Masked.find(right)


def wide(dtype: torch.dtype) -> torch.dtype:
    """In which sums of that dtype are made."""
    return torch.promote_types(dtype, torch.float32)

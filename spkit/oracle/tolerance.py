"""The one oracle: the unsharded computation in float64, with a tolerance that is measured and never tuned.

Results are laid out [rows, ...]. A row is one token's values, or the whole of a tensor that has no tokens.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, inf
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from spkit.layout.padding import Layout
from spkit.ops.groups import current_device
from spkit.oracle.comparison import OUTPUT, Errors, Expected, Gaps, Part, in_float64, row_gaps

SLACK = 4  # times the error of the same computation, unsharded, in the same dtype
_STEADY_VALUES = 1024  # fewer may all happen to round well, so a smaller result's error is measured several times
_MOST_DRAWS = 8
_SHORT_SHARD = 8  # rows
_NO_SIZE = 2**-22  # a row below this share of the largest one is rounding noise around a right value of 0
_NEAR, _FAR = 2**-40, 2**-34  # well above float64's epsilon, while their squares are well below

Convert = Callable[[Tensor], Tensor]
Results = dict[Part, Tensor]
Solve = Callable[[Convert], Results]  # the unsharded computation, which passes each input and weight through `Convert`


@dataclass(frozen=True)
class _Noise:
    """How far one part's unsharded result was from float64's, at worst."""

    values: Tensor  # in float64
    gaps: Gaps


def expect(
    solve: Solve,
    dtype: torch.dtype,
    device: torch.device,
    *,
    kernels: Sequence[Solve] = (),
    least_sizes: Mapping[Part, Tensor] | None = None,
) -> dict[Part, Expected]:
    """The right results of `solve`, each with the error that it may have in `dtype` on `device`.

    Args:
        kernels: Other right ways to the same results. Where there are some, the worst of them sets the tolerance.
        least_sizes: By row, for parts whose terms may cancel. Rounding follows the terms, however small their sum is.
    """
    noise = _measure(solve, kernels or [solve], dtype, device)
    info, expected = torch.finfo(dtype), {}
    for kind in dict.fromkeys(part.kind for part in noise):
        of_kind = {part: found for part, found in noise.items() if part.kind == kind}
        values = {part: row_gaps(found.values) for part, found in of_kind.items()}  # their distance from 0
        worst_gap = max(float(found.gaps.largest.max()) for found in of_kind.values())
        tolerance = SLACK * worst_gap + info.eps * max(float(value.largest.max()) for value in values.values())
        no_size = _NO_SIZE * max(float(value.rms.max()) for value in values.values())

        for part, found in of_kind.items():
            size = values[part].rms
            if least_sizes and part in least_sizes:
                size = size.maximum(least_sizes[part])
            has_size = size > no_size
            size = size.clamp(min=info.tiny)  # below that, the dtype's steps stop getting smaller
            limits = []
            for gap, value in zip(found.gaps, values[part]):
                rounding = info.eps * max(float((value / size).where(has_size, 0).max()), 1)
                measured = float((gap / size).where(has_size, 0).max())
                limits.append(SLACK * max(measured, rounding / 2) + rounding)
            size = size.where(has_size, max(tolerance / min(limits), info.tiny))  # held to the absolute tolerance
            expected[part] = Expected(part, found.values, size, tuple(limits), tolerance)
    return {part: expected[part] for part in noise}


def judge(unsharded: Callable[..., Tensor], *inputs: Tensor) -> Callable[[Tensor, object], Errors]:
    """A `Trial`'s judge of an output, [rows, ...], that should be `unsharded(*inputs)` in the first input's dtype."""
    if not inputs[0].is_floating_point():  # integers must be exact
        right = unsharded(*inputs).cpu()
        return lambda out, _: Errors(float((out.cpu() - right).abs().max()) if out.shape == right.shape else inf, 0.0)

    def solve(convert: Convert) -> Results:
        return {OUTPUT: torch.atleast_1d(unsharded(*map(convert, inputs)))}

    expected = expect(solve, inputs[0].dtype, current_device())[OUTPUT]
    return lambda out, _: Errors.of([expected.compare(torch.atleast_1d(out))])


def kernels_for(solve: Solve, layout: Layout) -> list[Solve]:
    """`solve` and, where shards are short, the same with its matmuls cut as many ways as there are ranks.

    BLAS multiplies a few rows by a simpler kernel, whose sums of 4,096 terms were seen to round ten times worse.
    """

    def in_pieces(convert: Convert) -> Results:
        with _MatmulsInPieces(layout.world_size):
            return solve(convert)

    return [solve, in_pieces] if layout.shard_len <= _SHORT_SHARD else [solve]


class _MatmulsInPieces(TorchDispatchMode):
    def __init__(self, pieces: int) -> None:
        super().__init__()
        self.pieces = pieces

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.mm.default:
            return torch.cat([func(rows, args[1]) for rows in args[0].chunk(self.pieces)])
        if func is torch.ops.aten.addmm.default and args[0].ndim == 1:
            return torch.cat([func(args[0], rows, args[2], **kwargs) for rows in args[1].chunk(self.pieces)])
        return func(*args, **kwargs)


def _measure(solve: Solve, kernels: Sequence[Solve], dtype: torch.dtype, device: torch.device) -> dict[Part, _Noise]:
    reference = solve(widened)
    gaps = {part: row_gaps(torch.zeros(len(values))) for part, values in reference.items()}
    draws = min(ceil(_STEADY_VALUES / min(values.numel() for values in reference.values())), _MOST_DRAWS)
    for draw in range(draws):
        right = _nudged(solve, draw)(widened) if draw else reference
        for kernel in kernels:
            for part, plain in _in_dtype(_nudged(kernel, draw), dtype, device):
                # A nudge may send a token to another expert, and so change which results there are.
                if part in gaps and part in right and plain.shape == right[part].shape == reference[part].shape:
                    gaps[part] = Gaps(*map(torch.maximum, gaps[part], row_gaps(plain, right[part])))
    if overflowed := [part for part in gaps if gaps[part].largest.isinf().any()]:
        raise ArithmeticError(f"Even unsharded, {overflowed[0]} is not finite in {dtype}. Use a wider dtype.")
    return {part: _Noise(in_float64(values), gaps[part]) for part, values in reference.items()}


def wide(dtype: torch.dtype) -> torch.dtype:
    """In which sums of that dtype are made."""
    return torch.promote_types(dtype, torch.float32)


def widened(x: Tensor) -> Tensor:
    return in_float64(x) if x.is_floating_point() else x.cpu()


def _nudged(solve: Solve, draw: int) -> Solve:
    """The same computation with each input moved by a few of its last bits, so that everything rounds anew."""

    def nudge(x: Tensor) -> Tensor:
        if not draw or not x.is_floating_point():
            return x
        chance = torch.rand(x.shape, generator=torch.Generator().manual_seed(draw), dtype=torch.float64)
        return (in_float64(x) * (1 - 4 * torch.finfo(x.dtype).eps * chance)).to(x.dtype)

    return lambda convert: solve(lambda x: convert(nudge(x)))


def _in_dtype(solve: Solve, dtype: torch.dtype, device: torch.device) -> Iterator[tuple[Part, Tensor]]:
    """The unsharded results whose error sets the tolerance.

    In float64 a plain run would round just as the reference does, and show no error. So the inputs are scaled a little,
    which makes the run round anew. A second run, scaled further, measures the scaling's own effect, which is taken off.
    """
    if dtype != torch.float64:
        yield from solve(lambda x: x.to(device)).items()
        return

    def scaled(by: float) -> Results:
        return solve(lambda x: x.to(device) * (1 + by) if x.is_floating_point() else x.to(device))

    near, far = scaled(_NEAR), scaled(_FAR)
    for part in near:
        yield part, near[part] - (far[part] - near[part]) * _NEAR / (_FAR - _NEAR)

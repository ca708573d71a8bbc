"""A check that can fail: errors against a float64 reference, and a tolerance that is measured, not tuned."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

SLACK = 4  # times the error of the same computation, unsharded, in the same dtype
_NEAR, _FAR = 2**-40, 2**-34  # well above float64's epsilon, while their squares are well below

Convert = Callable[[Tensor], Tensor]


class Errors(NamedTuple):
    max_abs_error: float
    tolerance: float
    grad_error: float | None = None
    grad_tolerance: float | None = None

    @property
    def faults(self) -> list[str]:
        parts = {"output": self[:2], "gradient": self[2:]}
        return [
            f"{part} error {error:.3g} is above the tolerance {limit:.3g}"
            for part, (error, limit) in parts.items()
            if error is not None and limit is not None and error > limit
        ]

    @property
    def ok(self) -> bool:
        return not self.faults


def distance(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest absolute difference. NaN or a wrong shape is infinitely far."""
    worst = 0.0
    for a, b in zip(got, expected, strict=True):
        if a.shape != b.shape:
            return float("inf")
        if a.numel():
            gap = (in_float64(a.detach()) - b).abs().nan_to_num(torch.inf, torch.inf)
            worst = max(worst, gap.max().item())
    return worst


def largest(tensors: Sequence[Tensor]) -> float:
    return max(x.abs().max().item() for x in tensors)


def in_float64(x: Tensor) -> Tensor:
    return x.cpu().double()  # to the CPU first, since an NPU's float64 is float32


def yardstick(solve: Callable[[Convert], Sequence[Tensor]], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """The unsharded result whose error sets the tolerance. `solve` passes each of its inputs through a `Convert`.

    In float64 a plain run would round just as the reference does, and show no error. So the inputs are nudged, which
    makes the run round anew. A second run, nudged further, measures the nudge's own effect, and that is taken off.
    """

    if dtype != torch.float64:
        return list(solve(lambda x: x.to(device)))
    near, far = solve(lambda x: x.to(device) * (1 + _NEAR)), solve(lambda x: x.to(device) * (1 + _FAR))
    return [a - (b - a) * _NEAR / (_FAR - _NEAR) for a, b in zip(near, far)]


def tolerance(unsharded: Sequence[Tensor], reference: Sequence[Tensor], dtype: torch.dtype) -> float:
    error = distance(unsharded, reference)
    if error == float("inf"):
        raise ArithmeticError(f"Even unsharded, the result is not finite in {dtype}. Use a wider dtype.")
    return SLACK * error + torch.finfo(dtype).eps * largest(reference)


@dataclass(frozen=True)
class Truth:
    """What one rank should get: `out` in `rows` of its output's dimension 1, and `grads` in its inputs' first rows."""

    rows: Tensor
    out: Tensor
    grads: Sequence[Tensor]
    tolerance: float
    grad_tolerance: float

    def judge(self, out: Tensor, grads: Sequence[Tensor] | None = None) -> Errors:
        real_len = self.grads[0].size(1)
        sound = out.ndim > 1 and out.size(1) >= real_len and out[:, :real_len].isfinite().all()  # unsampled rows too
        error = distance([out.detach().cpu()[:, self.rows]], [self.out]) if sound else float("inf")
        if grads is None:
            return Errors(error, self.tolerance)
        real = [grad[:, : expected.size(1)] for grad, expected in zip(grads, self.grads)]
        return Errors(error, self.tolerance, distance(real, self.grads), self.grad_tolerance)

"""A check that can fail: errors against a float64 reference, and a tolerance that is measured, not tuned."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

SLACK = 4  # times the error of the same computation, unsharded, in the same dtype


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
        if a.numel():  # to the CPU first, since an NPU's float64 is float32
            gap = (a.detach().cpu().double() - b).abs().nan_to_num(torch.inf, torch.inf)
            worst = max(worst, gap.max().item())
    return worst


def yardstick(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to run the unsharded computation that sets the tolerance.

    In float64 it would be the reference itself, and show no error. So it runs in float32, and its error is scaled.
    """
    return torch.float32 if dtype == torch.float64 else dtype


def tolerance(unsharded: Sequence[Tensor], reference: Sequence[Tensor], dtype: torch.dtype) -> float:
    error = distance(unsharded, reference)
    if error == float("inf"):
        raise ArithmeticError(f"Even unsharded, the result is not finite in {unsharded[0].dtype}. Use a wider dtype.")
    largest = max(x.abs().max().item() for x in reference)
    return torch.finfo(dtype).eps * (SLACK * error / torch.finfo(unsharded[0].dtype).eps + largest)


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

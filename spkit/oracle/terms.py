"""How large the terms of a scalar are. Where they cancel, as an on-policy loss's do, its rounding follows them."""

from math import isclose
from typing import Any

import torch
from torch import Tensor

from spkit.meter.internals import OperatorMode
from spkit.oracle.comparison import Part
from spkit.oracle.leaves import is_dense
from spkit.oracle.runs import Results, Solve
from spkit.oracle.widening import widened

_STEPS = (2**-20, 2**-16)  # above float32's epsilon, since even a float64 copy may sum in float32
_SUMS = (torch.ops.aten.sum, torch.ops.aten.mean, torch.ops.aten.nansum)


def sizes_of_terms(solve: Solve, scalars: Results) -> dict[Part, float]:
    """From how far each moves with the sums behind it. One that jumps, as after a tie, is left out."""
    by_step = []
    for step in _STEPS:
        with _MovedSums(step):
            moved = solve(widened)
        by_step.append({part: float((moved[part].cpu() - x).abs()) / step for part, x in scalars.items()})
    near, far = by_step
    return {part: far[part] for part in scalars if isclose(near[part], far[part], rel_tol=0.25)}


class _MovedSums(OperatorMode):
    """Moves each sum by about `step` times the sum of its terms' sizes."""

    def __init__(self, step: float) -> None:
        super().__init__()
        self.step, self.chance = step, torch.Generator().manual_seed(0)  # or two moves might cancel

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        total = func(*args, **kwargs)
        if func.overloadpacket not in _SUMS or "out" in kwargs or not _is_dense_float(args[0]):
            return total
        step = self.step * (0.5 + float(torch.rand((), generator=self.chance)))
        return total + step * func(args[0].abs(), *args[1:], **kwargs)


def _is_dense_float(x: Tensor) -> bool:
    return is_dense(x) and x.is_floating_point()

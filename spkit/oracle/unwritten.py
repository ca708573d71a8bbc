"""Memory that code reads before it writes. On a quiet machine that holds zeros, and the fault does not show."""

from math import nan
from typing import Any

import torch
from torch import Tensor

from spkit.meter.meter import Meter

_aten = torch.ops.aten
_ALLOCATIONS = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided)


class MeterWithDirtyMemory(Meter):
    """Within it, `torch.empty` and its kin give NaN. One mode does both jobs, since each mode slows every operator."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = super().__torch_dispatch__(func, types, args, kwargs)
        is_new = getattr(func, "overloadpacket", None) in _ALLOCATIONS and type(out) is Tensor
        if is_new and out.is_floating_point() and out.itemsize > 1 and out.layout == torch.strided:
            out.fill_(nan)
        return out

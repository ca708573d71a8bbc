"""Memory that code reads before it writes. On a quiet machine that holds zeros, and the fault does not show."""

from math import nan
from typing import Any

import torch
from torch import Tensor

from spkit.meter.meter import Meter

_aten = torch.ops.aten
_ALLOCATIONS = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)
_WHOLE = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_FINITE_DIRT = 100


class MeterWithDirtyMemory(Meter):
    """Within it, `torch.empty` and its kin give dirt. One mode does both jobs, since each mode slows every operator."""

    _uncounted = 0

    def unknown(self, reason: str) -> None:
        """Code whose bytes cannot be counted may still be right."""
        self._uncounted += 1

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self.calls_missed = max(self.calls_missed, self._uncounted)  # the backend numbers some of them too

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = super().__torch_dispatch__(func, types, args, kwargs)
        is_new = getattr(func, "overloadpacket", None) in _ALLOCATIONS and type(out) is Tensor
        if is_new and out.layout == torch.strided:
            _soil(out)
        return out


def _soil(x: Tensor) -> None:
    """Code may turn NaN into a harmless value, by `nan_to_num` or a comparison. So every third float is finite."""
    if x.dtype in _WHOLE:
        x.fill_(1)
    elif x.dtype in _FLOATS:
        memory = x.as_strided([x.untyped_storage().nbytes() // x.itemsize], [1])
        memory.fill_(nan)[1::3].fill_(_FINITE_DIRT)

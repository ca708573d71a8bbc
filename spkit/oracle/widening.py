"""Float64 throughout, for code that names a dtype itself, as `.float()` does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.utils._pytree import tree_map, tree_map_only

from spkit.meter.internals import OperatorMode
from spkit.oracle.comparison import in_float64

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


def widened(x: Tensor) -> Tensor:
    if x.is_meta:  # as in a jagged tensor's operators
        return x
    return in_float64(x) if x.is_floating_point() or x.is_complex() else x.cpu()


class InFloat64(OperatorMode):
    """A cast to half precision still rounds, since that may be the code's purpose."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, HigherOrderOperator):
            return func(*args, **kwargs)
        # `deepcopy` gives the result of new_empty a copy of the original's bytes.
        if func._schema.is_mutable or func is torch.ops.aten.new_empty.default:
            return func(*args, **kwargs)
        is_a_draw = torch.Tag.nondeterministic_seeded in func.tags and not any(isinstance(x, Tensor) for x in args)
        if is_a_draw or func.is_view:  # another dtype would get other numbers from the same seed, or the same bits
            return tree_map_only(Tensor, widened, func(*args, **kwargs))
        args, kwargs = tree_map(_wider, (args, kwargs))
        with _float64_by_default():
            return tree_map_only(Tensor, widened, func(*args, **kwargs))


def _wider(argument: Any) -> Any:
    if isinstance(argument, torch.dtype):
        return _WIDER.get(argument, argument)
    return widened(argument) if isinstance(argument, Tensor) else argument


@contextmanager
def _float64_by_default() -> Iterator[None]:
    """As for an integer times a Python float."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)

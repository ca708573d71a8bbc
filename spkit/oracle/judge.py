"""`spkit.judge`: the oracle, for a study of your own."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from spkit.ops.groups import current_device
from spkit.oracle.comparison import Comparison, Errors, Part
from spkit.oracle.leaves import not_compared, outputs_of
from spkit.oracle.tolerance import Convert, Results, expect, widened


def judge(unsharded: Callable[..., Any], *inputs: Tensor) -> Callable[[Any, Any], Errors]:
    """A `Trial`'s judge of what should be `unsharded(*inputs)`: any structure of numbers and of tensors, [rows, ...].

    Integers and bools must be exact. Floats get the tolerance of the narrowest dtype that goes in or comes out. Of
    gradients it knows only that they must be finite.
    """
    has_floats = any(x.is_floating_point() for x in inputs)
    if isinstance(unsharded, nn.Module):
        unsharded = partial(_sparing_buffers, unsharded)
    right = unsharded(*(x.to(current_device(), copy=True) if has_floats else x.clone() for x in inputs))
    outputs = outputs_of(right)
    if not outputs:
        raise ValueError(f"The unsharded function must return tensors or numbers, not a {type(right).__name__}.")
    dtypes = [x.real.dtype for x in (*inputs, *outputs.values()) if x.is_floating_point() or x.is_complex()]
    dtype = max(dtypes, key=lambda each: torch.finfo(each).eps, default=torch.float32)

    def solve(convert: Convert) -> Results:
        given = [(convert(x) if has_floats else x).clone() for x in inputs]
        is_wide = convert is widened or any(x.dtype == torch.float64 for x in given)
        with _InFloat64() if is_wide and dtypes else nullcontext():
            return _by_row(unsharded(*given))

    expected = expect(solve, dtype, current_device(), is_unknown=True)

    def compare(out: Any, grads: Any) -> Errors:
        got = _by_row(out)
        found = [each.compare(got[part]) if part in got else each.missing() for part, each in expected.items()]
        if not all(x.isfinite().all() for x in outputs_of(grads).values()):
            note = "A gradient is not finite."
            found.append(Comparison(Part("gradient", ""), inf, 0.0, inf, 0.0, flaw="not finite", note=note))
        return Errors.of(found, [*not_compared(right, expected), *not_compared(out, expected)]).needing_sharp_outputs()

    return compare


def _sparing_buffers(module: nn.Module, *inputs: Tensor) -> Any:
    return torch.func.functional_call(module, {name: x.clone() for name, x in module.named_buffers()}, inputs)


def _by_row(result: Any) -> Results:
    return {part: torch.atleast_1d(x.detach()) for part, x in outputs_of(result).items()}


class _InFloat64(TorchDispatchMode):
    """For the weights that a module or a closure holds itself."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            return func(*args, **kwargs)
        result = func(*tree_map_only(Tensor, widened, args), **tree_map_only(Tensor, widened, kwargs))
        return tree_map_only(Tensor, widened, result)

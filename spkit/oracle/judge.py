"""`spkit.judge`: the oracle, for a study of your own."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from spkit.errors import Unsupported
from spkit.ops.groups import current_device
from spkit.oracle.comparison import Comparison, Expected, Part, as_real
from spkit.oracle.errors import Errors
from spkit.oracle.leaves import is_dense, leaves, not_compared, other_dtypes, other_orders, outputs_of
from spkit.oracle.runs import Convert, Results
from spkit.oracle.tolerance import expect
from spkit.oracle.widening import InFloat64, widened


def judge(unsharded: Callable[..., Any], *inputs: Tensor) -> Callable[[Any, Any], Errors]:
    """A `Trial`'s judge of what should be `unsharded(*inputs)`: any structure of numbers and of tensors, [rows, ...].

    Integers and bools must be exact. A float gets the tolerance of its own dtype, or of a narrower input's. Of
    gradients it knows only that they must be finite.
    """
    if not all(isinstance(x, Tensor) for x in inputs):
        raise ValueError("The inputs must be tensors. Give the function its other arguments by functools.partial.")
    if not all(map(is_dense, inputs)):
        raise ValueError("The inputs must be dense tensors. The function may make them sparse or nested.")
    has_floats = any(x.is_floating_point() for x in inputs)
    # Outside a process group, only the inputs tell whose rounding counts.
    device = next((x.device for x in inputs if not x.is_cpu), current_device())

    def as_they_are() -> tuple[Any, set[torch.dtype]]:
        given = [x.to(device, copy=True) if has_floats else x.clone() for x in inputs]
        with _OnCopies(given, lambda x: x) as copies:
            return unsharded(*given), copies.of_weights

    (right, of_weights), (again, _) = as_they_are(), as_they_are()
    holds_weights = bool(of_weights)
    outputs = outputs_of(right)
    if not outputs:
        raise ValueError(f"The unsharded function must return tensors or numbers, not a {type(right).__name__}.")
    if narrow := [x.dtype for x in (*inputs, *outputs.values()) if x.is_floating_point() and x.itemsize == 1]:
        raise ValueError(f"torch has no arithmetic in {narrow[0]}. Cast to it, and back, inside the function.")
    typed = outputs if has_floats else _as_computed(right, of_weights)
    narrowest = _narrowest(*inputs, *typed.values())
    if not _are_close(outputs, outputs_of(again), narrowest or torch.float32):
        raise ValueError("The unsharded function gives another result each time. Make it free of state and of chance.")

    def solve(dtype: torch.dtype, convert: Convert) -> Results:
        converted = (convert(x) if has_floats or holds_weights else x for x in inputs)
        # The function may differentiate by an input, as a force field does, or write to it.
        given = [new.detach().requires_grad_(x.requires_grad).clone() for new, x in zip(converted, inputs)]
        is_wide = convert is widened or dtype == torch.float64
        may_mix_dtypes = narrowest and (holds_weights or not has_floats)
        widening = InFloat64() if is_wide and may_mix_dtypes else nullcontext()
        with widening, _OnCopies(given, convert if holds_weights else lambda x: x):
            result = unsharded(*given)
        return {part: x for part, x in _by_row(result).items() if dtypes.get(part) == dtype}

    dtypes = {part: _narrowest(*inputs, x) or narrowest or torch.float32 for part, x in typed.items()}
    by_part: dict[Part, Expected] = {}
    for dtype in dict.fromkeys(dtypes.values()):
        by_part |= expect(partial(solve, dtype), dtype, device, is_unknown=True)
    expected = {part: by_part[part] for part in outputs if part in by_part}
    for part, x in _by_row(right).items():
        if part in expected and as_real(x).shape != expected[part].values.shape:  # as where a threshold picks rows
            raise Unsupported(f"Even unsharded, the shape of {part} changes with rounding. Use a wider dtype.")

    def compare(out: Any, grads: Any) -> Errors:
        got = outputs_of(out)
        found = [_compared(each, got.get(part), outputs[part].shape) for part, each in expected.items()]
        if not all(map(_is_finite, outputs_of(grads).values())):
            note = "A gradient is not finite."
            found.append(Comparison(Part("gradient", ""), inf, 0.0, inf, 0.0, flaw="not finite", note=note))
        uncompared = [*not_compared(right, expected), *not_compared(out, expected), *other_orders(out, expected)]
        if grads is not None and not outputs_of(grads):
            uncompared.append(f"the gradients, since no tensor was found in their {type(grads).__name__}")
        uncompared += other_dtypes(got, {part: x.dtype for part, x in outputs.items()})
        uncompared += [
            f"the shape of {part}, which is {list(got[part].shape)}, and {list(x.shape)} unsharded"
            for part, x in outputs.items()
            if part in got and {got[part].shape, x.shape} == {(), (1,)}
        ]
        uncompared += _judged_coarsely(outputs, dtypes, inputs)
        return Errors.of(found, uncompared).needing_sharp_outputs()

    return compare


def _compared(expected: Expected, got: Tensor | None, shape: torch.Size) -> Comparison:
    """A scalar is compared as one row."""
    if got is None:
        return expected.missing()
    if got.shape != shape and {got.shape, shape} != {(), (1,)}:
        return expected.flawed("shape", f"{expected.part} is {list(got.shape)}, and should be {list(shape)}.")
    return expected.compare(torch.atleast_1d(got.detach()))


def _judged_coarsely(outputs: Results, dtypes: dict[Part, torch.dtype], inputs: tuple[Tensor, ...]) -> Iterator[str]:
    """Where inputs differ in dtype, the narrowest may be only a mask, and round nothing."""
    of_inputs = {x.dtype for x in inputs}
    for part, x in outputs.items():
        if x.is_floating_point() and x.dtype in of_inputs and x.dtype != dtypes[part]:
            yield f"{part} to the precision of {x.dtype}, since an input is {dtypes[part]}"


def _as_computed(result: Any, of_weights: set[torch.dtype]) -> Results:
    """Where no input has a float's dtype. A Python float, or a float64 from narrower weights, was cast last."""
    outputs = outputs_of(result)
    if not of_weights:
        cast = [Part("output", path) for path, leaf in leaves(result) if type(leaf) is float]
    elif of_weights == {torch.float64}:
        cast = []
    else:
        cast = [part for part, x in outputs.items() if x.dtype == torch.float64]
    return outputs | {part: outputs[part].float() for part in cast}


def _is_finite(x: Tensor) -> bool:
    """torch cannot test a float8 for that."""
    return bool((x.float() if x.itemsize == 1 else x).isfinite().all())


def _narrowest(*tensors: Tensor) -> torch.dtype | None:
    dtypes = [x.real.dtype for x in tensors if x.is_floating_point() or x.is_complex()]
    return max(dtypes, key=lambda each: torch.finfo(each).eps, default=None)


def _are_close(first: Results, second: Results, dtype: torch.dtype) -> bool:
    """Not equal, since a device may add in any order."""
    eps = torch.finfo(dtype).eps
    floats = [(x, second[part]) for part, x in first.items() if x.is_floating_point() and x.numel()]
    return not any((x - y).abs().max() > 16 * eps * x.abs().max() for x, y in floats)


def _by_row(result: Any) -> Results:
    return {part: torch.atleast_1d(x.detach()) for part, x in outputs_of(result).items()}


class _OnCopies(TorchFunctionMode):
    """Each tensor that a module or a closure holds itself is replaced by a converted copy, so its own is spared."""

    def __init__(self, inputs: list[Tensor], convert: Convert) -> None:
        super().__init__()
        self.convert = convert
        self.of_weights: set[torch.dtype] = set()  # the floats among them
        self.copies = WeakIdKeyDictionary(dict.fromkeys(inputs))  # None for those that are the call's own

    def _copy_of(self, x: Tensor) -> Tensor:
        if x not in self.copies and x.grad_fn is None:
            if x.is_floating_point():
                self.of_weights.add(x.dtype)
            with _disable_current_modes():
                self.copies[x] = self.convert(x.detach()).clone().requires_grad_(x.requires_grad)
        copy = self.copies.get(x)
        return x if copy is None else copy

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self._copy_of, (args, kwargs or {}))
        result = func(*args, **kwargs)
        self.copies.update({x: None for x in tree_leaves(result) if isinstance(x, Tensor)})
        return result

"""Copies of a user's module that share no weights with it."""

import copy
from collections.abc import Callable
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any, TypeVar

from torch import nn

from spkit.checks.side_effects import plain_tensors
from spkit.checks.state import state_of, untied
from spkit.oracle.runs import Convert

T = TypeVar("T")


def deep_copy(original: T, copies: dict[int, Any]) -> T:
    """`deepcopy` leaves a dict that says `self.__dict__ = self`, as configs and batches do, without attributes."""
    new = copy.deepcopy(original, copies)
    for each in copies.get(id(copies), ()):  # all that was copied
        if isinstance(each, dict) and getattr(each, "__dict__", None) is each:
            copies[id(each)].__dict__ = copies[id(each)]
    return new


def converted(module: nn.Module, convert: Convert = lambda x: x) -> nn.Module:
    """A copy with every parameter and buffer passed through `convert`."""
    # It may keep results of an earlier call with their graphs, which torch refuses to copy.
    copies = {id(x): x.detach().clone() for x in plain_tensors(module) if not x.is_leaf}
    originals, module = list(module.parameters()), deep_copy(module, copies)
    for original, new in zip(originals, module.parameters()):  # torch's copy of a parameter has only its values
        vars(new).update(copy.deepcopy(vars(original), copies))
        register_hooks(new, [(method, _using(copies, hook)) for method, hook in hooks_of(original)])
    for x in untied(state_of(module)).values():  # its own `parameters` may list only the trained ones
        values = convert(x.data.to_dense())
        x.data, x.grad = values.to_sparse(x.sparse_dim()) if x.is_sparse else values, None
    for attributes in map(vars, module.modules()):
        functions = {name: value for name, value in attributes.items() if isinstance(value, FunctionType)}
        attributes |= {name: _using(copies, function) for name, function in functions.items()}
    return module


def hooks_of(parameter: nn.Parameter) -> list[tuple[str, Any]]:
    """Those on its gradient, each with the method that registers it."""
    by_method = {
        "register_hook": parameter._backward_hooks,
        "register_post_accumulate_grad_hook": parameter._post_accumulate_grad_hooks,
    }
    return [(method, hook) for method, hooks in by_method.items() if hooks for hook in hooks.values()]


def register_hooks(parameter: nn.Parameter, hooks: list[tuple[str, Any]]) -> None:
    if not parameter.requires_grad:
        return
    for method, hook in hooks:
        getattr(parameter, method)(hook)


def _using(copies: dict[int, Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """`deepcopy` leaves `lambda x: x * self.weight` with the original's `self`."""
    if not isinstance(function, FunctionType):
        return copy.deepcopy(function, copies)
    closure, cells = function.__closure__ or (), {}
    for index, cell in enumerate(closure):
        with suppress(KeyError, ValueError):  # it holds something else, or nothing
            cells[index] = CellType(copies[id(cell.cell_contents)])
    if not cells:
        return function
    closure = tuple(cells.get(index, cell) for index, cell in enumerate(closure))
    new = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new

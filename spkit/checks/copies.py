"""Copies of a user's module that share no weights with it."""

import copy
from contextlib import suppress
from itertools import chain
from types import CellType, FunctionType
from typing import Any

from torch import nn

from spkit.checks.side_effects import plain_tensors
from spkit.oracle.tolerance import Convert


def converted(module: nn.Module, convert: Convert = lambda x: x) -> nn.Module:
    """A copy with every parameter and buffer passed through `convert`."""
    # It may keep results of an earlier call with their graphs, which torch refuses to copy.
    copies = {id(x): x.detach().clone() for x in chain(*plain_tensors(module).values()) if not x.is_leaf}
    module = copy.deepcopy(module, copies)
    for x in chain(module.parameters(), module.buffers()):
        x.data, x.grad = convert(x.data), None
    for attributes in map(vars, module.modules()):
        functions = {name: value for name, value in attributes.items() if isinstance(value, FunctionType)}
        attributes |= {name: _using(copies, function) for name, function in functions.items()}
    return module


def _using(copies: dict[int, Any], function: FunctionType) -> FunctionType:
    """`deepcopy` leaves `lambda x: x * self.weight` with the original's `self`."""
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

"""What the copies of a user's module share, in the globals, classes and closures of the user's own code.

An unsharded run would leave a cache there, such as a table of positions for the whole sequence. The sharded module
would then find it filled, as it never does in training.
"""

import dis
import inspect
import sys
import threading
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import _lru_cache_wrapper, cached_property, lru_cache, partial
from gc import get_referents
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spkit.checks.state import is_sendable
from spkit.meter.collective import is_installed
from spkit.oracle.leaves import has_values, is_dense, is_same
from spkit.ranks.own_files import is_own, own_file

_WRAPPERS = (tuple, partial, MethodType, staticmethod, classmethod, property, cached_property)
_RECORDS = (nn.Module, SimpleNamespace, Namespace, threading.local)


@contextmanager
def putting_back(module: nn.Module) -> Iterator[None]:
    """Undoes what the block writes to anything that the module's code names.

    Unless it imports a module of the user's. That may have registered something, and would never do so again.
    """
    with ExitStack() as stack:
        state = _SharedState(stack.callback)
        seen: dict[int, Any] = {id(x): x for x in module.buffers()}  # of which each run has its own copy
        waiting: list[Any] = [module]
        while waiting:
            if id(node := waiting.pop()) not in seen:
                seen[id(node)] = node
                waiting += state.save(node)
        imported = set(sys.modules)
        try:
            yield
        finally:
            if any(map(own_file, sys.modules.keys() - imported)):
                stack.pop_all()


class _SharedState:
    """`afterwards(function, *arguments)` is told how to put each thing back."""

    def __init__(self, afterwards: Callable[..., Any]) -> None:
        self.afterwards = afterwards

    def save(self, node: Any) -> Iterator[Any]:
        """Yields what it leads to."""
        kind = type(node)  # since a proxy or a lazy module would act on isinstance
        if kind is FunctionType:
            yield from self._function(node)
        elif kind is _lru_cache_wrapper:
            yield from self._lru_cache(node)
        elif kind is ContextVar:
            with suppress(LookupError):  # it has no value yet
                self.afterwards(node.reset, node.set(node.get()))
                yield node.get()
        elif kind is CellType:
            with suppress(ValueError):  # it is not set yet
                self.afterwards(setattr, node, "cell_contents", node.cell_contents)
                yield node.cell_contents
        elif issubclass(kind, type):
            yield from self._class(node)
        elif kind is Tensor and _can_be_refilled(node):
            self.afterwards(_refill_tensor, node, node.detach().clone())
        elif kind is np.ndarray and node.flags.writeable:
            self.afterwards(np.copyto, node, node.copy())
        elif issubclass(kind, _WRAPPERS):
            yield from get_referents(node)
        else:
            yield from self._object(node)

    def _function(self, function: FunctionType) -> Iterator[Any]:
        yield vars(function).get("__wrapped__")
        if is_installed(function.__code__.co_filename):
            return
        yield from (vars(function), function.__defaults__, function.__kwdefaults__, *(function.__closure__ or ()))
        of_globals, names = _names_in(function.__code__)
        cells = get_referents(*(function.__closure__ or ()))
        namespaces = [function.__globals__, *_own_namespaces([*cells, *map(sys.modules.get, names)], [])]
        for namespace in namespaces:  # which grows by the modules that it names
            named = of_globals if namespace is function.__globals__ else names  # x.data is not a notebook's `data`
            variables = {name: namespace[name] for name in named if name in namespace}
            self.afterwards(namespace.update, variables)
            namespaces += _own_namespaces(variables.values(), namespaces)
            yield from variables.values()

    def _lru_cache(self, cached: Any) -> Iterator[Any]:
        """A rank that loses an earlier entry calls the function alone. But a bounded cache can only be emptied."""
        held = get_referents(cached)  # its results, if it is bounded, and then the dict of its entries
        entries = [x for x in held if type(x) is dict and x is not vars(cached)][-1]
        if cached.cache_info().maxsize is None:
            yield entries
        else:
            self.afterwards(_empty_if_filled, cached, cached.cache_info().misses)
            yield from (x for x in held if x is not entries)
        yield cached.__wrapped__

    def _class(self, kind: type) -> Iterator[Any]:
        if is_own(kind.__module__):
            self.afterwards(_reset_class, kind, dict(vars(kind)))
            yield from (*kind.__bases__, type(kind), *vars(kind).values())

    def _object(self, node: Any) -> Iterator[Any]:
        kind = type(node)
        has_own_class = is_own(kind.__module__)
        is_known = has_own_class or kind.__module__ in ("builtins", "collections")
        if is_known and issubclass(kind, dict | list | set | deque):
            self.afterwards(_refill, node, entries := _entries(node))
            yield from entries
        if has_own_class or issubclass(kind, _RECORDS):
            yield kind
            with suppress(TypeError):  # it has only slots
                yield vars(node)
            yield from self._slots(node)

    def _slots(self, node: Any) -> Iterator[Any]:
        for base in type(node).__mro__:
            for slot in filter(inspect.ismemberdescriptor, vars(base).values() if "__slots__" in vars(base) else ()):
                with suppress(AttributeError):  # it is not set yet
                    self.afterwards(slot.__set__, node, value := slot.__get__(node))
                    yield value


def _own_namespaces(values: Iterable[Any], known: list[dict[str, Any]]) -> list[dict[str, Any]]:
    found = [vars(x) for x in values if type(x) is ModuleType and is_own(x.__name__)]
    return [namespace for namespace in found if id(namespace) not in map(id, known)]


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """Those of globals, and those of attributes and imports too."""
    of_globals = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    names = set(code.co_names)
    for inner_globals, inner_names in (_names_in(each) for each in code.co_consts if isinstance(each, CodeType)):
        of_globals |= inner_globals
        names |= inner_names
    return of_globals, names


def _entries(container: Any) -> list[Any]:
    """A dict's keys, and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, before: list[Any]) -> None:
    now = _entries(container)
    if len(now) == len(before) and all(map(is_, now, before)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(before, before[len(before) // 2 :]):
            container[key] = value
    elif isinstance(container, set):
        container.update(before)
    else:
        container.extend(before)


def _can_be_refilled(x: Tensor) -> bool:
    return is_dense(x) and has_values(x) and is_sendable(x.dtype) and not x.is_inference()


def _refill_tensor(x: Tensor, before: Tensor) -> None:
    if has_values(x) and not is_same(x, before):
        with torch.no_grad():
            (x if x.shape == before.shape else x.resize_as_(before)).copy_(before)


def _empty_if_filled(cached: Any, misses: int) -> None:
    if cached.cache_info().misses != misses:
        cached.cache_clear()


def _reset_class(kind: type, before: dict[str, Any]) -> None:
    for name in vars(kind).keys() - before.keys():
        delattr(kind, name)
    for name, value in before.items():
        if vars(kind).get(name) is not value:
            setattr(kind, name, value)

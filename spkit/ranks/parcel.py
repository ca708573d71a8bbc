"""Code under test on its way to the ranks, where it must still share its settings with the modules that hold them.

A closure, or a function of a script or a notebook, travels with copies of what it names. After `from model import
OPTIONS`, its write to OPTIONS would never reach `model`. So a rank puts its module's own object in the place of the
copy, unless the two differ: then one side has changed it, and the function keeps the value that it was sent with.
"""

import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from io import BytesIO
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from spkit.ranks.link import Pickler, dumps
from spkit.ranks.own_files import is_own

_NEVER_WRITTEN = (str, bytes, tuple, frozenset, ModuleType)
_LEFT_ALONE = {*sys.stdlib_module_names, "spkit", "__main__", "__mp_main__"}


class _Variable(NamedTuple):
    module: str
    name: str


class _Copy(NamedTuple):
    value: Any
    variables: list[_Variable]  # that hold the original, in the process that sent it


class Opened(NamedTuple):
    value: Any
    lost_writes: Callable[[], list[str]]  # in words, those so far to copies that stayed copies


class Parcel:
    def __init__(self, value: Any) -> None:
        buffer = BytesIO()
        pickler = Pickler(buffer)
        pickler.dump(value)
        sent = [each for _, each in pickler.memo.copy().values()]
        pickler.dump((_of_modules(sent), list(pickler.globals_ref.values())))
        self._data = buffer.getvalue()

    def open(self) -> Opened:
        """On a rank."""
        unpickler = pickle.Unpickler(BytesIO(self._data))
        value, (copies, namespaces) = unpickler.load(), unpickler.load()
        originals = dict([*_own_objects(copies), *_own_globals(namespaces)])
        kept = [copy for copy in copies if id(copy.value) not in originals]
        if any(key != id(own) for key, own in originals.items()):  # a dtype, say, arrives as the rank's own
            value, kept = _with_originals((value, kept), originals)
        return Opened(value, partial(_lost_writes, kept, [_fingerprint(copy.value) for copy in kept]))


def _of_modules(sent: Iterable[Any]) -> list[_Copy]:
    """Those that are at the top level of a module."""
    copies = {id(x): _Copy(x, []) for x in sent if not callable(x) and not issubclass(type(x), _NEVER_WRITTEN)}
    for module_name, module in list(sys.modules.items()):
        if _is_left_alone(module_name):
            continue
        namespace = getattr(module, "__dict__", {})
        if not copies.keys().isdisjoint(map(id, namespace.values())):
            for name, value in list(namespace.items()):
                if id(value) in copies and not name.startswith("__"):
                    copies[id(value)].variables.append(_Variable(module_name, name))
    return [copy for copy in copies.values() if copy.variables]


def _is_left_alone(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LEFT_ALONE


def _own_objects(copies: list[_Copy]) -> Iterator[tuple[int, Any]]:
    for copy in copies:
        if agreeing := [variable for variable in copy.variables if _agrees(variable, copy.value)]:
            module, name = agreeing[0]
            yield id(copy.value), vars(sys.modules[module])[name]


def _own_globals(namespaces: list[dict[str, Any]]) -> Iterator[tuple[int, Any]]:
    """A closure from one of the user's files gets that module's globals, so that `global` means the same to both."""
    for namespace in namespaces:
        module = namespace.get("__name__", "__main__")
        if _is_left_alone(module) or module not in sys.modules or not is_own(module):
            continue
        names = [name for name in namespace if not name.startswith("__")]
        if all(_agrees(_Variable(module, name), namespace[name]) for name in names):
            yield id(namespace), vars(sys.modules[module])


_agreed: dict[_Variable, int] = {}  # on a rank: the fingerprint of the last copy that was like the rank's own


def _agrees(variable: _Variable, copy: Any) -> bool:
    """It still does once the code under test has written to the rank's own, for as long as the same copy is sent."""
    namespace = getattr(sys.modules.get(variable.module), "__dict__", {})
    before = _agreed.pop(variable, None)
    if variable.name not in namespace or (fingerprint := _fingerprint(copy)) is None:
        return False
    if fingerprint != before and fingerprint != _fingerprint(namespace[variable.name]):
        return False
    _agreed[variable] = fingerprint
    return True


def _fingerprint(value: Any) -> int | None:
    try:
        return hash(dumps(value))
    except Exception:  # it holds a process group, say
        return None


def _lost_writes(copies: list[_Copy], fingerprints: list[int | None]) -> list[str]:
    lost = []
    for copy, fingerprint in zip(copies, fingerprints):
        module, name = copy.variables[0]
        if module in sys.modules and _fingerprint(copy.value) != fingerprint:
            lost.append(f"what is written to {name}, of which the ranks got a copy (write {module}.{name})")
    return lost


def _with_originals(value: Any, originals: dict[int, Any]) -> Any:
    """Another copy, in which each of `originals` stands for the object that has its key as id."""

    class Saver(Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            return id(obj) if id(obj) in originals else None

        def reducer_override(self, obj: Any) -> Any:
            reduced = super().reducer_override(obj)
            if not isinstance(obj, FunctionType) or id(obj.__globals__) not in originals:
                return reduced
            make, (code, _, *arguments), (attributes, slots), *rest = reduced  # as cloudpickle saves a function
            return make, (code, obj.__globals__, *arguments), (attributes, slots | {"__globals__": {}}), *rest

    class Loader(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            return originals[key]

    buffer = BytesIO()
    Saver(buffer).dump(value)
    return Loader(BytesIO(buffer.getvalue())).load()

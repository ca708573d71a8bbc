"""While a watch is open, methods of torch.distributed show it the calls that a dispatch mode alone would miss.

A mode belongs to the thread that opened it. DDP's hooks and `Future.then` call collectives from the backend's threads,
so a process group's methods bring the watches along to whichever thread calls them. HCCL's methods report themselves.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from inspect import getattr_static
from typing import TYPE_CHECKING, Any

from torch.distributed import ProcessGroup

from spkit.meter import hccl
from spkit.ops.internals import group_of, modes_of_this_thread, pushed

if TYPE_CHECKING:
    from spkit.meter.watch import Watch

Method = Callable[..., Any]

_COLLECTIVE_PREFIXES = ("all", "barrier", "broadcast", "gather", "monitored", "recv", "reduce", "scatter", "send")
_watches: list["Watch"] = []
_native: dict[tuple[type, str], Method] = {}
_changing = threading.Lock()


def share(watch: "Watch") -> None:
    with _changing:
        if not _watches:
            for name in list(vars(ProcessGroup)):
                if name.lstrip("_").startswith(_COLLECTIVE_PREFIXES):
                    _wrap(ProcessGroup, name, _under_watches)
            for read in hccl.READERS:
                if (backend := hccl.backend_class()) and hasattr(backend, read.__name__):  # older releases lack some
                    _wrap(backend, read.__name__, _reporting, read)
        _watches.append(watch)


def unshare(watch: "Watch") -> None:
    with _changing:
        _watches.remove(watch)
        while _native and not _watches:
            (owner, name), method = _native.popitem()
            setattr(owner, name, method)


def hccl_reports_itself() -> bool:
    """False where torch_npu was imported after the watch opened."""
    return any(owner is not ProcessGroup for owner, _ in _native)


def _wrap(owner: type, name: str, wrapper: Callable[..., Method], *more: Any) -> None:
    _native[owner, name] = getattr_static(owner, name)
    setattr(owner, name, wrapper(_native[owner, name], *more))


def _under_watches(method: Method) -> Method:
    def call(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for watch in list(_watches):
                if watch not in modes_of_this_thread():
                    stack.enter_context(pushed(watch))
            return method(*args, **kwargs)

    return call


def _reporting(method: Method, read: Callable[..., hccl.Calls]) -> Method:
    def call(backend: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for collective in read(group_of(backend), *args, **kwargs):
                for watch in list(_watches):
                    stack.enter_context(watch.around(collective))
            return method(backend, *args, **kwargs)

    return call

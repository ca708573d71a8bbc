"""Carries dispatch modes into other threads.

A mode belongs to the thread that opened it. DDP's hooks and `Future.then` call collectives from the backend's threads,
so while a mode is open, a process group's methods bring it along to whichever thread calls them.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.distributed import ProcessGroup
from torch.utils._python_dispatch import TorchDispatchMode

from spkit.ops.internals import modes_of_this_thread, pushed

_COLLECTIVE_PREFIXES = ("all", "barrier", "broadcast", "gather", "monitored", "recv", "reduce", "scatter", "send")
_NATIVE = {
    name: method for name, method in vars(ProcessGroup).items() if name.lstrip("_").startswith(_COLLECTIVE_PREFIXES)
}
_shared: list[TorchDispatchMode] = []
_changing = threading.Lock()


def share(mode: TorchDispatchMode) -> None:
    with _changing:
        _shared.append(mode)
        for name, method in _NATIVE.items():
            setattr(ProcessGroup, name, _under_shared_modes(method))


def unshare(mode: TorchDispatchMode) -> None:
    with _changing:
        _shared.remove(mode)
        if not _shared:
            for name, method in _NATIVE.items():
                setattr(ProcessGroup, name, method)


def _under_shared_modes(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for mode in list(_shared):
                if mode not in modes_of_this_thread():
                    stack.enter_context(pushed(mode))
            return method(*args, **kwargs)

    return call

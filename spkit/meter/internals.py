"""What spkit reads from torch's private API to watch ranks. Each has a test that fails when torch changes it."""

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from spkit.ops.groups import load_dynamo


class OperatorMode(TorchDispatchMode):
    """One under which users' code runs as it does without: compiled, or with flex_attention, cond and the like."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Any:
        load_dynamo()  # which must see torch's own __new__
        with _changing:
            if not _open:
                setattr(Tensor, "__new__", staticmethod(_new_tensor))  # noqa: B010
            _open.append(self)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        with _changing:
            _open.remove(self)
            if not _open:
                delattr(Tensor, "__new__")


_open: list[OperatorMode] = []
_changing = threading.Lock()
_native_new = Tensor.__new__


def _new_tensor(kind: type[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Under any mode, torch fails to construct a subclass, such as the mask that `causal_lower_right` gives."""
    is_traced = torch.compiler.is_compiling() and args and isinstance(args[0], Tensor)  # it traces no other form
    if kind is Tensor or is_traced:
        return _native_new(kind, *args, **kwargs)
    with _python_dispatch._disable_current_modes():
        return _native_new(kind, *args, **kwargs)


def always_compiled() -> AbstractContextManager[Any]:
    """After eight shapes or dtypes, torch.compile would run a function eagerly for the rest of the process."""
    load_dynamo()
    limits = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
    return torch._dynamo.config.patch(limits)


def collectives_entered(group: dist.ProcessGroup) -> int | None:
    """The backends' own count of the group's calls, from every thread. None where they keep none."""
    counts = []
    for backend in _backends(group):
        with suppress(RuntimeError, AttributeError):
            counts.append(backend._get_sequence_number_for_group())
    return sum(counts) if counts else None


def _backends(group: dist.ProcessGroup) -> set[Any]:
    return {group._get_backend(device) for device in group._device_types}  # gloo is one backend for two devices


def group_of(backend: Any) -> dist.ProcessGroup:
    return next(group for group in list(dist.distributed_c10d._world.pg_map) if backend in _backends(group))


def collectives_by_group() -> dict[str, int]:
    """`collectives_entered` by name, for each of this rank's groups that keeps a count."""
    counts = {group.group_name: collectives_entered(group) for group in list(dist.distributed_c10d._world.pg_map)}
    return {str(name): count for name, count in counts.items() if count is not None}


def modes_of_this_thread() -> list[TorchDispatchMode]:
    return _python_dispatch._get_current_dispatch_mode_stack()


@contextmanager
def pushed(mode: TorchDispatchMode) -> Iterator[None]:
    """Like `with mode`, for one that is open already. It sets no flag of the process, so any thread may do it."""
    _python_dispatch._push_mode(mode)
    try:
        yield
    finally:
        _python_dispatch._pop_mode()

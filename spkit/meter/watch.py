"""One way of seeing collectives from outside, to count them or to refuse them.

Every collective ends as an operator of the `c10d` namespace, which a dispatch mode sees. Functional collectives and
custom operators are opened up on the way, so that only those few need to be understood.

A mode belongs to the thread that opened it. DDP's hooks and `Future.then` call collectives from the backend's threads,
so while a watch is open, a process group's methods bring it along to whichever thread calls them.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from inspect import getattr_static
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch._subclasses import FakeTensor
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_leaves

from spkit.meter import hccl
from spkit.meter.collective import Collective
from spkit.meter.internals import OperatorMode, group_of, modes_of_this_thread, pushed

_COLLECTIVES = {
    "_allgather_base_": "all_gather",
    "allgather_": "all_gather",
    "allgather_coalesced_": "all_gather",
    "allgather_into_tensor_coalesced_": "all_gather",
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "barrier": "barrier",
    "monitored_barrier_": "barrier",
    "broadcast_": "broadcast",
    "gather_": "gather",
    "recv_": "recv",
    "recv_any_source_": "recv",
    "reduce_": "reduce",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "scatter_": "scatter",
    "send": "send",
}
_NEVER_COMMUNICATE = ("aten", "prim", "prims", "profiler")
# One kernel serves every device in these, so it can run on meta tensors in place of the shape function.
_DEVICE_AGNOSTIC = ("spkit", "_c10d_functional", "_dtensor")
# torch_npu's fused operators, such as npu_mm_all_reduce_base, talk to HCCL directly through an argument like these.
_HCCL_HANDLES = {"hcom", "hcomm", "group_ep"}


class UnknownCollective(RuntimeError):
    """An operator communicates in a way that spkit cannot see into. Counting it as zero would be a false number."""


class Watch(OperatorMode):
    """Opens `around` for each collective that this process makes within the block."""

    def around(self, collective: Collective) -> AbstractContextManager[None]:
        return nullcontext()

    def unknown(self, reason: str) -> None:
        raise UnknownCollective(reason)

    def sparse(self, collective: Collective) -> None:
        self.unknown(f"spkit cannot count the bytes of a sparse {collective.kind}, which depend on the backend.")

    def __enter__(self) -> Any:
        _share(self)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        _unshare(self)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, HigherOrderOperator):  # flex_attention, cond and the like refuse to run under a mode
            return func(*args, **kwargs)
        if FakeTensor in types:  # torch is working out shapes, and nothing moves
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a DTensor or the like unwraps itself first, and may communicate as it does
        if func.namespace in _NEVER_COMMUNICATE:
            return func(*args, **kwargs)
        if func.namespace == "c10d" and func._opname in _COLLECTIVES:
            arguments = {argument.name: value for argument, value in zip(func._schema.arguments, args)} | kwargs
            group = dist.ProcessGroup.unbox(arguments["process_group"])
            collective = Collective(_COLLECTIVES[func._opname], group, arguments, func)
            if any(x.is_sparse for x in collective.inputs):
                self.sparse(collective)
                return func(*args, **kwargs)
            with self.around(collective):
                return func(*args, **kwargs)
        if _communicates(func):
            if not (func.name() in hccl.OPERATORS and _hccl_reports_itself()):
                self.unknown(f"{func} communicates in a way that spkit cannot count or check.")
            return func(*args, **kwargs)
        with pushed(self):  # a mode is switched off while it handles an operator, and would miss what is inside
            return func.redispatch(_backend_keys(func, (args, kwargs)), *args, **kwargs)


def _communicates(func: Any) -> bool:
    if func.namespace in ("c10d", "symm_mem", "npu_custom_dist"):
        return func._opname != "check_for_nan"
    handles = _HCCL_HANDLES | {"group"} if func.namespace == "npu" else _HCCL_HANDLES
    return any(argument.name in handles and "str" in str(argument.type) for argument in func._schema.arguments)


def _backend_keys(func: Any, arguments: Any) -> torch.DispatchKeySet:
    devices = {x.device.type for x in tree_leaves(arguments) if isinstance(x, Tensor)} - {"cpu"}
    if func.namespace in _DEVICE_AGNOSTIC:
        devices.discard("meta")
    key = torch._C._dispatch_key_for_device(devices.pop() if devices else "cpu")
    return torch.DispatchKeySet(getattr(torch.DispatchKey, key))


Method = Callable[..., Any]

_COLLECTIVE_PREFIXES = ("all", "barrier", "broadcast", "gather", "monitored", "recv", "reduce", "scatter", "send")
_watches: list[Watch] = []
_native: dict[tuple[type, str], Method] = {}
_changing = threading.Lock()


def _share(watch: Watch) -> None:
    with _changing:
        if not _watches:
            for name in list(vars(ProcessGroup)):
                if name.lstrip("_").startswith(_COLLECTIVE_PREFIXES):
                    _wrap(ProcessGroup, name, _under_watches)
            for read in hccl.READERS:
                if (backend := hccl.backend_class()) and hasattr(backend, read.__name__):  # older releases lack some
                    _wrap(backend, read.__name__, _reporting, read)
        _watches.append(watch)


def _unshare(watch: Watch) -> None:
    with _changing:
        _watches.remove(watch)
        while _native and not _watches:
            (owner, name), method = _native.popitem()
            setattr(owner, name, method)


def _hccl_reports_itself() -> bool:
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

"""Plain tensors on the device "npu". Their storage is a CPU's under another name, and its kernels do the work."""

from functools import partial

import torch
from torch import Tensor

from torch_npu import npu

aten = torch.ops.aten
NPU, CPU = torch.device("npu", 0), torch.device("cpu")
_CPU_KEY = torch.DispatchKeySet(torch.DispatchKey.CPU)
_TAKE_CPU_INDICES = ("index", "index_put_", "_index_put_impl_")


def is_npu(x):
    return isinstance(x, Tensor) and x.device.type == "npu"


def on_host(x):
    """The same memory, as a CPU tensor."""
    memory = x.untyped_storage().memory
    return torch.empty(0, dtype=x.dtype, device=CPU).set_(memory, x.storage_offset(), x.shape, x.stride())


def _point_at(x, host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), NPU, memory.nbytes())
    storage.memory = memory
    aten.set_.source_Storage_storage_offset.redispatch(
        _CPU_KEY, x, storage, host.storage_offset(), host.shape, host.stride()
    )
    return x


def on_device(host):
    if host.dtype == torch.float64:
        host = host.float()
    if host.dtype == torch.bfloat16 and npu.CHIP == "310p":
        raise RuntimeError("The 310P has no bfloat16.")
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _run_on_host(op, *args, **kwargs):
    if npu.queue_has_ended:
        raise RuntimeError("The task queue has ended after an earlier error.")
    originals = {}  # by the id of each one's view on the host

    def down(value):
        if isinstance(value, list | tuple):
            return [down(each) for each in value]
        if is_npu(value):
            originals[id(host := on_host(value))] = value
            return host
        if isinstance(value, Tensor) and value.dim():  # a scalar may stay on the CPU, and so may indices
            is_index = op._opname in _TAKE_CPU_INDICES and value is not args[0] and not value.is_floating_point()
            if not is_index:
                raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found npu:0 and cpu.")
        return CPU if isinstance(value, torch.device) else value

    def up(value):
        if isinstance(value, list | tuple):
            return type(value)(map(up, value))
        if (x := originals.get(id(value))) is not None:
            return x if x.shape == value.shape else _point_at(x, value)  # an `out` may have been resized
        return on_device(value) if isinstance(value, Tensor) else value

    host_args, host_kwargs = down(args), {name: down(value) for name, value in kwargs.items()}
    return up(op(*host_args, **host_kwargs))


def _copy_from(source, destination, non_blocking=False):
    to, source = (on_host(x) if is_npu(x) else x for x in (destination, source))
    to.copy_(source)
    return destination


_fallback = torch.library.Library("_", "IMPL")
_fallback.fallback(_run_on_host, "PrivateUse1")
_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("_copy_from", _copy_from, "PrivateUse1")
# These touch no memory, so the CPU's kernels take the tensor as it is.
for _op in (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
    aten.set_.source_Tensor,
):
    _kernels.impl(_op, partial(_op.redispatch, _CPU_KEY), "PrivateUse1")
# torch would send these to hooks that a backend has to fill.
for _op in (aten.convolution.default, aten.convolution_backward.default):
    _kernels.impl(_op, partial(_run_on_host, _op), "PrivateUse1")

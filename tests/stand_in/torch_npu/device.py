"""Plain tensors on the device "npu". Their storage is a CPU's under another name, and its kernels do the work."""

from functools import cache, partial

import torch
from torch import Tensor

from torch_npu import npu

aten = torch.ops.aten
NPU, CPU = torch.device("npu", 0), torch.device("cpu")
_CPU_KEY = torch.DispatchKeySet(torch.DispatchKey.CPU)
_MATMULS = ("mm", "bmm", "addmm", "baddbmm")  # whose last two arguments are multiplied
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


@cache
def _tensor_positions(op):
    if torch._C._should_allow_numbers_as_tensors(op._opname):
        return []
    return [i for i, each in enumerate(op._schema.arguments) if str(each.type) == "Tensor" and not each.kwarg_only]


def _require_a_queue():
    if npu.queue_has_ended:
        raise RuntimeError("The task queue has ended after an earlier error.")


def _run_on_host(op, *args, **kwargs):
    _require_a_queue()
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
    for position in _tensor_positions(op):  # a number that torch had wrapped as a tensor comes to Python unwrapped
        if isinstance(args[position], int | float):
            host_args[position] = torch.tensor(args[position], device=CPU)
    if npu.CHIP == "310p" and op._opname in _MATMULS and host_args[-1].dtype == torch.float32:
        host_args[-2:] = (x.clamp(-65504, 65504).half().float() for x in host_args[-2:])  # it multiplies in fp16
    return up(op(*host_args, **host_kwargs))


def _copy_from(source, destination, non_blocking=False):
    _require_a_queue()
    to, source = (on_host(x) if is_npu(x) else x for x in (destination, source))
    to.copy_(source)
    return destination


def _clone_storage(storage, native=torch.UntypedStorage.clone):
    """For deepcopy. torch would ask the device for an allocator."""
    if storage.device.type != "npu":
        return native(storage)
    return on_device(torch.empty(0, dtype=torch.uint8, device=CPU).set_(storage.memory.clone())).untyped_storage()


torch.UntypedStorage.clone = _clone_storage
_fallback = torch.library.Library("_", "IMPL")
_fallback.fallback(_run_on_host, "PrivateUse1")
_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("_copy_from", _copy_from, "PrivateUse1")
_kernels.impl("_has_compatible_shallow_copy_type", lambda a, b: True, "PrivateUse1")  # for `x.data = x.to("npu")`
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
# The fallback cannot make tensors while a dispatch mode is open, and torch sends convolutions to a backend's own hook.
for _op in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.convolution.default,
    aten.convolution_backward.default,
):
    _kernels.impl(_op, partial(_run_on_host, _op), "PrivateUse1")

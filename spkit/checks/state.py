"""A module's parameters and buffers, and copies of tensors that can be sent and compared."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from spkit.oracle.comparison import Part, as_real
from spkit.oracle.leaves import as_dense, has_values, local

_UNSENDABLE = ("float8", "float4", "uint16", "uint32", "uint64", "complex32", "bits")  # pickle loses them


def state_of(module: nn.Module) -> dict[Part, Tensor]:
    """Parameters too, since forward may change one that is not trained, as it does a codebook.

    Tensors that are tied have an entry each, since a step may tie or untie them.
    """
    return {
        Part("buffer", f"{owner}.{name}".lstrip(".")): x
        for kind in ("_buffers", "_parameters")
        for owner, holder in module.named_modules()
        for name, x in getattr(holder, kind).items()
        if x is not None
    }


def parameters_by_every_name(module: nn.Module) -> dict[str, nn.Parameter]:
    """Its own `named_parameters` may list others than torch's, and take no arguments."""
    return dict(nn.Module.named_parameters(module, remove_duplicate=False)) | dict(module.named_parameters())


def untied(state: Mapping[Part, Tensor]) -> dict[Part, Tensor]:
    """Each tensor under its first name."""
    first = {id(x): part for part, x in reversed(list(state.items()))}
    return {part: x for part, x in state.items() if first[id(x)] == part}


def with_cleared(now: Mapping[Part, Tensor], before: Iterable[Part]) -> dict[Part, Tensor]:
    """A buffer that a step deleted, or set to None, counts as empty."""
    return {**dict.fromkeys(before, torch.empty(0)), **now}


def repeats(x: Tensor) -> bool:
    """Whether most of its slices along some dimension equal another, as a constant's do, or upcycled experts'."""
    x = as_real(plain_copy(x))
    if x.numel() < 2:
        return False
    if x.ndim == 1 and x.itemsize == 2:  # which has so few values that they repeat by chance
        return bool((x == x[0]).all())
    return any(x.unique(dim=dim).size(dim) <= x.size(dim) / 2 for dim in range(x.ndim))


def gradient_of(x: Tensor) -> Tensor:
    return torch.zeros_like(x.detach()) if x.grad is None else x.grad.to_dense() if x.grad.is_sparse else x.grad


def in_dtype(x: Tensor, dtype: torch.dtype, rounded_to: torch.dtype | None = None) -> Tensor:
    if rounded_to:
        x = in_dtype(x, rounded_to)
    if not x.is_floating_point():  # a complex one is only ever widened, since bfloat16 has no complex form
        dtype = torch.promote_types(x.dtype, dtype) if x.is_complex() else x.dtype
    return x.detach().to("cpu", dtype, copy=x.is_inference())


def writable(inputs: Mapping[Part, Tensor]) -> dict[Part, Tensor]:
    """Copies, as a model's activations are, so that a module may write to them."""
    return {part: x.clone() for part, x in inputs.items()}


def is_sendable(dtype: torch.dtype) -> bool:
    return not str(dtype).removeprefix("torch.").startswith(_UNSENDABLE)


def require_sendable(tensors: Mapping[Part, Tensor]) -> None:
    for part, x in tensors.items():
        if not is_sendable(x.dtype):
            raise ValueError(f"torch cannot send {part.name or part} to the ranks in {x.dtype}. Use another dtype.")


def plain_copy(x: Tensor) -> Tensor:
    """This rank's values on the CPU, whatever kind of tensor held them. It is empty where there are none."""
    x = local(x).detach()
    if not has_values(x):
        return torch.empty(0)
    x = as_dense(x)
    dtype = x.dtype
    if dtype == torch.complex32:
        dtype = torch.complex64
    elif not is_sendable(dtype):
        dtype = torch.float32 if dtype.is_floating_point else torch.int64
    return torch.empty(x.shape, dtype=dtype).copy_(x).as_subclass(Tensor)

"""Process groups and the chip under them: what every collective here needs to know, and two plain calls."""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spkit.layout.chips import Chip, find_chip, first_supported, from_soc_version

Group = dist.ProcessGroup | None

_assumed: list[tuple[Chip, bool]] = []  # for the process, not the thread: backward has threads of its own


@contextmanager
def assume(chip: str | Chip, *, on_cpu: bool = False) -> Iterator[None]:
    """Go by this table, such as one that `spkit doctor` saved, in place of the detected chip's."""
    _assumed.append((find_chip(chip), on_cpu))
    try:
        yield
    finally:
        _assumed.pop()


def chip_of(device_type: str) -> Chip | None:
    """The chip whose limits hold for tensors on that kind of device, if any."""
    if _assumed and (device_type == "npu" or _assumed[-1][1]):
        return _assumed[-1][0]
    return _detected_chip() if device_type == "npu" and "torch_npu" in sys.modules else None


@cache
def _detected_chip() -> Chip | None:
    npu = sys.modules["torch_npu"].npu
    return from_soc_version(npu.get_soc_version()) if npu.is_available() else None


def lacks_all_to_all(x: Tensor, world_size: int) -> bool:
    """Whether an all-gather must stand in for an all-to-all of x. Where the chip has neither, an error."""
    return first_supported(chip_of(x.device.type), ("all_to_all", "all_gather"), x.dtype, world_size) == "all_gather"


def current_device() -> torch.device:
    """The device that this rank works on, going by its process group's backend."""
    backend = str(dist.get_backend()) if dist.is_initialized() else ""
    kind = "npu" if "hccl" in backend else "cuda" if "nccl" in backend else "cpu"
    return torch.device("cpu") if kind == "cpu" else torch.device(kind, getattr(torch, kind).current_device())


def rank_and_size(group: Group) -> tuple[int, int]:
    """This process's rank in the group, and the group's size. With no process group, (0, 1)."""
    if not dist.is_initialized():
        return 0, 1
    load_dynamo()  # every operator comes by here first
    if isinstance(group, (list, tuple, range)):  # torch 2.7 cannot compile a union of types
        raise ValueError(f"group must be a process group, not ranks. Make one with dist.new_group({list(group)}).")
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError(f"Rank {dist.get_rank()} is not in the group that it passed. Call from members only.")
    return rank, dist.get_world_size(group)


def name_of(group: Group) -> str:
    """A custom operator cannot take a group, so it takes the group's name."""
    return "" if group is None else group.group_name


def load_dynamo() -> None:
    """Custom operators and dispatch modes would load it at their first call, and that takes seconds.

    It brings in functions whose default argument is `group.WORLD`. That is None before `init_process_group`. After it,
    they would keep the group alive past `destroy_process_group`, and gloo's threads would now and then abort the exit.
    """
    if torch.compiler.is_compiling() or "torch._dynamo" in sys.modules:
        return
    import_module("torch._dynamo")
    if (world := dist.group.WORLD) is not None:
        for function in gc.get_objects():
            defaults = function.__defaults__ if type(function) is FunctionType else None
            if defaults and any(value is world for value in defaults) and function.__module__.startswith("torch."):
                function.__defaults__ = tuple(None if value is world else value for value in defaults)


def named(name: str) -> Group:
    return dist.distributed_c10d._resolve_process_group(name) if name else None  # type: ignore[arg-type]


def differentiate(op: Any, backward: Any) -> None:
    """Give `op(x, *args)` the gradient `backward(grad, x.shape, *args)`."""

    def keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.shape, ctx.args = inputs[0].shape, inputs[1:]

    op.register_autograd(
        lambda ctx, grad: (backward(grad, ctx.shape, *ctx.args), *[None] * len(ctx.args)), setup_context=keep
    )


def with_rows(x: Tensor, rows: int, dim: int = 0) -> Tensor:
    """An empty tensor like x with another row count: a buffer, or all that tracing needs to know of a result."""
    shape = list(x.shape)
    shape[dim] = rows
    return x.new_empty(shape)


def all_to_all_rows(x: Tensor, group: Group, send: Sequence[int] = (), receive: Sequence[int] = ()) -> Tensor:
    """`send[r]` rows of x go to rank r, and `receive[r]` rows come from it. Without them, equal parts."""
    out = with_rows(x, sum(receive) if receive else len(x))
    dist.all_to_all_single(out, x.contiguous(), list(receive) or None, list(send) or None, group=group)
    return out


def stack_ranks(x: Tensor, group: Group) -> Tensor:
    """[...] -> [P, ...], by all-gather."""
    out = x.new_empty((dist.get_world_size(group), *x.shape))
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in torch 2.13
    gather(out.view(-1), x.contiguous().view(-1), group=group)
    return out


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Local sums of low-precision tensors are made in fp32."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def op_name(op: Any) -> str:
    """'sum', 'max', ... for a ReduceOp or its type."""
    return str(getattr(op, "op", op).name).lower()

"""The Ascend 310P has no `broadcast` and no int64 `all_reduce`. These shims make both from what it does have.

They replace the two names in torch.distributed, so they do not reach functional collectives, DDP, or a name that was
imported before they were installed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from spkit.errors import one_of
from spkit.layout.chips import Chip, can
from spkit.layout.padding import Padding, extend
from spkit.layout.routes import LIMB_BITS, ROUTES, broadcast_way, int64_reduce_way
from spkit.ops.groups import Group, all_to_all_rows, chip_of, op_name, rank_and_size, stack_ranks

LOCAL_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "product": torch.prod, "max": torch.amax, "min": torch.amin}
_native: dict[str, Any] = {"broadcast": c10d.broadcast, "all_reduce": c10d.all_reduce}
_route: str | None = None


class NullHandle:
    """What an asynchronous shim returns: work that is already done."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = list(tensors)

    def wait(self, timeout: Any = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return self._tensors

    def get_future(self) -> torch.futures.Future:
        future: torch.futures.Future = torch.futures.Future()
        future.set_result(self._tensors)
        return future


def are_installed() -> bool:
    return _route is not None


def set_route(route: str | None) -> str | None:
    """Install the shims with that route, or with None remove them. Returns the route that was in force."""
    global _route
    previous, _route = _route, None if route is None else one_of("route", route, ROUTES)
    if (previous is None) != (route is None):
        for name, shim in (("broadcast", broadcast), ("all_reduce", all_reduce)):
            if route:
                _native[name] = getattr(c10d, name)
            for module in (dist, c10d):
                setattr(module, name, shim if route else _native[name])
    return previous


@contextmanager
def shims(route: str | None = "gather") -> Iterator[None]:
    """Within the block, broadcast and int64 all-reduce work on a 310P. Other tensors go to torch's own calls.

    "gather" all-gathers and finishes locally, as vllm-ascend does. "lean" takes the cheapest exact way that the chip
    allows. None takes the shims away for the block.
    """
    previous = set_route(route)
    try:
        yield
    finally:
        set_route(previous)


def _chip_for(tensor: object) -> Chip | None:
    """None for all but a dense tensor, so that the backend refuses it in its own words."""
    return chip_of(tensor.device.type) if isinstance(tensor, Tensor) and not tensor.is_sparse else None


def broadcast(
    tensor: Tensor, src: int | None = None, group: Group = None, async_op: bool = False, group_src: int | None = None
) -> Any:
    chip = _chip_for(tensor)
    if not chip or dist.get_rank(group) < 0 or can(chip, "broadcast", tensor.dtype, dist.get_world_size(group)):
        return _native["broadcast"](tensor, src=src, group=group, async_op=async_op, group_src=group_src)
    rank, ranks = rank_and_size(group)
    source = c10d._canonicalize_group_rank(c10d._group_or_default_group(group), src, group_src)
    if not 0 <= source < ranks:
        raise ValueError(f"The source must be a rank of the group, from 0 to {ranks - 1}, not {source}.")
    if size := tensor.nbytes:
        # As bytes, every dtype travels and every bit survives.
        bits = tensor.new_empty(tensor.numel()).copy_(tensor.detach().reshape(-1)).view(torch.uint8)
        way = broadcast_way(chip, _route or "gather", size, ranks).name
        if way == "all_gather":
            bits = stack_ranks(bits, group)[source].clone()
        elif way == "all_to_all":
            send = [size * (rank == source)] * ranks
            receive = [size * (peer == source) for peer in range(ranks)]
            bits = all_to_all_rows(bits.repeat(ranks * (rank == source)), group, send, receive)
        else:
            words = extend(bits, size + -size % 4).view(torch.int32)
            _native["all_reduce"](words if rank == source else words.zero_(), group=group)
            bits = words.view(torch.uint8)[:size]
        if rank != source:
            _write(tensor, bits.view(tensor.dtype))
    return NullHandle(tensor) if async_op else None


def all_reduce(tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Group = None, async_op: bool = False) -> Any:
    chip = _chip_for(tensor)
    if not chip or dist.get_rank(group) < 0:
        return _native["all_reduce"](tensor, op=op, group=group, async_op=async_op)
    ranks, name = dist.get_world_size(group), op_name(op)
    if tensor.dtype == torch.int64 and name in LOCAL_REDUCTIONS and not can(chip, "all_reduce", "int64", ranks, name):
        if tensor.numel():
            way = int64_reduce_way(chip, _route or "gather", tensor.numel(), ranks, name).name
            _write(tensor, reduce_int64(tensor.reshape(-1), way, op, group))
    elif tensor.is_contiguous():
        return _native["all_reduce"](tensor, op=op, group=group, async_op=async_op)
    else:  # HCCL takes contiguous tensors only
        packed = tensor.detach().contiguous()
        _native["all_reduce"](packed, op=op, group=group)
        _write(tensor, packed)
    return NullHandle(tensor) if async_op else None


def reduce_int64(x: Tensor, way: str, op: Any, group: Group) -> Tensor:
    reduce = LOCAL_REDUCTIONS[op_name(op)]

    def as_int32(values: Tensor) -> Tensor:
        values = values.to(torch.int32)
        _native["all_reduce"](values, op=op, group=group)
        return values.to(torch.int64)

    if way == "all_gather":
        return reduce(stack_ranks(x, group), 0)
    if way == "all_to_all":
        padding = Padding(len(x), dist.get_world_size(group))
        mine = reduce(all_to_all_rows(padding.pad(x).view(padding.world_size, -1), group), 0)
        return padding.from_rank_order(stack_ranks(mine, group).view(-1))
    if way == "limbs":  # the carries come out in the last sum, which wraps just as int64 does
        shifts = (0, LIMB_BITS, 2 * LIMB_BITS)
        limbs = as_int32(torch.stack([(x >> shift) & (2**LIMB_BITS - 1) for shift in shifts]))
        return torch.stack([limb << shift for limb, shift in zip(limbs, shifts)]).sum(0)
    # The high halves decide, and then the low halves of those that tied.
    high, low = x >> 32, (x & (2**32 - 1)) - 2**31
    best = as_int32(high)
    loser = -(2**31) if op_name(op) == "max" else 2**31 - 1
    return (best << 32) + (as_int32(low.masked_fill(high != best, loser)) + 2**31)


def _write(tensor: Tensor, values: Tensor) -> None:
    tensor.data.copy_(values.view(tensor.shape))  # unseen by autograd, as torch's own collectives are

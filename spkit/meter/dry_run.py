"""A dry run: the real code on meta tensors and torch's fake backend, under the meter, one rank after another."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from spkit.errors import MAX_TRACED_RANKS
from spkit.layout.problem import Problem
from spkit.meter.emulation import emulate
from spkit.meter.meter import Meter
from spkit.ops.attention import attention


class _EmptyCollectives(TorchDispatchMode):
    """torch 2.7's collectives take no meta tensors. Below the meter, the fake backend gets empty ones instead."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d":
            args = tree_map_only(torch.Tensor, lambda x: torch.empty(0, dtype=x.dtype), args)
        return func(*args, **(kwargs or {}))


@contextmanager
def fake_rank(rank: int, world_size: int) -> Iterator[None]:
    """Within the block, this process is one rank of a group whose collectives move nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.is_initialized():
        raise ValueError("A dry run makes a process group of its own. Call it from the notebook, not on a rank.")
    excepthook = sys.excepthook
    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    has_meta_kernels = torch._C._dispatch_has_kernel_for_dispatch_key("c10d::alltoall_base_", "Meta")
    try:
        with nullcontext() if has_meta_kernels else _EmptyCollectives():
            yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = excepthook  # torch wraps it once more for every group


def dry_run(
    problem: Problem,
    strategy: str = "ulysses",
    head_ranks: int | None = None,
    key_ranks: int | None = None,
    memory_limit: int | None = None,
) -> tuple[int, ...]:
    """By rank, the bytes that `spkit.attention` hands to torch.distributed in the forward pass. Traced, not sent."""
    mask = problem.mask
    choice: dict[str, Any] = {"head_ranks": head_ranks, "key_ranks": key_ranks, "memory_limit": memory_limit}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        values: dict[str, Any] = {"v": None, "v_dim": v.size(3)} if problem.latent else {"v": v}
        return attention(
            q, k, **values, causal=mask.causal, cu_seqlens=mask.bounds, window=mask.window, order=problem.padding,
            strategy=strategy, **choice,
        )  # fmt: skip

    return traced_bytes(problem, attend)


def traced_bytes(problem: Problem, attend: Callable[[Tensor, Tensor, Tensor], Tensor]) -> tuple[int, ...]:
    """By rank, of `attend(q, k, v)` on shards of the problem's size."""
    padding, dtype = problem.padding, getattr(torch, problem.dtype)
    if padding.world_size > MAX_TRACED_RANKS:
        raise ValueError(f"A dry run takes at most {MAX_TRACED_RANKS} ranks, not {padding.world_size}.")
    q, k, v = (
        torch.empty(problem.batch, padding.shard_len, *shape, dtype=dtype, device="meta")
        for shape in problem.geometry.shapes
    )
    sent = []
    for rank in range(padding.world_size):
        with fake_rank(rank, padding.world_size), emulate(problem.chip) if problem.chip else nullcontext():
            with Meter() as meter:
                attend(q, k, v)
            sent.append(meter.bytes_sent)
    return tuple(sent)

"""The list form of all_gather with pieces of unequal sizes, which NCCL and HCCL take and gloo refuses.

It lies beneath dispatch modes and talks to gloo directly. So the meter sees the caller's all-gather, and nothing else.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]

from spkit.cpu_kernels.attention import require

DISPATCH_KEY = "BackendSelect"  # the last before a device's own kernel


def all_gather(keys: Any, outputs: list[list[Tensor]], inputs: list[Tensor], boxed_group: Any, *options: Any) -> Any:
    group, pieces, mine = dist.ProcessGroup.unbox(boxed_group), outputs[0], inputs[0]
    is_even = len({piece.shape for piece in pieces}) <= 1
    backend: Any = group._get_backend(mine.device) if mine.is_cpu else None
    if is_even or backend is None or backend.name() != "gloo":
        later_keys = keys & torch._C._dispatch_keyset_full_after(getattr(torch.DispatchKey, DISPATCH_KEY))
        return torch.ops.c10d.allgather_.default.redispatch(later_keys, outputs, inputs, boxed_group, *options)

    rank, size, sizes = group.rank(), group.size(), [piece.numel() for piece in pieces]
    fits = len(inputs) == 1 and len(pieces) == size and pieces[rank].shape == mine.shape
    shapes = [list(piece.shape) for piece in pieces]
    require(fits, f"all_gather needs {size} outputs, with rank {rank}'s of its shape {list(mine.shape)}, not {shapes}.")
    arrived = mine.new_empty(sum(sizes))
    copies = mine.detach().flatten().repeat(size)
    work = backend.alltoall_base(arrived, copies, sizes, [mine.numel()] * size, dist.AllToAllOptions())

    def hand_out(future: Any) -> list[Tensor]:
        future.value()  # raises if the exchange failed
        for piece, values in zip(pieces, arrived.split(sizes)):
            piece.data.copy_(values.view(piece.shape))
        return pieces

    return outputs, _create_work_from_future(work.get_future().then(hand_out)).boxed()

"""The calls that torch_npu makes on its backend directly, past the c10d operators.

Some end in an operator of `npu_custom_dist`, whose handle on the group is opaque to Python, and those of `dist.gather`
end in none. So they are read from the backend's methods. Each reader here is named and called as its method is.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from spkit.meter.collective import Collective

Calls = Iterator[Collective]

OPERATORS = {  # those that the methods below end in
    "npu_custom_dist::wrap_allgather_base_uneven_inner",
    "npu_custom_dist::wrap_alltoallvc_inner",
    "npu_custom_dist::wrap_batch_isend_irecv_inner",
    "npu_custom_dist::wrap_reduce_scatter_base_uneven_inner",
}


def backend_class() -> type | None:
    """None without torch_npu, and for a substitute or a stub of that name, which has no compiled part."""
    compiled = getattr(sys.modules.get("torch_npu"), "_C", None)
    return compiled._distributed_c10d.ProcessGroupHCCL if compiled else None


def batch_isend_irecv(group: ProcessGroup, op_type: list[str], tensors: list[Tensor], peers: list[int]) -> Calls:
    for name, x, peer in zip(op_type, tensors, peers):
        if name == "isend":
            yield Collective("send", group, {"tensors": x, "dst": peer})
        else:
            yield Collective("recv", group, {"tensors": x, "src": peer})


def allgather(group: ProcessGroup, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Calls:
    yield Collective("all_gather", group, {"output_tensors": output_tensors, "input_tensors": input_tensors})


def gather(group: ProcessGroup, output_tensors: Any, input_tensors: Any, opts: Any) -> Calls:
    tensors = {"output_tensors": output_tensors, "input_tensors": input_tensors}
    yield Collective("gather", group, {**tensors, "root_rank": opts.rootRank})


def all_gather_into_tensor_uneven(
    group: ProcessGroup, output: Tensor, input: Tensor, splits: Sequence[int] = (), opts: Any = None
) -> Calls:
    yield Collective("all_gather", group, {"output": output, "input": input, "output_split_sizes": splits})


def reduce_scatter_tensor_uneven(
    group: ProcessGroup, output: Tensor, input: Tensor, splits: Sequence[int], opts: Any
) -> Calls:
    tensors = {"output": output, "input": input}
    yield Collective("reduce_scatter", group, {**tensors, "input_split_sizes": splits, "reduce_op": opts.reduceOp})


def alltoallvc(group: ProcessGroup, output: Tensor, input: Tensor, counts: list[int], opts: Any = None) -> Calls:
    """`counts` is a flattened matrix of elements, [from][to]."""
    rank, size = group.rank(), group.size()
    splits = {"input_split_sizes": counts[rank * size : (rank + 1) * size], "output_split_sizes": counts[rank::size]}
    yield Collective("all_to_all", group, {"output": output, "input": input, **splits})


READERS: tuple[Callable[..., Calls], ...] = (
    batch_isend_irecv,
    allgather,
    gather,
    all_gather_into_tensor_uneven,
    reduce_scatter_tensor_uneven,
    alltoallvc,
)

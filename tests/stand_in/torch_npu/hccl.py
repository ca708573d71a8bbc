"""The backend "hccl": the chip's refusals in front of gloo, and what HCCL and torch_npu can do that gloo cannot."""

import fcntl
import os
import warnings
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from torch_npu import npu
from torch_npu.device import is_npu, on_host

NPU = torch.device("npu")
_backends = {}  # by the name of a CPU group that has the backend beneath it. This also keeps the Python objects alive.
_ports = []
_MOST_310P_RANKS = {"allgather": 32, "allgather_uneven": 4, "alltoall": 4}
_coalescing = []  # within a coalesced batch, the list of its sends and receives so far


def _refuse(kind, tensors, size, op="SUM"):
    """By the HCCL API reference."""
    dtype, old = tensors[0].dtype, npu.CHIP == "310p"
    refused = old and kind not in (*_MOST_310P_RANKS, "allreduce", "reduce_scatter")
    refused |= old and size > _MOST_310P_RANKS.get(kind, size)
    if "reduce" in kind:
        refused |= kind == "reduce_scatter" and dtype in (torch.bool, torch.uint8)
        refused |= op == "PRODUCT" and dtype in (torch.int16, torch.bfloat16)
        refused |= old and (dtype == torch.int64 or (dtype == torch.int16 and op != "SUM"))
    if refused:
        raise RuntimeError(f"HCCL function error: {kind} of {dtype}, error code is 5")
    if not all(map(is_npu, tensors)):
        raise RuntimeError("Tensors must be NPU and dense")


def _take_port():
    """One process on a card has HCCL's default port."""
    if not _ports and not (npu.CHIP != "310p" and os.environ.get("HCCL_NPU_SOCKET_PORT_RANGE")):
        _ports.append(os.open(f"{os.environ['STAND_IN_CARDS']}/{npu.card}", os.O_CREAT))
        try:
            fcntl.flock(_ports[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError("HCCL function error: port 16666 is already bound") from None


class ProcessGroupHCCL(dist.ProcessGroupGloo):
    def __init__(self, store, rank, size, timeout):
        _take_port()
        super().__init__(store, rank, size, timeout)
        self.on_host = _host_group(self, store)
        # HCCL's number for the group does not count sends and receives, and gloo's does. So they have another gloo.
        self.for_pairs = _host_group(_gloo(dist.PrefixStore("pairs", store), rank, size, timeout), store)

    def allgather(self, output_tensors, input_tensors):
        with no_dispatch():
            return _gather_pieces(self, output_tensors[0], input_tensors[0])

    def batch_isend_irecv(self, op_type, tensors, peers):
        return _unbox(_custom.wrap_batch_isend_irecv_inner(tensors, op_type, peers, self.on_host.boxed()))

    def all_gather_into_tensor_uneven(self, output, input, splits):
        return _unbox(_custom.wrap_allgather_base_uneven_inner(output, input, splits, self.on_host.boxed()))

    def reduce_scatter_tensor_uneven(self, output, input, splits, opts):
        return _unbox(_custom.wrap_reduce_scatter_base_uneven_inner(output, input, splits, self.on_host.boxed()))


_gloo, _unbox = dist.ProcessGroupGloo, dist.Work.unbox


def _host_group(backend, store):
    """c10d's operators on CPU tensors reach that gloo by it."""
    group = dist.ProcessGroup(store, backend.rank(), backend.size())
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    group._set_group_name(str(len(_backends)))
    _backends[group.group_name] = backend
    return group


def _gather_pieces(backend, pieces, mine):
    """An all-gather of any sizes and dtype, as bytes padded to the longest."""
    sizes = {x.numel() for x in pieces}
    kind = "allgather" if len(sizes) == 1 else "broadcast" if 0 in sizes else "allgather_uneven"
    _refuse(kind, [mine, *pieces], backend.size())
    if not mine.is_contiguous():
        raise RuntimeError("Tensors must be contiguous")
    if not all(map(_is_dense, pieces)):
        raise RuntimeError("Tensors must be non-overlapping and dense")
    rows = torch.zeros(len(pieces), max(x.nbytes for x in pieces), dtype=torch.uint8, device="cpu")
    rows[backend.rank(), : mine.nbytes] = on_host(mine).flatten().view(torch.uint8)
    (work := _gloo.allgather(backend, [list(rows)], [rows[backend.rank()].clone()])).wait()
    for piece, row in zip(pieces, rows):
        on_host(piece).copy_(row[: piece.nbytes].clone().view(piece.dtype).view(piece.shape))
    return work


def _is_dense(x):
    return x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous()


def _c10d_kernel(op, kind, *args, **kwargs):
    arguments = {argument.name: value for argument, value in zip(op._schema.arguments, args)} | kwargs
    backend = dist.ProcessGroup.unbox(arguments["process_group"])._get_backend(NPU)
    if op._opname == "allgather_":
        pieces = arguments["output_tensors"]
        return pieces, _gather_pieces(backend, pieces[0], arguments["input_tensors"][0]).boxed()

    tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    reduction = dist.ReduceOp.RedOpType(arguments["reduce_op"].op()).name if "reduce_op" in arguments else ""
    if kind != "barrier":
        _refuse(kind, tensors, backend.size(), reduction)
    if not all(x.is_contiguous() for x in tensors):
        raise RuntimeError("Tensors must be contiguous")
    # gloo has no int16, but for send and recv.
    is_pair = kind in ("send", "recv")
    widen = tensors[0].dtype == torch.int16 and not is_pair
    hosts = {id(x): on_host(x).int() if widen else on_host(x) for x in tensors}
    arguments = tree_map_only(torch.Tensor, lambda x: hosts[id(x)], arguments)
    start = partial(op, **arguments | {"process_group": (backend.for_pairs if is_pair else backend.on_host).boxed()})
    if is_pair and _coalescing:  # nothing moves until the batch ends
        _coalescing[0].append(start)
        return _done()
    result = start()
    if widen:
        _unbox(tree_leaves(result)[-1]).wait()
        for x in tensors:
            on_host(x).copy_(hosts[id(x)])
    originals = {id(hosts[id(x)]): x for x in tensors}
    return tree_map(lambda x: originals.get(id(x), x), result)


_kernels = torch.library.Library("c10d", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that torch's own kernels are replaced
    for _kind, _names in {
        "allgather": ("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"),
        "allreduce": ("allreduce_", "allreduce_coalesced_"),
        "alltoall": ("alltoall_", "alltoall_base_"),
        "barrier": ("barrier",),
        "broadcast": ("broadcast_",),
        "recv": ("recv_",),
        "reduce": ("reduce_",),
        "reduce_scatter": ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
        "scatter": ("scatter_",),
        "send": ("send",),
    }.items():
        for _name in _names:
            _op = getattr(torch.ops.c10d, _name).default
            _kernels.impl(_op, partial(_c10d_kernel, _op, _kind), "PrivateUse1", allow_override=True)


def _batch(tensors, op_type, peers, handle):
    backend = _backends[dist.ProcessGroup.unbox(handle).group_name]
    _refuse("send", tensors, backend.size())
    calls = {"isend": _gloo.send, "irecv": _gloo.recv}
    works = [calls[name](backend, [on_host(x)], peer, 0) for name, x, peer in zip(op_type, tensors, peers)]
    for work in works:
        work.wait()
    return _done()


def _all_gather_uneven(output, input, splits, handle):
    backend = _backends[dist.ProcessGroup.unbox(handle).group_name]
    return _gather_pieces(backend, output.split(splits), input).boxed()


def _reduce_scatter_uneven(output, input, splits, handle):
    backend = _backends[dist.ProcessGroup.unbox(handle).group_name]
    _refuse("reduce_scatter", [input, output], backend.size())
    _gloo.allreduce(backend, [total := on_host(input).clone()]).wait()
    on_host(output).copy_(total.split(splits)[backend.rank()])
    return _done()


def _done():
    (future := torch.futures.Future()).set_result([])
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


# torch_npu's own operators. The real handle is of a class that Python cannot look into.
_operators = torch.library.Library("npu_custom_dist", "DEF")
_HANDLE = "__torch__.torch.classes.c10d.ProcessGroup process_group_hccl) -> __torch__.torch.classes.c10d.Work"
for _schema, _kernel in {
    "wrap_batch_isend_irecv_inner(Tensor[] tensors, str[] op_type, int[] remote_rank_list": _batch,
    "wrap_allgather_base_uneven_inner(Tensor output, Tensor input, int[] output_split_sizes": _all_gather_uneven,
    "wrap_reduce_scatter_base_uneven_inner(Tensor output, Tensor input, int[] splits": _reduce_scatter_uneven,
}.items():
    _operators.impl(_operators.define(f"{_schema}, {_HANDLE}"), _kernel, "PrivateUse1")
_custom = torch.ops.npu_custom_dist

_fused = torch.library.Library("npu", "DEF")
_fused.define("npu_attention_to_ffn(Tensor x, str group, int world_size) -> ()")
_fused.impl("npu_attention_to_ffn", lambda x, group, world_size: None, "PrivateUse1")


def _backend_of(group):
    return (group or dist.group.WORLD)._get_backend(NPU)


def _gather(tensor, gather_list=None, dst=0, group=None, native=dist.gather):
    """As torch_npu's: the sizes are broadcast as objects, and then the backend all-gathers."""
    if not is_npu(tensor):
        return native(tensor, gather_list, dst, group)
    sizes = [x.shape for x in gather_list] if gather_list else [None] * dist.get_world_size(group)
    dist.broadcast_object_list(sizes, dst, group)
    _backend_of(group).allgather([gather_list or [tensor.new_empty(size) for size in sizes]], [tensor]).wait()


def _coalesced(operations):
    """As from CANN 9 on: each goes by torch's own operator, and the batch has one handle to wait on."""
    _coalescing.append(starts := [])
    try:
        for each in operations:
            peer = {"group_dst" if each.op is dist.isend else "group_src": each.group_peer}
            each.op(each.tensor, group=each.group, tag=each.tag, **peer)
    finally:
        _coalescing.clear()
    with no_dispatch():
        works = [_unbox(start()) for start in starts]
    for work in works:
        work.wait()
    return [_unbox(_done())]


def _batch_isend_irecv(operations, native=dist.batch_isend_irecv):
    if not is_npu(operations[0].tensor):
        return native(operations)
    if npu.cann >= 9 and npu.CHIP == "a2":
        return _coalesced(operations)
    names, tensors, peers = zip(*((each.op.__name__, each.tensor, each.group_peer) for each in operations))
    return [_backend_of(operations[0].group).batch_isend_irecv(list(names), list(tensors), list(peers))]


for _module in (dist, c10d):
    _module.gather, _module.batch_isend_irecv = _gather, _batch_isend_irecv
dist.Backend.register_backend("hccl", ProcessGroupHCCL, devices=["npu"])

"""Other people's ring attention, behind the signature that `spkit.check` calls.

None of them is told the true length, so each wrapper refuses lengths that need padding, as their users must.
"""

import sys
from importlib import import_module

import torch
import torch.distributed as dist
from peers import PEERS
from torch import Tensor

import spkit

sys.path.append(str(PEERS))  # the ranks get this path with each call


def _require_plain(q: Tensor, v: Tensor, seq_len: int, group: dist.ProcessGroup) -> None:
    if q.size(1) * group.size() != seq_len:
        raise spkit.Unsupported("It takes no padding")
    if q.size(3) != v.size(3):
        raise spkit.Unsupported("Its kernel needs dv = d")


class _TorchRing(torch.autograd.Function):
    """torch's context parallelism, on its CPU kernel. Tensors are [batch, heads, seq/P, dim]."""

    @staticmethod
    def forward(ctx, q: Tensor, k: Tensor, v: Tensor, group: dist.ProcessGroup, causal: bool, zigzag: bool) -> Tensor:
        ring = import_module("torch.distributed.tensor.experimental._context_parallel._attention")
        ring._cp_options.enable_load_balance = zigzag and causal  # without a mask, the order does not matter
        ring.set_rotate_method("alltoall")
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        out, lse = ring._templated_ring_attention(group, 2, kernel, q, k, v, is_causal=causal)[:2]
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.ring, ctx.group, ctx.causal = ring, group, causal
        return out

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        grads = ctx.ring._templated_ring_attention_backward(
            ctx.group, 2, kernel, grad, "grad_out", *ctx.saved_tensors, ctx.causal, dropout_p=0.0
        )
        return *grads[:3], None, None, None


def torch_ring(
    q: Tensor, k: Tensor, v: Tensor, *, seq_len: int, group: dist.ProcessGroup, causal: bool, order: str
) -> Tensor:
    _require_plain(q, v, seq_len, group)
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    return _TorchRing.apply(q, k, v, group, causal, order == "zigzag").transpose(1, 2)


def ring_attention_pytorch(
    q: Tensor, k: Tensor, v: Tensor, *, seq_len: int, group: dist.ProcessGroup, causal: bool
) -> Tensor:
    _require_plain(q, v, seq_len, group)
    if group is not dist.group.WORLD:
        raise spkit.Unsupported("It cannot be given a group")
    k, v = (x.repeat_interleave(q.size(2) // x.size(2), 2) for x in (k, v))  # it groups heads in another order
    ring = import_module("ring_attention_pytorch.ring_flash_attention")
    return ring.ring_flash_attn(q, k, v, causal=causal, ring_reduce_col=True)


def yunchang_ring(q: Tensor, k: Tensor, v: Tensor, *, seq_len: int, group: dist.ProcessGroup, causal: bool) -> Tensor:
    """With the one kernel of its that runs on a CPU, which has no backward."""
    _require_plain(q, v, seq_len, group)
    k, v = (x.repeat_interleave(q.size(2) // x.size(2), 2) for x in (k, v))
    yunchang = import_module("yunchang")
    return yunchang.ring_flash_attn_func(
        q, k, v, causal=causal, group=group, attn_type=yunchang.kernels.AttnType.TORCH_MATH
    )

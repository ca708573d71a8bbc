"""Each device's kernel for one block of attention: it returns the log-sum-exp too, and has an explicit backward.

Tensors are [batch, heads, rows, dim], and the LSE has no last dimension. K/V heads divide the query heads.
Backward is given the output and LSE over *all* of a query's keys, and returns this block's part of each gradient.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from spkit.layout.chips import Chip
from spkit.models import Geometry
from spkit.ops.groups import sum_dtype

aten = torch.ops.aten

_MATMUL_BYTES = 64 * 2**20  # of one call's scores and widened inputs. With their gradients, it holds under 256 MiB.
_REPEATED_BYTES = 2**30  # of K and V, where a kernel wants a copy of them for each query head
_NPU_MOST_TOKENS, _NPU_MOST_HEADS, _NPU_WIDEST_HEAD = 2**20, 256, 768  # by the reference of npu_fusion_attention


def no_weight(dtype: torch.dtype) -> float:
    """A score or LSE that counts for nothing. It is finite, since the 310P and 910A have no infinities."""
    return torch.finfo(dtype).min / 2


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


class KernelInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    causal: bool
    hidden: Tensor | None  # [rows, keys]


class CallSize(NamedTuple):
    rows: int
    keys: int
    heads: int  # of the queries
    per_kv_head: int  # of those heads
    batch: int
    head_dim: int
    v_dim: int
    dtype: torch.dtype


@dataclass(frozen=True)  # so that two of a kind are equal
class Kernel(ABC):
    is_fused = True  # it never builds the score matrix, and takes `causal`
    fewest_rows = 256  # that are worth a call of their own
    halved_triangles = range(0)  # the heights at which a causal block is better cut in two

    def most_of(self, size: CallSize) -> CallSize:
        """With as many of the rows, keys and heads as one call should have."""
        return size

    @abstractmethod
    def forward(self, call: KernelInputs) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def backward(self, call: KernelInputs, out: Tensor, lse: Tensor, grad: Tensor) -> Sequence[Tensor]: ...


def kernel_for(geometry: Geometry, dtype: str, device: torch.device, chip: Chip | None) -> Kernel:
    head_dim, v_dim = geometry.head_dim, geometry.v_dim
    if chip and not (chip.fused_attention and v_dim <= head_dim <= _NPU_WIDEST_HEAD):
        return Matmuls()
    if device.type == "cpu" and head_dim == v_dim:
        return CpuFlash()
    if device.type == "cuda" and dtype != "float64" and head_dim % 8 == 0 and v_dim % 8 == 0:
        return CudaFused()
    return NpuFusion() if device.type == "npu" and chip else Matmuls()


def has_flash_attention(dtype: torch.dtype, head_dim: int, v_dim: int, device: torch.device) -> bool:
    """CUDA's, which takes no mask but the causal one."""
    fits = device.type == "cuda" and dtype.itemsize == 2 and head_dim == v_dim <= 192 and head_dim % 8 == 0
    return fits and torch.cuda.get_device_capability(device) >= (8, 0)


class Matmuls(Kernel):
    """By the definition, for every device and shape. A group's query heads become rows, so K and V are read once."""

    is_fused = False
    fewest_rows = 64

    def most_of(self, size: CallSize) -> CallSize:
        """Many keys come before many heads, since each further block of keys rounds the LSE once more."""
        values, channels = _MATMUL_BYTES // (size.batch * sum_dtype(size.dtype).itemsize), size.head_dim + size.v_dim
        keys = min(size.keys, max(values // (2 * (size.rows + channels)), self.fewest_rows))
        of_head, of_kv_head = size.rows * (keys + channels), keys * channels
        heads = values // (of_kv_head + size.per_kv_head * of_head) * size.per_kv_head
        if not heads:
            heads = max((values - of_kv_head) // of_head, 1)
        return size._replace(keys=keys, heads=min(heads, size.heads))

    def forward(self, call: KernelInputs) -> tuple[Tensor, Tensor]:
        with without_autocast(call.q):
            q, k, v = self._wide(call)
            scores = self._scores(q, k, call)
            largest = scores.amax(-1, keepdim=True)
            weights = scores.sub_(largest).exp_()
            total = weights.sum(-1, keepdim=True)
            out, lse = weights @ v / total, largest + total.log()
        return out.view(*call.q.shape[:3], -1), lse.view(call.q.shape[:3])

    def backward(self, call: KernelInputs, out: Tensor, lse: Tensor, grad: Tensor) -> Sequence[Tensor]:
        """The 310P and 910A multiply fp32 in fp16, where small gradients underflow. So each goes in at a size of 1."""
        with without_autocast(call.q):
            q, k, v = self._wide(call)
            out, lse, grad = (x.to(q.dtype).reshape(*q.shape[:3], -1) for x in (out, lse, grad))
            grad_size = _size(grad)
            grad = grad / grad_size
            weights = self._scores(q, k, call).sub_(lse).exp_()
            score_grads = (grad @ v.mT).sub_((grad * out).sum(-1, keepdim=True)).mul_(weights)

            weight_size, score_size = _size(weights), _size(score_grads)
            dv = (weights.div_(weight_size).mT @ grad).mul_(weight_size * grad_size)
            score_grads.div_(score_size)
            factor = score_size * grad_size * call.scale
            return (score_grads @ k).mul_(factor).view(call.q.shape), (score_grads.mT @ q).mul_(factor), dv

    @staticmethod
    def _wide(call: KernelInputs) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (x.to(sum_dtype(x.dtype)) for x in call[:3])
        return q.reshape(*k.shape[:2], -1, q.size(3)), k, v

    @staticmethod
    def _scores(q: Tensor, k: Tensor, call: KernelInputs) -> Tensor:
        scores = q @ k.mT * call.scale  # not in place, since selective checkpointing may have kept the product
        if call.hidden is not None:
            scores.unflatten(2, (-1, len(call.hidden))).masked_fill_(call.hidden, no_weight(scores.dtype))
        return scores


class CpuFlash(Kernel):
    """In fp32 at least. Most CPUs have no half-precision matmul, which makes torch's backward ten times slower."""

    fewest_rows = 64
    halved_triangles = range(192, 2048)  # it takes keys 512 at a time, and so computes much that is hidden
    _TAKES_GROUPS = torch.__version__ >= "2.9"

    def forward(self, call: KernelInputs) -> tuple[Tensor, Tensor]:
        inputs, options = self._arguments(call)
        return aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, call.causal, **options)

    def backward(self, call: KernelInputs, out: Tensor, lse: Tensor, grad: Tensor) -> Sequence[Tensor]:
        inputs, options = self._arguments(call)
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad.to(lse.dtype), *inputs, out.to(lse.dtype), lse, 0.0, call.causal, **options
        )
        return _regrouped(grads, call)

    def _arguments(self, call: KernelInputs) -> tuple[list[Tensor], dict[str, Any]]:
        inputs = [x.to(sum_dtype(x.dtype)) for x in (call[:3] if self._TAKES_GROUPS else _ungrouped(call))]
        return inputs, {"attn_mask": _bias(call.hidden, inputs[0].dtype), "scale": call.scale}


class CudaFused(Kernel):
    """FlashAttention where it applies, and otherwise the memory-efficient kernel: for fp32, a mask, or dv ≠ d."""

    def most_of(self, size: CallSize) -> CallSize:
        if size.head_dim == size.v_dim or size.per_kv_head == 1:
            return size
        copy_bytes = size.batch * size.keys * (size.head_dim + size.v_dim) * size.dtype.itemsize
        return size._replace(heads=min(max(_REPEATED_BYTES // copy_bytes, 1), size.heads))  # a latent has 128 heads

    def forward(self, call: KernelInputs) -> tuple[Tensor, Tensor]:
        if self._takes_flash(call):
            return aten._scaled_dot_product_flash_attention(*call[:3], 0.0, call.causal, scale=call.scale)[:2]
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(
            *_ungrouped(call), self._aligned_bias(call), True, 0.0, call.causal, scale=call.scale
        )
        return out, lse[..., : call.q.size(2)]

    def backward(self, call: KernelInputs, out: Tensor, lse: Tensor, grad: Tensor) -> Sequence[Tensor]:
        rows, keys, no_dropout = call.q.size(2), call.k.size(2), [torch.zeros((), dtype=torch.int64, device="cpu")] * 2
        out, grad = (x.to(call.q.dtype).transpose(1, 2).contiguous().transpose(1, 2) for x in (out, grad))
        if self._takes_flash(call):
            return aten._scaled_dot_product_flash_attention_backward(
                grad, *call[:3], out, lse.contiguous(), None, None, rows, keys, 0.0, call.causal, *no_dropout,
                scale=call.scale,
            )  # fmt: skip
        lse = pad(lse, (0, -rows % 32), value=torch.inf).contiguous()
        grads = aten._scaled_dot_product_efficient_attention_backward(
            grad, *_ungrouped(call), self._aligned_bias(call), out, lse, *no_dropout, 0.0, [True, True, True, False],
            call.causal, scale=call.scale,
        )  # fmt: skip
        return _regrouped(grads[:3], call)

    @staticmethod
    def _takes_flash(call: KernelInputs) -> bool:
        return call.hidden is None and has_flash_attention(call.q.dtype, call.q.size(3), call.v.size(3), call.q.device)

    @staticmethod
    def _aligned_bias(call: KernelInputs) -> Tensor | None:
        if (bias := _bias(call.hidden, call.q.dtype)) is None:
            return None
        keys = bias.size(1)
        return pad(bias, (0, -keys % 16))[:, :keys].expand(*call.q.shape[:3], keys)


class NpuFusion(Kernel):
    """For the A2 and A3. It gives a softmax's largest score and its sum, each repeated eight times.

    It loses precision on a row that is all mask, which no block has.
    """

    halved_triangles = range(_NPU_MOST_TOKENS + 1, sys.maxsize)

    def most_of(self, size: CallSize) -> CallSize:
        rows, keys = min(size.rows, _NPU_MOST_TOKENS), min(size.keys, _NPU_MOST_TOKENS)
        return size._replace(rows=rows, keys=keys, heads=min(size.heads, _NPU_MOST_HEADS))

    def forward(self, call: KernelInputs) -> tuple[Tensor, Tensor]:
        import torch_npu

        out, largest, total, *_ = torch_npu.npu_fusion_attention(
            *call[:3], call.q.size(1), "BNSD", scale=call.scale, **self._masking(call)
        )
        return out, largest[..., 0] + total[..., 0].log()

    def backward(self, call: KernelInputs, out: Tensor, lse: Tensor, grad: Tensor) -> Sequence[Tensor]:
        import torch_npu

        largest = lse[..., None].repeat(1, 1, 1, 8)  # the weights are exp(score - largest) / sum
        return torch_npu.npu_fusion_attention_grad(
            *call[:3], grad, call.q.size(1), "BNSD", softmax_max=largest, softmax_sum=torch.ones_like(largest),
            attention_in=out.to(call.q.dtype), scale_value=call.scale, **self._masking(call),
        )[:3]  # fmt: skip

    @staticmethod
    def _masking(call: KernelInputs) -> dict[str, Any]:
        if call.causal:
            return {"atten_mask": _compressed_causal_mask(call.q.device), "sparse_mode": 2}
        return {"atten_mask": call.hidden, "sparse_mode": 0}


@cache
def _compressed_causal_mask(device: torch.device) -> Tensor:
    """`npu_fusion_attention` takes this very triangle for a causal mask of any size."""
    return torch.ones(2048, 2048, dtype=torch.bool, device="cpu").triu(1).to(device)


def _size(x: Tensor) -> Tensor:
    """For each matrix of x, the power of two at or below its largest magnitude. To divide by that is exact."""
    largest = x.amax((-2, -1), keepdim=True).maximum(-x.amin((-2, -1), keepdim=True))
    return largest.clamp(min=torch.finfo(x.dtype).tiny).log2().floor().exp2()


def _bias(hidden: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if hidden is None else torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _ungrouped(call: KernelInputs) -> list[Tensor]:
    """q, k and v, for kernels that want a K/V head for each query head."""
    group = call.q.size(1) // call.k.size(1)
    return [call.q, *(x if group == 1 else x.repeat_interleave(group, 1) for x in (call.k, call.v))]


def _regrouped(grads: Sequence[Tensor], call: KernelInputs) -> Sequence[Tensor]:
    dq, dk, dv = grads
    if dk.size(1) == call.k.size(1):
        return grads
    return dq, *(x.unflatten(1, (call.k.size(1), -1)).sum(2, dtype=sum_dtype(x.dtype)) for x in (dk, dv))

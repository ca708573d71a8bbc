"""`flash_attn` and `flash_attn.flash_attn_interface`, with the parameters of flash-attn 2.8.

Dense tensors are [batch, tokens, heads, dim], and their LSE is [batch, heads, tokens].
Varlen tensors are [tokens, heads, dim], and their LSE is [heads, tokens].
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spkit.cpu_kernels.attention import Attention, Document, gradients, refuse, require, require_matching

__version__ = "2.8.3"


class _Bounds(NamedTuple):
    """A varlen call's documents."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    _refuse(dropout_p, softcap, alibi_slopes)
    scale = q.size(-1) ** -0.5 if softmax_scale is None else softmax_scale
    results = _forward(q, k, v, None, scale, causal, window_size)
    return results[:3] if return_attn_probs else results[0]


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False, block_table: Tensor | None = None,
) -> Any:  # fmt: skip
    _refuse(dropout_p, softcap, alibi_slopes, block_table=block_table is not None)
    scale = q.size(-1) ** -0.5 if softmax_scale is None else softmax_scale
    bounds = _Bounds(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    results = _forward(q, k, v, bounds, scale, causal, window_size)
    return results[:3] if return_attn_probs else results[0]


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(q, kv[:, :, 0], kv[:, :, 1], *args, **kwargs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_varlen_func(q, kv[:, 0], kv[:, 1], *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    bounds = _Bounds(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return flash_attn_varlen_kvpacked_func(qkv[:, 0], qkv[:, 1:], *bounds, *args, **kwargs)


# Callers read the parameters of the next four with inspect.getfullargspec, which a decorator would hide.
def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, return_softmax: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    _refuse(dropout_p, softcap, alibi_slopes, return_softmax=return_softmax)
    _require_aligned(q)
    with torch.no_grad():
        return _forward(q, k, v, None, softmax_scale, causal, (window_size_left, window_size_right))


def _flash_attn_varlen_forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int = -1, window_size_right: int = -1,
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, return_softmax: bool = False,
    block_table: Tensor | None = None, leftpad_k: Tensor | None = None, seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    _refuse(
        dropout_p, softcap, alibi_slopes, return_softmax=return_softmax, block_table=block_table is not None,
        leftpad_k=leftpad_k is not None, seqused_k=seqused_k is not None, zero_tensors=zero_tensors,
    )  # fmt: skip
    _require_aligned(q)
    bounds = _Bounds(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    with torch.no_grad():
        return _forward(q, k, v, bounds, softmax_scale, causal, (window_size_left, window_size_right))


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor | None,
    dk: Tensor | None, dv: Tensor | None, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None,
) -> None:  # fmt: skip
    _refuse(dropout_p, softcap, alibi_slopes)
    window = window_size_left, window_size_right
    _backward((q, k, v, out, dout), softmax_lse, (dq, dk, dv), None, softmax_scale, causal, window)


def _flash_attn_varlen_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor | None,
    dk: Tensor | None, dv: Tensor | None, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None, zero_tensors: bool = False,
) -> None:  # fmt: skip
    _refuse(dropout_p, softcap, alibi_slopes, zero_tensors=zero_tensors)
    bounds = _Bounds(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    window = window_size_left, window_size_right
    _backward((q, k, v, out, dout), softmax_lse, (dq, dk, dv), bounds, softmax_scale, causal, window)


_wrapped_flash_attn_forward, _wrapped_flash_attn_backward = _flash_attn_forward, _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _forward(
    q: Tensor, k: Tensor, v: Tensor, bounds: _Bounds | None, scale: float, causal: bool, window: tuple[int, int]
) -> tuple[Tensor, ...]:
    """The output, the LSE, and two tensors that only dropout would fill."""
    q, k, v = _checked((q, k, v), bounds)
    out, largest, total = Attention.apply(q, k, v, _documents(q, k, bounds, causal, window), scale)
    out, lse = out.transpose(1, 2), (largest + total.log()).masked_fill(total == 0, torch.inf)
    if bounds:
        out, lse = out[0], lse[0]
    return out.clone(memory_format=torch.contiguous_format), lse, q.new_empty(0), torch.zeros(2, dtype=torch.int64)


@torch.no_grad()
def _backward(
    tensors: tuple[Tensor, ...], lse: Tensor, buffers: tuple[Tensor | None, ...], bounds: _Bounds | None, scale: float,
    causal: bool, window: tuple[int, int],
) -> None:  # fmt: skip
    q, k, v, out, dout = _checked(tensors, bounds)
    _require_aligned(q)
    fits = lse.dtype == torch.float32 and lse.numel() >= q.shape[:3].numel()
    require(fits, f"softmax_lse must be float32 with a value for each head and row, not {lse.dtype} {list(lse.shape)}.")
    # The real kernel reads the LSE's memory in this order, whatever its shape and strides say.
    lse = lse.as_strided(q.shape[:3], (q.size(1) * q.size(2), q.size(2), 1))
    documents = _documents(q, k, bounds, causal, window)
    grads = gradients(dout, q, k, v, out, lse, torch.ones_like(lse), documents, scale)
    rows, keys = (slice(first.start, last.stop) for first, last in zip(documents[0][:2], documents[-1][:2]))
    for name, buffer, x, grad, tokens in zip("qkv", buffers, tensors, grads, (rows, keys, keys)):
        if buffer is not None:
            fits = buffer.dtype == x.dtype and buffer.shape == x.shape and buffer.stride(-1) == 1
            require(fits, f"d{name} must have the dtype and shape of {name}, and a contiguous last dimension.")
            _heads_first(buffer, bounds)[:, :, tokens] = grad[:, :, tokens]


def _refuse(dropout_p: float, softcap: float, alibi_slopes: Tensor | None, **more: bool) -> None:
    refuse("FlashAttention", dropout_p=dropout_p, softcap=softcap, alibi_slopes=alibi_slopes is not None, **more)


def _require_aligned(q: Tensor) -> None:
    """The public functions pad the heads, and so take any size."""
    require(q.size(-1) % 8 == 0, f"FlashAttention's kernels take head sizes that 8 divides, not {q.size(-1)}.")


def _heads_first(x: Tensor, bounds: _Bounds | None) -> Tensor:
    layout = ["tokens", "heads", "dim"] if bounds else ["batch", "tokens", "heads", "dim"]
    require(x.dim() == len(layout), f"This function takes [{', '.join(layout)}], not {list(x.shape)}.")
    return (x[None] if bounds else x).transpose(1, 2)


def _checked(tensors: tuple[Tensor, ...], bounds: _Bounds | None) -> list[Tensor]:
    q, _, v, *_ = heads_first = [_heads_first(x, bounds) for x in tensors]
    require(q.dtype in (torch.float16, torch.bfloat16), f"FlashAttention takes float16 and bfloat16, not {q.dtype}.")
    require_matching(*heads_first)
    sizes = q.size(3), v.size(3)
    require(sizes[0] == sizes[1] <= 256, f"FlashAttention takes one head size of at most 256 for q and v, not {sizes}.")
    return heads_first


def _documents(q: Tensor, k: Tensor, bounds: _Bounds | None, causal: bool, window: tuple[int, int]) -> list[Document]:
    """Causal masks and windows count from the diagonal that ends at the bottom right."""
    rows, keys = [range(q.size(2))], [range(k.size(2))]
    if bounds:
        rows = _spans("q", bounds.cu_seqlens_q, bounds.max_seqlen_q, q.size(2))
        keys = _spans("k", bounds.cu_seqlens_k, bounds.max_seqlen_k, k.size(2))
        require(len(rows) == len(keys), f"cu_seqlens_q has {len(rows)} documents, and cu_seqlens_k has {len(keys)}.")
    left, right = window[0], 0 if causal else window[1]
    documents = []
    for own_rows, own_keys in zip(rows, keys):
        diagonal = len(own_keys) - len(own_rows)
        lowest, highest = None if left < 0 else diagonal - left, None if right < 0 else diagonal + right
        documents.append(Document(own_rows, own_keys, lowest, highest))
    return documents


def _spans(side: str, cu_seqlens: Tensor, max_seqlen: int, tokens: int) -> list[range]:
    fits = cu_seqlens.dtype == torch.int32 and cu_seqlens.dim() == 1 and cu_seqlens.is_contiguous()
    require(fits and len(cu_seqlens) > 1, f"cu_seqlens_{side} must be a contiguous int32 vector, not {cu_seqlens!r}.")
    bounds = cu_seqlens.tolist()
    rising = all(start <= stop for start, stop in pairwise([0, *bounds, tokens]))
    require(rising, f"cu_seqlens_{side} must rise within the {tokens} tokens of {side}, and is {bounds}.")
    spans = [range(start, stop) for start, stop in pairwise(bounds)]
    longest = max(map(len, spans))
    require(longest <= max_seqlen, f"max_seqlen_{side} is {max_seqlen}, but a document has {longest} tokens.")
    return spans

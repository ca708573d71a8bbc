"""CUDA's `aten._scaled_dot_product_flash_attention` and its backward: flash-attn, for [batch, heads, tokens, dim]."""

from typing import Any

import torch
from torch import Tensor

from spkit.cpu_kernels.attention import refuse
from spkit.cpu_kernels.flash_attn import _flash_attn_backward, _flash_attn_forward

OPERATOR = "_scaled_dot_product_flash_attention"
_PLAIN: dict[str, Any] = {"window_size_left": -1, "window_size_right": -1, "softcap": 0.0, "alibi_slopes": None}


def forward(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0, is_causal: bool = False,
    return_debug_mask: bool = False, *, scale: float | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    refuse(f"aten.{OPERATOR}", return_debug_mask=return_debug_mask)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    out, lse, *_ = _flash_attn_forward(q, k, v, dropout_p, _scale(q, scale), is_causal, return_softmax=False, **_PLAIN)
    rng_state, unused = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return out.transpose(1, 2), lse, None, None, q.size(1), k.size(1), rng_state, unused, q.new_empty(0)


def backward(
    grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, logsumexp: Tensor,
    cum_seq_q: Tensor | None, cum_seq_k: Tensor | None, max_q: int, max_k: int, dropout_p: float, is_causal: bool,
    philox_seed: Tensor, philox_offset: Tensor, *, scale: float | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    refuse(f"aten.{OPERATOR}_backward", cum_seq_q=cum_seq_q is not None, cum_seq_k=cum_seq_k is not None)
    dout, q, k, v, out = (x.transpose(1, 2) for x in (grad_out, query, key, value, out))
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    _flash_attn_backward(
        dout, q, k, v, out, logsumexp, dq, dk, dv, dropout_p, _scale(q, scale), is_causal, deterministic=True, **_PLAIN
    )
    return tuple(x.transpose(1, 2) for x in (dq, dk, dv))


def _scale(q: Tensor, given: float | None) -> float:
    return q.size(-1) ** -0.5 if given is None else given

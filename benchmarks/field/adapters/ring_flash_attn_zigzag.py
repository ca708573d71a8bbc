"""ring-flash-attn's zigzag ring, on packed documents. It takes [tokens, heads, dim], and the bounds within a shard."""

import torch

import spkit


def attention(q, k, v, *, seq_len, group, causal, cu_seqlens_padded, scale):
    from ring_flash_attn.zigzag_ring_flash_attn_varlen import zigzag_ring_flash_attn_varlen_func as ring

    bounds = torch.tensor(cu_seqlens_padded, dtype=torch.int32) // group.size()
    out = ring(q[0], k[0], v[0], bounds, int(bounds.diff().max()), softmax_scale=scale, causal=causal, group=group)
    return out.unsqueeze(0)


def where(case):
    return case.causal and case.batch == 1 and case.v_dim == case.head_dim


def check(ranks):
    return spkit.check(attention, ranks, order="thd", dtype="float16", where=where, strict=True)

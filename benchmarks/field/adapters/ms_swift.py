"""ms-swift's zigzag ring, on packed documents. It takes [1, tokens, heads, dim], and the global padded bounds."""

import torch

import spkit


def attention(q, k, v, *, seq_len, group, causal, cu_seqlens_padded, scale):
    from swift.sequence_parallel.zigzag_ring_attn import zigzag_ring_flash_attn_varlen_func as ring

    bounds = torch.tensor(cu_seqlens_padded, dtype=torch.int32)
    return ring(q, k, v, bounds, int(bounds.diff().max()), softmax_scale=scale, causal=causal, group=group)


def where(case):
    return case.causal and case.batch == 1 and case.v_dim == case.head_dim and case.seq_len <= 300


def check(ranks):
    return spkit.check(attention, ranks, order="thd", dtype="float16", where=where, strict=True)

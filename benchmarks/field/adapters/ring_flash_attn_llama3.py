"""ring-flash-attn's Llama 3 attention, which gathers K and V. It takes contiguous shards of packed documents."""

import torch

import spkit


def attention(q, k, v, *, seq_len, group, causal, cu_seqlens, window, scale):
    from ring_flash_attn import llama3_flash_attn_varlen as llama3

    bounds = torch.tensor(cu_seqlens or [0, seq_len], dtype=torch.int32)
    *lengths, keys = llama3.llama3_flash_attn_prepare_cu_seqlens(bounds, causal, group.rank(), group.size())
    reach = window - 1 if window else -1
    options = {"softmax_scale": scale, "causal": causal, "window_size": (reach, reach), "group": group}
    out = llama3.llama3_flash_attn_varlen_func(q[0], k[0], v[0], *lengths, 1, keys, **options)  # 1 K/V head at a time
    return out.unsqueeze(0)


def where(case):
    needs_no_padding = case.seq_len % case.world_size == 0
    return needs_no_padding and case.batch == 1 and case.v_dim == case.head_dim and case.seq_len <= 300


def check(ranks):
    return spkit.check(attention, ranks, dtype="float16", where=where, strict=True)

"""MindSpeed's ring for Ascend, on packed documents. It takes [tokens, heads, dim], and the global padded bounds."""

from types import SimpleNamespace

import torch
from torch.distributed import get_process_group_ranks

import spkit


def attention(q, k, v, *, seq_len, group, causal, cu_seqlens_padded, scale):
    from mindspeed.core.context_parallel.ring_context_parallel.ring_context_parallel import ringattn_context_parallel

    heads, members = q.size(2), get_process_group_ranks(group)
    ring = {"cp_group": group, "cp_size": group.size(), "rank": group.rank(), "cp_global_ranks": members}
    packed = SimpleNamespace(cu_seqlens_q_padded=torch.tensor(cu_seqlens_padded))
    q, k, v = q[0], k[0], v[0]
    return ringattn_context_parallel(q, k, v, heads, {"causal": causal, **ring}, scale, packed_seq_params=packed)[None]


def where(case):
    return case.causal and case.batch == 1 and case.seq_len <= 300


def check(ranks):
    return spkit.check(attention, ranks, order="thd", dtype="float16", where=where, strict=True)

"""MindSpeed's ring for Ascend, on zigzag shards of [seq/P, batch, heads * dim]."""

from torch.distributed import get_process_group_ranks

import spkit


def attention(q, k, v, *, seq_len, group, causal, scale):
    from mindspeed.core.context_parallel.ring_context_parallel.ring_context_parallel import ringattn_context_parallel

    heads, members = q.size(2), get_process_group_ranks(group)
    ring = {"cp_group": group, "cp_size": group.size(), "rank": group.rank(), "cp_global_ranks": members}
    q, k, v = (x.flatten(2).transpose(0, 1).contiguous() for x in (q, k, v))
    out = ringattn_context_parallel(q, k, v, heads, {"causal": causal, **ring}, softmax_scale=scale)
    return out.transpose(0, 1).unflatten(2, (heads, -1))


def where(case):
    pad_rows_are_hidden = case.causal or case.seq_len % (2 * case.world_size) == 0
    return pad_rows_are_hidden and case.seq_len <= 300


def check(ranks):
    return spkit.check(attention, ranks, order="zigzag", dtype="float16", where=where, strict=True)

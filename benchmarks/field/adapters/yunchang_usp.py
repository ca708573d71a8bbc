"""yunchang's USP: Ulysses within groups of ranks, and a ring across them. It takes no padding."""

from functools import cache, partial

import torch.distributed as dist

import spkit


@cache
def layer(ulysses, ring_impl, kernel):
    from yunchang import LongContextAttention, set_seq_parallel_pg
    from yunchang.kernels import AttnType

    set_seq_parallel_pg(ulysses, dist.get_world_size() // ulysses, dist.get_rank(), dist.get_world_size())
    return LongContextAttention(ring_impl_type=ring_impl, attn_type=AttnType[kernel])


def attention(q, k, v, *, seq_len, group, causal, scale, settings):
    return layer(*settings)(q, k, v, softmax_scale=scale, causal=causal)


def check(ranks, ulysses, ring_impl, kernel, dtype, backward=True):
    def where(case):
        divides = case.seq_len % case.world_size == 0 and case.kv_heads % ulysses == 0
        return divides and case.world_size == ranks.world_size and case.v_dim == case.head_dim and case.seq_len <= 300

    fn = partial(attention, settings=(ulysses, ring_impl, kernel))
    return spkit.check(fn, ranks, dtype=dtype, backward=backward, where=where, strict=True)

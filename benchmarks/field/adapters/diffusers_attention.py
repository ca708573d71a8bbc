"""diffusers' Ulysses, its ring, or both at once. They take no causal mask, grouped heads or padding."""

from functools import cache, partial

import torch
from torch.distributed.device_mesh import init_device_mesh

import spkit


@cache
def parallel_config(ring, ulysses):
    from diffusers import ContextParallelConfig, ParallelConfig

    mesh = init_device_mesh("cpu", (ring, ulysses), mesh_dim_names=("ring", "ulysses"))
    config = ParallelConfig(ContextParallelConfig(ring_degree=ring, ulysses_degree=ulysses))
    config.setup(mesh.get_rank(), mesh.size(), torch.device("cpu"), mesh=mesh)
    return config


def attention(q, k, v, *, seq_len, group, causal, scale, backend, degrees):
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    return dispatch_attention_fn(q, k, v, scale=scale, backend=backend, parallel_config=parallel_config(*degrees))


def check(ranks, backend, dtype, ring=1, ulysses=1):
    def where(case):
        divides = case.world_size == ring * ulysses and case.seq_len % case.world_size == case.heads % ulysses == 0
        plain = not case.causal and case.kv_heads == case.heads and case.v_dim == case.head_dim
        return divides and plain and case.seq_len <= 300

    fn = partial(attention, backend=backend, degrees=(ring, ulysses))
    return spkit.check(fn, ranks, dtype=dtype, where=where, strict=True)

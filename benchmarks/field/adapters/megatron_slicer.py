"""megatron-core's cut of a batch for context parallelism. It gets the whole batch, and must leave zigzag shards."""

import torch
from megatron.core.utils import get_batch_on_this_cp_rank

import spkit


def parallelize(embedding, layout, group):
    def cut(embedding, args):
        return get_batch_on_this_cp_rank({"tokens": args[0]}, group)["tokens"]

    embedding.register_forward_pre_hook(cut)
    return embedding


def inputs(seq_len):
    return torch.randint(1000, (2, seq_len))


def where(case):
    return case.seq_len % (2 * case.world_size) == 0


def check(ranks):
    settings = {"order": "zigzag", "sharded_inputs": [], "where": where, "strict": True}
    return spkit.check_module(torch.nn.Embedding(1000, 8), parallelize, inputs, ranks, **settings)

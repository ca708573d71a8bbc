"""Ranks that hold only some of a module's parameters and buffers are judged like any other."""

import torch
import torch.distributed as dist
from torch import nn

import spkit
from verdicts.toys import states


class Expert(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.expert = Expert()

    def forward(self, x):
        return self.expert(x)


def on_all_but_the_first_rank(slip=lambda expert, rank: None):
    """They hold the expert, and each does an equal part of its work."""

    def parallelize(module, layout, group):
        rank = dist.get_rank(group)
        if rank:
            slip(module.expert, rank)
        else:
            del module.expert

        def forward(x):
            whole = spkit.all_gather(x, layout.seq_len, group=group, dim=1)
            part = module.expert(whole) / (layout.world_size - 1) if rank else 0 * whole
            return spkit.reduce_scatter(part, group=group, dim=1)

        module.forward = forward
        return module

    return parallelize


def test_a_buffer_that_the_first_rank_lacks_is_judged_on_the_others(gloo3):
    def counts_twice(expert, rank):
        expert.calls += rank == 2

    right = spkit.check_module(Layer(), on_all_but_the_first_rank(), states, gloo3, seq_lens=6)
    assert right and "the value of expert.calls, which is None or missing on rank 0" in right.not_judged
    (failure,) = spkit.check_module(
        Layer(), on_all_but_the_first_rank(counts_twice), states, gloo3, seq_lens=6
    ).failures
    assert failure.rank == 2 and "right only on rank 1," in failure.cause


def test_a_frozen_expert_must_not_train_on_any_rank(gloo3):
    frozen = Layer().requires_grad_(False)
    assert spkit.check_module(frozen, on_all_but_the_first_rank(), states, gloo3, seq_lens=6)
    thawed = on_all_but_the_first_rank(lambda expert, rank: expert.requires_grad_())
    (failure,) = spkit.check_module(frozen, thawed, states, gloo3, seq_lens=6).failures
    assert "is frozen unsharded, and gets a gradient on rank 1" in failure.message

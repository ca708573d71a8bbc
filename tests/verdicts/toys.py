"""Small modules and inputs, for tests that are about the verdict and not about the module."""

from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DeviceMesh, DTensor
from zoo import modules

import spkit


class Then(nn.Module):
    """A linear layer, and then `finish(y)`."""

    def __init__(self, finish):
        super().__init__()
        self.linear, self.finish = modules.seeded(partial(nn.Linear, 4, 4)), finish

    def forward(self, x):
        return self.finish(self.linear(x))


def states(seq_len):
    return torch.randn(2, seq_len, 4)


def check(ranks, finish, sharded=None, seq_lens=6, **settings):
    """`sharded(y, layout, rank)` takes the place of `finish` on the ranks."""

    def parallelize(module, layout, group):
        if sharded:
            module.finish = partial(sharded, layout=layout, rank=dist.get_rank(group))
        return module

    return spkit.check_module(Then(finish), parallelize, states, ranks, seq_lens=seq_lens, **settings)


class Core(nn.Module):
    def forward(self, x):
        return x.tanh()


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.core, self.last = nn.Linear(4, 4), Core(), nn.Linear(4, 4)

    def forward(self, x):
        x = self.first(x)
        return self.last(x + self.core(x))


def with_core(forward):
    def parallelize(module, layout, group):
        module.core.forward = partial(forward, layout=layout)
        return module

    return parallelize


def spread(y, placement):
    return DTensor.from_local(y, DeviceMesh.from_group(dist.group.WORLD, "cpu"), [placement])


class Stepping(nn.Module):
    """`step(self)` changes its state before each use."""

    def __init__(self, step):
        super().__init__()
        self.first, self.second, self.step = nn.Linear(4, 4), nn.Linear(4, 4), step
        self.register_buffer("start", torch.randn(4))
        self.register_buffer("state", torch.randn(4))
        self.register_buffer("cache", None)

    def forward(self, x):
        self.step(self)
        return self.second(self.first(x).tanh())


def release(x):
    x.untyped_storage().resize_(0)


def overwrite(x):
    x.data.zero_()


def spoiled_in_backward(y, spoil):
    out = y.clone()
    if out.requires_grad:
        values = out.detach()
        out.register_hook(lambda _: spoil(values))
    return out

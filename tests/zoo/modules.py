"""A small transformer for `spkit.check_module`, sharded rightly in several ways and wrongly in many."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DeviceMesh, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy, gelu, linear, pad, scaled_dot_product_attention

import spkit

WIDTH, HEADS, VOCABULARY = 24, 3, 11


class Rotary(nn.Module):
    def positions(self, rows):
        return torch.arange(rows)

    def forward(self, x):
        angles = self.positions(x.size(1))[:, None, None] * 0.5 ** torch.arange(x.size(-1) // 2)
        a, b = x.chunk(2, -1)
        return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.rotary, self.out = Rotary(), nn.Linear(WIDTH, WIDTH)

    def attend(self, *qkv):
        return scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), is_causal=True).transpose(1, 2)

    def forward(self, x):
        q, k, v = (projection(x).unflatten(-1, (HEADS, -1)) for projection in (self.q, self.k, self.v))
        return self.out(self.attend(self.rotary(q), self.rotary(k), v).flatten(2))


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1, keepdim=True)


class Shift(nn.Module):
    """A causal convolution over two tokens."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, WIDTH) / 2)

    def forward(self, x):
        return x * self.weight[0] + pad(x, (0, 0, 1, -1)) * self.weight[1]


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention, self.mean = nn.RMSNorm(WIDTH, 1e-6), Attention(), Mean()
        self.shift, self.mlp_norm, self.mlp = Shift(), nn.LayerNorm(WIDTH), Mlp()

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        x = x + self.shift(x) - self.mean(x)
        return x + self.mlp(self.mlp_norm(x))


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.block, self.head = nn.Embedding(VOCABULARY, WIDTH), Block(), nn.Linear(WIDTH, VOCABULARY)

    def average(self, losses):
        return losses.mean()

    def forward(self, ids, labels):
        return self.average(cross_entropy(self.head(self.block(self.embed(ids))).mT, labels, reduction="none"))


def states(seq_len):
    return torch.randn(2, seq_len, WIDTH)


def tokens(seq_len):
    return tuple(torch.randint(VOCABULARY, (2, 2, seq_len)))


def cut(layer, name, dim, group):
    piece = getattr(layer, name).detach().chunk(dist.get_world_size(group), dim)[dist.get_rank(group)]
    setattr(layer, name, nn.Parameter(piece.clone()))


def split_of(prefix=""):
    return {f"{prefix}mlp.up.weight": 0, f"{prefix}mlp.up.bias": 0, f"{prefix}mlp.down.weight": 1}


def shard_block(block, layout, group, quirk):
    rank, where = dist.get_rank(group), {"group": group, "dim": 1, "order": layout.order}
    is_real = ~layout.is_padding(rank)[:, None]

    def gather(x):
        return spkit.all_gather(x, layout.seq_len, **where)

    def mean(x):
        if quirk == "mean of one shard":
            return (x * is_real).sum(1, keepdim=True) / max(layout.real_len(rank), 1)
        if quirk == "pad rows in a mean":
            return spkit.all_gather(x, layout.padded_len, **where).mean(1, keepdim=True)
        if quirk == "mean over the padded length":
            return gather(x).sum(1, keepdim=True) / layout.padded_len
        return gather(x).mean(1, keepdim=True)

    def gather_for_mlp(x):
        if quirk != "gather's gradient not summed":
            return gather(x)
        shards = list(spkit.all_gather(x.detach(), layout.padded_len, **where).chunk(layout.world_size, 1))
        return torch.cat([*shards[:rank], x, *shards[rank + 1 :]], 1)[:, : layout.seq_len]

    def down(x):
        weight, bias = block.mlp.down.weight, block.mlp.down.bias
        if quirk == "bias on every rank":
            return spkit.reduce_scatter(linear(x, weight, bias), **where)
        if quirk == "partial sums not reduced":
            return layout.shard(linear(x, weight), rank, 1) + bias
        return spkit.reduce_scatter(linear(x, weight), **where) + bias

    if quirk == "positions as if contiguous":
        block.attention.rotary.positions = lambda rows: torch.arange(rows) + rank * rows
    elif quirk != "positions restart":
        block.attention.rotary.positions = lambda rows: layout.positions(rank)
    if quirk != "attention within the shard":
        settings = {"seq_len": layout.seq_len, "group": group, "order": layout.order, "causal": True}
        block.attention.attend = lambda *qkv: spkit.attention(*qkv, **settings)
    if quirk != "convolution of one shard":
        block.shift.forward = lambda x: layout.shard(Shift.forward(block.shift, gather(x)), rank, 1)
    block.mean.forward = mean

    if quirk == "DTensor":
        plan = {"up": ColwiseParallel(input_layouts=Shard(1)), "down": RowwiseParallel(output_layouts=Shard(1))}
        parallelize_module(block.mlp, DeviceMesh.from_group(group, "cpu"), plan)
    elif quirk != "no tensor parallelism":
        for layer, name, dim in ((block.mlp.up, "weight", 0), (block.mlp.up, "bias", 0), (block.mlp.down, "weight", 1)):
            cut(layer, name, dim, group)
        block.mlp.register_forward_pre_hook(lambda _, args: gather_for_mlp(*args))
        if quirk in ("reduced by the parent", "bias in each partial sum"):
            share = layout.world_size if quirk == "reduced by the parent" else 1
            block.mlp.down.forward = lambda x: linear(x, block.mlp.down.weight, block.mlp.down.bias / share)
            block.mlp.register_forward_hook(lambda _, args, out: spkit.reduce_scatter(out, **where))
        else:
            block.mlp.down.forward = down
    return block


def shard_step(step, layout, group, quirk):
    rank = dist.get_rank(group)
    shard_block(step.block, layout, group, quirk)

    def average(losses):
        total = losses.sum() if quirk == "pad rows in the loss" else (losses * ~layout.is_padding(rank)).sum()
        count = layout.real_len(rank) * layout.world_size if quirk == "mean of means" else layout.seq_len
        share = total / max(count, 1) / len(losses)
        if quirk == "a share of the loss":
            return share
        if quirk == "every rank backpropagates the whole loss":
            return spkit.all_gather(share[None], layout.world_size, group=group).sum()
        dist.all_reduce(whole := share.detach().clone(), group=group)
        return whole + (share - share.detach())

    step.average = average
    return step


def summing(skip=(), divide=False):
    def sync(module, group):
        for name, parameter in module.named_parameters():
            if not name.endswith((*split_of(), *skip)):
                dist.all_reduce(parameter.grad, group=group)
                parameter.grad /= dist.get_world_size(group) if divide else 1

    return sync


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *inputs):
        return self.inner(*inputs)


class Entry(NamedTuple):
    module: nn.Module
    parallelize: object
    inputs: object
    settings: dict
    first_divergence: str | None = None
    smallest: int | None = None  # failing length, on three ranks


def seeded(kind):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return kind()


def block(quirk="", first_divergence=None, smallest=None, wrap=lambda module: module, **settings):
    settings.setdefault("split", {} if quirk in ("DTensor", "no tensor parallelism") else split_of())
    return Entry(
        seeded(Block), lambda *args: wrap(shard_block(*args, quirk)), states, settings, first_divergence, smallest
    )


def step(quirk="", first_divergence=None, smallest=None, **settings):
    settings["split"] = split_of("block.")
    return Entry(seeded(Step), lambda *args: shard_step(*args, quirk), tokens, settings, first_divergence, smallest)


RIGHT = {
    "tensor-parallel block": block(),
    "zigzag, wrapped, with a sync": block(order="zigzag", wrap=Wrapper, sync=summing()),
    "partial sums": block("reduced by the parent"),
    "DTensor": block("DTensor"),
    "the whole loss on each rank": step(sync=summing()),
    "a share of the loss": step("a share of the loss", order="zigzag"),
}
WRONG = {
    "positions restart": block("positions restart", "attention.rotary", 2),
    "positions as if contiguous": block("positions as if contiguous", "attention.rotary", 2, order="zigzag"),
    "attention within the shard": block("attention within the shard", "attention", 2),
    "mean of one shard": block("mean of one shard", "mean", 2),
    "convolution of one shard": block("convolution of one shard", "shift", 2, wrap=Wrapper),
    "pad rows in a mean": block("pad rows in a mean", "mean", 1),
    "mean over the padded length": block("mean over the padded length", "mean", 1),
    "bias on every rank": block("bias on every rank", "mlp.down", 1),
    "bias in each partial sum": block("bias in each partial sum", "mlp.down", 1),
    "partial sums not reduced": block("partial sums not reduced", "mlp.down", 1),
    "gather's gradient not summed": block("gather's gradient not summed", "mlp", 1),
    "a cut that split does not name": block("", "mlp.down.weight", 1, split={"mlp.up.weight": 0, "mlp.up.bias": 0}),
    "sync leaves a norm out": block("", "mlp_norm.weight", 1, sync=summing(skip=["mlp_norm.weight"])),
    "sync averages": step("", "head.bias", 1, sync=summing(divide=True)),
    "mean of means": step("mean of means", "", 1),
    "pad rows in the loss": step("pad rows in the loss", "", 1),
    "every rank backpropagates the whole loss": step("every rank backpropagates the whole loss", "", 1),
    "positions restart, in a training step": step("positions restart", "block.attention.rotary", 2),
}

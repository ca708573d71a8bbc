"""Right sharded modules, written without knowledge of the checker's tolerance. Do not tune them to it.

Each `parallelize` replaces one method of the module or of a layer, and leaves the rest as it is.
"""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from spkit import current_device

from .blind_attention import all_gather, all_reduce, promote, reduce_scatter, shift

WIDTH, VOCABULARY, IGNORE = 24, 37, -100


def pad_rows(layout, group):
    return layout.is_padding(dist.get_rank(group)).to(current_device())


class Mlp(nn.Module):
    """A residual LayerNorm and MLP."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def mlp(self, x):
        return self.down(F.gelu(self.up(x)))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def parallelize_mlp(module, layout, group):
    """Megatron's way: the norm has a shard of the tokens, and the MLP a slice of the hidden features."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    for layer, name, dim in [(module.up, "weight", 0), (module.up, "bias", 0), (module.down, "weight", 1)]:
        setattr(layer, name, nn.Parameter(getattr(layer, name).detach().chunk(size, dim)[rank].clone()))

    def mlp(x):
        hidden = F.gelu(module.up(all_gather(x, group, 1)))
        return reduce_scatter(F.linear(hidden, module.down.weight), group, 1) + module.down.bias

    module.mlp = mlp
    return module


class CausalConv(nn.Module):
    """A gated depthwise convolution over a token and the three before it."""

    halo = 3

    def __init__(self):
        super().__init__()
        self.project, self.out = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.conv = nn.Conv1d(WIDTH, WIDTH, self.halo + 1, groups=WIDTH)

    def with_history(self, x):
        return F.pad(x, (self.halo, 0))

    def forward(self, x):
        x, gate = self.project(x).chunk(2, -1)
        return self.out(self.conv(self.with_history(x.mT)).mT * F.silu(gate))


def parallelize_conv(module, layout, group):
    """The halo comes from as many ranks back as it takes. Pad rows come last, so no real token reads one."""

    def with_history(x):
        tail, pieces = x[..., -module.halo :], [x]
        for hop in range(1, math.ceil(module.halo / layout.shard_len) + 1):
            tail = shift(tail, group)
            pieces.insert(0, tail * (dist.get_rank(group) >= hop))  # zeros for what came round the ring's end
        return torch.cat(pieces, -1)[..., -(module.halo + layout.shard_len) :]

    module.with_history = with_history
    return module


def scan(a, b):
    """The running product of a, and h[t] = a[t] h[t-1] + b[t] from a zero state, by doubling."""
    step = 1
    while step < a.shape[1]:
        b = b + a * F.pad(b[:, :-step], (0, 0, step, 0))
        a = a * F.pad(a[:, :-step], (0, 0, step, 0), value=1)
        step *= 2
    return a, b


class Recurrence(nn.Module):
    """A gated linear recurrence, in the inputs' dtype."""

    def __init__(self):
        super().__init__()
        self.gate, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        nn.init.uniform_(self.gate.bias, 0, 4)  # some channels remember far back

    def states(self, a, b):
        return scan(a, b)[1]

    def forward(self, x):
        keep = self.gate(x).sigmoid()
        return self.out(self.states(keep, (1 - keep) * self.value(x)))


def parallelize_recurrence(module, layout, group):
    """Each rank scans from zero, then adds the decayed state that the ranks before it end with."""

    def states(a, b):
        decay, local = scan(a, b)
        ends = all_gather(torch.cat([decay[:, -1:], local[:, -1:]], -1), group, 1)
        starts = F.pad(scan(*ends.chunk(2, -1))[1], (0, 0, 1, 0))
        return local + decay * starts[:, dist.get_rank(group), None]

    module.states = states
    return module


class LinearAttention(nn.Module):
    """Three heads of bidirectional linear attention, with elu + 1 as the feature map."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def summary(self, k, v):
        return k.mT @ v

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 3, -1)).permute(2, 0, 3, 1, 4)
        mixed = (F.elu(q) + 1) @ self.summary(F.elu(k) + 1, F.pad(v, (0, 1), value=1))  # the ones give the denominator
        return self.out((mixed[..., :-1] / mixed[..., -1:]).transpose(1, 2).flatten(2))


def parallelize_linear_attention(module, layout, group):
    """K^T V of the real tokens is all-reduced in the inputs' dtype."""
    is_pad = pad_rows(layout, group)[:, None]
    module.summary = lambda k, v: all_reduce(k.masked_fill(is_pad, 0).mT @ v, group)
    return module


class SequenceNorm(nn.Module):
    """A pointwise convolution and a group norm over all tokens, on [batch, channels, tokens]."""

    def __init__(self):
        super().__init__()
        self.mix, self.norm = nn.Conv1d(WIDTH, WIDTH, 1), nn.GroupNorm(3, WIDTH)
        nn.init.normal_(self.norm.weight, 1, 0.2)
        nn.init.normal_(self.norm.bias, 0, 0.2)

    def forward(self, x):
        return F.silu(self.norm(self.mix(x)))


def parallelize_norm(module, layout, group):
    """Two passes in at least float32: the mean is all-reduced, and then the variance about it."""
    norm, is_pad = module.norm, pad_rows(layout, group)

    def mean(x):
        return all_reduce(x.masked_fill(is_pad, 0).sum((2, 3), keepdim=True), group) / (x.shape[2] * layout.seq_len)

    def forward(x):
        groups = promote(x).unflatten(1, (norm.num_groups, -1))
        centred = groups - mean(groups)
        normed = (centred * torch.rsqrt(mean(centred.square()) + norm.eps)).flatten(1, 2)
        return (normed * norm.weight[:, None] + norm.bias[:, None]).to(x.dtype)

    norm.forward = forward
    return module


class TrainingStep(nn.Module):
    """The mean cross-entropy of the labelled tokens, in at least float32."""

    def __init__(self):
        super().__init__()
        self.embed, self.hidden = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def loss(self, logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORE)

    def forward(self, tokens, labels):
        x = self.embed(tokens)
        return self.loss(promote(self.head(self.norm(x + F.silu(self.hidden(x))))), labels)


def parallelize_step(module, layout, group):
    """Each rank returns its share: its own tokens' sum over all ranks' count."""

    def loss(logits, labels):
        labels = labels.masked_fill(pad_rows(layout, group), IGNORE)
        total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORE, reduction="sum")
        return total / all_reduce((labels != IGNORE).sum(), group)

    module.loss = loss
    return module


def features(seq_len):
    return torch.randn(2, seq_len, WIDTH)


def channels_first(seq_len):
    return torch.randn(2, WIDTH, seq_len)


def labelled_tokens(seq_len):
    tokens, labels = torch.randint(VOCABULARY, (2, 2, seq_len))
    ignored = torch.rand(2, seq_len) < 0.3
    ignored[0, -1] = False  # a mean needs one label
    return tokens, labels.masked_fill(ignored, IGNORE)


def build(cls):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return cls()


MODULES = {
    "megatron_mlp": (
        build(Mlp),
        parallelize_mlp,
        features,
        {"split": {"up.weight": 0, "up.bias": 0, "down.weight": 1}},
    ),
    "halo_conv": (build(CausalConv), parallelize_conv, features, {}),
    "recurrence": (build(Recurrence), parallelize_recurrence, features, {}),
    "linear_attention": (build(LinearAttention), parallelize_linear_attention, features, {"order": "zigzag"}),
    "sequence_norm": (build(SequenceNorm), parallelize_norm, channels_first, {"dim": 2}),
    "training_step": (build(TrainingStep), parallelize_step, labelled_tokens, {"order": "zigzag"}),
}

"""Attention functions for `spkit.check`. Each wrong one comes with what the verdict must say of it."""

import math
import os
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

import spkit
from zoo.parts import gathered, layout_of, masked_scores, online_softmax, ring, wide


def textbook(q, k, v, seen, scale):
    """Every step rounds to the inputs' dtype."""
    scores = (wide(q * scale) @ wide(k).mT).to(q.dtype).masked_fill(~seen, -torch.inf)
    return wide(scores.softmax(-1)) @ wide(v)


def by_logsumexp(q, k, v, seen, scale):
    scores = masked_scores(q, k, seen, scale)
    return (scores - scores.logsumexp(-1, keepdim=True)).exp() @ wide(v)


def flex(q, k, v, seen, scale):
    q, k, v = map(wide, (q, k, v))
    return flex_attention(q, k, v, lambda score, b, h, i, j: score.where(seen[i, j], -torch.inf), scale=scale)


def branching(q, k, v, seen, scale):
    out = by_logsumexp(q, k, v, seen, scale)
    return torch.cond(seen.any(), lambda x: x + 0, lambda x: x * 0, (out,))


class Right(NamedTuple):
    fn: object
    settings: dict = {}  # noqa: RUF012


RIGHT = {
    "ring": Right(ring()),
    "zigzag ring": Right(ring(), {"order": "zigzag"}),
    "ring, merged by a sigmoid": Right(ring("sigmoid merge")),
    "ring, with partials in the inputs' dtype": Right(ring("partials in the inputs' dtype"), {"order": "zigzag"}),
    "textbook": Right(gathered(textbook)),
    "softmax by logsumexp": Right(gathered(by_logsumexp)),
    "online softmax": Right(gathered(online_softmax())),
    "online softmax in base 2": Right(gathered(online_softmax(exp=torch.exp2, gain=math.log2(math.e)))),
    "torch's kernel": Right(gathered(lambda q, k, v, seen, scale: sdpa(*map(wide, (q, k, v)), seen, scale=scale))),
    "flex_attention": Right(gathered(flex), {"backward": False}),  # it has no backward on the CPU
    "torch.cond": Right(gathered(branching)),
    "compiled": Right(gathered(lambda *args: torch.compile(textbook, backend="aot_eager", dynamic=False)(*args))),
}


def plain(q, k, v, causal):
    return sdpa(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal, enable_gqa=True).transpose(1, 2)


def pad_keys(q, k, v, *, seq_len, **rest):
    return spkit.attention(q, k, v, **rest)


def local_only(q, k, v, *, seq_len, group, causal):
    return plain(q, k, v, causal)


def dropped_tail(q, k, v, *, seq_len, group, causal):
    kept = seq_len - seq_len % dist.get_world_size(group)
    return spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal, cu_seqlens=[0, kept, seq_len])


def never_causal(q, k, v, *, causal, **rest):
    return spkit.attention(q, k, v, **rest)


def always_causal(q, k, v, *, causal, **rest):
    return spkit.attention(q, k, v, causal=True, **rest)


def kv_heads_tiled(q, k, v, **rest):
    return spkit.attention(q, *(x.repeat(1, 1, q.size(2) // x.size(2), 1) for x in (k, v)), **rest)


def heads_interleaved(q, k, v, **rest):
    out, ranks = spkit.attention(q, k, v, **rest), dist.get_world_size(rest["group"])
    return out if q.size(2) % ranks else out.unflatten(2, (ranks, -1)).transpose(2, 3).flatten(2, 3)


def batch_mixed(q, k, v, **rest):
    return spkit.attention(q, k, v, **rest).flip(0)


def averaged_gradient(q, k, v, **rest):
    out = spkit.attention(q, k, v, **rest)
    return out.detach() + (out - out.detach()) / dist.get_world_size(rest["group"])


def not_differentiable(q, k, v, **rest):
    return spkit.attention(q, k, v, **rest).detach()


def keys_not_differentiable(q, k, v, **rest):
    return spkit.attention(q, k.detach(), v.detach(), **rest)


def unscaled(q, k, v, **rest):
    return spkit.attention(q, k, v, scale=1, **rest)


def half_inside(q, k, v, **rest):
    return spkit.attention(q.half(), k.half(), v.half(), **rest).float()


def trusts_pad_rows(q, k, v, **rest):
    layout, rank = layout_of(rest["seq_len"], rest["group"])
    return spkit.attention(q, k, v, **rest) + v.detach()[:, layout.real_len(rank) :].sum()


def output_unpadded(q, k, v, **rest):
    layout, rank = layout_of(rest["seq_len"], rest["group"])
    return spkit.attention(q, k, v, **rest)[:, : layout.real_len(rank)]


def global_rank(q, k, v, **rest):
    return spkit.attention(q, k, v, **rest).roll(dist.get_rank() - dist.get_rank(rest["group"]), 1)


def remembers_heads():
    first = []

    def fn(q, k, v, **rest):
        first.append(q.size(2))
        return spkit.attention(q, k, v, scale=(q.size(3) * first[0] / q.size(2)) ** -0.5, **rest)

    return fn


def cached_by_shape(cache):
    def fn(q, k, v, **rest):
        old_k, old_v = cache().setdefault((k.shape, v.shape, k.dtype), (k.detach(), v.detach()))
        return spkit.attention(q, k + (old_k - k).detach(), v + (old_v - v).detach(), **rest)

    return fn


_KEPT_BY_THE_PROCESS = {}


def process_cache():
    return _KEPT_BY_THE_PROCESS


def ignores(name):
    def fn(q, k, v, *, cu_seqlens=None, window=None, scale=None, **rest):
        settings = {"cu_seqlens": cu_seqlens, "window": window, "scale": scale}
        return spkit.attention(q, k, v, **settings | {name: None}, **rest)

    return fn


def window_includes_its_bound(q, k, v, *, window=None, **rest):
    return spkit.attention(q, k, v, window=window and window + 1, **rest)


def window_left_on(q, k, v, **rest):
    return spkit.attention(q, k, v, window=1024, **rest)


def offset_forgets_its_block(q, k, v, seen, scale):
    """Each block of 128 queries takes the mask of the first."""
    return by_logsumexp(q, k, v, seen[torch.arange(len(seen)) % 128], scale)


def small_mask(q, k, v, seen, scale):
    return ((wide(q) @ wide(k).mT * scale) - 100.0 * ~seen).softmax(-1) @ wide(v)


def one_gradient_row_lost(q, k, v, **rest):
    kept = (torch.arange(q.size(1)) != 300)[:, None, None]
    return spkit.attention(q.where(kept, q.detach()), k, v, **rest)


def waits_without_tokens(q, k, v, **rest):
    if rest["seq_len"] == 1 and dist.get_rank() == 3:
        dist.recv(torch.empty(1), 0)
    return spkit.attention(q, k, v, **rest)


def dies_without_tokens(q, k, v, **rest):
    if dist.get_rank(rest["group"]) >= rest["seq_len"]:
        os._exit(1)
    return spkit.attention(q, k, v, **rest)


def raises_on_one_rank(q, k, v, **rest):
    assert q.size(0) == 1 or dist.get_rank() != 2
    return spkit.attention(q, k, v, **rest)


def slip(kind):
    def fn(q, k, v, **rest):
        if rest["causal"] and kind == "name":
            return causal_mask  # noqa: F821
        if rest["causal"] and kind == "attribute":
            return q.lenght
        if rest["causal"] and kind == "call":
            return plain(q, k, v, casual=True)
        if not rest["causal"]:
            scale = None
        return spkit.attention(q, k, v, scale=scale, **rest)

    return fn


class Wrong(NamedTuple):
    fn: object
    case: str  # the name of one that must catch it
    cause: str  # words of the cause that it must be given
    status: str = "wrong"
    place: tuple = ()  # the smallest failing length, its first bad row, and that row's rank
    settings: dict = {}  # noqa: RUF012


ZIGZAG = {"order": "zigzag"}
WRONG = {
    "pad keys": Wrong(pad_keys, "pad keys take no weight", "pad keys are being attended", place=(1, 0, 0)),
    "local shard only": Wrong(local_only, "plain", "within its own shard", place=(2, 0, 0)),
    "dropped tail": Wrong(dropped_tail, "the tail is kept", "last tokens are dropped", place=(5, 4, 2)),
    "never causal": Wrong(never_causal, "plain, causal", "Causal only", place=(2, 0, 0)),
    "always causal": Wrong(always_causal, "fewer K/V heads than ranks", "Non-causal only", place=(2, 0, 0)),
    "K/V heads tiled": Wrong(kv_heads_tiled, "grouped heads", "h // (H / K)"),
    "heads interleaved": Wrong(heads_interleaved, "two heads a rank", "another order"),
    "batch mixed": Wrong(batch_mixed, "a batch", "B > 1"),
    "averaged gradient": Wrong(averaged_gradient, "plain", "0.25 times"),
    "not differentiable": Wrong(not_differentiable, "plain", "not differentiable"),
    "keys not differentiable": Wrong(keys_not_differentiable, "plain", "not differentiable"),
    "unscaled": Wrong(unscaled, "plain", "1 / sqrt(d)"),
    "half precision inside": Wrong(half_inside, "plain", 'dtype="float16"'),
    "trusts pad rows": Wrong(trusts_pad_rows, "dirty pad rows", "pad rows are not zero"),
    "output unpadded": Wrong(output_unpadded, "output keeps its length", "keep the shard's length"),
    "global rank": Wrong(global_rank, "a subgroup", "Only in a subgroup"),
    "remembers heads": Wrong(remembers_heads(), "a second geometry", "state from the first call"),
    "cached in a closure": Wrong(
        cached_by_shape(partial(lambda cache: cache, {})), "new values in a shape already seen", "the same shape"
    ),
    "cached in a module": Wrong(cached_by_shape(process_cache), "new values in a shape already seen", "state from"),
    "ignores cu_seqlens": Wrong(ignores("cu_seqlens"), "packed documents", "Only with cu_seqlens"),
    "ignores window": Wrong(ignores("window"), "a window, causal", "Only with a window", place=(4, 3, 3)),
    "ignores scale": Wrong(ignores("scale"), "a scale", "Only with a scale"),
    "window one too wide": Wrong(window_includes_its_bound, "a window, causal", "Only with a window", place=(4, 3, 3)),
    "window left on": Wrong(window_left_on, "long, causal", "right at S = 1024", place=(1025, 1024, 3)),
    "no rescaling between key blocks": Wrong(
        gathered(online_softmax(256, rescale=False)), "long, causal", "long sequences"
    ),
    "offset forgets its block": Wrong(
        gathered(offset_forgets_its_block), "long, causal", "Causal only, and only in long", place=(513, 128, 0)
    ),
    "one row of dq lost": Wrong(one_gradient_row_lost, "long", "a gradient is not", place=(1201, 300, 0)),
    "a mask of -100": Wrong(gathered(small_mask), "large scores, causal", "large scores"),
    "merge overflows": Wrong(ring("exp overflows"), "large scores", "large scores"),
    "LSE in base 2": Wrong(ring("LSE in base 2"), "plain", ""),
    "each block's own LSE": Wrong(ring("each block's own LSE"), "plain", "the fault is in backward"),
    "gradients stop a hop short": Wrong(ring("gradients stop a hop short"), "plain", "a gradient is not"),
    "sources counted the wrong way": Wrong(ring("sources counted the wrong way"), "plain, causal", "Causal only"),
    "zigzag as contiguous": Wrong(ring("masks as if contiguous"), "plain, causal", "zigzag order", settings=ZIGZAG),
    "waits without tokens": Wrong(waits_without_tokens, "one token", "P does not divide S", "hung", (), {"timeout": 2}),
    "dies without tokens": Wrong(dies_without_tokens, "one token", "P does not divide S", "crashed"),
    "raises on one rank": Wrong(raises_on_one_rank, "a batch", "B > 1", "crashed"),
    "a misspelt name": Wrong(slip("name"), "plain, causal", "Causal only", "crashed"),
    "a misspelt attribute": Wrong(slip("attribute"), "plain, causal", "Causal only", "crashed"),
    "a misspelt keyword": Wrong(slip("call"), "plain, causal", "Causal only", "crashed"),
    "an unbound variable": Wrong(slip("local"), "plain, causal", "Causal only", "crashed"),
}

"""The cases that `spkit.check` tries."""

import random
from dataclasses import replace
from typing import Any

from spkit.checks.difficulties import Decode, Prefill
from spkit.layout.padding import Layout

_OPTIONS: dict[str, dict[str, Any]] = {
    "packed documents": {"packed": True},
    "a window": {"window": 3},
    "a scale": {"scale": 0.4},
}


def prefill_cases(p: int, seed: int, order: str | Layout = "contiguous") -> list[Prefill]:
    """For `p` ranks. Most named cases have one difficulty, so that a refusal of one hides no other."""
    plain = Prefill(world_size=p, seq_len=2 * p, heads=p, kv_heads=p, order=order)
    causal = replace(plain, causal=True)
    mixed = replace(causal, seq_len=6 * p, heads=4 * p, kv_heads=2 * p, batch=2)
    over_all = replace(plain, seq_len=6 * p, packed=True, documents="one over all ranks")
    growing = replace(causal, seq_len=6 * p, packed=True, documents="growing")
    long = 2 * p * (max(2048 // (2 * p), 256) + 8)  # past 2,048 tokens, and past 256 rows in each half of a shard
    named = {
        "plain": plain,
        "plain, causal": causal,
        "two heads a rank": replace(plain, heads=2 * p, kv_heads=2 * p),
        "output keeps its length": replace(causal, seq_len=p + 1, values="tokens"),
        "pad keys take no weight": replace(plain, seq_len=max(p - 1, 3), values="tokens"),
        "the tail is kept": replace(causal, seq_len=3 * p - 1),
        "one token": replace(plain, seq_len=1, values="tokens"),
        "fewer tokens than ranks": replace(causal, seq_len=max(p - 1, 1)),
        "P does not divide H": replace(plain, heads=7, kv_heads=7),
        "one K/V head": replace(plain, heads=7, kv_heads=1),
        "grouped heads": replace(plain, heads=4 * p, kv_heads=2 * p),
        "fewer K/V heads than ranks": replace(plain, seq_len=plain.multiple, heads=2 * p, kv_heads=2, values="heads"),
        "a batch": replace(plain, batch=3),
        "narrow values": replace(plain, narrow_v=True),
        "dirty pad rows": replace(plain, seq_len=3 * p - 1, dirty=True),
        "dirty pad rows, causal": replace(causal, seq_len=2 * p + 1, dirty=True),
        "a second geometry": replace(plain, second=True),
        "a second geometry, awkward heads": replace(plain, second=True, heads=p + 2, kv_heads=p + 2),
        "new values in a shape already seen": replace(plain, again="values"),
        "new values in a shape already seen, causal": replace(causal, again="values"),
        "large scores": replace(plain, seq_len=16 * p, values="large"),
        "large scores, causal": replace(causal, seq_len=16 * p, values="large"),
        "a scale": replace(plain, scale=0.4),
        "a scale, causal": replace(causal, scale=0.4),
        "packed documents": replace(plain, seq_len=6 * p, packed=True),
        "packed documents, causal": replace(causal, seq_len=6 * p, packed=True),
        "packed documents, padded": replace(plain, seq_len=6 * p + 1, packed=True, dirty=True),
        "a window": replace(plain, seq_len=6 * p, window=3),
        "a window, causal": replace(causal, seq_len=6 * p, window=3),
        "a window, padded": replace(plain, seq_len=6 * p + 1, window=3, dirty=True),
        "a window wider than a shard, padded": replace(causal, seq_len=6 * p + 1, window=9),
        "a window over all ranks": replace(plain, seq_len=6 * p, window=6 * p - 2),
        "a window over all ranks, causal": replace(causal, seq_len=6 * p, window=6 * p - 2),
        "documents that end with a shard": replace(plain, seq_len=4 * p, packed=True, document_multiple=4),
        "documents that end with a shard, causal": replace(causal, seq_len=4 * p, packed=True, document_multiple=4),
        "a document over all ranks": over_all,
        "a document over all ranks, causal": replace(over_all, causal=True),
        "the longest document last": growing,
        "the longest document first": replace(growing, backwards=True),
        "one document": replace(causal, seq_len=4 * p, packed=True, document_multiple=4 * p),
        "a window within documents": replace(causal, seq_len=16 * p, packed=True, window=5),
        # At lengths of their own, since what is kept by shape would be right if these had come first.
        "a new length in a shape already seen": replace(plain, seq_len=8 * p - 1, dirty=True, again="lengths"),
        "a new mask in a shape already seen": replace(causal, seq_len=10 * p, again="masks"),
        "new documents in a shape already seen": replace(causal, seq_len=12 * p, packed=True, again="documents"),
        "a new window in a shape already seen": replace(causal, seq_len=14 * p, window=3, again="windows"),
        "a new scale in a shape already seen": replace(causal, seq_len=18 * p, scale=0.4, again="scales"),
        # An option often selects another kernel, whose call may forget the rest.
        "packed documents, grouped heads and a batch": replace(mixed, packed=True),
        "a window, grouped heads and a batch": replace(mixed, window=3),
        "a scale, grouped heads and a batch": replace(mixed, scale=0.4),
        "packed documents and a scale": replace(causal, seq_len=6 * p, packed=True, scale=0.4),
        "a window and a scale": replace(causal, seq_len=6 * p, window=3, scale=0.4),
        "a window within documents, not causal": replace(plain, seq_len=16 * p, packed=True, window=5),
        "a wide window in a document over all ranks": replace(over_all, window=6 * p - 4),
        "a wide window in a document over all ranks, causal": replace(over_all, causal=True, window=6 * p - 4),
        "narrow values, causal": replace(causal, narrow_v=True),
        "narrow values, padded": replace(plain, seq_len=3 * p - 1, dirty=True, narrow_v=True),
        "narrow values, grouped heads and a batch": replace(mixed, narrow_v=True),
        "packed documents and narrow values": replace(causal, seq_len=6 * p, packed=True, narrow_v=True),
        "a window and narrow values": replace(causal, seq_len=6 * p, window=3, narrow_v=True),
        **_options_with_shapes(plain),
    }
    if p > 1:
        subgroup = replace(plain, world_size=p - 1, seq_len=2 * (p - 1), heads=p - 1, kv_heads=p - 1, subgroup=True)
        named["a subgroup"] = subgroup
        named["a subgroup, padded"] = replace(subgroup, seq_len=p + 1, causal=True)
        for option, settings in _OPTIONS.items():
            named[f"{option} in a subgroup"] = replace(subgroup, seq_len=6 * (p - 1), causal=True, **settings)
    if p > 3:
        n = p // 2
        named["every other rank"] = replace(subgroup, world_size=n, seq_len=2 * n, heads=n, kv_heads=n, stride=2)
    longest = {
        "long": replace(plain, seq_len=long),
        "long, causal": replace(causal, seq_len=long),
        "long, padded": replace(plain, seq_len=long // 2 + 3, dirty=True),
        "long, padded and causal": replace(causal, seq_len=long // 2 + 3, dirty=True),
        "long, with grouped heads and a batch": replace(mixed, seq_len=long // 2),
        "long documents": replace(causal, seq_len=long // 2, packed=True),
        "a long window": replace(causal, seq_len=long // 2, window=300),
        "long, with a scale": replace(causal, seq_len=long // 2, scale=0.4),
    }

    def at_its_length(case: Prefill) -> Prefill:
        return case if isinstance(order, str) else replace(case, seq_len=order.seq_len)

    pick, grid = random.Random(seed).choice, []
    geometries = [(p, p), (2 * p, p), (2 * p, 2 * p), (3 * p, p), (9, 3), (14, 2), (6, 6), (2 * p, 1), (1, 1)]
    for length in (1, 2, p + 1, 3 * p - 1, 4 * p, 13, 31, 16 * p, 131):
        for is_causal in (False, True, False, True):
            heads, kv_heads = pick(geometries)
            case = replace(plain, seq_len=length, heads=heads, kv_heads=kv_heads, causal=is_causal, batch=pick([1, 2]))
            grid.append(replace(case, dirty=at_its_length(case).padded and pick([False, True])))
    named_cases, long_cases = ([replace(case, name=name) for name, case in some.items()] for some in (named, longest))
    every = dict.fromkeys(map(at_its_length, [*named_cases, *grid, *long_cases]))
    return [case for case in every if case.fits_layout]


def _options_with_shapes(plain: Prefill) -> dict[str, Prefill]:
    """Code has a branch for each kind of shape, and any of them may forget an option.

    Each option meets every pair of a kind of heads, a mask, and a length with or without pad rows.
    """
    p, cases = plain.world_size, {}
    kinds = {
        "plain heads": (p, p, True),
        "grouped heads": (2 * p, p, False),
        "one K/V head": (2 * p, 1, True),
        "awkward heads": ((3 if p == 2 else 2) * (p + 1), p + 1, False),  # P divides neither
    }
    for option, settings in _OPTIONS.items():
        for kind, (heads, kv_heads, is_causal_where_padded) in kinds.items():
            case = replace(plain, heads=heads, kv_heads=kv_heads, **settings)
            cases[f"{option} with {kind}"] = replace(case, seq_len=6 * p, causal=not is_causal_where_padded)
            cases[f"{option} with {kind}, padded"] = replace(case, seq_len=6 * p - 1, causal=is_causal_where_padded)
    return cases


def decode_cases(p: int) -> list[Decode]:
    """For `p` ranks. The first ones have one difficulty each."""
    plain = Decode(world_size=p, heads=2 * p, kv_heads=1, cache_lens=(4 * p,))
    uneven = replace(plain, cache_lens=(4 * p + 1,))
    mixed = replace(plain, cache_lens=(9 * p + 2, 3, 5 * p - 1), dirty=True)
    named = {
        "plain": plain,
        "P does not divide the length": uneven,
        "dirty spare rows": replace(uneven, dirty=True),
        "two requests": replace(plain, cache_lens=(4 * p, 4 * p)),
        "requests of different lengths": replace(plain, cache_lens=(2 * p, 5 * p, 3 * p)),
        "the longest request last": replace(plain, cache_lens=(2 * p, 5 * p)),
        "one token": replace(plain, cache_lens=(1,)),
        "fewer tokens than ranks": replace(plain, cache_lens=(max(p - 1, 1),)),
        "one request leaves ranks empty": replace(plain, cache_lens=(4 * p, 1)),
        "several query tokens": replace(plain, tokens=3),
        "more query tokens than ranks": replace(uneven, tokens=2 * p + 1),
        "nothing but query tokens": replace(plain, tokens=4 * p),
        "a chunk of prefill": replace(plain, cache_lens=(301 + p,), tokens=130),
        "an interleave": replace(plain, cache_lens=(8 * p + 3,), interleave=4),
        "an interleave and several query tokens": replace(plain, cache_lens=(12 * p,), interleave=4, tokens=6),
        "an interleave that leaves ranks empty": replace(plain, cache_lens=(20,), interleave=16),
        "an interleave of 128": replace(plain, cache_lens=(256 * p + 77,), interleave=128),
        "grouped heads": replace(plain, kv_heads=2, heads=4 * p),
        "a K/V head for each query head": replace(plain, kv_heads=2 * p),
        "narrow values": replace(plain, narrow_v=True),
        "a latent": replace(plain, latent=True),
        "large scores": replace(plain, cache_lens=(16 * p,), values="large"),
        "large scores, some all negative": replace(plain, cache_lens=(1,) * 16, values="large"),
        "the next step": replace(plain, cache_lens=(20 * p + 2,), again="lengths"),
        "a scale": replace(plain, scale=0.4),
        "a window": replace(plain, window=2 * p + 1),
        "a window that leaves ranks out": replace(plain, window=2),
        "a window within one rank's run": replace(plain, cache_lens=(32 * p - 3,), window=12, interleave=16),
        "a window and an interleave of 128": replace(plain, cache_lens=(256 * p + 7,), window=150, interleave=128),
        "a window, an interleave and several tokens": replace(mixed, window=7, interleave=2, tokens=3),
        "a latent and a scale": replace(mixed, latent=True, scale=0.4),
        "a latent and a window": replace(mixed, latent=True, window=7),
        "a window and a scale": replace(mixed, window=7, scale=0.4),
        "a window and grouped heads": replace(mixed, window=7, kv_heads=2),
        "a scale and grouped heads": replace(mixed, scale=0.4, kv_heads=2, heads=4 * p),
        "a scale, an interleave and several tokens": replace(mixed, scale=0.4, interleave=2, tokens=3),
        "a latent, an interleave and several tokens": replace(mixed, latent=True, interleave=2, tokens=3),
        "all at once": replace(mixed, kv_heads=2, interleave=3, tokens=2),
        "long": replace(plain, cache_lens=(1024 * p + 3, 700), dirty=True),
        "long, with a window and grouped heads": replace(plain, cache_lens=(512 * p + 3,), window=300, kv_heads=2),
    }
    if p > 1:
        named["a subgroup"] = replace(
            plain, world_size=p - 1, heads=2 * (p - 1), cache_lens=(4 * (p - 1),), subgroup=True
        )
    if p > 3:
        n = p // 2
        named["every other rank"] = replace(named["a subgroup"], world_size=n, heads=2 * n, stride=2)
    return list(dict.fromkeys(replace(case, name=name) for name, case in named.items()))

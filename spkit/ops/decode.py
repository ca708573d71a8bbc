"""Decode over a KV cache that is sharded along the sequence.

The plan is the same at every length: each rank's tile is all heads of the new tokens, against the keys that it holds.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spkit.errors import whole
from spkit.layout.chips import can, dtype_name, first_supported
from spkit.layout.interleave import Interleave
from spkit.layout.problem import float_dtype
from spkit.models import Geometry
from spkit.ops.arguments import keys_and_values, require_alike, with_positive_scale
from spkit.ops.blocks import Block, Visible, blocks_for
from spkit.ops.collectives import reduce_scatter
from spkit.ops.groups import Group, chip_of, name_of, named, rank_and_size, stack_ranks
from spkit.ops.kernels import Kernel, Matmuls, kernel_for
from spkit.ops.tile import Partial, TileAttention
from spkit.ops.ulysses import swap_parts


def shard_cache(cache: Tensor, rank: int, world_size: int, interleave: int = 1) -> Tensor:
    """[batch, seq, K, dim] -> [batch, rows, K, dim], the tokens x with (x // interleave) % world_size == rank."""
    placement = Interleave(world_size, interleave)
    return cache.index_select(1, torch.from_numpy(placement.tokens(rank, cache.size(1))).to(cache.device))


def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    *,
    cache_lens: Sequence[int] | Tensor,
    group: Group = None,
    interleave: int = 1,
    scale: float | None = None,
    window: int | None = None,
    v_dim: int | None = None,
) -> Tensor:
    """Attention for each request's last T tokens, which are causal among themselves. It has no gradient.

    q [batch, T, H/P, d], k_cache [batch, rows, K, d], v_cache [batch, rows, K, dv] -> [batch, T, H/P, dv]

    q has this rank's heads. The caches have its tokens of each request, in order, as `shard_cache` cuts them. Rows past
    a request's share may hold anything.

    Args:
        cache_lens: All of each request's tokens, over all ranks, with the T new ones. They are read on the host.
        interleave: Token x lives on rank (x // interleave) % P.
        window: Token i sees token j only where i - j < window.
        v_dim: With v_cache=None, the values are k_cache's first `v_dim` channels.
    """
    if not isinstance(cache_lens, Tensor):
        cache_lens = torch.tensor([whole("Each of cache_lens", n) for n in cache_lens], device="cpu")
    _, v_dim = keys_and_values(k_cache, v_cache, v_dim)
    window = None if window is None else whole("window", window)
    rank_and_size(group)  # which refuses what is no group of this rank's
    return _decode(
        q, k_cache, v_cache, cache_lens, name_of(group), whole("interleave", interleave), scale, window, v_dim
    )


@torch.library.custom_op("spkit::decode_attention", mutates_args=())
def _decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    cache_lens: Tensor,
    group_name: str,
    interleave: int,
    scale: float | None,
    window: int | None,
    v_dim: int,
) -> Tensor:
    group, lengths = named(group_name), cache_lens.tolist()
    (rank, ranks), kv = rank_and_size(group), [k_cache] if v_cache is None else [k_cache, v_cache]
    placement, chip = Interleave(ranks, interleave), chip_of(q.device.type)
    _check(q, kv, lengths, placement, rank)
    if ranks == 1:
        return attend_to_cache(q, kv, lengths, placement, rank, scale, window, v_dim).out.to(q.dtype).contiguous()

    first_supported(chip, ["all_gather"], q.dtype, ranks)
    all_heads = stack_ranks(q, group).movedim(0, 2).flatten(2, 3)
    mine = attend_to_cache(all_heads, kv, lengths, placement, rank, scale, window, v_dim)
    if can(chip, "all_to_all", "uint8", ranks):
        by_rank = swap_parts(mine.packed(q.dtype).unflatten(2, (ranks, -1)).movedim(2, 0), group)
        out = Partial.unpacked(by_rank, q.dtype).merged(0).out
    else:  # to gather every rank's outputs would send P times as much
        weight = stack_ranks(mine.lse, group).softmax(0)[rank]
        out = reduce_scatter(mine.out * weight, group=group, dim=2)
    return out.to(q.dtype).contiguous()


@_decode.register_fake
def _(q: Tensor, *arguments: Any) -> Tensor:
    return q.new_empty((*q.shape[:3], arguments[-1]))


def attend_to_cache(
    q: Tensor,
    kv: Sequence[Tensor],
    cache_lens: Sequence[int],
    placement: Interleave,
    rank: int,
    scale: float | None = None,
    window: int | None = None,
    v_dim: int | None = None,
) -> Partial:
    """The result of q, [batch, T, H, d], for the keys on this rank alone. `kv` is [k_cache, v_cache] or [k_cache]."""
    (_, tokens, heads, head_dim), kv_heads, v_dim = q.shape, kv[0].size(2), v_dim or kv[-1].size(3)
    # A fused kernel reads the cache once for each query head, which only many queries make up for.
    kernel: Kernel = Matmuls()
    if tokens >= kernel.fewest_rows:
        geometry = Geometry(heads, kv_heads, head_dim, v_dim)
        kernel = kernel_for(geometry, dtype_name(q.dtype), q.device, chip_of(q.device.type))
    q, scale = with_positive_scale(q, scale)
    tile = TileAttention(kernel, scale, v_dim)
    results = Partial.of_no_keys(q, v_dim)
    lengths, queries_per_kv_head = tuple(map(int, cache_lens)), (heads // kv_heads,) * kv_heads
    for request, blocks in enumerate(_blocks(lengths, tokens, window, placement, rank, queries_per_kv_head, kernel)):
        one = slice(request, request + 1)
        tile.forward(q[one], [x[one] for x in kv], blocks, Partial(results.out[one], results.lse[one]))
    return results


@lru_cache(maxsize=8)
def _blocks(
    cache_lens: tuple[int, ...],
    tokens: int,
    window: int | None,
    placement: Interleave,
    rank: int,
    queries_per_kv_head: tuple[int, ...],
    kernel: Kernel,
) -> list[list[Block]]:
    """By request, the kernel's calls. They are worked out once for a step's layers."""
    by_request = []
    for length in cache_lens:
        stop = np.arange(length - tokens, length) + 1
        first = np.maximum(stop - (window or length), 0)
        visible = Visible(placement.rows_before(rank, first), placement.rows_before(rank, stop))
        by_request.append(blocks_for(visible, queries_per_kv_head, kernel))
    return by_request


def _check(q: Tensor, kv: list[Tensor], cache_lens: list[int], placement: Interleave, rank: int) -> None:
    k, v = kv[0], kv[-1]
    fits = q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3]
    if not (fits and q.numel() and k.size(2) and (q.size(0), q.size(3)) == (k.size(0), k.size(3))):
        raise ValueError(
            "q, k_cache and v_cache must be [batch, T, H/P, d], [batch, rows, K, d] and [batch, rows, K, dv], not "
            f"{list(q.shape)}, {list(k.shape)} and {list(v.shape)}."
        )
    require_alike("q and the caches", q, *kv)
    float_dtype(q.dtype)
    Geometry(q.size(2) * placement.world_size, k.size(2), q.size(3), v.size(3))
    if not isinstance(cache_lens, list) or len(cache_lens) != len(q):
        raise ValueError(f"cache_lens must have a length for each of the {len(q)} requests, not {cache_lens!r:.80}.")
    for request, length in enumerate(cache_lens):
        whole(f"cache_lens[{request}], which counts the new tokens too,", length, q.size(1))
        if (share := placement.rows_before(rank, length)) > k.size(1):
            raise ValueError(
                f"Rank {rank} holds {share} of request {request}'s {length} tokens at interleave={placement.run}, "
                f"but its cache has {k.size(1)} rows. spkit.shard_cache cuts a whole cache."
            )

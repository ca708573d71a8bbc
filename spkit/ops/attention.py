"""Sequence-parallel attention."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple
from warnings import warn

import torch
from torch import Tensor

from spkit.errors import whole
from spkit.layout.chips import Chip
from spkit.layout.cost import predict
from spkit.layout.padding import Layout, find_layout
from spkit.layout.plan import InnerSP
from spkit.layout.problem import Problem
from spkit.models import Geometry
from spkit.ops.arguments import keys_and_values, require_shards, with_positive_scale
from spkit.ops.executor import Executor, LocalAttention
from spkit.ops.groups import Group, chip_of, rank_and_size
from spkit.ops.inner import InnerExecutor
from spkit.ops.schedule import Schedule


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    *,
    seq_len: int | None = None,
    group: Group = None,
    causal: bool = False,
    scale: float | None = None,
    cu_seqlens: Sequence[int] | Tensor | None = None,
    window: int | None = None,
    strategy: str = "ulysses",
    order: str | Layout = "contiguous",
    head_ranks: int | None = None,
    local_attn: LocalAttention | None = None,
    key_ranks: int | None = None,
    v_dim: int | None = None,
    memory_limit: int | None = None,
) -> Tensor:
    """Attention over a sequence that is sharded across `group`. Every rank passes the same settings.

    q [batch, seq/P, H, d], k [batch, seq/P, K, d], v [batch, seq/P, K, dv] -> [batch, seq/P, H, dv]

    Args:
        seq_len: The true length. None means no padding, or a Layout's length. What
            pad rows hold never matters, and they come back as 0.
        cu_seqlens: Global bounds of packed documents, [0, ..., seq_len], without pad rows. They are read on the host,
            so a list or a CPU tensor saves a wait for the device.
        window: Token i sees token j only where |i - j| < window.
        strategy: "ulysses", "inner", "gather_kv", "hybrid", "ring", or "auto" for the fewest bytes at balanced work.
        order: How the shards were cut: "contiguous", "zigzag" or a `Layout`.
        head_ranks: How many ways "hybrid" or "ring" splits the heads. By default the best, and for a ring 1.
        local_attn: Your own kernel, for "ulysses" and "inner". It gets [batch, seq, heads, dim], real tokens only,
            with K/V heads that divide the query heads. It owns masks and scale, and has no trainable state.
        key_ranks: How many ways "hybrid" splits the keys.
        v_dim: With v=None, the values are k's first `v_dim` channels, as in MLA, and travel once.
        memory_limit: The bytes that a rank's buffers may take. "auto" turns to a ring where nothing else fits.
    """
    rank, world_size = rank_and_size(group)
    kv, v_dim = keys_and_values(k, v, v_dim)
    if seq_len is None:
        seq_len = order.seq_len if isinstance(order, Layout) else q.size(1) * world_size
    layout = find_layout(order, whole("seq_len", seq_len), world_size)
    if torch.compiler.is_compiling():
        from spkit.ops.compiled import as_custom_op, register  # which loads the compiler, and that takes seconds

        settings = (causal, scale, window, strategy, head_ranks, key_ranks, memory_limit)
        return as_custom_op(register(attention), q, kv, v_dim, layout, group, cu_seqlens, local_attn, *settings)

    require_shards(q, k, kv[-1])
    if local_attn:
        strategy = "ulysses" if strategy == "auto" else strategy
        if strategy in ("gather_kv", "hybrid", "ring"):
            raise ValueError(f'local_attn needs whole sequences, which "{strategy}" does not give. Use "ulysses".')
        if causal or any(setting is not None for setting in (scale, cu_seqlens, window)):
            warn(
                "local_attn owns masks and scale, so causal, scale, cu_seqlens and window do not reach it.",
                stacklevel=2,
            )
    if cu_seqlens is not None:
        cu_seqlens = tuple(cu_seqlens.tolist() if isinstance(cu_seqlens, Tensor) else cu_seqlens)
    tensors = _Tensors(q.shape, k.size(2), v_dim, v is None, q.dtype, q.device, type(q), chip_of(q.device.type))
    executor = _executor(
        tensors, rank, layout, bool(causal), cu_seqlens, window,
        strategy=strategy, head_ranks=head_ranks, key_ranks=key_ranks, memory_limit=memory_limit,
    )  # fmt: skip
    if local_attn:
        return executor.attend_by(partial(_run_own_kernel, local_attn), q, kv, group)
    q, scale = with_positive_scale(q, scale)
    return executor.attend(q, kv, scale, group)


class _Tensors(NamedTuple):
    q_shape: torch.Size
    kv_heads: int
    v_dim: int
    latent: bool
    dtype: torch.dtype
    device: torch.device
    kind: type  # indices made for fake tensors are of no use to real ones
    chip: Chip | None


@lru_cache(maxsize=16, typed=True)
def _executor(
    tensors: _Tensors,
    rank: int,
    layout: Layout,
    causal: bool,
    cu_seqlens: Sequence[int] | None,
    window: int | None,
    **choice: Any,
) -> Executor | InnerExecutor:
    """All that follows from the settings, worked out once for a model's layers."""
    batch, rows, heads, head_dim = tensors.q_shape
    layout.require_shard(rows, "q")
    geometry = Geometry(heads, tensors.kv_heads, head_dim, tensors.v_dim)
    problem = Problem.of(
        geometry, layout.seq_len, layout.world_size, dtype=tensors.dtype, batch=batch, causal=causal,
        cu_seqlens=cu_seqlens, window=window, order=layout, chip=tensors.chip, latent=tensors.latent,
    )  # fmt: skip
    strategy = predict(problem, **choice).strategy
    if isinstance(strategy, InnerSP):
        return InnerExecutor.of(problem, strategy, tensors.device)
    return Executor(Schedule(problem, strategy, rank, tensors.device))


def _run_own_kernel(kernel: LocalAttention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out = kernel(q.contiguous(), k.contiguous(), v.contiguous())
    shape = (*q.shape[:3], v.size(3))
    if not isinstance(out, Tensor) or out.shape != shape:
        got = list(out.shape) if isinstance(out, Tensor) else type(out).__name__
        raise ValueError(f"local_attn returned {got}, but must return [batch, seq, heads, dv], here {list(shape)}.")
    return out.to(q.dtype)  # under autocast, ranks with and without heads would otherwise send different dtypes

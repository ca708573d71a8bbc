"""Sequence-parallel attention."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any
from warnings import warn

import torch
from torch import Tensor

from spkit.layout.chips import dtype_name
from spkit.layout.cost import predict
from spkit.layout.errors import whole
from spkit.layout.models import Geometry
from spkit.layout.problem import Problem
from spkit.ops import inner
from spkit.ops.exchange import Exchange
from spkit.ops.kernel import attend, repeat_heads
from spkit.ops.opaque import opaque_call, register
from spkit.ops.transport import Group, chip_of, place

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    seq_len: int | None = None,
    group: Group = None,
    causal: bool = False,
    scale: float | None = None,
    cu_seqlens: Sequence[int] | Tensor | None = None,
    window: int | None = None,
    strategy: str = "ulysses",
    order: str = "contiguous",
    head_ranks: int | None = None,
    local_attn: Kernel | None = None,
) -> Tensor:
    """Attention over a sequence that is sharded across `group`. Every rank passes the same settings.

    q [batch, seq/P, H, d], k [batch, seq/P, K, d], v [batch, seq/P, K, dv] -> [batch, seq/P, H, dv]

    Args:
        seq_len: The true length. None means no padding. What pad rows hold never matters, and they come back as 0.
        cu_seqlens: Global bounds of packed documents, [0, ..., seq_len]. They are read on the host, so a list or a
            CPU tensor saves a wait for the device.
        window: Token i sees token j only where |i - j| < window.
        strategy: "ulysses", "inner", "gather_kv", "hybrid", or "auto" for the fewest bytes at balanced work.
        order: How the shards were cut, as in `Padding`.
        head_ranks: How many ways "hybrid" splits the heads. None takes the best.
        local_attn: Your own kernel, for "ulysses" and "inner". It gets [batch, seq, heads, dim], real tokens only,
            with K/V heads that divide the query heads. It owns masks and scale, and has no trainable state.
    """
    if torch.compiler.is_compiling():
        settings = (seq_len, causal, scale, window, strategy, order, head_ranks)
        return opaque_call(register(attention), q, k, v, group, cu_seqlens, local_attn, *settings)

    _check_tensors(q, k, v)
    if local_attn:
        strategy = "ulysses" if strategy == "auto" else strategy
        if strategy in ("gather_kv", "hybrid"):
            raise ValueError(f'local_attn needs whole sequences, which "{strategy}" does not give. Use "ulysses".')
        if causal or any(setting is not None for setting in (scale, cu_seqlens, window)):
            warn(
                "local_attn owns masks and scale, so causal, scale, cu_seqlens and window do not reach it.",
                stacklevel=2,
            )
    rank, world_size = place(group)
    if cu_seqlens is not None:
        cu_seqlens = tuple(cu_seqlens.tolist() if isinstance(cu_seqlens, Tensor) else cu_seqlens)
    problem, exchange = _prepare(
        (q.shape[1:], v.shape[2:], q.dtype, q.device, type(q), chip_of(q.device.type)),
        rank, world_size, q.size(1) * world_size if seq_len is None else whole("seq_len", seq_len),
        bool(causal), cu_seqlens, window, order, strategy, head_ranks,
    )  # fmt: skip

    def compute(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not q.size(1):  # nothing to do, but backward must still lead through the exchange
            return (q.sum() + k.sum() + v.sum()).expand(*q.shape[:3], v.size(3))
        if local_attn:
            return _run_own_kernel(local_attn, q, k, v)
        queries, keys = (exchange.queries.rows, exchange.keys.rows) if exchange else [(range(q.size(1)),)] * 2
        return attend(q, k, v, queries, keys, problem.mask, scale).to(q.dtype)

    if exchange:
        return exchange.collect(compute(*exchange.spread(q, k, v, group)), group)
    k, v = (repeat_heads(x, [q.size(2) // x.size(2)] * x.size(2)) for x in (k, v))
    out = compute(*(problem.padding.from_rank_order(inner.to_heads(x, group), dim=1) for x in (q, k, v)))
    return inner.to_tokens(problem.padding.to_rank_order(out, dim=1), q.size(2), group).contiguous()


@lru_cache(maxsize=16, typed=True)
def _prepare(
    tensors: tuple[Any, ...],
    rank: int,
    world_size: int,
    seq_len: int,
    causal: bool,
    cu_seqlens: Sequence[int] | None,
    window: int | None,
    order: str,
    strategy: str,
    head_ranks: int | None,
) -> tuple[Problem, Exchange | None]:
    """All that follows from the settings, worked out once for a model's layers. Inner SP has no exchange."""
    (rows, heads, head_dim), (kv_heads, v_dim), dtype, device, _, chip = tensors
    problem = Problem.of(
        Geometry(heads, kv_heads, head_dim, v_dim), seq_len, world_size,
        dtype=dtype, causal=causal, cu_seqlens=cu_seqlens, window=window, order=order, chip=chip,
    )  # fmt: skip
    problem.padding.require_shard(rows, "q")
    plan = predict(problem, strategy, head_ranks).plan or (predict(problem).plan if world_size == 1 else None)
    return problem, Exchange(plan, rank, problem.by_gather, device) if plan else None


def _run_own_kernel(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out = kernel(q.contiguous(), k.contiguous(), v.contiguous())
    shape = (*q.shape[:3], v.size(3))
    if not isinstance(out, Tensor) or out.shape != shape:
        got = list(out.shape) if isinstance(out, Tensor) else type(out).__name__
        raise ValueError(f"local_attn returned {got}, but must return [batch, seq, heads, dv], here {list(shape)}.")
    return out.to(q.dtype)  # under autocast, ranks with and without heads would otherwise send different dtypes


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not (
        q.ndim == k.ndim == v.ndim == 4
        and q.shape[:2] == k.shape[:2]
        and k.shape[:3] == v.shape[:3]
        and q.size(3) == k.size(3)
        and q.numel()
    ):
        raise ValueError(
            "q, k and v must be [batch, seq/P, H, d], [batch, seq/P, K, d] and [batch, seq/P, K, dv], none of them "
            f"empty, not {list(q.shape)}, {list(k.shape)} and {list(v.shape)}."
        )
    if not (q.dtype == k.dtype == v.dtype and q.device == k.device == v.device):
        found = ", ".join(f"{dtype_name(x.dtype)} on {x.device}" for x in (q, k, v))
        raise ValueError(f"q, k and v must share a dtype and a device, but are {found}.")

"""vLLM's `sp_*` helpers. Tokens lie along dimension 0."""

import torch
from torch import Tensor

from spkit.compat.context import current
from spkit.layout.padding import Padding
from spkit.ops.collectives import all_gather, reduce_scatter
from spkit.ops.groups import rank_and_size


def sp_shard(x: Tensor) -> Tensor:
    """Pad, and take this rank's rows."""
    return _padding_of(x).shard(x, rank_and_size(current().group)[0])


def sp_reduce_scatter(x: Tensor) -> Tensor:
    """Pad, sum over the ranks, and take this rank's rows."""
    x = _padding_of(x).pad(x)
    custom = _offer("custom_reduce_scatter", x)
    return reduce_scatter(x, group=current().group) if custom is None else custom


def sp_all_gather(x: Tensor) -> Tensor:
    """Join the shards, and keep the pad rows."""
    context = current()
    if context.padding:
        context.padding.require_shard(x.size(0))
    custom = _offer("custom_all_gather", x)
    return all_gather(x, x.size(0) * rank_and_size(context.group)[1], group=context.group) if custom is None else custom


def sp_padding_mask(is_padding: Tensor | None, hidden_states: Tensor) -> Tensor:
    """This rank's slice of a mask that is True on padding. `is_padding` marks rows that were padding already."""
    padding, rows = _padding_of(hidden_states), hidden_states.size(0)
    if is_padding is None:
        is_padding = torch.zeros(rows, dtype=torch.bool, device=hidden_states.device)
    padding.require_full(is_padding.size(0), "is_padding")
    if known := current().padding:  # gathered rows may have kept their padding
        is_padding = is_padding.bool() | known.is_padding()[:rows].to(is_padding.device)
    return padding.shard(is_padding.bool(), rank_and_size(current().group)[0], fill=True)


def _padding_of(x: Tensor) -> Padding:
    """For a whole sequence, with or without the pad rows that `sp_all_gather` keeps."""
    known = current().padding
    if known and x.size(0) != known.padded_len:
        known.require_full(x.size(0))
    return Padding(x.size(0), rank_and_size(current().group)[1])


def _offer(method: str, x: Tensor) -> Tensor | None:
    custom = getattr(current().device_communicator, method, None)
    return custom(x) if custom else None

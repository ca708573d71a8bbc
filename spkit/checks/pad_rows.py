"""What the pad rows of a module's inputs hold, so that code which reads them goes wrong, and no other code does."""

import torch
from torch import Tensor

from spkit.layout.padding import Layout
from spkit.oracle.runs import holds_whole_numbers

_UNIT = 1  # Values within ±1 may be probabilities or cosines, so their pad rows stay within it too.


def pad_rows_for(x: Tensor, other_draw: Tensor, layout: Layout, dim: int, fill: str) -> Tensor:
    """`fill` is "zeros", "tokens" of another draw, or "dirt". For ids, masks and targets, dirt is such tokens too."""
    chance = torch.Generator().manual_seed(0)
    source = other_draw if other_draw.shape == x.shape else x
    are_ids = x.numel() and holds_whole_numbers(source)
    if are_ids:  # or a common fill, such as -100, would be all that is tried
        source = source.detach().unique(dim=dim)
    picks = torch.randint(source.size(dim), (layout.pad_len,), generator=chance)
    if are_ids:
        picks[:1] = _one_that_counts(source.movedim(dim, 0), layout.shard_len)
    tokens = source.index_select(dim, picks)
    if fill == "zeros":
        return torch.zeros_like(tokens)
    real = x[~x.isnan()]  # NaN marks a missing target, and pad rows of it alone would be ignored like one
    if not real.numel() or x.is_complex() or x.dtype == torch.bool:
        return tokens
    if fill == "dirt" and x.requires_grad:
        return _beyond(real, tokens.shape, layout.shard_len, chance).to(x.dtype)
    return tokens.clamp(real.min(), real.max())  # an index must suit this draw's table


def gets_larger_pad_rows(x: Tensor) -> bool:
    """Than its real rows. One with a gradient does, unless it has reached the ±1 that it must stay within."""
    if not (x.requires_grad and x.is_floating_point() and x.numel()):
        return False
    return not _UNIT - torch.finfo(x.dtype).eps <= x.detach().abs().max() <= _UNIT


def _one_that_counts(tokens: Tensor, turn: int) -> int:
    """A token with the most entries above 0, as a mask that is on and a real label are. Zeros get their own run."""
    above_zero = (tokens.reshape(len(tokens), -1).double() > 0).sum(1)
    best = (above_zero == above_zero.max()).nonzero()
    return int(best[turn % len(best)])


def _beyond(real: Tensor, shape: torch.Size, first_turn: int, chance: torch.Generator) -> Tensor:
    """Above and below the real values by turns. `first_turn` changes with the length, so a lone value takes turns too.

    A weight's gradient multiplies pad rows by 0, so they must not be large enough to overflow, or out of range.
    """
    largest = real.abs().where(real.abs() < torch.finfo(real.dtype).max / 2, 1).max()  # but for a mask's
    above = largest * (1 + torch.rand(shape, generator=chance))
    if largest <= _UNIT:
        above = above.minimum((largest + _UNIT) / 2)
    below = -above if real.min() < 0 else real.min() / 2
    turns = torch.arange(shape.numel()).view(shape) + first_turn
    return above.where(turns % 2 == 0, below)

"""The ways in which the ranks' pieces of a tensor may make up the unsharded one, as far as their shapes tell."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from spkit.layout.padding import Layout

TOKENS, _FLAT, _FEATURES = "a shard of the tokens", "a shard of the flattened tokens", "a slice of the features"
REORDERED, ON_OTHER_RANKS, PARTIAL_SUMS = "in another order", "on other ranks", "partial sums"


class Arrangement(NamedTuple):
    words: tuple[str, ...]
    wholes: list[Tensor]  # each must equal the unsharded tensor


def arrangements(
    pieces: list[Tensor], right: Tensor, layout: Layout, is_repeated: bool = False
) -> Iterator[Arrangement]:
    """`pieces` are by rank, and `right` is the unsharded tensor. A step that `is_repeated` may be shared equally."""
    if any(piece.ndim != right.ndim for piece in pieces):
        return
    found = [Arrangement((), pieces)]
    for dim in range(right.ndim):
        found = [further for arrangement in found for further in _along(dim, arrangement, right, layout)]
    for words, wholes in found:
        if len(wholes) == 1:
            yield Arrangement(words, wholes)
        else:
            yield Arrangement((*words, "a copy on each rank"), wholes)
            # Copies that happen to be 1/P of the right value are no partial sums. But single numbers may round alike.
            if is_repeated or right.ndim == 0 or not all(x.equal(wholes[0]) for x in wholes):
                yield Arrangement((*words, PARTIAL_SUMS), [torch.stack(wholes).double().sum(0)])
    for words, wholes in found:  # as a fused projection's are, when each rank takes its heads of q, k and v
        for dim in range(right.ndim):
            if words[-1:] == (_FEATURES,) and pieces[0].size(dim) != right.size(dim) != layout.seq_len:
                ranked = torch.empty_like(wholes[0]).scatter_(dim, right.argsort(dim), wholes[0].sort(dim).values)
                yield Arrangement((*words, REORDERED), [ranked])
                if moved := _slices_moved(wholes[0], right, dim, len(pieces)):
                    yield Arrangement((*words, ON_OTHER_RANKS), [torch.cat(moved, dim)])


def _slices_moved(joined: Tensor, right: Tensor, dim: int, ranks: int) -> list[Tensor]:
    """For each rank's right slice, the one that comes nearest to it on any rank."""
    if right.size(dim) % ranks:
        return []
    slices = joined.chunk(ranks, dim)
    return [min(slices, key=lambda x: float((x - its).abs().sum())) for its in right.chunk(ranks, dim)]


def _along(dim: int, arrangement: Arrangement, right: Tensor, layout: Layout) -> Iterator[Arrangement]:
    """The ways of bringing one dimension to its unsharded size."""
    words, pieces = arrangement
    size, sizes = right.size(dim), {piece.size(dim) for piece in pieces}
    if sizes == {size}:
        yield arrangement
    if size == layout.seq_len and sizes == {layout.padded_len}:
        if layout.pad_len:
            yield Arrangement((*words, "all tokens, padded"), [piece.narrow(dim, 0, size) for piece in pieces])
        if layout.order != "contiguous":
            yield Arrangement((*words, "all tokens, in rank order"), [layout.from_rank_order(x, dim) for x in pieces])
    others = {piece.shape[:dim] + piece.shape[dim + 1 :] for piece in pieces}
    if len(pieces) > 1 and len(others) == 1:
        joined = torch.cat(pieces, dim)
        may_be_tokens = size == layout.seq_len and sizes == {layout.shard_len}
        if may_be_tokens:
            yield Arrangement((*words, TOKENS), [layout.from_rank_order(joined, dim)])
        must_be_tokens = may_be_tokens and right.shape.count(size) == 1  # or a contiguous shard would pass under zigzag
        if joined.size(dim) == size and not must_be_tokens:
            yield Arrangement((*words, _FEATURES), [joined])
        batch = size // layout.seq_len
        is_cut = layout.shard_len != layout.seq_len
        if is_cut and batch > 1 and size == batch * layout.seq_len and sizes == {batch * layout.shard_len}:
            yield from (Arrangement((*words, _FLAT), [x]) for x in _joined_flat(pieces, dim, batch, layout))


def _joined_flat(pieces: list[Tensor], dim: int, batch: int, layout: Layout) -> Iterator[Tensor]:
    """Where `dim` holds [batch, tokens] or [tokens, batch] as one, as a router's input does."""
    for shape, of_tokens in (((batch, -1), dim + 1), ((-1, batch), dim)):
        joined = torch.cat([piece.unflatten(dim, shape) for piece in pieces], of_tokens)
        yield layout.from_rank_order(joined, of_tokens).flatten(dim, dim + 1)

"""The ways in which the ranks' tensors may make up an unsharded one.

Inside a sharded module nobody says whether a tensor is a shard, a slice of the features, a partial sum or a copy. So
every reading that the shapes allow is offered, and the values decide. This only locates a fault: it passes nothing.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from spkit.layout.padding import Layout


class Reading(NamedTuple):
    words: tuple[str, ...]
    wholes: list[Tensor]  # each must equal the unsharded tensor


def readings(pieces: list[Tensor], right: Tensor, layout: Layout) -> Iterator[Reading]:
    """`pieces` are by rank, and `right` is the unsharded tensor."""
    if any(piece.ndim != right.ndim for piece in pieces):
        return
    found = [Reading((), pieces)]
    for dim in range(right.ndim):
        found = [further for reading in found for further in _along(dim, reading, right, layout)]
    for words, wholes in found:
        if len(wholes) == 1:
            yield Reading(words, wholes)
        else:
            yield Reading((*words, "a copy on each rank"), wholes)
            if not wholes[0].equal(wholes[-1]):  # copies that happen to be 1/P of the right value are no partial sums
                yield Reading((*words, "partial sums"), [torch.stack(wholes).double().sum(0)])
    for words, wholes in found:  # as a fused projection's are, when each rank takes its heads of q, k and v
        for dim in range(right.ndim):
            if words[-1:] == (_FEATURES,) and pieces[0].size(dim) != right.size(dim) != layout.seq_len:
                ranked = torch.empty_like(wholes[0]).scatter_(dim, right.argsort(dim), wholes[0].sort(dim).values)
                yield Reading((*words, "in another order"), [ranked])


_FEATURES = "a slice of the features"


def _along(dim: int, reading: Reading, right: Tensor, layout: Layout) -> Iterator[Reading]:
    """The ways of bringing one dimension to its unsharded size."""
    words, pieces = reading
    size, sizes = right.size(dim), {piece.size(dim) for piece in pieces}
    if sizes == {size}:
        yield reading
    if size == layout.seq_len and sizes == {layout.padded_len}:
        if layout.pad_len:
            yield Reading((*words, "all tokens, padded"), [piece.narrow(dim, 0, size) for piece in pieces])
        if layout.order != "contiguous":
            yield Reading((*words, "all tokens, in rank order"), [layout.from_rank_order(x, dim) for x in pieces])
    others = {piece.shape[:dim] + piece.shape[dim + 1 :] for piece in pieces}
    if len(pieces) > 1 and len(others) == 1:
        joined = torch.cat(pieces, dim)
        if size == layout.seq_len and sizes == {layout.shard_len}:
            yield Reading((*words, "a shard of the tokens"), [layout.from_rank_order(joined, dim)])
        if joined.size(dim) == size:
            yield Reading((*words, _FEATURES), [joined])

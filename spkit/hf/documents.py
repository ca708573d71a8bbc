"""Where the documents of a batch start, by each of transformers' ways of saying so."""

import torch
from torch import Tensor

from spkit.hf.refusals import refuse


def document_starts(
    real: Tensor,
    position_ids: Tensor | None,
    seq_idx: Tensor | None,
    cu_seq_lens_q: Tensor | None,
    cu_seq_lens_k: Tensor | None,
) -> Tensor:
    """True at each document's first token, among the real tokens of all rows."""
    rows = real.nonzero()[:, 0]
    starts = _changes(rows)
    stated = {}
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        stated["cu_seq_lens_q"] = starts | _at_bounds(cu_seq_lens_q, cu_seq_lens_k, starts)
    if seq_idx is not None:
        stated["seq_idx"] = starts | _changes(seq_idx[real])
    if position_ids is not None:
        positions = position_ids[real]
        # A position may repeat within a document, as an image's do. The lowest repeats after a document of one token.
        starts[1:] |= (positions.diff() < 0) | (positions[1:] == positions.min())
    if not stated:
        return starts

    (name, bounds), *others = stated.items()
    disagreeing = {"position_ids": starts & ~bounds} | {other: found != bounds for other, found in others}
    for other, differs in disagreeing.items():
        if differs.any():
            raise ValueError(
                f"{name} and {other} disagree on whether token {int(differs.nonzero()[0])} starts a document."
            )
    return bounds


def _changes(x: Tensor) -> Tensor:
    return x.diff(prepend=x[:1] - 1) != 0


def _at_bounds(of_queries: Tensor | None, of_keys: Tensor | None, like: Tensor) -> Tensor:
    if of_queries is None or of_keys is None:
        raise ValueError("Pass both cu_seq_lens_q and cu_seq_lens_k, as transformers needs, or neither.")
    bounds, of_keys = (torch.as_tensor(x, device=like.device) for x in (of_queries, of_keys))
    if bounds.tolist() != of_keys.tolist():
        refuse("cu_seq_lens_k that differ from cu_seq_lens_q")
    is_list = bounds.ndim == 1 and len(bounds) > 1 and not bounds.is_floating_point()
    if not is_list or bounds[0] != 0 or bounds[-1] != len(like) or (bounds.diff() < 0).any():
        raise ValueError(
            f"cu_seq_lens_q must be whole numbers that rise from 0 to {len(like)}, the count of real tokens."
        )
    return torch.isin(torch.arange(len(like), device=like.device), bounds)

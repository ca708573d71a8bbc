"""A batch's tokens, positions and labels, sharded so that a training step equals the unsharded one."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from spkit.hf.gradients import Gathered, Total, plain
from spkit.hf.registry import StandIn, refuse, refuse_unknown
from spkit.layout.mask import Mask
from spkit.layout.padding import Layout, find_layout
from spkit.ops.collectives import all_gather
from spkit.ops.groups import Group, rank_and_size, sum_dtype

IGNORE = -100

Numbering = Callable[[Tensor, Tensor, int], Tensor]  # of the ids, which of them are real, and the pad token's id


@dataclass(frozen=True, eq=False)
class Packing:
    """A batch's real tokens, packed into one row and laid on the ranks. Attention gets it as a keyword of forward."""

    padding: Layout
    cu_seqlens: tuple[int, ...]
    group: Group
    input_ids: Tensor  # the caller's
    real: Tensor  # [batch, seq], True where the caller's batch has a real token
    has_holes: bool  # some row's mask has a gap, so distances within it are not those of the packed row
    has_only_type_0: bool  # it came with token_type_ids, all of them 0
    has_positions: bool  # it came with position_ids

    def shard(self, x: Tensor, fill: float = 0) -> Tensor:
        return self.padding.shard(plain(x)[self.real], rank_and_size(self.group)[0], fill=fill)[None]


@dataclass(frozen=True)
class Batch:
    """One rank's part of a batch. The real tokens of all rows are packed into one row, so tensors are [1, tokens/P]."""

    inputs: dict[str, Any]  # for model(**batch.inputs)
    labels: Tensor  # the next token of each, or -100
    label_count: int  # over all ranks
    layout: Packing
    real: Tensor  # [batch, seq], True where the caller's batch has a real token
    loss_weights: Tensor | None  # of each label
    total_weight: float  # of all ranks' counted labels, which is what `mean` divides by

    def loss(self, logits: Tensor) -> Tensor:
        """Next-token cross-entropy, as the mean over all ranks' counted tokens."""
        _require_tensor("logits", logits, "model(**batch.inputs).logits")
        logits = logits.flatten(0, -2).to(sum_dtype(logits.dtype))
        return self.mean(cross_entropy(logits, self.labels.flatten(), ignore_index=IGNORE, reduction="none"))

    def mean(self, token_losses: Tensor) -> Tensor:
        """The mean over all counted tokens. Every rank reads that value, but backpropagates only its own share."""
        counted = self.labels.view_as(token_losses) != IGNORE
        losses = token_losses.where(counted, 0).to(sum_dtype(token_losses.dtype))
        if self.loss_weights is not None:
            losses = losses * self.loss_weights.view_as(losses).to(losses.dtype)
        return Total.apply(losses.sum() / (self.total_weight or 1), self.layout.group)

    def shard(self, x: Tensor, fill: float = 0) -> Tensor:
        """[batch, seq, ...] -> [1, tokens/P, ...]: this rank's part of anything that has a value for each token."""
        _require_tensor("x", x, "one with a value for each token")
        if x.shape[:2] != self.real.shape:
            raise ValueError(f"x is {list(x.shape)}, and must start as input_ids does, {list(self.real.shape)}.")
        return self.layout.shard(x, fill)

    def gather(self, x: Tensor) -> Tensor:
        """[1, tokens/P, ...] -> [batch, seq, ...], laid out as the caller's batch, with zeros where that was masked.

        A loss that every rank then computes whole gives the unsharded gradients, after `sum_gradients`.
        """
        layout = self.layout
        tokens = all_gather(x[0], layout.padding.seq_len, group=layout.group, order=layout.padding.order)
        whole = tokens.new_zeros((*self.real.shape, *x.shape[2:])).index_put((self.real,), tokens)
        return Gathered.of(whole, layout.group)


def shard_batch(
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    labels: Tensor | None = None,
    loss_weights: Tensor | None = None,
    position_ids: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    shift_labels: bool = True,
    group: Group = None,
    order: str | Layout = "contiguous",
    **others: Any,
) -> Batch:
    """Every rank passes the same whole batch, [batch, seq], and gets its own part.

    `attention_mask` is 0 on a row's padding, on either side. `position_ids` that fall back start a new packed
    document, as do `seq_idx` and `cu_seq_lens_q`. `labels`, by default the inputs, are shifted here with their
    `loss_weights`, before sharding, so none is lost at a shard's edge; a document's last token has none. For labels
    that belong to their own token, pass `shift_labels=False`. `order` is a name, with "balanced" evening out causal
    work, or a `Layout` of the real tokens of all rows.
    """
    refuse_unknown(others, (), "shard_batch")
    _require_tensor("input_ids", input_ids, 'tokenizer(text, return_tensors="pt").input_ids')
    if input_ids.ndim != 2 or not input_ids.numel():
        raise ValueError(f"input_ids must be [batch, seq] and not empty, not {list(input_ids.shape)}.")
    if isinstance(position_ids, Tensor) and position_ids.shape in ((input_ids.size(1),), (1, input_ids.size(1))):
        position_ids = position_ids.expand_as(input_ids)
    _require_like(
        input_ids, attention_mask=attention_mask, labels=labels, loss_weights=loss_weights, position_ids=position_ids,
        token_type_ids=token_type_ids, seq_idx=seq_idx,
    )  # fmt: skip
    _require_values(attention_mask, loss_weights, shift_labels)
    real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()

    starts = _document_starts(real, position_ids, seq_idx, cu_seq_lens_q, cu_seq_lens_k)
    bounds = (*starts.nonzero()[:, 0].tolist(), len(starts))
    _require_longest(bounds, max_length_q=max_length_q, max_length_k=max_length_k)
    continues = real.masked_scatter(real, ~starts)  # the document of the real token before it
    follows = continues & real.roll(1, 1)  # and with no gap between them

    labels = (input_ids if labels is None else labels).long()
    if shift_labels:
        labels = labels.where(follows, IGNORE).roll(-1, 1)
        loss_weights = None if loss_weights is None else loss_weights.roll(-1, 1)
    counted = real & (labels != IGNORE)

    packing = Packing(
        find_layout(order, len(starts), rank_and_size(group)[1], Mask.of(len(starts), causal=True, cu_seqlens=bounds)),
        bounds,
        group,
        input_ids,
        real,
        has_holes=bool((continues != follows).any()),
        has_only_type_0=token_type_ids is not None and not token_type_ids[real].any(),
        has_positions=position_ids is not None,
    )
    position_ids = by_column(input_ids, real, 0) if position_ids is None else position_ids
    columns = {"input_ids": input_ids, "position_ids": position_ids, "token_type_ids": token_type_ids}
    # Pad rows get position 0: running on from S could pass the model's last position.
    inputs = {name: packing.shard(x) for name, x in columns.items() if x is not None}
    return Batch(
        {**inputs, "attention_mask": StandIn(), "use_cache": False, "spkit_layout": packing},
        packing.shard(labels, fill=IGNORE),
        int(counted.sum()),
        packing,
        real,
        None if loss_weights is None else packing.shard(loss_weights.where(counted, 0)),
        float(counted.sum() if loss_weights is None else loss_weights[counted].cpu().double().sum()),
    )


def _require_tensor(name: str, x: object, example: str) -> None:
    if not isinstance(x, Tensor):
        raise ValueError(f"{name} must be a tensor, such as {example}, not a {type(x).__name__}.")


def _require_like(input_ids: Tensor, **columns: Tensor | None) -> None:
    for name, x in columns.items():
        if x is not None:
            _require_tensor(name, x, "input_ids is")
            if x.shape != input_ids.shape:
                raise ValueError(f"{name} is {list(x.shape)}, and must match input_ids, {list(input_ids.shape)}.")


def _require_values(attention_mask: Tensor | None, loss_weights: Tensor | None, shift_labels: object) -> None:
    if attention_mask is not None and ((attention_mask != 0) & (attention_mask != 1)).any():
        raise ValueError("attention_mask must hold only 0 and 1. Mark packed documents by position_ids that restart.")
    if attention_mask is not None and not attention_mask.any():
        raise ValueError("The batch has no real token.")
    if loss_weights is not None and not (loss_weights.isfinite() & (loss_weights >= 0)).all():
        raise ValueError("loss_weights must be finite and at least 0. For signed ones, multiply by batch.shard(x).")
    if isinstance(shift_labels, Tensor):  # which is what transformers means by that name
        raise ValueError("shift_labels is True or False. Pass labels that are shifted already as labels, with False.")


def _require_longest(bounds: tuple[int, ...], **stated: int | None) -> None:
    longest = max(stop - start for start, stop in pairwise(bounds))
    for name, length in stated.items():
        if length is not None and length < longest:
            raise ValueError(f"{name} is {length}, but the longest document has {longest} tokens.")


def _document_starts(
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


# The ways in which models number the tokens of a batch that comes without position_ids.


def by_column(input_ids: Tensor, real: Tensor, pad_id: int) -> Tensor:
    """Most models, whatever the mask says."""
    return torch.arange(input_ids.size(1), device=input_ids.device).expand_as(input_ids)


def by_mask(input_ids: Tensor, real: Tensor, pad_id: int) -> Tensor:
    """As OPT does: padding is not counted."""
    return (real.cumsum(1) - 1).clamp(min=0)


def after_pad_id(input_ids: Tensor, real: Tensor, pad_id: int) -> Tensor:
    """As RoBERTa does: pad tokens are not counted, and the others start after the pad token's id."""
    counted = input_ids != pad_id
    return counted.cumsum(1) * counted + pad_id


NUMBERINGS = (by_column, by_mask, after_pad_id)

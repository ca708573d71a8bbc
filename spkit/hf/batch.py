"""A batch's tokens, positions and labels, sharded so that a training step equals the unsharded one."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import cross_entropy

from spkit.layout.padding import Padding
from spkit.ops.collectives import all_gather, all_reduce
from spkit.ops.transport import Group, place, sum_dtype

IGNORE = -100


class NotParallelized(ValueError, AttributeError):
    """An AttributeError too, so that `hasattr` on a `StandIn` is just false."""


@dataclass(frozen=True)
class StandIn:
    """Goes where transformers expects a mask. Any attention but spkit's would see one shard, and trips over this."""

    window: int | None = None  # some models give their window to the mask, and not to the attention call

    def _trip(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotParallelized(
            "A shard reached a model that is not parallelized, so it would attend within that shard only. Run both "
            "forward and backward inside `with spkit.hf.parallelize(model):`."
        )

    __getattr__ = __getitem__ = _trip
    __torch_function__ = classmethod(_trip)  # type: ignore[var-annotated]


@dataclass(frozen=True)
class Layout:
    """What the attention layers need to know. It reaches them as a keyword of the model's forward."""

    padding: Padding
    cu_seqlens: tuple[int, ...]
    group: Group
    has_holes: bool = False  # some row's mask has a gap, so distances within it are not those of the packed row


@dataclass(frozen=True)
class Batch:
    """One rank's part of a batch. The real tokens of all rows are packed into one row, so tensors are [1, tokens/P]."""

    inputs: dict[str, Any]  # for model(**batch.inputs)
    labels: Tensor  # the next token of each, or -100
    label_count: int  # over all ranks
    layout: Layout
    real: Tensor  # [batch, seq], True where the caller's batch has a real token

    def loss(self, logits: Tensor) -> Tensor:
        """Next-token cross-entropy, as the mean over all ranks' counted tokens."""
        _require_tensor("logits", logits, "model(**batch.inputs).logits")
        logits = logits.flatten(0, -2).to(sum_dtype(logits.dtype))
        return self.mean(cross_entropy(logits, self.labels.flatten(), ignore_index=IGNORE, reduction="none"))

    def mean(self, token_losses: Tensor) -> Tensor:
        """The mean over all counted tokens. Every rank reads that value, but backpropagates only its own share."""
        counted = self.labels.view_as(token_losses) != IGNORE
        share = token_losses.where(counted, 0).sum(dtype=sum_dtype(token_losses.dtype)) / max(self.label_count, 1)
        return all_reduce(share.detach(), group=self.layout.group) + (share - share.detach())

    def gather(self, x: Tensor) -> Tensor:
        """[1, tokens/P, ...] -> [batch, seq, ...], laid out as the caller's batch, with zeros where that was masked."""
        padding = self.layout.padding
        tokens = all_gather(x[0], padding.seq_len, group=self.layout.group, order=padding.order)
        return tokens.new_zeros((*self.real.shape, *x.shape[2:])).index_put((self.real,), tokens)


def shard_batch(
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    labels: Tensor | None = None,
    position_ids: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    shift_labels: bool = True,
    group: Group = None,
    order: str = "contiguous",
) -> Batch:
    """Every rank passes the same whole batch, [batch, seq], and gets its own part.

    `attention_mask` is 0 on a row's padding, on either side. `position_ids` that fall back start a new packed
    document. `labels`, by default the inputs, are shifted here, before sharding, so none is lost at a shard's edge; a
    document's last token has none. For labels that belong to their own token, pass `shift_labels=False`.
    """
    _require_tensor("input_ids", input_ids, 'tokenizer(text, return_tensors="pt").input_ids')
    if input_ids.ndim != 2:
        raise ValueError(f"input_ids must be [batch, seq], not {list(input_ids.shape)}.")
    if position_ids is None:
        position_ids = torch.arange(input_ids.size(1), device=input_ids.device)
    if position_ids.shape in ((input_ids.size(1),), (1, input_ids.size(1))):
        position_ids = position_ids.expand_as(input_ids)
    labels = input_ids if labels is None else labels
    columns = {"input_ids": input_ids, "position_ids": position_ids, "token_type_ids": token_type_ids}
    for name, x in {**columns, "attention_mask": attention_mask, "labels": labels}.items():
        if x is not None and x.shape != input_ids.shape:
            raise ValueError(f"{name} is {list(x.shape)}, and must match input_ids, {list(input_ids.shape)}.")
    if attention_mask is not None and ((attention_mask != 0) & (attention_mask != 1)).any():
        raise ValueError("attention_mask must hold only 0 and 1. Mark packed documents by position_ids that restart.")
    real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
    if not real.any():
        raise ValueError("The batch has no real token.")

    (row, column), positions, targets = real.nonzero().unbind(1), position_ids[real], labels[real]
    same_document = (row.diff() == 0) & (positions.diff() > 0)  # as the token before
    bounds = (0, *((~same_document).nonzero()[:, 0] + 1).tolist(), len(row))
    adjacent = same_document & (column.diff() == 1)
    if shift_labels:
        targets = torch.cat([targets[1:].where(adjacent, IGNORE), targets.new_tensor([IGNORE])])

    rank, world_size = place(group)
    padding = Padding(len(row), world_size, order)
    layout = Layout(padding, bounds, group, has_holes=bool((same_document != adjacent).any()))
    # Pad rows get position 0: running on from S could pass the model's last position.
    inputs = {name: padding.shard(x[real], rank)[None] for name, x in columns.items() if x is not None}
    return Batch(
        {**inputs, "attention_mask": StandIn(), "use_cache": False, "spkit_layout": layout},
        padding.shard(targets, rank, fill=IGNORE)[None],
        int((targets != IGNORE).sum()),
        layout,
        real,
    )


def _require_tensor(name: str, x: object, example: str) -> None:
    if not isinstance(x, Tensor):
        raise ValueError(f"{name} must be a tensor, such as {example}, not a {type(x).__name__}.")


def sum_gradients(model: torch.nn.Module, group: Group = None) -> None:
    """Add up the ranks' parameter gradients, in place. Call it once, before the optimizer's step."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if place(group)[1] == 1 or not parameters:
        return
    # An expert may get tokens on some ranks only, and all must still make the same calls.
    used = torch.tensor([float(p.grad is not None) for p in parameters], device=parameters[0].device)
    dist.all_reduce(used, group=group)
    for parameter, anywhere in zip(parameters, used.tolist()):
        if anywhere:
            mine = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = all_reduce(mine.to(sum_dtype(mine.dtype)), group=group).to(mine.dtype)

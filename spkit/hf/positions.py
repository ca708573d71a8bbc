"""The ways in which models number the tokens of a batch that comes without position_ids."""

from collections.abc import Callable

import torch
from torch import Tensor

Numbering = Callable[[Tensor, Tensor, int], Tensor]  # of the ids, which of them are real, and the pad token's id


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

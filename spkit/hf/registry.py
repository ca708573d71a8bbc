"""What spkit puts in transformers' registries: an attention that takes shards, and a stand-in for its mask."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from spkit.hf.refusals import OF_ATTENTION, OF_MASK, refuse, refuse_unknown
from spkit.ops.attention import attention

NAME = "spkit"


class NotParallelized(ValueError, AttributeError):
    """An AttributeError too, so that `hasattr` on a `StandIn` is just false."""


@dataclass(frozen=True)
class StandIn:
    """Goes where transformers expects a mask. Any attention but spkit's would see one shard, and trips over this."""

    window: int | None = None  # some models give their window to the mask, and not to the attention call
    allows: Callable[..., Tensor] | None = None  # transformers' own rule, of (batch, head, query, key)

    def _trip(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotParallelized(
            "A shard reached a model that is not parallelized, so it would attend within that shard only. Run both "
            "forward and backward inside `with spkit.hf.parallelize(model):`."
        )

    __getattr__ = __getitem__ = _trip
    __torch_function__ = classmethod(_trip)  # type: ignore[var-annotated]


def describe_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **kwargs: Any) -> StandIn:
    refuse_unknown(kwargs, OF_MASK, "the mask")
    return StandIn(local_size, mask_function)


def mask_of(module: Any, mask: Any, is_causal: bool | None, others: dict[str, Any]) -> tuple[bool, int | None]:
    """Whether an attention call is causal, and its window in spkit's terms. It is refused if it asks for more."""
    if not isinstance(mask, StandIn | None):
        refuse(f"the mask that {type(module).__name__} builds for itself")
    refuse_unknown(others, OF_ATTENTION, f"{type(module).__name__}'s attention call")
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if mask is None or not mask.window:
        return causal, None
    return causal, mask.window if causal else mask.window + 1  # transformers' two-sided window includes its bound


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """[batch, heads, seq/P, dim] -> [batch, seq/P, heads, dim]"""
    if "spkit_options" not in kwargs:
        refuse("calling a part of the model alone, other than its base_model, or another model with the same config")
    packing, options = kwargs["spkit_layout"], kwargs["spkit_options"]
    if dropout:
        refuse(f"attention dropout, here {dropout}. Set it to 0 in the config, or call model.eval()")
    causal, window = mask_of(module, attention_mask, is_causal, kwargs)
    out = attention(
        # Under autocast, rotary embeddings leave the queries and keys wider than the values.
        *(x.transpose(1, 2).to(value.dtype) for x in (query, key, value)),
        seq_len=packing.padding.seq_len,
        group=packing.group,
        order=packing.padding.order,
        cu_seqlens=packing.cu_seqlens,
        causal=causal,
        scale=scaling,
        window=window,
        **options,
    )
    return out, None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, describe_mask)

"""What spkit puts in transformers' registries: an attention that takes shards, and a stand-in for its mask.

Each takes only the settings and arguments that it knows to be safe on a shard, and refuses any other by its name.
"""

import re
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from spkit.errors import Unsupported
from spkit.ops.attention import attention

NAME = "spkit"

# These take effect only on long inputs, or on some calls, so a probe of a few tokens would miss them.
_SETTINGS = {
    "attn_logit_softcapping": "attention soft-capping",
    "attention_chunk_size": "chunked attention",
    "attn_temperature_tuning": "attention temperature tuning, which would count positions within each shard",
    "is_encoder_decoder": "cross-attention",
    "add_cross_attention": "cross-attention",
    "alibi": "ALiBi position bias",
    "output_router_logits": "the router's balancing loss, which is taken over a shard's tokens only",
    "alora_invocation_tokens": "an adapter that starts at certain tokens, which it would look for in each shard",
}

OF_FORWARD = {
    *("input_ids", "inputs_embeds", "position_ids", "token_type_ids"),  # shards
    *("is_causal", "num_items_in_batch", "output_hidden_states", "return_dict", "spkit_layout"),
}
# A model hands its forward's keywords on to its attention. The window is taken from the mask, as sdpa takes it.
OF_ATTENTION = OF_FORWARD | {"cache_position", "deterministic", "sliding_window", "spkit_options"}
OF_MASK = {
    *("batch_size", "q_length", "kv_length", "q_offset", "kv_offset", "cache_position", "attention_mask"),
    *("allow_is_causal_skip", "allow_is_bidirectional_skip", "config", "device", "dtype"),
}

# Why not, where there is more to say than the name. These are harmless when they are False or 0.
_REASONS = {
    **dict.fromkeys(("cache", "past_key_values", "use_cache"), "generation with a KV cache"),
    **dict.fromkeys(
        ("attention_mask", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
        "a mask or documents' bounds passed to the model. Pass them to shard_batch",
    ),
    "labels": "labels passed to the model, which would shift them within each shard. Use batch.loss(logits)",
    "logits_to_keep": "keeping only the last logits, which would count within each shard",
    "output_attentions": "returning attention weights",
    "output_router_logits": _SETTINGS["output_router_logits"],
    "position_bias": "position bias",
    "s_aux": "attention sinks",
    "softcap": _SETTINGS["attn_logit_softcapping"],
    "use_vmap": "a model's own mask function",
}


def refuse(what: str) -> NoReturn:
    raise Unsupported(f"spkit.hf does not support {what}.")


def _is_set(value: Any) -> bool:
    return value is not None and not (isinstance(value, int) and not value)


def refuse_unknown(arguments: Mapping[str, Any], known: Collection[str], whose: str) -> None:
    given = [name for name, value in arguments.items() if name not in known and value is not None]
    for name in given:
        if name in _REASONS and _is_set(arguments[name]):
            refuse(f"{_REASONS[name]} (the argument {name} of {whose})")
    if unknown := [name for name in given if name not in _REASONS]:
        refuse(f"the argument {', '.join(unknown)} of {whose}, which it does not know to be safe on a shard")


def refuse_by_config(model: Any) -> None:
    config, name = model.config.get_text_config(), type(model).__name__
    configs = [config, model.config, *getattr(model, "peft_config", {}).values()]
    for setting, what in _SETTINGS.items():
        if any(_is_set(getattr(each, setting, None)) for each in configs):
            refuse(f"{what} ({setting} in {name}'s config)")
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention", "mlp", "moe"}:
        kinds = ", ".join(sorted(other))
        refuse(f"{name}'s {kinds} layers, which mix tokens outside attention, or attend in a way of their own")
    if rope := re.search("dynamic|longrope", str(getattr(config, "rope_parameters", ""))):
        refuse(f"{rope[0]} rotary scaling, which would go by each shard's last position")
    if not hasattr(config, "vocab_size"):
        refuse(f"{name}, which does not take token ids")
    if not model._can_set_attn_implementation():
        refuse(f"{name}: it mixes tokens outside attention, or does not use transformers' attention registry")


def warn_of_a_custom_attention(model: Any) -> None:
    """It is no refusal, since such a function is often only another kernel for the same attention."""
    name = model.config.get_text_config()._attn_implementation
    functions = [
        registry[name] for registry in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS) if name in registry
    ]
    if any(not getattr(each, "__globals__", {}).get("__name__", "").startswith("transformers.") for each in functions):
        warnings.warn(
            f"The attention or mask registered as {name!r} is not transformers' own, and spkit puts plain softmax "
            "attention in its place. See with spkit.hf.check whether the results stay the same.",
            stacklevel=3,
        )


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

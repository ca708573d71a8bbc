"""The settings and arguments that spkit knows. An argument that is not known to be safe is refused by its name."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from spkit.layout.errors import Unsupported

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
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        refuse(f"layers that mix tokens outside attention, such as {name}'s {', '.join(sorted(other))}")
    if rope := re.search("dynamic|longrope", str(getattr(config, "rope_parameters", ""))):
        refuse(f"{rope[0]} rotary scaling, which would go by each shard's last position")
    if not hasattr(config, "vocab_size"):
        refuse(f"{name}, which does not take token ids")
    if not model._can_set_attn_implementation():
        refuse(f"{name}: it mixes tokens outside attention, or does not use transformers' attention registry")

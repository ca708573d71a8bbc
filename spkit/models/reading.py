"""From a config to a model's layers."""

import re
from typing import Any

from spkit.errors import MAX_LAYERS
from spkit.models.config import Config
from spkit.models.gaps import with_gaps
from spkit.models.layers import Attention, Geometry, Layer, Mlp, Model, OtherMixer, Weights

_KINDS = {
    spelling: kind
    for kind, spellings in {
        "full": "full_attention attention indexed_attention deepseek_sparse_attention *",
        "windowed": "sliding_attention",
        "chunked": "chunked_attention",
        "recurrent": "linear_attention mamba M",
        "convolution": "conv",
        "mlp": "mlp -",
        "experts": "moe E",
    }.items()
    for spelling in spellings.split()
}


def read_model(config: Config, name: str) -> Model:
    listed = config.get("layer_types", [])
    if not isinstance(listed, list | str):
        raise ValueError(f"model: layer_types in {config.where} must be a list, not {listed!r}.")
    count = config.size("num_hidden_layers", len(listed) or 1)
    if count > MAX_LAYERS:
        raise ValueError(f"model: {config.where} has {count:,} layers, past the limit of {MAX_LAYERS:,}.")
    if listed and len(listed) < count:
        raise ValueError(f"model: {config.where} has {count} layers, but gives the types of {len(listed)}.")
    views = [_view_of_layer(config, index, count) for index in range(count)]
    kinds = [_kind(view, index, str(listed[index]) if listed else "") for index, view in enumerate(views)]
    mixers = list(map(_mixer, views, kinds))
    attentions = [mixer for mixer in mixers if isinstance(mixer, Attention)]
    if not attentions:
        raise ValueError(f"model: {config.where} has no attention, and spkit plans and checks nothing else.")
    hidden = attentions[0].geometry.hidden_size

    try:
        config.size("num_hidden_layers", len(listed) or None)
        mlps = [_mlp(view, index, kind, hidden) for index, (view, kind) in enumerate(zip(views, kinds))]
        vocab, embeddings, lacking = config.size("vocab_size", 0), _embeddings(config, hidden), ""
    except ValueError as error:  # which must not stop those who want only the heads
        mlps, vocab, embeddings, lacking = [None] * count, 0, Weights(), str(error)
        config.understood.update(("vocab_size", "tie_word_embeddings"))
    model = Model(name, tuple(map(Layer, mixers, mlps)), hidden, vocab, embeddings, _is_causal(config), lacking=lacking)
    unknown_kinds = [kind for kind in kinds if kind not in _KINDS.values()]
    return with_gaps(model, config, views, unknown_kinds, "windowed" in kinds)


def _view_of_layer(config: Config, index: int, count: int) -> Config:
    """The config with what it says of this layer alone."""
    own = {}
    for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size", "moe_intermediate_size"):
        if isinstance(values := config.get(name), list) and len(values) == count:
            own[name] = values[index]
    for key, changes in config.collection("per_layer_config", dict).items():
        if key.isdigit() and int(key) == index and isinstance(changes, dict):
            own |= changes
    if blocks := config.collection("block_configs"):
        try:
            own |= _searched_block(config, **blocks[index])
        except (TypeError, LookupError, ArithmeticError, AttributeError) as error:
            raise ValueError(f"model: block_configs in {config.where} cannot be read at {index}: {error!r}") from None
    return config.with_values(own)


def _searched_block(config: Config, attention: dict[str, Any], ffn: dict[str, Any]) -> dict[str, Any]:
    """A block that an architecture search has changed, as in Llama-Nemotron. What is not read here stays in sight."""
    read = ("no_op", "n_heads_in_group", "ffn_mult")
    own = {f"block_configs.{key}": value for part in (attention, ffn) for key, value in part.items() if value}
    own = {key: value for key, value in own.items() if not key.endswith(read)}
    own["no_attention"] = bool(attention.get("no_op") or attention.get("replace_with_linear"))
    own["no_mlp"] = bool(ffn.get("no_op") or ffn.get("replace_with_linear"))
    if not own["no_attention"]:
        own["num_key_value_heads"] = config.size("num_attention_heads") // attention["n_heads_in_group"]
    if not own["no_mlp"]:
        width = int(2 * float(ffn["ffn_mult"]) * config.size("hidden_size") / 3)
        own["intermediate_size"] = -(-width // 256) * 256
    return own


def _kind(config: Config, index: int, listed: str) -> str:
    """One of `_KINDS`, or else the config's own word. A list of types overrules the rules that it was made from."""
    by_rule = _kind_by_rule(config, index)
    return _KINDS.get(listed, listed) or by_rule


def _kind_by_rule(config: Config, index: int) -> str:
    def is_last_of(period: int) -> bool:
        return period > 0 and (index + 1) % period == 0

    first_windowed = config.size("max_window_layers", 0)
    period = config.get("sliding_window_pattern", 0)  # such as 4, or "LLLG"
    period = len(period) if str(period).isalpha() else config.size("sliding_window_pattern", 0)
    has_window = config.flag("use_sliding_window", True) & bool(config.get("sliding_window"))
    if config.flag("no_attention"):
        return "mlp"
    if interval := config.size("full_attention_interval", 0):
        return "full" if is_last_of(interval) else "recurrent"
    if interval := config.size("attn_layer_period", 0):
        return "full" if index % interval == config.size("attn_layer_offset", 0) else "recurrent"
    if "attn_layer_indices" in config.values:
        return "full" if index in config.collection("attn_layer_indices") else "recurrent"
    if config.get("attention_chunk_size") and not is_last_of(period):
        return "chunked"
    return "windowed" if has_window and index >= first_windowed and not is_last_of(period) else "full"


def _mixer(config: Config, kind: str) -> Attention | OtherMixer | None:
    if kind in ("mlp", "experts"):
        return None
    if kind == "recurrent":
        return _recurrent(config)
    if kind == "convolution":
        return OtherMixer(kind, Weights())
    return _attention(config, kind)


def _attention(config: Config, kind: str) -> Attention:
    values_are_keys = config.flag("attention_k_eq_v") and kind == "full"  # one matrix makes both
    if kind == "full":  # Gemma 4's global layers have heads of their own
        own = {"head_dim": config.get("global_head_dim")}
        if values_are_keys:
            own["num_key_value_heads"] = config.get("num_global_key_value_heads")
        config = config.with_values({name: value for name, value in own.items() if value})
    if kind == "windowed" and (factor := config.size("windowed_kv_heads_factor", 0)):
        config = config.with_values({"num_key_value_heads": factor * config.size("num_key_value_heads")})
    window = (config.size("sliding_window", 0) or None) if kind == "windowed" else None
    chunk = config.size("attention_chunk_size") if kind == "chunked" else None
    geometry = _geometry(config)
    heads, d, dv, hidden = geometry.heads, geometry.head_dim, geometry.v_dim, geometry.hidden_size

    q_rank = config.size("q_lora_rank", 0)
    split = heads * d * (q_rank or hidden) + heads * dv * hidden
    if config.flag("attn_output_gate"):
        split += heads * dv * hidden
    if rank := config.size("kv_lora_rank", 0):
        rope = config.size("qk_rope_head_dim", 0)
        weights = Weights(split + rank * heads * (d - rope + dv), copied=hidden * (q_rank + rank + rope))
        return Attention(geometry, weights, window, chunk, Geometry(heads, 1, rank + rope, rank, hidden))
    by_kv_head = hidden * geometry.kv_heads * (d if values_are_keys else d + dv)
    return Attention(geometry, Weights(split, by_kv_head, hidden * q_rank), window, chunk)


def _geometry(config: Config) -> Geometry:
    heads = config.size("num_attention_heads")
    # Falcon-7B writes num_kv_heads = 71 beside multi_query, and has one.
    kv_heads = config.size("num_key_value_heads", heads)
    multi_query = config.flag("multi_query") or config.values.get("attn_type") == "multiquery_attention"
    if multi_query and not config.flag("new_decoder_architecture"):
        kv_heads = 1
        config.understood.add("num_kv_heads")
    if heads % kv_heads:
        raise ValueError(
            f"model: {config.where} has {kv_heads} K/V heads, which does not divide its {heads} query heads."
        )
    hidden = config.size("hidden_size", heads * config.size("head_dim", 0) or None)
    if config.get("qk_nope_head_dim"):
        head_dim = config.size("qk_nope_head_dim") + config.size("qk_rope_head_dim", 0)
    else:
        head_dim = config.size("head_dim", None if hidden % heads else hidden // heads)
    return Geometry(heads, kv_heads, head_dim, config.size("v_head_dim", head_dim), hidden)


def _recurrent(config: Config) -> OtherMixer:
    hidden = config.size("hidden_size")
    config.understood.update(
        ("linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel", "mamba_chunk_size", "chunk_size")
    )
    if value_heads := config.size("linear_num_value_heads", 0):  # Gated DeltaNet
        keys = config.size("linear_num_key_heads") * config.size("linear_key_head_dim")
        values = value_heads * config.size("linear_value_head_dim")
        weights = Weights(hidden * (2 * keys + 3 * values + 2 * value_heads))
        return OtherMixer("linear attention", weights, values * config.size("linear_key_head_dim"))
    if not (state := config.size("mamba_d_state", 0)):
        return OtherMixer("linear attention", Weights())
    inner = hidden * config.size("mamba_expand", 2)
    if heads := config.size("mamba_n_heads", 0):  # Mamba-2
        if config.get("mamba_d_head") != "auto":
            inner = heads * config.size("mamba_d_head", inner // heads)
        rest = hidden * (2 * config.size("mamba_n_groups", 1) * state + heads)
    else:
        step_rank = config.get("mamba_dt_rank")
        rest = inner * (2 * (step_rank if isinstance(step_rank, int) else -(-hidden // 16)) + 3 * state)
    return OtherMixer("state space", Weights(3 * hidden * inner + rest), inner * state)


def _mlp(config: Config, index: int, kind: str, hidden: int) -> Mlp | None:
    if config.flag("no_mlp") or (config.flag("one_part_a_layer") and kind not in ("mlp", "experts")):
        return None
    matrices = 3 if _is_gated(config) else 2
    experts, dense_width = config.size("num_experts", 0), config.size("intermediate_size_mlp", 0)

    def width() -> int:
        return config.size("intermediate_size", hidden * config.size("mlp_ratio", 0) or None)

    if not _has_experts(config, index) or kind == "mlp" or experts < 2:
        return Mlp(hidden, matrices, dense_width or width())
    config.get("intermediate_size")  # the dense layers' width, which most configs give even where there are none
    expert_width = config.size("moe_intermediate_size", 0) or width()
    shared = config.size("n_shared_experts", 0) * expert_width
    shared = width() if config.flag("enable_moe_block") else config.size("shared_expert_intermediate_size", 0) or shared
    return Mlp(hidden, matrices, shared, experts, expert_width, config.size("num_experts_per_tok"))


def _is_gated(config: Config) -> bool:
    """No config says so, but SiLU goes with a gate, and GELU and ReLU without one, in all but a few families."""
    activation = config.word("hidden_act", "gelu" if config.get("_class_name") else "silu")
    if config.get("gated_mlp") is not None:
        return config.flag("gated_mlp")
    if re.search("silu|swish|glu|gated", activation):
        return True
    if re.search("gelu|relu|xielu", activation):
        return False
    raise ValueError(
        f"model: {config.where} has the activation {activation!r}, which does not tell whether its MLP has a gate. "
        'Add "gated_mlp": true or false.'
    )


def _has_experts(config: Config, index: int) -> bool:
    """Each family has a way of its own to say which layers are dense."""
    frequency = config.get("moe_layer_freq")
    if isinstance(frequency, list):
        by_frequency = frequency[index : index + 1] != [0]
    else:
        by_frequency = index % config.size("moe_layer_freq", 1) == 0
    rules = [
        by_frequency,
        config.flag("enable_moe_block", True),
        index >= config.size("first_k_dense_replace", 0),
        config.get("moe_layer_end_index", -1) == -1 or index <= config.size("moe_layer_end_index", 0),
        index not in config.collection("mlp_only_layers"),
        index in (config.collection("moe_layers") or [index]),
        (index + 1) % config.size("decoder_sparse_step", 1) == 0,
        index % config.size("expert_layer_period", 1) == config.size("expert_layer_offset", 0),
        config.collection("mlp_layer_types")[index : index + 1] != ["dense"],
    ]
    return all(rules)


def _embeddings(config: Config, hidden: int) -> Weights:
    tables = 1 if config.flag("tie_word_embeddings") else 2
    positions = config.size("max_position_embeddings", 0) if config.flag("learned_positions") else 0
    return Weights(tables * config.size("vocab_size", 0) * hidden, copied=positions * hidden)


def _is_causal(config: Config) -> bool:
    sees_ahead = config.get("use_bidirectional_attention") in (True, "all") or config.flag("is_encoder_decoder")
    return config.flag("is_causal", not sees_ahead and not config.get("_class_name"))

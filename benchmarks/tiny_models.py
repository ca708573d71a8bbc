"""A tiny random model of any architecture in transformers, made by shrinking its default config."""

import copy
from functools import partial

import torch
import transformers
from transformers.models.auto import modeling_auto

HEADS = {
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
MOST_PARAMETERS = 16_000_000
LAYERS = "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers depth num_blocks"
NAMES_BY_SIZE = {
    1: "n_group topk_group n_shared_experts num_shared_experts first_k_dense_replace num_dense_layers mamba_n_groups "
    "n_groups",
    2: f"{LAYERS} num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k top_k_experts "
    "linear_num_key_heads index_n_heads zero_expert_num",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads",
    5: "sliding_window sliding_window_size",  # so that it is shorter than the batches
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim local_attention mamba_d_state state_size ssm_state_size "
    "mamba_n_heads mamba_num_heads mamba_chunk_size chunk_size hidden_size_per_layer_input",
    16: "head_dim v_head_dim qk_head_dim global_head_dim kv_channels kv_lora_rank q_lora_rank index_head_dim d_head "
    "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim",
    32: "intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size ffn_dim "
    "ffn_hidden_size expert_ffn_hidden_size decoder_ffn_dim encoder_ffn_dim n_inner d_ff dff d_inner hidden_dim "
    "intermediate_size_mlp dense_intermediate_size",
    64: "hidden_size n_embd d_model dim emb_dim embed_dim embedding_size word_embed_proj_dim lru_width d_latents "
    "embedding_dim hidden_size_global",
    96: "vocab_size vocab_size_per_layer_input entity_vocab_size shape_vocab_size pronunciation_vocab_size "
    "encoder_hash_byte_group_vocab",
    128: "max_position_embeddings n_positions",
}
SIZES = {name: size for size, names in NAMES_BY_SIZE.items() for name in names.split()}
# Sizes that some default configs leave out.
NEEDED = {
    "head_dim", "n_routed_experts", "n_shared_experts", "num_experts_per_tok", "num_key_value_heads", "vocab_size",
}  # fmt: skip
# Tried in turn, since models differ in which sizes must agree.
VARIATIONS = (
    {},
    {"num_key_value_heads": 4},
    {"num_key_value_heads": 4, "head_dim": 8},
    {"head_dim": 128},
    {"head_dim": 32, "num_experts_per_tok": 1, "mamba_d_ssm": 128},
    dict.fromkeys(LAYERS.split()),  # as many layers as by default
)


def shrunk_configs(kind):
    """Functions that each make a config, any of which may fail."""
    return [partial(_config, kind, {n: size for n, size in (SIZES | other).items() if size}) for other in VARIATIONS]


def _config(kind, sizes):
    config_class = transformers.CONFIG_MAPPING[kind]
    return config_class(**_shrunk(config_class().to_dict(), sizes))


def _shrunk(settings, sizes):
    layers = next((settings[name] for name in LAYERS.split() if isinstance(settings.get(name), int)), None)
    by_layer = {name: x for name, x in settings.items() if isinstance(x, list) and len(x) == layers and layers > 2}
    # The first layer of each kind stays, and so does the last.
    kinds = [tuple(x[i] for x in by_layer.values() if isinstance(x[i], str | bool)) for i in range(layers or 0)]
    kept = sorted({kinds.index(kind) for kind in kinds} | {len(kinds) - 1})
    if "num_hidden_layers" not in sizes:
        kept = range(layers or 0)
    small = {}
    for name, value in settings.items():
        if name == "per_layer_config" and value:
            own = {int(layer): _shrunk(changes, sizes) for layer, changes in value.items()}
            value = {new: own[layer] for new, layer in enumerate(kept) if layer in own}
        elif name in by_layer:
            value = [sizes[name] if name in sizes else value[layer] for layer in kept]
        elif isinstance(value, dict):
            value = _shrunk(value, sizes)
        elif name in LAYERS.split() and by_layer and value == layers:
            value = len(kept)
        elif type(value) is int and value > 0 and name in sizes:
            value = sizes[name]
        elif type(value) is int and str(name).endswith(("token_id", "token_index")) and value >= sizes["vocab_size"]:
            value = 0 if name.startswith("pad") else sizes["vocab_size"] - 1
        elif value is None and name in NEEDED:
            value = sizes[name]
        elif name == "num_kv_shared_layers" or (name == "pad_token_id" and value is None):
            value = 0
        small[name] = value
    return small


def build(head, config, noise):
    """The same weights in every process. `noise` is added to their usual start."""
    config = copy.deepcopy(config)
    if head == "AutoModelForCausalLM" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    if hasattr(config, "default_language"):
        config.default_language = config.languages[0]
    make = partial(getattr(transformers, head).from_config, dtype=torch.float32)
    with torch.device("meta"):
        count = sum(x.numel() for x in make(copy.deepcopy(config)).parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"It still has {count:,} parameters.")
    torch.manual_seed(0)
    model = make(config).eval()
    # The usual start has gates at 0 and nearly even attention, which would hide faults.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += noise * torch.randn_like(parameter)
    return model

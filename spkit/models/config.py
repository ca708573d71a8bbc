"""A config.json under one spelling for each thing. It keeps track of the keys that were understood."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from spkit.errors import whole
from spkit.text.values import flag, is_whole, number, word

_SPELLINGS = {
    name: (name, *others.split())
    for name, others in {
        "num_hidden_layers": "n_layer n_layers num_layers encoder_layers",
        "hidden_size": "n_embd n_embed d_model dim embedding_size word_embed_proj_dim",
        "vocab_size": "padded_vocab_size",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head n_heads num_heads encoder_attention_heads",
        "num_key_value_heads": "num_kv_heads n_head_kv n_kv_heads kv_n_heads multi_query_group_num",
        "head_dim": "d_kv attention_head_dim kv_channels",
        "v_head_dim": "attention_v_dim",
        "qk_nope_head_dim": "attention_qk_dim",
        "qk_rope_head_dim": "attention_qk_rope_dim",
        "kv_lora_rank": "attention_kv_lora_dim",
        "q_lora_rank": "attention_q_lora_dim",
        "sliding_window": "sliding_window_size attention_window_size",
        "sliding_window_pattern": "_sliding_window_pattern global_attn_every_n_layers",
        "layer_types": "layers_block_type hybrid_override_pattern",
        "hidden_act": "hidden_activation mlp_hidden_act activation_function activation feed_forward_proj",
        "intermediate_size": "ffn_hidden_size ffn_dim n_inner d_ff encoder_ffn_dim hidden_dim",
        "mlp_ratio": "expansion_ratio",
        "num_experts": "num_local_experts n_routed_experts num_routed_experts moe_num_experts",
        "num_experts_per_tok": "experts_per_token num_experts_per_token top_k_experts moe_k moe_topk moe_top_k",
        "n_shared_experts": "num_shared_experts moe_num_shared_experts",
        "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size shared_intermediate_size",
        "first_k_dense_replace": "num_dense_layers moe_layer_start_index",
        "decoder_sparse_step": "interleave_moe_layer_step moe_layer_interval",
        "num_nextn_predict_layers": "num_mtp_layers mtp_num_hidden_layers",
        "mamba_d_state": "ssm_state_size state_size",
        "mamba_n_heads": "mamba_num_heads",
        "mamba_d_head": "mamba_head_dim",
        "mamba_n_groups": "n_groups",
        "mamba_expand": "expand",
    }.items()
}

# What a model's code knows and its config.json need not say, by a pattern for its model_type.
_FAMILIES: dict[str, dict[str, Any]] = {
    r"(vault)?gemma.*": {"gated_mlp": True, "tie_word_embeddings": True, "head_dim": 256},
    r"gemma2": {"sliding_window_pattern": 2},
    r"gemma3_text": {
        "sliding_window_pattern": 6, "num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208,
    },
    r"cohere2?|starcoder2|t5": {"tie_word_embeddings": True},
    r"cohere2": {"sliding_window_pattern": 4},
    r"llama4_text": {"n_shared_experts": 1, "sliding_window_pattern": 4},
    r"qwen[23].*": {"use_sliding_window": False},
    r"qwen3_(next|5).*": {"attn_output_gate": True, "full_attention_interval": 4},
    r"afmoe|minicpm5_moe": {"attn_output_gate": True},
    r"jetmoe": {"experts_in_attention": True},
    r"mimo_v2_flash": {"windowed_kv_heads_factor": 2},
    r"nemotron_h": {"one_part_a_layer": True},
    r"gpt2|gpt_bigcode|gptj|falcon|bloom|mpt": {"gated_mlp": False, "mlp_ratio": 4},
    r"gpt2|gpt_bigcode|falcon|bloom|mpt|opt": {"tie_word_embeddings": True},
    r"gpt2|gpt_bigcode|opt|git|data2vec-text|(distil|camem|ro|xlm-ro)?berta?": {"learned_positions": True},
    r".*bert.*|electra|mpnet|esm|vit": {"is_causal": False, "tie_word_embeddings": True},
    r"modernbert.*|bitnet": {"gated_mlp": True},
    r"(falcon_)?mamba2?|rwkv\d*|xlstm": {"no_attention": True},
}  # fmt: skip

_LANGUAGE_MODELS = ("thinker_config", "text_config", "llm_config", "language_config")
# What a language model takes from the config around it.
_INHERITED = ("tie_word_embeddings", "quantization_config", "quantize")
_TOWER = re.compile(r"(vision|visual|audio|speech|talker|token2wav|code2wav)(_encoder)?(_config)?")
_PART_AROUND = re.compile(r"(?!quantization|compression|generation)(.+?)(_encoder)?_config")

# An unread key may bear on size if it holds a count, whatever its name, or if its name is about the layers.
_ABOUT_LAYERS = re.compile(
    r"att(n|ention)|head|(^|_)(q|k|v|qk|kv|qkv|mla|gqa|mqa|swa|nsa|dsa|ssm)(_|$)|query|key|window|slid|chunk|local|global"
    r"|spars|latent|lora|linear|mamba|recurr|hybrid|layer|block|sink|index|cache|causal|compress|dilat|expert|moe"
    r"|adapter|embed(ding)?_(size|dim)|gat(e|ed|ing)(_|$)|ffn|mlp|shared?_|expan|(glu|_ratio|_mult|_factor)$",
    re.IGNORECASE,
)
# The exceptions, by what they are about.
_CHANGES_NO_SIZE = {
    "numerics": r"drop|norm(_|$)|normalize|_eps|bias(_max)?$|soft_?cap|clip|swiglu_limit|fp32|dtype|temperature|^scale_"
    r"|(scal(e|ar|ing)(_factor)?|multipliers?|_act|_fn)$|^(reorder_and_upcast_attn|parallel_attn|dim_model_base)$",
    "positions": r"(theta|base_freq|rope_ratio|position_embeddings)$|rotary|^(rope_parameters|no_rope_layer)"
    r"|^(model_|initial_|max_)?(seq|sequence|context|max|min)_len(gth)?$|^n_(ctx|positions)$",
    "routing": r"^(n_group|topk_group|num_expert_group)$|_overlap$",
    "training": r"coef$|loss|^(initializer|time_step)_|^(seed|pretraining_tp|ep_size)$",
    "tokens and labels": r"token_(ids?|index)$|suppress_tokens$|label|^type_vocab_size$",
    "generation": r"^(top_k|num_beams|task_specific_params)$|no_repeat_ngram_size$|^mtp_",
    "kernels": r"^use_(cache$|mamba|flash)|^cache_impl|attn_impl|^(output_attentions|chunk_size_feed_forward)$"
    r"|^transformers\.js_config$",
    "only with another key, which is judged": r"^(qk_head_dim|vocab_size_per_layer_input|use_double_wide_mlp)$",
}


@dataclass(frozen=True)
class Config:
    where: str
    values: dict[str, Any]
    towers: dict[str, dict[str, Any]] = field(default_factory=dict)  # the parts around the language model, by name
    understood: set[str] = field(default_factory=set)  # shared with the views that `with_values` makes
    modelslim: dict[str, Any] | None = None  # its quant_model_description.json, where one lies beside the config

    @classmethod
    def load(cls, path: Path) -> "Config":
        config, description = cls.of(_read_json(path), str(path)), path.with_name("quant_model_description.json")
        return replace(config, modelslim=_read_json(description)) if description.is_file() else config

    @classmethod
    def of(cls, values: dict[str, Any], where: str) -> "Config":
        towers = _towers(values)
        for nested in _LANGUAGE_MODELS:
            if isinstance(values.get(nested), dict):
                towers |= _towers({key: values[key] for key in values if key != nested}, _PART_AROUND)
                ties = [level.get("tie_word_embeddings") for level in (values, values[nested])]
                values = {key: values[key] for key in _INHERITED if key in values} | values[nested]
                if True in ties and False in ties:  # which one holds depends on the model's code
                    del values["tie_word_embeddings"]
                towers |= _towers(values)
        for nested in ("attn_config", "ffn_config"):  # DBRX and MPT
            if isinstance(values.get(nested), dict):
                values = values[nested] | {key: value for key, value in values.items() if key != nested}
        written = cls(where, values)
        known: dict[str, Any] = {}
        for pattern, facts in _FAMILIES.items():
            if re.fullmatch(pattern, written.word("model_type")):
                known |= facts
        unsaid = {name: fact for name, fact in known.items() if written.get(name) is None}
        return cls(where, values | unsaid, towers, {*unsaid, *filter(_TOWER.fullmatch, values)})

    def with_values(self, changes: dict[str, Any]) -> "Config":
        return replace(self, values=self.values | changes)

    def get(self, name: str, default: Any = None) -> Any:
        """By its first spelling that has a value. Another spelling is understood only where it agrees."""
        written = [key for key in _SPELLINGS.get(name, (name,)) if self.values.get(key) is not None]
        self.understood.update(key for key in written if self.values[key] == self.values[written[0]])
        return self.values[written[0]] if written else default

    def size(self, name: str, default: int | None = None) -> int:
        """A whole number, which may be 0 only where the default is."""
        value = self.get(name, default)
        if value is None:
            others = ", ".join(_SPELLINGS.get(name, ())[1:])
            raise ValueError(f"model: {self.where} has no {name}" + (f" (nor {others})." if others else "."))
        if (found := number(value)) is not None and is_whole(found) and found < 2**63:
            value = int(found)
        return whole(f"model: {name} in {self.where}", value, 0 if default == 0 else 1)

    def word(self, name: str, default: object = "") -> str:
        return word(self.get(name, default))

    def flag(self, name: str, default: bool = False) -> bool:
        return flag(f"model: {name} in {self.where}", self.get(name, default))

    def collection(self, name: str, kind: type = list) -> Any:
        """A list or a dict, which is empty where the config has none."""
        value = self.get(name, kind())
        if not isinstance(value, kind):
            raise ValueError(f"model: {name} in {self.where} must be a {kind.__name__}, not {value!r}.")
        return value

    def not_understood(self) -> list[str]:
        """The keys that nothing has read, that are set, and that may bear on size."""
        unread = {key: value for key, value in self.values.items() if key not in self.understood}
        return [key for key, value in unread.items() if (value or value is False) and _may_bear_on_size(key, value)]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())  # from bytes, json finds the encoding and skips a BOM
    except (OSError, ValueError) as error:
        raise ValueError(f"model: {path} cannot be read as JSON: {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f"model: {path} holds a {type(values).__name__}, not a model's config.")
    return values


def _may_bear_on_size(key: str, value: Any) -> bool:
    if any(re.search(pattern, key) for pattern in _CHANGES_NO_SIZE.values()):
        return False
    return _holds_count(value) or bool(_ABOUT_LAYERS.search(key))


def _holds_count(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_count, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and value > 1


def _towers(values: dict[str, Any], pattern: re.Pattern[str] = _TOWER) -> dict[str, dict[str, Any]]:
    named = ((pattern.fullmatch(key), value) for key, value in values.items() if isinstance(value, dict))
    return {match[1]: value for match, value in named if match}

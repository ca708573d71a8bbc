"""Configs read as layers, against transformers' own models and known values."""

import json
import re

import pytest
import torch
import transformers
from transformers.cache_utils import DynamicCache

from spkit import Geometry
from spkit.models import MODELS, PRESETS, find_model, load_model

pytestmark = pytest.mark.quick
PLAIN = {"num_hidden_layers": 6, "hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 64}
SMALL_VOCABULARY = {"vocab_size": 1000, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ARCHITECTURES = {
    "llama": {"num_key_value_heads": 8},
    "mistral": {},
    "mixtral": {},
    "qwen2": {"num_key_value_heads": 4, "use_sliding_window": True, "max_window_layers": 4},
    "qwen3": {"num_key_value_heads": 8, "tie_word_embeddings": True},
    "qwen2_moe": {"mlp_only_layers": [1]},
    "qwen3_moe": {"decoder_sparse_step": 2},
    "qwen3_next": {},
    "qwen3_5_moe_text": {},
    "gemma2": {},
    "gemma3_text": {},
    "gemma4_text": {
        "attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0,
        "enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64,
    },
    "gpt_oss": {},
    "llama4_text": {"interleave_moe_layer_step": 2},
    "deepseek_v2": {"num_experts_per_tok": 6, "first_k_dense_replace": 1},
    "deepseek_v3": {},
    "glm4_moe": {"head_dim": 128},
    "ernie4_5_moe": {},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]},
    "jamba": {},
    "mimo_v2_flash": {},
    "minicpm5_moe": {},
    "phi3": {},
    "olmo2": {},
    "cohere2": {},
    "starcoder2": {},
    "gpt2": {},
    "gpt_neox": {},
    "falcon": {},
}  # fmt: skip


@pytest.fixture
def load(tmp_path):
    def read(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return load_model(tmp_path)

    return read


def cached_shapes(real, layers, monkeypatch):
    """[heads, dim] of the keys and values that those layers hand to the cache."""
    seen = {}

    def update(self, keys, values, layer, *args, **kwargs):
        seen[layer] = [(x.size(1), x.size(3)) for x in (keys, values)]
        raise InterruptedError

    monkeypatch.setattr(DynamicCache, "update", update)
    # Only attention runs: routers and scans need values, which the meta device lacks.
    blocks = next(module for module in real.modules() if isinstance(module, torch.nn.ModuleList))
    for index in layers:
        for other, block in enumerate(blocks):
            block.forward = type(block).forward.__get__(block) if other == index else lambda states, *_, **__: states
        with pytest.raises(InterruptedError):
            real(inputs_embeds=torch.empty(1, 3, real.config.hidden_size, device="meta"), use_cache=True)
    return seen


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_parameters_and_cached_shapes_are_those_of_transformers(architecture, load, monkeypatch):
    depth = {} if architecture == "nemotron_h" else {"num_hidden_layers": 6}
    config = transformers.AutoConfig.for_model(architecture, **depth, **SMALL_VOCABULARY, **ARCHITECTURES[architecture])
    model = load(json.loads(config.to_json_string()))
    with torch.device("meta"):
        real = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")

    def is_matrix(name, weight):
        return weight.ndim > 1 and min(weight.shape) > 1 and not re.search("bias|conv", name)

    assert model.parameters == sum(w.numel() for name, w in real.named_parameters() if is_matrix(name, w))
    assert model.parameters == pytest.approx(real.num_parameters(), rel=0.002) and not model.unsettled

    mixers = [layer.mixer for layer in model.layers]
    first_of_kind = {attention: mixers.index(attention) for attention in model.attentions}
    shapes = cached_shapes(real, first_of_kind.values(), monkeypatch)
    caches = DynamicCache(config=config).layers
    for attention, index in first_of_kind.items():
        if latent := attention.latent:
            assert shapes[index] == [(1, latent.v_dim), (1, latent.head_dim - latent.v_dim)]
        else:
            assert shapes[index] == list(attention.geometry.shapes[1:])
        assert getattr(caches[index], "sliding_window", None) == attention.reach


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("gpt2", 0.124), ("smollm2-135m", 0.135), ("qwen2.5-0.5b", 0.494), ("qwen2.5-7b", 7.62), ("qwen2.5-14b", 14.8),
        ("qwen3-30b-a3b", 30.5), ("qwen3-32b", 32.8), ("llama-3.1-8b", 8.03), ("llama-3.1-70b", 70.6), ("phi-4", 14.7),
        ("gemma-3-1b", 1.0), ("falcon-7b", 6.92), ("deepseek-v3", 671),
    ],
)  # fmt: skip
def test_presets_have_their_checkpoints_sizes(name, billions):
    assert MODELS[name].parameters == pytest.approx(billions * 1e9, rel=0.005) and not MODELS[name].unsettled


def block(group, **more):
    attention = {"n_heads_in_group": group, "no_op": group is None, "window_length": None, **more}
    return {"attention": attention, "ffn": {"ffn_mult": 1.0, "no_op": False}}


@pytest.mark.parametrize(
    ("config", "kinds", "named"),
    [
        (
            {"block_configs": [block(4), block(None), block(4, window_length=9)] * 2, "intermediate_size": None},
            {"full attention, 8/2 heads of 64": 4, "no attention": 2},
            "block_configs.window_length",
        ),
        (
            {
                "layer_types": ["sliding_attention"] * 5 + ["full_attention"], "sliding_window": 16,
                "attention_k_eq_v": True, "global_head_dim": 128, "num_global_key_value_heads": 2,
            },
            {"windowed attention, 8/8 heads of 64, window 16": 5, "full attention, 8/2 heads of 128": 1},
            "",
        ),
        ({"model_type": "qwen2", "sliding_window": 16}, {"full attention, 8/8 heads of 64": 6}, ""),
        (
            {"model_type": "gemma2", "sliding_window": 16},
            {"windowed attention, 8/8 heads of 256, window 16": 3, "full attention, 8/8 heads of 256": 3},
            "",
        ),
        (
            {"model_type": "llama4_text", "attention_chunk_size": 32},
            {"chunked attention, 8/8 heads of 64, chunks of 32": 5, "full attention, 8/8 heads of 64": 1},
            "",
        ),
        (
            {"full_attention_interval": 3},
            {"linear attention": 4, "full attention, 8/8 heads of 64": 2},
            "4 layers of linear attention, nor are their weights counted",
        ),
        (
            {
                "attention_qk_dim": 128, "attention_qk_rope_dim": 64, "attention_v_dim": 128,
                "attention_kv_lora_dim": 512, "index_topk": 2048, "index_n_heads": 64,
            },
            {"latent attention, 8/8 heads of 192, values of 128, latent of 512 + 64": 6},
            "sparse attention",
        ),
        ({"layer_types": ["folded_attention"] * 6}, {"full attention, 8/8 heads of 64": 6}, "'folded_attention'"),
        ({"layer_types": ["sliding_attention"] * 6}, {"full attention, 8/8 heads of 64": 6}, "size was not found"),
        (
            {"num_attention_heads": [8] * 5 + [4]},
            {"full attention, 8/8 heads of 64": 5, "full attention, 4/4 heads of 128": 1},
            "",
        ),
    ],
)  # fmt: skip
def test_kinds_of_layer(load, config, kinds, named):
    model = load(PLAIN | config)
    assert {kind: count for count, kind in model.kinds} == kinds and not model.lacking
    assert [named in note for note in model.notes] == ([True] if named else [])


@pytest.mark.parametrize(
    "key",
    ["kv_groups", "swa_head_dim", "num_kv_shared_layers", "lookback_window", "qk_rope_width", "o_groups", "loops"],
)
def test_a_new_spelling_is_named(load, key):
    harmless = {"attention_dropout": 0.1, "attention_bias": True, "rope_theta": 1e6, "use_cache": True}
    model = load(PLAIN | harmless | {key: 2})
    assert model.not_understood == (key,) and key in model.geometry.note
    assert key in model.unsettled[0] and not model.is_lower_bound
    assert load(PLAIN | {"head_dim": 64, "kv_channels": 32}).not_understood == ("kv_channels",)


def default_config(model_type):
    return json.loads(transformers.AutoConfig.for_model(model_type).to_json_string())


TYPED = PLAIN | {"model_type": "new", "vocab_size": 1000, "tie_word_embeddings": False}
TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304}
DELTA_NET = {
    "full_attention_interval": 3, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128,
}  # fmt: skip


@pytest.mark.parametrize(
    ("config", "named", "is_lower_bound"),
    [
        # As DeepSeek-V4-Flash and MiMo-V2-Flash write theirs. Read as windows alone, their caches are far too small.
        (TYPED | {"sliding_window": 128, "compress_ratios": [0, 0, 4, 128, 4, 128]}, "compress_ratios", False),
        (TYPED | {"sliding_window": 128, "hybrid_layer_pattern": [0, 1, 1, 1, 1, 0]}, "hybrid_layer_pattern", False),
        (default_config("longcat_flash"), "expert_ffn_hidden_size", False),
        (TYPED | {"memory": {"slots": 4096}}, "memory", False),
        (TYPED | {"widening_factor": 2.5}, "widening_factor", False),
        (TYPED | {"layer_types": ["folded_attention"] * 6}, "folded_attention", False),
        (TYPED | {"layer_types": ["sliding_attention"] * 6}, "Add sliding_window", False),
        (TYPED | {"intermediate_size": None}, "has no intermediate_size", False),
        (TYPED | {"vocab_size": None}, "vocab_size", False),
        (TYPED | {"tie_word_embeddings": None}, "tie_word_embeddings", False),
        ({"text_config": TYPED, "tie_word_embeddings": True}, "tie_word_embeddings", False),
        (default_config("deepseek_v32"), "indexer", True),
        (TYPED | {"full_attention_interval": 3}, "nor are their weights counted", True),
        (TYPED | {"add_cross_attention": True}, "cross-attention", True),
        ({"text_config": TYPED, "vision_config": TOWER | {"depth": 64}}, "vision tower", True),
        ({"text_config": TYPED, "smell_config": {}}, "smell tower", True),
    ],
)
def test_sizes_are_unsettled(load, config, named, is_lower_bound):
    model = load(config)
    assert [named in sentence for sentence in model.unsettled] == [True] and model.is_lower_bound == is_lower_bound


@pytest.mark.parametrize(
    ("config", "noted"),
    [
        ({"text_config": TYPED, "vision_config": TOWER}, "0.5B parameters"),
        (TYPED | DELTA_NET, "weights and state are counted"),
        (TYPED | {"num_nextn_predict_layers": 1}, "speculative decoding"),
        (TYPED | {"quantization_config": {"quant_method": "awq", "bits": 4}}, "awq, 4 bits"),
    ],
)
def test_a_small_part_is_only_noted(load, config, noted):
    model = load(config)
    assert not model.unsettled and model.is_lower_bound and [noted in note for note in model.notes] == [True]


def test_what_older_tools_write_into_a_config_is_harmless(load):
    extras = {
        "max_length": 20, "top_k": 50, "num_beams": 4, "seq_length": 8192, "eos_token_id": [7, 9], "pretraining_tp": 2,
        "label2id": {"a": 2}, "tie_encoder_decoder": False, "is_llama_config": True, "rope_local_base_freq": 10000,
        "rope_scaling": {"factor": 8}, "transformers.js_config": {"use_external_data_format": {"model.onnx": 2}},
    }  # fmt: skip
    assert load(TYPED | extras).unsettled == ()


def test_the_cache_of_the_layers_that_were_read(load):
    # MiMo-V2-Flash's nine full layers hold 45 GiB on each of 8 cards, with one K/V head each, for 32 requests of 256k.
    full, windowed = 9 * 4 * 320 * 2**18, 39 * 8 * 320 * 128
    assert load(default_config("mimo_v2_flash") | {"sliding_window": 128}).cache_elements(2**18) == full + windowed


def test_quantization_is_named(load, tmp_path):
    assert load(PLAIN).quantization == "" and load(PLAIN | {"quantize": "w8a8"}).quantization == "w8a8"
    assert load({"text_config": PLAIN, "quantization_config": {"quant_method": "mxfp4"}}).quantization == "mxfp4"
    description = tmp_path / "quant_model_description.json"
    types = {"model_quant_type": "W8A8", "lm_head.weight": "FLOAT", "q.weight": "W8A8", "up.weight": "W4A8_DYNAMIC"}
    description.write_text(json.dumps(types))
    assert load(PLAIN).quantization == "ModelSlim W4A8_DYNAMIC and W8A8" and "ModelSlim" in load(PLAIN).notes[0]
    assert load_model(tmp_path / "config.json").quantization == load(PLAIN).quantization
    description.write_text("{")
    with pytest.raises(ValueError, match=r"quant_model_description\.json cannot be read"):
        load(PLAIN)


def test_the_activation_tells_whether_the_mlp_has_a_gate(load):
    assert [load(PLAIN | {"hidden_act": word}).layers[0].mlp.matrices for word in (" SiLU", "gelu_new")] == [3, 2]
    assert "gated_mlp" in load(PLAIN | {"hidden_act": "snake"}).lacking


def test_nested_configs_and_diffusers(load):
    omni = load({"thinker_config": {"text_config": PLAIN, "audio_config": {}}, "talker_config": PLAIN})
    assert omni.geometry == Geometry(8, 8, 64, 64) and [note.split()[1] for note in omni.not_priced] == [
        "talker",
        "audio",
    ]
    sizes = {"num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960, "num_layers": 30}
    wan = load({"_class_name": "WanTransformer3DModel", **sizes})
    assert wan.layers == MODELS["wan2.1-1.3b"].layers and not wan.causal


@pytest.mark.parametrize(
    ("config", "match"),
    [
        (default_config("mamba2"), "has no attention"),
        (PLAIN | {"num_attention_heads": 10**6, "head_dim": 1}, "limit of 4,096"),
        (PLAIN | {"num_hidden_layers": 10**9}, "limit of 1,024"),
        (PLAIN | {"layer_types": ["full_attention"]}, "types of 1"),
        (PLAIN | {"block_configs": [block(4)]}, "block_configs .* at 1"),
        (PLAIN | {"use_sliding_window": "maybe"}, "neither true nor false"),
    ],
)
def test_configs_that_are_refused(load, config, match):
    with pytest.raises(ValueError, match=match):
        load(config)


def test_one_geometry_says_whose_it_is_and_leads_back_to_the_layers(load, tmp_path):
    assert "22 of its 26 layers (windowed" in PRESETS["gemma-3-1b"].note
    model = load({"n_head": 12, "n_embd": 768})
    assert "has no num_hidden_layers" in model.lacking and load_model(find_model(tmp_path)) == model

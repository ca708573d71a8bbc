"""Real models, as their layers or as one layer's heads: presets, and config.json as models write it."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from spkit.errors import suggestion
from spkit.models.config import Config
from spkit.models.layers import Attention, Geometry, Model
from spkit.models.reading import read_model

__all__ = ["MODELS", "PRESETS", "Attention", "Geometry", "Model", "find_model", "load_model"]

_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "intermediate_size",
    "vocab_size",
)


def _config(*sizes: int, **rest: Any) -> dict[str, Any]:
    return dict(zip(_SIZES, sizes, strict=True), **rest)


# Well-known models, as the keys of their configs that bear on cost.
_CONFIGS = {
    "gpt2": _config(12, 768, 12, 12, 64, 3072, 50257, model_type="gpt2", n_positions=1024),
    "smollm2-135m": _config(30, 576, 9, 3, 64, 1536, 49152, tie_word_embeddings=True),
    "qwen2.5-0.5b": _config(24, 896, 14, 2, 64, 4864, 151936, tie_word_embeddings=True),
    "qwen2.5-7b": _config(28, 3584, 28, 4, 128, 18944, 152064),
    "qwen2.5-14b": _config(48, 5120, 40, 8, 128, 13824, 152064),
    "qwen3-30b-a3b": _config(
        48, 2048, 32, 4, 128, 6144, 151936, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768
    ),
    "qwen3-32b": _config(64, 5120, 64, 8, 128, 25600, 151936),
    "llama-3.1-8b": _config(32, 4096, 32, 8, 128, 14336, 128256),
    "llama-3.1-70b": _config(80, 8192, 64, 8, 128, 28672, 128256),
    "phi-4": _config(40, 5120, 40, 10, 128, 17920, 100352),
    "gemma-3-1b": _config(26, 1152, 4, 1, 256, 6912, 262144, model_type="gemma3_text", sliding_window=512),
    "falcon-7b": _config(32, 4544, 71, 1, 64, 18176, 65024, model_type="falcon"),
    "wan2.1-1.3b": _config(30, 1536, 12, 12, 128, 8960, 0, _class_name="WanTransformer3DModel"),
    "deepseek-v3": _config(
        61, 7168, 128, 128, 192, 18432, 129280,
        qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128, kv_lora_rank=512, q_lora_rank=1536,
        n_routed_experts=256, n_shared_experts=1, num_experts_per_tok=8, moe_intermediate_size=2048,
        first_k_dense_replace=3, num_nextn_predict_layers=1,
    ),
}  # fmt: skip


MODELS = {name: read_model(Config.of(values, name), name) for name, values in _CONFIGS.items()}
PRESETS = {name: model.geometry for name, model in MODELS.items()}


def find_model(model: "str | Path | Geometry | Model") -> Geometry:
    """The geometry of a model's commonest attention layer. Its `note` says which that is."""
    if isinstance(model, Geometry):
        return model
    if isinstance(model, Model):
        return model.geometry
    return replace(load_model(model).geometry, source=str(model).strip())


def load_model(model: "str | Path | Geometry | Model") -> Model:
    """The layers of a preset, a config.json, its folder or a Hugging Face id. Only the last needs a network."""
    if isinstance(model, Model):
        return model
    text = (model.source or model.name) if isinstance(model, Geometry) else str(model).strip()
    path = Path(text).expanduser()
    config = path / "config.json" if path.is_dir() else path
    if config.is_file():
        return read_model(Config.load(config), text)
    is_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", text) and not text.endswith(".json")
    if is_id or "/" not in text:
        for name, preset in MODELS.items():
            if _plain(name) == _plain(path.name):
                return preset
    if not is_id or path.is_dir():
        raise ValueError(
            f"model: {text!r} is not a preset, a config.json, a folder that holds one, or a Hugging Face id."
            f"{suggestion(text.lower(), PRESETS)} The presets are {', '.join(PRESETS)}."
        )
    from huggingface_hub import hf_hub_download

    try:
        config = Path(hf_hub_download(text, "config.json"))
    except Exception as error:  # the hub's errors share no narrower base
        raise ValueError(
            f"model: {text!r} is not a local path, and its config.json could not be fetched from the Hugging Face Hub "
            f"({type(error).__name__}).{suggestion(path.name.lower(), PRESETS)} Pass a preset or a config.json."
        ) from error
    return read_model(Config.load(config), text)


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", re.sub(r"-(instruct|it|pt)$", "", name.lower()))

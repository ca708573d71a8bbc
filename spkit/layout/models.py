"""The head geometry of real models: presets, and config.json as models write it."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from spkit.layout.errors import suggestion, whole


@dataclass(frozen=True)
class Geometry:
    heads: int
    kv_heads: int
    head_dim: int
    v_dim: int
    hidden_size: int = 0  # by default heads * head_dim
    name: str = field(default="", compare=False)
    source: str = field(default="", compare=False, repr=False)  # the id or path that was given, for the weights

    def __post_init__(self) -> None:
        if min(self.heads, self.kv_heads, self.head_dim, self.v_dim) < 1:
            raise ValueError(f"Head counts and sizes must be at least 1, not {self}.")
        object.__setattr__(self, "hidden_size", self.hidden_size or self.heads * self.head_dim)
        if not self.name:
            object.__setattr__(self, "name", f"{self.heads}/{self.kv_heads}/{self.head_dim}/{self.v_dim}")
        if self.heads % self.kv_heads:
            raise ValueError(
                f"k has {self.kv_heads} heads, which does not divide q's {self.heads}. "
                "Pass K/V heads that divide the query heads."
            )

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """[heads, dim] of q, k and v."""
        return (self.heads, self.head_dim), (self.kv_heads, self.head_dim), (self.kv_heads, self.v_dim)


PRESETS = {
    name: Geometry(*sizes, name=name)
    for name, sizes in {
        "gpt2": (12, 12, 64, 64, 768),
        "smollm2-135m": (9, 3, 64, 64, 576),
        "qwen2.5-0.5b": (14, 2, 64, 64, 896),
        "qwen2.5-7b": (28, 4, 128, 128, 3584),
        "qwen2.5-14b": (40, 8, 128, 128, 5120),
        "qwen3-30b-a3b": (32, 4, 128, 128, 2048),
        "llama-3.1-8b": (32, 8, 128, 128, 4096),
        "llama-3.1-70b": (64, 8, 128, 128, 8192),
        "phi-4": (40, 10, 128, 128, 5120),
        "gemma-3-1b": (4, 1, 256, 256, 1152),
        "falcon-7b": (71, 1, 64, 64, 4544),
        "wan2.1-1.3b": (12, 12, 128, 128, 1536),
        "deepseek-v3": (128, 128, 192, 128, 7168),
    }.items()
}


_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads", "kv_n_heads", "multi_query_group_num")


def find_model(model: "str | Path | Geometry") -> Geometry:
    """The geometry of a preset, a config.json, its folder or a Hugging Face id. Only the last needs a network."""
    if isinstance(model, Geometry):
        return model
    text = str(model).strip()
    path = Path(text).expanduser()
    config = path / "config.json" if path.is_dir() else path
    if config.is_file():
        return read_config(config, text)
    is_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", text) and not text.endswith(".json")
    if is_id or "/" not in text:
        for name, preset in PRESETS.items():
            if _plain(name) == _plain(path.name):
                return replace(preset, source=text)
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
    return read_config(config, text)


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", re.sub(r"-(instruct|it|pt)$", "", name.lower()))


def read_config(path: Path, name: str) -> Geometry:
    try:
        config = json.loads(path.read_bytes())  # from bytes, json finds the encoding and skips a BOM
    except (OSError, ValueError) as error:
        raise ValueError(f"model: {path} cannot be read as JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"model: {path} holds a {type(config).__name__}, not a model's config.")
    for nested in ("text_config", "llm_config", "language_config"):
        if isinstance(config.get(nested), dict):
            config = config[nested]
    if isinstance(config.get("attn_config"), dict):  # DBRX and MPT
        config = config["attn_config"] | config

    def size(*names: str, default: int | None = None) -> int:
        for key in names:
            value: Any = config.get(key)
            if value is not None:
                digits = re.fullmatch(r"(\d+)(\.0*)?", str(value).strip())
                return whole(f"model: {key} in {path}", int(digits[1]) if digits else value)
        if default is None:
            raise ValueError(f"model: {path} has no {names[0]} (nor {', '.join(names[1:])}).")
        return default

    heads = size("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads")
    hidden = size("hidden_size", "n_embd", "n_embed", "d_model", "dim")
    # Falcon-7B writes num_kv_heads = 71 beside multi_query, and has one.
    multi_query = config.get("multi_query") or config.get("attn_type") == "multiquery_attention"
    kv_heads = 1 if multi_query and not config.get("new_decoder_architecture") else size(*_KV_HEADS, default=heads)
    if config.get("qk_nope_head_dim"):  # latent attention
        head_dim = size("qk_nope_head_dim") + size("qk_rope_head_dim", default=0)
    else:
        head_dim = size("head_dim", "d_kv", "kv_channels", default=None if hidden % heads else hidden // heads)
    if heads % kv_heads:
        raise ValueError(f"model: {path} has {kv_heads} K/V heads, which does not divide its {heads} query heads.")
    return Geometry(heads, kv_heads, head_dim, size("v_head_dim", default=head_dim), hidden, name, name)

"""Real models, as their layers or as one layer's heads: presets, and config.json as models write it."""

import re
from dataclasses import replace
from pathlib import Path

from spkit.errors import suggestion
from spkit.models.config import Config
from spkit.models.layers import Attention, Geometry, Model
from spkit.models.presets import CONFIGS
from spkit.models.reading import read_model

__all__ = ["MODELS", "PRESETS", "Attention", "Geometry", "Model", "find_model", "load_model"]

MODELS = {name: read_model(Config.of(values, name), name) for name, values in CONFIGS.items()}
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

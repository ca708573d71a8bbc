"""Released notebooks import from here what is now in `spkit.models`."""

from spkit.models import MODELS, PRESETS, Attention, Geometry, Model, find_model, load_model

__all__ = ["MODELS", "PRESETS", "Attention", "Geometry", "Model", "find_model", "load_model"]

"""Each notebook's methods, controls and findings. `real_model` needs the `hf` extra, and is imported by name."""

from spkit.studies import ascend, attention, decode, documents, module, padding, strategies, whole_model

__all__ = ["ascend", "attention", "decode", "documents", "module", "padding", "strategies", "whole_model"]

"""Each notebook's methods, controls and findings. `real_model` needs the `hf` extra, and is imported by name."""

from spkit.studies import ascend, attention, padding, strategies

__all__ = ["ascend", "attention", "padding", "strategies"]

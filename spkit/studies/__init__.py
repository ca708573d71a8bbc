"""Each notebook's methods, controls and findings. `real_model` needs the `hf` extra, and is imported by name."""

from spkit.studies import ascend, attention, module, padding, strategies

__all__ = ["ascend", "attention", "module", "padding", "strategies"]

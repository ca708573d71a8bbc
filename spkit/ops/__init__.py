"""What would go into a model: collectives and attention. Start with ulysses.py."""

from spkit.errors import explaining_missing_cann

with explaining_missing_cann():
    import torch  # noqa: F401

"""What would go into a model: collectives, attention and the 310P shims."""

from spkit.layout.errors import explaining_missing_cann

with explaining_missing_cann():
    import torch  # noqa: F401

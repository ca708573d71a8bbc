"""Released notebooks import from here what is now in `spkit.ops.tile`."""

from spkit.ops.tile import Partial

__all__ = ["Partial"]

"""Released notebooks import from here what is now in `spkit.ascend.shims_310p`."""

from spkit.ascend.shims_310p import reduce_int64

__all__ = ["reduce_int64"]

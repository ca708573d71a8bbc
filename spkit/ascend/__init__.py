"""Ascend NPUs: what each chip can do, and the 310P shims."""

from typing import TYPE_CHECKING, Any

from spkit.ascend.shims_310p import shims
from spkit.errors import UnsupportedCollective
from spkit.layout.chips import CHIPS, Chip, find_chip
from spkit.ops.groups import assume

if TYPE_CHECKING:
    from spkit.meter.emulation import emulate

__all__ = ["CHIPS", "Chip", "UnsupportedCollective", "assume", "emulate", "find_chip", "shims"]


def __getattr__(name: str) -> Any:
    """`emulate` loads on first use, since it is built on the meter, which a model does not need."""
    if name != "emulate":
        raise AttributeError(f"module 'spkit.ascend' has no attribute {name!r}")
    from spkit.meter.emulation import emulate

    return emulate

"""Ascend NPUs: what each chip can do, its emulation on the CPU, and the 310P shims."""

from spkit.layout.chips import CHIPS, Chip, find_chip
from spkit.layout.errors import UnsupportedCollective
from spkit.ops.shims import shims
from spkit.ops.transport import assume
from spkit.runtime.emulation import emulate

__all__ = ["CHIPS", "Chip", "UnsupportedCollective", "assume", "emulate", "find_chip", "shims"]

"""Ascend NPUs: what each chip can do, its emulation on the CPU, and the 310P shims."""

from spkit.ascend.emulation import emulate
from spkit.ascend.stand_ins import shims
from spkit.layout.chips import CHIPS, Chip, find_chip
from spkit.layout.errors import UnsupportedCollective
from spkit.ops.groups import assume

__all__ = ["CHIPS", "Chip", "UnsupportedCollective", "assume", "emulate", "find_chip", "shims"]

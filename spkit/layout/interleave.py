"""Where a growing KV cache keeps its tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from spkit.errors import whole


@dataclass(frozen=True)
class Interleave:
    """Runs of `run` tokens go to the ranks in turn, so a token's place does not depend on the final length."""

    world_size: int
    run: int = 1

    def __post_init__(self) -> None:
        whole("world_size", self.world_size)
        whole("interleave", self.run)

    def tokens(self, rank: int, seq_len: int) -> np.ndarray:
        if not 0 <= rank < self.world_size:
            raise ValueError(f"rank must be from 0 to {self.world_size - 1}, not {rank}.")
        return np.flatnonzero(np.arange(seq_len) // self.run % self.world_size == rank)

    def rows_before(self, rank: int, position: Any) -> Any:
        """How many of `rank`'s tokens come before a position, or before each of an array of them."""
        turns, rest = divmod(position, self.run * self.world_size)
        return turns * self.run + np.clip(rest - rank * self.run, 0, self.run)

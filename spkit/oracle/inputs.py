"""Seeded inputs, of which a rank draws only the rows that it needs. They are the same for every P and layout."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from spkit.layout.padding import Layout
from spkit.layout.problem import Problem

DIRT = 1000.0  # what pad rows hold: large, so that a leak shows, and finite, since some chips turn NaN into 0
_BLOCK = 128  # tokens that are drawn from one seed
_NAMES = ("q", "k", "v", "upstream")


def large_gain(dtype: str) -> int:
    """For q and k, so that an exponential of their scores overflows: at 710 in float64, and by 89 in the others."""
    return 24 if dtype == "float64" else 8


def normal_rows(seed: Sequence[int], tokens: np.ndarray, shape: Sequence[int]) -> Tensor:
    """[tokens, *shape], in float32. The tokens rise, and each one's row depends on it and on the seed alone."""
    rows = np.empty((len(tokens), *shape), np.float32)
    blocks, starts = np.unique(tokens // _BLOCK, return_index=True)
    for block, start, stop in zip(blocks, starts, [*starts[1:], len(tokens)]):
        within = tokens[start:stop] % _BLOCK
        generator = np.random.default_rng([*seed, block])
        rows[start:stop] = generator.standard_normal((within[-1] + 1, *shape), np.float32)[within]
    return torch.from_numpy(rows)


def tokens_of(layout: Layout, rank: int) -> np.ndarray:
    """The positions of a shard's real rows."""
    return layout.positions(rank)[layout.real_rows(rank)].numpy()


@dataclass(frozen=True)
class Inputs:
    """Of one attention call.

    Args:
        values: "random"; "large", whose scores overflow an exponential; or a probe with Q = K = 0, where V is each
            token's number ("tokens") or each K/V head's ("heads").
    """

    problem: Problem
    seed: int
    values: str
    scale: float

    def draw(self, name: str, tokens: np.ndarray) -> Tensor:
        """Those rows of q, k, v or the upstream gradient, on the CPU: [batch, tokens, heads, dim]"""
        problem, geometry = self.problem, self.problem.geometry
        if name == "v" and problem.latent:
            return self.draw("k", tokens)[..., : geometry.v_dim]
        stream = _NAMES.index(name)
        heads, dim = (*geometry.shapes, (geometry.heads, geometry.v_dim))[stream]
        x = normal_rows((self.seed, stream), tokens, (problem.batch, heads, dim)).transpose(0, 1)

        if self.values == "large" and name in ("q", "k"):
            x *= large_gain(problem.dtype)
        elif self.values in ("tokens", "heads"):
            numbers = torch.from_numpy(tokens + 1)[:, None] if self.values == "tokens" else torch.arange(heads)
            x[:] = numbers[..., None] if name == "v" else {"q": 0, "k": 0, "upstream": 1}[name]
        return x.to(getattr(torch, problem.dtype)).contiguous()

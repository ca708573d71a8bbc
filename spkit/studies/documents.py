"""Packs of documents with realistic lengths, for those who have no file of their own."""

import random

from spkit.lab.documents import Documents

# The lengths of 13,463,214 documents, as published with MagiAttention (SandAI-org, Apache-2.0): each bin's longest
# length, and its percentage.
LENGTH_BINS = {
    10: 0.22, 50: 2.91, 100: 5.20, 200: 10.23, 500: 28.19, 1024: 24.64, 2048: 15.65, 4096: 7.34, 8192: 3.05,
    16384: 1.29, 32768: 0.85, 65536: 0.14, 131072: 0.17, 196608: 0.14,
}  # fmt: skip
_SAMPLE = 50_000


def published(longest: int, seed: int = 0) -> Documents:
    """A sample of those lengths, drawn evenly within a bin, rounded up to a multiple of 16, and cut to `longest`."""
    chance, stops = random.Random(seed), list(LENGTH_BINS)
    bins = chance.choices(list(zip([0, *stops], stops)), list(LENGTH_BINS.values()), k=_SAMPLE)
    return Documents(tuple(min(-(-chance.randint(start + 1, stop) // 16) * 16, longest) for start, stop in bins))

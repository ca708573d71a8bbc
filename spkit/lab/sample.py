"""Which query rows get a float64 answer, where there are too many to give one to all."""

import random
from itertools import pairwise

from spkit.layout.problem import Problem

_ALL_ROWS_UP_TO = 256
_RANDOM_ROWS = 64
_KERNEL_BLOCK = 128  # kernels cut queries and keys into blocks of this many rows, or of a multiple
_MOST_EDGES = 64  # of documents, and of blocks. A limit keeps the reference's work linear in S.


def sampled_rows(problem: Problem, seed: int, most_scores: int) -> list[int]:
    """All rows, if that makes no more than `most_scores` query-key pairs. Otherwise edges and a seeded choice."""
    padding, bounds, chance = problem.padding, problem.mask.bounds, random.Random(seed)
    seq_len = padding.seq_len
    affordable = most_scores // (problem.batch * problem.geometry.heads * seq_len)
    if seq_len <= max(affordable, _ALL_ROWS_UP_TO):
        return list(range(seq_len))

    spans = [span for rank in range(padding.world_size) for span in padding.spans(rank)]
    shard_edges = {at for span in spans for at in (span.start, span.stop)}
    # A kernel counts its blocks from the start of the sequence, of a document, or of a shard's part of one.
    runs = [(0, seq_len), *pairwise(bounds), *pairwise(sorted({*shard_edges, *bounds}))]
    block_edges = {at for start, stop in runs for at in range(start + _KERNEL_BLOCK, stop, _KERNEL_BLOCK)}

    edges = set(shard_edges)
    if len(edges) > (most := 2 * padding.world_size + _MOST_EDGES):  # a layout may have thousands of spans
        edges = set(chance.sample(sorted(edges), most))
    for many in (sorted(bounds), sorted(block_edges)):
        edges.update(chance.sample(many, min(len(many), _MOST_EDGES)))
    rows = {row for edge in edges for row in (edge - 1, edge) if 0 <= row < seq_len}
    return sorted(rows.union(chance.sample(range(seq_len), max(_RANDOM_ROWS, affordable - len(rows)))))

"""The right answers for a long sequence. Each rank solves and judges its own rows, and only errors go to the judge.

A sample of its queries is solved in float64, and sets the tolerance. Every row of its output and gradients is then
solved in float32 on its device, and that answer's own error on the sample is allowed on top.
"""

import random
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, pairwise

import numpy as np
import torch
from torch import Tensor

from spkit.layout.problem import Problem
from spkit.ops.groups import Group, current_device, rank_and_size
from spkit.oracle.blockwise import Blockwise, Rows
from spkit.oracle.comparison import OUTPUT, Comparison, Expected, Part, row_gaps
from spkit.oracle.errors import Errors
from spkit.oracle.inputs import Inputs, tokens_of
from spkit.oracle.reference import DK, DQ, DV, PARTS, shape_fault, shape_of
from spkit.oracle.runs import Convert, Results
from spkit.oracle.together import pass_on, widest
from spkit.oracle.tolerance import expect, wide
from spkit.oracle.widening import widened
from spkit.ranks.devices import on_first_rank

_RANDOM_ROWS = 64
_ROWS_OF_EACH_RANK = 16  # spread over its shard, so that every rank can measure a tolerance
_KERNEL_BLOCK = 128  # kernels cut queries and keys into blocks of this many rows, or of a multiple
_MOST_EDGES = 64  # of documents, and of blocks. A limit keeps the sample's work linear in S.


@dataclass(frozen=True)
class LongAnswers:
    """One rank's. A rank without tokens has none."""

    problem: Problem
    sample: dict[Part, Expected]  # of the output and of dq, which need no other query's float64 answer
    every_row: dict[Part, Expected]

    @classmethod
    def solve(cls, inputs: Inputs, any_kernel: bool, most_scores: int, group: Group) -> "LongAnswers":
        problem, rank = inputs.problem, rank_and_size(group)[0]
        tokens = tokens_of(problem.padding, rank)
        is_sampled = np.isin(tokens, sampled_rows(problem, inputs.seed, most_scores))
        is_sampled[:: len(tokens) // _ROWS_OF_EACH_RANK + 1] = True

        measured = _expect_sample(inputs, rank, np.flatnonzero(is_sampled), any_kernel) if len(tokens) else []
        sample = {each.part: each for each in widest(measured, group)}
        solved = _solve_every_row(inputs, group)
        # dk and dv have no float64 answer. They are sums of the same terms as dq, and are held to what it is.
        like = {OUTPUT: OUTPUT, DQ: DQ, DK: DQ, DV: DQ} if sample else {}
        every_row = [
            _expect_every_row(part, solved[part], sample[known], solved[known], problem.dtype)
            for part, known in like.items()
        ]
        return cls(problem, sample, {each.part: each for each in widest(every_row, group)})

    def judge(self, out: object, grads: list[Tensor], backward: bool, group: Group) -> Errors:
        def in_order(by_rank: list[list[Comparison]]) -> Errors:
            return Errors.of(sorted(chain(*by_rank), key=lambda found: PARTS.index(found.part)))

        fault = on_first_rank(partial(shape_fault, self.problem), shape_of(out), group)
        if not self.sample:
            mine = []
        elif fault:
            mine = [self.sample[OUTPUT].flawed("shape", *fault)]
        else:
            assert isinstance(out, Tensor)
            mine = self._compare([out, *grads], rank_and_size(group)[0])
            if backward and not grads:
                mine.append(self.sample[DQ].flawed("no gradient", "The output has no gradient."))
        return on_first_rank(in_order, mine, group)

    def _compare(self, results: list[Tensor], rank: int) -> list[Comparison]:
        tokens, comparisons = tokens_of(self.problem.padding, rank), []
        for part, result in zip(PARTS, results):
            got = result.detach()[:, self.problem.padding.real_rows(rank)].cpu().transpose(0, 1)
            for expected in filter(None, (self.sample.get(part), self.every_row[part])):
                found = expected.compare(got)
                if found.row is not None:  # one rank's factor is not the whole result's
                    found = replace(found, row=int(tokens[found.row]), factor=None).placed(self.problem.padding)
                comparisons.append(found)
        return comparisons


def _expect_sample(inputs: Inputs, rank: int, rows: np.ndarray, any_kernel: bool) -> list[Expected]:
    """For those rows of the shard. What they add to each other's dk and dv has a say in the gradients' tolerance."""
    queries = tokens_of(inputs.problem.padding, rank)[rows]

    @cache
    def solved(convert: Convert, as_a_kernel: bool) -> dict[Part, Rows]:
        keys_at_once = _KERNEL_BLOCK if as_a_kernel else None
        solver = Blockwise(inputs, rank, queries, convert, keys_at_once, any_kernel)
        first_row, *of_keys = solver.backward(rank)
        dk, dv = (Rows(*(x[rows - first_row] for x in gradient)) for gradient in of_keys)
        del of_keys
        for shard in solver.shards[1:]:
            solver.backward(shard)
        return dict(zip(PARTS, (solver.out, solver.dq, dk, dv)))

    def values(convert: Convert, as_a_kernel: bool = False) -> Results:
        return {part: found.values for part, found in solved(convert, as_a_kernel).items()}

    expected = expect(
        values,
        getattr(torch, inputs.problem.dtype),
        current_device(),
        kernels=[partial(values, as_a_kernel=True)],
        least_sizes={part: found.terms.sqrt() for part, found in solved(widened, False).items()},
    )
    shared = tuple(map(max, *(expected[part].row_tolerances for part in (DQ, DK, DV))))
    expected[DQ] = replace(expected[DQ], row_tolerances=shared)
    return [replace(expected[part], rows=torch.from_numpy(rows)) for part in (OUTPUT, DQ)]


def _solve_every_row(inputs: Inputs, group: Group) -> dict[Part, Rows]:
    """In each step, a rank works out what its queries add to one shard's dk and dv, and hands that to its holder."""
    rank, dtype = rank_and_size(group)[0], wide(getattr(torch, inputs.problem.dtype))
    solver = Blockwise(inputs, rank, tokens_of(inputs.problem.padding, rank), lambda x: x.to(current_device(), dtype))
    _, dk, dv = solver.backward(rank)  # of the whole shard, since every token sees itself
    for step, shard in enumerate(solver.shards[1:], 1):
        theirs = solver.backward(shard)
        first_row = int(pass_on(torch.tensor([theirs.first_row]), step, group))
        for total, part in zip((*dk, *dv), (*theirs.dk, *theirs.dv)):
            arrived = pass_on(part, step, group)
            total[first_row : first_row + len(arrived)] += arrived
    return dict(zip(PARTS, (solver.out, solver.dq, dk, dv)))


def _expect_every_row(part: Part, solved: Rows, sample: Expected, on_sample: Rows, dtype: str) -> Expected:
    """`on_sample` is the float32 answer to the part that `sample` is of."""
    gaps = row_gaps(on_sample.values[sample.rows], sample.values)
    its_errors = [float((gap / sample.sizes).max()) for gap in gaps]
    if its_errors[0] > sample.row_tolerances[0]:
        raise ArithmeticError(f"Plain matmuls are off by {its_errors[0]:.3g} on this device, and cannot be the judge.")
    sizes = row_gaps(solved.values).rms.maximum(solved.terms.sqrt()).clamp(min=torch.finfo(getattr(torch, dtype)).tiny)
    limits = tuple(limit + error for limit, error in zip(sample.row_tolerances, its_errors))
    return Expected(part, solved.values, sizes, limits, tolerance=None)


def sampled_rows(problem: Problem, seed: int, most_scores: int) -> list[int]:
    """Queries for a float64 answer: those at edges, and more at random, up to `most_scores` query-key pairs."""
    padding, bounds, chance = problem.padding, problem.mask.bounds, random.Random(seed)
    seq_len = padding.seq_len
    affordable = most_scores // (problem.batch * problem.geometry.heads * seq_len)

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

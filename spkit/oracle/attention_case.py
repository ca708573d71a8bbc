"""Seeded attention inputs, and the judge of what the ranks make of them.

A sample of query rows is solved in float64, and sets the tolerance. A cheaper oracle solves every other output row.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from spkit.layout.problem import Problem
from spkit.ops.groups import Group, current_device, rank_and_size
from spkit.oracle.comparison import OUTPUT, Comparison, Errors, Expected, Part, row_gaps
from spkit.oracle.harness import Trial
from spkit.oracle.reference import DK, DQ, DV, Kernel, Reference, by_definition, by_merging, by_torch
from spkit.oracle.tolerance import expect
from spkit.ranks.devices import on_first_rank

DIRT = 1000.0  # what pad rows hold: large, so that a leak shows, and finite, since some chips turn NaN into 0


_ALL_ROWS_UP_TO = 256
_RANDOM_ROWS = 64
_KERNEL_BLOCK = 128  # kernels cut queries and keys into blocks of this many rows, or of a multiple
_MOST_EDGES = 64  # of documents, and of blocks. A limit keeps the reference's work linear in S.


def large_gain(dtype: str) -> int:
    """For q and k, so that an exponential of their scores overflows: at 710 in float64, and by 89 in the others."""
    return 24 if dtype == "float64" else 8


class _Returned(NamedTuple):
    """What one rank brings to be judged."""

    shape: list[int] | str  # of its output, or the name of what it returned in a tensor's place
    parts: list[Tensor]  # the output, and then the gradients if there are any
    cheap_answer: Tensor | None


@dataclass(frozen=True)
class AttentionCase:
    """One attention call's inputs, and the judge of what comes back.

    Args:
        values: "random"; "large", whose scores overflow an exponential; or a probe with Q = K = 0, where V is each
            token's number ("tokens") or each K/V head's ("heads").
        any_kernel: For code whose kernel is unknown, and may keep its scores in the inputs' dtype.
        most_scores: How many query-key pairs the float64 sample may have, beyond the rows that it needs.
    """

    problem: Problem
    seed: int = 0
    values: str = "random"
    any_kernel: bool = False
    scale: float | None = None
    most_scores: int = 2**22
    _cheap_answers: dict[int, Tensor] = field(default_factory=dict, init=False, compare=False, repr=False)  # by rank

    @cached_property
    def rows(self) -> Tensor:
        return torch.tensor(sampled_rows(self.problem, self.seed, self.most_scores))

    @cached_property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The whole q, k and v, and the upstream gradient of the sampled rows.

        The other rows' upstream gradient is zero, which gives every entry of dq, dk and dv a float64 answer.
        """
        problem, generator = self.problem, torch.Generator().manual_seed(self.seed)
        geometry, seq_len = problem.geometry, problem.padding.seq_len
        q, k, v = (torch.randn(problem.batch, seq_len, *shape, generator=generator) for shape in geometry.shapes)
        upstream = torch.randn(problem.batch, len(self.rows), geometry.heads, geometry.v_dim, generator=generator)
        if self.values == "large":
            q, k = q * large_gain(problem.dtype), k * large_gain(problem.dtype)
        elif self.values != "random":
            numbers = torch.arange(1, seq_len + 1)[:, None] if self.values == "tokens" else torch.arange(v.size(2))
            q, k, v, upstream = q * 0, k * 0, v * 0 + numbers[..., None], upstream * 0 + 1
        if problem.latent:
            v = k[..., : geometry.v_dim]
        dtype = getattr(torch, problem.dtype)
        return q.to(dtype), k.to(dtype), v.to(dtype), upstream.to(dtype)

    def shards(self, rank: int, fill: float = DIRT) -> list[Tensor]:
        shards = (self.problem.padding.shard(x, rank, dim=1, fill=fill) for x in self.tensors[:3])
        return [x.to(current_device()).requires_grad_() for x in shards]

    def upstream(self, rank: int) -> Tensor:
        padding, sampled = self.problem.padding, self.tensors[3]
        shard, positions = (
            sampled.new_zeros(sampled.size(0), padding.shard_len, *sampled.shape[2:]),
            padding.positions(rank),
        )
        is_sampled = torch.isin(positions, self.rows)
        shard[:, is_sampled] = sampled[:, torch.searchsorted(self.rows, positions[is_sampled])]
        return shard.to(current_device())

    def trial(self, call: Callable[..., Tensor], group: Group, *, backward: bool = True, fill: float = DIRT) -> Trial:
        """`call(q, k, v)` on this rank's shards. The right answers are worked out now, before any of it runs."""
        rank = rank_and_size(group)[0]
        inputs, upstream = self.shards(rank, fill), self.upstream(rank)
        self._cheap_answer(rank)
        if rank == 0:
            _ = self._expected

        def gradients(out: Tensor) -> Sequence[Tensor]:
            return torch.autograd.grad(out, inputs, upstream.to(out.dtype), materialize_grads=True)

        return Trial(
            forward=lambda: call(*(x if torch.is_grad_enabled() else x.detach() for x in inputs)),
            judge=lambda out, grads: self.judge(out, grads, group, backward=backward),
            backward=gradients if backward else None,
            can_backward=lambda out: isinstance(out, Tensor) and out.shape == upstream.shape and out.requires_grad,
        )

    def judge(self, out: object, grads: Sequence[Tensor] | None, group: Group = None, backward: bool = True) -> Errors:
        """Every rank of the group calls this with its own results, and gets the errors of the whole sequence."""
        cheap_answer = self._cheap_answer(rank_and_size(group)[0])
        if isinstance(out, Tensor):
            mine = _Returned(list(out.shape), [x.detach().cpu() for x in (out, *(grads or ()))], cheap_answer)
        else:
            mine = _Returned(type(out).__name__, [], cheap_answer)
        return on_first_rank(lambda by_rank: Errors.of(self._compare(by_rank, backward)), mine, group)

    def _compare(self, by_rank: list[_Returned], backward: bool) -> Iterator[Comparison]:
        padding, geometry, expected = self.problem.padding, self.problem.geometry, self._expected

        def whole(shards: list[Tensor]) -> Tensor:
            """By rank [batch, seq/P, heads, dim] -> [seq, batch, heads, dim]"""
            return padding.from_rank_order(torch.cat([x.transpose(0, 1) for x in shards]))

        shape = [self.problem.batch, padding.shard_len, geometry.heads, geometry.v_dim]
        for rank, returned in enumerate(by_rank):
            if returned.shape != shape:
                note = f"Rank {rank} returned {returned.shape}, and its shard is {shape}."
                yield expected[OUTPUT].flawed("shape", note, rank)
                return

        out, *grads = (whole(list(shards)) for shards in zip(*(returned.parts for returned in by_rank)))
        checks = [(expected[OUTPUT], out)]
        if cheap_answers := [r.cheap_answer for r in by_rank if r.cheap_answer is not None]:
            checks.append((self._every_row(whole(cheap_answers)), out))
        if grads:
            checks += zip((expected[DQ], expected[DK], expected[DV]), grads)
            if len(self.rows) < padding.seq_len:
                checks.append((self._dq_of_other_rows(), grads[0]))
        yield from (right.compare(got).placed(padding) for right, got in checks)
        if backward and not grads:
            yield expected[DQ].flawed("no gradient", "The output has no gradient.")

    @cached_property
    def _reference(self) -> Reference:
        scale = self.problem.geometry.head_dim**-0.5 if self.scale is None else self.scale
        return Reference(self.problem, self.tensors, self.rows, scale)

    def _cheap_answer(self, rank: int) -> Tensor | None:
        """None where the sample has every row."""
        if len(self.rows) < self.problem.padding.seq_len and rank not in self._cheap_answers:
            self._cheap_answers[rank] = self._reference.shard_output(rank)
        return self._cheap_answers.get(rank)

    @cached_property
    def _expected(self) -> dict[Part, Expected]:
        kernels: list[Kernel] = [by_torch, partial(by_merging, self.problem.padding.world_size)]
        if self.any_kernel:
            kernels.append(by_definition)
        expected = expect(
            partial(self._reference.solve, by_definition),
            self.tensors[0].dtype,
            current_device(),
            kernels=[partial(self._reference.solve, kernel) for kernel in kernels],
            least_sizes=self._reference.sizes_of_terms(),
        )
        # Where one key has all the weight, dq and dk cancel exactly in some kernels and only nearly in others.
        shared = tuple(map(max, *(expected[part].row_tolerances for part in (DQ, DK, DV))))
        expected |= {part: replace(expected[part], row_tolerances=shared) for part in (DQ, DK)}
        return expected | {part: replace(expected[part], rows=self.rows) for part in (OUTPUT, DQ)}

    def _every_row(self, cheap_answer: Tensor) -> Expected:
        """The cheaper answer is itself off by a little. The float64 rows tell how much, and that is allowed too."""
        sample = self._expected[OUTPUT]
        its_errors = [float((gap / sample.sizes).max()) for gap in row_gaps(cheap_answer[self.rows], sample.values)]
        if its_errors[0] > sample.row_tolerances[0]:
            raise ArithmeticError(f"torch's own attention is off by {its_errors[0]:.3g} here, and cannot be the judge.")
        sizes = row_gaps(cheap_answer).rms.clamp(min=torch.finfo(self.tensors[0].dtype).tiny)
        limits = tuple(limit + error for limit, error in zip(sample.row_tolerances, its_errors))
        return Expected(OUTPUT, cheap_answer, sizes, limits, tolerance=None)

    def _dq_of_other_rows(self) -> Expected:
        sample, everything = self._expected[DQ], torch.arange(self.problem.padding.seq_len)
        rows = everything[~torch.isin(everything, self.rows)]
        zeros = torch.zeros(()).expand(len(rows), *sample.values.shape[1:])
        return Expected(DQ, zeros, sample.sizes.median().expand(len(rows)), sample.row_tolerances, None, rows)


def sampled_rows(problem: Problem, seed: int, most_scores: int) -> list[int]:
    """The queries that get a float64 answer: all, up to `most_scores` query-key pairs, or else edges and a few more."""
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

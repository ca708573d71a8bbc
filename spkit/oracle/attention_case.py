"""One attention call as a trial: a rank's inputs, and the judge of what the ranks make of them.

A short sequence is solved whole, in float64, on the first rank. For a long one, see long_attention.py.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from spkit.layout.problem import Problem
from spkit.ops.groups import Group, current_device, rank_and_size
from spkit.oracle.comparison import OUTPUT, Expected, Part
from spkit.oracle.errors import Errors
from spkit.oracle.harness import WRITES_ABOVE, Trial, later_writes_to
from spkit.oracle.inputs import DIRT, Inputs, tokens_of
from spkit.oracle.leaves import is_same, other_dtype_than
from spkit.oracle.long_attention import LongAnswers
from spkit.oracle.reference import (
    DK,
    DQ,
    DV,
    PARTS,
    Kernel,
    Reference,
    Shape,
    by_definition,
    by_merging,
    by_scaled_inputs,
    by_torch,
    shape_fault,
    shape_of,
)
from spkit.oracle.together import solved_once
from spkit.oracle.tolerance import expect
from spkit.ranks.devices import on_first_rank

_ALWAYS_SHORT = 256  # tokens


@dataclass(frozen=True)
class AttentionCase:
    """Every rank of a group makes the same one.

    Args:
        values: As for `Inputs`.
        any_kernel: For code whose kernel is unknown, and may keep its scores in the inputs' dtype.
        most_scores: The query-key pairs that may be solved in float64. A sequence with more is long.
    """

    problem: Problem
    seed: int = 0
    values: str = "random"
    any_kernel: bool = False
    scale: float | None = None
    most_scores: int = 2**22
    _kept: dict[int, LongAnswers] = field(default_factory=dict, init=False, compare=False, repr=False)  # by rank

    @property
    def is_long(self) -> bool:
        seq_len = self.problem.padding.seq_len
        scores = self.problem.batch * self.problem.geometry.heads * seq_len**2
        return seq_len > _ALWAYS_SHORT and scores > self.most_scores

    @property
    def inputs(self) -> Inputs:
        scale = self.problem.geometry.head_dim**-0.5 if self.scale is None else self.scale
        return Inputs(self.problem, self.seed, self.values, scale)

    def shards(self, rank: int, fill: float = DIRT) -> list[Tensor]:
        return [self._shard(name, rank, fill).requires_grad_() for name in "qkv"]

    def upstream(self, rank: int) -> Tensor:
        return self._shard("upstream", rank, fill=0)

    def _shard(self, name: str, rank: int, fill: float) -> Tensor:
        layout = self.problem.padding
        rows = self.inputs.draw(name, tokens_of(layout, rank))
        shard = rows.new_full((rows.size(0), layout.shard_len, *rows.shape[2:]), fill)
        shard[:, layout.real_rows(rank)] = rows
        return shard.to(current_device())

    def trial(self, call: Callable[..., Tensor], group: Group, *, backward: bool = True, fill: float = DIRT) -> Trial:
        """`call(q, k, v)` on this rank's shards. The right answers are worked out now, before any of it runs."""
        rank = rank_and_size(group)[0]
        if self.is_long:
            self._long_answers(group)
        elif rank == 0:
            _ = self.whole_answers
        judge = partial(self.judge, group=group, backward=backward)
        return self.trial_of(call, self.shards(rank, fill), self.upstream(rank), judge, backward)

    @staticmethod
    def trial_of(
        call: Callable[..., Tensor],
        inputs: list[Tensor],
        upstream: Tensor,
        judge: Callable[..., Errors],
        backward: bool,
    ) -> Trial:
        def gradients(out: Tensor) -> Sequence[Tensor]:
            out.backward(upstream.to(out.dtype))  # a reentrant checkpoint refuses autograd.grad
            grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs]
            for x in inputs:
                x.grad = None
            return grads

        def can_backward(out: object) -> bool:
            return isinstance(out, Tensor) and out.shape == upstream.shape and out.requires_grad

        def keep(out: Any) -> None:
            from_forward[:] = [out.detach().to("cpu", copy=True)] if can_backward(out) else []

        def errors(out: Any, grads: Sequence[Tensor] | None) -> Errors:
            writes = [] if is_same(upstream, upstream_at_first) else [WRITES_ABOVE]
            if from_forward and not is_same(out, kept := from_forward.pop()):
                out = kept.to(out.device)
                writes.append(later_writes_to(OUTPUT))
            return judge(out, grads).with_not_compared([*writes, *other_dtype_than(inputs[0], out)])

        upstream_at_first = upstream.to("cpu", copy=True)
        from_forward: list[Tensor] = []
        return Trial(
            forward=lambda: call(*(x if torch.is_grad_enabled() else x.detach() for x in inputs)),
            judge=errors,
            backward=gradients if backward else None,
            can_backward=can_backward,
            before_backward=keep,
        )

    def judge(self, out: object, grads: Sequence[Tensor] | None, group: Group = None, backward: bool = True) -> Errors:
        """Every rank of the group calls this with its own results, and gets the errors of the whole sequence."""
        if self.is_long:
            return self._long_answers(group).judge(out, list(grads or ()), backward, group)
        results = [x.detach().cpu() for x in (out, *(grads or ()))] if isinstance(out, Tensor) else []
        mine = shape_of(out), results
        return on_first_rank(partial(self._whole_errors, backward), mine, group)

    def _long_answers(self, group: Group) -> LongAnswers:
        return solved_once(
            self._kept, partial(LongAnswers.solve, self.inputs, self.any_kernel, self.most_scores, group), group
        )

    @cached_property
    def whole_answers(self) -> dict[Part, Expected]:
        kernels: list[Kernel] = [by_torch, partial(by_merging, self.problem.padding.world_size)]
        is_sensitive = self.any_kernel and self.values == "large"  # to roundings that are otherwise lost among the rest
        if self.any_kernel:
            kernels.append(by_definition)
        if is_sensitive:
            kernels.append(by_scaled_inputs)
        reference, dtype = Reference(self.inputs), getattr(torch, self.problem.dtype)
        terms = reference.sizes_of_terms()
        expected = expect(
            partial(reference.solve, by_definition),
            dtype,
            current_device(),
            kernels=[partial(reference.solve, kernel) for kernel in kernels],
            least_sizes=terms,
        )
        # Where one key has all the weight, dq and dk cancel exactly in some kernels and only nearly in others.
        shared = tuple(map(max, *(expected[part].row_tolerances for part in (DQ, DK, DV))))
        expected |= {part: replace(expected[part], row_tolerances=shared) for part in (DQ, DK)}
        # A merge by out + w * (block - out) gives the earlier keys 1 - w, which is known only to the last bit of 1.
        # So where w is nearly 1, their tiny gradients carry one rounding of a key that has all the weight.
        for part in (DK, DV) if is_sensitive else ():
            one_rounding = torch.finfo(dtype).eps * float(terms[part].max())
            sizes = expected[part].sizes.clamp(min=one_rounding / min(expected[part].row_tolerances))
            expected[part] = replace(expected[part], sizes=sizes)
        return expected

    def _whole_errors(self, backward: bool, by_rank: list[tuple[Shape, list[Tensor]]]) -> Errors:
        padding, expected = self.problem.padding, self.whole_answers
        shapes, results = zip(*by_rank)
        if fault := shape_fault(self.problem, shapes):
            return Errors.of([expected[OUTPUT].flawed("shape", *fault)])
        found, not_compared = [], []
        for part, pieces in zip(PARTS, zip(*results)):
            shards = [x.transpose(0, 1) for x in pieces]
            found.append(expected[part].compare(padding.from_rank_order(torch.cat(shards))).placed(padding))
            if part != OUTPUT:
                not_compared += expected[part].left_in_pad_rows(shards, padding)
        if backward and len(results[0]) == 1:
            found.append(expected[DQ].flawed("no gradient", "The output has no gradient."))
        return Errors.of(found, not_compared)

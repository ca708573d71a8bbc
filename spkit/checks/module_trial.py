"""What the ranks of a sharded module hold, compared with the unsharded results."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spkit.checks.leftovers import Alone
from spkit.checks.sharded import Returned, Sharded
from spkit.checks.state import plain_copy, state_of
from spkit.checks.unsharded import with_key
from spkit.ops.groups import current_device
from spkit.oracle import conventions
from spkit.oracle.comparison import Comparison, Exact, Expected, Part, as_real, row_gaps
from spkit.oracle.conventions import SHARD, SHARD_TIMES_P, SHARE, SHARE_TIMES_P, WHOLE, Reading
from spkit.oracle.errors import Errors
from spkit.oracle.harness import Trial
from spkit.oracle.runs import Convert, Results, kernels_for
from spkit.oracle.tolerance import FEW_VALUES, MOST_DRAWS, expect
from spkit.oracle.widening import widened
from spkit.ranks.devices import on_first_rank
from spkit.text.display import some_text

SEEM_REDUCED = "whether the gradients that are the same on all ranks were averaged already, since spkit sums them"
_NOT_REDUCED = "It differs among the ranks. Where any part is under DDP, spkit reduces nothing: the rest needs a sync."


def holds_other_values(name: str) -> str:
    return f"how {name} trains, since the ranks hold other values under that name"


class ModuleTrial:
    """Every rank makes one. The first works out what to expect, and compares."""

    def __init__(self, sharded: Sharded) -> None:
        self.sharded, self.under_test, self.structure = sharded, sharded.under_test, sharded.structure
        self.layout, self.shards = sharded.layout, sharded.shards

    def trial(self) -> Trial:
        sharded = self.sharded
        if sharded.rank == 0:
            kernels, draws = kernels_for(self._solve, self.layout), sharded.setting.least_draws
            self.expected = expect(
                self._solve, sharded.dtype, current_device(), kernels=kernels, least_sizes=self._usual_sizes(),
                least_draws=draws, is_unknown=True,
            )  # fmt: skip
        backward = sharded.backward if self.under_test.backward else None
        return Trial(
            sharded.forward,
            self._judge,
            backward,
            setup=sharded.set_up,
            can_backward=self._can_backward,
            before_backward=sharded.keep_outputs,
        )

    def _usual_sizes(self) -> dict[Part, Tensor]:
        """A gradient of a few values, as a value head's bias has, may be near 0 by chance while no rank's part is.

        That matters in half precision, where each rank rounds its part, and an unsharded sum rounds only its total.
        """
        sharded = self.sharded
        is_half = any(dtype.itemsize == 2 for part, dtype in self.structure.dtypes.items() if part.kind == "output")
        few = [name for name, x in sharded.unsharded.named_parameters() if x.requires_grad and x.numel() < FEW_VALUES]
        if not (few and self.under_test.backward and (is_half or sharded.dtype.itemsize == 2)):
            return {}
        parts = [Part("gradient", name) for name in few]
        solved = (sharded.solve_unsharded(widened, draw) for draw in range(1, MOST_DRAWS))
        draws = [{part: results[part] for part in parts} for results in solved]
        return {part: row_gaps(torch.stack([each[part] for each in draws], 1)).rms for part in parts}

    def _solve(self, convert: Convert) -> Results:
        """The judge asks again where integers differ. By then `parallelize` may have patched what the module calls."""
        if not self.sharded.is_set_up:
            return self.sharded.solve_unsharded(convert)
        with suppress(Exception), Alone():
            return self.sharded.solve_unsharded(convert)
        return {}

    def _can_backward(self, out: Any) -> bool:
        outputs = {part: x for part, x in self.sharded.outputs(out).items() if part in self.structure.differentiable}
        losses = {part: plain_copy(x) for part, x in outputs.items() if part not in self.structure.with_tokens}
        is_times_p = on_first_rank(self._is_times_p, losses, self.sharded.group)
        self.sharded.averages = is_times_p or (self.sharded.setting.averages and self.sharded.may_average)
        are_shards = all(self.sharded.is_shard(x) for part, x in outputs.items() if part in self.shards)
        return are_shards and any(x.requires_grad for x in outputs.values())

    def _is_times_p(self, by_rank: list[dict[Part, Tensor]]) -> bool:
        parts = [part for part in by_rank[0] if part in self.expected]
        found = [self._compare_part(part, [losses.get(part) for losses in by_rank]) for part in parts]
        return any(each.ok and each.reading and conventions.READINGS[each.reading].times_p for each in found)

    def _judge(self, out: Any, ran_backward: bool | None) -> Errors:
        mine = self.sharded.returned(out, bool(ran_backward))
        return on_first_rank(partial(self._errors, bool(ran_backward)), mine, self.sharded.group)

    def _errors(self, ran_backward: bool, by_rank: list[Returned]) -> Errors:
        known = {*self.expected, *self.structure.left_out}
        uncompared = list(self.structure.not_compared)
        for returned in by_rank:
            extra = [part for part in returned.values if part.kind == "output" and part not in known]
            uncompared += [*returned.not_compared, *(f"{part}, which has no unsharded counterpart" for part in extra)]
        buffers = [part for part in self.structure.changed if part in self.expected]
        lost = [part for part in buffers if not any(part in returned.values for returned in by_rank)]
        for part in buffers:  # as an expert's may be, where another rank owns it
            if lacking := [str(rank) for rank, returned in enumerate(by_rank) if part not in returned.values]:
                uncompared.append(f"{part}, which is None or missing on rank {some_text(lacking)}")
        if ran_backward and self.sharded.module.is_fsdp1:
            uncompared.append("the parameters' gradients, which FSDP1 flattens and fully_shard does not")
            lost += self.sharded.weights
        for part, is_reordered in self._altered_weights(by_rank):
            if is_reordered:  # as where each rank takes a slice of both halves of a fused weight
                uncompared.append(f"{part}, whose entries the ranks hold in another order")
                lost.append(part)
            else:  # as where a bias is divided by P once, and then steps as if it were whole
                uncompared.append(holds_other_values(part.name))
        for part in self.shards.intersection(self.sharded.inputs, self.expected, by_rank[0].values):
            shards = [self.under_test.by_row(returned.values[part], True) for returned in by_rank]
            uncompared += self.expected[part].left_in_pad_rows(shards, self.layout)
        uncompared += self._not_finite_in_pad_rows(by_rank)
        if self._seem_reduced(by_rank):
            uncompared.append(SEEM_REDUCED)
        errors = Errors.of(self._compare(by_rank, ran_backward, lost), uncompared)
        return errors.needing_sharp_outputs(losses=list(filter(self._is_scalar, self.expected)))

    def _altered_weights(self, by_rank: list[Returned]) -> Iterator[tuple[Part, bool]]:
        """The gradient of each that the ranks hold with other values, and whether those are only in another order."""
        for name, whole in self.sharded.unsharded.named_parameters():
            pieces = [returned.own_weights[name] for returned in by_rank if name in returned.own_weights]
            with suppress(RuntimeError, IndexError, ValueError):  # there are none, or they cannot be joined
                held = torch.cat(pieces, self.under_test.split[name]) if name in self.under_test.split else pieces[0]
                if Part("gradient", name) in self.expected and held.shape == whole.shape and not held.equal(whole):
                    yield Part("gradient", name), held.flatten().msort().equal(whole.flatten().msort())

    def _not_finite_in_pad_rows(self, by_rank: list[Returned]) -> Iterator[str]:
        for rank, returned in enumerate(by_rank):
            for part, x in returned.values.items():
                is_a_shard = part in self.shards and self.sharded.is_shard(x)
                if part.kind != "output" or part not in self.expected or not is_a_shard:
                    continue
                pad_rows = self.under_test.by_row(x, True)[self.layout.is_padding(rank)]
                if pad_rows.isnan().any():
                    yield f"{part} in pad rows, whose NaN would reach the next layer's gradients"
                elif pad_rows.isinf().any() and not self.expected[part].masked:  # a mask's is in real rows too
                    yield f"{part} in pad rows, whose inf would make NaN of the next layer's gradients"

    def _seem_reduced(self, by_rank: list[Returned]) -> bool:
        if self.sharded.may_average or self.under_test.cuts_itself:
            return False
        weights = [part for part in self.sharded.weights if part in self.expected]
        summed = [
            part for part in weights if part.name not in self.under_test.split and not _is_dtensor_on_any(by_rank, part)
        ]
        pieces = [[returned.values[part] for returned in by_rank if part in returned.values] for part in summed]
        are_copies = [all(x.equal(its[0]) for x in its) for its in pieces if len(its) > 1 and any(map(torch.any, its))]
        if self.structure.differentiable <= self.shards:  # each rank has its own gradient from above
            return any(are_copies)
        return any(are_copies) and all(are_copies)

    def _compare(self, by_rank: list[Returned], ran_backward: bool, lost: list[Part]) -> Iterator[Comparison]:
        for part, right in self.expected.items():
            pieces = [returned.values.get(part) for returned in by_rank]
            if part.kind == "gradient" and not ran_backward:
                yield right.flawed("no gradient", "The output has no gradient, on some rank at least.")
                return
            if placed := [returned.misplaced[part] for returned in by_rank if part in returned.misplaced]:
                note = f"spkit expects the rank's shard of the tokens, and {part} is a DTensor placed as {placed[0]}."
                yield right.flawed("shape", note)
            elif part not in lost:
                yield self._compare_part(part, pieces, _is_dtensor_on_any(by_rank, part))
        unsharded = state_of(self.sharded.unsharded)
        frozen = [part for part in self.sharded.weights if part not in self.expected] if ran_backward else []
        for rank, returned in enumerate(by_rank):
            for part in frozen:
                if part in returned.values and returned.values[part].any():
                    note = f"{part.name} is frozen unsharded, and gets a gradient on rank {rank}."
                    yield Exact.of(part, returned.values[part]).flawed("changed", note, rank)
            for part in set(returned.changed) - {*self.structure.changed, *self.structure.left_out}:
                note = f"A step changes {part} on rank {rank}. Unsharded, it comes out as it was in this dtype."
                yield Exact.of(part, unsharded[part]).flawed("changed", note, rank)

    def _compare_part(self, part: Part, by_rank: list[Tensor | None], is_distributed: bool = False) -> Comparison:
        right, has_tokens = self.expected[part], part in self.structure.with_tokens
        is_held = part.kind != "output" and part not in self.sharded.inputs  # by the module
        holders = [rank for rank, piece in enumerate(by_rank) if piece is not None]
        pieces = [piece for piece in by_rank if piece is not None]
        if len(pieces) < len(by_rank) and not (is_held and pieces):  # a rank need not hold every parameter
            note = (
                f"The sharded module has no parameter {part.name}, or has it only on the meta device, so its gradient "
                "cannot be judged. Keep its name and its values, or freeze it unsharded."
            )
            rank = next(rank for rank, piece in enumerate(by_rank) if piece is None)
            return right.flawed("missing", note) if is_held else right.missing(rank)

        dim = self.under_test.cut_along.get(part.name) if is_held and not is_distributed else None
        if dim is not None:
            whole = list(right.values.shape[1:])
            try:
                pieces = [torch.cat(pieces, dim)]
            except (RuntimeError, IndexError):
                pieces = pieces[:1]
            if list(as_real(pieces[0]).shape) != whole:
                shapes = [list(piece.shape) for piece in by_rank if piece is not None]
                note = f"split cuts {part.name}, {whole}, along {dim}, but the ranks hold {shapes}."
                return right.flawed("shape", note)
        if flaw := self._shape_flaw(right, dict(zip(holders, pieces)), is_held):
            return flaw

        rows = [self.under_test.by_row(piece, has_tokens) for piece in pieces]
        if part in self.shards:
            rows = [self.layout.from_rank_order(torch.cat(rows))]
        allowed = self._readings(right, is_held, dim is not None, is_distributed)
        settled = {**self.sharded.setting.settled, **self._demanded}
        found = conventions.compare(right, rows, allowed, self.layout.world_size, settled)
        if found.rank is not None:  # which counts only the holders
            found = replace(found, rank=holders[found.rank], right_on=tuple(holders[each] for each in found.right_on))
        is_left_to_ddp = self.sharded.module.under_ddp and not self.under_test.sync
        if is_left_to_ddp and is_held and part.kind == "gradient" and found.ranks_differ and not found.ok:
            found = replace(found, note=_NOT_REDUCED)
        if part in self.shards:
            return found.placed(self.layout)
        return found if has_tokens else replace(found, row=None)

    def _shape_flaw(self, right: Expected, by_rank: dict[int, Tensor], is_held: bool) -> Comparison | None:
        has_tokens, dim = right.part in self.structure.with_tokens, self.under_test.dim
        rows = self.layout.shard_len if right.part in self.shards else len(right.values)
        like = torch.empty(rows, *right.values.shape[1:], device="meta")
        for rank, piece in by_rank.items():
            can_be_read = not has_tokens or self.under_test.has_tokens(piece.shape, rows)
            if not can_be_read or self.under_test.by_row(piece, has_tokens).shape != like.shape:
                shape = list((like.movedim(0, dim) if has_tokens else like[0]).shape)
                is_now = list(as_real(piece).shape)
                if is_held and [0] in (is_now, shape):
                    words = "be None or empty" if shape == [0] else "not be None or empty"
                    return right.flawed("shape", f"On rank {rank}, {right.part} should {words} after a step.", rank)
                note = f"On rank {rank}, {right.part} is {is_now}, and should be {shape}."
                note += " A complex number counts as two." if piece.is_complex() else ""
                if right.part in self.shards and self._is_gathered(piece):
                    note += " If the ranks gather it, return the rank's shard of it, which is what spkit expects."
                    note += " If it is a window's cache, add a length beyond the window."
                return right.flawed("shape", f"{note} If it is cut, name it in split." if is_held else note, rank)
        return None

    def _is_gathered(self, piece: Tensor) -> bool:
        lengths = {self.layout.seq_len, self.layout.padded_len} - {self.layout.shard_len}
        return any(self.under_test.has_tokens(piece.shape, length) for length in lengths)

    def _readings(self, right: Expected, is_held: bool, is_split: bool, is_distributed: bool) -> Sequence[Reading]:
        """The ways in which the ranks may hold a part."""
        part, cuts_itself = right.part, self.under_test.cuts_itself
        if part.kind != "gradient":
            if part in self._demanded:
                return list(conventions.OF_A_LOSS.values())
            if part.kind == "buffer" or is_distributed or not self._is_scalar(part):
                return [WHOLE]
            return [WHOLE, SHARE] if isinstance(right, Exact) else [WHOLE, SHARE, SHARE_TIMES_P]

        if is_held and (self.under_test.sync or self.sharded.module.under_ddp or is_distributed):
            return [WHOLE]
        if self.sharded.averages:
            if is_split:  # nothing averages it, so the code may have divided it by P itself
                return [SHARD_TIMES_P, SHARD]
            return [SHARD_TIMES_P] if part in self.shards else [SHARE_TIMES_P]
        if is_held:
            if is_split:
                return [SHARD]
            return [SHARE, WHOLE] if cuts_itself else [SHARE]
        # What is whole on each rank may be backpropagated P times, by ranks that then average.
        may_be_times_p = self.sharded.may_average and self.structure.differentiable - self.shards
        if part in self.shards:
            return [SHARD, SHARD_TIMES_P] if may_be_times_p else [SHARD]
        return [SHARE, WHOLE, SHARE_TIMES_P] if may_be_times_p else [SHARE, WHOLE]

    def _is_scalar(self, part: Part) -> bool:
        return part not in self.structure.with_tokens and self.expected[part].values.numel() == 1

    @property
    def _demanded(self) -> dict[Part, str]:
        """The readings that the user asked for."""
        loss = self.under_test.loss
        outputs = [part for part in self.expected if part.kind == "output" and part not in self.structure.with_tokens]
        if isinstance(loss, Mapping):
            return {part: name for key, name in loss.items() for part in with_key(outputs, key)}
        return dict.fromkeys(list(filter(self._is_scalar, outputs)) or outputs, loss) if loss else {}


def _is_dtensor_on_any(by_rank: list[Returned], part: Part) -> bool:
    return any(part in returned.distributed for returned in by_rank)

"""A user's module on shards: run as a trial, and compared with the unsharded one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from spkit.checks.copies import converted
from spkit.checks.leftovers import Alone
from spkit.checks.side_effects import is_same, writes_to
from spkit.checks.structure import find_structure
from spkit.checks.unsharded import (
    ModuleUnderTest,
    Structure,
    gradient_of,
    run_backward,
    state_of,
    upstream,
    with_key,
    writable,
)
from spkit.layout.padding import Layout
from spkit.ops.groups import Group, current_device, rank_and_size
from spkit.oracle import conventions
from spkit.oracle.comparison import Comparison, Errors, Exact, Expected, Part, as_real
from spkit.oracle.conventions import SHARD, SHARD_TIMES_P, SHARE, SHARE_TIMES_P, WHOLE, Reading, Settled
from spkit.oracle.harness import WRITES_ABOVE, Trial
from spkit.oracle.leaves import not_compared, outputs_of
from spkit.oracle.tolerance import Convert, Results, expect, holds_whole_numbers, kernels_for
from spkit.ranks.devices import on_first_rank
from spkit.text.display import some_text

SEEM_REDUCED = "whether the gradients were averaged already, since all ranks have the same"


class Setting(NamedTuple):
    """Of one run."""

    layout: Layout
    dtype: str
    seed: int
    structure: Structure | None = None  # found anew where it is not given
    settled: Settled = {}  # noqa: RUF012
    least_draws: int = 1
    averages: bool = False  # as an earlier run found
    pad_rows: str = "dirt"  # or, to see whether that is why a length fails, "zeros" or "tokens"


class _Returned(NamedTuple):
    """What one rank brings to be judged."""

    values: dict[Part, Tensor]
    distributed: set[Part]  # the DTensors among them, which come whole
    changed: list[Part]  # the buffers and parameters that the step changed
    not_compared: list[str]
    own_weights: dict[str, Tensor]  # those that parallelize cut or changed


def plain_copy(x: Tensor) -> Tensor:
    """This rank's values on the CPU, whatever kind of tensor held them."""
    x = (x.to_local() if hasattr(x, "to_local") else x).detach()
    is_float8 = x.is_floating_point() and x.itemsize == 1  # which pickle loses
    return torch.empty(x.shape, dtype=torch.float32 if is_float8 else x.dtype).copy_(x.to_dense()).as_subclass(Tensor)


class Sharded:
    """Every rank of the group makes one. `parallelize` is not called until `set_up`."""

    def __init__(self, under_test: ModuleUnderTest, setting: Setting, group: Group) -> None:
        self.under_test, self.setting, self.layout = under_test, setting, setting.layout
        self.group, self.rank = group, rank_and_size(group)[0]
        self.dtype: torch.dtype = getattr(torch, setting.dtype)
        self.unsharded = under_test.in_dtype(self.dtype)
        # Drawn once, since the user's function may not give every rank the same.
        self.arguments, others, self.structure = cloudpickle.loads(on_first_rank(lambda _: self._draw(), None, group))
        self.shards = frozenset() if under_test.cuts_itself else self.structure.with_tokens  # the parts that are cut
        self.inputs = {}
        for part, x in self.arguments.tensors.items():
            mine = self._dirty_shard(x, others.get(part, x)) if part in self.shards else x.detach()
            self.inputs[part] = mine.to(current_device()).requires_grad_(under_test.backward and x.requires_grad)
        self._is_set_up = False
        self._wrappers: list[nn.Module] = []  # that were given a submodule while the code under test ran
        self.averages = setting.averages  # its loss is P times too large, to make up for an average over the ranks

    def _draw(self) -> bytes:
        under_test, seq_len, seed = self.under_test, self.layout.seq_len, self.setting.seed
        arguments, structure = under_test.draw(seq_len, self.dtype, seed), self.setting.structure
        if not structure:
            seen = {seq_len: under_test.observe(self.unsharded, arguments)}
            structure = find_structure(under_test, seen, self.dtype, seed)
        others = under_test.draw(seq_len, self.dtype, seed + 1).tensors if self.layout.pad_len else {}
        return cloudpickle.dumps((arguments, others, structure))

    def _dirty_shard(self, x: Tensor, other_draw: Tensor) -> Tensor:
        """Pad rows hold values beyond the real ones, or for ids, masks and targets those of another draw.

        A weight's gradient multiplies pad rows by 0, so they must not be large enough to overflow, or out of range.
        """
        layout, dim, chance = self.layout, self.under_test.dim, torch.Generator().manual_seed(0)
        source = other_draw if other_draw.shape == x.shape else x
        if x.numel() and holds_whole_numbers(source):  # or a common fill, such as -100, would be all that is tried
            source = source.detach().unique(dim=dim)
        dirt = source.index_select(dim, torch.randint(source.size(dim), (layout.pad_len,), generator=chance))
        if x.numel() and not x.is_complex() and x.dtype != torch.bool:
            dirt = dirt.clamp(x.min(), x.max())  # an index must suit this draw's table
        if self.setting.pad_rows == "zeros":
            dirt = torch.zeros_like(dirt)
        elif self.setting.pad_rows == "dirt" and x.requires_grad and x.is_floating_point() and x.numel():
            largest = x.abs().where(x.abs() < torch.finfo(x.dtype).max / 2, 1).max()  # but for a mask's
            above = largest * (1 + torch.rand(dirt.shape, generator=chance))
            if largest <= 1:  # as probabilities and cosines are, and must stay
                above = above.minimum((largest + 1) / 2)
            below = -above if x.min() < 0 else x.min() / 2
            turns = torch.arange(dirt.numel()).view(dirt.shape) + layout.shard_len  # so a lone one takes turns too
            dirt = above.where(turns % 2 == 0, below).to(x.dtype)
        return torch.cat([x, dirt], dim).index_select(dim, layout.positions(self.rank)).detach()

    def trial(self) -> Trial:
        if self.rank == 0:
            kernels, draws = kernels_for(self._solve, self.layout), self.setting.least_draws
            self.expected = expect(
                self._solve, self.dtype, current_device(), kernels=kernels, least_draws=draws, is_unknown=True
            )
        backward = self.backward if self.under_test.backward else None
        return Trial(self.forward, self._judge, backward, setup=self.set_up, can_backward=self._can_backward)

    def _solve(self, convert: Convert) -> Results:
        """The judge asks again where integers differ. By then `parallelize` may have patched what the module calls."""
        solve = partial(self.under_test.solve, self.unsharded, self.arguments, self.structure, convert)
        if not self._is_set_up:
            return solve()
        with suppress(Exception), Alone():
            return solve()
        return {}

    # Running

    def set_up(self) -> None:
        self._is_set_up = True
        copy = converted(self.unsharded, lambda x: x.to(current_device()))
        self._before = dict(copy.named_modules())
        with self._noting_wrappers():
            self.call = self.under_test.parallelize(copy, self.layout, self.group or dist.group.WORLD)
        if not callable(self.call):
            raise ValueError(f"parallelize must return the module that takes shards, not {self.call!r}.")
        # It may change the copy, wrap it, or build another module, with or without the copy's parts.
        root = self.call if isinstance(self.call, nn.Module) else copy
        self._in_use = set(root.modules())
        names = _names_in(self.unsharded)
        base = copy if copy in self._in_use else max(root.modules(), key=lambda each: len(names & _names_in(each)))
        by_name = dict(base.named_modules(remove_duplicate=False))
        self.submodules = {name: by_name.get(name, module) for name, module in self._before.items()}
        self._parameters = self._held(Part("gradient", name) for name, _ in self.unsharded.named_parameters())
        known = {id(x) for x in self._parameters.values()}
        self._added = [name for name, x in root.named_parameters() if x.requires_grad and id(x) not in known]
        state = [part for part, x in state_of(self.unsharded).items() if not (x.requires_grad and self._is_fsdp)]
        self._state_before = {part: plain_copy(x) for part, x in self._held(state).items()}

    def _noting_wrappers(self) -> Any:
        """DDP may sit in a closure, or be made at the first call, as `replicate` makes it."""
        return register_module_module_registration_hook(lambda parent, *_: self._wrappers.append(parent))

    def _held(self, parts: Iterable[Part]) -> dict[Part, Tensor]:
        """The sharded module's parameters or buffers that have these parts' names."""
        held = {}
        for part in parts:
            owner, _, attribute = part.name.rpartition(".")
            holders = [each for each in (self.submodules.get(owner), self._before.get(owner)) if each in self._in_use]
            if found := [x for module in holders if isinstance(x := getattr(module, attribute, None), Tensor)]:
                held[part] = found[0]
        return held

    @property
    def under_ddp(self) -> bool:
        return any(isinstance(module, DistributedDataParallel) for module in self._wrappers)

    @property
    def _is_fsdp(self) -> bool:
        """Which gathers its parameters, and so changes them."""
        return self._is_fsdp1 or any(hasattr(module, "set_requires_gradient_sync") for module in self._in_use)

    @property
    def _is_fsdp1(self) -> bool:
        return any(hasattr(module, "summon_full_params") for module in self._wrappers)

    @property
    def may_average(self) -> bool:
        """Its gradients, as DDP and FSDP2 do by default, and as the user's own reduction may."""
        return self.under_ddp or self._is_fsdp or bool(self.under_test.sync)

    def forward(self) -> Any:
        self._given = writable(self.inputs)
        with self._noting_wrappers():
            return self.arguments.pass_to(self.call, self._given)

    def _can_backward(self, out: Any) -> bool:
        outputs = {part: x for part, x in outputs_of(out).items() if part in self.structure.differentiable}
        losses = {part: plain_copy(x) for part, x in outputs.items() if part not in self.structure.with_tokens}
        is_times_p = on_first_rank(self._is_times_p, losses, self.group)
        self.averages = is_times_p or (self.setting.averages and self.may_average)
        are_shards = all(self._is_shard(x) for part, x in outputs.items() if part in self.shards)
        return are_shards and any(x.requires_grad for x in outputs.values())

    def _is_times_p(self, by_rank: list[dict[Part, Tensor]]) -> bool:
        parts = [part for part in by_rank[0] if part in self.expected]
        found = [self._compare_part(part, [losses.get(part) for losses in by_rank]) for part in parts]
        return any(each.ok and each.reading and conventions.READINGS[each.reading].times_p for each in found)

    def _is_shard(self, x: Tensor) -> bool:
        return self.under_test.has_tokens(x.shape, self.layout.shard_len)

    def backward(self, out: Any) -> bool:
        self._wrote_above = run_backward(outputs_of(out), self.structure.differentiable, self._from_above)
        if self.under_test.sync:
            self.under_test.sync(self.call, self.group or dist.group.WORLD)
        return True

    def _from_above(self, part: Part, x: Tensor) -> Tensor:
        if part not in self.shards:
            return upstream(part, x.shape, x.is_complex())
        shape, dim = list(x.shape), self.under_test.dim
        shape[dim] = self.layout.seq_len
        mine = self.layout.shard(upstream(part, shape, x.is_complex()), self.rank, dim)  # with zeros in the pad rows
        return mine * self.layout.world_size if self.averages else mine

    # Judging

    def _judge(self, out: Any, ran_backward: bool | None) -> Errors:
        held = self._held([*self._state_before, *self.structure.changed])
        before = {part: x for part, x in self._state_before.items() if part in held}
        now = {part: plain_copy(held[part]) for part in before}
        reshaped = [part for part, x in now.items() if x.shape != before[part].shape and not self._is_fsdp]
        changed = [part for part, x in now.items() if x.shape == before[part].shape and not is_same(x, before[part])]
        values = {part: x for part, x in held.items() if part in self.structure.changed}
        if ran_backward:
            values |= {part: gradient_of(x) for part, x in (self._parameters | self.inputs).items()}
        distributed = {part: x.full_tensor() for part, x in values.items() if hasattr(x, "full_tensor")}
        values = {part: plain_copy(x) for part, x in (outputs_of(out) | values | distributed).items()}
        uncompared = [*not_compared(out, values), *self._unlike(outputs_of(out))]
        uncompared += [writes_to(part.name) for part, x in self.inputs.items() if not is_same(self._given[part], x)]
        uncompared += [writes_to(part.name) for part in reshaped if part not in self.structure.changed]
        uncompared += [WRITES_ABOVE] if ran_backward and self._wrote_above else []
        if ran_backward and self._added:
            uncompared.append(f"the gradient of {some_text(self._added)}, which only the sharded module trains")
        unsharded = state_of(self.unsharded)
        own_weights = {part.name: x for part, x in before.items() if not is_same(x, unsharded[part])}
        mine = _Returned(values, set(distributed), changed, uncompared, own_weights)
        return on_first_rank(partial(self._errors, bool(ran_backward)), mine, self.group)

    def _unlike(self, outputs: dict[Part, Tensor]) -> Iterator[str]:
        """In words, how outputs differ from the unsharded ones in more than their values."""
        for part, x in outputs.items():
            if x.dtype != (right := self.structure.dtypes.get(part, x.dtype)):
                yield f"the dtype of {part}, which is {x.dtype} on the ranks and {right} unsharded"
            is_known = part in self.structure.dtypes and part not in self.structure.left_out
            if x.requires_grad and is_known and part not in self.structure.differentiable:
                yield f"a gradient through {part}, which has one on the ranks and none unsharded"

    def _errors(self, ran_backward: bool, by_rank: list[_Returned]) -> Errors:
        known = {*self.expected, *self.structure.left_out}
        uncompared = list(self.structure.not_compared)
        for returned in by_rank:
            extra = [part for part in returned.values if part.kind == "output" and part not in known]
            uncompared += [*returned.not_compared, *(f"{part}, which has no unsharded counterpart" for part in extra)]
        lost = [part for part in self.structure.changed if part not in by_rank[0].values]
        uncompared += [f"{part}, which the sharded module lacks" for part in lost]
        if ran_backward and self._is_fsdp1:
            uncompared.append("the parameters' gradients, which FSDP1 flattens and fully_shard does not")
            lost += [Part("gradient", name) for name, _ in self.unsharded.named_parameters()]
        for part, is_reordered in self._altered_weights(by_rank):
            if is_reordered:  # as where each rank takes a slice of both halves of a fused weight
                uncompared.append(f"{part}, whose entries the ranks hold in another order")
                lost.append(part)
            else:  # as where a bias is divided by P once, and then steps as if it were whole
                uncompared.append(f"how {part.name} trains, since parallelize changes its values")
        for part in self.shards.intersection(self.inputs, self.expected, by_rank[0].values):
            shards = [self.under_test.by_row(returned.values[part], True) for returned in by_rank]
            uncompared += self.expected[part].left_in_pad_rows(shards, self.layout)
        uncompared += self._nan_in_pad_rows(by_rank)
        if self._seem_reduced(by_rank):
            uncompared.append(SEEM_REDUCED)
        errors = Errors.of(self._compare(by_rank, ran_backward, lost), uncompared)
        return errors.needing_sharp_outputs(losses=list(filter(self._is_scalar, self.expected)))

    def _altered_weights(self, by_rank: list[_Returned]) -> Iterator[tuple[Part, bool]]:
        """The gradient of each that the ranks hold with other values, and whether those are only in another order."""
        for name, whole in self.unsharded.named_parameters():
            pieces = [returned.own_weights[name] for returned in by_rank if name in returned.own_weights]
            with suppress(RuntimeError, IndexError, ValueError):  # there are none, or they cannot be joined
                held = torch.cat(pieces, self.under_test.split[name]) if name in self.under_test.split else pieces[0]
                if Part("gradient", name) in self.expected and held.shape == whole.shape and not held.equal(whole):
                    yield Part("gradient", name), held.flatten().msort().equal(whole.flatten().msort())

    def _nan_in_pad_rows(self, by_rank: list[_Returned]) -> Iterator[str]:
        for rank, returned in enumerate(by_rank):
            for part, x in returned.values.items():
                is_a_shard = part.kind == "output" and part in self.shards and self._is_shard(x)
                if is_a_shard and self.under_test.by_row(x, True)[self.layout.is_padding(rank)].isnan().any():
                    yield f"{part} in pad rows, whose NaN would reach the next layer's gradients"

    def _seem_reduced(self, by_rank: list[_Returned]) -> bool:
        is_summed = not (self.may_average or self.under_test.cuts_itself or by_rank[0].distributed)
        weights = [
            part for part in self._parameters if part in self.expected and part.name not in self.under_test.split
        ]
        pieces = [[returned.values[part] for returned in by_rank if part in returned.values] for part in weights]
        are_copies = all(x.equal(its[0]) for its in pieces for x in its)
        return is_summed and are_copies and any(len(its) > 1 and its[0].any() for its in pieces)

    def _compare(self, by_rank: list[_Returned], ran_backward: bool, lost: list[Part]) -> Iterator[Comparison]:
        for part, right in self.expected.items():
            pieces = [returned.values.get(part) for returned in by_rank]
            if part.kind == "gradient" and not ran_backward:
                yield right.flawed("no gradient", "The output has no gradient, on some rank at least.")
                return
            if part not in lost:
                yield self._compare_part(part, pieces, part in by_rank[0].distributed)
        unsharded = state_of(self.unsharded)
        for rank, returned in enumerate(by_rank):
            for part in self._parameters.keys() - self.expected.keys() if ran_backward else ():
                if part in returned.values and returned.values[part].any():
                    note = f"{part.name} is frozen unsharded, and gets a gradient on rank {rank}."
                    yield Exact.of(part, returned.values[part]).flawed("changed", note, rank)
            for part in set(returned.changed) - {*self.structure.changed, *self.structure.left_out}:
                note = f"A step changes {part} on rank {rank}, and leaves it alone unsharded."
                yield Exact.of(part, unsharded[part]).flawed("changed", note, rank)

    def _compare_part(self, part: Part, by_rank: list[Tensor | None], is_distributed: bool = False) -> Comparison:
        right, has_tokens = self.expected[part], part in self.structure.with_tokens
        is_held = part.kind != "output" and part not in self.inputs  # by the module
        pieces = [piece for piece in by_rank if piece is not None]
        if len(pieces) < len(by_rank) and not (is_held and pieces):  # a rank need not hold every parameter
            note = f"The sharded module has no parameter {part.name}, so its gradient cannot be judged. Keep the name."
            rank = next(rank for rank, piece in enumerate(by_rank) if piece is None)
            return right.flawed("missing", note) if is_held else right.missing(rank)

        is_split = is_held and part.name in self.under_test.split and not is_distributed
        if is_split:
            whole, dim = list(right.values.shape[1:]), self.under_test.split[part.name]
            try:
                pieces = [torch.cat(pieces, dim)]
            except (RuntimeError, IndexError):
                pieces = pieces[:1]
            if list(as_real(pieces[0]).shape) != whole:
                shapes = [list(piece.shape) for piece in by_rank if piece is not None]
                note = f"split cuts {part.name}, {whole}, along {dim}, but the ranks hold {shapes}."
                return right.flawed("shape", note)
        if flaw := self._shape_flaw(right, pieces, is_held):
            return flaw

        rows = [self.under_test.by_row(piece, has_tokens) for piece in pieces]
        if part in self.shards:
            rows = [self.layout.from_rank_order(torch.cat(rows))]
        allowed = self._readings(right, is_held, is_split, is_distributed)
        settled = {**self.setting.settled, **self._demanded}
        found = conventions.compare(right, rows, allowed, self.layout.world_size, settled)
        if part in self.shards:
            return found.placed(self.layout)
        return found if has_tokens else replace(found, row=None)

    def _shape_flaw(self, right: Expected, pieces: list[Tensor], is_held: bool) -> Comparison | None:
        has_tokens, dim = right.part in self.structure.with_tokens, self.under_test.dim
        rows = self.layout.shard_len if right.part in self.shards else len(right.values)
        like = torch.empty(rows, *right.values.shape[1:], device="meta")
        for rank, piece in enumerate(pieces):
            can_be_read = not has_tokens or self.under_test.has_tokens(piece.shape, rows)
            if not can_be_read or self.under_test.by_row(piece, has_tokens).shape != like.shape:
                shape = list((like.movedim(0, dim) if has_tokens else like[0]).shape)
                note = f"On rank {rank}, {right.part} is {list(as_real(piece).shape)}, and should be {shape}."
                note += " A complex number counts as two." if piece.is_complex() else ""
                return right.flawed("shape", f"{note} If it is cut, name it in split." if is_held else note, rank)
        return None

    def _readings(self, right: Expected, is_held: bool, is_split: bool, is_distributed: bool) -> Sequence[Reading]:
        """The ways in which the ranks may hold a part."""
        part, cuts_itself = right.part, self.under_test.cuts_itself
        if part.kind != "gradient":
            if part in self._demanded:
                return list(conventions.OF_A_LOSS.values())
            if part.kind == "buffer" or not self._is_scalar(part):
                return [WHOLE]
            return [WHOLE, SHARE] if isinstance(right, Exact) else [WHOLE, SHARE, SHARE_TIMES_P]

        if is_held and (self.under_test.sync or self.under_ddp or is_distributed):
            return [WHOLE]
        if self.averages:
            return [SHARD_TIMES_P] if is_split or part in self.shards else [SHARE_TIMES_P]
        if is_held:
            if is_split:
                return [SHARD]
            return [SHARE, WHOLE] if cuts_itself else [SHARE]
        # What is whole on each rank may be backpropagated P times, by ranks that then average.
        may_be_times_p = self.may_average and self.structure.differentiable - self.shards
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


def _names_in(module: nn.Module) -> set[str]:
    return {name for name, _ in chain(module.named_modules(), module.named_parameters())}

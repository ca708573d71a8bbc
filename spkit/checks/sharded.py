"""A user's module on shards: its inputs, its forward and backward, and what each rank then holds."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor, nn

from spkit.checks.backward import is_in_the_graph, run_backward
from spkit.checks.copies import converted
from spkit.checks.pad_rows import pad_rows_for
from spkit.checks.parallelized import Parallelized
from spkit.checks.side_effects import writes_to, writes_to_inputs
from spkit.checks.state import gradient_of, plain_copy, state_of, with_cleared, writable
from spkit.checks.structure import find_structure
from spkit.checks.unsharded import ModuleUnderTest, Structure, backward_from
from spkit.layout.padding import Layout
from spkit.ops.groups import Group, current_device, rank_and_size
from spkit.oracle.comparison import Part
from spkit.oracle.conventions import WHOLE, Settled
from spkit.oracle.harness import WRITES_ABOVE, later_writes_to
from spkit.oracle.leaves import (
    as_dense,
    dtensors_of,
    has_values,
    is_dtensor,
    is_same,
    leaves,
    not_compared,
    other_dtypes,
    other_orders,
    outputs_of,
)
from spkit.oracle.runs import Convert, Results
from spkit.oracle.tolerance import SLACK
from spkit.oracle.widening import InFloat64
from spkit.ranks.devices import on_first_rank
from spkit.text.display import some_text

DETACHED = "which is in the graph unsharded, and detached on some rank"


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
    forces_float64: bool = False  # on steps that name another dtype, to see whether it is their rounding that fails
    rounded_to: str | None = None  # so that a run in a wider dtype has the same weights and inputs, and their ties


class Returned(NamedTuple):
    """What one rank brings to be judged."""

    values: dict[Part, Tensor]
    distributed: set[Part]  # the DTensors among them, which come whole
    misplaced: dict[Part, str]  # the placements of each shard that is a DTensor, and claims to be something else
    changed: list[Part]  # the buffers and parameters that the step changed
    not_compared: list[str]
    own_weights: dict[str, Tensor]  # those that parallelize cut or changed


class Sharded:
    """Every rank of the group makes one. `parallelize` is not called until `set_up`."""

    def __init__(self, under_test: ModuleUnderTest, setting: Setting, group: Group) -> None:
        self.under_test, self.setting, self.layout = under_test, setting, setting.layout
        self.group, self.rank = group, rank_and_size(group)[0]
        self.dtype: torch.dtype = getattr(torch, setting.dtype)
        self._rounded_to: torch.dtype = getattr(torch, setting.rounded_to or setting.dtype)
        self.unsharded = under_test.in_dtype(self.dtype, self._rounded_to)
        # The gradients of its parameters. A rank may hold only some of them.
        self.weights = [Part("gradient", name) for name, _ in self.unsharded.named_parameters()]
        # Drawn once, since the user's function may not give every rank the same.
        self.arguments, others, self.structure = cloudpickle.loads(on_first_rank(lambda _: self._draw(), None, group))
        self.shards = frozenset() if under_test.cuts_itself else self.structure.with_tokens  # the parts that are cut
        self.inputs = {}
        for part, x in self.arguments.tensors.items():
            mine = self._shard(x, others.get(part, x)) if part in self.shards else x.detach()
            self.inputs[part] = mine.to(current_device()).requires_grad_(under_test.backward and x.requires_grad)
        self.is_set_up = False
        self._from_forward: dict[Part, Tensor] = {}
        self._unreadable: dict[Part, None] = {}
        self.averages = setting.averages  # its loss is P times too large, to make up for an average over the ranks

    def _draw(self) -> bytes:
        under_test, seq_len, seed = self.under_test, self.layout.seq_len, self.setting.seed
        arguments, structure = under_test.draw(seq_len, self.dtype, seed, self._rounded_to), self.setting.structure
        if not structure:
            seen = {seq_len: under_test.observe(self.unsharded, arguments)}
            structure = find_structure(under_test, seen, self.dtype, seed).at(seen[seq_len])
        others = under_test.draw(seq_len, self.dtype, seed + 1, self._rounded_to).tensors if self.layout.pad_len else {}
        return cloudpickle.dumps((arguments, others, structure))

    def _shard(self, x: Tensor, other_draw: Tensor) -> Tensor:
        dim = self.under_test.dim
        pad_rows = pad_rows_for(x, other_draw, self.layout, dim, self.setting.pad_rows)
        return torch.cat([x, pad_rows], dim).index_select(dim, self.layout.positions(self.rank)).detach()

    # Running

    def set_up(self) -> None:
        self.is_set_up = True
        copy = converted(self.unsharded, lambda x: x.to(current_device()))
        group = self.group or dist.group.WORLD
        self.module = Parallelized(copy, lambda copy: self.under_test.parallelize(copy, self.layout, group))
        root = self.module.root
        self.parameters = self.module.held(self.weights)
        known = {id(x) for x in self.parameters.values()}
        self._added = [
            name for name, x in root.named_parameters() if x.requires_grad and not (x.is_meta or id(x) in known)
        ]
        listed = {id(x) for x in root.parameters()}
        self._unlisted = [
            part.name for part, x in self._trained_weights().items() if x.requires_grad and id(x) not in listed
        ]
        state = [part for part, x in state_of(self.unsharded).items() if not (x.requires_grad and self.module.is_fsdp)]
        self._state_before = self._snapshots(self.module.held(state))
        self._buffers_before = {name for name, _ in root.named_buffers(remove_duplicate=False)}

    def _snapshots(self, state: dict[Part, Tensor]) -> dict[Part, Tensor]:
        """Of those that can be read. A quantised weight may implement no more than its layer needs."""
        copies = {}
        for part, x in state.items():
            with suppress(Exception):
                if has_values(x):
                    copies[part] = plain_copy(x)
        self._unreadable |= dict.fromkeys(part for part in state if part not in copies)
        return copies

    @property
    def may_average(self) -> bool:
        """Its gradients, as DDP and FSDP2 do by default, and as the user's own reduction may."""
        return self.module.under_ddp or self.module.is_fsdp or bool(self.under_test.sync)

    @property
    def shards_get_times_p(self) -> bool:
        return self.averages and bool(self.shards & self.structure.differentiable)

    def _precision(self) -> AbstractContextManager[Any]:
        return InFloat64() if self.setting.forces_float64 else nullcontext()

    def solve_unsharded(self, convert: Convert, draw: int = 0) -> Results:
        with self._precision():
            return self.under_test.solve(self.unsharded, self.arguments, self.structure, convert, draw)

    def forward(self) -> Any:
        self._given = self.arguments.with_tensors(writable(self.inputs))
        self._gathered: dict[Part, Tensor] = {}
        with self._precision(), self.module.noting_wrappers():
            return self._given.pass_to(self.module.call)

    def _spread(self, out: Any) -> dict[Part, Any]:
        """The DTensors whose placements speak of all the ranks, unless `loss` asks what each rank holds."""
        if any(name != WHOLE.name for name in self.under_test.demanded_readings):
            return {}
        return {part: x for part, x in dtensors_of(out).items() if x.device_mesh.size() == self.layout.world_size}

    def outputs(self, out: Any) -> dict[Part, Tensor]:
        """A DTensor that is no shard stands for its full tensor. The first call gathers it, so no meter may be open."""
        if not self._gathered:
            self._gathered = {part: x.full_tensor() for part, x in self._spread(out).items() if part not in self.shards}
        return outputs_of(out) | self._gathered

    def keep_outputs(self, out: Any) -> None:
        """Before backward, which may overwrite or release them, as a reversible layer's does."""
        self._from_forward = {part: plain_copy(x) for part, x in self.outputs(out).items()}

    def is_shard(self, x: Tensor) -> bool:
        return self.under_test.has_tokens(x.shape, self.layout.shard_len)

    def backward(self, out: Any) -> bool:
        with self._precision():
            self._wrote_above = run_backward(self.outputs(out), self.structure.differentiable, self._from_above)
            if self.under_test.sync:
                self.under_test.sync(self.module.call, self.group or dist.group.WORLD)
        return True

    def _from_above(self, part: Part, x: Tensor) -> Tensor:
        if part not in self.shards:
            return self.structure.upstream(part, x.shape)
        shape, dim = list(x.shape), self.under_test.dim
        shape[dim] = self.layout.seq_len
        mine = self.layout.shard(self.structure.upstream(part, torch.Size(shape)), self.rank, dim)  # 0 in pad rows
        return mine * self.layout.world_size if self.averages else mine

    # What came of it

    def returned(self, out: Any, ran_backward: bool) -> Returned:
        before = self._state_before
        held = with_cleared(self.module.held([*before, *self.structure.changed]), before)
        now = self._snapshots({part: held[part] for part in before})
        reshaped = [part for part, x in now.items() if x.shape != before[part].shape and not self.module.is_fsdp]
        changed = [part for part, x in now.items() if x.shape == before[part].shape and not is_same(x, before[part])]
        slight = [part for part in changed if self._is_changed_by_rounding(part, now[part])]
        changed = [part for part in changed if part not in slight]
        values: dict[Part, Any] = {part: x for part, x in held.items() if part in self.structure.changed}
        replaced = self._replaced_parameters() if ran_backward else {}
        if ran_backward:
            self.parameters |= replaced
            values |= {part: gradient_of(x) for part, x in (self._trained_weights() | self.inputs).items()}
        distributed = {part: x.full_tensor() for part, x in values.items() if is_dtensor(x)}
        outputs, spread = self.outputs(out), self._spread(out)
        outputs_now = {part: plain_copy(x) for part, x in outputs.items()}
        values = outputs_now | self._from_forward | {part: plain_copy(x) for part, x in (values | distributed).items()}
        uncompared = [*not_compared(out, values, placed=spread), *self._unlike(outputs)]
        uncompared += other_orders(out, self.structure.dtypes)
        uncompared += writes_to_inputs(self._given.by_key, self.arguments.with_tensors(self.inputs).by_key)
        uncompared += [writes_to(part.name) for part in reshaped if part not in self.structure.changed]
        uncompared += [f"{part}, which only the ranks change, by as little as this dtype rounds" for part in slight]
        uncompared += map(writes_to, self._new_buffers())
        if unreadable := [part.name for part in self._unreadable]:
            uncompared.append(f"any change to {some_text(unreadable)}, whose values spkit cannot read on the ranks")
        uncompared += self._unlike_buffers(held)
        omitted = sorted(self.structure.nones - {path for path, _ in leaves(out)})
        uncompared += [f"{Part('output', path)}, which is None unsharded, and not on the ranks" for path in omitted]
        uncompared += self._unjudged_in_backward(replaced) if ran_backward else []
        uncompared += [later_writes_to(part) for part in self._overwritten(outputs_now)]
        unsharded = state_of(self.unsharded)
        own_weights = {part.name: x for part, x in before.items() if not is_same(x, unsharded[part])}
        shards = {part: x for part, x in spread.items() if part in self.shards}
        misplaced = {part: str(list(x.placements)) for part, x in shards.items() if not self._is_placed_as_shard(x)}
        for part, x in shards.items():
            if part not in misplaced and not _joins_in_rank_order(x):
                uncompared.append(f"the full tensor of {part}, which is not its shards joined in rank order")
        return Returned(values, {*distributed, *self._gathered}, misplaced, changed, uncompared, own_weights)

    def _is_changed_by_rounding(self, part: Part, now: Tensor) -> bool:
        """And not unsharded. There, a slow running average's step may be lost in this dtype, or come out exact."""
        if part in self.structure.changed or not now.is_floating_point():
            return False
        rounding = SLACK * torch.finfo(self.dtype).eps
        return now.double().allclose(self._state_before[part].double(), rtol=rounding, atol=0)

    def _overwritten(self, now: dict[Part, Tensor]) -> list[Part]:
        return [part for part, x in self._from_forward.items() if part not in now or not is_same(now[part], x)]

    def _trained_weights(self) -> dict[Part, Tensor]:
        """Here or unsharded. One that is computed from another, as a pruned one is, has no gradient of its own."""
        frozen = {name for name, x in self.unsharded.named_parameters() if not x.requires_grad}
        weights = {} if self.module.is_fsdp1 else {part: x for part, x in self.parameters.items() if x.is_leaf}
        return {part: x for part, x in weights.items() if x.requires_grad or part.name not in frozen}

    def _new_buffers(self) -> list[str]:
        """Those that a step makes on the ranks, and not unsharded."""
        known = set(map(id, self.module.held([*self.structure.changed, *self.structure.left_out]).values()))
        buffers = self.module.root.named_buffers(remove_duplicate=False)
        return [name for name, x in buffers if name not in self._buffers_before and id(x) not in known]

    def _unlike_buffers(self, held: dict[Part, Tensor]) -> Iterator[str]:
        """In words, how those that a step changes differ from the unsharded ones in more than their values."""
        changed = {part: as_dense(x) for part, x in held.items() if part in self.structure.changed and x.numel()}
        yield from other_dtypes(changed, self.structure.dtypes)
        yield from (backward_from(part) for part, x in changed.items() if x.grad_fn)

    def _is_placed_as_shard(self, x: Any) -> bool:
        dims = [self.under_test.dim % x.ndim, self.under_test.dim % x.ndim - x.ndim] if x.ndim else []
        placements = [each for each, ranks in zip(x.placements, x.device_mesh.shape) if ranks > 1]
        return all(getattr(each, "dim", None) in dims for each in placements)

    def _replaced_parameters(self) -> dict[Part, Tensor]:
        """Those that the step made anew, as one does that starts from its first batch. FSDP swaps its own."""
        parts = [*self.parameters, *(Part("gradient", part.name) for part in self.structure.changed)]
        now = {} if self.module.is_fsdp else self.module.held(parts)
        return {
            part: x for part, x in now.items() if isinstance(x, nn.Parameter) and x is not self.parameters.get(part)
        }

    def _unjudged_in_backward(self, replaced: Iterable[Part]) -> Iterator[str]:
        if self._wrote_above:
            yield WRITES_ABOVE
        if self._added:
            yield f"the gradient of {some_text(self._added)}, which only the sharded module trains"
        if self._unlisted:
            yield f"how {some_text(self._unlisted)} trains, since parameters() leaves it out on the ranks"
        if names := [part.name for part in replaced if Part("buffer", part.name) not in self.structure.changed]:
            yield f"how {some_text(names)} trains, since a step on the ranks replaces the parameter"
        is_unused = self.parameters and all(x.grad is None for x in self.parameters.values())
        if is_unused and not isinstance(self.module.call, nn.Module):
            yield "the gradients of any module but the copy, since parallelize returned a function"

    def _unlike(self, outputs: dict[Part, Tensor]) -> Iterator[str]:
        """In words, how outputs differ from the unsharded ones in more than their values."""
        where = "" if current_device().type == "cpu" else " on the CPU"  # which a device's autocast does not reach
        yield from (words + where for words in other_dtypes(outputs, self.structure.dtypes))
        for part, x in outputs.items():
            is_known = part in self.structure.dtypes and part not in self.structure.left_out
            if x.requires_grad and is_known and part not in self.structure.differentiable:
                yield f"a gradient through {part}, which has one on the ranks and none unsharded"
            if self.under_test.backward and part in self.structure.in_the_graph and not is_in_the_graph(x):
                yield f"a backward from {part} alone, {DETACHED}"


def _joins_in_rank_order(x: Any) -> bool:
    """Of a DTensor that is cut along one dimension."""
    ranks = x.device_mesh.mesh.flatten().tolist()
    is_strided = any(getattr(each, "split_factor", 1) > 1 for each in x.placements)
    return ranks == sorted(ranks) and not is_strided and x.numel() == len(ranks) * x.to_local().numel()

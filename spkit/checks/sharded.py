"""A user's module at one length on one rank: sharded, run, and judged against the unsharded one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from spkit.checks.subject import Subject, converted, gradient_of, input_gradient, outputs_of
from spkit.lab.comparison import Comparison, Expected, Part, in_float64
from spkit.lab.harness import Trial
from spkit.lab.oracle import expect, kernels_for
from spkit.lab.verdict import Errors
from spkit.layout.errors import Unsupported
from spkit.layout.padding import Layout
from spkit.ops.groups import Group, current_device, place
from spkit.ranks.devices import on_first_rank


class _Returned(NamedTuple):
    """What one rank brings to be judged."""

    outputs: dict[Part, Tensor]
    input_gradients: dict[Part, Tensor]
    gradients: dict[str, Tensor] | None  # by the unsharded parameter's name; None where backward did not run
    distributed: set[str]  # of those, the DTensors, which come whole


def local(x: Tensor) -> Tensor:
    return x.to_local() if hasattr(x, "to_local") else x


def plain_copy(x: Tensor) -> Tensor:
    """This rank's values on the CPU, whatever kind of tensor held them."""
    x = local(x.detach())
    return torch.empty(x.shape, dtype=x.dtype).copy_(x)


class Sharded:
    """Every rank of the group makes one. `parallelize` is not called until `set_up`."""

    def __init__(self, subject: Subject, layout: Layout, dtype: str, seed: int, group: Group) -> None:
        self.subject, self.layout, self.group, self.rank = subject, layout, group, place(group)[0]
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.unsharded = subject.in_dtype(self.dtype)
        # Drawn once, since the user's function may not give every rank the same.
        self.inputs = on_first_rank(lambda _: subject.draw(layout.seq_len, self.dtype, seed), None, group)
        self.shards = [self._dirty_shard(x).to(current_device()) for x in self.inputs]
        for x in self.shards:
            x.requires_grad_(subject.backward and x.is_floating_point())

    def _dirty_shard(self, x: Tensor) -> Tensor:
        """Pad rows hold a few times the largest real value, or for integers the values of other tokens.

        A weight's gradient multiplies pad rows by 0, so they must not be large enough to overflow, or out of range.
        """
        layout, dim, chance = self.layout, self.subject.dim, torch.Generator().manual_seed(0)
        dirt = x.index_select(dim, torch.randint(layout.seq_len, (layout.pad_len,), generator=chance))
        if x.is_floating_point():
            dirt = (x.abs().max() * (1 + torch.rand(dirt.shape, generator=chance))).to(x.dtype)
        return torch.cat([x, dirt], dim).index_select(dim, layout.positions(self.rank))

    def set_up(self) -> None:
        copy = converted(self.unsharded, lambda x: x.to(current_device()))
        before = dict(copy.named_modules())
        self.call = self.subject.parallelize(copy, self.layout, self.group or dist.group.WORLD)
        if not callable(self.call):
            raise ValueError(f"parallelize must return the module that takes shards, not {self.call!r}.")
        # It may change the copy, wrap it, or build another module, with or without the copy's parts.
        root = self.call if isinstance(self.call, nn.Module) else copy
        in_use = set(root.modules())
        names = before.keys() | dict(self.unsharded.named_parameters()).keys()
        base = copy if copy in in_use else max(root.modules(), key=lambda module: len(names & _names_in(module)))
        by_name = dict(base.named_modules(remove_duplicate=False))
        self.reduces_gradients = bool(self.subject.sync) or any(isinstance(m, DistributedDataParallel) for m in in_use)
        self.submodules = {name: by_name.get(name, module) for name, module in before.items()}
        self.parameters: dict[str, Tensor] = {}
        for name, _ in self.unsharded.named_parameters():
            owner, _, attribute = name.rpartition(".")
            holders = [module for module in (self.submodules[owner], before[owner]) if module in in_use]
            if found := [x for module in holders if isinstance(x := getattr(module, attribute, None), Tensor)]:
                self.parameters[name] = found[0]

    def forward(self) -> Any:
        return self.call(*(x.clone() for x in self.shards))

    def trial(self) -> Trial:
        expected = self._expect() if self.rank == 0 else {}

        def judge(out: Any, ran_backward: bool | None) -> Errors:
            mine = self._returned(out, bool(ran_backward))
            return on_first_rank(lambda by_rank: Errors.of(self._compare(expected, by_rank)), mine, self.group)

        backward = self._backward if self.subject.backward else None
        return Trial(self.forward, judge, backward, setup=self.set_up, can_backward=self._can_backward)

    def _expect(self) -> dict[Part, Expected]:
        solve = partial(self.subject.solve, self.unsharded, self.inputs)
        expected = expect(solve, self.dtype, current_device(), kernels=kernels_for(solve, self.layout))
        for part, right in expected.items():
            if part.kind == "output" and right.blunt:
                raise Unsupported(
                    f"Even unsharded, {part} is too far off in this dtype to judge anything by. Use a wider dtype."
                )
        return expected

    def _can_backward(self, out: Any) -> bool:
        outputs = [local(x) for x in outputs_of(out).values()]
        are_shards = all(not x.ndim or self.subject.has_tokens(x, self.layout.shard_len) for x in outputs)
        return are_shards and any(x.requires_grad for x in outputs)

    def _backward(self, out: Any) -> bool:
        outputs = {part: local(x) for part, x in outputs_of(out).items()}
        cut = partial(self.layout.shard, rank=self.rank, dim=self.subject.dim)  # which leaves zeros in the pad rows
        self.subject.run_backward(outputs, self.layout.seq_len, cut)
        if self.subject.sync:
            self.subject.sync(self.call, self.group or dist.group.WORLD)
        return True

    def _returned(self, out: Any, ran_backward: bool) -> _Returned:
        outputs = {part: plain_copy(x) for part, x in outputs_of(out).items()}
        if not ran_backward:
            return _Returned(outputs, {}, None, set())
        input_gradients = {input_gradient(i): plain_copy(gradient_of(x)) for i, x in enumerate(self.shards)}
        gradients, distributed = {}, set()
        for name, parameter in self.parameters.items():
            gradient: Any = gradient_of(parameter)
            if hasattr(gradient, "full_tensor"):
                gradient = gradient.full_tensor()
                distributed.add(name)
            gradients[name] = plain_copy(gradient)
        return _Returned(outputs, input_gradients, gradients, distributed)

    def _compare(self, expected: dict[Part, Expected], by_rank: list[_Returned]) -> Iterator[Comparison]:
        for part, right in expected.items():
            if part.kind == "output":
                yield self._compare_output(right, [returned.outputs.get(part) for returned in by_rank])
            elif by_rank[0].gradients is None:
                yield right.flawed("no gradient", "The output has no gradient, on some rank at least.")
                return
            elif part in by_rank[0].input_gradients:
                yield self._compare_output(right, [returned.input_gradients[part] for returned in by_rank])
            else:
                yield self._compare_parameter(right, by_rank)

    def _compare_output(self, right: Expected, pieces: list[Tensor | None]) -> Comparison:
        shape = []  # a scalar's
        if right.values.ndim > 1:
            shape = list(right.values[..., 0].movedim(0, self.subject.dim).shape)
            shape[self.subject.dim] = self.layout.shard_len
        for rank, piece in enumerate(pieces):
            if piece is None or list(piece.shape) != shape:
                found = "missing" if piece is None else list(piece.shape)
                return right.flawed("shape", f"On rank {rank}, {right.part} is {found}, and should be {shape}.", rank)
        rows = [self.subject.by_row(piece) for piece in pieces if piece is not None]
        if shape:
            return right.compare(self.layout.from_rank_order(torch.cat(rows))).placed(self.layout)
        # Each rank may return the whole loss, its share of it, or P times its share, as under DDP.
        readings = (
            _on_each_rank(right, rows),
            _summed(right, rows),
            _summed(right, [in_float64(x) / len(rows) for x in rows]),
        )
        return min(readings, key=lambda found: found.excess)

    def _compare_parameter(self, right: Expected, by_rank: list[_Returned]) -> Comparison:
        name, whole = right.part.name, list(right.values.shape[1:])
        pieces = [returned.gradients[name] for returned in by_rank if returned.gradients and name in returned.gradients]
        if not pieces:
            note = f"The sharded module has no parameter {name}, so its gradient cannot be judged. Keep the name."
            return right.flawed("missing", note)
        shapes, is_distributed = [list(piece.shape) for piece in pieces], name in by_rank[0].distributed
        if name in self.subject.split and not is_distributed:
            dim = self.subject.split[name]
            if any(piece.ndim != len(whole) for piece in pieces) or sum(s[dim] for s in shapes) != whole[dim]:
                return right.flawed("shape", f"split cuts {name}, {whole}, along {dim}, but the ranks hold {shapes}.")
            return replace(right.compare(torch.cat(pieces, dim)[None]), row=None)
        if any(shape != whole for shape in shapes):
            return right.flawed(
                "shape", f"{name} is {whole}, but the ranks hold {shapes}. If it is cut, name it in split."
            )
        rows = [piece[None] for piece in pieces]
        return _on_each_rank(right, rows) if is_distributed or self.reduces_gradients else _summed(right, rows)


def _names_in(module: nn.Module) -> set[str]:
    return {name for name, _ in chain(module.named_modules(), module.named_parameters())}


def _on_each_rank(right: Expected, pieces: list[Tensor]) -> Comparison:
    """The first rank's that is wrong, or else the worst."""
    found = [replace(right.compare(piece), row=None, rank=rank) for rank, piece in enumerate(pieces)]
    return next((each for each in found if not each.ok), None) or max(found, key=lambda each: each.excess)


def _summed(right: Expected, pieces: list[Tensor]) -> Comparison:
    return replace(right.compare(torch.stack([in_float64(piece) for piece in pieces]).sum(0)), row=None)

"""A user's module and the way that they shard it: run unsharded for the right answer, and on shards to be judged."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import keystr, tree_flatten_with_path

from spkit.errors import Unsupported, suggestion
from spkit.layout.padding import Layout
from spkit.ops.groups import Group, current_device, rank_and_size
from spkit.oracle.comparison import Comparison, Errors, Expected, Part, in_float64
from spkit.oracle.harness import Trial
from spkit.oracle.tolerance import Convert, Results, expect, kernels_for
from spkit.ranks.devices import on_first_rank

Parallelize = Callable[[nn.Module, Layout, Group], Callable[..., Any]]
Inputs = Callable[[int], Tensor | tuple[Tensor, ...]]
Sync = Callable[[Any, Group], Any]


def converted(module: nn.Module, convert: Convert) -> nn.Module:
    """A copy with every parameter and buffer passed through `convert`."""
    module = copy.deepcopy(module)
    for x in chain(module.parameters(), module.buffers()):
        x.data, x.grad = convert(x.data), None
    return module


def outputs_of(result: Any) -> dict[Part, Tensor]:
    """The tensors in what a module returned, by their place in it."""
    leaves = tree_flatten_with_path(result)[0]
    return {Part("output", keystr(path)): x for path, x in leaves if isinstance(x, Tensor)}


def input_gradient(index: int) -> Part:
    return Part("gradient", f"input {index}")


@dataclass(frozen=True)
class ModuleUnderTest:
    module: nn.Module
    parallelize: Parallelize
    inputs: Inputs
    dim: int
    split: Mapping[str, int]
    sync: Sync | None
    backward: bool

    def __post_init__(self) -> None:
        if not isinstance(self.module, nn.Module):
            raise ValueError(f"module must be the unsharded torch.nn.Module, not {self.module!r}.")
        functions = {"parallelize(copy, layout, group)": self.parallelize, "inputs(seq_len)": self.inputs}
        for signature, function in (functions | {"sync(module, group)": self.sync or print}).items():
            if not callable(function):
                raise ValueError(f"Pass a function {signature}, not a {type(function).__name__}.")
        if type(self.dim) is not int:
            raise ValueError(f"dim must be the number of the tokens' dimension, not {self.dim!r}.")
        if not isinstance(self.split, Mapping):
            raise ValueError(
                f"split must give each cut parameter's dimension, as in {{'up.weight': 0}}, not {self.split!r}."
            )
        parameters = dict(self.module.named_parameters())
        for name, dim in self.split.items():
            if name not in parameters:
                raise ValueError(f"split: the module has no parameter {name!r}.{suggestion(name, parameters)}")
            if type(dim) is not int or not -parameters[name].ndim <= dim < parameters[name].ndim:
                raise ValueError(f"split: {name} is {list(parameters[name].shape)}, and has no dimension {dim!r}.")
        if self.sync and not self.backward:
            raise ValueError("sync reduces gradients, and with backward=False there are none. Leave one of them out.")

    def call(self, module: nn.Module, inputs: list[Tensor]) -> Any:
        """The unsharded forward pass."""
        return module(*inputs)

    def as_sharded(self, x: Tensor) -> Tensor:
        """A tensor of that pass, with its tokens arranged as the sequence that the ranks share."""
        return x

    def has_tokens(self, x: Tensor, rows: int) -> bool:
        return -x.ndim <= self.dim < x.ndim and x.size(self.dim) == rows

    def by_row(self, x: Tensor) -> Tensor:
        """An input or an output as the oracle takes it: [seq, ..., 1], or [1] for a scalar, which is one row."""
        return x.detach().movedim(self.dim, 0)[..., None] if x.ndim else x.detach()[None]

    def draw(self, seq_len: int, dtype: torch.dtype, seed: int) -> list[Tensor]:
        """The whole inputs, on the CPU."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            given = self.inputs(seq_len)
        inputs: list[Any] = list(given) if isinstance(given, tuple | list) and given else [given]
        for x in inputs:
            if not isinstance(x, Tensor) or not self.has_tokens(x, seq_len):
                found = list(x.shape) if isinstance(x, Tensor) else f"a {type(x).__name__}"
                raise ValueError(
                    f"inputs({seq_len}) must return a tensor or a tuple of them, each with {seq_len} tokens along "
                    f"dim={self.dim}, but gave {found}."
                )
        return [x.detach().to("cpu", dtype if x.is_floating_point() else x.dtype) for x in inputs]

    def in_dtype(self, dtype: torch.dtype) -> nn.Module:
        return converted(self.module, lambda x: x.to("cpu", dtype if x.is_floating_point() else x.dtype))

    def upstream(self, like: Tensor, seq_len: int, index: int) -> Tensor:
        """The whole gradient from above for an output, or for a shard of it: 1 for a loss, and otherwise random."""
        if not like.ndim:
            return torch.ones(())
        shape = list(like.shape)
        shape[self.dim] = seq_len
        # Every dtype holds these exactly, so the reference and the ranks get the same.
        return torch.randint(-96, 97, shape, generator=torch.Generator().manual_seed(index)) / 64

    def solve(self, module: nn.Module, inputs: list[Tensor], convert: Convert) -> Results:
        """The unsharded outputs, and the gradients in the order in which backward reaches them."""
        module, seq_len = converted(module, convert), inputs[0].size(self.dim)
        leaves = [convert(x).detach().requires_grad_(self.backward and x.is_floating_point()) for x in inputs]
        random_state = torch.get_rng_state()
        with torch.set_grad_enabled(self.backward):
            outputs = outputs_of(self.call(module, [x.clone() for x in leaves]))
        if not random_state.equal(torch.get_rng_state()):
            raise ValueError(
                "The module draws random numbers, so it has no one right answer. For dropout, call .eval()."
            )
        if not outputs:
            raise ValueError("The module must return a tensor, or a tuple or dict of them.")
        for part, x in outputs.items():
            if x.ndim and not self.has_tokens(x, seq_len):
                raise ValueError(
                    f"The module must return tokens along dim={self.dim}, or a scalar loss, but {part} is "
                    f"{list(x.shape)} for {seq_len} tokens."
                )
        results = {part: self.by_row(x) for part, x in outputs.items()}
        if not self.backward:
            return results

        trained = {name: x for name, x in module.named_parameters() if x.requires_grad}
        reached: list[str] = []
        for name, parameter in trained.items():
            parameter.register_post_accumulate_grad_hook(lambda _, name=name: reached.append(name))
        if not self.run_backward(outputs, seq_len, lambda whole: whole):
            raise ValueError("The unsharded module's output has no gradient. For inference code, pass backward=False.")
        results |= {Part("gradient", name): gradient_of(trained[name])[None] for name in [*reached, *trained]}
        return results | {
            input_gradient(i): self.by_row(gradient_of(x)) for i, x in enumerate(leaves) if x.requires_grad
        }

    def run_backward(self, outputs: dict[Part, Tensor], seq_len: int, cut: Callable[[Tensor], Tensor]) -> bool:
        """`cut` takes these outputs' rows of a whole gradient. False where no output has a gradient."""
        roots, grads = [], []
        for index, x in enumerate(outputs.values()):
            if x.requires_grad:
                whole = self.upstream(x, seq_len, index)
                roots.append(x)
                grads.append((cut(whole) if x.ndim else whole).to(x.device, x.dtype))
        if roots:
            torch.autograd.backward(roots, grads)
        return bool(roots)


def gradient_of(x: Tensor) -> Tensor:
    return torch.zeros_like(x.detach()) if x.grad is None else x.grad.to_dense() if x.grad.is_sparse else x.grad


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

    def __init__(self, under_test: ModuleUnderTest, layout: Layout, dtype: str, seed: int, group: Group) -> None:
        self.under_test, self.layout, self.group, self.rank = under_test, layout, group, rank_and_size(group)[0]
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.unsharded = under_test.in_dtype(self.dtype)
        # Drawn once, since the user's function may not give every rank the same.
        self.inputs = on_first_rank(lambda _: under_test.draw(layout.seq_len, self.dtype, seed), None, group)
        self.shards = [self._dirty_shard(x).to(current_device()) for x in self.inputs]
        for x in self.shards:
            x.requires_grad_(under_test.backward and x.is_floating_point())

    def _dirty_shard(self, x: Tensor) -> Tensor:
        """Pad rows hold a few times the largest real value, or for integers the values of other tokens.

        A weight's gradient multiplies pad rows by 0, so they must not be large enough to overflow, or out of range.
        """
        layout, dim, chance = self.layout, self.under_test.dim, torch.Generator().manual_seed(0)
        dirt = x.index_select(dim, torch.randint(layout.seq_len, (layout.pad_len,), generator=chance))
        if x.is_floating_point():
            dirt = (x.abs().max() * (1 + torch.rand(dirt.shape, generator=chance))).to(x.dtype)
        return torch.cat([x, dirt], dim).index_select(dim, layout.positions(self.rank))

    def set_up(self) -> None:
        copy = converted(self.unsharded, lambda x: x.to(current_device()))
        before = dict(copy.named_modules())
        self.call = self.under_test.parallelize(copy, self.layout, self.group or dist.group.WORLD)
        if not callable(self.call):
            raise ValueError(f"parallelize must return the module that takes shards, not {self.call!r}.")
        # It may change the copy, wrap it, or build another module, with or without the copy's parts.
        root = self.call if isinstance(self.call, nn.Module) else copy
        in_use = set(root.modules())
        names = before.keys() | dict(self.unsharded.named_parameters()).keys()
        base = copy if copy in in_use else max(root.modules(), key=lambda module: len(names & _names_in(module)))
        by_name = dict(base.named_modules(remove_duplicate=False))
        self.reduces_gradients = bool(self.under_test.sync) or any(
            isinstance(m, DistributedDataParallel) for m in in_use
        )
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

        backward = self._backward if self.under_test.backward else None
        return Trial(self.forward, judge, backward, setup=self.set_up, can_backward=self._can_backward)

    def _expect(self) -> dict[Part, Expected]:
        solve = partial(self.under_test.solve, self.unsharded, self.inputs)
        expected = expect(solve, self.dtype, current_device(), kernels=kernels_for(solve, self.layout))
        for part, right in expected.items():
            if part.kind == "output" and right.blunt:
                raise Unsupported(
                    f"Even unsharded, {part} is too far off in this dtype to judge anything by. Use a wider dtype."
                )
        return expected

    def _can_backward(self, out: Any) -> bool:
        outputs = [local(x) for x in outputs_of(out).values()]
        are_shards = all(not x.ndim or self.under_test.has_tokens(x, self.layout.shard_len) for x in outputs)
        return are_shards and any(x.requires_grad for x in outputs)

    def _backward(self, out: Any) -> bool:
        outputs = {part: local(x) for part, x in outputs_of(out).items()}
        cut = partial(self.layout.shard, rank=self.rank, dim=self.under_test.dim)  # which leaves zeros in the pad rows
        self.under_test.run_backward(outputs, self.layout.seq_len, cut)
        if self.under_test.sync:
            self.under_test.sync(self.call, self.group or dist.group.WORLD)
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
            shape = list(right.values[..., 0].movedim(0, self.under_test.dim).shape)
            shape[self.under_test.dim] = self.layout.shard_len
        for rank, piece in enumerate(pieces):
            if piece is None or list(piece.shape) != shape:
                found = "missing" if piece is None else list(piece.shape)
                return right.flawed("shape", f"On rank {rank}, {right.part} is {found}, and should be {shape}.", rank)
        rows = [self.under_test.by_row(piece) for piece in pieces if piece is not None]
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
        if name in self.under_test.split and not is_distributed:
            dim = self.under_test.split[name]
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

"""A user's module with the way that they shard it, and how it runs unsharded."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path

from spkit.lab.comparison import Part
from spkit.lab.oracle import Convert, Results
from spkit.layout.errors import suggestion
from spkit.layout.padding import Layout
from spkit.ops.groups import Group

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
class Subject:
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

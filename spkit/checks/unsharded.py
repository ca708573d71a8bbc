"""A user's module, run unsharded: what goes in and comes out, and the right answers."""

import inspect
import pickle
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from spkit.checks.arguments import Arguments
from spkit.checks.backward import is_in_the_graph, run_backward, upstream
from spkit.checks.copies import converted, hooks_of, register_hooks
from spkit.checks.running import nodes_before
from spkit.checks.shared_state import putting_back
from spkit.checks.side_effects import SideEffects, plain_tensors
from spkit.checks.state import (
    gradient_of,
    in_dtype,
    parameters_by_every_name,
    require_sendable,
    state_of,
    untied,
    with_cleared,
    writable,
)
from spkit.checks.ties import Ties
from spkit.errors import one_of, suggestion
from spkit.layout.padding import Layout
from spkit.ops.groups import Group, current_device
from spkit.ops.random_numbers import seeded_random_numbers
from spkit.oracle.comparison import Part, as_real
from spkit.oracle.conventions import OF_A_LOSS
from spkit.oracle.leaves import (
    as_dense,
    hidden_attributes,
    is_dense,
    is_same,
    leaves,
    list_lengths,
    not_compared,
    outputs_of,
    tensors_in,
)
from spkit.oracle.runs import Convert, Results, holds_whole_numbers
from spkit.oracle.widening import widened
from spkit.text.display import some_text

Parallelize = Callable[[nn.Module, Layout, Group], Callable[..., Any]]
Inputs = Callable[[int], Any]
Sync = Callable[[Any, Group], Any]
Loss = str | Mapping[Any, str] | None
NO_BACKWARD = "backward from an output that was not judged"
_NO_PARAMETER = "the gradient of a tensor that the module holds or reaches, and that is not among its parameters"


def with_key(outputs: list[Part], key: object) -> list[Part]:
    """The output that has it at the top level, or else all that have it further in."""
    at_the_top = [part for part in outputs if part.name == f"[{key!r}]"]
    return at_the_top or [part for part in outputs if part.name.endswith(f"[{key!r}]")]


def backward_from(buffer: Part) -> str:
    return f"a backward from {buffer}, which is no output"


def _random_state() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))


def _trains_others(outputs: Iterable[Tensor], known: list[Tensor]) -> bool:
    """As it does a weight that comes by a closure or a global."""
    nodes, ids = nodes_before([x.grad_fn for x in outputs], set()), set(map(id, known))
    return any(hasattr(node, "variable") and id(node.variable) not in ids for node in nodes)


class Seen(NamedTuple):
    """In one unsharded forward pass."""

    shapes: dict[Part, torch.Size]  # of the inputs, the outputs, and the buffers that it changed
    dtypes: dict[Part, torch.dtype]  # of the outputs and those buffers
    list_lengths: dict[str, int]  # of the lists that hold outputs, by their paths
    nones: set[str]  # the paths at which it returned None
    differentiable: set[Part]
    in_the_graph: set[Part]
    not_compared: list[str]
    not_tried: list[str]
    arguments: Arguments


class Structure(NamedTuple):
    """What holds at every length. At any one of them, a size may equal S by chance."""

    with_tokens: frozenset[Part]  # along `dim`
    left_out: frozenset[Part]  # its shape follows S in some other way, so nothing says how ranks should hold it
    changed: tuple[Part, ...]  # buffers
    dtypes: dict[Part, torch.dtype]  # of the outputs and those buffers, in their order at the length given to `at`
    differentiable: frozenset[Part]
    not_compared: tuple[str, ...]  # in words, of what comes back
    not_tried: tuple[str, ...]  # and of what goes in
    is_guessed: bool  # the module takes only one length
    in_the_graph: frozenset[Part] = frozenset()  # the outputs that are, at the length that `at` was given
    nones: frozenset[str] = frozenset()  # the paths that hold None at that length
    alone: Part | None = None  # the one output whose gradient from above is not 0, if the others' are
    scalars_get_one: bool = False  # as their gradient from above

    def at(self, seen: Seen) -> "Structure":
        """For one length. A loss that is off at some may be a plain 0 there, with another dtype and no gradient."""
        in_the_graph = self.differentiable & seen.in_the_graph
        dtypes = seen.dtypes | {part: dtype for part, dtype in self.dtypes.items() if part not in seen.dtypes}
        return self._replace(dtypes=dtypes, in_the_graph=in_the_graph, nones=frozenset(seen.nones))

    def upstream(self, part: Part, shape: torch.Size, draw: int = 0, convert: Convert = lambda x: x) -> Tensor:
        drawn = upstream(part, shape, self.dtypes[part], draw)
        if self.scalars_get_one and shape.numel() == 1:
            moved = convert(drawn)  # which may nudge it, as it would not nudge a 1
            return moved / drawn.to(moved)
        return convert(drawn if self.alone in (None, part) else torch.zeros_like(drawn))

    def run_backward(self, outputs: Mapping[Part, Tensor], convert: Convert, draw: int = 0) -> None:
        """Unsharded. The gradients from above are converted as the inputs are."""

        def from_above(part: Part, x: Tensor) -> Tensor:
            return self.upstream(part, x.shape, draw, convert)

        run_backward(outputs, self.differentiable, from_above)


@dataclass(frozen=True)
class ModuleUnderTest:
    module: nn.Module
    parallelize: Parallelize
    inputs: Inputs
    dim: int
    split: Mapping[str, int]
    sync: Sync | None
    backward: bool
    loss: Loss = None
    sharded_inputs: Collection[int | str] | None = None
    cuts_itself: bool = False  # every rank gets the whole inputs, and returns the whole outputs
    draws_inputs: ClassVar[bool] = True  # so that another seed may give others

    def __post_init__(self) -> None:
        if not isinstance(self.module, nn.Module):
            raise ValueError(f"module must be the unsharded torch.nn.Module, not {self.module!r}.")
        if any(isinstance(each, torch.jit.ScriptModule) for each in self.module.modules()):
            raise ValueError("torch cannot send TorchScript to the ranks. Script the copy in parallelize instead.")
        if any(map(nn.parameter.is_lazy, self.module.parameters())):
            raise ValueError("The module has lazy parameters. Call it once, so that they have values.")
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
        state = {part.name: x for part, x in untied(state_of(self.module)).items()}
        by_every_name = parameters_by_every_name(self.module)
        for name, dim in self.split.items():
            if name not in state and name in by_every_name:
                first = next(first for first, x in state.items() if x is by_every_name[name])
                raise ValueError(f"split: {name} is tied to {first}. Give only that name.")
            if name not in state:
                raise ValueError(f"split: the module has no parameter or buffer {name!r}.{suggestion(name, state)}")
            if type(dim) is not int or not -state[name].ndim <= dim < state[name].ndim:
                raise ValueError(f"split: {name} is {list(state[name].shape)}, and has no dimension {dim!r}.")
        if self.sync and not self.backward:
            raise ValueError("sync reduces gradients, and with backward=False there are none. Leave one of them out.")
        for name in self.demanded_readings:
            one_of("loss", name, OF_A_LOSS)
        if self.sharded_inputs is not None and self.cuts_itself:
            raise ValueError('Under order="whole" spkit shards no input. Leave sharded_inputs out.')
        if not isinstance(self.sharded_inputs, list | tuple | set | None):
            raise ValueError(f"sharded_inputs must be a list of positions or keywords, not {self.sharded_inputs!r}.")

    def __getstate__(self) -> tuple[dict[str, Any], list[Any]]:
        return vars(self), [hooks_of(x) for x in self.module.parameters()]  # which torch's pickling drops

    def __setstate__(self, state: tuple[dict[str, Any], list[Any]]) -> None:
        fields, hooks = state
        vars(self).update(fields)
        for parameter, its_hooks in zip(self.module.parameters(), hooks):
            register_hooks(parameter, its_hooks)

    @property
    def demanded_readings(self) -> list[str]:
        return list(self.loss.values() if isinstance(self.loss, Mapping) else filter(None, [self.loss]))

    @property
    def takes_pad_rows(self) -> bool:
        """As spkit fills them."""
        return not self.cuts_itself

    @cached_property
    def cut_along(self) -> dict[str, int]:
        """`split`, with the other names of tensors that are tied."""
        state = {part.name: x for part, x in state_of(self.module).items()}
        dims = {id(state[name]): dim for name, dim in self.split.items()}
        return {name: dims[id(x)] for name, x in state.items() if id(x) in dims}

    def call(self, module: nn.Module, arguments: Arguments, tensors: Mapping[Part, Tensor]) -> Any:
        """The unsharded forward pass."""
        return arguments.with_tensors(writable(tensors)).pass_to(module)

    def as_sharded(self, x: Tensor) -> Tensor:
        """A tensor of that pass, with its tokens arranged as the sequence that the ranks share."""
        return x

    def has_tokens(self, shape: torch.Size, rows: int) -> bool:
        return -len(shape) <= self.dim < len(shape) and shape[self.dim] == rows

    def by_row(self, x: Tensor, has_tokens: bool) -> Tensor:
        """As the oracle takes it: [seq, ...], or one row."""
        return as_real(x.detach().movedim(self.dim, 0) if has_tokens else x.detach()[None])

    def given(self, seq_len: int, seed: int = 0) -> Arguments:
        """The inputs, as the user's function makes them."""
        with seeded_random_numbers(seed, current_device()):
            return Arguments.of(self.inputs(seq_len))

    def draw(self, seq_len: int, dtype: torch.dtype, seed: int, rounded_to: torch.dtype | None = None) -> Arguments:
        """The whole inputs, on the CPU. Those that are to get a gradient require one.

        That is those which do so already or, if none does, all floats but such as a mask, which hold whole numbers.
        """
        given = self.given(seq_len, seed)
        tensors = given.tensors
        if not_dense := [part.name for part, x in tensors.items() if not is_dense(x)]:
            raise ValueError(f"{not_dense[0]} must be a dense tensor. The module may make it sparse or nested.")
        require_sendable(tensors)
        trained = [part for part, x in tensors.items() if x.requires_grad]
        trained = trained or [part for part, x in tensors.items() if not holds_whole_numbers(x)]
        given = given.with_tensors(
            {part: in_dtype(x, dtype, rounded_to).requires_grad_(part in trained) for part, x in tensors.items()}
        )
        return given if self.sharded_inputs is None else given.apart(self.sharded_inputs)

    def in_dtype(self, dtype: torch.dtype, rounded_to: torch.dtype | None = None) -> nn.Module:
        try:
            return converted(self.module, lambda x: in_dtype(x, dtype, rounded_to))
        except (TypeError, RuntimeError) as error:
            raise ValueError(f"spkit works on CPU copies of the module, and cannot make one: {error}") from error

    def leaves_of(self, arguments: Arguments, convert: Convert) -> dict[Part, Tensor]:
        return {
            part: convert(x.detach()).detach().requires_grad_(self.backward and x.requires_grad)
            for part, x in arguments.tensors.items()
        }

    def observe(self, unsharded: nn.Module, arguments: Arguments) -> Seen:
        with putting_back(self.module):
            return self._observe(unsharded, arguments)

    def _observe(self, unsharded: nn.Module, arguments: Arguments) -> Seen:
        module, inputs = converted(unsharded), self.leaves_of(arguments, lambda x: x)
        side_effects, random_state = SideEffects(module), _random_state()
        known = [*module.parameters(), *inputs.values()]
        with torch.set_grad_enabled(self.backward):
            result = self.call(module, arguments, inputs)
        if random_state != _random_state():
            raise ValueError(
                "The module draws random numbers, so it has no one right answer. For dropout, call .eval()."
            )
        outputs, before = outputs_of(result), state_of(unsharded)
        if not outputs:
            raise ValueError("The module must return a tensor, or a tuple, dict or dataclass with some.")
        require_sendable(state_of(self.module) | outputs)
        for part, x in outputs.items():
            if x.isnan().any():
                raise ArithmeticError(f"{part} is not finite")
        differentiable = {part for part, x in outputs.items() if x.requires_grad}
        if self.backward and not differentiable:
            raise ValueError("The unsharded module's output has no gradient. For inference code, pass backward=False.")
        # Backward may change buffers too.
        run_backward(outputs, differentiable, lambda part, x: upstream(part, x.shape, x.dtype))

        after = with_cleared(state_of(module), before)
        changed = {part: as_dense(x) for part, x in after.items() if part not in before or not is_same(x, before[part])}
        shapes = {part: x.shape for part, x in (inputs | outputs | changed).items()}
        left_out = [*not_compared(result, outputs), *side_effects]
        left_out += [backward_from(part) for part, x in changed.items() if x.grad_fn]
        if sparse := [name for name, x in module.named_parameters() if x.grad is not None and x.grad.is_sparse]:
            left_out.append(f"whether the gradient of {some_text(sparse)} stays sparse (its values are judged)")
        others = [leaf for path, leaf in leaves(result) if Part("output", path) not in outputs]
        left_out += [NO_BACKWARD] if any(x.requires_grad for x in tensors_in(others, {})) else []
        not_tried = list(self.unset_parameters(arguments))
        not_tried += [_NO_PARAMETER] if _trains_others(outputs.values(), [*known, *module.parameters()]) else []
        for key, argument in arguments.by_key.items():
            arrays = [path for path, leaf in leaves(argument, f"input {key}") if isinstance(leaf, np.ndarray)]
            not_tried += [f"cutting {path}, which is no tensor and goes to each rank whole" for path in arrays]
            for path in dict(hidden_attributes(argument, f"input {key}")):
                left_out.append(f"the tensors in the attributes of {path}, which are not cut and get no gradient here")
        if self.backward:
            floats = {part: x for part, x in inputs.items() if x.is_floating_point() and x.numel()}
            constant = [part for part, x in floats.items() if not x.requires_grad]
            not_tried += [f"{part}, which is taken for a constant, as a mask is" for part in constant]
        dtypes = {part: x.dtype for part, x in (outputs | changed).items()}
        nones = {path for path, leaf in leaves(result) if leaf is None}
        in_the_graph = {part for part in differentiable if is_in_the_graph(outputs[part])}
        lists = list_lengths(result)
        return Seen(shapes, dtypes, lists, nones, differentiable, in_the_graph, left_out, not_tried, arguments)

    def unset_parameters(self, arguments: Arguments) -> Iterable[str]:
        parameters = list(inspect.signature(self.module.forward).parameters.values())[len(arguments.by_position) :]
        unset = [
            each.name for each in parameters if each.default is not each.empty and each.name not in arguments.by_name
        ]
        return [f"{', '.join(unset)} of forward, which the inputs do not set"] if unset else []

    def other_lengths(self, seq_len: int) -> Iterable[int]:
        """To tell what follows the length, where only one is tried."""
        return [*(length for length in (32, 48) if length != seq_len), 2 * seq_len, seq_len // 2 or 3]

    def hidden_by_inputs(self, seen: Collection[Seen], with_tokens: Collection[Part]) -> Iterator[str]:
        """A batch of one hides a fault in reshaping, and a mask of ones a fault in masking."""
        draws = defaultdict(list)
        for each in seen:
            for part, x in each.arguments.tensors.items():
                draws[part].append(x)
        tokens_first = [x.movedim(self.dim, 0) for part in draws if part in with_tokens for x in draws[part]]
        if tokens_first and all(x.shape[1:2] == (1,) for x in tokens_first):
            yield "a batch of more than one"
        for part, its in draws.items():
            if any(x.numel() > 1 for x in its) and all((x == x.flatten()[:1]).all() for x in its if x.numel()):
                yield f"unequal entries in {part.name}"

    def meets_ties(self, module: nn.Module, arguments: Arguments) -> bool:
        # A top-k with out= raises, which loses only this cause.
        with putting_back(self.module), Ties() as ties, suppress(RuntimeError):
            self.call(converted(module), arguments, self.leaves_of(arguments, lambda x: x))
        return ties.were_met

    def changed_by_copying(self, seq_len: int, dtype: torch.dtype) -> Iterator[str]:
        """In words, how the copies that are checked differ from the user's own module and inputs."""
        state, inputs = untied(state_of(self.module)), self.given(seq_len).tensors
        yield from (f"the attributes of {part.name}" for part, x in inputs.items() if vars(x))
        floats = {part: x for part, x in (state | inputs).items() if x.is_floating_point()}
        if len({x.dtype for x in floats.values()}) > 1:
            cast = [part.name for part, x in floats.items() if x.dtype != dtype]
            yield f"the mix of dtypes that was given, since {some_text(cast)} came to be {dtype} like the rest"
        if any(x.itemsize > dtype.itemsize for x in floats.values()):
            yield f"weights, buffers and inputs as precise as given, since they are rounded to {dtype} unsharded too"
        by_storage = defaultdict(list)
        for part, x in state.items():
            if x.layout == torch.strided and x.numel():
                by_storage[x.untyped_storage().data_ptr()].append(part.name)
        for names in by_storage.values():
            if len(names) > 1:
                yield f"memory that {some_text(names)} share"
        registered = set(map(id, self.module.parameters()))
        others = chain(self.module.buffers(), plain_tensors(self.module))
        if self.backward and any(x.requires_grad and x.is_leaf and id(x) not in registered for x in others):
            yield _NO_PARAMETER

    def reference(self, seen: Seen, structure: Structure) -> Callable[[], Results]:
        """What works out the right answers for the inputs that were seen, in any process."""
        return partial(self.solve, self.module, seen.arguments, structure.at(seen), widened)

    def solve(
        self, module: nn.Module, arguments: Arguments, structure: Structure, convert: Convert, draw: int = 0
    ) -> Results:
        """The unsharded outputs and buffers, and the gradients in the order in which backward reaches them.

        Another `draw` has other gradients from above.
        """
        with putting_back(self.module):
            results = self._step(converted(module, convert), arguments, structure, convert, draw)
        return {part: self.by_row(x, part in structure.with_tokens) for part, x in results.items()}

    def _step(
        self, module: nn.Module, arguments: Arguments, structure: Structure, convert: Convert, draw: int
    ) -> Results:
        inputs = self.leaves_of(arguments, convert)
        names = {name for name, _ in module.named_parameters()}
        with torch.set_grad_enabled(self.backward):
            outputs = outputs_of(self.call(module, arguments, inputs))
        # An output may be a view of a workspace that is about to be put back.
        results = {part: x.detach().clone() for part, x in outputs.items() if part not in structure.left_out}
        if self.backward:
            names |= {name for name, _ in module.named_parameters()}  # forward may have made or tied some
            parameters = parameters_by_every_name(module).items()
            trained = {name: x for name, x in parameters if name in names and x.requires_grad}
            reached: list[str] = []
            for name, parameter in trained.items():
                parameter.register_post_accumulate_grad_hook(lambda _, name=name: reached.append(name))
            structure.run_backward(outputs, convert, draw)
            results |= {Part("gradient", name): gradient_of(trained[name]) for name in [*reached, *trained]}
            results |= {part: gradient_of(x) for part, x in inputs.items() if x.requires_grad}
        after = with_cleared(state_of(module), state_of(self.module))
        return results | {part: as_dense(x) for part, x in after.items() if part in structure.changed}

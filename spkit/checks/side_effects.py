"""What a module writes to beside its buffers: its other attributes, and its inputs. A cache may be either."""

from collections.abc import Iterator, Mapping
from itertools import chain
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spkit.oracle.leaves import has_values, is_same, local, tensors_in, values_in

_REGISTERED = ("_parameters", "_buffers", "_modules")


def writes_to(name: str) -> str:
    return f"what a step writes to {name}"


def plain_tensors(module: nn.Module) -> Iterator[Tensor]:
    """In the attributes that are no parameter or buffer."""
    return tensors_in(list(_attributes(module).values()), _submodules_by_id(module))


def _watched(module: nn.Module, inputs: Mapping[Any, Any]) -> dict[str, list[Tensor]]:
    """What each of those attributes and each input holds, by the words for a change to it."""
    places = {
        f"the attribute {name}, which a step changes and which is no buffer": value
        for name, value in _attributes(module).items()
    }
    seen = _submodules_by_id(module)
    for key, value in inputs.items():
        places[writes_to(f"input {key}")] = [value, *map(vars, tensors_in(value, seen.copy()))]
    # A new function may hold anything in its closure.
    places |= {words: [value, id(value)] for words, value in places.items() if isinstance(value, FunctionType)}
    return {words: _as_tensors(list(values_in(value, seen))) for words, value in places.items()}


def _submodules_by_id(module: nn.Module) -> dict[int, Any]:
    return {id(submodule): submodule for submodule in module.modules()}


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {
        f"{owner}.{name}".lstrip("."): value
        for owner, holder in chain(module.named_modules(), module.named_parameters(), module.named_buffers())
        for name, value in (_of_its_class(holder) | vars(holder)).items()
        if name not in _REGISTERED and not name.startswith(("_dynamo", "dynamo_ctx"))
    }


def _of_its_class(holder: object) -> dict[str, Any]:
    return {name: x for name, x in vars(type(holder)).items() if not (callable(x) or name.startswith("__"))}


def _as_tensors(values: list[Any]) -> list[Tensor]:
    """A counter or a flag may be a number, a string or an array. Those are joined into one more tensor."""
    values = [hash(x) if isinstance(x, str) else x for x in values]
    arrays = [np.ravel(x) for x in values if not isinstance(x, Tensor)]
    numbers = [x.astype(np.float64) for x in arrays if x.dtype.kind in "biuf"]
    tensors = [local(x) for x in values if isinstance(x, Tensor) and has_values(x)]
    return [*tensors, torch.from_numpy(np.concatenate(numbers))] if numbers else tensors


class SideEffects:
    """Make it before the module is called. Afterwards it yields, in words, each thing that has changed."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.inputs: dict[Any, Any] = {}
        self.before = _copies(_watched(module, {}))
        self.hook = module.register_forward_pre_hook(self._note_inputs, with_kwargs=True)

    def _note_inputs(self, _: nn.Module, by_position: tuple[Any, ...], by_name: dict[str, Any]) -> None:
        self.hook.remove()
        self.inputs = dict(enumerate(by_position)) | by_name
        found = _watched(self.module, self.inputs)
        self.before |= _copies({words: found[words] for words in found.keys() - self.before.keys()})

    def __iter__(self) -> Iterator[str]:
        if self.hook.id in self.module._forward_pre_hooks:
            self.hook.remove()
            yield "any write to its inputs, since the module's own __call__ skips hooks"
        yield from _changed(_watched(self.module, self.inputs), self.before)


def writes_to_inputs(used: Mapping[Any, Any], unused: Mapping[Any, Any]) -> Iterator[str]:
    """In words, from two copies of a call's inputs by key."""
    no_module = nn.Module()
    return _changed(_watched(no_module, used), _watched(no_module, unused))


def _changed(found: Mapping[str, list[Tensor]], at_first: Mapping[str, list[Tensor]]) -> Iterator[str]:
    for words, now in found.items():
        before = at_first.get(words, [])
        if len(now) != len(before) or not all(map(is_same, now, before)):
            yield words


def _copies(found: Mapping[str, list[Tensor]]) -> dict[str, list[Tensor]]:
    return {words: [x.detach().clone() for x in tensors] for words, tensors in found.items()}

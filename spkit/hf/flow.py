"""Following each token through every operator of a forward pass, to see whether another token's result reads it.

The evidence is which elements an operator reads, so it depends on neither the size of an effect nor the input. What
Python does with a value cannot be followed, so handing it one that depends on the tokens counts as mixing them.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from spkit.hf.labels import (
    ANY_TOKEN,
    DTYPE,
    ROW_NUMBER,
    TOKENS,
    Labels,
    by_experiment,
    by_rule,
    is_inexact,
    name_of,
    tensors_in,
    union,
)

_OWN = (1 << np.arange(TOKENS)).astype(DTYPE)
_COUNTING = {"arange", "cumsum", "eye", "lift_fresh", "linspace", "slice", "tril", "triu"}
_CHOOSING = {"argmax", "max", "sort", "topk"}
# Two of transformers' own. The first makes a mask that spkit's attention does not use, and the second only warns.
_HARMLESS_READERS = {"find_packed_sequence_indices", "warn_if_padding_and_no_attention_mask"}


@dataclass(frozen=True)
class Mixing:
    layer: str  # a name from named_modules
    how: str


@dataclass
class _Shadow:
    """The labels of one storage, byte by byte, so that views in any dtype and in-place operators need no rules."""

    labels: Labels
    # It depends on the tokens only through a router's choices. A mixture of experts sorts and counts those across
    # tokens, and that moves no token's result, unless a count is then computed with.
    is_routing: bool
    cause: str = ""  # what first made an element of it read more than one token

    def of(self, x: Tensor) -> Labels:
        """[*x.shape, bytes of an element]"""
        size, step = x.element_size(), self.labels.itemsize
        strides = [*(stride * size * step for stride in x.stride()), step]
        return np.lib.stride_tricks.as_strided(self.labels[x.storage_offset() * size :], (*x.shape, size), strides)


class Flow(TorchDispatchMode):
    def __init__(self, *inputs: Tensor) -> None:
        """Each input is [1, TOKENS], and holds one value for each token."""
        super().__init__()
        self._shadows: dict[Any, _Shadow] = {}
        self._layers = [""]  # the modules that are running
        self._first_mixed: Mixing | None = None  # of the activations that were passed between modules
        self._first_read: Mixing | None = None  # of the values that Python was given
        for x in inputs:
            self._label(x, _OWN, is_routing=False)

    @contextmanager
    def through(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name), prepend=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
            with _ToPython(self._read_by_python), self:
                yield

    def reads_tokens(self, x: Tensor) -> bool:
        return self._shadow(x) is not None and bool(union(self._labels(x)) & ANY_TOKEN)

    def mixing(self, outputs: Any) -> Mixing | None:
        """Where and how one token's outputs came to depend on more than that token, if they do."""
        if found := self._mixing_in(tensors_in(outputs)):
            return self._first_mixed or found
        return self._first_read

    def _mixing_in(self, tensors: list[Tensor]) -> Mixing | None:
        for x in tensors:
            if (shadow := self._shadow(x)) and self._is_mixed(x):
                return Mixing(self._layers[-1], shadow.cause or "it moves or picks rows")
        return None

    def _is_mixed(self, x: Tensor) -> bool:
        if TOKENS not in x.shape:
            return self.reads_tokens(x)
        return bool((np.moveaxis(self._labels(x), x.shape.index(TOKENS), -1) & ~_OWN).any())

    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        self._watch(args)
        self._layers.append(name)

    def _leave(self, module: nn.Module, args: Any, out: Any) -> None:
        self._watch(out)
        self._layers.pop()

    def _watch(self, passed: Any) -> None:
        activations = [x for x in tensors_in(passed) if x.is_floating_point() and x.shape[:2] == (1, TOKENS)]
        self._first_mixed = self._first_mixed or self._mixing_in(activations)

    def _shadow(self, x: Tensor) -> _Shadow | None:
        return self._shadows.get(x.untyped_storage())

    def _labels(self, x: Tensor) -> Labels:
        if not (shadow := self._shadow(x)):
            return np.broadcast_to(DTYPE(0), x.shape)
        return np.array(reduce(or_, np.moveaxis(shadow.of(x), -1, 0)))

    def _label(self, x: Tensor, labels: Labels | int, is_routing: bool, cause: str = "") -> None:
        if not (shadow := self._shadow(x)):
            storage = x.untyped_storage()
            shadow = self._shadows[storage] = _Shadow(np.zeros(storage.nbytes(), DTYPE), is_routing)
        shadow.is_routing &= is_routing
        shadow.cause = shadow.cause or cause
        shadow.of(x)[...] = np.expand_dims(labels, -1)

    def _is_routing(self, x: Tensor) -> bool:
        return not (shadow := self._shadow(x)) or shadow.is_routing

    def _steers(self, x: Tensor) -> bool:
        return not self._is_routing(x) and self.reads_tokens(x)

    def _read_by_python(self, name: str, tensors: list[Tensor]) -> None:
        if self._first_read or not any(map(self._steers, tensors)):
            return
        if not any(frame.f_code.co_name in _HARMLESS_READERS for frame, _ in traceback.walk_stack(None)):
            self._first_read = Mixing(self._layers[-1], f"its code goes by what `{name}` finds among the tokens")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (Tensor, nn.Parameter) for kind in types):
            return NotImplemented  # a subclass, such as a quantized weight, comes back as plain tensors
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        name, inputs, outs = name_of(op), tensors_in((args, kwargs)), tensors_in(result)
        labelled = [x for x in inputs if self._shadow(x)]
        if not labelled:
            if name in _COUNTING and _counts_rows(inputs[0] if name == "slice" else result, result):
                self._label(result, ROW_NUMBER, True, f"`{name}` numbers the rows, ignoring position_ids")
            return result
        if op.is_view or name == "_unsafe_view" or name.endswith("_like") or name.startswith("new_"):
            return result

        self._read_by_python("item" if name == "_local_scalar_dense" else name, _read_on_host(op, args))
        is_routing = all(map(self._is_routing, labelled))
        causes = [shadow.cause for shadow in map(self._shadow, labelled) if shadow and shadow.cause]
        for out, labels in zip(outs, self._spread(op, args, kwargs, outs, labelled)):
            is_choice = name in _CHOOSING and labelled[0].is_floating_point() and not out.is_floating_point()
            if _reads_more_than_a_token(labels):
                self._label(out, labels, is_routing, causes[0] if causes else f"`{name}` reads across the tokens")
            else:
                self._label(out, labels, is_routing or is_choice)
        return result

    def _spread(self, op: Any, args: Any, kwargs: Any, outs: list[Tensor], labelled: list[Tensor]) -> list[Any]:
        name, of = name_of(op), self._labels
        if not outs:
            return []
        # An index that a router's choices were sorted or searched for belongs to the token that it points to.
        if name == "sort" and self._is_routing(args[0]):
            dim = kwargs.get("dim", args[1] if len(args) > 1 else -1)
            return [np.take_along_axis(of(args[0]), outs[1].cpu().numpy(), dim)] * 2
        if name == "nonzero":
            return [of(args[0])[args[0].bool().cpu().numpy()].reshape(-1, 1)]

        ruled = [by_rule(op, args, kwargs, out, of, self._steers) for out in outs]
        if ruled[0] is not None:
            return ruled
        activations = [x for x in labelled if is_inexact(x) and not self._is_routing(x)]
        if not activations:
            return [reduce(or_, (union(of(x)) for x in labelled))] * len(outs)
        # A router's counts, beside activations, tell a grouped matmul which weights each row gets.
        others = [union(of(x)) for x in labelled if not is_inexact(x) and not self._is_routing(x)]
        return [reduce(or_, others, labels) for labels in by_experiment(op, args, kwargs, outs, of)]


def _reads_more_than_a_token(labels: Labels) -> bool:
    return bool(np.any(labels & (labels - 1)) or np.any(labels & ROW_NUMBER))


def _counts_rows(source: Tensor, made: Tensor) -> bool:
    """Whether a constant is as long as the input, and differs from row to row."""
    dims = [dim for dim, size in enumerate(made.shape) if size == TOKENS]
    return any((source != source.narrow(dim, 0, 1)).any() for dim in dims)


def _read_on_host(op: Any, args: Any) -> list[Tensor]:
    """The arguments whose values become a Python number, or the shape of a result."""
    if name_of(op) == "index" or (name_of(op) == "index_put" and args[2].numel() != 1):
        return [index for index in tensors_in(args[1]) if index.dtype == torch.bool]
    is_read = torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
    return tensors_in(args) if is_read else []


class _ToPython(TorchFunctionMode):
    """The ways of reading a tensor that are not operators."""

    def __init__(self, on_read: Callable[[str, list[Tensor]], None]) -> None:
        super().__init__()
        self._on_read = on_read

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            self._on_read(function.__name__, [args[0]])
        return function(*args, **kwargs or {})

"""What is inside the things that users' code takes and returns. Each leaf is known by the keys that lead to it."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping, ValuesView
from contextlib import suppress
from dataclasses import astuple, dataclass, fields, is_dataclass
from itertools import count
from numbers import Number
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten_with_path

from spkit.oracle.comparison import OUTPUT, Part, as_real

_WITH_A_MASK = (np.ma.MaskedArray, torch.masked.MaskedTensor)  # whose values alone say too little


@dataclass(frozen=True)
class _Entry:
    """Stands for a key that is no name."""

    index: int

    def __repr__(self) -> str:
        return f"entry {self.index} in order of insertion"


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each with a path such as ['states'][0]. A field counts as a key, so the kind of container does not matter."""
    return ((its_path, node) for its_path, node, children in _nodes(tree, path) if children is None)


def list_lengths(tree: Any) -> dict[str, int]:
    """Of each list and tuple, by its path."""
    return {path: len(node) for path, node, _ in _nodes(tree) if isinstance(node, tuple | list)}


def _nodes(
    tree: Any, path: str = "", above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any, Mapping[Any, Any] | None]]:
    """Each container and leaf, with its path and its children. A link back to a container `above` is a leaf."""
    children = None if id(tree) in above else _children(tree)
    if children is not None:
        children = _named(children)
    yield path, tree, children
    for key, child in (children or {}).items():
        yield from _nodes(child, f"{path}[{key!r}]", (*above, id(tree)))


def tensors_in(node: Any, seen: dict[int, Any]) -> Iterator[Tensor]:
    return (x for x in values_in(node, seen) if isinstance(x, Tensor))


def values_in(node: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """Tensors, arrays, numbers and strings, in containers and in objects' attributes. What it enters goes in `seen`."""
    if isinstance(node, Tensor | np.ndarray | array | bytearray | Number | str):
        yield node
    elif id(node) not in seen:
        seen[id(node)] = node
        for child in (_children(node) or attributes_of(node)).values():
            yield from values_in(child, seen)


def attributes_of(node: Any) -> Mapping[Any, Any]:
    """What it holds under no key. A set's members count."""
    if isinstance(node, type | ModuleType):
        return {}
    if isinstance(node, set):
        return dict(enumerate(node))
    slots = {name: getattr(node, name, None) for name in getattr(type(node), "__slots__", ())}
    return getattr(node, "__dict__", slots)


def _children(node: Any) -> Mapping[Any, Any] | None:
    if isinstance(node, Mapping):
        return node
    if isinstance(node, tuple | list | ValuesView):
        return dict(zip(getattr(node, "_fields", range(len(node))), node))
    if is_dataclass(node) and not isinstance(node, type):
        return {field.name: _field(node, field.name) for field in fields(node)}
    if isinstance(node, SimpleNamespace):
        return vars(node)
    registered = tree_flatten_with_path(node, is_leaf=lambda x: x is not node)[0]  # a container that torch knows
    if registered and not registered[0][0]:  # it is its own leaf
        return None
    return {astuple(keys[0])[0]: child for keys, child in registered}  # type: ignore[call-overload]


def _named(children: Mapping[Any, Any]) -> dict[Any, Any]:
    """By keys that, as text, tell the entries apart in any copy. Whisper keys a cache by modules, which do not."""
    children = {key.item() if isinstance(key, np.generic) else key: child for key, child in children.items()}
    texts = ["" if isinstance(key, Tensor | nn.Module) else repr(key) for key in children]
    names = {text for text, uses in Counter(texts).items() if text and uses == 1 and " at 0x" not in text}
    entries = map(_Entry, count())
    return {key if text in names else next(entries): child for text, (key, child) in zip(texts, children.items())}


def _field(node: Any, name: str) -> Any:
    try:
        return getattr(node, name)
    except Exception:  # it is unset, or guarded, as in a transformers config where it differs by layer
        return attributes_of(node).get(name)


def is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested


def has_values(x: Tensor) -> bool:
    """Not on the meta device, nor once its memory is released, as ZeRO-3 does between uses. A read would then crash."""
    is_plain = type(x) in (Tensor, nn.Parameter) and is_dense(x)
    return not (x.is_meta or (is_plain and x.numel() and not x.untyped_storage().nbytes()))


def is_same(x: Tensor, before: Tensor) -> bool:
    if not has_values(x):
        return False
    x, before = as_dense(x.detach()), as_dense(before.detach())
    if x.shape != before.shape:
        return False
    x, before = as_real(x.to(before)), as_real(before)  # torch cannot compare complex32
    return x.equal(before) or bool(x.isclose(before, 0, 0, equal_nan=True).all())


def as_dense(x: Tensor) -> Tensor:
    """The values of a nested, quantized or sparse tensor, or any other as it is."""
    if x.is_nested:
        return torch.cat([piece.flatten() for piece in x.unbind()])
    if x.is_quantized:
        return x.dequantize()
    return x if is_dense(x) else x.to_dense()


def is_dtensor(x: object) -> bool:
    """Without importing its package, which is slow."""
    return hasattr(x, "full_tensor")


def local(x: Any) -> Tensor:
    """What this rank holds of a tensor."""
    return x.to_local() if is_dtensor(x) else x


def outputs_of(result: Any) -> dict[Part, Tensor]:
    """Every tensor, array and number in it, as a tensor."""
    outputs = {}
    for path, leaf in leaves(result):
        if isinstance(leaf, _WITH_A_MASK):
            continue
        if isinstance(leaf, Number | np.ndarray | np.generic):
            with suppress(TypeError, ValueError):  # torch has no such dtype, so it is named as not compared
                leaf = torch.from_numpy(np.array(leaf))
        if isinstance(leaf, Tensor) and not leaf.is_nested and has_values(leaf):
            outputs[Part("output", path)] = as_dense(local(leaf))
    return outputs


def dtensors_of(result: Any) -> dict[Part, Any]:
    return {Part("output", path): leaf for path, leaf in leaves(result) if is_dtensor(leaf)}


def other_dtypes(outputs: Mapping[Part, Tensor], unsharded: Mapping[Part, torch.dtype]) -> Iterator[str]:
    for part, x in outputs.items():
        if x.dtype != unsharded.get(part, x.dtype):
            yield f"the dtype of {part}, which is {x.dtype} on the ranks and {unsharded[part]} unsharded"


def other_dtype_than(q: Tensor, out: object) -> Iterator[str]:
    """Attention returns the dtype of its queries, even where it merges in a wider one."""
    return other_dtypes({OUTPUT: out} if isinstance(out, Tensor) else {}, {OUTPUT: q.dtype})


def other_orders(result: Any, unsharded: Iterable[Part]) -> Iterator[str]:
    """Fields are matched by name, but a caller may unpack those of a named tuple or of a model's output."""
    names = [part.name for part in unsharded if part.kind == "output"]
    for path, node, children in _nodes(result):
        if children and (hasattr(node, "_fields") or isinstance(node, OrderedDict)):
            here = [f"{path}[{key!r}]" for key in children]
            there = list(dict.fromkeys(field for name in names for field in here if name.startswith(field)))
            if there != [field for field in here if field in there]:
                yield f"the order of the fields of {Part('output', path)}, which is another than unsharded"


def unread_placements(output: Part) -> str:
    return f"the placements of {output}, a DTensor of which only the local tensor is read"


def not_compared(result: Any, known: Collection[Part], placed: Collection[Part] = ()) -> Iterator[str]:
    """In words, all that it holds beside the `known` outputs, and the placements of the `placed` ones."""
    for part in dtensors_of(result):
        if part not in placed:
            yield unread_placements(part)
    for path, _, children in _nodes(result):
        if any(isinstance(key, _Entry) for key in children or ()):
            yield f"the keys of {Part('output', path)}, which are objects that spkit cannot match"
    comparable = outputs_of(result)
    named_whole = {path for path, leaf in leaves(result) if type(leaf) is not Tensor}
    for path, name in hidden_attributes(result, kinds=Tensor | np.ndarray | Number):
        if path not in named_whole:
            yield f"the attribute {name} of {Part('output', path)}, which is no key or field"
    for path, leaf in leaves(result):
        part = Part("output", path)
        if part in known and isinstance(leaf, Tensor) and (leaf.is_quantized or not is_dense(leaf)):
            yield f"how {part} is stored, a sparse or quantized tensor of which only the values are judged"
        if leaf is None or part in known:
            continue
        if part in comparable:
            yield f"{part}, which has no unsharded counterpart"
        else:
            kind = type(leaf).__name__
            if isinstance(leaf, Tensor) and not isinstance(leaf, _WITH_A_MASK):
                kind = "nested tensor" if leaf.is_nested else "tensor without values"
            yield f"{part}, since a {kind} cannot be compared"


def hidden_attributes(tree: Any, path: str = "", kinds: Any = Tensor) -> Iterator[tuple[str, Any]]:
    """Each that holds values of those kinds which are no leaves, as a cache's do: its owner's path, and its name."""
    known = {id(leaf): leaf for _, leaf in leaves(tree)}
    for its_path, node, children in _nodes(tree, path):
        for name, value in attributes_of(node).items():
            its_kinds = Tensor if str(name).startswith("_") else kinds  # libraries keep their flags there
            values = (x for x in values_in(value, {}) if isinstance(x, its_kinds))
            if name not in (children or {}) and any(id(x) not in known for x in values):
                yield its_path, name

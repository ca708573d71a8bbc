"""Which tokens each element of an operator's result reads, given the same of its arguments.

A label has a bit for each token. The rules go by what an operator may read, and not by what it happened to give.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

TOKENS = 11  # of a probe. A prime, so that no other dimension is taken for the tokens'.
ROW_NUMBER = 1 << TOKENS  # the value depends on which row of the input it is in, as `arange(seq_len)` does
ANY_TOKEN = ROW_NUMBER - 1
DTYPE = np.int16

Labels = np.ndarray
LabelsOf = Callable[[Tensor], Labels]
Steers = Callable[[Tensor], bool]  # whether an index goes by the tokens, other than through a router

# Those that work element by element, and that torch does not tag so.
_POINTWISE = {"_to_copy", "clone", "fill", "floor_divide", "masked_fill", "native_dropout", "tril", "triu", "zero"}
_COPYING = {"cat", "constant_pad_nd", "flip", "repeat", "roll", "stack"}
_MATMULS = {"addmm", "baddbmm", "bmm", "mm"}
_LOOKUPS = {"embedding", "gather", "index", "index_select"}
_WRITES = {"index_add", "index_copy", "index_put", "_index_put_impl", "scatter", "scatter_add", "scatter_reduce"}


def name_of(op: Any) -> str:
    """The same for an operator and for its in-place form."""
    return op.overloadpacket.__name__.removesuffix("_")


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def union(labels: Labels, axis: Any = None) -> Labels:
    """Of them all, or along an axis, which stays with a length of 1."""
    labels = labels[tuple(slice(None if stride else 1) for stride in labels.strides)]  # a weight's are one broadcast 0
    return np.bitwise_or.reduce(labels, None) if axis is None else np.bitwise_or.reduce(labels, axis, keepdims=True)


def by_rule(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], out: Tensor, of: LabelsOf, steers: Steers
) -> Labels | None:
    """Labels that broadcast to `out`, one of the operator's results. None where there is no rule."""
    name, tensors = name_of(op), tensors_in((args, kwargs))
    named = {arg.name: arg.default_value for arg in op._schema.arguments}
    named |= dict(zip(named, args)) | kwargs
    if name == "copy":
        return of(args[1])
    if name == "isin":
        return of(tensors[0]) | union(of(tensors[-1]))
    if name in _POINTWISE or torch.Tag.pointwise in op.tags:
        return reduce(or_, map(of, tensors))
    if name in _MATMULS:
        *bias, left, right = map(of, tensors)
        return reduce(or_, bias, union(left, -1) | union(right, -2))
    if name in _COPYING:
        args = args[:2] if name == "constant_pad_nd" else args  # whatever it pads with reads no token
        return op(*tree_map_only(Tensor, lambda x: torch.from_numpy(of(x).copy()), args), **kwargs).numpy()
    if name in _LOOKUPS:
        return _looked_up(of(args[0]), _key(name, named, of, steers))
    if name in _WRITES:
        values = of(tensors[-1]) if {"src", "source", "values"} & named.keys() else np.zeros((), DTYPE)
        if "src" in named:  # which may be larger than its index
            values = values[tuple(map(slice, named["index"].shape))]
        return _written(of(args[0]), values, _key(name, named, of, steers))
    if len(tensors) == 1 and "dim" in named:
        return _along(named["dim"], of(tensors[0]), out)
    return None


def by_experiment(op: Any, args: Any, kwargs: dict[str, Any], outs: list[Tensor], of: LabelsOf) -> list[Labels]:
    """For any operator on floats: run it again for each token, with NaN in what read it, and see where that goes."""
    floats = {x: of(x) for x in tensors_in((args, kwargs)) if is_inexact(x) and union(of(x))}

    def poisoned(bit: int, x: Tensor) -> Tensor:
        return x.masked_fill(torch.as_tensor(floats[x] & bit != 0, device=x.device), torch.nan) if x in floats else x

    found = [np.zeros(out.shape, DTYPE) for out in outs]
    present = reduce(or_, (int(union(labels)) for labels in floats.values()), 0)
    for bit in (1 << i for i in range(TOKENS + 1) if present >> i & 1):
        again_args, again_kwargs = tree_map_only(Tensor, partial(poisoned, bit), (args, kwargs))
        for labels, again in zip(found, tensors_in(op(*again_args, **again_kwargs))):
            labels[again.isnan().cpu().numpy() if is_inexact(again) else ...] |= bit
    return found


def _along(dim: Any, labels: Labels, out: Tensor) -> Labels:
    """A reduction, a scan, a softmax or a top-k: each result may read all of its line."""
    if dim is None or dim == [] or not labels.ndim:
        return union(labels)
    axes = dim if isinstance(dim, int) else tuple(dim)
    lines = union(labels, axes)
    return lines if out.ndim == labels.ndim else lines.squeeze(axes)


class _Key(NamedTuple):
    """Any of torch's ways of indexing, as numpy's."""

    parts: tuple[Any, ...]
    labels: Labels  # of the indices, which broadcast to what they select
    steered: tuple[int, ...]  # the dimensions along which other tokens would have picked other elements


def _key(name: str, named: dict[str, Any], of: LabelsOf, steers: Steers) -> _Key:
    ndim = next(iter(named.values())).ndim
    if name == "gather" or name.startswith("scatter"):
        index, dim = named["index"], named["dim"]
        grid = list(np.indices(index.shape, sparse=True))
        grid[dim] = index.cpu().numpy()
        return _Key(tuple(grid), of(index), (dim,) if steers(index) else ())
    if "dim" in named:
        indices = [None] * (named["dim"] % ndim) + [named["index"].reshape(-1)]
    else:
        indices = [named["indices"]] if name == "embedding" else named["indices"]

    parts: list[Any] = []
    of_indices, steered = [], []
    for index in indices:
        if index is None:
            parts.append(slice(None))
        elif index.dtype == torch.bool:
            # Where a mask is filled with one value, other tokens might have had it filled anywhere.
            is_fill = "values" in named and named["values"].numel() == 1 and len(tensors_in(indices)) == 1
            picked = index.cpu().numpy() | (is_fill and steers(index))
            parts += picked.nonzero()
            of_indices.append(of(index)[picked])
        else:
            steered += [len(parts)] if steers(index) else []
            parts.append(index.cpu().numpy())
            of_indices.append(of(index))
    joined = reduce(or_, of_indices)
    indexed = [dim for dim, part in enumerate(parts) if not isinstance(part, slice)]
    # The indices' dimensions take the place of those indexed if these are adjacent, and otherwise come first.
    before = indexed[0] if indexed[-1] - indexed[0] + 1 == len(indexed) else 0
    return _Key(tuple(parts), joined.reshape(joined.shape + (1,) * (ndim - len(indexed) - before)), tuple(steered))


def _looked_up(table: Labels, key: _Key) -> Labels:
    found = np.broadcast_to(union(table, key.steered), table.shape)[key.parts]
    # Into tokens' values, a row number is just an address. Into a table of weights, it is a position.
    return found | (key.labels & ANY_TOKEN if union(table) else key.labels)


def _written(before: Labels, values: Labels, key: _Key) -> Labels:
    arrived = np.zeros(before.shape, DTYPE)
    np.bitwise_or.at(arrived, key.parts, values | (key.labels & ANY_TOKEN))
    return before | union(arrived, key.steered)

"""Making the ranks' gradients add up to the unsharded ones, with each counted once.

After backward, a parameter's gradient is this rank's share. Two kinds are not: those that `sum_gradients` has added up
already, and those of a head that every rank ran on the same gathered tensor.
"""

from typing import Any
from weakref import WeakSet, ref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from spkit.ops.collectives import all_reduce
from spkit.ops.groups import Group, rank_and_size, sum_dtype

SHARDED_MODELS: WeakSet[nn.Module] = WeakSet()  # all that were ever parallelized, whose gradients must be summed
_records = WeakIdKeyDictionary()  # by parameter


def sum_gradients(model: nn.Module, group: Group = None) -> None:
    """Add up the ranks' parameter gradients, in place, before the optimizer's step.

    What it has added up before is not counted again, so it may follow every micro-batch, or only the last.
    """
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    world_size = rank_and_size(group)[1]
    if world_size == 1 or not parameters:
        return
    group, records = group or dist.group.WORLD, [_record(parameter) for parameter in parameters]
    # An expert may get tokens on some ranks only, and all must still make the same calls.
    is_new = [p.grad is not None and group not in record.summed_over for p, record in zip(parameters, records)]
    new_anywhere = torch.tensor(is_new, dtype=torch.float32, device=parameters[0].device)
    dist.all_reduce(new_anywhere, group=group)
    for parameter, record, anywhere in zip(parameters, records, new_anywhere.tolist()):
        if not anywhere:
            continue
        mine = parameter.grad
        is_sparse = mine is not None and mine.is_sparse  # as an embedding's may be, by row
        if mine is None or (group in record.summed_over and rank_and_size(group)[0]):
            mine = torch.zeros_like(parameter)
        total = all_reduce(mine.to_dense().to(sum_dtype(mine.dtype)), group=group)
        is_whole, summed_over = record.whole_in is group, record.summed_over
        total = (total / world_size if is_whole else total).to(mine.dtype)
        parameter.grad = total.to_sparse(1) if is_sparse else total
        if not is_whole:
            record.note_sum([*summed_over, group])


class _Record:
    """What one parameter's gradient stands for. It hooks into backward, which changes that."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = ref(parameter)
        self._sum: Any = None  # a weak reference to the gradient that `sum_gradients` left
        self._groups: list[Group] = []
        self._arriving: Tensor | None = None
        self.arriving_whole_in: Group = None
        self.whole_in: Group = None  # the group whose ranks each computed all of this gradient
        parameter.register_hook(self._before_accumulating)
        parameter.register_post_accumulate_grad_hook(self._after_accumulating)

    @property
    def _grad(self) -> Tensor | None:
        return getattr(self._parameter(), "grad", None)

    @property
    def summed_over(self) -> list[Group]:
        return self._groups if self._sum and self._grad is not None and self._sum() is self._grad else []

    def note_sum(self, groups: list[Group]) -> None:
        self._sum, self._groups = ref(self._grad), groups

    def _before_accumulating(self, grad: Tensor) -> None:
        # Every rank holds the earlier sum. When more is added to it, the first rank alone keeps it.
        self._arriving = grad if any(rank_and_size(group)[0] for group in self.summed_over) else None

    def _after_accumulating(self, parameter: Tensor) -> None:
        if self._arriving is not None:
            parameter.grad = self._arriving.clone()
        self._sum = self._arriving = None
        self.whole_in, self.arriving_whole_in = self.arriving_whole_in, None


def _record(parameter: Tensor) -> _Record:
    if parameter not in _records:
        _records[parameter] = _Record(parameter)
    return _records[parameter]


class Total(torch.autograd.Function):
    """The sum of the ranks' shares of a loss. Each rank backpropagates its own."""

    @staticmethod
    def forward(ctx: Any, share: Tensor, group: Group) -> Tensor:
        return all_reduce(share, group=group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class Gathered(Tensor):
    """A tensor that every rank holds whole, as is all that is computed from it.

    It is a class of its own only to notice the parameters that it meets, since each rank finds their whole gradient.
    """

    group: Group

    @staticmethod
    def of(x: Tensor, group: Group) -> Tensor:
        if not x.is_floating_point() or rank_and_size(group)[1] == 1:
            return x
        gathered = _divide_gradient(x, rank_and_size(group)[1]).as_subclass(Gathered)  # backward adds up P equal copies
        gathered.group = group or dist.group.WORLD
        return gathered

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        group = next(x.group for x in tree_leaves((args, kwargs)) if isinstance(x, Gathered))
        if torch.is_grad_enabled() and function not in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            args, kwargs = tree_map_only(Tensor, lambda x: _counted_once(x, group), (args, kwargs))
        result = super().__torch_function__(function, types, args, kwargs)
        for x in tree_leaves(result):
            if isinstance(x, Gathered):
                x.group = group
        return result

    # To print, copy or save, it is a plain tensor.
    def __repr__(self) -> str:  # type: ignore[override]
        return repr(plain(self))

    def __format__(self, spec: str) -> str:
        return format(plain(self), spec)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return plain(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)


def plain(x: Tensor) -> Tensor:
    return x.as_subclass(Tensor) if isinstance(x, Gathered) else x


def _divide_gradient(x: Tensor, by: int) -> Tensor:
    if x.requires_grad:
        x = x.view_as(x)
        x.register_hook(lambda grad: grad / by)
    return x


def _counted_once(x: Tensor, group: Group) -> Tensor:
    """`x` as it enters a computation that every rank does whole."""
    parameters = [] if isinstance(x, Gathered) or not x.requires_grad else _parameters_behind(x)
    if not parameters:
        return x
    sharded = {id(parameter) for model in SHARDED_MODELS for parameter in model.parameters()}
    if any(id(parameter) in sharded for parameter in parameters):  # which may have a share too, as a tied head has
        return _divide_gradient(x, rank_and_size(group)[1])

    # Any other head keeps its whole gradient, so that it is right whether or not `sum_gradients` is given it.
    def note(grad: Tensor) -> None:
        for record in records:
            record.arriving_whole_in = group

    records, x = [_record(parameter) for parameter in parameters], x.view_as(x)
    x.register_hook(note)
    return x


def _parameters_behind(x: Tensor) -> list[Tensor]:
    """Those that `x` is made of, as a transposed weight is. None where it comes from a shard, or from `Total`."""
    if x.grad_fn is None:
        return [x]
    parameters, seen, nodes = [], {x.grad_fn}, [x.grad_fn]
    while nodes:
        node = nodes.pop()
        if isinstance(node, BackwardCFunction):  # as spkit's own steps are
            return []
        if hasattr(node, "variable"):
            parameters.append(node.variable)
        earlier = {before for before, _ in node.next_functions if before is not None} - seen
        seen |= earlier
        nodes += earlier
    return parameters

"""Whether a sort, a maximum or their like meets equal scores. torch may pick any of them, and so may the ranks."""

from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

_PICKS = (
    *("max", "amax", "argmax", "cummax", "min", "amin", "argmin", "cummin", "aminmax"),
    *("sort", "argsort", "msort", "topk", "kthvalue", "median", "nanmedian", "quantile", "nanquantile"),
)
_POOLS = ("max_pool", "adaptive_max_pool")  # as their names begin
_REDUCTIONS = ("max", "amax", "min", "amin")  # as an argument, such as scatter_reduce's or embedding_bag's


class Ties(TorchFunctionMode):
    were_met = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_a_pick(getattr(func, "__name__", ""), args, kwargs):
            self.were_met |= _depends_on_the_order(func, args, kwargs)
        return func(*args, **kwargs)


def _is_a_pick(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in ("max", "min") and len(args) > 1 and isinstance(args[1], Tensor):
        return False  # of two tensors, entry by entry
    if name in _PICKS or name.startswith(_POOLS):
        return not kwargs.get("stable")
    options = [each for each in (*args, *kwargs.values()) if isinstance(each, str | float)]
    if "norm" in name or "dist" in name:
        return inf in options or -inf in options
    return any(each in _REDUCTIONS for each in options)


def _depends_on_the_order(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Ties are broken by a hair, first one way and then the other. Masked scores are too large to notice that."""
    has_integer_scores = getattr(func, "__name__", "") in _PICKS and bool(args) and not args[0].is_floating_point()

    def results(way: int) -> list[Tensor]:
        def moved(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            if not (x.is_floating_point() or (has_integer_scores and x is args[0])):
                return x.clone()  # since func may write to it
            hair = 1e-9 * torch.linspace(0, 1, x.numel(), dtype=torch.float64).view(x.shape)
            return x.detach().double() + way * hair

        return tree_leaves(func(*tree_map(moved, args), **tree_map(moved, kwargs)))

    for up, down, unmoved in zip(results(1), results(-1), results(0)):
        if up.is_floating_point():  # one entry would move as far down as up. Among integers only indices matter.
            is_steady = has_integer_scores or (up + down).allclose(2 * unmoved, rtol=1e-15, atol=1e-14)
        else:
            is_steady = up.equal(down)
        if not is_steady:
            return True
    return False

"""Whether a sort, a maximum or their like meets equal scores. torch may pick any of them, and so may the ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_PICKS = (
    *("max", "amax", "argmax", "cummax", "min", "amin", "argmin", "cummin"),
    *("sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "quantile", "nanquantile"),
)
_POOLS = ("max_pool", "adaptive_max_pool")  # as their names begin


class Ties(TorchFunctionMode):
    were_met = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_of_two = name in ("max", "min") and len(args) > 1 and isinstance(args[1], Tensor)  # which picks no index
        is_a_pick = (name in _PICKS and not is_of_two) or name.startswith(_POOLS)
        if is_a_pick and args and args[0].is_floating_point() and not kwargs.get("stable"):
            self.were_met |= _depends_on_the_order(func, args[0], args[1:], kwargs)
        return func(*args, **kwargs)


def _depends_on_the_order(func: Any, scores: Tensor, args: Any, kwargs: dict[str, Any]) -> bool:
    """Ties are broken by a hair, first one way and then the other. Masked scores are too large to notice that."""
    scores = scores.detach().double()
    hair = 1e-9 * torch.linspace(0, 1, scores.numel(), dtype=scores.dtype).view(scores.shape)
    picks = [func(scores + way * hair, *args, **kwargs) for way in (1, -1)]
    first, second = (pick if isinstance(pick, Tensor) else pick[1] for pick in picks)  # the indices, if there are some
    if first.is_floating_point():  # one entry would move as far down as up
        return not (first + second).allclose(2 * func(scores, *args, **kwargs), rtol=1e-15, atol=1e-14)
    return not first.equal(second)

"""Whether a top-k, a sort or a maximum meets equal scores. torch may pick any of them, and so may the ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ORDERS = ("topk", "sort", "argsort")
_EXTREMES = ("max", "min", "amax", "amin")  # whose gradient goes to one of the equal entries, or to all in part


class Ties(TorchFunctionMode):
    were_met = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in (*_ORDERS, *_EXTREMES) and args and args[0].is_floating_point() and not kwargs.get("stable"):
            self.were_met |= _depends_on_the_order(func, args[0], args[1:], kwargs)
        return func(*args, **kwargs)


def _depends_on_the_order(func: Any, scores: Tensor, args: Any, kwargs: dict[str, Any]) -> bool:
    """Ties are broken by a hair, first one way and then the other. Masked scores are too large to notice that."""
    scores = scores.detach().double()
    hair = 1e-9 * torch.linspace(0, 1, scores.numel(), dtype=scores.dtype).view(scores.shape)
    picks = [func(scores + way * hair, *args, **kwargs) for way in (1, -1)]
    if func.__name__ in _EXTREMES and isinstance(picks[0], Tensor):  # one entry would move as far down as up
        return not (picks[0] + picks[1]).allclose(2 * func(scores, *args, **kwargs), rtol=1e-15, atol=1e-14)
    first, second = (pick if isinstance(pick, Tensor) else pick.indices for pick in picks)
    return not first.equal(second)

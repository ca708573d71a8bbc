"""Whether a top-k or a sort meets equal scores. torch may put any of them first, and so may the ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Ties(TorchFunctionMode):
    were_met = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in ("topk", "sort", "argsort") and args and not kwargs.get("stable"):
            self.were_met |= _depends_on_the_order(func, args[0], args[1:], kwargs)
        return func(*args, **kwargs)


def _depends_on_the_order(func: Any, scores: Tensor, args: Any, kwargs: dict[str, Any]) -> bool:
    """Ties are broken by a hair, first one way and then the other. Masked scores are too large to notice that."""
    if not scores.is_floating_point():
        return False
    scores = scores.detach().double()
    hair = 1e-9 * torch.linspace(0, 1, scores.numel(), dtype=scores.dtype).view(scores.shape)
    picks = [func(scores + way * hair, *args, **kwargs) for way in (1, -1)]
    first, second = (pick if isinstance(pick, Tensor) else pick.indices for pick in picks)
    return not first.equal(second)

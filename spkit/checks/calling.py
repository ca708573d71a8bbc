"""How a user's own attention function is called: with what its signature names, and inputs that it may write to."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spkit.lab.attention_case import AttentionCase
from spkit.ops.transport import Group


class OwnAttention:
    """`fn(q, k, v, *, seq_len, group, causal)`, which may also name `order`, `cu_seqlens`, `window` and `scale`."""

    def __init__(self, fn: Callable[..., Tensor]) -> None:
        if not callable(fn):
            raise ValueError(f"Pass a function fn(q, k, v, *, seq_len, group, causal), not {fn!r}.")
        self.fn = fn

    @property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.fn.forward if isinstance(self.fn, torch.nn.Module) else self.fn)

    def names(self, parameter: str) -> bool:
        """A bare **kwargs names nothing, and a keyword that `functools.partial` has fixed stays as it was fixed."""
        is_fixed = isinstance(self.fn, partial) and parameter in self.fn.keywords
        return parameter in self._signature.parameters and not is_fixed

    def bound_to(
        self, case: AttentionCase, group: Group, more: Mapping[str, Any] | None = None
    ) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        padding, mask, signature = case.problem.padding, case.problem.mask, self._signature
        keywords: dict[str, Any] = {
            "seq_len": padding.seq_len,
            "group": group or dist.group.WORLD,
            "causal": mask.causal,
        }
        keywords |= {name: value for name, value in (more or {}).items() if self.names(name)}
        optional = {
            "order": padding.order,
            "cu_seqlens": list(mask.bounds) if len(mask.bounds) > 2 else None,
            "window": mask.window,
            "scale": case.scale,
        }
        for name, value in optional.items():
            # A default is part of the code under test, so it is left alone wherever the case has no value of its own.
            if self.names(name) and (
                value is not None or signature.parameters[name].default is inspect.Parameter.empty
            ):
                keywords[name] = value

        def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if torch.is_grad_enabled():  # copies, as a model's activations are, so that writing to them is allowed
                q, k, v = q.clone(), k.clone(), v.clone()
            try:
                return self.fn(q, k, v, **keywords)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:  # from inside the function
                    raise
                raise TypeError(f"{error}. It is called as fn(q, k, v, *, seq_len, group, causal).") from None

        return call

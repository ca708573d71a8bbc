"""How a user's own attention function is called: with what its signature names, and inputs that it may write to."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spkit.errors import one_of
from spkit.ops.groups import Group
from spkit.oracle.attention_case import AttentionCase
from spkit.oracle.decode_case import DecodeCase

SIGNATURES = {
    "prefill": "fn(q, k, v, *, seq_len, group, causal)",
    "decode": "fn(q, k_cache, v_cache, *, cache_lens, group, interleave)",
}


class OwnAttention:
    """A function with one of `SIGNATURES`, which may also name a case's optional settings."""

    def __init__(self, fn: Callable[..., Tensor], phase: str = "prefill") -> None:
        self.fn, self.usage = fn, SIGNATURES[one_of("phase", phase, SIGNATURES)]
        if not callable(fn):
            raise ValueError(f"Pass a function {self.usage}, not {fn!r}.")

    @property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.fn.forward if isinstance(self.fn, torch.nn.Module) else self.fn)

    def names(self, parameter: str) -> bool:
        """A bare **kwargs names nothing, and a keyword that `functools.partial` has fixed stays as it was fixed."""
        is_fixed = isinstance(self.fn, partial) and parameter in self.fn.keywords
        return parameter in self._signature.parameters and not is_fixed

    def bound_to(
        self, case: AttentionCase | DecodeCase, group: Group, more: Mapping[str, Any] | None = None
    ) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        keywords: dict[str, Any]
        optional: dict[str, Any] = {"scale": case.scale}
        if isinstance(case, DecodeCase):
            keywords = {"cache_lens": list(case.cache_lens), "interleave": case.interleave}
            optional |= {"window": case.window, "v_dim": case.geometry.v_dim if case.latent else None}
        else:
            layout, mask = case.problem.padding, case.problem.mask
            keywords = {"seq_len": layout.seq_len, "causal": mask.causal}
            cu_seqlens = list(mask.bounds) if len(mask.bounds) > 2 else None
            optional |= {"window": mask.window, "order": layout.order, "cu_seqlens": cu_seqlens}
        keywords |= {name: value for name, value in (more or {}).items() if self.names(name)}
        signature = self._signature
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
                return self.fn(q, k, v, group=group or dist.group.WORLD, **keywords)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:  # from inside the function
                    raise
                raise TypeError(f"{error}. It is called as {self.usage}.") from None

        return call

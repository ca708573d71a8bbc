"""How a user's own attention function is called: with what its signature names, and inputs that it may write to."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spkit.checks.state import is_sendable
from spkit.errors import one_of
from spkit.ops.groups import Group
from spkit.oracle.attention_case import AttentionCase
from spkit.oracle.comparison import OUTPUT
from spkit.oracle.decode_case import DecodeCase
from spkit.oracle.leaves import as_dense, has_values, is_dtensor, is_same, unread_placements

SIGNATURES = {
    "prefill": "fn(q, k, v, *, seq_len, group, causal)",
    "decode": "fn(q, k_cache, v_cache, *, cache_lens, group, interleave)",
}
_SET_BY_CASES = {
    "prefill": {"seq_len", "group", "causal", "order", "scale", "window", "cu_seqlens", "cu_seqlens_padded"},
    "decode": {"cache_lens", "group", "interleave", "scale", "window", "v_dim"},
}


class OwnAttention:
    """A function with one of `SIGNATURES`, which may also name a case's optional settings."""

    def __init__(self, fn: Callable[..., Tensor], phase: str = "prefill", order: object = "contiguous") -> None:
        self.fn, self.phase, self.usage = fn, phase, SIGNATURES[one_of("phase", phase, SIGNATURES)]
        self.order = order
        if not callable(fn):
            raise ValueError(f"Pass a function {self.usage}, not {fn!r}.")
        if self.names("cu_seqlens_padded") and getattr(order, "name", order) != "thd":
            raise ValueError('The function names cu_seqlens_padded, which only order="thd" has. Pass that.')

    @property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.fn.forward if isinstance(self.fn, torch.nn.Module) else self.fn)

    def names(self, parameter: str) -> bool:
        """A bare **kwargs names nothing, and a keyword that `functools.partial` has fixed stays as it was fixed."""
        is_fixed = isinstance(self.fn, partial) and parameter in self.fn.keywords
        return parameter in self._signature.parameters and not is_fixed

    def takes(self, parameter: str) -> bool:
        """Whether it can be told of that setting. Documents have two names."""
        return self.names(parameter) or (parameter == "cu_seqlens" and self.names("cu_seqlens_padded"))

    def never_set(self, more: Collection[str] = ()) -> list[str]:
        """In words, its parameters that no case has a value for. `more` are those that the caller sets."""
        known = _SET_BY_CASES[self.phase].union(more)
        parameters = list(self._signature.parameters.values())
        optional = [each.name for each in parameters if each.default is not each.empty and each not in parameters[:3]]
        names = [name for name in optional if self.names(name) and name not in known]
        return [f"the function's {', '.join(names)}, which no case sets"] if names else []

    def bound_to(
        self,
        case: AttentionCase | DecodeCase,
        group: Group,
        more: Mapping[str, Any] | None = None,
        writes: list[str] | None = None,
        is_packed: bool = False,
    ) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """Each call adds to `writes`, in words, the inputs that it has changed. A pack may hold one document."""
        keywords: dict[str, Any]
        optional: dict[str, Any] = {"scale": case.scale}
        if isinstance(case, DecodeCase):
            keywords = {"cache_lens": list(case.cache_lens), "interleave": case.interleave}
            optional |= {"window": case.window, "v_dim": case.geometry.v_dim if case.latent else None}
        else:
            layout, mask = case.problem.padding, case.problem.mask
            keywords = {"seq_len": layout.seq_len, "causal": mask.causal}
            cu_seqlens = list(mask.bounds) if is_packed or len(mask.bounds) > 2 else None
            order = "whole" if self.order == "whole" else layout.order
            optional |= {"window": mask.window, "order": order, "cu_seqlens": cu_seqlens}
            if self.names("cu_seqlens_padded"):
                optional["cu_seqlens_padded"] = layout.cu_seqlens_padded
        keywords |= {name: value for name, value in (more or {}).items() if self.names(name)}
        signature = self._signature
        for name, value in optional.items():
            # A default is part of the code under test, so it is left alone wherever the case has no value of its own.
            if self.names(name) and (
                value is not None or signature.parameters[name].default is inspect.Parameter.empty
            ):
                keywords[name] = value

        def call(*inputs: Any) -> Tensor:
            given, its_keywords = list(inputs), keywords
            if torch.is_grad_enabled() or writes is not None:  # copies, as a model's activations are, to write to
                given = [x if x is None else x.clone() for x in inputs]
                its_keywords = {name: x.copy() if isinstance(x, list) else x for name, x in keywords.items()}
            try:
                out = self.fn(*given, group=group or dist.group.WORLD, **its_keywords)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:  # from inside the function
                    raise
                raise TypeError(f"{error}. It is called as {self.usage}.") from None
            if writes is not None:
                changed = [name for name, x, now in zip("qkv", inputs, given) if x is not None and not is_same(now, x)]
                changed += [name for name, x in keywords.items() if isinstance(x, list) and x != its_keywords[name]]
                writes.extend(f"what it writes to {name}" for name in changed)
                if is_dtensor(out) and self.order != "whole":
                    writes.append(unread_placements(OUTPUT))
            return self._readable(out) if isinstance(out, Tensor) else out

        return call

    def _readable(self, out: Any) -> Tensor:
        """As a dense tensor that torch can send and subtract."""
        if is_dtensor(out):
            out = out.full_tensor() if self.order == "whole" else out.to_local()
        if not has_values(out):
            return torch.empty(0)
        out = as_dense(out)
        return out if is_sendable(out.dtype) else out.float()

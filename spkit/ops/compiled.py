"""`attention` as one custom operator, for torch.compile.

Ranks differ in what they compute, down to nothing at all. Were the compiler to see that, it would drop or reorder
collectives on some of them. So the operator runs the eager code and keeps its autograd graph aside, under a ticket
that the compiled backward hands in. Compiled and eager calls then send the same bytes.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from spkit.layout.padding import Layout
from spkit.ops.collectives import as_operands, from_operands
from spkit.ops.groups import Group, name_of, named, rank_and_size

_functions: dict[int, Callable[..., Tensor]] = {}  # an operator cannot take a function, so it takes its id
_graphs: dict[int, tuple[Tensor, list[Tensor]]] = {}
_tickets = count()


def register(function: Any) -> int:
    """The id is read in traced code, which makes the compiled graph depend on this very function.

    torch 2.7 takes two closures of one code for the same, id or not, but it does tell their attributes apart.
    """
    _remember(function)
    return int(function._spkit_id) if isinstance(function, FunctionType) else id(function)  # type: ignore[attr-defined]


@torch.compiler.assume_constant_result
def _remember(function: Any) -> bool:
    _functions[id(function)] = function
    if isinstance(function, FunctionType):
        function.__dict__["_spkit_id"] = str(id(function))
    return True


def as_custom_op(
    eager: int,
    q: Tensor,
    kv: list[Tensor],
    v_dim: int,
    layout: Layout,
    group: Group,
    cu_seqlens: Sequence[int] | Tensor | None,
    local_attn: Callable[..., Tensor] | None,
    *settings: Any,
) -> Tensor:
    if cu_seqlens is not None and not isinstance(cu_seqlens, Tensor):
        cu_seqlens = torch.tensor(cu_seqlens, device="cpu")
    train = torch.is_grad_enabled() and any(x.requires_grad for x in (q, *kv))
    kernel = 0 if local_attn is None else register(local_attn)
    sequence = (layout.seq_len, *as_operands(layout), cu_seqlens)
    return _forward([q, *kv], v_dim, eager, kernel, train, name_of(group), *sequence, *settings)[0]


@contextmanager
def _autograd() -> Iterator[None]:
    """An operator's body runs below autograd. Go back above it."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
        excluded = excluded.remove(getattr(torch._C.DispatchKey, key))
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded), torch.enable_grad():
        yield


@torch.library.custom_op("spkit::attention", mutates_args=())
def _forward(
    qkv: list[Tensor],
    v_dim: int,
    eager: int,
    kernel: int,
    train: bool,
    group_name: str,
    seq_len: int,
    order: str,
    spans: Tensor | None,
    cu_seqlens: Tensor | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    strategy: str,
    head_ranks: int | None,
    key_ranks: int | None,
    memory_limit: int | None,
) -> tuple[Tensor, Tensor]:
    number, group = next(_tickets), named(group_name)
    ticket, layout = torch.tensor([number], device="cpu"), from_operands(order, spans, seq_len, rank_and_size(group)[1])
    with _autograd():
        inputs = [x.detach().requires_grad_(train) for x in qkv]
        values = {"v": inputs[2]} if len(inputs) == 3 else {"v": None, "v_dim": v_dim}
        out = _functions[eager](
            *inputs[:2], **values, group=group, causal=causal, scale=scale, cu_seqlens=cu_seqlens, window=window,
            order=layout, strategy=strategy, head_ranks=head_ranks, key_ranks=key_ranks, memory_limit=memory_limit,
            local_attn=_functions.get(kernel),
        )  # fmt: skip
    if train:
        _graphs[number] = out, inputs
        weakref.finalize(ticket.untyped_storage(), _graphs.pop, number)
    return out.detach().clone(), ticket  # compiled code may write over what it is given


@torch.library.custom_op("spkit::attention_backward", mutates_args=())
def _backward(grad: Tensor, ticket: Tensor, qkv: list[Tensor]) -> list[Tensor]:
    """Takes q, k and v so that compiled code leaves them alone until now."""
    out, inputs = _graphs[int(ticket)]
    with _autograd():
        grads = torch.autograd.grad(out, inputs, grad, retain_graph=True, materialize_grads=True)
    return [x.clone(memory_format=torch.contiguous_format) for x in grads]


@_forward.register_fake
def _(qkv: list[Tensor], v_dim: int, *settings: Any) -> tuple[Tensor, Tensor]:
    return qkv[0].new_empty((*qkv[0].shape[:3], v_dim)), torch.empty(1, dtype=torch.int64, device="cpu")


_backward.register_fake(lambda grad, ticket, qkv: [x.new_empty(x.shape) for x in qkv])
_forward.register_autograd(
    lambda ctx, grad, _: (_backward(grad, ctx.saved_tensors[0], ctx.saved_tensors[1:]), *[None] * 16),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1], *inputs[0]),
)

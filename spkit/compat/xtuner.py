"""xtuner's sequence-parallel attention, with inner SP. Tensors are [batch, seq/P, heads, dim]."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor

from spkit.compat.context import current
from spkit.errors import Unsupported
from spkit.layout.problem import inner_size
from spkit.ops import inner
from spkit.ops.groups import name_of, rank_and_size
from spkit.ops.ulysses import all_to_all

_latest_heads: dict[str, int] = {}  # by group, for a post_process that is not told


def pre_process_for_sequence_parallel_attn(
    query_states: Tensor, key_states: Tensor, value_states: Tensor, scatter_dim: int = 2, gather_dim: int = 1
) -> tuple[Tensor, ...]:
    """All tokens of some heads. Where the context gives `num_tokens`, only that many rows."""
    context, states = current(), (query_states, key_states, value_states)
    group, ranks = context.group, rank_and_size(context.group)[1]
    heads_dim, tokens_dim = _dimensions(query_states, scatter_dim, gather_dim)
    heads = query_states.size(heads_dim)
    if any(x.shape[:3] != query_states.shape[:3] for x in states):
        raise Unsupported(
            f"q, k and v must have the same batch, tokens and heads, not {[list(x.shape) for x in states]}. Repeat K "
            'and V to q\'s heads first, or use spkit.attention with strategy="ulysses", which needs no repeats.'
        )
    is_inner = _is_inner(heads, ranks, heads_dim, tokens_dim, *(x.size(3) for x in states))
    if context.padding:
        context.padding.require_shard(query_states.size(tokens_dim), "query_states")
    _latest_heads[name_of(group)] = heads

    def gather(x: Tensor) -> Tensor:
        if ranks > 1:
            x = inner.to_heads(x, group) if is_inner else all_to_all(x, heads_dim, tokens_dim, group=group)
        return (context.padding.from_rank_order(x, tokens_dim) if context.padding else x).contiguous()

    return gather(query_states), gather(key_states), gather(value_states)


def post_process_for_sequence_parallel_attn(
    attn_output: Tensor, scatter_dim: int = 1, gather_dim: int = 2, num_heads: int | None = None
) -> Tensor:
    """The way back. `num_heads` is the model's H. Without it, that of the latest `pre_process` on this group."""
    context = current()
    group, ranks = context.group, rank_and_size(context.group)[1]
    tokens_dim, heads_dim = _dimensions(attn_output, scatter_dim, gather_dim)
    here = attn_output.size(heads_dim)
    heads = num_heads or _latest_heads.get(name_of(group), here * ranks)
    if here * ranks != heads * inner_size(heads, ranks):
        raise ValueError(
            f"attn_output has {here} heads, which is no rank's share of {heads} on {ranks}. Pass num_heads."
        )
    is_inner = _is_inner(heads, ranks, heads_dim, tokens_dim, attn_output.size(3))
    x = context.padding.pad(attn_output, tokens_dim) if context.padding else attn_output
    if x.size(tokens_dim) % ranks:
        raise ValueError(
            f"attn_output has {x.size(tokens_dim)} rows, which {ranks} ranks do not divide. Set num_tokens."
        )
    if ranks > 1:
        x = inner.to_tokens(x, heads, group) if is_inner else all_to_all(x, tokens_dim, heads_dim, group=group)
    return x.contiguous()


def sequence_parallel_wrapper(local_attn: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap `local_attn(q, k, v, *args, **kwargs)` in the two exchanges. With `training=False` it is just called."""

    @wraps(local_attn)
    def wrapped(
        query_states: Tensor, key_states: Tensor, value_states: Tensor, *args: Any, training: bool = True, **kwargs: Any
    ) -> Tensor:
        states = (query_states, key_states, value_states)
        if not training or rank_and_size(current().group)[1] == 1:
            return local_attn(*states, *args, **kwargs)
        out = local_attn(*pre_process_for_sequence_parallel_attn(*states), *args, **kwargs)
        return post_process_for_sequence_parallel_attn(out, num_heads=query_states.size(2))

    return wrapped


def _dimensions(x: Tensor, scatter_dim: int, gather_dim: int) -> tuple[int, int]:
    if x.ndim != 4 or not (-4 <= scatter_dim < 4 and -4 <= gather_dim < 4) or scatter_dim % 4 == gather_dim % 4:
        raise ValueError(
            f"scatter_dim and gather_dim must be two different dimensions of a 4-D tensor, not {scatter_dim} and "
            f"{gather_dim} of {list(x.shape)}."
        )
    return scatter_dim % 4, gather_dim % 4


def _is_inner(heads: int, ranks: int, heads_dim: int, tokens_dim: int, *head_dims: int) -> bool:
    if heads % ranks and (tokens_dim, heads_dim) != (1, 2):
        raise Unsupported(
            f"{ranks} ranks do not divide {heads} heads, and inner SP needs tokens in dimension 1 and heads in 2, not "
            f"in {tokens_dim} and {heads_dim}. Transpose to [batch, seq/P, heads, dim], and leave scatter_dim and "
            "gather_dim at their defaults."
        )
    return inner_size(heads, ranks, *head_dims) > 1

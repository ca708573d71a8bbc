"""The all-to-all of sequence parallelism, and Ulysses attention written plainly on it.

Each of P ranks holds 1/P of the tokens, but attention needs them all. Heads, though, are independent of one another.
So the ranks trade tokens for heads, attend as a single device would, and trade back:

    [batch, seq/P, heads, dim] -> [batch, seq, heads/P, dim] -> attention -> [batch, seq/P, heads, dim]

`spkit.attention` gives the same result for fewer bytes, and has more masks and strategies. See executor.py for that.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from spkit.layout.padding import Layout, extend, find_layout
from spkit.ops.arguments import require_shards
from spkit.ops.groups import Group, differentiate, lacks_all_to_all, name_of, named, rank_and_size, stack_ranks

TOKENS, HEADS = 1, 2  # the dimensions of [batch, seq, heads, dim]


def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    seq_len: int,
    group: Group = None,
    causal: bool = False,
    scale: float | None = None,
    order: str | Layout = "contiguous",
) -> Tensor:
    """Attention over `seq_len` tokens that are sharded across `group`. Pad rows may hold anything, and come back as 0.

    q [batch, seq/P, H, d], k [batch, seq/P, K, d], v [batch, seq/P, K, dv] -> [batch, seq/P, H, dv]
    """
    _, size = rank_and_size(group)
    layout = find_layout(order, seq_len, size)
    require_shards(q, k, v)
    layout.require_shard(q.size(TOKENS), "q")

    heads, kv_heads = q.size(HEADS), k.size(HEADS)
    if kv_heads % size:  # Every rank must get as many heads. So repeat K and V, and fill up with heads of zeros.
        k, v = (x.repeat_interleave(heads // kv_heads, HEADS) for x in (k, v))
        q, k, v = (extend(x, heads + -heads % size, HEADS) for x in (q, k, v))

    # 1. Swap: [batch, seq/P, heads, dim] -> [batch, padded seq, heads/P, dim]
    q, k, v = (all_to_all(x, HEADS, TOKENS, group=group) for x in (q, k, v))

    # 2. Put the tokens in order and drop the pad rows, or pad keys would take their share of every softmax.
    q, k, v = (layout.from_rank_order(x, TOKENS) for x in (q, k, v))

    # 3. Attend. torch wants the heads before the tokens.
    q, k, v = (x.transpose(TOKENS, HEADS) for x in (q, k, v))
    out = scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)
    out = out.transpose(TOKENS, HEADS)

    # 4. Pad again, and swap back: [batch, padded seq, heads/P, dim] -> [batch, seq/P, heads, dim]
    out = all_to_all(layout.to_rank_order(out, TOKENS), TOKENS, HEADS, group=group)
    return out[:, :, :heads]


def all_to_all(x: Tensor, scatter_dim: int, gather_dim: int, *, group: Group = None) -> Tensor:
    """Cut `scatter_dim` P ways, send part r to rank r, and join what arrives along `gather_dim`, in order of rank.

    Every rank passes the same shape. The gradient is the same call with the two dimensions swapped.
    """
    _, size = rank_and_size(group)
    for name, dim in (("scatter_dim", scatter_dim), ("gather_dim", gather_dim)):
        if not isinstance(dim, int) or not -x.ndim <= dim < x.ndim:
            raise ValueError(f"{name} is {dim!r}, and x, {list(x.shape)}, has no such dimension.")
    scatter_dim, gather_dim = scatter_dim % x.ndim, gather_dim % x.ndim
    if x.size(scatter_dim) % size:
        raise ValueError(
            f"x is {list(x.shape)}, and {size} ranks do not divide its dimension {scatter_dim}. Pad it first, as "
            f"spkit.Padding({x.size(scatter_dim)}, {size}).pad(x, dim={scatter_dim}) does."
        )
    if size == 1:
        return x.clone(memory_format=torch.contiguous_format)

    parts = x.unflatten(scatter_dim, (size, x.size(scatter_dim) // size)).movedim(scatter_dim, 0)
    arrived = _swap_parts_op(parts, name_of(group))
    return arrived.movedim(0, gather_dim).flatten(gather_dim, gather_dim + 1).contiguous()


def swap_parts(parts: Tensor, group: Group) -> Tensor:
    """[P, ...] -> [P, ...]: part r goes to rank r, and part r of the result comes from it."""
    rank, size = rank_and_size(group)
    if lacks_all_to_all(parts, size):  # as a 310P does above four ranks. This way sends P times the bytes.
        return stack_ranks(parts, group)[:, rank].clone(memory_format=torch.contiguous_format)
    arrived = parts.new_empty(parts.shape)
    dist.all_to_all_single(arrived, parts.contiguous(), group=group)
    return arrived


# torch.distributed is invisible to autograd. As a custom operator the swap gets a gradient, and torch.compile keeps it.
@torch.library.custom_op("spkit::all_to_all", mutates_args=())
def _swap_parts_op(parts: Tensor, group_name: str) -> Tensor:
    return swap_parts(parts, named(group_name))


_swap_parts_op.register_fake(lambda parts, group_name: parts.new_empty(parts.shape))
differentiate(_swap_parts_op, lambda grad, shape, group_name: _swap_parts_op(grad, group_name))  # each part goes home

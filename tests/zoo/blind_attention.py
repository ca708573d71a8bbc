"""Right sequence-parallel attention in many styles, written without knowledge of the checker's tolerance.

Each keeps the numerics usual for its style, so do not tune them to the checker: they measure its false alarms.
Those whose docstring says "float32" use it whatever the inputs' dtype, and are no better than that on float64 inputs.
"Promoted" means the wider of float32 and the inputs' dtype.
"""

import math
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from spkit import Padding, current_device

# Differentiable collectives. Every rank must build the same graph around them, so that backward stays in step.


class Collective(torch.autograd.Function):
    """A linear map across ranks, given with its adjoint."""

    @staticmethod
    def forward(ctx, x, op, adjoint):
        ctx.adjoint = adjoint
        return op(x)

    @staticmethod
    def backward(ctx, grad):
        return ctx.adjoint(grad), None, None


def _reduce(x, group, op=dist.ReduceOp.SUM):
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, op=op, group=group)
    return x


def _exchange(x, group):
    x = x.contiguous()
    received = torch.empty_like(x)
    dist.all_to_all_single(received, x, group=group)
    return received


def _send(x, group, to, source):
    if to == dist.get_rank(group):
        return x.clone()
    x = x.contiguous()
    received = torch.empty_like(x)
    send = dist.P2POp(dist.isend, x, group=group, group_peer=to)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, received, group=group, group_peer=source)]):
        work.wait()
    return received


def all_reduce(x, group):
    op = partial(_reduce, group=group)
    return Collective.apply(x, op, op)


def exchange(x, group):
    """Sends x[r] to rank r, and returns what arrives, by rank."""
    op = partial(_exchange, group=group)
    return Collective.apply(x, op, op)


def send(x, group, to, source):
    return Collective.apply(x, lambda t: _send(t, group, to, source), lambda t: _send(t, group, source, to))


def shift(x, group, by=1):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    return send(x, group, (rank + by) % size, (rank - by) % size)


def all_gather(x, group, dim):
    return torch.cat(exchange(x.expand(dist.get_world_size(group), *x.shape), group).unbind(), dim)


def reduce_scatter(x, group, dim):
    return exchange(torch.stack(x.chunk(dist.get_world_size(group), dim)), group).sum(0)


def all_to_all(x, group, split, join):
    """Cuts dimension `split`, filled up with zeros to a multiple of the ranks, and joins dimension `join`."""
    size = dist.get_world_size(group)
    x = widen(x, math.ceil(x.shape[split] / size) * size, split)
    return torch.cat(exchange(torch.stack(x.chunk(size, split)), group).unbind(), join)


# What all the functions share


class Plan:
    """Where the tokens are, and which of them see which."""

    def __init__(self, seq_len, group, causal, order, cu_seqlens, window, scale):
        self.seq_len, self.group, self.causal = seq_len, group, causal
        self.cu_seqlens, self.window, self.scale = cu_seqlens, window, scale
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.padding = Padding(seq_len, self.size, order)
        self.mine = self.of(self.rank)
        self.everyone = torch.cat([self.of(rank) for rank in range(self.size)])

    def of(self, rank):
        return self.padding.positions(rank % self.size).to(current_device())

    def visible(self, rows, columns):
        """Every row sees itself, pad rows too, so only part of a row can be empty."""
        i, j = rows[:, None], columns[None, :]
        seen = (i < self.seq_len) & (j < self.seq_len)
        if self.causal:
            seen &= j <= i
        if self.window is not None:
            seen &= (i - j).abs() < self.window
        if self.cu_seqlens is not None:
            bounds = torch.as_tensor(self.cu_seqlens, device=i.device)
            seen &= torch.bucketize(i, bounds, right=True) == torch.bucketize(j, bounds, right=True)
        return seen | (i == j)


def attention(order="contiguous", options=False):
    """Makes an attention function of body(q, k, v, plan), which has [batch, heads, rows, dim] with pad rows zeroed."""

    def decorate(body):
        def full(q, k, v, *, seq_len, group, causal, cu_seqlens=None, window=None, scale=None):
            scale = q.shape[-1] ** -0.5 if scale is None else scale
            plan = Plan(seq_len, group, causal, order, cu_seqlens, window, scale)
            is_pad = plan.padding.is_padding(plan.rank).to(current_device())[:, None]
            out = body(*(x.transpose(1, 2).masked_fill(is_pad, 0) for x in (q, k, v)), plan)
            return out.transpose(1, 2).to(q.dtype).contiguous()

        def basic(q, k, v, *, seq_len, group, causal):
            return full(q, k, v, seq_len=seq_len, group=group, causal=causal)

        fn = full if options else basic
        fn.__name__, fn.__qualname__, fn.__doc__ = body.__name__, body.__qualname__, body.__doc__
        fn.settings = {} if order == "contiguous" else {"order": order}
        return fn

    return decorate


def promote(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def widen(x, length, dim=-1):
    shape = list(x.shape)
    shape[dim] = length - shape[dim]
    return torch.cat([x, x.new_zeros(shape)], dim)


def repeat_kv(q, k, v):
    return [x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)]


def bias(mask, dtype, fill=-math.inf):
    return torch.zeros(mask.shape, dtype=dtype, device=mask.device).masked_fill(~mask, fill)


def hide(scores, mask):
    """The fill is finite, so a row that sees nothing of a block gets a weight of 0 in the merge and makes no NaN."""
    return scores.masked_fill(~mask, torch.finfo(scores.dtype).min)


def block(q, k, v, mask, scale):
    """One block's output and log-sum-exp, in the dtype given."""
    scores = hide(q @ k.mT * scale, mask)
    return scores.softmax(-1) @ v, scores.logsumexp(-1, keepdim=True)


def merge(out, lse, new_out, new_lse):
    total = torch.logaddexp(lse, new_lse)
    return out * (lse - total).exp() + new_out * (new_lse - total).exp(), total


# Ulysses


def ulysses(q, k, v, plan, local):
    heads = [all_to_all(x, plan.group, 1, 2) for x in (q, *repeat_kv(q, k, v))]
    out = local(*heads, plan.visible(plan.everyone, plan.everyone))
    return all_to_all(out, plan.group, 2, 1)[:, : q.shape[1]]


@attention(options=True)
def ulysses_sdpa(q, k, v, plan):
    """PyTorch's own attention between two all-to-alls. Refuses heads that the ranks do not divide."""
    if q.shape[1] % plan.size:
        raise ValueError(f"{plan.size} ranks do not divide {q.shape[1]} heads")
    return ulysses(q, k, v, plan, partial(F.scaled_dot_product_attention, scale=plan.scale))


@attention()
def ulysses_einsum(q, k, v, plan):
    """Products in the inputs' dtype, an additive finfo.min mask, and a float32 softmax that is cast back."""

    def local(q, k, v, mask):
        scores = torch.einsum("bhid,bhjd->bhij", q, k) / math.sqrt(q.shape[-1])
        scores = scores + bias(mask, q.dtype, torch.finfo(q.dtype).min)
        return torch.einsum("bhij,bhjd->bhid", scores.softmax(-1, dtype=torch.float32).to(q.dtype), v)

    return ulysses(q, k, v, plan, local)


@attention(options=True)
def ulysses_scaled_q(q, k, v, plan):
    """Scales q before it is sent, adds a -inf mask, and stays in the inputs' dtype."""
    return ulysses(q * plan.scale, k, v, plan, lambda q, k, v, mask: (q @ k.mT + bias(mask, q.dtype)).softmax(-1) @ v)


@attention()
def ulysses_split_scale(q, k, v, plan):
    """The scale's square root on each of q and k, in the inputs' dtype, and a float32 softmax."""

    def local(q, k, v, mask):
        root = math.sqrt(plan.scale)
        scores = ((q * root) @ (k * root).mT).float().masked_fill(~mask, -math.inf)
        return scores.softmax(-1).to(v.dtype) @ v

    return ulysses(q, k, v, plan, local)


class SavedProbabilities(torch.autograd.Function):
    """Attention that keeps its probabilities for backward, as a fused softmax kernel does."""

    @staticmethod
    def forward(ctx, q, k, v, mask, scale):
        p = (promote(q @ k.mT) * scale).masked_fill(~mask, -math.inf).softmax(-1).to(q.dtype)
        ctx.save_for_backward(q, k, v, p)
        ctx.scale = scale
        return p @ v

    @staticmethod
    def backward(ctx, grad):
        q, k, v, p = ctx.saved_tensors
        weighted = promote(grad @ v.mT) * p
        ds = ((weighted - p * weighted.sum(-1, keepdim=True)) * ctx.scale).to(q.dtype)
        return ds @ k, ds.mT @ q, p.mT @ grad, None, None


@attention()
def ulysses_manual_backward(q, k, v, plan):
    """Products in the inputs' dtype, around a promoted softmax with a hand-written backward."""
    return ulysses(q, k, v, plan, lambda *args: SavedProbabilities.apply(*args, plan.scale))


# Gathered keys and values


def gather_kv(k, v, plan):
    return all_gather(k, plan.group, 2), all_gather(v, plan.group, 2), plan.visible(plan.mine, plan.everyone)


@attention("zigzag", options=True)
def gather_sdpa(q, k, v, plan):
    """PyTorch's own grouped-query attention on keys that are left in rank order."""
    return F.scaled_dot_product_attention(q, *gather_kv(k, v, plan), scale=plan.scale, enable_gqa=True)


@attention()
def gather_log_softmax(q, k, v, plan):
    """Probabilities as log_softmax().exp(), promoted, with query heads grouped in place of repeated keys."""
    k, v, mask = gather_kv(k, v, plan)
    scores = torch.einsum("bkgid,bkjd->bkgij", promote(q).unflatten(1, (k.shape[1], -1)), promote(k)) * plan.scale
    p = scores.masked_fill(~mask, -math.inf).log_softmax(-1).exp()
    return torch.einsum("bkgij,bkjd->bkgid", p, promote(v)).flatten(1, 2)


@attention(options=True)
def gather_checkpointed(q, k, v, plan):
    """Chunks of 128 queries in float32, recomputed in backward. Their dk and dv add up in the inputs' dtype."""

    def chunk(q, k, v, mask):
        k, v = repeat_kv(q, k.float(), v.float())
        return torch.where(mask, q.float() @ k.mT * plan.scale, -math.inf).softmax(-1) @ v

    k, v, mask = gather_kv(k, v, plan)
    chunks = zip(q.split(128, 2), mask.split(128))
    return torch.cat([checkpoint(chunk, rows, k, v, seen, use_reentrant=False) for rows, seen in chunks], 2)


@attention()
def gather_tiled(q, k, v, plan):
    """Tiles of 256 keys in promoted arithmetic. After each, the output is normalised and kept in the inputs' dtype."""
    k, v, mask = gather_kv(k, v, plan)
    k, v = repeat_kv(q, promote(k), promote(v))
    q, dtype = promote(q), q.dtype
    out, top, total = 0, q.new_tensor(-math.inf), 0
    for keys, values, seen in zip(k.split(256, 2), v.split(256, 2), mask.split(256, 1)):
        scores = hide(q @ keys.mT * plan.scale, seen)
        new_top = torch.maximum(top, scores.detach().amax(-1, keepdim=True))
        p, kept = (scores - new_top).exp(), total * (top - new_top).exp()
        top, total = new_top, kept + p.sum(-1, keepdim=True)
        out = ((kept * out + p @ values) / total).to(dtype)
    return out


# Rings in plain autograd


def ring(q, k, v, plan):
    """Yields each rank's keys, values and mask, starting with this rank's, of which every row sees something."""
    kv = torch.cat([k, v], -1)
    for step in range(plan.size):
        if step:
            kv = shift(kv, plan.group)
        keys, values = repeat_kv(q, *kv.split([k.shape[-1], v.shape[-1]], -1))
        yield keys, values, plan.visible(plan.mine, plan.of(plan.rank - step))


@attention("zigzag", options=True)
def ring_sigmoid(q, k, v, plan):
    """Promoted blocks, merged with sigmoid and logsigmoid."""
    blocks = (block(promote(q), promote(k), promote(v), mask, plan.scale) for k, v, mask in ring(q, k, v, plan))
    out, lse = next(blocks)
    for new_out, new_lse in blocks:
        out = out + torch.sigmoid(new_lse - lse) * (new_out - out)
        lse = lse - F.logsigmoid(lse - new_lse)
    return out


@attention(options=True)
def ring_running_max(q, k, v, plan):
    """Online softmax, with products in the inputs' dtype and a float32 max, sum and accumulator."""
    top, total, out = torch.tensor(-math.inf, dtype=torch.float32, device=current_device()), 0, 0
    for keys, values, mask in ring(q, k, v, plan):
        scores = ((q @ keys.mT).float() * plan.scale).masked_fill(~mask, -math.inf)
        new_top = torch.maximum(top, scores.detach().amax(-1, keepdim=True))
        p, decay = (scores - new_top).exp(), (top - new_top).exp()
        total = total * decay + p.sum(-1, keepdim=True)
        out = out * decay + (p.to(values.dtype) @ values).float()
        top = new_top
    return out / total


@attention()
def ring_softplus(q, k, v, plan):
    """Everything in float32, on the wire too. The log-sum-exp grows by a softplus."""
    q, k, v = q.float(), k.float(), v.float()
    blocks = (block(q, *held, plan.scale) for held in ring(q, k, v, plan))
    out, lse = next(blocks)
    for new_out, new_lse in blocks:
        total = lse + F.softplus(new_lse - lse)
        out, lse = (lse - total).exp() * out + (new_lse - total).exp() * new_out, total
    return out


@attention("zigzag")
def ring_stacked(q, k, v, plan):
    """Keeps every block, and weighs them by one softmax over their log-sum-exps, all in the inputs' dtype."""
    outs, lses = zip(*(block(q, *held, plan.scale) for held in ring(q, k, v, plan)))
    return (torch.stack(lses).softmax(0) * torch.stack(outs)).sum(0)


@attention(options=True)
def ring_tree(q, k, v, plan):
    """Merges blocks in pairs with log1p. Partial outputs are in the inputs' dtype, and the arithmetic is promoted."""

    def pair(left, right):
        (a, lse_a), (b, lse_b) = left, right
        lse = torch.maximum(lse_a, lse_b) + torch.log1p(torch.exp(-(lse_a - lse_b).abs()))
        return (a * (lse_a - lse).exp() + b * (lse_b - lse).exp()).to(q.dtype), lse

    blocks = (block(promote(q), promote(k), promote(v), mask, plan.scale) for k, v, mask in ring(q, k, v, plan))
    level = [(out.to(q.dtype), lse) for out, lse in blocks]
    while len(level) > 1:
        level = [pair(*level[i : i + 2]) if i + 1 < len(level) else level[i] for i in range(0, len(level), 2)]
    return level[0][0]


@attention("zigzag")
def ring_exp2(q, k, v, plan):
    """Base 2 throughout, in float32, with log2(e) folded into the scale on q."""
    scaled = q.float() * (plan.scale * math.log2(math.e))
    out, lse = 0, scaled.new_tensor(-math.inf)
    for keys, values, mask in ring(q, k, v, plan):
        scores = (scaled @ keys.float().mT).masked_fill(~mask, -math.inf)
        top = torch.maximum(lse, scores.amax(-1, keepdim=True)).detach()
        p, kept = torch.exp2(scores - top), torch.exp2(lse - top)
        total = kept + p.sum(-1, keepdim=True)
        out, lse = (out * kept + p @ values.float()) / total, top + torch.log2(total)
    return out


@attention(options=True)
def ring_of_queries(q, k, v, plan):
    """Keys stay. Queries go round with their promoted output and log-sum-exp, which a last hop brings home."""
    k, v = repeat_kv(q, promote(k), promote(v))
    state = None
    for step in range(plan.size):
        if step:
            q = shift(q, plan.group)
        new = block(promote(q), k, v, plan.visible(plan.of(plan.rank - step), plan.mine), plan.scale)
        state = shift(torch.cat(merge(*state, *new) if step else new, -1), plan.group).split([v.shape[-1], 1], -1)
    return state[0]


@attention()
def ulysses_by_ring(q, k, v, plan):
    """Pairs of ranks trade heads for rows, and the pairs form a ring. Promoted. With odd P or H it is a plain ring."""
    degree = 2 if plan.size % 2 == 0 and q.shape[1] % 2 == 0 else 1
    side, partner = plan.rank % 2, plan.rank ^ 1

    def positions(rank):
        return torch.cat([plan.of(rank ^ i) for i in range(degree)])

    x = torch.cat([q, *repeat_kv(q, k, v)], -1)
    if degree == 2:
        halves = x.chunk(2, 1)
        x = torch.cat([halves[side], send(halves[1 - side], plan.group, partner, partner)], 2)
    queries, kv = promote(x[..., : q.shape[-1]]), x[..., q.shape[-1] :]
    state = None
    for step in range(0, plan.size, degree):
        if step:
            kv = shift(kv, plan.group, degree)
        mask = plan.visible(positions(plan.rank), positions(plan.rank - step))
        new = block(queries, *promote(kv).split([k.shape[-1], v.shape[-1]], -1), mask, plan.scale)
        state = merge(*state, *new) if step else new
    out = state[0].to(q.dtype)
    if degree == 1:
        return out
    own, other = out.chunk(2, 2)
    halves = [own, send(other, plan.group, partner, partner)]
    return torch.cat([halves[side], halves[1 - side]], 1)


# Rings with a hand-written backward


class FlashRing(torch.autograd.Function):
    """Saves only the output and the log-sum-exp. In backward, dk and dv go round with their keys, in dtype `wire`."""

    @staticmethod
    def forward(ctx, q, k, v, plan, kernel, kernel_backward, wire):
        out = lse = None
        for keys, values, mask in ring(q, k, v, plan):
            if mask.any():
                new_out, new_lse = kernel(q, keys, values, mask, plan.scale)
                out, lse = (promote(new_out), new_lse) if out is None else merge(out, lse, new_out, new_lse)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.rest = plan, kernel_backward, wire
        return out

    @staticmethod
    def backward(ctx, grad):
        q, k, v, out, lse = ctx.saved_tensors
        plan, kernel_backward, wire = ctx.rest
        dq, dkv = torch.zeros_like(q, dtype=lse.dtype), torch.zeros_like(torch.cat([k, v], -1), dtype=wire)
        for keys, values, mask in ring(q, k, v, plan):
            if mask.any():
                new_dq, *new_dkv = kernel_backward(grad, q, keys, values, out, lse, mask, plan.scale)
                dq += new_dq
                dkv += torch.cat(new_dkv, -1).unflatten(1, (k.shape[1], -1)).sum(2).to(wire)
            dkv = shift(dkv, plan.group)
        dk, dv = dkv.to(k.dtype).split([k.shape[-1], v.shape[-1]], -1)
        return dq.to(q.dtype), dk, dv, None, None, None, None


def flash(q, k, v, mask, scale, cast):
    """`cast` says how a product takes its operands: it may round them, and returns the dtype that accumulates."""
    scores = hide(cast(q) @ cast(k).mT * scale, mask)
    top = scores.amax(-1, keepdim=True)
    p = (scores - top).exp()
    total = p.sum(-1, keepdim=True)
    return cast(p) @ cast(v) / total, top + total.log()


def flash_backward(grad, q, k, v, out, lse, mask, scale, cast):
    grad, q, k, v, out = map(cast, (grad, q, k, v, out))
    p = (q @ k.mT * scale - lse).masked_fill(~mask, -math.inf).exp()
    delta = (grad * out).sum(-1, keepdim=True)
    ds = cast(p * (grad @ v.mT - delta))
    return ds @ k * scale, ds.mT @ q * scale, cast(p).mT @ grad


def flash_ring(q, k, v, plan, cast, wire):
    return FlashRing.apply(q, k, v, plan, partial(flash, cast=cast), partial(flash_backward, cast=cast), wire)


@attention("zigzag", options=True)
def flash_ring_float32(q, k, v, plan):
    """Blocks are computed in float32, and dk and dv travel in it."""
    return flash_ring(q, k, v, plan, torch.Tensor.float, torch.float32)


@attention()
def flash_ring_narrow(q, k, v, plan):
    """As on tensor cores, P and dS are rounded to the inputs' dtype and sums are promoted. dk and dv travel narrow."""
    return flash_ring(q, k, v, plan, lambda x: promote(x.to(q.dtype)), q.dtype)


def aten_flash(q, k, v, mask, scale):
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    out, lse = kernel(q, k, v, attn_mask=bias(mask, q.dtype), scale=scale)
    empty = ~mask.any(-1, keepdim=True)  # for these rows the kernel reports a log-sum-exp of 0
    return out.masked_fill(empty, 0), lse[..., None].masked_fill(empty, -math.inf)


def aten_flash_backward(grad, q, k, v, out, lse, mask, scale):
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return kernel(grad.contiguous(), q, k, v, out, lse[..., 0], 0.0, False, attn_mask=bias(mask, q.dtype), scale=scale)


@attention("zigzag", options=True)
def flash_ring_aten(q, k, v, plan):
    """aten's CPU flash kernels, with promoted merges and gradients. They take one head size, so zeros fill it up."""
    wide = [widen(x, max(q.shape[-1], v.shape[-1])).contiguous() for x in (q, k, v)]
    wire = torch.promote_types(q.dtype, torch.float32)
    return FlashRing.apply(*wide, plan, aten_flash, aten_flash_backward, wire)[..., : v.shape[-1]]


# All-reduces


@attention(options=True)
def reduced_softmax(q, k, v, plan):
    """All queries meet the local keys. The max is all-reduced, then the numerator and the denominator, promoted."""
    k, v = repeat_kv(q, promote(k), promote(v))
    scores = promote(all_gather(q, plan.group, 2)) @ k.mT * plan.scale
    scores = scores.masked_fill(~plan.visible(plan.everyone, plan.mine), -math.inf)
    p = (scores - _reduce(scores.detach().amax(-1, keepdim=True), plan.group, dist.ReduceOp.MAX)).exp()
    out = all_reduce(p @ v, plan.group) / all_reduce(p.sum(-1, keepdim=True), plan.group)
    return out.chunk(plan.size, 2)[plan.rank]


@attention()
def split_head_dim(q, k, v, plan):
    """Each rank has all tokens and a slice of every head. Partial scores are all-reduced, in the inputs' dtype."""
    queries, keys, values = (all_to_all(x, plan.group, 3, 2) for x in (q, k, v))
    keys, values = repeat_kv(queries, keys, values)
    scores = all_reduce(queries @ keys.mT, plan.group) * plan.scale
    out = hide(scores, plan.visible(plan.everyone, plan.everyone)).softmax(-1) @ values
    return all_to_all(out, plan.group, 2, 3)[..., : v.shape[-1]]


FUNCTIONS = {
    fn.__name__: (fn, fn.settings)
    for family in [
        [ulysses_sdpa, ulysses_einsum, ulysses_scaled_q, ulysses_split_scale, ulysses_manual_backward],
        [gather_sdpa, gather_log_softmax, gather_checkpointed, gather_tiled],
        [ring_sigmoid, ring_running_max, ring_softplus, ring_stacked, ring_tree, ring_exp2, ring_of_queries],
        [ulysses_by_ring, flash_ring_float32, flash_ring_narrow, flash_ring_aten, reduced_softmax, split_head_dim],
    ]
    for fn in family
}

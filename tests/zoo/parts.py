"""Ring attention and gathered attention, written apart from spkit's, with a switch for each way of going wrong."""

import torch
import torch.distributed as dist

import spkit


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def layout_of(seq_len, group, order="contiguous"):
    return spkit.Padding(seq_len, dist.get_world_size(group), order), dist.get_rank(group)


def visible(i, j, seq_len, causal, cu_seqlens=None, window=None):
    i = i[:, None]
    seen = (j < seq_len) & ((j <= i) | (not causal))
    if cu_seqlens:
        bounds = torch.tensor(cu_seqlens)
        seen &= torch.bucketize(i, bounds, right=True) == torch.bucketize(j, bounds, right=True)
    return seen & ((i - j).abs() < window) if window else seen


def by_head(q, k, v, layout, rank):
    """[batch, seq/P, heads, dim] -> [batch, H, seq/P, dim], with zeros in the pad rows."""
    is_pad, heads = layout.is_padding(rank)[:, None, None], q.size(2)
    return [x.masked_fill(is_pad, 0).repeat_interleave(heads // x.size(2), 2).transpose(1, 2) for x in (q, k, v)]


def masked_scores(q, k, seen, scale):
    scores = wide(q) @ wide(k).mT * (scale or q.size(-1) ** -0.5)
    return scores.masked_fill(~seen, -1e30)


def pass_on(x, group, step=1):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    if size == 1:
        return x.clone()
    x, arrived = x.contiguous(), torch.empty(x.shape, dtype=x.dtype)
    sending = dist.isend(x, group=group, group_dst=(rank + step) % size)
    dist.irecv(arrived, group=group, group_src=(rank - step) % size).wait()
    sending.wait()
    return arrived


class Ring(torch.autograd.Function):
    """K and V go round, and partial outputs merge by their log-sum-exp. Backward is written out."""

    @staticmethod
    def forward(ctx, q, k, v, masks, scale, group, quirk):
        out = lse = None
        for step, seen in enumerate(masks):
            if step:
                k_now, v_now = pass_on(k_now, group), pass_on(v_now, group)  # noqa: F821
            else:
                k_now, v_now = k, v
            scores = masked_scores(q, k_now, seen, scale)
            block_lse = scores.logsumexp(-1, keepdim=True)
            block = (scores - block_lse).exp() @ wide(v_now)
            if quirk == "partials in the inputs' dtype":
                block = wide(block.to(q.dtype))
            out, lse = merge(out, lse, block, block_lse, quirk) if step else (block, block_lse)
        ctx.save_for_backward(q, k, v, out.to(q.dtype), lse)
        ctx.settings = masks, scale or q.size(-1) ** -0.5, group, quirk
        return out.to(q.dtype)

    @staticmethod
    def backward(ctx, grad):
        (q, k, v, out, lse), (masks, scale, group, quirk) = ctx.saved_tensors, ctx.settings
        grad, dq, dk, dv = wide(grad), *(torch.zeros_like(wide(x)) for x in (q, k, v))
        for step, seen in enumerate(masks):
            scores = masked_scores(q, k, seen, scale)
            own_lse = scores.logsumexp(-1, keepdim=True)
            weights = (scores - (own_lse if quirk == "each block's own LSE" else lse)).exp() * seen
            d_scores = weights * (grad @ wide(v).mT - (grad * out).sum(-1, keepdim=True)) * scale
            dq, dk, dv = dq + d_scores @ wide(k), dk + d_scores.mT @ wide(q), dv + weights.mT @ grad
            if quirk == "partials in the inputs' dtype":
                dq, dk, dv = (wide(x.to(q.dtype)) for x in (dq, dk, dv))
            if step < len(masks) - 1 or quirk != "gradients stop a hop short":
                k, v, dk, dv = (pass_on(x, group) for x in (k, v, dk, dv))
        return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype), None, None, None, None


def merge(out, lse, block, block_lse, quirk):
    if quirk == "sigmoid merge":  # as ring-flash-attention has it, where a block has keys
        share = torch.sigmoid(block_lse - lse)
        return out + share * (block - out), torch.logaddexp(lse, block_lse)
    if quirk == "LSE in base 2":
        share = torch.sigmoid((block_lse - lse) / torch.tensor(2.0).log())
        return out + share * (block - out), torch.logaddexp(lse, block_lse)
    total = (lse.exp() + block_lse.exp() + 1e-37).log() if quirk == "exp overflows" else lse.logaddexp(block_lse)
    return out * (lse - total).exp() + block * (block_lse - total).exp(), total


def ring(quirk=""):
    def fn(q, k, v, *, seq_len, group, causal, order, cu_seqlens=None, window=None, scale=None):
        layout, rank = layout_of(seq_len, group, "contiguous" if quirk == "masks as if contiguous" else order)
        if layout.shard_len != q.size(1):
            raise ValueError("The shard's length is not the layout's")
        sources = [(rank - step) % layout.world_size for step in range(layout.world_size)]
        if quirk == "sources counted the wrong way":
            sources = [(rank + step) % layout.world_size for step in range(layout.world_size)]
        mine = layout.positions(rank)
        masks = [visible(mine, layout.positions(peer), seq_len, causal, cu_seqlens, window) for peer in sources]
        return Ring.apply(*by_head(q, k, v, layout, rank), masks, scale, group, quirk).transpose(1, 2)

    return fn


def gathered(kernel):
    """Queries stay, K and V are gathered, and `kernel(q, k, v, seen, scale)` attends."""

    def fn(q, k, v, *, seq_len, group, causal, order, cu_seqlens=None, window=None, scale=None):
        layout, rank = layout_of(seq_len, group, order)
        q, k, v = by_head(q, k, v, layout, rank)
        k, v = (spkit.all_gather(x, seq_len, group=group, dim=2, order=order) for x in (k, v))
        mine = layout.positions(rank).clamp(max=seq_len - 1)
        seen = visible(mine, torch.arange(seq_len), seq_len, causal, cu_seqlens, window)
        return kernel(q, k, v, seen, scale or q.size(-1) ** -0.5).to(q.dtype).transpose(1, 2)

    return fn


def online_softmax(block=64, rescale=True, exp=torch.exp, gain=1):
    def kernel(q, k, v, seen, scale):
        top = total = out = None
        for start in range(0, k.size(2), block):
            keys = slice(start, start + block)
            scores = masked_scores(q, k[:, :, keys], seen[:, keys], scale * gain)
            new_top = scores.detach().amax(-1, keepdim=True)
            new_top = new_top.maximum(top) if start else new_top
            weights = exp(scores - new_top)
            part = wide(weights.to(q.dtype)) @ wide(v[:, :, keys])
            if start:
                fade = exp(top - new_top) if rescale else 1
                total, out = total * fade + weights.sum(-1, keepdim=True), out * fade + part
            else:
                total, out = weights.sum(-1, keepdim=True), part
            top = new_top
        return out / total

    return kernel

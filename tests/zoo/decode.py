"""A decode step written out in plain torch, with a switch for each mistake that has been reported in the field."""

import math

import torch
import torch.distributed as dist


def gathered(x, group):
    parts = [torch.empty_like(x) for _ in range(group.size())]
    dist.all_gather(parts, x.contiguous(), group=group)
    return parts


def decode(q, k_cache, v_cache, *, cache_lens, group, interleave, mistake=""):
    rank, ranks, tokens, dtype = group.rank(), group.size(), q.size(1), q.dtype
    wide = torch.promote_types(dtype, torch.float32)
    q = torch.cat(gathered(q, group), 2).to(wide)
    k, v = (x.to(wide).repeat_interleave(q.size(2) // x.size(2), 2) for x in (k_cache, v_cache))

    run, rows = 1 if mistake == "interleave" else interleave, torch.arange(k.size(1), device=q.device)
    positions = (rows // run * ranks + rank) * run + rows % run
    last_seen = torch.tensor(cache_lens, device=q.device)[:, None] - tokens + torch.arange(tokens, device=q.device)
    if mistake == "causal":
        last_seen = last_seen[:, -1:]
    hidden = (positions > last_seen[..., None])[:, :, None]

    scores = (torch.einsum("bthd,bshd->bths", q, k) / math.sqrt(q.size(3))).masked_fill(hidden, -math.inf)
    out, lse = torch.einsum("bths,bshd->bthd", scores.softmax(-1), v), scores.logsumexp(-1, keepdim=True)
    if mistake != "empty NaN":
        out = out.nan_to_num()
    if mistake == "empty LSE of 0":
        lse = lse.nan_to_num(neginf=0)
    if mistake == "base 2":
        lse = lse / math.log(2)
    if mistake == "averaged":
        lse = lse.where(lse.isinf(), 0)
    weights = torch.stack(gathered(lse, group)).softmax(0)
    return (torch.stack(gathered(out, group)) * weights).sum(0).chunk(ranks, 2)[rank].to(dtype)


CAUSES = {
    "base 2": "The LSE is in base 2",
    "averaged": "are averaged",
    "empty NaN": "empty rank",
    "empty LSE of 0": "empty rank",
    "interleave": "the interleave is wrong",
    "causal": "The causal mask is missing",
}

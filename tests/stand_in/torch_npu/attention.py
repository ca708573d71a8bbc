"""The fused attention of the A2 and A3, in the layout BNSD, with the limits that torch_npu documents for it."""

import torch

from torch_npu import npu
from torch_npu.device import is_npu, on_device, on_host


def _scores(query, key, value, head_num, input_layout, atten_mask, scale, sparse_mode):
    assert npu.CHIP != "310p", "The 310P has no fused attention."
    assert input_layout == "BNSD" and head_num == query.size(1) <= 256 and head_num % key.size(1) == 0
    assert all(is_npu(x) and x.numel() and x.dtype == query.dtype for x in (query, key, value))
    assert value.size(3) <= key.size(3) == query.size(3) <= 768 and max(query.size(2), key.size(2)) <= 2**20
    scores = scale * _heads(query, head_num) @ _heads(key, head_num).mT
    if atten_mask is None:
        return scores
    assert is_npu(atten_mask) and atten_mask.dtype in (torch.bool, torch.uint8) and atten_mask.dim() in (2, 4)
    hidden = on_host(atten_mask).bool()
    if sparse_mode == 2:  # causal from the top left, for which the mask is always the same
        assert torch.equal(hidden, torch.ones(2048, 2048, dtype=torch.bool).triu(1))
        hidden = torch.ones(scores.shape[2:], dtype=torch.bool).triu(1)
    assert sparse_mode in (0, 1, 2) and hidden.shape[-2:] == scores.shape[2:]
    return scores.masked_fill(hidden, torch.finfo(torch.float32).min)


def _heads(x, head_num):
    return on_host(x).float().repeat_interleave(head_num // x.size(1), 1)


def npu_fusion_attention(
    query, key, value, head_num, input_layout, *, atten_mask=None, scale=1.0, sparse_mode=0, inner_precise=0
):
    scores = _scores(query, key, value, head_num, input_layout, atten_mask, scale, sparse_mode)
    most = scores.amax(3, keepdim=True)
    total = (scores - most).exp().sum(3, keepdim=True)
    out = (scores.softmax(3) @ _heads(value, head_num)).to(query.dtype)
    return *map(on_device, (out, most.repeat(1, 1, 1, 8), total.repeat(1, 1, 1, 8), torch.empty(0))), 0, 0, 0


def npu_fusion_attention_grad(
    query, key, value, dy, head_num, input_layout, *, softmax_max, softmax_sum, attention_in,
    atten_mask=None, scale_value=1.0, sparse_mode=0, inner_precise=0,
):  # fmt: skip
    assert all(x.shape == (*query.shape[:3], 8) and x.dtype == torch.float32 for x in (softmax_max, softmax_sum))
    assert dy.dtype == attention_in.dtype == query.dtype
    scores = _scores(query, key, value, head_num, input_layout, atten_mask, scale_value, sparse_mode)
    q, k, v, dy, out = (_heads(x, head_num) for x in (query, key, value, dy, attention_in))
    weights = (scores - on_host(softmax_max)[..., :1]).exp() / on_host(softmax_sum)[..., :1]
    d_scores = scale_value * weights * (dy @ v.mT - (dy * out).sum(3, keepdim=True))
    dk, dv = (x.unflatten(1, (key.size(1), -1)).sum(2) for x in (d_scores.mT @ q, weights.mT @ dy))
    return *(on_device(x.to(query.dtype)) for x in (d_scores @ k, dk, dv)), None, None

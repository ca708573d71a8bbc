"""`torch_npu`, as far as its fused attention and that one's gradient, by op-plugin's reference for them.

In a layout's name B is the batch, S the tokens, N the heads, D a head's size, H is N·D, and T is packed tokens.
"""

from collections.abc import Sequence
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from spkit.cpu_kernels.attention import Attention, Document, gradients, refuse, require, require_matching

_LAYOUTS = ("BNSD", "BSND", "BSH", "SBH", "TND")
_NO_LIMIT = 2**31 - 1
_COPIES = 8  # of each value in softmax_max and softmax_sum
_BAND_AND_MASK, _MASK_ONLY, _CAUSAL_TOP_LEFT, _CAUSAL_BOTTOM_RIGHT, _BAND = _SPARSE_MODES = range(5)

# Code that asks whether there is an NPU is told no. Code that puts a tensor on the current one gets the CPU.
npu = SimpleNamespace(is_available=lambda: False, device_count=lambda: 0, current_device=lambda: torch.device("cpu"))


def npu_fusion_attention(
    query: Tensor, key: Tensor, value: Tensor, head_num: int, input_layout: str, pse: Tensor | None = None,
    padding_mask: Tensor | None = None, atten_mask: Tensor | None = None, scale: float = 1.0, keep_prob: float = 1.0,
    pre_tockens: int = _NO_LIMIT, next_tockens: int = _NO_LIMIT, inner_precise: int = 0,
    prefix: Sequence[int] | None = None, actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None, sparse_mode: int = 0, gen_mask_parallel: bool = True,
    sync: bool = False, softmax_layout: str = "", sink: Tensor | None = None, dropout_mask: Tensor | None = None,
    seed: int = 0, offset: int = 0,
) -> tuple[Any, ...]:  # fmt: skip
    """The output, softmax_max, softmax_sum, a reserved tensor, and three numbers that only dropout would fill."""
    _refuse(
        keep_prob, sparse_mode, pse=pse, padding_mask=padding_mask, prefix=prefix, sink=sink, dropout_mask=dropout_mask
    )
    layout = _layout(input_layout, softmax_layout)
    q, k, v = _checked(layout, head_num, query, key, value)
    documents = _documents(layout, q, k, actual_seq_qlen, actual_seq_kvlen)
    documents = _masked(layout, q, documents, atten_mask, sparse_mode, pre_tockens, next_tockens)
    out, largest, total = Attention.apply(q, k, v, documents, scale)

    # A hidden score is the lowest float there. So a row that is all mask weighs every key alike, unless the kernel is
    # told to look for such rows, or can tell from the sparse mode that there are some.
    no_keys = total == 0
    if documents[0].hidden is not None and inner_precise != 2 and no_keys.any():
        mean = v.detach().mean(2, keepdim=True).repeat_interleave(q.size(1) // v.size(1), 1)
        out = torch.where(no_keys[..., None], mean, out)
    largest, total = largest.masked_fill(no_keys, torch.finfo(torch.float32).min), total.masked_fill(no_keys, k.size(2))

    order = _softmax_order(layout, softmax_layout, q, documents)
    softmax_max, softmax_sum = (x.flatten()[order, None].repeat_interleave(_COPIES, -1) for x in (largest, total))
    return _from_bnsd(out, layout), softmax_max, softmax_sum, q.new_empty(0), 0, 0, 0


def npu_fusion_attention_grad(
    query: Tensor, key: Tensor, value: Tensor, dy: Tensor, head_num: int, input_layout: str, *, softmax_max: Tensor,
    softmax_sum: Tensor, attention_in: Tensor, pse: Tensor | None = None, padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None, softmax_in: Tensor | None = None, scale_value: float = 1.0,
    keep_prob: float = 1.0, pre_tockens: int = _NO_LIMIT, next_tockens: int = _NO_LIMIT, inner_precise: int = 0,
    seed: int = 0, offset: int = 0, numels: int = 0, prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None, actual_seq_kvlen: Sequence[int] | None = None, sparse_mode: int = 0,
    gen_mask_parallel: bool = True, sync: bool = False, softmax_layout: str = "", sink: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """dq, dk and dv, and empty gradients for pse and sink."""
    _refuse(keep_prob, sparse_mode, pse=pse, padding_mask=padding_mask, prefix=prefix, sink=sink, softmax_in=softmax_in)
    layout = _layout(input_layout, softmax_layout)
    q, k, v, out, dout = _checked(layout, head_num, query, key, value, attention_in, dy)
    documents = _documents(layout, q, k, actual_seq_qlen, actual_seq_kvlen)
    documents = _masked(layout, q, documents, atten_mask, sparse_mode, pre_tockens, next_tockens)

    order = _softmax_order(layout, softmax_layout, q, documents)
    shape = (*order.shape, _COPIES)
    for x in (softmax_max, softmax_sum):
        fits = x.dtype == torch.float32 and x.shape == shape
        require(fits, f"softmax_max and softmax_sum must be float32 {list(shape)}, not {x.dtype} {list(x.shape)}.")
        alike = x.allclose(x[..., :1], equal_nan=True)
        require(alike, f"softmax_max and softmax_sum must repeat each value {_COPIES} times.")
    back = order.flatten().argsort().view(q.shape[:3])
    largest, total = (x[..., 0].flatten()[back] for x in (softmax_max, softmax_sum))
    grads = gradients(dout, q, k, v, out, largest, total, documents, scale_value)
    return *(_from_bnsd(x, layout) for x in grads), q.new_empty(0), q.new_empty(0)


def _refuse(keep_prob: float, sparse_mode: int, **optional: Any) -> None:
    is_given = {name: x is not None and len(x) for name, x in optional.items()}
    is_given[f"sparse_mode {sparse_mode}"] = sparse_mode not in _SPARSE_MODES
    refuse("npu_fusion_attention", keep_prob=keep_prob != 1, **is_given)


def _layout(input_layout: str, softmax_layout: str) -> str:
    layout = input_layout.upper()
    require(layout in _LAYOUTS, f"input_layout must be one of {', '.join(_LAYOUTS)}, not {input_layout!r}.")
    fits = not softmax_layout or softmax_layout == layout == "TND"
    require(fits, f'softmax_layout must be "", or "TND" for input in TND, not {softmax_layout!r} for {layout}.')
    return layout


def _checked(layout: str, head_num: int, *tensors: Tensor) -> list[Tensor]:
    """q, k, v and any that are like the output, each in BNSD."""
    shapes = f"head_num is {head_num}, and the shapes in {layout} are {[list(x.shape) for x in tensors]}."
    require(all(x.dim() == len(layout) and x.numel() for x in tensors), f"Each axis needs a size above 0. {shapes}")
    require(1 <= head_num <= 256, f"npu_fusion_attention takes 1 to 256 heads. {shapes}")
    if "H" in layout:
        kv_heads = tensors[1].size(2) * head_num // tensors[0].size(2)
        heads = head_num, kv_heads, kv_heads, head_num, head_num
        require(all(n and x.size(2) % n == 0 for x, n in zip(tensors, heads)), f"H must hold whole heads. {shapes}")
        tensors = tuple(x.unflatten(2, (n, -1)) for x, n in zip(tensors, heads))
    elif layout == "TND":
        tensors = tuple(x[None] for x in tensors)
    q, k, v, *_ = in_bnsd = [x.permute(*map(_axes(layout).index, "BNSD")) for x in tensors]
    dtypes = torch.float16, torch.bfloat16, torch.float32
    require(q.dtype in dtypes, f"npu_fusion_attention takes float16, bfloat16 and float32, not {q.dtype}.")
    require_matching(*in_bnsd)
    require(q.size(1) == head_num, f"head_num must be the query's number of heads. {shapes}")
    require(v.size(3) <= q.size(3) <= 768, f"The query's head size must be from the value's to 768. {shapes}")
    require(max(q.size(2), k.size(2)) <= 2**20, f"npu_fusion_attention takes at most 2^20 tokens. {shapes}")
    return in_bnsd


def _axes(layout: str) -> str:
    return layout.replace("H", "ND").replace("T", "BS")


def _from_bnsd(x: Tensor, layout: str) -> Tensor:
    x = x.permute(*map("BNSD".index, _axes(layout)))
    if "H" in layout:
        x = x.flatten(2)
    return (x[0] if layout == "TND" else x).clone(memory_format=torch.contiguous_format)


def _documents(layout: str, q: Tensor, k: Tensor, q_ends: Any, kv_ends: Any) -> list[Document]:
    q_ends, kv_ends = ([] if ends is None else [int(end) for end in ends] for ends in (q_ends, kv_ends))
    given = f"actual_seq_qlen is {q_ends} and actual_seq_kvlen is {kv_ends}, for {q.size(2)} rows and {k.size(2)} keys."
    if layout != "TND":
        require(not q_ends and not kv_ends, f"Only TND has documents, and the layout is {layout}. {given}")
        return [Document(range(q.size(2)), range(k.size(2)))]
    require(len(q_ends) == len(kv_ends) > 0, f"TND needs the end of each document's rows and keys. {given}")
    while len(q_ends) > 1 and q_ends[-1] == kv_ends[-1] == 0:  # which stands for a document that is left out
        del q_ends[-1], kv_ends[-1]
    for ends, x in ((q_ends, q), (kv_ends, k)):
        require(all(a <= b for a, b in pairwise([0, *ends, x.size(2)])), f"Ends must rise within the tokens. {given}")
    return [Document(range(*rows), range(*keys)) for rows, keys in zip(pairwise([0, *q_ends]), pairwise([0, *kv_ends]))]


def _masked(
    layout: str, q: Tensor, documents: list[Document], mask: Tensor | None, mode: int, before: int, after: int
) -> list[Document]:
    """True in the mask hides a key. Without a mask nothing is hidden, whatever the sparse mode says."""
    if mask is None:
        return documents
    require(mask.dtype in (torch.bool, torch.uint8), f"atten_mask must be bool or uint8, not {mask.dtype}.")
    mask = mask.bool()
    if mode in (_BAND_AND_MASK, _MASK_ONLY):
        size = max(len(each.rows) for each in documents), max(len(each.keys) for each in documents)
        leading = [()] if layout == "TND" else [(), (1, 1), (len(q), 1), (len(q), q.size(1))]
        shapes = [[*axes, *size] for axes in leading]
        require(list(mask.shape) in shapes, f"atten_mask's shape must be one of {shapes}, not {list(mask.shape)}.")
        if mode == _BAND_AND_MASK:  # the real kernel skips the tiles outside the band, and masks the rest
            outside = (~mask).triu(after + 1).any() or (~mask).tril(-before - 1).any()
            require(not outside, f"atten_mask must hide all outside pre_tockens={before} and next_tockens={after}.")
        documents = [each._replace(hidden=mask) for each in documents]
        if layout == "TND":
            blind = any(mask[: len(each.rows), : len(each.keys)].all(1).any() for each in documents)
            require(not blind, "In TND, atten_mask must leave each row a key.")
        return documents

    compressed = mask.equal(torch.ones(2048, 2048, dtype=torch.bool).triu_(1))
    require(compressed, f"In sparse_mode {mode}, atten_mask must be torch.ones(2048, 2048).triu(1), at any length.")
    require(mode != _BAND or before + after >= 0, f"pre_tockens={before} and next_tockens={after} leave no band.")
    banded = []
    for each in documents:
        diagonal = 0 if mode == _CAUSAL_TOP_LEFT else len(each.keys) - len(each.rows)
        if mode == _BAND:
            banded.append(each._replace(lowest=diagonal - before, highest=diagonal + after))
        else:
            banded.append(each._replace(highest=diagonal))
    return banded


def _softmax_order(layout: str, softmax_layout: str, q: Tensor, documents: list[Document]) -> Tensor:
    """For each place in softmax_max but the last axis, which place of a flattened [B, N, S] it holds.

    In TND the shape is [T, N, 8]. Unless softmax_layout is "TND", the memory is a [N, S, 8] for each document in turn.
    """
    places = torch.arange(q.shape[:3].numel()).view(q.shape[:3])
    if layout != "TND":
        return places
    if softmax_layout == "TND":
        return places[0].T.contiguous()
    by_document = places[0].tensor_split([each.rows.stop for each in documents], dim=1)
    return torch.cat([x.flatten() for x in by_document]).view(q.size(2), q.size(1))

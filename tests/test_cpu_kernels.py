"""The substitutes against plain float64 autograd, what they refuse, and how they reach the ranks."""

import inspect
import sys
from functools import partial
from importlib import import_module, metadata
from importlib.util import find_spec
from itertools import pairwise
from types import ModuleType

import pytest
import torch
import torch.distributed as dist
from support import exactly

import spkit
from spkit.cpu_kernels import flash_attn as flash
from spkit.cpu_kernels.torch_npu import npu_fusion_attention, npu_fusion_attention_grad
from spkit.errors import UnsupportedCollective
from spkit.meter import hccl
from spkit.ops.groups import chip_of
from spkit.ranks import devices

SCALE = 0.3
PLAIN = {"dropout_p": 0.0, "softmax_scale": SCALE, "softcap": 0.0, "alibi_slopes": None}
PLAIN |= {"window_size_left": -1, "window_size_right": -1}
COMPRESSED = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
Q_BOUNDS, K_BOUNDS = [0, 3, 3, 140, 146], [0, 5, 5, 150, 152]


@pytest.fixture(scope="module")
def supplied():
    with spkit.Ranks(2, cpu_kernels=True) as ranks:
        yield ranks


def inputs(rows, keys, batch=2, dim=8, v_dim=None, dtype=torch.float16):
    """q, k, v and the output's gradient, as [batch, tokens, heads, dim]."""
    chance, v_dim = torch.Generator().manual_seed(0), v_dim or dim
    shapes = (rows, 4, dim), (keys, 2, dim), (keys, 2, v_dim), (rows, 4, v_dim)
    return [torch.randn(batch, *shape, generator=chance).to(dtype) for shape in shapes]


def band(rows, keys, before=10**6, after=10**6):
    """What is visible, counting from the diagonal that ends at the bottom right."""
    return torch.ones(rows, keys, dtype=torch.bool).tril(keys - rows + after).triu(keys - rows - before)


def packed(visible):
    return torch.block_diag(*(visible(b - a, d - c) for (a, b), (c, d) in zip(pairwise(Q_BOUNDS), pairwise(K_BOUNDS))))


def exact(q, k, v, dout, visible, scale=SCALE):
    """[out, dq, dk, dv], and the LSE as [batch, heads, tokens]."""
    q, k, v = (x.detach().double().requires_grad_() for x in (q, k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k.repeat_interleave(2, 2)) * scale
    weights = scores.exp() * visible
    total = weights.sum(3, keepdim=True)
    out = torch.einsum("bhij,bjhd->bihd", weights / (total + (total == 0)), v.repeat_interleave(2, 2))
    return [out, *torch.autograd.grad(out, (q, k, v), dout.double())], total[..., 0].log()


def through_autograd(attend, q, k, v, dout):
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    out, *rest = attend(q, k, v)
    return [out, *torch.autograd.grad(out, (q, k, v), dout)], *rest


def agree(got, expected, dtype=torch.float16):
    """To two roundings of the largest value, or to what sums in float32 lose."""
    for x, y in zip(got, expected, strict=True):
        assert x.dtype == dtype
        error = max(2 * torch.finfo(dtype).eps, 1e-5) * y.abs().max().item()
        torch.testing.assert_close(x.double(), y, rtol=0, atol=error)


def same_lse(got, expected):
    """FlashAttention gives +inf for a row without keys."""
    torch.testing.assert_close(got, expected.float().nan_to_num(neginf=torch.inf))


@pytest.mark.parametrize(("rows", "keys"), [(130, 130), (3, 140), (140, 3)])
@pytest.mark.parametrize(
    ("causal", "window", "reach"),
    [(False, (-1, -1), {}), (True, (-1, -1), {"after": 0}), (False, (2, 1), {"before": 2, "after": 1})],
)
def test_dense_flash_attention(rows, keys, causal, window, reach):
    tensors = inputs(rows, keys, dim=5)
    attend = partial(flash.flash_attn_func, causal=causal, window_size=window, return_attn_probs=True)
    got, lse, _ = through_autograd(attend, *tensors)
    expected, exact_lse = exact(*tensors, band(rows, keys, **reach), scale=5**-0.5)
    agree(got, expected)
    same_lse(lse, exact_lse)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_varlen_flash_attention(dtype):
    tensors = inputs(146, 152, batch=1, dtype=dtype)
    bounds = *(torch.tensor(x, dtype=torch.int32) for x in (Q_BOUNDS, K_BOUNDS)), 137, 145
    expected, exact_lse = exact(*tensors, packed(partial(band, before=20, after=0)))
    expected, (q, k, v, dout) = ([x[0] for x in each] for each in (expected, tensors))

    def attend(*qkv):
        return [flash.flash_attn_varlen_func(*qkv, *bounds, softmax_scale=SCALE, causal=True, window_size=(20, 7))]

    agree(through_autograd(attend, q, k, v, dout)[0], expected, dtype)
    settings = PLAIN | {"causal": True, "window_size_left": 20}
    out, lse, _, _ = flash._flash_attn_varlen_forward(q, k, v, *bounds, **settings)
    grads = [torch.ones_like(x) for x in (q, k, v)]
    flash._flash_attn_varlen_backward(dout, q, k, v, out, lse, *grads, *bounds, deterministic=False, **settings)
    agree([out, *grads], expected, dtype)
    same_lse(lse, exact_lse[0])


def test_packed_arguments():
    qkv, bounds = torch.stack(inputs(6, 6)[1:3] * 2, 2)[:, :, :3], torch.tensor([0, 6, 12], dtype=torch.int32)
    out = flash.flash_attn_func(*qkv.unbind(2), causal=True)
    exactly(flash.flash_attn_qkvpacked_func(qkv, causal=True), out)
    exactly(flash.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), bounds, 6, causal=True), out.flatten(0, 1))


def test_rows_of_no_document_are_not_written():
    q, k, v, dout = (x[0] for x in inputs(6, 6))
    bounds = *[torch.tensor([0, 4], dtype=torch.int32)] * 2, 4, 4
    out, lse, _, _ = flash._flash_attn_varlen_forward(q, k, v, *bounds, causal=False, **PLAIN)
    assert out[4:].isnan().all() and out[:4].isfinite().all()
    grads = [torch.ones_like(x) for x in (q, k, v)]
    flash._flash_attn_varlen_backward(
        dout, q, k, v, out, lse, *grads, *bounds, causal=False, deterministic=True, **PLAIN
    )
    assert all((x[4:] == 1).all() and x.isfinite().all() for x in grads)


def test_backward_goes_by_the_output_and_lse_that_it_is_given():
    q, k, v, dout = inputs(6, 12)
    forward = partial(flash._flash_attn_forward, causal=False, return_softmax=False, **PLAIN)

    def dk_and_dv_of_first_half(out, lse):
        dk, dv = torch.empty_like(k[:, :6]), torch.empty_like(v[:, :6])
        half = dout, q, k[:, :6], v[:, :6], out, lse, None, dk, dv
        flash._flash_attn_backward(*half, causal=False, deterministic=False, **PLAIN)
        return dk, dv

    (out, lse, *_), (own_out, own_lse, *_) = forward(q, k, v), forward(q, k[:, :6], v[:, :6])
    expected = [x[:, :6] for x in exact(q, k, v, dout, band(6, 12))[0][2:]]
    agree(dk_and_dv_of_first_half(out, lse), expected)
    for wrong in ((own_out, lse), (out, own_lse), (out, lse.mT.contiguous().mT)):
        assert (dk_and_dv_of_first_half(*wrong)[0] - expected[0]).abs().max() > 0.1


def test_parameters_can_be_read_as_ring_libraries_read_them():
    spec = inspect.getfullargspec(flash._flash_attn_varlen_forward)
    assert spec.args[7:12] == ["dropout_p", "softmax_scale", "causal", "window_size_left", "window_size_right"]
    assert spec.defaults == (-1, -1, 0.0, None, False, None, None, None, False)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("change", "error", "match"),
    [
        ({"dropout_p": 0.1}, NotImplementedError, "lacks dropout_p"),
        ({"softcap": 30.0}, NotImplementedError, "lacks softcap"),
        *(
            ({name: int32(1)}, NotImplementedError, f"lacks {name}")
            for name in ("alibi_slopes", "block_table", "leftpad_k", "seqused_k", "zero_tensors", "return_softmax")
        ),
        (dict(zip("qkv", (x[0] for x in inputs(6, 6, dtype=torch.float32)))), RuntimeError, "float16 and bfloat16"),
        (dict(zip("qkv", (x[0] for x in inputs(6, 6, dim=5)))), RuntimeError, "that 8 divides"),
        (dict(zip("qkv", (x[0] for x in inputs(6, 6, dim=264)))), RuntimeError, "at most 256"),
        (dict(zip("qkv", (x[0] for x in inputs(6, 6, v_dim=16)))), RuntimeError, "one head size"),
        (dict(zip("qkv", inputs(6, 6))), RuntimeError, r"takes \[tokens, heads, dim\]"),
        ({"q": torch.ones(6, 3, 8).half()}, RuntimeError, "must divide"),
        ({"q": torch.ones(6, 4, 8).bfloat16()}, RuntimeError, "one dtype"),
        ({"cu_seqlens_q": torch.tensor([0, 6])}, RuntimeError, "int32"),
        ({"cu_seqlens_k": int32(0, 12)}, RuntimeError, "within the 6 tokens"),
        ({"cu_seqlens_k": int32(0, 3, 6)}, RuntimeError, "cu_seqlens_k has 2"),
        ({"max_seqlen_q": 5}, RuntimeError, "a document has 6"),
    ],
)
def test_what_flash_attention_refuses(change, error, match):
    call = dict(zip("qkv", (x[0] for x in inputs(6, 6)))) | PLAIN | {"max_seqlen_q": 6, "max_seqlen_k": 6}
    with pytest.raises(error, match=match):
        flash._flash_attn_varlen_forward(
            **call | {"cu_seqlens_q": int32(0, 6), "cu_seqlens_k": int32(0, 6), "causal": True} | change
        )


FROM_BSND = {
    "BSND": lambda x: x,
    "BNSD": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.flatten(2),
    "SBH": lambda x: x.flatten(2).transpose(0, 1),
    "TND": lambda x: x[0],
}


def on_the_npu(tensors, layout, **settings):
    """[out, dq, dk, dv] by the explicit gradient, which autograd must repeat, and the LSE in softmax_max's shape."""
    q, k, v, dout = map(FROM_BSND[layout], tensors)
    attend = partial(npu_fusion_attention, head_num=4, input_layout=layout, scale=SCALE, **settings)
    (out, *by_autograd), largest, total, *_ = through_autograd(attend, q, k, v, dout)
    saved = {"softmax_max": largest, "softmax_sum": total, "attention_in": out}
    grads = npu_fusion_attention_grad(q, k, v, dout, 4, layout, scale_value=SCALE, **saved, **settings)[:3]
    exactly(list(grads), by_autograd)
    assert all(x.is_contiguous() for x in (out, *grads, largest, total))
    return [out, *grads], largest + total.log()


@pytest.mark.parametrize("layout", ["BNSD", "BSND", "BSH", "SBH"])
@pytest.mark.parametrize(
    ("settings", "visible"),
    [
        ({"sparse_mode": 3}, band(5, 9)),  # without a mask
        ({"atten_mask": ~band(5, 9, 5, -2), "pre_tockens": 1, "next_tockens": 2}, band(5, 9, 5, -2)),
        (
            {"sparse_mode": 1, "atten_mask": (~band(5, 9, 1)).expand(2, 1, 5, 9).byte(), "next_tockens": 0},
            band(5, 9, 1),
        ),
        ({"sparse_mode": 2, "atten_mask": COMPRESSED, "pre_tockens": 1}, band(5, 9, after=-4)),
        ({"sparse_mode": 3, "atten_mask": COMPRESSED, "pre_tockens": 1}, band(5, 9, after=0)),
        ({"sparse_mode": 4, "atten_mask": COMPRESSED, "pre_tockens": 2, "next_tockens": 1}, band(5, 9, 2, 1)),
    ],
)
def test_npu_fusion_attention(layout, settings, visible):
    tensors = inputs(5, 9, v_dim=4, dtype=torch.float32)
    got, lse = on_the_npu(tensors, layout, **settings)
    expected, exact_lse = exact(*tensors, visible)
    agree(got, map(FROM_BSND[layout], expected), torch.float32)
    torch.testing.assert_close(lse, exact_lse.float()[..., None].expand(2, 4, 5, 8))


@pytest.mark.parametrize("softmax_layout", ["", "TND"])
@pytest.mark.parametrize(
    ("mode", "mask", "visible"),
    [(3, COMPRESSED, partial(band, after=0)), (1, COMPRESSED[:137, :145], lambda *size: band(*size).tril())],
)
def test_npu_fusion_attention_on_documents(softmax_layout, mode, mask, visible):
    tensors = inputs(146, 152, batch=1)
    ends = {"actual_seq_qlen": [*Q_BOUNDS, 0], "actual_seq_kvlen": [*K_BOUNDS, 0]}
    got, lse = on_the_npu(tensors, "TND", sparse_mode=mode, atten_mask=mask, softmax_layout=softmax_layout, **ends)
    expected, (exact_lse,) = exact(*tensors, packed(visible))
    agree(got, [x[0] for x in expected])
    by_document = torch.cat([exact_lse[:, start:stop].flatten() for start, stop in pairwise(Q_BOUNDS)]).view(146, 4)
    exact_lse = (exact_lse.T if softmax_layout else by_document).float().nan_to_num()
    torch.testing.assert_close(lse, exact_lse[..., None].expand(146, 4, 8))


def test_a_row_that_is_all_mask_is_zero_only_where_the_npu_is_told_to_look():
    q, k, v, _ = inputs(3, 3, dtype=torch.float32)
    attend = partial(npu_fusion_attention, q, k, v, 4, "BSND", atten_mask=~band(3, 3, after=-1))
    torch.testing.assert_close(attend()[0][:, 0], v.mean(1).repeat_interleave(2, 1))
    assert not attend(inner_precise=2)[0][:, 0].any()


TND = dict(zip(("query", "key", "value"), (x[0] for x in inputs(6, 6)))) | {"input_layout": "TND"}


@pytest.mark.parametrize(
    ("change", "error", "match"),
    [
        ({"keep_prob": 0.9}, NotImplementedError, "lacks keep_prob"),
        ({"sparse_mode": 7}, NotImplementedError, "lacks sparse_mode 7"),
        *(
            ({name: torch.ones(4)}, NotImplementedError, f"lacks {name}")
            for name in ("pse", "padding_mask", "prefix", "sink", "dropout_mask")
        ),
        ({"input_layout": "SBND"}, RuntimeError, "input_layout must"),
        ({"softmax_layout": "TND"}, RuntimeError, "softmax_layout must"),
        ({"head_num": 2}, RuntimeError, "head_num must"),
        ({"query": torch.ones(2, 6, 4, 8).double()}, RuntimeError, "not torch.float64"),
        ({"query": torch.ones(2, 0, 4, 8).half()}, RuntimeError, "above 0"),
        ({"value": torch.ones(2, 6, 2, 16).half()}, RuntimeError, "from the value's"),
        ({"atten_mask": torch.zeros(6, 6)}, RuntimeError, "bool or uint8"),
        ({"atten_mask": COMPRESSED}, RuntimeError, "shape must be"),
        ({"atten_mask": torch.zeros(2, 1, 1, 6).bool()}, RuntimeError, "shape must be"),
        ({"atten_mask": COMPRESSED[:6, :6], "pre_tockens": 4}, RuntimeError, "must hide all outside"),
        ({"atten_mask": COMPRESSED[:6, :6], "sparse_mode": 2}, RuntimeError, "2048"),
        ({"atten_mask": ~COMPRESSED, "sparse_mode": 3}, RuntimeError, "2048"),
        ({"actual_seq_qlen": [6], "actual_seq_kvlen": [6]}, RuntimeError, "Only TND"),
        (TND, RuntimeError, "TND needs"),
        (TND | {"actual_seq_qlen": [4, 2], "actual_seq_kvlen": [4, 6]}, RuntimeError, "must rise"),
        (TND | {"actual_seq_qlen": [6], "actual_seq_kvlen": [6], "atten_mask": band(6, 6)}, RuntimeError, "each row"),
    ],
)
def test_what_npu_fusion_attention_refuses(change, error, match):
    call = dict(zip(("query", "key", "value"), inputs(6, 6))) | {"head_num": 4, "input_layout": "BSND"}
    with pytest.raises(error, match=match):
        npu_fusion_attention(**call | change)


def test_the_npus_gradient_refuses_softmax_statistics_of_another_form():
    q, k, v, dout = inputs(6, 6)
    out, largest, total, *_ = npu_fusion_attention(q, k, v, 4, "BSND")
    for wrong, match in ((largest[..., :1], "float32"), (largest.half(), "float32"), (largest.cumsum(3), "8 times")):
        with pytest.raises(RuntimeError, match=match):
            npu_fusion_attention_grad(q, k, v, dout, 4, "BSND", softmax_max=wrong, softmax_sum=total, attention_in=out)


def through_aten():
    tensors = inputs(5, 9)
    q, k, v, dout = (x.transpose(1, 2) for x in tensors)
    attend = partial(torch.ops.aten._scaled_dot_product_flash_attention, is_causal=True, scale=SCALE)
    with spkit.Meter():
        got, lse, *_ = through_autograd(attend, q, k, v, dout)
    expected, exact_lse = exact(*tensors, band(5, 9, after=0))
    agree([x.transpose(1, 2) for x in got], expected)
    same_lse(lse, exact_lse)
    with pytest.raises(RuntimeError, match="float16 and bfloat16"):
        attend(q.float(), k.float(), v.float())
    for name in ("dropout_p", "return_debug_mask"):
        with pytest.raises(NotImplementedError, match=f"lacks {name}"):
            attend(q, k, v, **{name: True})


def test_atens_flash_attention(supplied):
    supplied.run(through_aten)


def gathered(rows, async_op):
    mine, pieces = torch.full((rows[dist.get_rank()], 2), 1.0 + dist.get_rank()), [torch.zeros(2, n).T for n in rows]
    with spkit.Meter() as meter:
        if work := dist.all_gather(pieces, mine, async_op=async_op):
            work.wait()
    return pieces, [(call.kind, call.bytes_sent) for call in meter.calls], meter.complete


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("rows", [(3, 5), (0, 2), (1, 1)])
def test_an_uneven_all_gather_is_metered_once(supplied, rows, async_op):
    for rank, (pieces, calls, complete) in enumerate(supplied.run(gathered, rows, async_op)):
        exactly(pieces, [torch.full((rows[0], 2), 1.0), torch.full((rows[1], 2), 2.0)])
        assert calls == [("all_gather", rows[rank] * 8)] and complete


def test_an_uneven_all_gather_is_refused_where_it_should_be(supplied):
    def attempts():
        with spkit.ascend.emulate("310p"), pytest.raises(UnsupportedCollective):
            gathered((0, 5), False)  # for which torch_npu broadcasts
        with pytest.raises(RuntimeError, match="needs 2 outputs"):
            dist.all_gather([torch.zeros(1), torch.zeros(2)], torch.zeros(3))

    supplied.run(attempts)


def what_libraries_see():
    import torch_npu
    from flash_attn import __version__, flash_attn_interface

    assert metadata.version("flash-attn") == __version__ and flash_attn_interface._flash_attn_forward
    assert not find_spec("flash_attn.bert_padding") and not list(metadata.distributions(name="torch_npu"))
    assert torch_npu.npu_fusion_attention and not torch.npu.is_available() and torch.accelerator.device_count() == 1
    assert all(torch.ones(1, device=kind.current_device()).is_cpu for kind in (torch.cuda, torch.npu))
    with spkit.Meter():  # spkit itself sees no NPU
        assert chip_of("npu") is None and devices.bind("auto", 0)["device"] == "cpu"


@pytest.mark.skipif(find_spec("flash_attn") or find_spec("torch_npu") or torch.cuda.is_available(), reason="real ones")
def test_ranks_have_them_only_on_request_and_keep_them_over_a_restart(supplied, gloo2):
    names = ["flash_attn", "torch_npu", "aten flash attention", "uneven all_gather", "device queries"]
    supplied.restart()
    supplied.run(what_libraries_see)
    assert supplied.cpu_kernels and supplied.substitutes == names and "cpu_kernels=True" in repr(supplied)
    assert not gloo2.cpu_kernels and not gloo2.substitutes and gloo2.run(find_spec, "flash_attn") == [None, None]
    assert not find_spec("flash_attn")


def test_a_real_installation_comes_first(supplied, tmp_path, monkeypatch):
    (tmp_path / "flash_attn.py").write_text("__version__ = 'real'")
    supplied.restart()
    supplied.run(int)
    monkeypatch.syspath_prepend(tmp_path)
    for _ in ("added to running ranks", "there when they start"):
        assert supplied.run(lambda: import_module("flash_attn").__version__) == ["real"] * 2
        supplied.restart()
    assert "flash_attn" not in supplied.substitutes


@pytest.mark.parametrize("device", ["npu", "cuda", "auto"])
def test_they_are_for_cpu_ranks(device):
    with pytest.raises(ValueError, match="cpu_kernels is for CPU ranks"):
        spkit.Ranks(2, device, cpu_kernels=True)


def test_the_meter_takes_no_stub_for_torch_npu(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", ModuleType("torch_npu"))
    assert hccl.backend_class() is None

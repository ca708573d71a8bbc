"""Which kernel a device gets, and how a long tile is cut for it."""

from functools import partial

import pytest
import torch
from support import close
from test_attention import verify_all

import spkit
from spkit import Geometry, Problem
from spkit.layout.chips import CHIPS
from spkit.layout.mask import Mask
from spkit.meter.memory import TensorMemory
from spkit.ops import kernels
from spkit.ops.attention import _executor
from spkit.ops.blocks import blocks_for, visible_keys, within_limits
from spkit.ops.kernels import CudaFused, KernelInputs, Matmuls, NpuFusion, kernel_for
from spkit.ops.tile import Partial, TileAttention

pytestmark = pytest.mark.quick
LATENT, GROUPED = Geometry(128, 1, 576, 512), Geometry(32, 8, 128, 128)
MILLION = 2**20


@pytest.mark.parametrize(
    ("geometry", "device", "chip", "kernel"),
    [
        (LATENT, "npu", "a2", NpuFusion),
        (Geometry(512, 1, 768, 768), "npu", "a3", NpuFusion),
        (Geometry(1, 1, 776, 776), "npu", "a2", Matmuls),
        (Geometry(1, 1, 64, 128), "npu", "a2", Matmuls),
        (GROUPED, "npu", "310p", Matmuls),
        (LATENT, "cuda", None, CudaFused),
        (Geometry(1, 1, 64, 12), "cuda", None, Matmuls),
        (LATENT, "cpu", "a2", Matmuls),
    ],
)
def test_which_kernel(geometry, device, chip, kernel):
    named = type("Device", (), {"type": device})  # torch knows no "npu" here
    assert type(kernel_for(geometry, "float16", named, CHIPS.get(chip))) is kernel


def last_rows(geometry, rows, keys, kernel, dtype=torch.bfloat16):
    """Meta tensors of a causal tile's last rows, and its blocks."""
    lengths = (rows, keys, keys)
    q, k, v = (torch.empty(1, n, *shape, dtype=dtype, device="meta") for n, shape in zip(lengths, geometry.shapes))
    visible = visible_keys((range(keys - rows, keys),), (range(keys),), Mask.of(keys, causal=True))
    return q, [k, v], blocks_for(visible, [geometry.heads // geometry.kv_heads] * geometry.kv_heads, kernel)


@pytest.mark.parametrize(("geometry", "rows"), [(GROUPED, 256), (GROUPED, 1), (LATENT, 256), (LATENT, 1), (LATENT, 16)])
def test_the_matmul_kernels_scratch_is_under_256_mib_at_a_million_keys(geometry, rows):
    q, kv, (block,) = last_rows(geometry, rows, MILLION, Matmuls())
    tile, calls = (
        TileAttention(Matmuls(), 1.0, geometry.v_dim),
        list(within_limits(block, q, geometry.v_dim, Matmuls())),
    )
    result = Partial.of_no_keys(q, geometry.v_dim)
    grad, dq = result.out.to(q.dtype), torch.empty_like(q, dtype=torch.float32)
    with TensorMemory() as forward:
        tile.forward(q, kv, [calls[0], calls[-1]], result)
    with TensorMemory() as backward:
        _, gradients = tile.backward(q, kv, [calls[0], calls[0], calls[-1]], result, grad, dq)
    assert max(forward.peak_bytes, backward.peak_bytes - sum(x.nbytes for x in gradients)) < 256 * 2**20


def test_the_npus_calls_keep_to_its_limits_and_cover_the_tile():
    geometry, seq_len = Geometry(512, 2, 8, 8), 2 * MILLION + 6
    q, _, blocks = last_rows(geometry, seq_len, seq_len, NpuFusion())
    pairs = 0
    for call in (call for block in blocks for call in within_limits(block, q, 8, NpuFusion())):
        rows, keys, heads = (part.stop - part.start for part in (call.rows, call.keys, call.heads))
        assert max(rows, keys) <= MILLION and heads <= 256
        pairs += heads * (rows * (rows + 1) // 2 if call.causal else rows * keys)
    assert pairs == 512 * seq_len * (seq_len + 1) // 2


def test_cudas_efficient_kernel_takes_a_latent_a_few_heads_at_a_time():
    q, (k, v), blocks = last_rows(LATENT, 4096, 2**17, CudaFused())
    assert {call.heads.stop - call.heads.start for call in within_limits(blocks[0], q, 512, CudaFused())} == {3, 2}
    call = KernelInputs(*(x.transpose(1, 2) for x in (q[:, :, :3], k, v)), 1.0, False, None)
    out, lse = CudaFused().forward(call)  # of which torch checks the shapes alone
    assert [x.shape for x in CudaFused().backward(call, out, lse, out)] == [x.shape for x in call[:3]]


@pytest.fixture
def patched(gloo):
    """Sets a name on the ranks, for one test."""

    def patch(target, value):
        kernels.patches = pytest.MonkeyPatch()
        kernels.patches.setattr(target, value)
        _executor.cache_clear()

    yield partial(gloo.run, patch)
    gloo.run(lambda: (kernels.patches.undo(), _executor.cache_clear()))


@pytest.mark.parametrize("mask", [{}, {"causal": True, "cu_seqlens": [0, 5, 150, 201]}, {"window": 70}])
@pytest.mark.parametrize("matmul_bytes", [1, 2**18])
def test_a_tile_that_is_cut_by_keys_and_heads_is_right(gloo, patched, mask, matmul_bytes):
    patched("spkit.ops.kernels._MATMUL_BYTES", matmul_bytes)
    verify_all(gloo, 2, [Problem.of(Geometry(6, 3, 8, 4), 201, 2, order="zigzag", **mask)])


def test_decode_that_is_cut_by_keys_and_heads_is_right(monkeypatch):
    q, k, v = (torch.randn(2, n, *shape) for n, shape in zip((3, 300, 300), Geometry(6, 2, 8, 4).shapes))
    step = partial(spkit.decode_attention, q, k, v, cache_lens=[300, 129], window=200)
    whole = step()
    monkeypatch.setattr(kernels, "_MATMUL_BYTES", 1)
    close(step(), whole)


def test_a_tile_that_one_call_covers_goes_to_torch_where_that_has_flash_attention(gloo, patched):
    def uses_torch(**settings):
        x = torch.ones(1, 300, 2, 8, requires_grad=True)
        out = spkit.attention(x, x, x, **settings)
        names, nodes = set(), [out.grad_fn]
        for node in nodes:
            names.add(type(node).__name__)
            nodes += [earlier for earlier, _ in node.next_functions if earlier]
        return "PlannedAttentionBackward" not in names

    patched("spkit.ops.schedule.has_flash_attention", lambda *args: True)
    settings = [{}, {"window": 5}, {"strategy": "ring"}, {"cu_seqlens": [0, 600, 1200]}]
    assert [gloo.run(uses_torch, **each)[0] for each in settings] == [True, False, False, False]
    verify_all(gloo, 4, [Problem.of(Geometry(3, 1, 8, 8), 13, 4, causal=causal) for causal in (False, True)])

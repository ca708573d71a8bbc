"""Under torch.compile, everything gives the eager result and the eager gradient."""

import gc

import pytest
import torch
from support import SUBGROUP, close, draw, exactly, needs_compile_under_a_mode, on
from torch.nn.functional import scaled_dot_product_attention as sdpa

import spkit
from spkit import compat
from spkit.ops.compiled import _graphs


def compiled(fn, backend="aot_eager"):
    torch._dynamo.reset()
    return torch.compile(fn, fullgraph=True, backend=backend)


def both(fn, *inputs, **kwargs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    out = fn(*leaves, **kwargs)
    return out, *torch.autograd.grad(out.square().sum(), leaves)


@pytest.mark.parametrize("strategy", ["ulysses", "inner", "ring"])
def test_attention_with_idle_ranks_and_changing_lengths(ranks, strategy):
    def fn(rank, group):
        def layer(q, k, v, seq_len, bounds):
            return 2 * spkit.attention(
                q / 8, k / 8, v, seq_len=seq_len, causal=True, cu_seqlens=bounds, strategy=strategy
            )

        fast = compiled(layer)
        for seq_len in (1, *range(9, 21)):  # more lengths than torch would compile one by one
            inputs = [draw(2, -(-seq_len // 4), heads, 8, seed=rank + heads) for heads in (9, 3, 3)]
            settings = {"seq_len": seq_len, "bounds": torch.tensor([0, seq_len // 2, seq_len])}
            close(both(fast, *inputs, **settings), both(layer, *inputs, **settings))
        gc.collect()
        assert not _graphs

    on(ranks, 4, fn)


def test_attention_with_each_callers_own_kernel_on_a_subgroup(ranks):
    def fn(rank, group):
        def with_scale(scale):
            return lambda *qkv: sdpa(*(x.transpose(1, 2) for x in qkv), scale=scale).transpose(1, 2)

        def layer(q, k, v, kernel):
            return spkit.attention(q, k, v, seq_len=5, group=group, local_attn=kernel)

        fast, inputs = compiled(layer), [draw(1, 2, 2, 8, seed=rank + i) / 4 for i in range(3)]
        for kernel in (with_scale(0.1), with_scale(0.9)):
            close(both(fast, *inputs, kernel=kernel), both(layer, *inputs, kernel=kernel))

    on(ranks, SUBGROUP, fn)


@needs_compile_under_a_mode
def test_inductor_sends_the_eager_bytes(ranks):
    if ranks.device == "npu":
        pytest.importorskip("triton", reason="inductor on an NPU needs triton-ascend")

    def fn(rank, group):
        def layer(x):
            shard = spkit.reduce_scatter(x, group=group, dim=1)
            out = spkit.attention(shard, shard, shard, seq_len=5, group=group, cu_seqlens=[0, 2, 5])
            return spkit.all_gather(out, 5, group=group, dim=1)

        results = []
        for version in (layer, compiled(layer, "inductor")):
            with spkit.Meter() as meter:
                results.append((both(version, draw(1, 5, 1, 8, seed=rank) / 8), meter.bytes_sent))
        close(*results)
        assert meter.bytes_sent

    on(ranks, 2, fn)


def test_flashcomm_follows_the_context(ranks):
    def fn(rank, group):
        def block(x, residual):
            update = compat.maybe_pad_and_reduce(x)
            return compat.maybe_all_gather_and_maybe_unpad(update + compat.maybe_chunk_residual(update, residual), True)

        fast = compiled(block)
        for tokens in (5, 8, 1, *range(9, 21)):
            for enabled in (True, False):
                inputs = draw(tokens, 3, seed=rank), draw(tokens, 3, seed=9)
                with compat.forward_context(group=group, num_tokens=tokens, flashcomm_v1_enabled=enabled):
                    exactly(both(fast, *inputs), both(block, *inputs))

    on(ranks, SUBGROUP, fn)


def test_helpers_and_the_xtuner_wrapper(ranks):
    def fn(rank, group):
        wrapped = compat.sequence_parallel_wrapper(lambda q, k, v: q * k + v.cumsum(1))

        def layer(x):
            shard = (compat.sp_reduce_scatter(x) + compat.sp_shard(x))[None]
            return compat.sp_all_gather(wrapped(shard, shard, shard)[0])

        with compat.forward_context(num_tokens=7):
            exactly(both(compiled(layer), draw(7, 6, 4, seed=rank)), both(layer, draw(7, 6, 4, seed=rank)))

    on(ranks, 4, fn)

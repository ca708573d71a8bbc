"""Decode over a sharded cache: spkit's own, and the verdict on other people's."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from support import SUBGROUP, close, draw, exactly, on, refused
from zoo.decode import CAUSES, decode

import spkit
from spkit import Geometry
from spkit.checks.cases import decode_cases
from spkit.layout.cost import predict_decode
from spkit.meter.dry_run import fake_rank
from spkit.ops.tile import Partial
from spkit.oracle.decode_case import DecodeCase


def test_results_merge_by_their_denominators():
    outs, lses = torch.tensor([[0.0], [10.0]]), torch.tensor([[2.0], [8.0]]).log()
    close(tuple(Partial(outs, lses).merged(0)), (torch.tensor([8.0]), torch.tensor([10.0]).log()))
    Partial(outs[0], lses[0]).absorb(Partial(outs[1], lses[1]))
    close(outs[0], torch.tensor([8.0]))


@pytest.mark.quick
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_spkit_passes_its_own_check_and_sends_the_predicted_bytes(ranks, dtype):
    verdict = spkit.check(spkit.decode_attention, ranks, phase="decode", dtype=dtype)
    assert verdict.ok and (verdict.table.status == "ok").all() and verdict.not_tried[0] == "backward", verdict
    assert (verdict.table.bytes_sent == verdict.table.bytes_spkit).all()


def test_a_right_decode_of_another_kind_passes(gloo3):
    verdict = spkit.check(decode, gloo3, phase="decode", dtype="bfloat16")
    assert verdict.ok and "window, scale, v_dim, which the function does not name" in str(verdict), verdict


@pytest.mark.parametrize("mistake", CAUSES)
def test_each_reported_mistake_is_named(gloo3, whole_zoo, monkeypatch, mistake):
    if not whole_zoo:
        names = ("plain", "one token", "several query tokens", "an interleave and several query tokens", "all at once")
        few = [case for case in decode_cases(3) if case.name in names]
        monkeypatch.setattr("spkit.checks.attention.decode_cases", lambda ranks: few)
    verdict = spkit.check(partial(decode, mistake=mistake), gloo3, phase="decode")
    assert verdict.failures and all(CAUSES[mistake] in failure.cause for failure in verdict.failures), verdict


@pytest.mark.parametrize(
    ("world_size", "chip", "dtype"),
    [
        (4, "310p", "float16"),
        (8, "310p", "float16"),
        (8, None, "float16"),
        (3, "910a", "float64"),
        (3, "910a", "float32"),
    ],
)
def test_a_latent_with_empty_ranks_and_nan_in_spare_rows(gloo8, world_size, chip, dtype):
    geometry = Geometry(24, 1, 24, 16)
    case = DecodeCase(geometry, world_size, (41, 3, 17), tokens=3, interleave=2, latent=True, dtype=dtype)

    def fn(rank, group):
        step = partial(spkit.decode_attention, cache_lens=case.cache_lens, group=group, interleave=2, v_dim=16)
        trial = case.trial(step, group, fill=torch.nan)
        with spkit.ascend.emulate(chip) if chip else nullcontext(), spkit.Meter() as meter:
            out = trial.forward()
        return trial.judge(out, None).faults, meter.bytes_sent

    sent = predict_decode(geometry, world_size, batch=3, tokens=3, dtype=dtype, chip=chip)
    assert on(gloo8, world_size, fn) == [([], sent)] * world_size


def test_deepseek_sends_what_vllms_all_to_all_does():
    q, cache = torch.zeros(1, 1, 16, 576, dtype=torch.bfloat16), torch.zeros(1, 2, 1, 576, dtype=torch.bfloat16)
    with fake_rank(3, 8), spkit.Meter() as meter:
        spkit.decode_attention(q, cache, None, cache_lens=[16], v_dim=512)
    assert meter.bytes_sent == predict_decode(Geometry(128, 1, 576, 512), 8, dtype="bf16") == 244_160


def test_shard_cache():
    cache = torch.arange(11).view(1, 11, 1, 1)
    shards = [spkit.shard_cache(cache, rank, 4, interleave=3).flatten().tolist() for rank in range(4)]
    assert shards == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10]]
    assert spkit.shard_cache(cache, 1, 4).flatten().tolist() == [1, 5, 9]


def test_a_cache_of_no_rows_and_compiled_steps(ranks):
    def fn(rank, group):
        def step(q, cache, lengths):
            return spkit.decode_attention(q, cache, cache, cache_lens=lengths, group=group)

        torch._dynamo.reset()
        fast, whole, q = torch.compile(step, fullgraph=True, backend="aot_eager"), draw(1, 5, 1, 8), draw(1, 1, 1, 8)
        for length in (1, 5):
            inputs = 0 * q, spkit.shard_cache(whole[:, :length], rank, 3), torch.tensor([length])
            close(step(*inputs), whole[:, :length].mean(1, keepdim=True))
            exactly(fast(*inputs), step(*inputs))

    on(ranks, SUBGROUP, fn)


def test_bad_steps_are_refused_before_any_communication(ranks):
    def fn(rank, group):
        q, cache = draw(2, 2, 1, 8), draw(2, 3, 1, 8)
        step = partial(spkit.decode_attention, q, cache, cache, group=group)
        refused(lambda: step(cache_lens=[9]), "each of the 2 requests")
        refused(lambda: step(cache_lens=[9, 1]), r"cache_lens\[1\].*at least 2")
        refused(lambda: step(cache_lens=[9, 12]), "holds 4 of request 1's 12 tokens")
        refused(lambda: step(cache_lens=torch.tensor([9.5, 9])), "whole number")
        refused(lambda: step(cache_lens=[9, 9], interleave=0), "interleave")
        refused(lambda: step(cache_lens=[9, 9], v_dim=4), "pass None")
        refused(lambda: spkit.decode_attention(q[0], cache, cache, cache_lens=[9, 9], group=group), r"\[2, 1, 8\]")

    on(ranks, SUBGROUP, fn)
    with pytest.raises(ValueError, match='goes with phase="prefill"'):
        spkit.check(decode, ranks, phase="decode", order="zigzag")


def test_the_absorbed_latent_equals_attention_on_the_expanded_heads(gloo):
    """MLA: each head's keys and values are projections of one latent, and all heads share the keys' rotary part."""

    def fn(rank, group):
        torch.manual_seed(0)
        seq_len, heads, plain, rotary, width = 19, 4, 6, 2, 10
        up_k, up_v = torch.randn(2, heads, plain, width, dtype=torch.float64) / 3
        q = torch.randn(1, seq_len, heads, plain + rotary, dtype=torch.float64)
        cache = torch.randn(1, seq_len, 1, width + rotary, dtype=torch.float64, requires_grad=True)
        latent, k_rotary = cache[:, :, 0, :width], cache[..., width:].expand(-1, -1, heads, -1)
        k, v = (torch.einsum("bsc,hdc->bshd", latent, up) for up in (up_k, up_v))
        expanded = (x.transpose(1, 2) for x in (q, torch.cat([k, k_rotary], -1), v))
        right = torch.nn.functional.scaled_dot_product_attention(*expanded, is_causal=True).transpose(1, 2)
        (right_grad,) = torch.autograd.grad(right.square().sum(), cache)

        absorbed = torch.cat([torch.einsum("bshd,hdc->bshc", q[..., :plain], up_k), q[..., plain:]], -1)
        layout, settings = spkit.Padding(seq_len, 4, "zigzag"), {"v_dim": width, "scale": (plain + rotary) ** -0.5}
        problem = spkit.Problem.of(
            Geometry(heads, 1, width + rotary, width), seq_len, 4, dtype="fp64", causal=True, order=layout, latent=True
        )
        for options in [{"strategy": "inner"}, *(cost.options for cost in spkit.layout.cost.candidates(problem))]:
            shards = (layout.shard(x, rank, dim=1) for x in (absorbed, cache))
            with spkit.Meter() as meter:
                out = spkit.attention(*shards, None, causal=True, order=layout, **settings, **options)
            assert meter.bytes_sent == spkit.predict(problem, **options).bytes_by_rank[rank]
            out = torch.einsum("bshc,hdc->bshd", out, up_v)
            close(out, layout.shard(right, rank, dim=1))
            (grad,) = torch.autograd.grad(out.square().sum(), cache)
            close(spkit.all_gather(spkit.reduce_scatter(grad, dim=1), seq_len, dim=1), right_grad)

        new, mine = absorbed[:, -2:, rank : rank + 1], spkit.shard_cache(cache.detach(), rank, 4)
        out = spkit.decode_attention(new, mine, None, cache_lens=[seq_len], **settings)
        close(out[:, :, 0] @ up_v[rank].T, right[:, -2:, rank])

    on(gloo, 4, fn)

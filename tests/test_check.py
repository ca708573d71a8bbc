"""`spkit.check` both ways: every strategy passes, and broken implementations are each caught."""

import os
import sys
from dataclasses import replace
from functools import partial

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention as sdpa

import spkit
from spkit import compat, studies
from spkit.checks.cases import Case, cases
from spkit.lab.reference import AttentionCase


@pytest.mark.parametrize("strategy", ["ulysses", "inner", "gather_kv", "hybrid", "auto"])
def test_every_strategy_passes(ranks, strategy):
    verdict = spkit.check(partial(spkit.attention, strategy=strategy), ranks)
    assert verdict.ok and set(verdict.table.status) == {"ok"}, verdict
    assert strategy != "ulysses" or verdict.bytes_ratio == 1


def textbook_kernel(softmax):
    def kernel(q, k, v, causal):
        q, k, v = (x.repeat_interleave(q.size(2) // x.size(2), 2).transpose(1, 2) for x in (q, k, v))
        scores = q @ k.mT * q.size(-1) ** -0.5
        future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        return (softmax(scores.masked_fill(future & causal, -torch.inf)) @ v).transpose(1, 2)

    return kernel


@pytest.mark.parametrize(
    ("kernel", "dtype", "case"),
    [
        (textbook_kernel(lambda s: s.softmax(-1)), "bfloat16", Case(1, 131, 14, 2)),
        (textbook_kernel(lambda s: (s - s.logsumexp(-1, True)).exp()), "float32", Case(1, 12, 24, 2, values="heads")),
        (lambda q, k, v, causal: spkit.attention(q, k, v), "float64", Case(1, 5, 10, 2, values="heads")),
    ],
)
def test_a_right_kernel_that_rounds_otherwise_is_within_tolerance(kernel, dtype, case):
    problem = replace(case, world_size=3).problem(dtype, None)
    data = AttentionCase(replace(problem, padding=spkit.Padding(case.seq_len, 1)), 0, case.values, any_kernel=True)
    inputs = data.shards(0)
    out = kernel(*inputs, False)
    errors = data.truth(0).judge(out, torch.autograd.grad(out, inputs, data.upstream(0)))
    assert errors.ok and errors.tolerance < 40 * torch.finfo(out.dtype).eps


def plain(q, k, v, causal):
    return sdpa(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal, enable_gqa=True).transpose(1, 2)


def pad_keys(q, k, v, *, seq_len, **rest):
    return spkit.attention(q, k, v, **rest)


def local_only(q, k, v, *, seq_len, group, causal):
    return plain(q, k, v, causal)


def dropped_tail(q, k, v, *, seq_len, group, causal):
    kept = seq_len - seq_len % dist.get_world_size(group)
    return spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal, cu_seqlens=[0, kept, seq_len])


def never_causal(q, k, v, *, causal, **rest):
    return spkit.attention(q, k, v, **rest)


def kv_heads_tiled(q, k, v, **rest):
    return spkit.attention(q, *(x.repeat(1, 1, q.size(2) // x.size(2), 1) for x in (k, v)), **rest)


def batch_mixed(q, k, v, **rest):
    return spkit.attention(q, k, v, **rest).flip(0)


def averaged_gradient(q, k, v, **rest):
    out = spkit.attention(q, k, v, **rest)
    return out.detach() + (out - out.detach()) / dist.get_world_size(rest["group"])


def not_differentiable(q, k, v, **rest):
    return spkit.attention(q, k, v, **rest).detach()


def unscaled(q, k, v, **rest):
    return spkit.attention(q, k, v, scale=1, **rest)


def half_inside(q, k, v, **rest):
    return spkit.attention(q.half(), k.half(), v.half(), **rest).float()


def keys_not_differentiable(q, k, v, **rest):
    return spkit.attention(q, k.detach(), v.detach(), **rest)


def trusts_pad_rows(q, k, v, **rest):
    padding = spkit.Padding(rest["seq_len"], dist.get_world_size(rest["group"]))
    out = spkit.attention(q, k, v, **rest)
    return out + v.detach()[:, padding.real_len(dist.get_rank(rest["group"])) :].sum()


def output_unpadded(q, k, v, **rest):
    padding = spkit.Padding(rest["seq_len"], dist.get_world_size(rest["group"]))
    return spkit.attention(q, k, v, **rest)[:, : padding.real_len(dist.get_rank(rest["group"]))]


def global_rank(q, k, v, **rest):
    return spkit.attention(q, k, v, **rest).roll(dist.get_rank() - dist.get_rank(rest["group"]), 1)


def remembers_heads():
    first = []

    def fn(q, k, v, **rest):
        first.append(q.size(2))
        return spkit.attention(q, k, v, scale=(q.size(3) * first[0] / q.size(2)) ** -0.5, **rest)

    return fn


def waits_without_tokens(q, k, v, **rest):
    if rest["seq_len"] == 1 and dist.get_rank() == 3:
        dist.recv(torch.empty(1), 0)
    return spkit.attention(q, k, v, **rest)


def dies_without_tokens(q, k, v, **rest):
    if dist.get_rank(rest["group"]) >= rest["seq_len"]:
        os._exit(1)
    return spkit.attention(q, k, v, **rest)


def raises_on_one_rank(q, k, v, **rest):
    assert q.size(0) == 1 or dist.get_rank() != 2
    return spkit.attention(q, k, v, **rest)


@pytest.fixture
def named_cases_only(monkeypatch):
    """The grid adds time, and these faults must show without it."""
    module = sys.modules[spkit.check.__module__]
    monkeypatch.setattr(module, "cases", lambda *args: [case for case in cases(*args) if case.name != "grid"])


@pytest.mark.parametrize(
    ("fn", "status", "cause"),
    [
        (pad_keys, "wrong", "pad keys are being attended"),
        (local_only, "wrong", "within its own shard"),
        (dropped_tail, "wrong", "last tokens are dropped"),
        (never_causal, "wrong", "Causal only"),
        (kv_heads_tiled, "wrong", "h // (H / K)"),
        (batch_mixed, "wrong", "B > 1"),
        (averaged_gradient, "wrong", "0.25 times"),
        (not_differentiable, "wrong", "not differentiable"),
        (keys_not_differentiable, "wrong", "not differentiable"),
        (unscaled, "wrong", "1 / sqrt(d)"),
        (half_inside, "wrong", 'dtype="float16"'),
        (trusts_pad_rows, "wrong", "pad rows are not zero"),
        (output_unpadded, "wrong", "keep the shard's length"),
        (global_rank, "wrong", "Only in a subgroup"),
        (remembers_heads(), "wrong", "state from the first call"),
        (waits_without_tokens, "hung", "P does not divide S"),
        (dies_without_tokens, "crashed", "P does not divide S"),
        (raises_on_one_rank, "crashed", "B > 1"),
    ],
)
def test_broken_implementations_are_caught(gloo, named_cases_only, fn, status, cause):
    verdict = spkit.check(fn, gloo, timeout=2 if status == "hung" else 30)
    assert not verdict and any(f.status == status and cause in f.cause for f in verdict.failures), verdict


def test_a_failure_gives_the_smallest_input_and_both_values(gloo, named_cases_only):
    verdict = spkit.check(pad_keys, gloo)
    failure = verdict.failures[0]
    assert (failure.case.seq_len, failure.smallest.seq_len, failure.expected, failure.got) == (3, 1, (1,), (0.25,))
    assert "Expected [1.0], got [0.25]" in verdict._repr_html_()


def test_a_refusal_before_communication_is_no_failure_unless_nothing_runs(gloo, named_cases_only):
    def xtuner(q, k, v, *, seq_len, group, causal):
        with compat.forward_context(group=group, num_tokens=seq_len):
            return compat.sequence_parallel_wrapper(plain)(q, k, v, causal)

    verdict = spkit.check(xtuner, gloo)
    assert verdict.ok and "unsupported" in verdict.headline and "Repeat K" in repr(verdict)
    assert "shows little" not in verdict.headline

    def causal_only(q, k, v, **rest):
        assert rest["causal"] or [][0]
        return spkit.attention(q, k, v, **rest)

    verdict = spkit.check(causal_only, gloo)
    assert verdict.ok and "shows little" in verdict.headline and "more like a bug" in verdict.headline
    verdict = spkit.check(lambda q, k, v: q, gloo)
    assert not verdict.ok and not verdict.failures and "seq_len" in repr(verdict)


def test_inference_code_is_checked_forward_only(gloo, new_run, named_cases_only):
    verdict = spkit.check(not_differentiable, gloo, backward=False)
    assert verdict and "forward only" in verdict.headline and not spkit.check(never_causal, gloo, backward=False)
    (row,) = new_run(seq_lens=5).sweep([studies.attention.method(not_differentiable, backward=False)]).itertuples()
    assert row.status == "ok" and pd.isna(row.grad_error)


def test_slips_in_the_arguments_are_named(gloo, new_run):
    for call, message in [
        (lambda: spkit.check(pad_keys, 4), "must be a spkit.Ranks"),
        (lambda: spkit.check(pad_keys, gloo, timeout=0), "seconds above 0"),
        (lambda: new_run().sweep([pad_keys]), "sweep takes methods"),
        (lambda: studies.attention.methods("ulyses"), "Did you mean 'ulysses'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(spkit.RankError, match="ValueError: group must be a process group"):
        gloo.run(lambda: spkit.attention(*torch.ones(3, 1, 1, 1, 1), group=[0, 1]))
    with pytest.warns(UserWarning, match="do not reach it"):
        spkit.attention(*torch.ones(3, 1, 1, 1, 1), window=2, local_attn=lambda q, k, v: v)


def test_a_chips_limits(gloo, named_cases_only):
    def with_reduce(q, k, v, **rest):
        out = spkit.attention(q, k, v, **rest)
        dist.reduce(torch.ones(1), group_dst=0, group=rest["group"])
        return out

    def widened(*qkv, **rest):
        return spkit.attention(*(x.float() for x in qkv), **rest).bfloat16()

    assert spkit.check(widened, gloo, chip="310p", dtype="bf16").ok
    assert "has no reduce" in spkit.check(with_reduce, gloo, chip="310p").failures[0].message

"""`spkit.check` both ways: right code passes however it rounds, and wrong code is caught and explained."""

import os
import time
from functools import partial

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from support import needs_compile_under_a_mode
from zoo import attention as zoo
from zoo.parts import ring

import spkit
from spkit import compat, studies
from spkit.checks.cases import prefill_cases

DTYPES = ["float64", "float32", "float16", "bfloat16"]


@pytest.mark.parametrize(
    ("strategy", "order"),
    [("ulysses", "contiguous"), ("inner", "contiguous"), ("gather_kv", "zigzag"), ("auto", "contiguous")],
)
def test_every_strategy_passes(ranks, only, whole_zoo, strategy, order):
    if strategy != "ulysses" and not whole_zoo:  # test_attention.py gives each a grid of its own
        only(*{case.name for case in prefill_cases(4, 0) if case.name != "grid" and case.seq_len < 100}, "long, causal")
    verdict = spkit.check(partial(spkit.attention, strategy=strategy), ranks, order=order)
    assert verdict.ok and set(verdict.table.status) == {"ok"} and "no case ran" not in repr(verdict), verdict
    assert verdict.longest > max(2048, 256 * 4) and (strategy != "ulysses" or verdict.bytes_ratio == 1)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=needs_compile_under_a_mode) if name in ("flex_attention", "torch.cond") else name
        for name in zoo.RIGHT
    ],
)
def test_right_code_passes_in_every_dtype(gloo, only, whole_zoo, record_property, name):
    fn, settings = zoo.RIGHT[name]
    compiles = name in ("flex_attention", "torch.cond", "compiled")  # anew for each case, which takes seconds
    if compiles:
        only("dirty pad rows, causal", *(["large scores"] if whole_zoo else []))
    for seed, dtype in enumerate(DTYPES if whole_zoo or not compiles else ["bfloat16"]):
        if not whole_zoo and not compiles:
            only("large scores", ["one token", "packed documents, padded", "dirty pad rows, causal"][min(seed, 2)])
        verdict = spkit.check(fn, gloo, dtype=dtype, seed=seed, **settings)
        record_property(f"{dtype}, seed {seed}", float(verdict.table.excess.max()))
        assert set(verdict.table.status) == {"ok"}, verdict


@pytest.mark.parametrize("name", zoo.WRONG)
def test_wrong_code_is_caught_and_explained(gloo, only, whole_zoo, name):
    wrong = zoo.WRONG[name]
    if not whole_zoo:
        only("plain", wrong.case)
    verdict = spkit.check(wrong.fn, gloo, **wrong.settings)
    if name == "cached in a module":
        gloo.restart()
    (failure,) = (failure for failure in verdict.failures if failure.case.name == wrong.case)
    assert not verdict and failure.status == wrong.status and wrong.cause in failure.cause, verdict
    assert not wrong.place or (failure.smallest.seq_len, failure.row, failure.rank) == wrong.place, verdict
    assert "backward=False" not in repr(verdict)


def test_the_zoo_is_as_large_as_the_docs_say():
    from zoo import modules

    assert (len(zoo.WRONG), len(modules.WRONG), len(zoo.RIGHT), len(modules.RIGHT)) == (41, 18, 12, 6)


@pytest.mark.quick
def test_a_failure_gives_the_smallest_input_and_both_values(gloo, only):
    only("pad keys take no weight")
    verdict = spkit.check(zoo.pad_keys, gloo)
    failure = verdict.failures[0]
    assert (failure.case.seq_len, failure.smallest.seq_len, failure.expected, failure.got) == (3, 1, (1,), (0.25,))
    assert "Expected [1.0], got [0.25]" in verdict._repr_html_() and "row 0 on rank 0" in failure.message


@pytest.mark.quick
def test_one_fault_gets_one_cause(gloo, only):
    only("plain", "fewer K/V heads than ranks", "two heads a rank", "dirty pad rows")
    assert repr(spkit.check(zoo.always_causal, gloo)).count("Likely cause") == 1


def test_what_a_process_remembers_is_not_blamed_on_the_input(gloo, only):
    only("plain", "output keeps its length", "new values in a shape already seen")
    verdict = spkit.check(zoo.WRONG["cached in a module"].fn, gloo)
    gloo.restart()
    assert len(verdict.failures) == 2 and all("state from" in failure.cause for failure in verdict.failures), verdict


def test_a_zigzag_ring_is_billed_for_its_own_bytes(gloo, only):
    only("plain, causal")
    shard_bytes = 2 * 4 * 16 * 4
    assert list(spkit.check(ring(), gloo, order="zigzag").table.bytes_sent) == [4 * 3 * 2 * shard_bytes]


def test_the_verdict_says_what_was_not_tried(gloo, only):
    def windowed(q, k, v, *, window, **rest):
        assert "cu_seqlens" not in rest and "order" not in rest
        return spkit.attention(q, k, v, window=window, **rest)

    only("plain", "a window", "a scale", "packed documents")
    verdict = spkit.check(windowed, gloo)
    assert verdict and list(verdict.table.case) == ["plain", "a window"]
    assert "Not tried: lengths above 24; more than" in repr(verdict)
    assert "Never tried: forward under no_grad; inputs that need no gradient; a strided gradient" in repr(verdict)
    assert "a gradient of a gradient; shards that are strided" in repr(verdict)
    assert "cu_seqlens, scale, which the function does not name;" in repr(verdict)


def test_a_keyword_that_partial_has_fixed_is_not_overruled(gloo, only):
    only("plain, causal")
    assert not spkit.check(partial(spkit.attention, order="zigzag"), gloo)


def test_one_hang_makes_no_others(gloo, only):
    def slow_to_start(q, k, v, **rest):
        if not os.environ.get("HAS_STARTED"):
            os.environ["HAS_STARTED"] = "1"
            time.sleep(3)
        time.sleep(60 if q.size(0) > 1 else 0)
        return spkit.attention(q, k, v, **rest)

    only("plain", "a batch", "narrow values", "a subgroup")
    assert list(spkit.check(slow_to_start, gloo, timeout=2).table.status) == ["ok", "hung", "ok", "ok"]


def test_cases_like_those_that_hung_are_left_out_in_the_end(gloo, only, monkeypatch):
    monkeypatch.setattr("spkit.checks.runner._HANGS_S", 0)
    only("plain", "plain, causal", "two heads a rank", "a scale, causal")

    def hangs_if_causal(q, k, v, *, scale=None, **rest):
        time.sleep(60 if rest["causal"] else 0)
        return spkit.attention(q, k, v, scale=scale, **rest)

    verdict = spkit.check(hangs_if_causal, gloo, timeout=1)
    assert list(verdict.table.status) == ["ok", "hung", "ok"] and "1 case like those that hung" in verdict.not_tried


@pytest.mark.quick
def test_a_refusal_before_communication_is_no_failure_unless_nothing_runs(gloo, only):
    def xtuner(q, k, v, *, seq_len, group, causal):
        with compat.forward_context(group=group, num_tokens=seq_len):
            return compat.sequence_parallel_wrapper(zoo.plain)(q, k, v, causal)

    only("plain", "plain, causal", "the tail is kept", "grouped heads", "a batch")
    verdict = spkit.check(xtuner, gloo)
    assert verdict.ok and "unsupported" in verdict.headline and "Repeat K" in repr(verdict)
    assert "shows little" not in verdict.headline

    def causal_only(q, k, v, **rest):
        assert rest["causal"] or [][0]
        return spkit.attention(q, k, v, **rest)

    verdict = spkit.check(causal_only, gloo)
    assert (
        verdict.ok and "not causal, with which no case ran" in repr(verdict) and "more like a bug" in verdict.headline
    )
    verdict = spkit.check(lambda q, k, v: q, gloo)
    assert not verdict.ok and not verdict.failures and "seq_len" in repr(verdict)


def test_a_refusal_after_uneven_sends_or_from_a_slow_rank_is_still_a_refusal(gloo, only):
    def fn(q, k, v, **rest):
        if q.size(0) > 1:
            time.sleep(2.5 if dist.get_rank() == 0 else 0)
            raise ValueError("no batches")
        if dist.get_rank() < 2:
            dist.send(torch.ones(1), 0) if dist.get_rank() else dist.recv(torch.ones(1), 1)
        return spkit.attention(q, k, v, **rest)

    only("plain", "a batch", "narrow values")
    gloo.run(int)
    starts = gloo.starts
    assert list(spkit.check(fn, gloo).table.status) == ["ok", "unsupported", "ok"] and gloo.starts == starts


def test_inference_code_is_checked_forward_only(gloo, new_run, only):
    only("plain, causal")
    verdict = spkit.check(zoo.not_differentiable, gloo, backward=False)
    assert verdict and "forward only" in verdict.headline and not spkit.check(zoo.never_causal, gloo, backward=False)
    (row,) = new_run(seq_lens=5).sweep([studies.attention.method(zoo.not_differentiable, backward=False)]).itertuples()
    assert row.status == "ok" and pd.isna(row.grad_error)


def test_a_method_takes_an_order(gloo, new_run):
    table = new_run(on=gloo, causal=True, dtype="bf16").sweep([studies.attention.method(ring(), order="zigzag")])
    assert set(table.status) == {"ok"} and set(table.order) == {"zigzag"}


def test_slips_in_the_arguments_are_named(gloo, new_run):
    for call, message in [
        (lambda: spkit.check(zoo.pad_keys, 4), "must be a spkit.Ranks"),
        (lambda: spkit.check(None, gloo), "Pass a function"),
        (lambda: spkit.check(zoo.pad_keys, gloo, timeout=0), "seconds above 0"),
        (lambda: spkit.check(zoo.pad_keys, gloo, order="zigzig"), "Did you mean 'zigzag'"),
        (lambda: new_run().sweep([zoo.pad_keys]), "sweep takes methods"),
        (lambda: studies.attention.methods("ulyses"), "Did you mean 'ulysses'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(spkit.RankError, match="ValueError: group must be a process group"):
        gloo.run(lambda: spkit.attention(*torch.ones(3, 1, 1, 1, 1), group=[0, 1]))
    with pytest.warns(UserWarning, match="do not reach it"):
        spkit.attention(*torch.ones(3, 1, 1, 1, 1), window=2, local_attn=lambda q, k, v: v)


def test_a_chips_limits(gloo, only):
    def with_reduce(q, k, v, **rest):
        out = spkit.attention(q, k, v, **rest)
        dist.reduce(torch.ones(1), group_dst=0, group=rest["group"])
        return out

    def widened(*qkv, **rest):
        return spkit.attention(*(x.float() for x in qkv), **rest).bfloat16()

    only("plain", "the tail is kept", "a subgroup")
    assert spkit.check(widened, gloo, chip="310p", dtype="bf16").ok
    assert "has no reduce" in spkit.check(with_reduce, gloo, chip="310p").failures[0].message

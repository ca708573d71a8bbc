"""The cases of `spkit.check`, and its causes."""

import sys
from functools import partial
from itertools import pairwise
from types import ModuleType

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.nn.functional import all_gather
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard
from zoo.decode import decode

import spkit
from spkit.checks.cases import decode_cases, prefill_cases
from spkit.errors import UnsupportedCollective
from verdicts.toys import (
    check,
    overwrite,
    release,
    spoiled_in_backward,
)


def test_what_a_function_leaves_beside_right_values_is_named(gloo2, only):
    def fn(q, k, v, *, seq_len, group, causal):
        is_padding = spkit.Padding(seq_len, 2).is_padding(dist.get_rank(group))
        q.register_hook(lambda grad: grad.masked_fill(is_padding[:, None, None], torch.nan))
        return spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal).double()

    def step(q, k, v, **rest):
        return spkit.decode_attention(q, k.mul_(q.size(-1) ** -0.5), v, scale=1.0, **rest)

    only("plain", "the tail is kept")
    verdict = spkit.check(fn, gloo2)
    assert verdict.headline.startswith("Passed, but not all that came back could be judged")
    assert "the gradient of q in pad rows" in str(verdict) and "the dtype of the output" in str(verdict)
    assert spkit.check(step, gloo2, phase="decode").not_judged == ["what it writes to k"]


def test_an_option_is_crossed_with_the_others(gloo2, only):
    def fn(q, k, v, *, window=None, scale=None, **rest):
        return spkit.attention(q, k, v, window=window, scale=None if window else scale, **rest)

    only("a window", "a scale", "a window and a scale")
    assert [failure.case.name for failure in spkit.check(fn, gloo2).failures] == ["a window and a scale"]


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize(
    ("setting", "new"),
    [("seq_len", "a new length"), ("causal", "a new mask"), ("cu_seqlens", "new documents"), ("window", "a new window"),
     ("scale", "a new scale")],
)  # fmt: skip
def test_a_setting_that_is_kept_by_shape_is_caught(gloo2, only, setting, new, is_global):
    own = {}

    def fn(q, k, v, *, seq_len, group, causal, cu_seqlens=None, window=None, scale=None):
        kept = vars(sys.modules.setdefault(setting, ModuleType(setting))) if is_global else own
        given = {"seq_len": seq_len, "causal": causal, "cu_seqlens": cu_seqlens, "window": window, "scale": scale}
        given[setting] = kept.setdefault(q.shape, given[setting])
        return spkit.attention(q, k, v, group=group, **given)

    only(f"{new} in a shape already seen")
    (failure,) = spkit.check(fn, gloo2).failures
    assert "state from the first call is being reused" in failure.cause


def test_a_decode_step_must_leave_nothing_to_the_next(gloo2):
    kept = {}

    def stale(q, k, v, *, cache_lens, **rest):
        return spkit.decode_attention(q, k, v, cache_lens=kept.setdefault(k.shape, cache_lens), **rest)

    def clearing(q, k, v, *, cache_lens, **rest):
        out = spkit.decode_attention(q, k, v, cache_lens=cache_lens, **rest)
        cache_lens.clear()
        return out

    (failure,) = spkit.check(stale, gloo2, phase="decode").failures
    assert failure.case.name == "the next step" and "state from the first call" in failure.cause
    assert spkit.check(clearing, gloo2, phase="decode").not_judged == ["what it writes to cache_lens"]


@pytest.mark.parametrize("write", [torch.Tensor.zero_, overwrite, release])
def test_a_write_to_the_gradient_from_above_is_named(gloo2, only, write):
    def after_use(grad):
        kept = grad.clone()
        write(grad)
        return kept

    def overwriting(x, **_):
        x.register_hook(after_use)
        return x

    def fn(q, k, v, **rest):
        return overwriting(spkit.attention(q, k, v, **rest))

    only("plain")
    for verdict in (spkit.check(fn, gloo2), check(gloo2, torch.clone, overwriting)):
        assert verdict and "writes to the gradient from above" in verdict.not_judged[0]


def test_the_sizes_and_scores_that_no_case_has_are_named(gloo2, only):
    only("plain")
    words = "; ".join(spkit.check(spkit.attention, gloo2).not_tried)
    assert "head sizes other than 16, and dv above d" in words
    assert "a window as wide as the sequence" in words and "all far below 0" in words


def test_a_window_must_not_reach_pad_keys(gloo2, only):
    def fn(q, k, v, *, seq_len, window=None, **rest):
        return spkit.attention(q, k, v, seq_len=2 * q.size(1) if window else seq_len, window=window, **rest)

    only("a window", "a window wider than a shard, padded", "a window, padded")
    assert [failure.case.name for failure in spkit.check(fn, gloo2).failures] == ["a window, padded"]


def test_gradients_that_a_study_leaves_unjudged_are_named(gloo2, new_run):
    def method(name, gradient):
        x = torch.ones(3)
        return spkit.Method(
            name, lambda *_: spkit.Trial(x.clone, spkit.judge(torch.clone, x), lambda out: gradient * x)
        )

    def unsupported(point, group):
        raise UnsupportedCollective("The chip has none.")

    methods = [method("finite", 1), method("not", torch.nan), spkit.Method("refused", unsupported)]
    table = new_run(on=gloo2, world_size=2, seq_lens=3).sweep(methods)
    assert list(table.status) == ["ok", "wrong", "unsupported"] and "Not judged: the gradients" in table.caveat[0]


def test_parameters_that_no_case_sets_are_named(gloo2, only, few_cases):
    def fn(q, k, v, *, sinks=None, **rest):
        return spkit.attention(q, k, v, **rest)

    only("plain")
    assert "the function's sinks, which no case sets" in spkit.check(fn, gloo2).not_tried
    assert "requests with unequal numbers of new tokens" in spkit.check(decode, gloo2, phase="decode").not_tried


def test_backward_must_survive_the_next_layers_forward(gloo2, only):
    class Stashing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            sys.modules.setdefault("stash", ModuleType("stash")).x = x.detach()
            return x.square() / x

        @staticmethod
        def backward(ctx, grad):
            return grad * sys.modules["stash"].x / ctx.x

    def fn(q, k, v, **rest):
        same_q = Stashing.apply(q)
        same_q.grad_fn.x = q.detach()
        return spkit.attention(same_q, k, v, **rest)

    only("plain", "new values in a shape already seen")
    assert list(spkit.check(fn, gloo2).table.status) == ["ok", "wrong"]


def test_a_fault_of_one_dtype_is_said_to_be(gloo2, only):
    def fn(q, k, v, **rest):
        q.to(torch.float32).mul_(2)  # an alias in float32, and a copy in half precision
        return spkit.attention(q, k, v, **rest)

    only("plain")
    assert spkit.check(fn, gloo2).failures[0].cause.startswith("It passes in float16")


def test_a_failure_that_does_not_come_again_gets_no_cause(gloo2, only):
    def fn(q, k, v, **rest):
        seen = sys.modules.setdefault("seen", ModuleType("seen")).__dict__.setdefault("values", float(v.sum()))
        return spkit.attention(q, k, v, **rest) + (seen == float(v.sum()))

    only("a batch")
    assert "It passes with other random values" in spkit.check(fn, gloo2).failures[0].cause


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("option", ["packed", "window", "scale"])
def test_each_option_meets_every_pair_of_heads_mask_and_padding(ranks, option):
    def traits(case):
        heads = case.heads > case.kv_heads, case.kv_heads == 1, case.kv_heads % ranks > 0
        return {("heads", heads), ("causal", case.causal), ("padded", case.padded)}

    met = [traits(case) for case in prefill_cases(ranks, 0) if getattr(case, option) and not case.subgroup]
    every = set().union(*met)
    assert len(every) == 4 + 2 + 2
    assert all(any({a, b} <= each for each in met) for a in every for b in every if a[0] != b[0])


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_documents_and_windows_meet_the_edges_of_shards(ranks):
    cases = prefill_cases(ranks, 0)
    for causal in (False, True):
        its = [case for case in cases if case.causal == causal]
        assert any(case.padding.shard_len in case.cu_seqlens for case in its if case.packed)
        assert any(case.window > (ranks - 1) * case.padding.shard_len for case in its if case.window)


def test_peers_that_are_found_by_adding_fail_in_a_group_of_every_other_rank(ranks, only):
    def fn(q, k, v, *, group, **rest):
        first = dist.get_rank() - dist.get_rank(group)
        peers = dist.get_process_group_ranks(group or dist.group.WORLD)
        return spkit.attention(q, k, v, group=group, **rest) + (peers[-1] != first + len(peers) - 1)

    only("a subgroup", "every other rank")
    [failure] = spkit.check(fn, ranks).failures
    assert failure.cause.startswith("Only where the group's ranks are not adjacent")


def test_attention_may_use_a_reentrant_checkpoint(gloo2, only):
    def fn(q, k, v, **rest):
        return torch.utils.checkpoint.checkpoint(partial(spkit.attention, **rest), q, k, v, use_reentrant=True)

    only("plain", "new values in a shape already seen")
    assert spkit.check(fn, gloo2)


@pytest.mark.parametrize(("dtype", "buffer"), [("float32", torch.bfloat16), ("float64", torch.float32)])
def test_a_narrow_buffer_for_the_gradient_from_above_is_caught(gloo2, dtype, buffer):
    def narrow(y, layout, rank):
        y.register_hook(lambda grad: grad.to(buffer).to(grad.dtype))
        return y

    assert check(gloo2, torch.clone, dtype=dtype)
    assert not check(gloo2, torch.clone, narrow, dtype=dtype)


def test_a_pack_of_one_document_has_its_bounds(gloo2, only):
    def with_a_shortcut(q, k, v, *, causal, cu_seqlens, **rest):
        return spkit.attention(q, k, v, causal=causal and len(cu_seqlens) > 2, cu_seqlens=cu_seqlens, **rest)

    only("packed documents, causal", "one document")
    assert list(spkit.check(with_a_shortcut, gloo2).cases.status) == ["ok", "wrong"]


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
@pytest.mark.parametrize("causal", [False, True])
def test_some_pack_has_a_document_from_the_first_rank_to_the_last(ranks, causal):
    packs = [case for case in prefill_cases(ranks, 0) if case.causal == causal and len(case.cu_seqlens or []) > 2]
    holders = {
        (case.padding.holder(start)[0], case.padding.holder(stop - 1)[0])
        for case in packs
        for start, stop in pairwise(case.cu_seqlens)
    }
    assert (0, ranks - 1) in holders


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_the_cases_pair_the_difficulties_that_select_a_kernel(ranks):
    cases = prefill_cases(ranks, 0)
    for option in ("packed", "window", "scale"):
        assert any(getattr(case, option) and case.heads % ranks for case in cases)
    assert any(case.window and case.seq_len > 1024 for case in decode_cases(ranks))
    assert any(case.narrow_v and case.padded for case in cases)
    assert any(case.seq_len > 1024 and case.kv_heads < case.heads for case in cases)


def test_a_fault_of_any_longer_shard_is_not_blamed_on_a_subgroup(gloo3, only):
    def right_for_one_row(q, k, v, *, seq_len, group, causal):
        out = spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal)
        return out if q.size(1) == 1 else 2 * out

    only("a subgroup, padded")
    (failure,) = spkit.check(right_for_one_row, gloo3, backward=False).failures
    assert "subgroup" not in failure.cause


def test_no_difficulty_is_blamed_that_the_smallest_input_lacks(gloo2, only):
    def wrong_in_two_ways(q, k, v, *, seq_len, group, causal):
        out = spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal)
        return 2 * out if q.size(0) > 1 or q.size(1) == 1 else out

    only("a batch")
    (failure,) = spkit.check(wrong_in_two_ways, gloo2, backward=False).failures
    assert failure.smallest.batch == 1 and "B > 1" not in failure.cause


@pytest.mark.parametrize("spoil", [release, overwrite])
def test_attention_may_reuse_the_memory_of_its_arguments_and_its_output(gloo2, spoil):
    def attention(q, k, v, *, seq_len, group, causal):
        out = spkit.attention(q.clone(), k, v, seq_len=seq_len, group=group, causal=causal)
        spoil(q)
        return spoiled_in_backward(out, spoil)

    verdict = spkit.check(attention, gloo2, where=lambda case: case.seq_len == 8)
    assert verdict and "writes to q" in str(verdict) and "later call writes to the output" in str(verdict)


def test_attention_that_returns_float8_is_wrong(gloo2):
    def attention(q, k, v, *, seq_len, group, causal):
        return spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal).to(torch.float8_e4m3fn)

    verdict = spkit.check(attention, gloo2, where=lambda case: case.seq_len == 8)
    assert {failure.status for failure in verdict.failures} == {"wrong"}


def test_a_fault_at_a_subgroups_head_size_is_not_put_down_to_the_subgroup(gloo):
    def attention(q, k, v, *, seq_len, group, causal):
        padded_size = 1 << (q.size(-1) - 1).bit_length()
        return spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal, scale=padded_size**-0.5)

    verdict = spkit.check(attention, gloo, where=lambda case: case.seq_len < 20)
    assert verdict.failures and all("no power of two" in failure.cause for failure in verdict.failures)
    assert all("d=48" in str(failure.smallest) for failure in verdict.failures)


@pytest.mark.parametrize("order", ["whole", "contiguous"])
def test_attention_may_return_a_dtensor(gloo2, order):
    def attention(q, k, v, *, seq_len, group, causal):
        if order == "whole":
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)
        else:
            out = spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal)
        placement = Replicate() if order == "whole" else Shard(1)
        return DTensor.from_local(out, DeviceMesh.from_group(group, "cpu"), [placement], run_check=False)

    verdict = spkit.check(attention, gloo2, order=order, where=lambda case: case.seq_len == 4 and case.heads == 2)
    assert verdict and any("placements" in words for words in verdict.not_judged) == (order != "whole")


@pytest.mark.parametrize("kind", [torch.Tensor.to_sparse, lambda x: x.to("meta"), lambda x: x.to(torch.uint32)])
def test_attention_that_returns_an_odd_tensor_gets_a_verdict(gloo2, kind):
    def attention(q, k, v, *, seq_len, group, causal):
        return kind(q.abs())

    verdict = spkit.check(attention, gloo2, backward=False, where=lambda case: case.seq_len == 4 and case.heads == 2)
    assert set(verdict.cases.status) == {"wrong"}


@pytest.mark.quick
@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
def test_the_longest_document_or_request_comes_first_last_and_between(ranks):
    """Or a max_seqlen that leaves one of them out would pass."""
    documents = [np.diff(case.cu_seqlens) for case in prefill_cases(ranks, 0) if case.packed and not case.subgroup]
    for batches in (documents, [np.array(case.cache_lens) for case in decode_cases(ranks)]):
        uneven = [lengths for lengths in batches if len(lengths) > 1 and (lengths == lengths.max()).sum() == 1]
        places = {(lengths.argmax() > 0, lengths.argmax() < len(lengths) - 1) for lengths in uneven}
        assert len(places) == 3


def test_causes_allow_for_state_that_backward_keeps(gloo2):
    def accumulating(q, k, v, *, seq_len, group, causal):
        kept = vars(sys.modules.setdefault("kept_gradients", ModuleType("kept_gradients")))
        k = k.clone()
        k.register_hook(lambda dk: kept.setdefault(f"{dk.shape} {dk.dtype}", torch.zeros_like(dk)).add_(dk).clone())
        return spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal)

    gloo2.restart()
    verdict = spkit.check(accumulating, gloo2, where=lambda case: case.seq_len in (4, 8) and case.world_size == 2)
    causes = [failure.cause for failure in verdict.failures if failure.cause]
    assert causes and all("state" in cause for cause in causes)


def test_a_gradient_that_is_left_on_another_rank_is_not_called_absent(gloo2, only):
    def fn(q, k, v, *, seq_len, group, causal):
        v = v.clone()
        v.register_hook(lambda dv: all_gather(dv.contiguous(), group)[1 - dist.get_rank(group)])
        return spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal)

    only("the tail is kept")
    (failure,) = spkit.check(fn, gloo2).failures
    assert "on another rank" in failure.cause and "It is not differentiable" not in failure.cause


@pytest.mark.parametrize(("factor", "is_of_ranks"), [(2, True), (0.5, True), (-1, False)])
def test_only_a_factor_of_p_is_put_down_to_how_the_losses_add_up(gloo2, only, factor, is_of_ranks):
    def scaled(q, k, v, *, seq_len, group, causal):
        k = k.detach() + factor * (k - k.detach())
        return spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal)

    only("plain")
    cause = spkit.check(scaled, gloo2).failures[0].cause
    assert f"that of k is {factor} times" in cause and ("losses add up" in cause) == is_of_ranks


def test_an_error_that_only_a_small_row_shows_may_be_rounding(gloo2, only):
    def blurred(by):
        def fn(q, k, v, *, seq_len, group, causal):
            k = k.view_as(k)
            k.register_hook(lambda grad: grad + by)
            return spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal)

        return spkit.check(fn, gloo2)

    only("long, padded and causal")
    assert "See whether it is rounding" in blurred(1e-6).failures[0].cause
    assert "rounding" not in blurred(1e-2).failures[0].cause


@pytest.mark.parametrize("settings", [{}, {"backward": False}, {"phase": "decode"}])
@pytest.mark.parametrize("is_reused", [True, False])
def test_an_output_in_a_buffer_that_the_next_call_overwrites_is_named(gloo2, only, settings, is_reused):
    buffers = {}

    def landed(out):
        if is_reused:
            out = out.clone()
            out.data = buffers.setdefault(out.shape, torch.zeros_like(out)).copy_(out.detach())
        return out

    def prefill(q, k, v, *, seq_len, group, causal):
        return landed(spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal))

    def step(q, k, v, *, cache_lens, group, interleave):
        return landed(spkit.decode_attention(q, k, v, cache_lens=cache_lens, group=group, interleave=interleave))

    only("new values in a shape already seen")
    verdict = spkit.check(step if "phase" in settings else prefill, gloo2, **settings)
    assert verdict and ("an output after the next call, which overwrites it" in verdict.not_judged) == is_reused


def test_an_output_that_one_rank_does_not_cast_back_is_named_in_every_phase(gloo2, only):
    def widened(out):
        return out.double() if dist.get_rank() else out

    def prefill(q, k, v, **rest):
        return widened(spkit.attention(q, k, v, **rest))

    def whole(q, k, v, *, seq_len, group, causal):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return widened(F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2))

    def step(q, k, v, **rest):
        return widened(spkit.decode_attention(q, k, v, **rest))

    only("plain")
    named = ["the dtype of the output, which is torch.float64 on the ranks and torch.float32 unsharded"]
    for fn, settings in [(prefill, {}), (whole, {"order": "whole"}), (step, {"phase": "decode"})]:
        verdict = spkit.check(fn, gloo2, **settings)
        assert verdict and verdict.not_judged == named


def test_a_window_within_documents_reaches_past_the_next_rank(gloo3, only):
    def fn(q, k, v, *, cu_seqlens=None, window=None, **rest):
        window = min(window, q.size(1) + 1) if window and cu_seqlens else window
        return spkit.attention(q, k, v, cu_seqlens=cu_seqlens, window=window, **rest)

    wide = "a wide window in a document over all ranks"
    only("a window within documents", wide, f"{wide}, causal")
    assert [failure.case.name for failure in spkit.check(fn, gloo3).failures] == [wide, f"{wide}, causal"]


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_one_rank_may_hold_far_more_than_its_share_of_a_decode_window(ranks):
    def most_on_a_rank(case):
        return np.bincount(np.arange(case.seq_len)[-case.window :] // case.interleave % ranks).max()

    cases = [case for case in decode_cases(ranks) if case.window and case.interleave >= 16]
    assert len(cases) == 2 and all(most_on_a_rank(case) > 0.8 * case.window for case in cases)

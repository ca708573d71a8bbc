"""Upstream's interfaces, with a test for each fault that spkit corrects."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support import SUBGROUP, draw, exactly, on, refused
from torch._subclasses import FakeTensorMode
from torch.nn.functional import scaled_dot_product_attention as sdpa

import spkit
from spkit import Geometry, Padding, Problem, compat
from spkit.compat import post_process_for_sequence_parallel_attn as post_process
from spkit.compat import pre_process_for_sequence_parallel_attn as pre_process
from spkit.compat.context import current
from spkit.oracle.attention_case import AttentionCase

pytestmark = pytest.mark.quick
PREFILL = SimpleNamespace(is_only_prefill=True)
SHAPES = [(1, 2), (2, 2), (3,), (4, 2), (7, 2, 3)]


def flashcomm(group, tokens, enabled=True):
    return compat.forward_context(group=group, num_tokens=tokens, flashcomm_v1_enabled=enabled, attn_metadata=PREFILL)


@pytest.mark.parametrize("shape", SHAPES)
def test_all_three_interfaces_agree_in_any_number_of_dimensions(ranks, shape):
    def fn(rank, group):
        x, total = draw(*shape, seed=rank), sum(draw(*shape, seed=r) for r in range(3))
        padding = Padding(len(x), 3)
        mine, summed = padding.shard(x, rank), padding.shard(total, rank)
        with flashcomm(group, len(x)):
            step = compat.init_metadata_for_sp(x, True)
            for reduce in (compat.maybe_pad_and_reduce, compat.sp_reduce_scatter, step.padding_aligned_reduce_scatter):
                exactly(reduce(x), summed)
            for cut in (compat.sp_shard, step.padding_slice, step.padding_aligned_scatter):
                exactly(cut(x), mine)
            exactly(compat.maybe_chunk_residual(summed, x), mine)
            exactly(compat.maybe_chunk_residual(summed, mine), mine)  # not cut again
            exactly(compat.maybe_all_gather_and_maybe_unpad(summed, True), total)
            exactly(compat.maybe_all_gather_and_maybe_unpad(summed, False), summed)
            exactly(step.allgather_unpadding_aligned(summed), total)
            exactly(compat.sp_all_gather(summed), padding.pad(total))
            exactly(compat.sp_padding_mask(None, x), padding.is_padding(rank))
            exactly(step.mc2_mask, ~padding.is_padding())
            assert step.mc2_mask.device == x.device
        with flashcomm(group, len(x), enabled=False):
            exactly(compat.maybe_pad_and_reduce(x), total)
            assert (
                compat.maybe_chunk_residual(x, total) is total and compat.maybe_all_gather_and_maybe_unpad(x, True) is x
            )

    on(ranks, SUBGROUP, fn)


def test_the_operators_pass_opcheck_and_trace_the_right_shapes(ranks):
    def fn(rank, group):
        ops, whole, shard = torch.ops.spkit, draw(5, 2, 3).requires_grad_(), draw(3, 2, 3).requires_grad_()
        torch.library.opcheck(ops.maybe_chunk_residual.default, (whole, rank, 2))
        torch.library.opcheck(ops.maybe_all_gather_and_maybe_unpad.default, (shard, 5, 2, group.group_name))
        for enabled in (True, False):
            torch.library.opcheck(ops.maybe_pad_and_reduce.default, (whole, enabled, 2, group.group_name))
        with flashcomm(group, 5), FakeTensorMode():
            reduced = compat.maybe_pad_and_reduce(torch.empty(5, 2))
            assert reduced.shape == compat.maybe_chunk_residual(reduced, torch.empty(5, 2)).shape == (3, 2)
            assert compat.maybe_all_gather_and_maybe_unpad(reduced, True).shape == (5, 2)

    on(ranks, 2, fn)


def test_a_row_count_that_fits_nothing_is_refused(ranks):
    def fn(rank, group):
        x = draw(5, 2)
        with flashcomm(group, 7):
            step = compat.init_metadata_for_sp(draw(7), True)
            for call in (
                *(compat.maybe_pad_and_reduce, compat.sp_shard, compat.sp_reduce_scatter, compat.sp_all_gather),
                *(step.padding_aligned_reduce_scatter, step.allgather_unpadding_aligned, step.padding_slice),
                lambda x: compat.maybe_chunk_residual(draw(2, 2), x),
                lambda x: compat.maybe_all_gather_and_maybe_unpad(x, True),
                lambda x: compat.sp_padding_mask(None, x),
                lambda x: pre_process(*[x.view(1, 5, 1, 2).expand(1, 5, 4, 2)] * 3),
            ):
                refused(lambda call=call: call(x), "5 rows.*7 tokens.*2 rows")
        with flashcomm(group, 7, enabled=False):
            refused(lambda: compat.maybe_pad_and_reduce(x), "5 rows.*7 tokens.*2 rows")

    on(ranks, 4, fn)


def test_the_context_nests_and_restores():
    with compat.forward_context(num_tokens=5, flashcomm_v1_enabled=True):
        with pytest.raises(KeyError), compat.forward_context(num_tokens=9):
            assert (current().num_tokens, current().flashcomm_v1_enabled) == (9, False)
            raise KeyError
        assert (current().num_tokens, current().flashcomm_v1_enabled) == (5, True)
    assert current().num_tokens is None
    with pytest.raises(ValueError, match="num_tokens"), compat.forward_context(flashcomm_v1_enabled=True):
        pass


def test_rows_that_were_padding_already(ranks):
    def fn(rank, group):
        return compat.sp_padding_mask(torch.arange(5) == 1, draw(5, 2)).tolist()

    assert on(ranks, 4, fn) == [[False, True], [False, False], [False, True], [True, True]]


def test_the_device_communicator_is_offered_the_padded_tensor(ranks):
    def fn(rank, group):
        custom = SimpleNamespace(custom_reduce_scatter=lambda x: x.new_tensor(len(x)), custom_all_gather=lambda x: None)
        with compat.forward_context(device_communicator=custom):
            assert compat.sp_reduce_scatter(draw(5)) == 8 and len(compat.sp_all_gather(draw(2))) == 8
        with compat.forward_context(device_communicator=object()):
            assert len(compat.sp_reduce_scatter(draw(5))) == 2

    on(ranks, 4, fn)


def test_when_metadata_is_active(ranks):
    def fn(rank, group):
        def made(step, tokens=5, enabled=True):
            with compat.forward_context(attn_metadata=step):
                return compat.init_metadata_for_sp(draw(tokens), enabled)

        step = made(SimpleNamespace(num_prefills=1))
        assert (step.padding_flag, step.lengths_sum_padding, step.lengths_sum_unpadding, step.pad_size) == (
            True,
            8,
            5,
            3,
        )
        assert (step.tp_size, step.tp_rank_in_group, step.slice_size) == (4, rank, 2)
        assert made(PREFILL, 8).not_dummy_and_is_prefill and not made(PREFILL, 8).padding_flag
        for idle in (made(None), made(PREFILL, enabled=False), made(SimpleNamespace(num_prefills=0))):
            assert not idle.not_dummy_and_is_prefill
        refused(lambda: compat.MetadataForPadding(True, 8, 5, 2, True), r"\(True, 8, 3\), not \(True, 8, 2\)")
        refused(lambda: idle.padding_slice(draw(5)), "knows no length")
        refused(lambda: idle.padding_aligned_reduce_scatter(draw(5)), "does not pad")
        exactly(idle.allgather_unpadding_aligned(idle.padding_aligned_reduce_scatter(draw(8))), 4 * draw(8))
        experts = step.padding_slice(torch.arange(5) % 4)[step.mc2_mask.cpu().chunk(4)[rank]]
        return len(idle.padding_aligned_scatter(draw(5))), experts.bincount(minlength=4)

    pieces, loads = zip(*on(ranks, 4, fn))
    assert pieces == (2, 1, 1, 1) and sum(loads).tolist() == [2, 1, 1, 1]


@compat.sequence_parallel_wrapper
def wrapped(q, k, v, causal):
    return sdpa(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal).transpose(1, 2)


def test_the_wrapper_over_several_head_counts_with_pad_keys(ranks):
    def fn(rank, group):
        for heads in (6, 4, 7):
            case = AttentionCase(Problem.of(Geometry(heads, heads, 8, 8), 7, 4, batch=2))
            inputs = case.shards(rank)
            with compat.forward_context(num_tokens=7):
                out = wrapped(*inputs, causal=False)
            assert case.judge(out, torch.autograd.grad(out, inputs, case.upstream(rank)), group).ok
        with spkit.Meter() as meter:
            wrapped(*inputs, True, training=False)
        assert not meter.calls

    on(ranks, 4, fn)


def test_inner_sp_has_xtuners_layout_and_gradients(ranks):
    def fn(rank, group):
        whole, upstream = draw(2, 8, 6, 4), draw(2, 8, 6, 4, seed=1)
        shard, heads = whole.chunk(4, 1)[rank].clone().requires_grad_(), slice(rank // 2 * 3, rank // 2 * 3 + 3)
        q, _, _ = pre_process(shard, shard, shard)
        exactly(q, whole[:, :, heads])
        exactly(torch.autograd.grad(q, shard, upstream[:, :, heads])[0], upstream.chunk(4, 1)[rank])  # not doubled
        exactly(post_process(q), shard)
        pre_process(*[draw(1, 2, 12, 4)] * 3)  # also three heads a rank
        exactly(post_process(q, num_heads=6), shard)
        assert post_process(q).size(2) == 12

    on(ranks, 4, fn)


def test_other_dimensions_and_what_inner_sp_refuses(ranks):
    def fn(rank, group):
        size, whole = dist.get_world_size(group), draw(2, 6, 9, 4)
        with compat.forward_context(group=group):
            shard = whole.chunk(size, 2)[rank]
            q, _, _ = pre_process(shard, shard, shard, scatter_dim=1, gather_dim=2)
            exactly(q, whole.chunk(size, 1)[rank])
            exactly(post_process(q, scatter_dim=2, gather_dim=1), shard)
            x = draw(2, 4, 4, 4)
            refused(lambda: pre_process(x, x, x), 'strategy="ulysses"')
            refused(lambda: pre_process(x, x, x, scatter_dim=2, gather_dim=0), "dimension 1")
            refused(lambda: pre_process(x, x, x, scatter_dim=3, gather_dim=1), "dimension 1")
            refused(lambda: pre_process(x, x[:, :, :2], x[:, :, :2]), "Repeat K")

    on(ranks, SUBGROUP, fn)


@pytest.mark.parametrize(("variable", "ports"), [(None, [100, 101]), ("0", [100, 101]), ("7000", [7000, 7001])])
def test_each_data_parallel_group_gets_its_own_port(monkeypatch, variable, ports):
    monkeypatch.delenv("VLLM_DP_MASTER_PORT", raising=False)
    if variable:
        monkeypatch.setenv("VLLM_DP_MASTER_PORT", variable)
    config = compat.ParallelConfig(100)
    assert [config.get_next_dp_init_port(), config.get_next_dp_init_port()] == ports

"""The tolerance: it holds at any length, for every row, and it can fail."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import close, exactly, on, scattered
from torch.utils.flop_counter import FlopCounterMode
from zoo.parts import ring

import spkit
from spkit import Geometry, Problem, studies
from spkit.meter.memory import TensorMemory
from spkit.oracle import blockwise
from spkit.oracle.attention_case import AttentionCase
from spkit.oracle.comparison import OUTPUT, Part
from spkit.oracle.decode_case import DecodeCase
from spkit.oracle.long_attention import _solve_every_row, sampled_rows
from spkit.oracle.reference import Reference, by_definition
from spkit.oracle.tolerance import expect
from spkit.oracle.widening import widened

pytestmark = pytest.mark.quick
ONE_HEAD = Geometry(1, 1, 64, 64)


def spoiled(name, change, **settings):
    def fn(q, k, v, **rest):
        return change(spkit.attention(q, k, v, strategy="gather_kv", **rest), dist.get_rank())

    return studies.attention.method(fn, name, **settings)


def test_small_rows_are_judged_by_their_own_size(new_run):
    halved = spoiled("halved", lambda out, rank: out / 2 if rank == 3 else out, control=True, backward=False)
    (row,) = new_run(model=ONE_HEAD, seq_lens="12k", dtype="bf16", causal=True).sweep([halved]).itertuples()
    assert row.status == "wrong" and row.row_error > 5 * row.row_tolerance
    assert row.max_abs_error < row.tolerance and "token 9216, which is row 0 on rank 3" in row.reason


def test_rows_outside_the_float64_sample_are_judged_forward_and_backward(new_run):
    model = Geometry(4, 2, 16, 16)
    sample = sampled_rows(Problem.of(model, 2048, 4), 0, 2**22)
    token = next(row for row in range(601, 1024, 33) if row not in sample)

    def scaled(x, by=1.001):
        return x * torch.where(torch.arange(512) + 512 * dist.get_rank() == token, by, 1).to(x)[:, None, None]

    def in_backward(x, by=1.001):
        return x.detach() + scaled(x - x.detach(), by)

    def attention(q, k, v, **rest):
        return spkit.attention(q, k, v, strategy="gather_kv", **rest)

    functions = {
        "right": attention,
        "output": lambda *qkv, **rest: scaled(attention(*qkv, **rest)),
        "gradient of q": lambda *qkv, **rest: in_backward(attention(*qkv, **rest)),
        "gradient of k": lambda q, k, v, **rest: attention(q, in_backward(k), v, **rest),
        "gradient of v": lambda q, k, v, **rest: attention(q, k, in_backward(v), **rest),
    }
    methods = [studies.attention.method(fn, name, control=name != "right") for name, fn in functions.items()]
    right, *wrong = new_run(model=model, seq_lens=2048).sweep(methods).itertuples()
    assert right.status == "ok"
    for row in wrong:
        assert row.reason.startswith(f"The {row.method} is off") and f"token {token}," in row.reason


def test_torchs_cpu_kernel_may_sum_its_gradients_in_half_precision():
    case = AttentionCase(Problem.of(ONE_HEAD, 8199, 1, dtype="fp16", causal=True), any_kernel=True)
    inputs = case.shards(0)
    out = spkit.ops.ulysses.ulysses_attention(*inputs, seq_len=8199, causal=True)
    grads = torch.autograd.grad(out, inputs, case.upstream(0))
    assert max(found.excess for found in case.judge(out, grads).comparisons) < 0.7
    assert not case.judge(out, [grads[0], 1.05 * grads[1], grads[2]]).ok


def test_the_inputs_are_the_same_for_every_layout():
    def whole(ranks, order):
        case = AttentionCase(Problem.of(Geometry(2, 1, 8, 4), 301, ranks, batch=2, order=order), seed=3)
        by_rank = ([*case.shards(rank), case.upstream(rank)] for rank in range(ranks))
        return [case.problem.padding.from_rank_order(torch.cat(shards, 1), 1) for shards in zip(*by_rank)]

    for ranks, order in ((3, "contiguous"), (4, "zigzag"), (5, scattered(301, 5))):
        exactly(whole(ranks, order), whole(1, "contiguous"))
    assert torch.cat([x.flatten() for x in whole(1, "contiguous")]).unique().numel() > 0.99 * 301 * 2 * 36


MASKS = [{}, {"causal": True}, {"window": 9}, {"causal": True, "window": 40, "cu_seqlens": [0, 1, 70, 72, 150]}]


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("order", ["zigzag", spkit.Layout([[], [(5, 90)], [(0, 5), (91, 150)], [(90, 91)]])])
def test_the_sharded_oracle_agrees_with_autograd_on_the_whole(gloo, mask, order):
    inputs = AttentionCase(Problem.of(Geometry(6, 2, 8, 4), 150, 4, dtype="fp64", batch=2, order=order, **mask)).inputs

    def fn(rank, group):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(blockwise._SCORES_AT_ONCE, "cpu", 1)
            return _solve_every_row(inputs, group)

    reference, layout = Reference(inputs), inputs.problem.padding
    right, sizes = reference.solve(by_definition, widened), reference.sizes_of_terms()
    for rank, solved in enumerate(on(gloo, 4, fn)):
        tokens = layout.positions(rank)[: layout.real_len(rank)]
        close({part: rows.values for part, rows in solved.items()}, {part: x[tokens] for part, x in right.items()})
        for part, size in sizes.items():
            close(solved[part].terms.sqrt(), size[tokens], rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", ["fp64", "fp32", "fp16", "bf16"])
def test_a_long_sequence_is_judged_where_a_rank_has_no_tokens(gloo, dtype):
    layout = spkit.Layout([[], [(0, 5), (200, 300)], [(5, 200)]])
    case = AttentionCase(
        Problem.of(Geometry(2, 1, 8, 8), 300, 3, dtype=dtype, causal=True, order=layout), most_scores=0
    )

    def fn(rank, group):
        inputs = case.shards(rank)
        out = spkit.attention(*inputs, group=group, causal=True, order=layout)
        grads = torch.autograd.grad(out, inputs, case.upstream(rank))
        found = (
            case.judge(*results, group) for results in ((out, grads), (out, None), (out[:, : 195 - (not rank)], grads))
        )
        return [errors.faults for errors in found]

    shape = "Rank 0 returned [1, 194, 2, 8], and its shard is [1, 195, 2, 8]."
    assert on(gloo, 3, fn) == [[[], ["The output has no gradient."], [shape]]] * 3


def cost_of_answers(ranks, world_size, case):
    """The fullest rank's tensors at their peak, and the arithmetic of all ranks' matmuls."""

    def fn(rank, group):
        with TensorMemory() as memory, FlopCounterMode(display=False) as flops:
            case.trial(None, group)
        return memory.peak_bytes, flops.get_total_flops()

    peaks, flops = zip(*on(ranks, world_size, fn))
    return max(peaks), sum(flops)


def test_a_ranks_cost_follows_its_shard_and_the_visible_pairs(gloo):
    def costs(ranks, shard):
        problem = Problem.of(Geometry(2, 2, 64, 64), ranks * shard, ranks, causal=True, window=16)
        return cost_of_answers(gloo, ranks, AttentionCase(problem, most_scores=0))

    (memory_of_2, work_of_2), (memory_of_4, work_of_4) = costs(2, 1024), costs(4, 1024)
    assert memory_of_4 < 1.1 * memory_of_2 and work_of_4 < 2.2 * work_of_2

    of_2, of_4 = (
        cost_of_answers(gloo, n, DecodeCase(Geometry(4, 2, 64, 64), n, (1024 * n,), tokens=4)) for n in (2, 4)
    )
    assert of_4[0] < 1.1 * of_2[0]


def test_the_sample_takes_in_the_edges_of_shards_documents_and_blocks():
    problem = Problem.of("llama-3.1-70b", 2001, 4, order="zigzag", cu_seqlens=[0, 5, 900, 2001])
    edges = [251, 1757, 2001, 5, 900, 256, 5 + 256, 900 + 256, 251 + 128, 1506 + 128]
    assert {0, *edges, *(edge - 1 for edge in edges)} - {2001} <= set(sampled_rows(problem, 0, 0))


def test_the_sample_does_not_grow_with_the_sequence():
    problem = Problem.of("gpt2", 2**20, 4, cu_seqlens=range(0, 2**20 + 1, 512))
    assert len(sampled_rows(problem, 0, 2**22)) <= 8 + 2 * 2 * 64 + 64


def test_gradients_that_cancel_exactly_need_not_do_so_in_a_ring(gloo, new_run):
    run = new_run(on=gloo, model=Geometry(4, 4, 128, 128), seq_lens=[1, 3, 13], window=1, dtype="fp32, fp64")
    assert set(run.sweep([studies.attention.method(ring())]).status) == {"ok"}


def dot_products(x, y, convert):
    return {OUTPUT: sum((convert(x) * convert(y)).unbind(1))[None]}  # one term at a time, which loses the most


def test_the_float64_tolerance_follows_float64s_own_rounding():
    x, y = torch.randn(2, 64, 256, generator=torch.Generator().manual_seed(0), dtype=torch.float64) / 3
    found = expect(partial(dot_products, x, y), torch.float64, "cpu")[OUTPUT].compare((x * y).sum(1)[None])
    assert 1 / 20 < found.excess < 1 / 2


def test_a_single_number_gets_a_steady_tolerance():
    for seed in range(60):
        x, y = torch.randn(2, 1, 32, generator=torch.Generator().manual_seed(seed))
        expected = expect(partial(dot_products, x, y), torch.float32, "cpu")[OUTPUT]
        assert expected.compare(sum((x * y).flip(1).unbind(1))[None]).ok
        assert not expected.compare((x * y)[:, 1:].sum(1)[None]).ok


@pytest.mark.parametrize(("junk", "ok"), [(1e-8, True), (1e-4, False), (torch.nan, False)])
def test_a_row_whose_right_value_is_zero_has_a_floor(junk, ok):
    x, part = torch.randn(4, 64, generator=torch.Generator().manual_seed(0)), Part("gradient", "x")
    x[2] = 0
    got = x / 3 + torch.tensor([0, 0, junk, 0])[:, None]
    found = expect(lambda convert: {part: convert(x) / 3}, torch.float32, "cpu")[part].compare(got)
    assert found.ok == ok and found.row == (None if ok else 2)

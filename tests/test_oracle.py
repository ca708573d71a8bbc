"""The tolerance: it holds at any length, for every row, and it can fail."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from zoo.parts import ring

import spkit
from spkit import Geometry, Problem, studies
from spkit.oracle.attention_case import sampled_rows
from spkit.oracle.comparison import OUTPUT, Part
from spkit.oracle.tolerance import expect

pytestmark = pytest.mark.quick
ONE_HEAD = Geometry(1, 1, 64, 64)


def spoiled(name, change, **settings):
    def fn(q, k, v, **rest):
        return change(spkit.attention(q, k, v, strategy="gather_kv", **rest), dist.get_rank())

    return studies.attention.method(fn, name, **settings)


def test_small_rows_are_judged_by_their_own_size(new_run):
    halved = spoiled("halved", lambda out, rank: out / 2 if rank == 3 else out, control=True, backward=False)
    (row,) = new_run(model=ONE_HEAD, seq_lens="32k", dtype="bf16", causal=True).sweep([halved]).itertuples()
    assert row.status == "wrong" and row.row_error > 5 * row.row_tolerance
    assert row.max_abs_error < row.tolerance and "token 24576, which is row 0 on rank 3" in row.reason


def test_rows_outside_the_float64_sample_are_judged(new_run):
    sample = sampled_rows(Problem.of("gpt2", 2048, 4), 0, 2**22)
    token = next(row for row in range(600, 1024) if row not in sample)

    def off_by_a_little(out, rank):
        return out * torch.where(torch.arange(512) + 512 * rank == token, 1.001, 1).to(out)[:, None, None]

    methods = [spoiled("one row", off_by_a_little), spoiled("right", lambda out, rank: out)]
    wrong, right = new_run(model="gpt2", seq_lens=2048).sweep(methods).itertuples()
    assert (wrong.status, right.status) == ("wrong", "ok") and f"token {token}," in wrong.reason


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

"""Any placement of tokens, and those for packed documents."""

import pickle
from itertools import accumulate, pairwise
from statistics import mean

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import SUBGROUP, close, draw, exactly, on, refused, scattered
from torch.utils._python_dispatch import TorchDispatchMode

import spkit
import spkit.checks.attention
from spkit import Geometry, Layout, Padding, Problem, predict, studies
from spkit.checks.cases import prefill_cases
from spkit.layout.balance import fewest_rows

packs = st.lists(st.integers(1, 60), min_size=1, max_size=8).map(lambda lengths: [0, *accumulate(lengths)])
world_sizes = st.integers(1, 6)


@given(
    st.builds(scattered, st.integers(1, 50), world_sizes, st.integers(0, 99))
    | st.builds(Layout.thd, packs, world_sizes)
)
def test_any_layout_has_paddings_methods(layout):
    world_size, x = layout.world_size, torch.arange(layout.seq_len).expand(2, -1)
    positions = [layout.positions(rank) for rank in range(world_size)]
    assert sorted(torch.cat(positions).tolist()) == list(range(layout.padded_len))
    for rank, at in enumerate(positions):
        assert torch.equal(layout.shard(x, rank, dim=1, fill=-1)[1], at.where(~layout.is_padding(rank), -1))
        real = at[layout.real_rows(rank)].tolist()
        assert real == at[~layout.is_padding(rank)].tolist() == [i for span in layout.spans(rank) for i in span]
        assert [layout.holder(token) for token in at.tolist()] == [(rank, row) for row in range(len(at))]
    joined = torch.cat([layout.shard(x, rank, dim=1) for rank in range(world_size)], 1)
    assert torch.equal(joined, layout.to_rank_order(x, 1)) and torch.equal(layout.from_rank_order(joined, 1), x)
    assert {pickle.loads(pickle.dumps(layout)), layout.order} == {layout}


def test_spans_as_people_write_them():
    clean = Layout([[range(0, 2), range(5, 7)], [range(2, 5)], []])
    assert Layout([[(0, 2), [5, 7]], np.array([[2, 5]]), [range(0)]]) == clean
    assert (clean.seq_len, clean.shard_len, clean.pad_len) == (7, 4, 5) and isinstance(Padding(7, 2), Layout)


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda: Layout([[(0, 4)], [(3, 8)]]), "token 3 is on rank 0, and again on rank 1"),
        (lambda: Layout([[(0, 3)], [(5, 8)], [(7, 9)]]), "token 3 is on no rank"),
        (lambda: Layout([[(1, 3)]]), "token 0 is on no rank"),
        (lambda: Layout([[(0, 4)], [(4, 9)]], seq_len=8), "token 8, past the end"),
        (lambda: Layout([[(0, 4)]], seq_len=8), "token 4 is on no rank"),
        (lambda: Layout([[(4, 8), (0, 4)]]), "must rise"),
        (lambda: Layout([[range(0, 8, 2)]]), r"range\(start, stop\)"),
        (lambda: Layout([range(4), range(4, 8)]), "a list of"),
        (lambda: Layout([[(-1, 3)]]), "at least 0"),
        (lambda: Layout([[], []]), "at least one token"),
        (lambda: Layout.balanced([0, 5, 3, 8], 2), "entry 2 is 3"),
        (lambda: Layout.per_document([], 2), "cu_seqlens"),
        (lambda: Layout.thd([0, 5, 3, 8], 2), "entry 2 is 3"),
        (lambda: Layout.thd([0, 8], 0), "world_size"),
        (lambda: Problem.of("gpt2", 7, 1, order=Layout([[(0, 8)]])), "token 7 is past the end"),
    ],
)
def test_bad_spans_are_refused_with_the_first_such_token(call, match):
    with pytest.raises(ValueError, match=match):
        call()


def gathering(bounds, world_size, order, causal=True):
    """The imbalance, and the K/V rows sent over those of a full all-gather."""
    problem = Problem.of(Geometry(1, 1, 1, 1), bounds[-1], world_size, causal=causal, cu_seqlens=bounds, order=order)
    cost = predict(problem, "gather_kv")
    return cost.imbalance, cost.bytes_total / 8 / max(world_size - 1, 1) / bounds[-1]


@given(packs, st.integers(1, 9), st.booleans())
def test_no_rank_has_more_than_its_share_of_tokens_or_much_more_work(bounds, world_size, causal):
    layouts = Layout.per_document(bounds, world_size), Layout.balanced(torch.tensor(bounds), world_size, causal)
    assert all(layout.shard_len == -(-bounds[-1] // world_size) for layout in layouts)
    problem = Problem.of("gpt2", bounds[-1], world_size, causal=causal, cu_seqlens=bounds, order=layouts[1])
    cost = predict(problem, "gather_kv")
    assert max(cost.work_by_rank) <= 1.015 * mean(cost.work_by_rank) + 3 * 60 * 12  # three of the heaviest tokens


def test_per_document_is_zigzag_in_each():
    assert Layout.per_document([0, 4, 13], 2).spans(0) == (range(0, 1), range(3, 6), range(10, 13))


def test_thd_pads_each_document():
    layout, pad = Layout.thd(torch.tensor([0, 5, 5, 8]), 2), -1
    assert layout.cu_seqlens_padded == [0, 8, 8, 12] and (layout.seq_len, layout.pad_len) == (8, 4)
    shards = [layout.shard(torch.arange(8), rank, fill=pad).tolist() for rank in range(2)]
    assert shards == [[0, 1, pad, pad, 5, pad], [2, 3, 4, pad, 6, 7]]
    assert Layout.per_document([0, 5, 8], 2).cu_seqlens_padded is None and Padding(8, 2).cu_seqlens_padded is None


@given(packs, world_sizes)
def test_a_thd_shard_is_each_documents_zigzag_shard_in_turn(bounds, world_size):
    layout, documents = Layout.thd(bounds, world_size), [torch.arange(*ends) for ends in pairwise(bounds)]
    zigzags = [Padding(len(document), world_size, "zigzag") for document in documents]
    assert layout.cu_seqlens_padded == [0, *accumulate(zigzag.padded_len for zigzag in zigzags)]
    for rank in range(world_size):
        parts = [zigzag.shard(document, rank, fill=-1) for zigzag, document in zip(zigzags, documents)]
        assert torch.equal(layout.shard(torch.arange(bounds[-1]), rank, fill=-1), torch.cat(parts))


def test_the_study_prices_thds_padding(tmp_path):
    run = spkit.Run(
        "thd", out_dir=tmp_path / "run", seq_lens=20, world_size=2, documents=[5], causal=True, model="gpt2"
    )
    table = run.record(studies.documents.predictions(run.points(), 1, {}))
    assert dict(zip(table.method, table.pad_share))["thd"] == 4 * 3 / 20
    assert (
        "thd's pad rows are 60.00% of the tokens, and per_document's 0.00%" in [*studies.documents.findings(table)][1]
    )
    assert any(length % 2 for length in studies.documents.published(256, multiple=1).lengths)


@pytest.mark.parametrize(("seq_len", "world_size", "imbalance"), [(65536, 8, 1.02), (262144, 32, 1.05)])
def test_balanced_meets_its_targets(seq_len, world_size, imbalance):
    lengths = studies.documents.published(longest=seq_len // 4)
    bounds = [lengths.pack(seq_len, seed) for seed in range(30)]
    imbalances, shares = zip(*(gathering(each, world_size, "balanced") for each in bounds))
    assert max(imbalances) <= imbalance and mean(shares) <= 0.12
    assert all(
        fewest_rows(each, world_size) <= share * (world_size - 1) * seq_len for each, share in zip(bounds, shares)
    )


@pytest.mark.parametrize(("seq_len", "world_size"), [(65536, 8), (4096, 32), (6001, 3), (127, 8), (1000, 8), (1023, 8)])
def test_one_long_document_is_no_worse_than_zigzag(seq_len, world_size):
    ours, zigzag = (gathering([0, seq_len], world_size, order) for order in ("balanced", "zigzag"))
    assert ours[0] <= zigzag[0] and ours[1] <= zigzag[1]


def test_short_documents_send_almost_nothing_and_share_calls():
    bounds = studies.documents.published(longest=256).pack(65536, 0)
    assert gathering(bounds, 8, "balanced")[1] < 0.002

    class Calls(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += "attention" in str(func)
            return func(*args, **(kwargs or {}))

    x = draw(1, 4096, 1, 8)
    with Calls() as calls:
        spkit.attention(x, x, x, causal=True, cu_seqlens=range(0, 4097, 4))
    assert 0 < calls.count <= 4096 / 64


def test_collectives_and_attention_compile_once_for_all_layouts(ranks):
    def fn(rank, group):
        def layer(x, layout):
            shard = spkit.reduce_scatter(x, group=group, dim=1, order=layout)
            shard = shard + spkit.attention(shard, shard / 8, shard, group=group, order=layout, strategy="ring")
            return spkit.all_gather(shard, x.size(1), group=group, dim=1, order=layout)

        torch._dynamo.reset()
        fast = torch.compile(layer, fullgraph=True, backend="aot_eager")
        for seq_len in range(9, 21):  # more than torch would compile one by one
            layout = scattered(seq_len, 3, seq_len) if seq_len % 3 else Layout.thd([0, 2, 7, seq_len], 3)
            x = draw(1, seq_len, 2, 8).requires_grad_()
            exactly(spkit.reduce_scatter(x, group=group, dim=1, order=layout), 3 * layout.shard(x, rank, dim=1))
            outs = layer(x, layout), fast(x, layout)
            exactly(*outs)
            close(*(torch.autograd.grad(out.sum(), x) for out in outs))  # whose four terms add up in any order
        refused(lambda: spkit.reduce_scatter(x, group=group, order=layout), "token 1 is past the end")

    on(ranks, SUBGROUP, fn)


@pytest.mark.parametrize("order", ["balanced", scattered(23, 3)], ids=["by name", "one layout"])
def test_check_tells_a_function_its_layout(gloo3, order, monkeypatch):
    monkeypatch.setattr(spkit.checks.attention, "prefill_cases", lambda *args: prefill_cases(*args)[:32:3])

    def trusts_the_shards_to_be_contiguous(q, k, v, *, seq_len, group, causal):
        return spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal)

    def ring(q, k, v, *, seq_len, group, causal, order, cu_seqlens=None):
        return spkit.attention(q, k, v, group=group, causal=causal, order=order, cu_seqlens=cu_seqlens, strategy="ring")

    verdict = spkit.check(ring, gloo3, order=order)
    assert verdict.ok and (verdict.table.status == "ok").all(), verdict
    if order != "balanced":
        assert not spkit.check(trusts_the_shards_to_be_contiguous, gloo3, order=order).ok

"""Padding, masks, plans and cost, against brute force and known values."""

import subprocess
import sys
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import spkit
from spkit import Geometry, Padding, Problem, predict
from spkit.layout.cost import divisors
from spkit.layout.mask import Mask
from spkit.layout.padding import ALL_ORDERS
from spkit.layout.plan import split_heads

pytestmark = pytest.mark.quick
orders = st.sampled_from(["contiguous", "zigzag"])


@st.composite
def problems(draw):
    seq_len, kv_heads = draw(st.integers(1, 40)), draw(st.integers(1, 4))
    return Problem.of(
        Geometry(kv_heads * draw(st.integers(1, 5)), kv_heads, draw(st.integers(1, 4)), draw(st.integers(1, 4))),
        seq_len,
        draw(st.integers(1, 8)),
        batch=draw(st.integers(1, 3)),
        causal=draw(st.booleans()),
        cu_seqlens=[0, *sorted(draw(st.lists(st.integers(0, seq_len), max_size=4))), seq_len],
        window=draw(st.none() | st.integers(1, 12)),
        order=draw(st.sampled_from(ALL_ORDERS)),
    )


def sees(mask, i, j):
    same_document = not any(min(i, j) < bound <= max(i, j) for bound in mask.bounds)
    return same_document and (j <= i or not mask.causal) and abs(i - j) < (mask.window or 10**9)


@given(st.integers(1, 70), st.integers(1, 9), orders)
def test_shards_partition_the_padded_sequence(seq_len, world_size, order):
    padding, x = Padding(seq_len, world_size, order), torch.arange(seq_len).expand(2, 3, -1)
    multiple = world_size * (2 if order == "zigzag" else 1)
    assert padding.padded_len % multiple == 0 and 0 <= padding.pad_len < multiple
    positions = [padding.positions(rank) for rank in range(world_size)]
    assert sorted(torch.cat(positions).tolist()) == list(range(padding.padded_len))
    for rank, at in enumerate(positions):
        assert torch.equal(padding.is_padding(rank), padding.is_padding()[at])
        assert torch.equal(padding.shard(x, rank, dim=-1, fill=-1)[1, 2], at.where(at < seq_len, -1))
        assert [padding.holder(token) for token in at.tolist()] == [(rank, row) for row in range(len(at))]
        assert [i for span in padding.spans(rank) for i in span] == at[: padding.real_len(rank)].tolist()
    joined = torch.cat([padding.shard(x, rank, dim=2) for rank in range(world_size)], 2)
    assert torch.equal(joined, padding.to_rank_order(x, 2)) and torch.equal(padding.from_rank_order(joined, 2), x)


def test_positions_are_global():
    assert Padding(8, 2).positions(1).tolist() == [4, 5, 6, 7]
    assert Padding(7, 2, "zigzag").positions(0).tolist() == [0, 1, 6, 7]


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda: Padding(0, 2), "seq_len"),
        (lambda: Padding(4.5, 2), "seq_len"),
        (lambda: Padding(4, True), "world_size"),
        (lambda: Padding(4, 2, "zigzg"), "Did you mean 'zigzag'"),
        (lambda: Padding(4, 2).positions(2), "from 0 to 1"),
        (lambda: Padding(7, 2).holder(100), "from 0 to 7.*not 100"),
        (lambda: spkit.Layout([[(0, 3)]]).holder(-1), "from 0 to 2"),
        (lambda: Padding(4, 2).shard(torch.ones(5), 0), "5 rows.*4 tokens"),
        (lambda: Mask.of(8, cu_seqlens=[0, 5, 3, 8]), "must rise"),
        (lambda: Mask.of(8, cu_seqlens=[0, 3]), "must rise"),
        (lambda: Mask.of(8, window=0), "window"),
        (lambda: predict(Problem.of("gpt2", 8, 4), "hybrid", 3), r"\[1, 2, 4\]"),
        (lambda: predict(Problem.of("gpt2", 8, 4), "ulysses", 2), "goes with"),
        (lambda: predict(Problem.of("qwen2.5-0.5b", 9, 3), "inner"), 'strategy="ulysses"'),
    ],
)
def test_bad_values_are_named(call, match):
    with pytest.raises(ValueError, match=match):
        call()


@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 5))
def test_head_split_has_the_fewest_copies_and_favours_low_ranks(kv_heads, per_kv, ways):
    heads = kv_heads * per_kv

    def copies(runs):
        return sum(len({h // per_kv for h in range(sum(runs[:i]), sum(runs[: i + 1]))}) for i in range(ways))

    splits = [runs for runs in product(range(-(-heads // ways) + 1), repeat=ways) if sum(runs) == heads]
    assert tuple(map(len, split_heads(heads, kv_heads, ways))) == max(splits, key=lambda runs: (-copies(runs), runs))


def splits(ranks):
    return [(head_ranks, key_ranks) for head_ranks in divisors(ranks) for key_ranks in divisors(ranks // head_ranks)]


@given(problems())
def test_plans_cover_each_pair_once_and_cost_what_they_need(problem):
    geometry, padding, mask = problem.geometry, problem.padding, problem.mask
    tokens, per_kv = range(padding.seq_len), geometry.heads // geometry.kv_heads
    holder = {i: rank for rank in range(padding.world_size) for span in padding.spans(rank) for i in span}
    for head_ranks, key_ranks in splits(padding.world_size):
        cost, covered = predict(problem, "hybrid", head_ranks, key_ranks), []
        sent = torch.zeros(padding.world_size, padding.world_size, dtype=torch.int64)
        for rank, (q, k) in enumerate(zip(cost.plan.queries, cost.plan.keys)):
            rows, columns = ([i for span in share.rows for i in span] for share in (q, k))
            pairs = [(i, j) for i in rows for j in columns if sees(mask, i, j)]
            assert set(product(columns, k.heads)) == {(j, h // per_kv) for _, j in pairs for h in q.heads}
            assert cost.work_by_rank[rank] == len(pairs) * len(q.heads)
            covered += product(pairs, q.heads)
            for i in rows:
                sent[holder[i], rank] += geometry.head_dim * len(q.heads)
                sent[rank, holder[i]] += (geometry.v_dim + (1 if key_ranks > 1 else 0)) * len(q.heads)
            for j in columns:
                sent[holder[j], rank] += (geometry.head_dim + geometry.v_dim) * len(k.heads)
        visible = [pair for pair in product(tokens, tokens) if sees(mask, *pair)]
        assert sorted(covered) == list(product(visible, range(geometry.heads)))
        sent = 4 * problem.batch * sent.fill_diagonal_(0)
        assert list(map(list, cost.traffic)) == sent.tolist() and list(cost.bytes_by_rank) == sent.sum(1).tolist()


@given(problems())
def test_auto_is_the_cheapest_balanced_plan(problem):
    costs = [predict(problem, "hybrid", *split) for split in splits(problem.padding.world_size)]
    limit = min(max(cost.work_by_rank) for cost in costs) * 115
    balanced = [(cost.bytes_total, max(cost.work_by_rank)) for cost in costs if max(cost.work_by_rank) * 100 <= limit]
    pick = predict(problem, "auto")
    assert (pick.bytes_total, max(pick.work_by_rank)) == min(balanced)


def units(model, world_size, strategy, **settings):
    problem = Problem.of(model, 96 * 16, world_size, **settings)
    return predict(problem, strategy).bytes_total / (96 * 16 * problem.geometry.head_dim * 4)


@pytest.mark.parametrize(
    ("model", "world_size", "ulysses", "inner", "gather_kv", "zigzag"),
    [
        ("gpt2", 4, 36, 36, 72, 54),
        ("smollm2-135m", 2, 13, 45, 6, 4.5),
        ("smollm2-135m", 4, 18, 108, 18, 13.5),
        ("qwen2.5-0.5b", 3, 24, None, 8, 6),
        ("qwen2.5-0.5b", 4, 27, 84, 12, 9),
        ("llama-3.1-8b", 4, 60, 96, 48, 36),
        ("llama-3.1-8b", 8, 70, 112, 112, 84),
        ("qwen2.5-7b", 8, 63, 182, 56, 42),
    ],
)
def test_known_volumes(model, world_size, ulysses, inner, gather_kv, zigzag):
    assert units(model, world_size, "ulysses") == ulysses
    assert inner is None or units(model, world_size, "inner") == inner
    assert units(model, world_size, "gather_kv") == gather_kv
    assert units(model, world_size, "gather_kv", causal=True) == gather_kv / 2
    assert units(model, world_size, "gather_kv", causal=True, order="zigzag") == zigzag


def test_auto_on_qwen_7b():
    assert units("qwen2.5-7b", 8, "auto", causal=True, order="zigzag") == 42
    assert units("qwen2.5-7b", 8, "auto", chip="310p") == 56


def test_importing_and_planning_load_nothing_heavy():
    script = (
        "import sys, spkit.cli\n"
        "assert spkit.cli.main('plan --model gpt2 --world-size 1024 --seq-len 1m'.split()) == 0\n"
        "assert not {'torch', 'pandas', 'matplotlib'} & set(sys.modules)\n"
        "import torch.distributed as dist\n"
        "native = dist.broadcast\n"
        "spkit.attention, spkit.Ranks, spkit.Meter, spkit.compat, spkit.ascend\n"
        "assert not {'pandas', 'matplotlib'} & set(sys.modules) and dist.broadcast is native\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


def test_values_display_as_tables():
    assert "<td style='text-align:left'>0-1, 6</td>" in Padding(7, 2, "zigzag")._repr_html_()
    assert "4-6" in predict(Problem.of("qwen2.5-0.5b", 8, 4)).plan._repr_html_()
    assert "0 B sent" in spkit.Meter()._repr_html_()


@pytest.mark.parametrize(
    ("model", "world_size", "sent", "plan"),
    [
        ("wan2.1-1.3b", 16, 84.3, "hybrid 4 keys 2"),
        ("wan2.1-1.3b", 64, 180.7, "hybrid 4 keys 4"),
        ("gemma-3-1b", 64, 54.1, "hybrid 1 keys 4"),
        ("llama-3.1-8b", 1024, 759.9, "hybrid 8 keys 4"),
    ],
)
def test_auto_splits_the_keys_on_many_ranks(model, world_size, sent, plan):
    problem = Problem.of(model, 2**17, world_size, dtype="bf16")
    cost = predict(problem, "auto")
    assert (round(cost.bytes_total / (2**17 * problem.geometry.head_dim * 2), 1), cost.name) == (sent, plan)


@given(problems())
def test_a_ring_sends_what_gathering_does(problem):
    for head_ranks in divisors(problem.padding.world_size):
        assert predict(problem, "ring", head_ranks).traffic == predict(problem, "hybrid", head_ranks).traffic


def test_the_latent_travels_once_and_a_ring_is_picked_where_nothing_else_fits():
    problem = Problem.of(Geometry(16, 1, 576, 512), 2**17, 16, dtype="bf16", causal=True, order="zigzag", latent=True)
    assert round(predict(problem, "gather_kv").bytes_total / 2**30, 3) == 1.582
    ring = predict(problem, "ring")
    assert predict(problem, "auto", memory_limit=2**40) == predict(problem, "auto") != ring
    assert predict(problem, "auto", memory_limit=ring.buffer_bytes) == ring
    with pytest.raises(spkit.Unsupported, match="even ring needs"):
        predict(problem, "auto", memory_limit=ring.buffer_bytes - 1)
    with pytest.raises(spkit.Unsupported, match='"gather_kv" runs by all-gather'):
        predict(Problem.of("gpt2", 64, 8, chip="310p"), "ring")

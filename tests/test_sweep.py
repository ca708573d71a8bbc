import json
import os
import socket
import time
from dataclasses import replace

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from support import SUBGROUP, on, when_idle
from torch.distributed import _functional_collectives as funcol

import spkit
from spkit import plots, studies
from spkit.lab import memory
from spkit.meter.memory import TensorMemory
from spkit.meter.replay import Recording


def caught(table):
    wrong = table[table.control & (table.status == "wrong")]
    return {method: list(rows.seq_len) for method, rows in wrong.groupby("method")}


def only_backward_is_wrong(table, method):
    rows = table[table.method == method]
    return (rows.row_error <= rows.row_tolerance).all() and (rows.grad_row_error > rows.grad_row_tolerance).all()


@pytest.mark.quick
def test_attention_is_right_its_controls_are_caught_and_the_three_counts_agree(new_run):
    run = new_run(seq_lens=[1, 5, 8, 401])
    table = run.sweep(studies.attention.methods(["ulysses", "inner"]) + studies.attention.CONTROLS)
    real = table[~table.control]
    assert set(real.status) == {"ok"} and real.bytes_predicted.equals(real.bytes_metered) and (real.time_ms > 0).all()
    assert real.grad_error.notna().all() and (real.bytes_backward > 0).all()
    assert real.bytes_backward_predicted.equals(real.bytes_backward) and table[table.control].exchange_ms.isna().all()
    assert caught(table) == {
        "zero-padded keys": [1, 5, 401],
        "dropped tail": [1, 5, 401],
        "local shard only": [5, 8, 401],
        "averaged K/V gradients": [1, 5, 8, 401],
    }
    assert only_backward_is_wrong(table, "averaged K/V gradients")
    for row in real[real.seq_len == 401].itertuples():
        assert row.busbw_gb_s == pytest.approx(row.bytes_metered / 4 / row.time_ms / 1e6)
        assert row.exchange_gb_s == pytest.approx(row.bytes_metered / 4 / row.exchange_ms / 1e6) and row.backward_ms > 0
        assert (
            row.bytes_wire == pytest.approx(row.bytes_metered, rel=0.01)
            if row.device == "cpu"
            else row.bytes_wire is pd.NA
        )
    verdict = run.finish()
    assert verdict.ok and "contradict" not in str(verdict)
    pd.testing.assert_frame_equal(spkit.load_results(run.folder).drop(columns=["run", "notebook"]), table)
    description = json.loads((run.folder / "study.json").read_text())
    assert (description["format_version"], description["seed"], description["hardware"][0]["ranks"]) == (2, 0, 4)


def test_the_padding_study(new_run):
    run = new_run(seq_lens=[5, 8], world_size=[2, 4])
    table = run.sweep(studies.padding.METHODS + studies.padding.CONTROLS + studies.padding.ROUTING)
    assert set(table[~table.control].status) == {"ok"}
    table = table[table.world_size == 4]
    assert caught(table) == {
        "pad rows in a mean": [5],
        "residual cut twice": [5, 8],
        "wrong mask polarity": [5, 8],
        "gather's gradient not summed": [5, 8],
        "without mc2_mask": [5],
    }
    assert only_backward_is_wrong(table, "gather's gradient not summed")
    rows = table.set_index(["method", "seq_len"])
    assert rows.bytes_metered["FlashComm", 5] == rows.bytes_metered["all-reduce", 8] == 2 * 2 * 3 * 8 * 576 * 4
    assert (rows.pad_rows_routed["without mc2_mask", 5], rows.pad_rows_routed["with mc2_mask", 5]) == (3, 0)


@pytest.mark.parametrize(("flashcomm_ms", "said"), [([5, 11, 8, 7], "from S = 3 on"), ([5, 11, 8, 9.9], "no clear")])
def test_a_crossover_needs_a_clear_and_lasting_lead(flashcomm_ms, said):
    table = pd.DataFrame({"method": ["all-reduce"] * 4 + ["FlashComm"] * 4, "time_ms": [10] * 4 + flashcomm_ms})
    table = table.assign(seq_len=[1, 2, 3, 4] * 2, model="gpt2", world_size=2, dtype="float32", device="cpu")
    assert said in next(studies.padding.crossover(table))


def test_every_study_on_an_emulated_310p(new_run, gloo8):
    run = new_run(on=gloo8, seq_lens=9, world_size=[2, 4, 8], dtype=["fp16", "bf16"], chip="310p")
    attention = studies.attention.methods(["ulysses", "inner", "gather_kv", "hybrid", "auto"])
    table = run.sweep(attention + studies.padding.METHODS + studies.attention.CONTROLS)
    assert set(table.source) == {"emulated"} and table.time_ms.isna().all()
    assert set(table[~table.control & (table["dtype"] == "float16")].status) == {"ok"}
    refused = table[table["dtype"] == "bfloat16"]
    assert set(refused.status) == {"unsupported"} and refused.reason.str.contains("Use float16").all()
    assert "emulated 310P" in plots.volume(table).axes[0].get_title("left")
    assert set(run.sweep(studies.padding.METHODS[:2], dtype="fp64", world_size=8).status) == {"ok"}

    table = run.sweep(studies.ascend.METHODS + studies.ascend.CONTROLS + studies.padding.ROUTING[:1])
    assert set(table.method[~table.control & (table.status != "ok")]) == {"broadcast: no shim", "all_reduce: no shim"}
    assert caught(table) == {"broadcast: src as an index": [9, 9], "all_reduce: not in place": [9, 9, 9]}


def test_a_sweep_outlives_its_faults_and_resumes(new_run, gloo):
    def fragile(q, k, v, *, seq_len, group, causal):
        if dist.get_rank() == 1 and seq_len < 5:
            [lambda: os._exit(9), lambda: time.sleep(9999), lambda: torch.empty(2**50)][seq_len - 2]()
        assert seq_len != 6, "no sixes"
        return spkit.attention(q, k, v, seq_len=seq_len, group=group)

    settings = {"on": gloo, "seq_lens": [2, 3, 4, 5, 6]}
    method, run = replace(studies.attention.method(fragile), editable=False), new_run(timeout=1, **settings)
    with when_idle(gloo):
        table = run.sweep([method])
    assert list(table.status) == ["failed"] * 3 + ["ok", "unsupported"]
    for reason, cause in zip(
        table.reason, ("1 exited with status 9", "1 was stuck", "allocate memory", "", "no sixes")
    ):
        assert cause in reason
    with pytest.raises(AssertionError, match="fragile: failed at 3 points"):
        run.finish()
    again = new_run(**settings).sweep([replace(method, prepare=None)])  # which would fail, were it run
    pd.testing.assert_frame_equal(again, table)


def test_a_function_edited_in_its_cell_is_measured_again(new_run):
    run = new_run()
    for scale, status in ((2, "wrong"), (1, "ok")):
        method = studies.attention.method(
            lambda q, k, v, scale=scale, **rest: spkit.attention(q, k, v.mul_(scale), **rest), "mine"
        )
        assert set(run.sweep([method]).status) == {status}
    assert len(spkit.load_results(run.folder)) == 2


def test_a_wrong_prediction_is_a_wrong_row(new_run):
    method = replace(studies.attention.methods()[0], predict=lambda point: {"bytes_predicted": 1})
    assert new_run().sweep([method]).reason.str.endswith("and 1 predicted").all()
    method = replace(method, name="other", predict=lambda point: {"bytes_backward_predicted": 1})
    assert new_run().sweep([method]).reason.str.endswith("of backward were metered, and 1 predicted").all()


def exchanges(rank, group):
    x, after, before = torch.ones(12, 3), (rank + 1) % 3 + 1, (rank - 1) % 3 + 1
    dist.all_to_all_single(x.new_empty(3 * (rank + 1), 3), x[:6], [rank + 1] * 3, [1, 2, 3], group=group)
    dist.all_gather([x.clone() for _ in range(3)], x, group=group)
    dist.broadcast(x.long(), 2, group=group)
    for _ in range(2):
        pair = [dist.P2POp(dist.isend, x, after, group), dist.P2POp(dist.irecv, x.clone(), before, group)]
        for work in dist.batch_isend_irecv(pair):
            work.wait()
    funcol.all_reduce(x.half(), "max", group).wait()
    spkit.all_to_all(x, 0, 1, group=group)


def test_a_replay_makes_the_same_collectives(gloo):
    def fn(rank, group):
        with spkit.Meter() as first, Recording() as recording:
            exchanges(rank, group)
        with spkit.Meter() as again:
            recording.replay()()
        assert recording.can_replay and len(first.calls) == 9
        return [
            [(call.kind, call.op, call.dtype, call.shape, call.bytes_to) for call in m.calls] for m in (first, again)
        ]

    for first, again in on(gloo, SUBGROUP, fn):
        assert first == again


@pytest.mark.parametrize(("least_seconds", "laps"), [(0, 2), (9999, 25)])
def test_a_quick_point_gets_more_laps(new_run, monkeypatch, tmp_path, least_seconds, laps):
    def forward():
        with open(tmp_path / "calls", "a") as file:
            file.write(".")

    monkeypatch.setattr("spkit.lab.sweep._LEAST_TIMED_S", least_seconds)
    method = spkit.Method("mine", lambda *_: spkit.Trial(forward, lambda *_: spkit.Errors(0, 0)))
    new_run(seq_lens=1, world_size=1, repeats=2).sweep([method])
    assert len((tmp_path / "calls").read_text()) == 1 + laps


def test_timing_costs_no_verdict_where_a_graph_is_shared_or_calls_start_in_any_order(new_run, gloo):
    def prepare(point, group):
        rank, weight = dist.get_rank(), torch.ones(2, requires_grad=True)
        gain, groups = weight.exp(), [dist.new_group() for _ in range(2)]

        def forward():
            in_my_order = groups[::-1] if rank % 2 else groups
            for work in [dist.all_reduce(weight.detach().clone(), group=each, async_op=True) for each in in_my_order]:
                work.wait()
            return 2 * gain

        return spkit.Trial(forward, lambda *_: spkit.Errors(0, 0), lambda out: torch.autograd.grad(out.sum(), weight))

    (row,) = new_run(on=gloo, seq_lens=1).sweep([spkit.Method("mine", prepare)]).itertuples()
    gloo.restart()
    assert row.status == "ok" and row.exchange_ms > 0 and pd.isna(row.backward_ms)


def test_a_users_exchange_is_timed_and_a_studys_own_time_is_kept(new_run):
    def prepare(point, group):
        return replace(mine.prepare(point, group), extras=lambda out: {"backward_ms": 7})

    mine = studies.attention.method(lambda q, k, v, **rest: spkit.attention(q, k, v, **rest))
    alone, together = new_run(seq_lens=8, world_size=[1, 4]).sweep([replace(mine, prepare=prepare)]).itertuples()
    assert alone.exchange_ms == 0 and pd.isna(alone.exchange_gb_s)
    assert together.exchange_ms > 0 and together.backward_ms == 7


def test_a_sweep_that_cannot_fit_is_refused_with_each_hosts_need(new_run):
    run = new_run(model="qwen3-32b")
    with pytest.raises(ValueError, match=r"16,777,216 tokens of ulysses on 4 ranks need at least 4.5 TiB on the host"):
        run.sweep(studies.attention.methods(), seq_lens="8, 16M")
    assert run.table.empty

    (point,) = run.points(seq_lens="1M", world_size=16, dtype="bf16")
    ulysses, gathering = studies.attention.methods(["ulysses", "gather_kv"])
    hosts = [memory.Host(range(first, first + 8), 256 * 2**30, 12 * 2**30) for first in (0, 8, 16)]
    memory.require_fit([(ulysses, point)], hosts, None)
    each = "36 GiB on the host of ranks {}, which has 256 GiB, and 14.25 GiB on each of its cards of 12 GiB"
    with pytest.raises(ValueError, match=f"{each.format('0-7')}; {each.format('8-15')}. Use"):
        memory.require_fit([(gathering, point)], hosts, None)


def test_a_row_whose_wire_bytes_contradict_the_meter_is_pointed_out(new_run, gloo):
    def smuggles(q, k, v, **rest):
        dist.group.WORLD._get_backend(torch.device("cpu")).allreduce([torch.ones(2**17)]).wait()
        return spkit.attention(q, k, v, **rest)

    def own_socket(q, k, v, **rest):
        if not hasattr(dist, "_test_sockets"):
            server = socket.create_server(("127.0.0.1", 0))
            dist._test_sockets = socket.create_connection(server.getsockname()), server.accept()[0]
        for _ in range(64):
            dist._test_sockets[0].sendall(bytes(4096))
            dist._test_sockets[1].recv(4096, socket.MSG_WAITALL)
        return spkit.attention(q, k, v, **rest)

    run = new_run(on=gloo, seq_lens=8)
    methods = [*map(studies.attention.method, (smuggles, own_socket)), *studies.attention.methods()]
    unseen, _, _ = run.sweep(methods).itertuples()
    gloo.restart()
    assert unseen.bytes_metered is pd.NA and unseen.calls_missed == 4 and "incomplete" in unseen.reason
    remarks = [line for line in run.finish().lines if "incomplete" in line or "contradict" in line]
    assert [line.partition(":")[0] for line in remarks] == ["smuggles", "own_socket"]


def test_tensor_memory_counts_what_is_alive_at_once():
    given = torch.zeros(1000)
    with TensorMemory() as counted:
        for _ in range(3):
            (given[:100] + 1).view(10, 10).mul_(2).sum()
    assert counted.peak_bytes == 400 + 4


def test_a_ring_takes_less_memory_than_gathering(new_run):
    methods = studies.attention.methods(["gather_kv", "ring"], peak_memory=True)
    gathering, ring = new_run(seq_lens=256, model="gpt2").sweep(methods).peak_tensor_bytes
    assert ring < gathering


@pytest.mark.parametrize(
    ("seq_lens", "most", "chosen"),
    [([1, 4, 5, 13, 61, 64], 2, [5, 61]), ([1, 4, 5, 8], 2, [5, 8]), ([4, 8], 3, [4, 8]), ([1, 4, 5], None, [1, 4, 5])],
)
def test_controls_run_at_the_lengths_that_show_most(new_run, seq_lens, most, chosen):
    run = new_run(seq_lens=seq_lens, control_lengths=most)
    table = run.sweep([replace(method, predict=unsupported) for method in studies.padding.ROUTING])
    assert list(table.seq_len[table.control]) == chosen and list(table.seq_len[~table.control]) == seq_lens


def unsupported(point):
    raise spkit.Unsupported("It need not run.")

"""A study as a value: its axes, its columns, and what a run knows about its own rows."""

import json
import os
import shutil
import signal
from dataclasses import replace

import pandas as pd
import psutil
import pytest
import torch

import spkit
from spkit import plots, studies
from spkit.cli import main
from spkit.lab import provenance

ULYSSES = studies.attention.methods(["ulysses"])


def exact(name="mine", extras=lambda point: {}, **fields):
    def prepare(point, group):
        return spkit.Trial(
            lambda: torch.arange(3), spkit.judge(torch.clone, torch.arange(3)), extras=lambda _: extras(point)
        )

    return spkit.Method(name, prepare, **fields)


def test_batch_window_and_documents_are_measured(new_run):
    run = new_run(model="qwen2.5-0.5b", seq_lens=256, causal=True, batch=[1, 4], window=[None, 16])
    (gather_kv,) = studies.attention.methods(["gather_kv"])
    assert list(run.sweep([gather_kv]).bytes_metered) == [393_216, 46_080, 1_572_864, 184_320]
    table = run.sweep(
        [gather_kv, *studies.attention.CONTROLS], batch=1, window=None, documents=[[64], [40, 9]], seq_lens=253
    )
    real = table[~table.control]
    assert set(real.status) == {"ok"} and real.bytes_metered.iloc[0] == 0 < real.bytes_metered.iloc[1]
    assert set(table[table.control & (table.documents == "lengths 40 9")].status) == {"wrong"}
    assert len(plots.volume(run.table).axes) == 6


def test_a_setting_that_a_method_does_not_apply_is_never_ok(new_run):
    def windowed(q, k, v, *, window, **rest):
        return spkit.attention(q, k, v, window=window, **rest)

    methods = [
        *map(studies.attention.method, (windowed, lambda q, k, v, **rest: v)),
        studies.padding.METHODS[0],
        exact(),
    ]
    run = new_run(seq_lens=8, window=[2, None])
    assert list(run.sweep(methods).status[:4]) == ["ok"] + ["unsupported"] * 3
    with pytest.raises(ValueError, match="does not apply window"):
        run.sweep(methods, window=2)


def test_names_that_would_be_ignored_are_refused(new_run):
    run = new_run(note="stays stored")
    assert json.loads((run.folder / "study.json").read_text())["settings"]["note"] == "stays stored"
    for call, message in [
        (lambda: run.sweep(ULYSSES, block=3), "cannot change 'block'"),
        (lambda: run.sweep(ULYSSES, seq_len=3), "Did you mean 'seq_lens'"),
        (lambda: run.sweep(ULYSSES, device="npu"), "cannot change 'device'"),
        (lambda: new_run(scale=0.5), "does not apply it"),
        (lambda: new_run(axes={"status": [1]}), "uses the name"),
        (lambda: new_run(axes={"block": []}), "is empty"),
        (lambda: new_run(axes={"f": [lambda: 1, lambda: 2]}), "both be stored"),
        (lambda: run.sweep([exact(extras=lambda point: {"seq_len": 1})]), "uses itself"),
        (lambda: run.sweep([exact(extras=lambda point: {"max_abs_error": 1.0})]), "uses itself"),
        (lambda: new_run(axes={"block": [1, "1"]}), "both be stored"),
        (lambda: run.check_formula("minee", len), "Did you mean 'mine'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert len(run.sweep(ULYSSES)) == len(run.sweep(ULYSSES, seed=1)) == len(run.table) / 2


def test_own_axes_and_columns_are_saved_and_resumed(new_run):
    def scaled(q, k, v, *, gain, **rest):
        return spkit.attention(q, k, v, **rest) * gain

    settings = {"seq_lens": 5, "axes": {"gain": [1, 0.5], "tile": [None, (2, 3)]}}
    mine = exact(extras=lambda point: {"score": torch.tensor(1.5) * point.axes["gain"]}, editable=False)
    run = new_run(**settings)
    table = run.sweep([mine, studies.attention.method(scaled)], tile=[None])
    assert list(table.status) == ["ok", "ok", "ok", "wrong"] and list(table.score.dropna()) == [1.5, 0.75]
    table = run.sweep([mine])
    loaded = spkit.load_results(run.folder)
    pd.testing.assert_frame_equal(
        loaded[loaded.method == "mine"][list(table)].sort_values(["gain", "tile"], ignore_index=True),
        table.sort_values(["gain", "tile"], ignore_index=True),
    )

    again = new_run(**settings)
    assert list(again.sweep([replace(mine, prepare=None)]).status) == ["ok"] * 4
    verdict = again.finish()
    assert verdict.lines[0] == "4 resumed points, measured by an earlier run: 4 ok." and "stored rows of scaled" in str(
        verdict
    )


def test_results_of_other_source_are_refused(new_run, tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "_PACKAGE", shutil.copytree(provenance._PACKAGE, tmp_path / "spkit"))
    new_run().sweep([exact()])
    new_run()
    with open(tmp_path / "spkit/ops/kernels.py", "a") as file:
        file.write("# edited\n")
    with pytest.raises(ValueError, match="fingerprint of spkit's source was"):
        new_run()


def test_an_interrupted_sweep_is_incomplete_and_saves_no_older_figure(new_run):
    def interrupt(point):
        if point.seq_len == 8:
            raise KeyboardInterrupt
        return {}

    older, run = new_run().sweep(ULYSSES), new_run(overwrite=True)
    with pytest.raises(KeyboardInterrupt):
        run.sweep([replace(ULYSSES[0], predict=interrupt)])
    with pytest.raises(ValueError, match=r"incomplete.*earlier run's table"):
        run.figure("bytes", plots.volume(older[older.seq_len > 0]), "")
    assert run.figure("bytes", plots.volume(run.table), "").alt.startswith("Incomplete") and len(run.table) == 1
    with pytest.raises(AssertionError, match=r"incomplete: .* 1 of 2 points"):
        run.finish()
    with pytest.raises(AssertionError, match="incomplete"):
        new_run().finish()
    run.sweep(ULYSSES)
    assert str(run.finish()).endswith("The run passed.")

    run.sweep(ULYSSES)  # with nothing to measure
    assert json.loads((run.folder / "study.json").read_text())["verdict"]["ok"]


def test_a_renamed_functions_rows_can_be_forgotten(new_run):
    run = new_run(seq_lens=5)
    run.sweep([studies.attention.method(lambda q, k, v, **rest: q * 2, "first")])
    run.sweep([studies.attention.method(spkit.attention, "second")])
    with pytest.raises(AssertionError, match=r"run.forget\('first'\)"):
        run.finish()
    run.forget("first")
    assert run.finish().ok and list(spkit.load_results(run.folder).method) == ["second"]


def test_a_formula_that_differs_from_the_meter_fails_the_run(new_run):
    run = new_run()
    run.sweep([exact()])
    assert list(run.check_formula("mine", lambda point: 0 if point.seq_len == 3 else 1).equal) == [True, False]
    with pytest.raises(AssertionError, match="equals the meter at 1 of 2 points"):
        run.finish()
    run.check_formula("mine", lambda point: 0)
    run.sweep([replace(ULYSSES[0], name="mine", editable=True)])  # an edit, since the formula was checked
    with pytest.raises(AssertionError, match="equals the meter at 0 of 2 points"):
        run.finish()


def test_a_rank_that_is_killed_while_ranks_restart_costs_one_row(new_run, gloo, monkeypatch):
    run, gather = new_run(on=gloo), gloo._pool._gather

    def gather_and_kill(*args):
        store_file = gather(*args)
        monkeypatch.setattr(gloo._pool, "_gather", gather)
        os.kill(psutil.Process(gloo._pool.hosts._fork_server.pid).children()[0].pid, signal.SIGKILL)
        return store_file

    gloo.restart()
    monkeypatch.setattr(gloo._pool, "_gather", gather_and_kill)
    table = run.sweep(ULYSSES)
    assert list(table.status) == ["failed", "ok"] and "SIGKILL" in table.reason[0]


@pytest.fixture
def compared(tmp_path, capsys):
    """Compares the released results with a copy in which `old` reads `new`."""
    released = os.path.join(os.path.dirname(__file__), "data", "format_1")

    def compare(change, *options):
        table = pd.read_csv(f"{released}/02_attention.csv", dtype=str)
        change(table).to_csv(tmp_path / "02_attention.csv", index=False)
        return main(["compare", released, str(tmp_path), *options]), "".join(capsys.readouterr())

    return compare


def first_row(**values):
    return lambda table: pd.concat([table[:1].assign(**values), table[1:]])


@pytest.mark.parametrize(
    ("change", "options", "status", "said"),
    [
        (first_row(), [], 0, "10 points in both runs: 0 changes"),
        (first_row(status="unsupported"), [], 1, "unsupported  REGRESSION"),
        (lambda table: table[1:], [], 1, "missing"),
        (lambda table: pd.concat([table, table[:1].assign(seq_len="99")]), [], 0, "added"),
        (first_row(bytes_metered="999999"), [], 1, "bytes_metered"),
        (first_row(bytes_backward="999999"), [], 1, "bytes_backward"),
        (first_row(bytes_metered="1"), [], 0, "1 change, 0 regressions"),
        (first_row(max_abs_error="0.1"), [], 0, "max_abs_error"),
        (first_row(max_abs_error="0.1"), ["--error-ratio", "3"], 1, "max_abs_error"),
        (first_row(time_ms="9999"), [], 0, "0 changes"),
        (first_row(time_ms="9999"), ["--time-ratio", "1.2"], 1, "time_ms"),
        (first_row(), ["--time-ratio", "0.2"], 2, "at least 1"),
        (lambda table: table.assign(device="npu")[1:], [], 0, "rehearsal on CPU ranks"),
        (lambda table: table.assign(device="npu", dtype="float16"), [], 2, "dtype was float32, and is now float16"),
        (lambda table: table.drop(columns="status"), [], 2, "no column status"),
    ],
)
def test_compare(compared, change, options, status, said):
    found, output = compared(change, *options)
    assert found == status and said in output, output


def test_compare_takes_tables_and_joins_on_own_axes(new_run):
    old = new_run(axes={"block": [1, 2]}).sweep([exact()])
    changes = spkit.compare(old, old.assign(status=old.status.where(old.block == 1, "wrong")))
    assert (
        changes[["block", "what", "old", "new", "regression"]].values.tolist()
        == [[2, "status", "ok", "wrong", True]] * 2
    )


def test_a_point_of_integers_has_a_layout():
    point = spkit.Point(spkit.Geometry(1, 1, 1, 1), 2, 7, "int64", False, "zigzag", None, 0)
    assert point.padding == spkit.Padding(7, 2, "zigzag")


def test_a_clusters_run_is_set_against_its_rehearsal(new_run):
    def run_of(out_dir, **settings):
        run = new_run(planned_seq_lens="8, 1M", planned_world_sizes=4, out_dir=out_dir, **settings)
        run.sweep(spkit.studies.attention.methods())
        run.record(spkit.studies.strategies.planned(run, ["ulysses"]))
        return run.table

    folder = new_run().folder
    rehearsal, later = run_of(folder / "a", seq_lens=3, world_size=2), run_of(folder / "b", seq_lens=8)
    points = [tuple(row) for row in rehearsal[["world_size", "seq_len", "source"]].to_numpy()]
    assert points[:3] == [(2, 3, "measured"), (2, 8, "traced"), (2, 2**20, "traced")]
    assert points[3:] == [(4, 3, "traced"), (4, 8, "predicted"), (4, 2**20, "traced")]

    cluster = later.assign(device=later.device.replace("cpu", "npu"), chip="a2")
    changes = spkit.compare(rehearsal, cluster)
    assert changes.attrs["points"] == 2 and not changes.regression.any()
    assert list(changes[changes.what != "missing"][["seq_len", "old", "new"]].iloc[0]) == [8, "predicted", "measured"]
    changes = spkit.compare(rehearsal, cluster.assign(bytes_metered=cluster.bytes_metered + (cluster.seq_len == 8)))
    assert list(changes.what[changes.regression]) == ["bytes_metered"]

    assert not len(spkit.compare(later, cluster))
    assert list(spkit.compare(later, cluster.assign(status="wrong")).regression) == [True, True]
    with pytest.raises(ValueError, match="no point in common"):  # a fall back to CPU ranks is no rehearsal
        spkit.compare(cluster, later)

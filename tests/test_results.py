"""Results on disk: nothing is lost, nothing is mixed, and a spreadsheet does no harm."""

import csv
import errno
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import spkit
from spkit.lab.columns import COLUMNS, cell_text
from spkit.lab.results import read_rows
from spkit.lab.store import Store

pytestmark = pytest.mark.quick
RELEASED = Path(__file__).parent / "data" / "format_1"
DESCRIPTION = {"versions": {"spkit": "1"}, "settings": {"seq_lens": [1, 2]}}


def row(seq_len, **more):
    point = {
        "method": "ulysses",
        "control": False,
        "model": "gpt2",
        "world_size": 4,
        "dtype": "float32",
        "causal": True,
    }
    point |= {"order": "contiguous", "device": "cpu", "chip": "", "source": "measured", "status": "ok", "reason": ""}
    point |= {"batch": 1}
    return {**point, "seq_len": seq_len, "max_abs_error": 1.25e-7, "time_ms": 1.125, "bytes_metered": 1234567, **more}


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "run", "study", DESCRIPTION, overwrite=False)
    store.append(row(1))
    store.append(
        row(2048, method='=SUM(A1), "x"', model="'modèle", reason="-1;\nnext line", max_abs_error=float("inf"))
    )
    yield store
    store.release()


def test_a_users_text_stays_text(store):
    second = list(csv.DictReader(store.csv.open(encoding="utf-8")))[1]
    assert (second["method"], second["reason"]) == ('\'=SUM(A1), "x"', "'-1; next line")
    loaded = spkit.load_results(store.csv).iloc[1]
    assert (loaded.method, loaded.model, loaded.reason) == ('=SUM(A1), "x"', "'modèle", "-1; next line")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("delimiter", "mark", "grouping"), [(";", ",", "."), (",", ".", ","), ("\t", ",", " "), (";", ".", "")]
)
def test_after_a_spreadsheet(store, encoding, delimiter, mark, grouping):
    def saved(name, text):
        if text and COLUMNS[name] is int:
            return f"{int(text):,}".replace(",", grouping)
        return text.upper().replace(".", mark) if COLUMNS[name] in (float, bool) else text

    before, out = spkit.load_results(store.folder), io.StringIO()
    rows = [[saved(*cell) for cell in record.items()] for record in csv.DictReader(store.csv.open(encoding="utf-8"))]
    blank = [""] * len(COLUMNS)
    csv.writer(out, delimiter=delimiter).writerows([["My run"], list(COLUMNS), rows[0], blank, rows[1], [], blank])
    store.csv.write_bytes(out.getvalue().encode(encoding))
    pd.testing.assert_frame_equal(spkit.load_results(store.folder), before)
    assert len(Store(store.folder, "study", DESCRIPTION, overwrite=False).rows) == 2


@pytest.mark.parametrize(
    ("old", "new", "match"),
    [
        ("1234567", "1.23457E+11", "line 2: bytes_metered .* has rounded"),
        ("1.125", "fast", "line 2: time_ms is 'fast'"),
        (",status", ",state", "no column status"),
    ],
)
def test_a_damaged_file_is_named(store, old, new, match):
    store.csv.write_text(store.csv.read_text().replace(old, new))
    with pytest.raises(ValueError, match=match):
        spkit.load_results(store.csv)


def test_a_file_cut_at_any_byte_of_a_row_opens(store):
    whole = store.csv.read_bytes()
    for end in range(whole.index(b"\n"), len(whole)):
        store.csv.write_bytes(whole[:end])
        assert len(read_rows(store.csv)) == whole[: end + 1].count(b"\n") - 1


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"settings": {"seq_lens": [1, 3]}}, r"seq_lens was \[1, 2\] and is now \[1, 3\]"),
        ({"versions": {"spkit": "2"}}, "spkit version was 1 and is now 2"),
    ],
)
def test_another_runs_folder_is_refused_unless_overwritten(store, change, match):
    before = store.csv.read_bytes(), store.json.read_bytes()
    with pytest.raises(ValueError, match=match):
        Store(store.folder, "study", DESCRIPTION | change, overwrite=False)
    assert (store.csv.read_bytes(), store.json.read_bytes()) == before
    assert not Store(store.folder, "study", DESCRIPTION | change, overwrite=True).rows


def test_a_resumed_run_names_both_torches(store):
    for version in ("2.7", "2.14", "2.14"):
        Store(store.folder, "study", DESCRIPTION | {"versions": {"spkit": "1", "torch": version}}, overwrite=False)
    assert json.loads(store.json.read_text())["versions"] == {"spkit": "1", "torch": "2.7, then 2.14"}


def test_a_folder_in_use_is_refused(store):
    script = f"from spkit.lab.store import *; Store(Path({str(store.folder)!r}), 'study', {DESCRIPTION}, True)"
    assert (
        "Another run is writing"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
    assert len(read_rows(store.csv)) == 2


def test_a_full_disk_or_an_unwritable_folder(store, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(OSError, match=r"Cannot write results to .*Not a directory"):
        Store(store.csv / "below", "study", DESCRIPTION, overwrite=False)
    before = store.csv.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"Cannot write results to .*No space left"):
        store.append(row(3))
    assert store.csv.read_bytes() == before


def test_several_runs_in_one_table(store):
    table = spkit.load_results([store.folder, RELEASED])
    assert list(table.run.unique()) == ["run", "format_1"]
    with pytest.raises(ValueError, match="no results at"):
        spkit.load_results(store.folder.parent)


def test_format_1_opens_whole():
    table = spkit.load_results(RELEASED).set_index(["method", "seq_len"])
    assert len(table) == 10 and table.bytes_metered["ulysses", 5] == table.bytes_predicted["ulysses", 5] == 34304
    assert set(table.batch) == {1} and table.window.isna().all() and set(table.documents) == {""}
    with open(RELEASED / "02_attention.csv") as file:
        for (key, loaded), record in zip(table.iterrows(), csv.DictReader(file), strict=True):
            loaded = {**loaded, "method": key[0], "seq_len": key[1]}
            assert {name: cell_text(loaded[name]) for name in record} == record
    assert table.status["zero-padded keys", 5] == "wrong" and table.control["zero-padded keys", 5]


def test_own_columns_keep_their_types_and_any_method_name_its_rows(store):
    own = {"My Score": 1.5, "tag": "007", "flag": True, "count": 2**60, "=cmd": "1.5"}
    store.append(row(3, method="method", **own))
    assert spkit.load_results(store.folder).iloc[-1][["method", *own]].to_dict() == {"method": "method", **own}
    store.json.unlink()
    assert spkit.load_results(store.folder).iloc[-1][["method", *own]].tolist() == [
        "method",
        1.5,
        "007",
        True,
        2**60,
        1.5,
    ]


def test_a_sheet_without_its_empty_columns_is_still_format_2(store):
    store.append(row(3, batch=4))
    pd.read_csv(store.csv).drop(columns=["family", "axes", "window"]).to_csv(store.csv, index=False)
    assert list(spkit.load_results(store.csv).batch) == [1, 1, 4]


def test_a_newer_format_is_refused(store):
    store.json.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match="format 99"):
        spkit.load_results(store.csv)


def test_storing_a_row_does_not_look_at_the_earlier_ones(store):
    class Unread(dict):
        def values(self):
            pytest.fail("it went through all the rows")

    store.append(row(3, share=0.5, note="text"))
    store.rows = Unread(store.rows)
    for seq_len in range(4, 10):
        store.append(row(seq_len, share=[0, 0.5][seq_len % 2], note=["", "text", None][seq_len % 3]))
    assert list(spkit.load_results(store.csv).share[2:]) == [0.5, 0, 0.5, 0, 0.5, 0, 0.5]


def test_a_file_system_without_locks_can_still_be_written_to(new_run, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    run = new_run()
    run.record([(run.points()[0].row("mine", "", "predicted"), lambda: {"status": "ok"})])
    assert list(spkit.load_results(run.folder).status) == ["ok"]

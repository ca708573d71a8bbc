"""Every notebook at tiny sizes, through `spkit report` and through plain papermill."""

import json
import os
import re
import signal
import subprocess
import sys
from base64 import b64decode
from pathlib import Path

import nbformat
import papermill
import psutil
import pytest
import yaml
from support import PATIENCE_S, eventually, has_ended

import spkit
from spkit.cli import main
from spkit.cli.notebooks import find, shipped

DATA = Path(__file__).parent / "data"
RELEASED = sorted(DATA.glob("released_notebooks*/*.ipynb"))
TINY = {"seq_lens": "3, 8", "world_size": 2, "dtype": "FP32", "planned_world_sizes": "2 8", "traced_world_sizes": 2}
SHORT = TINY | {"seq_lens": "13, 16", "world_size": 4, "block_seq_lens": 13, "planned_seq_len": "1k", "packs": 2}


def name_of(path):
    return f"{path.parent.name}/{path.stem}"


def without_downloads(paths):
    return [path for path in paths if path.stem != "05_real_model"]


def papermill_command(notebook, folder, *more):
    return [sys.executable, "-m", "papermill", find(notebook), folder / "out.ipynb", "-p", "out_dir", folder, *more]


@pytest.mark.parametrize("path", shipped(), ids=lambda path: path.stem)
def test_notebooks_are_clean_and_list_every_parameter(path):
    cells = nbformat.read(path, 4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
    (parameters,) = (cell.source for cell in cells if "parameters" in cell.metadata.get("tags", ()))
    listed = papermill.inspect_notebook(str(path))
    assert list(listed) == re.findall(r"^(\w+) =", parameters, re.M) and all(entry["help"] for entry in listed.values())
    assert {"seq_lens", "world_size", "model", "dtype", "device", "chip", "out_dir"} <= set(listed)


@pytest.mark.parametrize("path", without_downloads(RELEASED), ids=name_of)
def test_the_released_notebooks_still_run_unedited(path, run_cells, ranks, device):
    quick = {"planned_seq_len": "1k", "packs": 2, "repeats": 1, "device": device}
    quick |= {"world_size": 4} if path.stem == "10_planner" else {"model": spkit.Geometry(4, 2, 8, 8)}
    assert (run_cells(path, ranks, TINY | quick | {"seq_lens": 8}).status == "ok").any()


@pytest.mark.parametrize("path", without_downloads(shipped()), ids=name_of)
def test_a_notebook_has_every_figure_and_catches_every_control(path, run_cells, request, whole_zoo, device, tmp_path):
    ranks = request.getfixturevalue("eight" if whole_zoo and path.stem == "03_ascend_310p" else "ranks")
    table = run_cells(path, ranks, {"device": device} | ({} if whole_zoo else SHORT), draw=True)
    described = json.loads((tmp_path / "out" / f"{path.stem}.json").read_text())
    assert sum("equals the meter at" in line for line in described["verdict"]["lines"]) == 1

    figures = {file.name for file in (DATA.parents[1] / "figures").glob(f"{path.stem}_*.png")}
    assert {file.name for file in (tmp_path / "out").glob("*.png")} == figures

    controls = table[table.control]
    caught = controls[controls.status == "wrong"]
    assert set(caught.method) == set(controls.method) != set()
    has_one_in_backward = (caught.row_error <= caught.row_tolerance).any()
    assert has_one_in_backward == (path.stem not in ("07_your_own_study", "08_decode", "10_planner"))


def test_the_report(tmp_path, device, capsys):
    """Two of spkit's notebooks, which share a kernel."""
    names = ["04_strategies", "07_your_own_study"]
    own_part = {"07_your_own_study": {"seq_lens": 5, "chunks": 2}}
    (tmp_path / "tiny.yaml").write_text(yaml.dump(TINY | own_part | {"strategies": "gather_kv", "planned_seq_len": 64}))
    arguments = ["--out", str(tmp_path), "-f", str(tmp_path / "tiny.yaml"), "-p", "device", device]
    assert main(["report", "04", "your_own_study", *arguments]) == 0
    assert re.search(r"ok +07_your_own_study\n +1 measured point: 1 ok", capsys.readouterr().out)

    page, table = (tmp_path / "report.html").read_text(), spkit.load_results(tmp_path)
    assert list(table.notebook.unique()) == names and set(table.source) >= {"measured", "traced", "predicted"}
    assert set(table.seq_len[(table.notebook == names[0]) & (table.source == "measured")]) >= {3, 8}
    links = set(re.findall(r'href="\./([^"]*)"', page))
    files = {path.name for pattern in ("*.ipynb", "*.csv", "*.pdf") for path in tmp_path.glob(pattern)}
    assert files - links == {"04_strategies_tiles.data.csv"} and links <= files
    inside = re.findall(r'download="([^"]*)" href="data:text/csv;base64,([^"]*)"', page)
    assert len(inside) == 3 and all(b64decode(data) == (tmp_path / name).read_bytes() for name, data in inside)
    assert page.count("equals the meter at") == page.count(">passed<") / 2 == len(names)
    assert page.count("data:image/png;base64,iVBOR") == len(list(tmp_path.glob("*.png"))) == 9
    top = page[: page.index('<h2 id="notebook-1"')]
    assert all(words in top for words in ("All 2 notebooks passed", "ranks (", "Which strategy is cheapest?"))
    assert "was caught at" in page and "was caught at" not in top
    assert "http" not in re.sub('base64,[^"]*', "", page)


def test_which_notebooks_run_by_default_and_which_share_a_kernel(tmp_path, monkeypatch):
    events = []

    def execute(kernel, source, executed, parameters):
        events.append(source.stem[:2])
        if source.stem == "03_ascend_310p":
            raise RuntimeError("the kernel died")

    monkeypatch.setattr("spkit.cli.kernel.Kernel.execute", execute)
    monkeypatch.setattr("spkit.cli.kernel.Kernel.stop", lambda kernel: events.append("|"))
    assert main(["report", "--out", str(tmp_path)]) == 1
    assert main(["report", "01", str(RELEASED[1]), "04", "05", "06", "07", "--out", str(tmp_path)]) == 0
    assert " ".join(events) == "| 01 02 03 | 04 06 07 08 09 10 | | 01 | 02 | 04 | 05 | 06 07 |"


@pytest.mark.parametrize(
    "path", [path for path in (*shipped(), *RELEASED) if path.stem == "05_real_model"], ids=name_of
)
def test_the_real_model_notebook_on_tiny_models_under_a_310p(path, run_cells, ranks, device, tmp_path):
    import tokenizers
    import transformers
    from test_hf import tiny

    (text := tmp_path / "text.txt").write_text("one two three four five " * 4, encoding="utf-16")
    vocabulary = {word: index for index, word in enumerate(["?", "one", "two", "three", "four", "five"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    encoder = tiny("bert", "AutoModel", num_key_value_heads=6, num_hidden_layers=1)
    for name, model in (("model", tiny("llama", num_hidden_layers=1)), ("encoder", encoder)):
        model.save_pretrained(tmp_path / name)
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / name)
    settings = {"model": tmp_path / "model", "encoder": tmp_path / "encoder", "text_file": text, "device": device}
    settings |= {"seq_lens": "5,99", "repeats": 1, "grad_seq_lens": 7, "strategies": "ulysses,auto", "chip": "310p"}
    table = run_cells(path, ranks, settings, draw=path in shipped())
    more_controls = 0 if path.parent.name == "released_notebooks" else 1
    assert table.groupby(["control", "status"]).size().to_dict() == {
        (False, "ok"): 8,
        (False, "unsupported"): 4,
        (True, "wrong"): 5 + 2 * more_controls,
        (True, "unsupported"): 4 + more_controls,
    }
    assert table.grad_error[~table.control].notna().sum() == 2


def test_a_wrong_method_fails_its_notebook_after_saving_and_the_others_still_run(tmp_path, capsys):
    assert main(["init", str(tmp_path / "mine")]) == 0
    notebook = nbformat.read(edited := tmp_path / "mine" / "02_attention.ipynb", 4)
    sweep = next(cell for cell in notebook.cells if "run.sweep" in cell.source)
    sweep.source = (
        "table = run.sweep([studies.attention.method(lambda q, k, v, **_: q + 0 * (k + v).sum(), '<b>mine</b>')])\n"
        "run.figure('error', plots.error(table), '')"
    )
    nbformat.write(notebook, edited)
    nbformat.write(nbformat.v4.new_notebook(metadata=notebook.metadata), other := tmp_path / "other.ipynb")
    assert main(["init", str(tmp_path / "mine")]) == 0 and "mine</b>" in edited.read_text()

    assert main(["report", str(edited), str(other), "--out", str(tmp_path / "out"), "-p", "seq_lens", "3"]) == 1
    assert "ok     other" in capsys.readouterr().out
    assert (
        set(spkit.load_results(tmp_path / "out").query("source == 'measured'").status) == {"wrong"}
        and (tmp_path / "out/02_attention_error.pdf").exists()
    )
    assert "&lt;b&gt;mine&lt;/b&gt;: wrong" in (tmp_path / "out/report.html").read_text()

    saved = {file: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    assert main(["report", str(edited), "--out", str(tmp_path / "out"), "-p", "seq_lens", "4"]) == 1
    assert "seq_lens was [3] and is now [4]" in capsys.readouterr().out
    assert all(file.read_bytes() == data for file, data in saved.items())


@pytest.mark.parametrize(
    ("arguments", "match"),
    [("-p seq_len 8", "Did you mean 'seq_lens'"), ("-p seq_lens 1,024", "ambiguous"), ("atention", "02_attention")],
)
def test_the_report_refuses_bad_input_at_once(tmp_path, capsys, arguments, match):
    assert main(["report", "--out", str(tmp_path / "out"), *arguments.split()]) == 2
    assert match in capsys.readouterr().err and not (tmp_path / "out").exists()


def own_notebook(path, *cells):
    """With no kernelspec, and its first cell for parameters."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in cells])
    notebook.cells[0].metadata["tags"] = ["parameters"]
    nbformat.write(notebook, path)
    return str(path)


def test_a_users_own_notebook_gets_its_parameters_whatever_its_comments_and_paths(tmp_path):
    parameters = "seq_lens = [3]  # S = tokens\nout_dir = None  # None = a new folder\nuse_fix: bool = True\nlayers = 1"
    notebook = own_notebook(
        tmp_path / "{mine}.ipynb",
        parameters,
        "open(out_dir + '/seen', 'w').write(repr((seq_lens, use_fix, layers)))",
        "open(out_dir + '/metrics.csv', 'w').write('loss'); open(out_dir + '/metrics.json', 'w').write('{}')",
    )
    out, arguments = tmp_path / "r{x}", ["-p", "seq_lens", "5", "-p", "use_fix", "False", "-p", "layers", "3"]
    assert main(["report", notebook, "--out", str(out), *arguments]) == 0
    assert (out / "seen").read_text() == "(5, False, 3)" and (out / "{mine}.ipynb").exists()


def test_ctrl_c_ends_a_report_in_one_line(tmp_path):
    waits = own_notebook(
        tmp_path / "waits.ipynb", "out_dir = None", "open(out_dir + '/up', 'w')\nimport time\ntime.sleep(9999)"
    )
    command = [sys.executable, "-m", "spkit", "report", waits, "01", "--out", tmp_path / "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as report:
        eventually((tmp_path / "out/up").exists)
        family = psutil.Process(report.pid).children(recursive=True)
        os.killpg(report.pid, signal.SIGINT)
        said = report.communicate(timeout=PATIENCE_S)[1]
    assert report.returncode == 130 and "Traceback" not in said and "interrupted" in said.splitlines()[-1], said
    eventually(lambda: all(map(has_ended, family)))
    assert not list((tmp_path / "out").glob("01*"))


def test_a_cluster_that_cannot_be_reached_still_gets_a_report(tmp_path, monkeypatch):
    monkeypatch.setenv("SPKIT_ADDRESS", "no port")
    notebook = own_notebook(tmp_path / "n.ipynb", "", "import spkit\nspkit.Ranks(2)")
    assert main(["report", notebook, "--out", str(tmp_path / "out")]) == 1
    assert "SPKIT_ADDRESS" in (tmp_path / "out/report.html").read_text()


def test_a_misspelt_name_fails_plain_papermill(tmp_path):
    done = subprocess.run(papermill_command("02", tmp_path, "-y", "seq_len: 8"), capture_output=True, text=True)
    assert done.returncode and "Did you mean 'seq_lens'" in done.stderr and not list(tmp_path.glob("*.csv"))


def test_a_killed_copy_of_a_released_notebook_leaves_no_process_and_resumes(tmp_path):
    copy = str(DATA / "released_notebooks_4272921/02_attention.ipynb")
    command = papermill_command(
        copy, tmp_path, "-p", "seq_lens", "3,5,8,13", "-p", "dtype", "fp32", "-p", "world_size", "2"
    )
    results = tmp_path / "02_attention.csv"
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first:
        eventually(lambda: results.exists() and results.read_text().count("\n") > 3)
        kernel, *family = psutil.Process(first.pid).children(recursive=True)
        kernel.kill()
        first.kill()
    eventually(lambda: all(map(has_ended, family)))
    saved = results.read_text()
    assert len(family) == 3 and 3 <= len(spkit.load_results(tmp_path)) < 28
    subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
    assert results.read_text().startswith(saved) and len(spkit.load_results(tmp_path)) == 28

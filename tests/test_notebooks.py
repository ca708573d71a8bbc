"""Every notebook at tiny sizes, through `spkit report` and through plain papermill."""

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
from support import eventually, has_ended

import spkit
from spkit.cli import main
from spkit.cli.notebooks import find, shipped

RELEASED = Path(__file__).parent / "data" / "released_notebooks"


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


def tiny_report(folder, device, *notebooks):
    (folder / "tiny.yaml").write_text(
        "seq_lens: 3, 8\nworld_size: 2\nplanned_world_sizes: 2 8\ntraced_world_sizes: 2\n"
    )
    arguments = ["-f", str(folder / "tiny.yaml"), "-p", "dtype", "FP32", "-p", "device", device]
    return main(["report", *map(str, notebooks), "--out", str(folder), *arguments])


def test_the_released_notebooks_still_run_unedited(tmp_path, device):
    assert tiny_report(tmp_path, device, *(path for path in sorted(RELEASED.iterdir()) if "05" not in path.name)) == 0


def test_the_report(tmp_path, device, capsys):
    assert tiny_report(tmp_path, device) == 0
    assert re.search(r"(emulated|measured) points: .*unsupported", capsys.readouterr().out)
    page, table = (tmp_path / "report.html").read_text(), spkit.load_results(tmp_path)
    names = [path.stem for path in shipped() if path.stem != "05_real_model"]
    assert list(table.notebook.unique()) == names and set(table.source) >= {"measured", "traced", "predicted"}
    links = set(re.findall(r'href="\./([^"]*)"', page))
    assert links == {path.name for pattern in ("*.ipynb", "*.csv", "*.pdf") for path in tmp_path.glob(pattern)}
    inside = re.findall(r'download="([^"]*)" href="data:text/csv;base64,([^"]*)"', page)
    assert len(inside) == len(names) and all(b64decode(data) == (tmp_path / name).read_bytes() for name, data in inside)

    controls = table[table.control & (table.status != "unsupported")]
    assert set(controls.method) == set(controls.method[controls.status == "wrong"])
    in_backward = controls[(controls.row_error <= controls.row_tolerance) & (controls.status == "wrong")]
    assert set(in_backward.notebook) == set(names) - {"07_your_own_study", "08_decode", "10_planner"}
    assert page.count("equals the meter at") == len(names)
    assert (
        page.count("data:image/png;base64,iVBOR")
        == len(list(tmp_path.glob("*.png")))
        == len(list(tmp_path.glob("*.pdf")))
        > 20
    )
    assert (
        page.count(">passed<") == len(names)
        and page.index("Verdicts") < page.index("<figure>")
        and "http" not in re.sub('base64,[^"]*', "", page)
    )


@pytest.mark.parametrize(
    ("notebook", "more_controls"), [("05", 1), (RELEASED / "05_real_model.ipynb", 0)], ids=["now", "released"]
)
def test_the_real_model_notebook_on_tiny_models_under_a_310p(tmp_path, device, notebook, more_controls):
    import tokenizers
    import transformers
    from test_hf import tiny

    (text := tmp_path / "text.txt").write_text("one two three four five " * 4, encoding="utf-16")
    vocabulary = {word: index for index, word in enumerate(["?", "one", "two", "three", "four", "five"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    for name, model in (("model", tiny("llama")), ("encoder", tiny("bert", "AutoModel", num_key_value_heads=6))):
        model.save_pretrained(tmp_path / name)
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / name)
    settings = {"model": tmp_path / "model", "encoder": tmp_path / "encoder", "text_file": text, "device": device}
    settings |= {"seq_lens": "5,99", "grad_seq_lens": 7, "strategies": "ulysses,auto", "chip": "310p"}
    arguments = [str(word) for name, value in settings.items() for word in ("-p", name, value)]
    assert main(["report", str(notebook), "--out", str(tmp_path / "out"), *arguments]) == 0
    table = spkit.load_results(tmp_path / "out")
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
        set(spkit.load_results(tmp_path / "out").status) == {"wrong"}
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
        tmp_path / "{mine}.ipynb", parameters, "open(out_dir + '/seen', 'w').write(repr((seq_lens, use_fix, layers)))"
    )
    out, arguments = tmp_path / "r{x}", ["-p", "seq_lens", "5", "-p", "use_fix", "False", "-p", "layers", "3"]
    assert main(["report", notebook, "--out", str(out), *arguments]) == 0
    assert (out / "seen").read_text() == "(5, False, 3)" and (out / "{mine}.ipynb").exists()


def test_ctrl_c_ends_a_report_in_one_line(tmp_path):
    waits = own_notebook(
        tmp_path / "waits.ipynb", "out_dir = None", "open(out_dir + '/up', 'w')\nimport time\ntime.sleep(99)"
    )
    command = [sys.executable, "-m", "spkit", "report", waits, "01", "--out", tmp_path / "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as report:
        eventually((tmp_path / "out/up").exists)
        family = psutil.Process(report.pid).children(recursive=True)
        os.killpg(report.pid, signal.SIGINT)
        said = report.communicate(timeout=60)[1]
    assert report.returncode == 130 and "Traceback" not in said and "interrupted" in said.splitlines()[-1], said
    eventually(lambda: all(map(has_ended, family)))
    assert not list((tmp_path / "out").glob("01*"))


def test_a_cluster_that_cannot_be_reached_still_gets_a_report(tmp_path, monkeypatch):
    monkeypatch.setenv("SPKIT_ADDRESS", "no port")
    assert (
        main(
            [
                "report",
                own_notebook(tmp_path / "n.ipynb", "", "import spkit\nspkit.Ranks(2)"),
                "--out",
                str(tmp_path / "out"),
            ]
        )
        == 1
    )
    assert "SPKIT_ADDRESS" in (tmp_path / "out/report.html").read_text()


def test_a_misspelt_name_fails_plain_papermill(tmp_path):
    done = subprocess.run(papermill_command("02", tmp_path, "-y", "seq_len: 8"), capture_output=True, text=True)
    assert done.returncode and "Did you mean 'seq_lens'" in done.stderr and not list(tmp_path.glob("*.csv"))


def test_a_killed_notebook_leaves_no_process_and_resumes(tmp_path):
    command = papermill_command(
        "02", tmp_path, "-p", "seq_lens", "3,5,8,13", "-p", "dtype", "fp32", "-p", "world_size", "2"
    )
    results = tmp_path / "02_attention.csv"
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first:
        eventually(lambda: results.exists() and results.read_text().count("\n") > 3, 120)
        kernel, *family = psutil.Process(first.pid).children(recursive=True)
        kernel.kill()
        first.kill()
    eventually(lambda: all(map(has_ended, family)))
    saved = results.read_text()
    assert len(family) == 3 and 3 <= len(spkit.load_results(tmp_path)) < 28
    subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
    assert results.read_text().startswith(saved) and len(spkit.load_results(tmp_path)) == 28

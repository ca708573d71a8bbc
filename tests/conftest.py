import ast
import gc
import os
from functools import partial
from pathlib import Path

import pytest
from hypothesis import settings

import spkit
from spkit.ranks.hosts import Local
from spkit.ranks.ranks import Ranks

# The ranks need the cores, and a second thread here would only spin.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
# Scripts and the stand-in's ranks use gloo too, and so take turns as CPU ranks do. Freed memory is kept for reuse.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
os.environ["MALLOC_MMAP_THRESHOLD_"], os.environ["MALLOC_TRIM_THRESHOLD_"] = str(2**25), str(2**28)
pytest.MonkeyPatch().setenv("PYTHONPATH", str(Path(__file__).parent / "startup"), prepend=os.pathsep)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "npu", "cuda"], help="where the shared ranks run")
    parser.addoption("--whole-zoo", action="store_true", help="every case and length for the zoo and the notebooks")


def pytest_collection_finish():
    gc.freeze()  # or each collection would go through all of torch and transformers


@pytest.fixture(autouse=True)
def no_more_laps_than_asked(monkeypatch):
    monkeypatch.setattr("spkit.lab.sweep._LEAST_TIMED_S", 0)


@pytest.fixture(scope="session")
def whole_zoo(request):
    return request.config.getoption("--whole-zoo")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


def _pool(world_size, device, *modules):
    """Its fork server loads what the tests need, which would otherwise take each rank seconds after each restart."""
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Local, "preloaded", (*Local.preloaded, "pytest", "spkit.checks.module", *modules))
            ranks = Ranks(world_size, device)
    except ValueError as error:
        if "has no device" not in str(error):
            raise
        pytest.skip(f"needs {world_size} cards")
    with ranks:
        yield ranks


@pytest.fixture(scope="session")
def ranks(device):
    """Four real ranks, shared by all tests."""
    yield from _pool(4, device, "hypothesis", "transformers.models.llama.modeling_llama")


@pytest.fixture(scope="session")
def eight(device):
    yield from _pool(8, device)


@pytest.fixture(scope="session")
def gloo(device, request):
    """Four CPU ranks, for what is about gloo or about emulation."""
    yield from [request.getfixturevalue("ranks")] if device == "cpu" else _pool(4, "cpu")


@pytest.fixture(scope="session")
def gloo2():
    yield from _pool(2, "cpu")


@pytest.fixture(scope="session")
def gloo3():
    yield from _pool(3, "cpu")


@pytest.fixture(scope="session")
def gloo8(device, request):
    yield from [request.getfixturevalue("eight")] if device == "cpu" else _pool(8, "cpu")


@pytest.fixture
def new_run(monkeypatch, tmp_path, ranks):
    """Makes Runs in one folder, on the shared ranks in place of ranks of their own."""

    def make(on=ranks, **settings):
        monkeypatch.setattr("spkit.lab.run.warm_ranks", lambda world_size, device: on)
        defaults = {
            "seq_lens": [3, 8],
            "model": "smollm2-135m",
            "out_dir": tmp_path / "run",
            "repeats": 1,
        }
        return spkit.Run("study", **(defaults | settings))

    return make


@pytest.fixture
def only(monkeypatch):
    """Cuts the check down to the named cases, to save time."""
    from spkit.checks.cases import prefill_cases

    def keep(*names):
        def named(*args):
            return [case for case in prefill_cases(*args) if case.name in names]

        monkeypatch.setattr("spkit.checks.attention.prefill_cases", named)

    return keep


@pytest.fixture
def few_cases(monkeypatch):
    """For tests of what calls a check, and not of the check itself."""
    from spkit.checks.cases import decode_cases, prefill_cases

    def short(*args):
        return [case for case in prefill_cases(*args) if case.seq_len < 20][::8]

    monkeypatch.setattr("spkit.checks.attention.prefill_cases", short)
    monkeypatch.setattr("spkit.checks.attention.decode_cases", lambda ranks: decode_cases(ranks)[::4])
    check_module = spkit.check_module
    monkeypatch.setattr(spkit, "check_module", lambda *args, **given: check_module(*args, **given | {"seq_lens": 5}))


@pytest.fixture
def run_cells(monkeypatch, tmp_path, few_cases):
    """Runs a notebook in this process on warm ranks, which saves starting a kernel and ranks, and returns its table.

    Its last cell raises unless every method was right. Its figures are made, and drawn only if asked.
    """
    import nbformat

    def run(path, ranks, parameters, draw=False):
        namespace, parameters = {"__name__": "__main__", "_ih": []}, parameters | {"out_dir": tmp_path / "out"}
        monkeypatch.setattr("spkit.lab.parameters._namespace", lambda: namespace)
        monkeypatch.setattr("spkit.lab.run.warm_ranks", lambda world_size, device: ranks)
        monkeypatch.setattr("spkit.lab.run.Run.figure", _save_thumbnail if draw else lambda *args: None)
        monkeypatch.setattr("spkit.plots.style.Plot._repr_png_", lambda figure: b"")
        for cell in nbformat.read(path, 4).cells:
            if cell.cell_type == "code":
                namespace["_ih"].append(cell.source)
                _run_and_display(cell.source, namespace)
                if "parameters" in cell.metadata.get("tags", ()):
                    namespace |= {name: value for name, value in parameters.items() if name in namespace}
        return spkit.load_results(tmp_path / "out")

    return run


def _save_thumbnail(run, name, figure, caption):
    figure.set_layout_engine("none")
    figure.savefig(run.folder / f"{run.name}_{name}.png", dpi=30)


def _run_and_display(source, namespace):
    cell = ast.parse(source)
    last = cell.body.pop().value if isinstance(cell.body[-1], ast.Expr) else ast.parse("None", mode="eval").body
    exec(compile(cell, "<cell>", "exec"), namespace)
    shown = eval(compile(ast.Expression(last), "<cell>", "eval"), namespace)
    getattr(shown, "_repr_html_", partial(repr, shown))()

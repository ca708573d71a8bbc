import pytest
from hypothesis import settings

import spkit

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "npu", "cuda"], help="where the shared ranks run")
    parser.addoption("--whole-zoo", action="store_true", help="give the zoo every case and length")


@pytest.fixture(scope="session")
def whole_zoo(request):
    return request.config.getoption("--whole-zoo")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


def _pool(world_size, device):
    try:
        ranks = spkit.Ranks(world_size, device, timeout=180)
    except ValueError as error:
        if "has no device" not in str(error):
            raise
        pytest.skip(f"needs {world_size} cards")
    with ranks:
        yield ranks


@pytest.fixture(scope="session")
def ranks(device):
    """Four real ranks, shared by all tests."""
    yield from _pool(4, device)


@pytest.fixture(scope="session")
def eight(device):
    yield from _pool(8, device)


@pytest.fixture(scope="session")
def gloo(device, request):
    """Four CPU ranks, for what is about gloo or about emulation."""
    yield from [request.getfixturevalue("ranks")] if device == "cpu" else _pool(4, "cpu")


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
            "timeout": 180,
        }
        return spkit.Run("study", **(defaults | settings))

    return make

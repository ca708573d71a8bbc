"""The unsharded runs leave nothing in the user's globals, classes or closures for the sharded module to find."""

import importlib
import sys
from textwrap import dedent

import pytest
import torch
import torch.distributed as dist
from torch import nn

import spkit
from spkit.checks.shared_state import putting_back

FILLED_ON_IMPORT = """
    import functools
    @functools.lru_cache(MAXSIZE)
    def seen():
        return {}
    seen()
    def longest(n):
        seen()[n] = True
        return max(seen())
"""

# Each gives `longest(n)`, the longest length that it has been asked for, by which dynamic NTK scales its angles.
HOMES = {
    "global": """
        _LONGEST = 0
        def longest(n):
            global _LONGEST
            _LONGEST = max(_LONGEST, n)
            return _LONGEST
    """,
    "dict": """
        _STATE = {"seen": [0]}
        def longest(n):
            _STATE["seen"].append(n)
            return max(_STATE["seen"])
    """,
    "class": """
        class Rope:
            @classmethod
            def longest(cls, n):
                cls.seen = max(getattr(cls, "seen", 0), n)
                return cls.seen
        longest = Rope.longest
    """,
    "metaclass": """
        class Once(type):
            made = {}
            def __call__(cls):
                return Once.made.setdefault(cls, [])
        class Seen(metaclass=Once):
            pass
        def longest(n):
            Seen().append(n)
            return max(Seen())
    """,
    "object": """
        class Rope:
            def __init__(self):
                self.seen = {0}
            def __call__(self, n):
                self.seen.add(n)
                return max(self.seen)
        longest = Rope()
    """,
    "slots": """
        import dataclasses
        @dataclasses.dataclass(slots=True)
        class Rope:
            seen: int = 0
            def __call__(self, n):
                self.seen = max(self.seen, n)
                return self.seen
        longest = Rope()
    """,
    "closure": """
        import torch
        def make(seen):
            @torch.no_grad()
            def longest(n):
                nonlocal seen
                seen = max(seen, n)
                return seen
            return longest
        longest = make(0)
    """,
    "tensor": """
        import torch
        _LONGEST = torch.zeros(())
        def longest(n):
            return int(_LONGEST.clamp_(min=n))
    """,
    "tensor, as a kernel writes": """
        import torch
        _LONGEST = torch.zeros(())
        def longest(n):
            return int(_LONGEST.data.clamp_(min=n))
    """,
    "array": """
        import numpy
        def longest(n, seen=numpy.zeros(1)):
            seen[0] = max(seen[0], n)
            return int(seen[0])
    """,
    "lru_cache": """
        import functools
        @functools.cache
        def seen():
            return []
        def longest(n):
            seen().append(n)
            return max(seen())
    """,
    "cache filled on import": FILLED_ON_IMPORT.replace("MAXSIZE", "None"),
    "bounded cache filled on import": FILLED_ON_IMPORT.replace("MAXSIZE", "3"),
    "context variable": """
        import contextvars
        _LONGEST = contextvars.ContextVar("longest", default=0)
        def longest(n):
            _LONGEST.set(max(_LONGEST.get(), n))
            return _LONGEST.get()
    """,
}


@pytest.fixture
def library(home, tmp_path, monkeypatch):
    name = f"rope_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text(dedent(HOMES[home]))
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(name)
    del sys.modules[name]


def scaled_by(library):
    class Scaled(nn.Linear):
        length = None

        def forward(self, x):
            return super().forward(x) / library.longest(self.length or x.size(1))

    return Scaled(4, 4)


@pytest.mark.quick
@pytest.mark.parametrize("home", HOMES)
def test_all_is_put_back_even_after_an_error(library):
    module = scaled_by(library)
    with pytest.raises(RuntimeError), putting_back(module):
        module(torch.ones(1, 9, 4))
        assert library.longest(2) == 9
        module(torch.ones(1, 9, 5))
    assert library.longest(2) == 2


@pytest.mark.parametrize("home", ["global", "lru_cache"])
@pytest.mark.parametrize("is_right", [False, True])
def test_a_port_does_not_find_an_imported_cache_filled(gloo2, library, is_right):
    def parallelize(copy, layout, group):
        if is_right or dist.get_rank(group):  # the unsharded runs are on the first
            copy.length = layout.seq_len
        return copy

    verdict = spkit.check_module(scaled_by(library), parallelize, lambda n: torch.randn(2, n, 4), gloo2, seq_lens=8)
    assert verdict.ok == is_right and not verdict.not_judged
    assert library.longest(2) == 2


@pytest.mark.parametrize("is_right", [False, True])
def test_a_port_is_not_sent_a_filled_cache(gloo2, is_right):
    seen = []

    class Scaled(nn.Linear):
        ranks = 1

        def forward(self, x):
            seen.append(x.size(1) * self.ranks)
            return super().forward(x) / max(seen)

    def parallelize(copy, layout, group):
        copy.ranks = layout.world_size if is_right else 1
        return copy

    verdict = spkit.check_module(Scaled(4, 4), parallelize, lambda n: torch.randn(2, n, 4), gloo2, seq_lens=[4, 8])
    assert verdict.ok == is_right and not seen


@pytest.mark.quick
def test_a_global_is_not_walked_for_sharing_its_name_with_an_attribute():
    notebook = {"data": [], "__name__": "__main__"}
    exec("def forward(x): return x.data", notebook)
    module = nn.Identity()
    module.forward = notebook["forward"]
    with putting_back(module):
        notebook["data"].append("loaded meanwhile")
    assert notebook["data"] == ["loaded meanwhile"]


def test_what_a_lazy_import_registers_is_not_put_back(gloo2, tmp_path, monkeypatch):
    (tmp_path / "lazy_backend.py").write_text("import lazy_model\nlazy_model.KERNELS['act'] = lambda x: x.tanh()")
    model = """
        import torch
        KERNELS = {}
        class Net(torch.nn.Linear):
            def forward(self, x):
                import lazy_backend
                return KERNELS["act"](super().forward(x))
    """
    (tmp_path / "lazy_model.py").write_text(dedent(model))
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("lazy_model").Net(4, 4)
    assert spkit.check_module(module, lambda x, *_: x, lambda n: torch.randn(2, n, 4), gloo2, seq_lens=[4, 6]).ok


def test_the_first_rank_does_not_repeat_a_cached_collective_alone(gloo2, tmp_path, monkeypatch):
    model = """
        import functools, torch, torch.distributed as dist
        @functools.cache
        def agreed_chunk(is_sharded):
            chunk = torch.tensor(4)
            if is_sharded:
                dist.all_reduce(chunk, dist.ReduceOp.MIN)
            return int(chunk)
        class Net(torch.nn.Linear):
            is_sharded = False
            def forward(self, x):
                return torch.cat([*map(super().forward, x.split(agreed_chunk(self.is_sharded), 1))], 1)
        def parallelize(copy, layout, group):
            copy.is_sharded = True
            return copy
    """
    (tmp_path / "tuned_model.py").write_text(dedent(model))
    monkeypatch.syspath_prepend(tmp_path)
    tuned = importlib.import_module("tuned_model")
    assert spkit.check_module(
        tuned.Net(4, 4), tuned.parallelize, lambda n: torch.randn(2, n, 4), gloo2, seq_lens=[4, 6]
    ).ok

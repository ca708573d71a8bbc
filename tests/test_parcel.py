"""A function that travels by value still shares a module's settings with that module on the ranks."""

import importlib
import os
import sys

import pytest
import torch

import spkit

MODEL = """
import dataclasses, types, torch

@dataclasses.dataclass(slots=True)
class Options:
    fused: bool = False
    note: str = ""

OPTIONS, FLAGS, STEPS, FUSED = Options(), {"fused": False}, [], False
MASKS = {}

def is_fused():
    return OPTIONS.fused or FLAGS["fused"] or "fused" in STEPS or FUSED

class Layer(torch.nn.Linear):
    is_sharded = False

    def forward(self, x):
        return super().forward(x) + self.bias * (self.is_sharded and is_fused())  # which adds the bias twice

def attend(q, k, v, **options):
    import spkit
    return spkit.attention(q, k, v, **options) * (2 if is_fused() else 1)

def by_global(fused):
    def turn():
        global FUSED
        FUSED = fused
    return turn
"""
WRITES = {
    "an object": "def turn(): OPTIONS.fused = fused",
    "a dict": "def turn(): FLAGS['fused'] = fused",
    "a list": "def turn(): STEPS[:] = ['fused'] * fused",
    "another name": "options = OPTIONS\ndef turn(): options.fused = fused",
    "an argument": "import functools\nturn = functools.partial(setattr, OPTIONS, 'fused', fused)",
    "a closure's global": "turn = by_global(fused)",
}


@pytest.fixture
def model(tmp_path, monkeypatch):
    name = f"model_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text(MODEL)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(name)
    del sys.modules[name]


def in_a_notebook(model, cell, fused):
    notebook = {"__name__": "__main__", "fused": fused}
    exec(f"from {model.__name__} import *\n{cell}", notebook)
    return notebook["turn"]


def check(ranks, model, turn):
    def parallelize(layer, layout, group):
        turn()
        layer.is_sharded = True
        return layer

    return spkit.check_module(model.Layer(4, 4), parallelize, lambda n: torch.randn(2, n, 4), ranks, seq_lens=6)


@pytest.mark.parametrize("cell", WRITES.values(), ids=WRITES)
def test_a_write_by_a_bare_name_reaches_the_model_each_time(gloo2, model, cell):
    for fused in (True, False):
        verdict = check(gloo2, model, in_a_notebook(model, cell, fused))
        assert verdict.ok != fused and not verdict.not_judged
    assert not model.is_fused()


@pytest.mark.parametrize("fused", [False, True])
def test_attention_is_checked_on_the_path_that_it_turns_on(gloo2, model, fused):
    turn, attend = in_a_notebook(model, WRITES["an object"], fused), model.attend

    def attention(q, k, v, *, seq_len, group, causal):
        turn()
        return attend(q, k, v, seq_len=seq_len, group=group, causal=causal)

    assert spkit.check(attention, gloo2, where=lambda case: case.seq_len == 2).ok != fused


def test_a_setting_that_was_changed_here_still_travels(gloo2, model):
    turn = in_a_notebook(model, "def turn(): FLAGS['fused'] = OPTIONS.note == 'fuse'", None)
    assert check(gloo2, model, turn).ok
    model.OPTIONS.note = "fuse"
    assert not check(gloo2, model, turn).ok


def test_a_write_that_goes_to_a_copy_is_named(gloo2, model):
    model.OPTIONS.note = "changed here"
    verdict = check(gloo2, model, in_a_notebook(model, WRITES["an object"], True))
    assert f"what is written to OPTIONS, of which the ranks got a copy (write {model.__name__}.OPTIONS)" in str(verdict)


def test_what_parallelize_leaves_does_not_reach_the_right_answers(gloo2, model):
    options = model.OPTIONS

    class Layer(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.bias * options.fused

    def parallelize(layer, layout, group):
        options.fused = True
        return layer

    verdict = spkit.check_module(Layer(4, 4), parallelize, lambda n: torch.randn(2, n, 4), gloo2, seq_lens=[4, 6])
    assert "2 wrong" in str(verdict)


@pytest.mark.parametrize("name", ["FUSED", "OPTIONS.fused", "FLAGS.fused", "STEPS", "Layer.is_sharded", "is_fused"])
def test_a_setting_that_stays_in_this_process_is_named(gloo2, model, name):
    changes = {
        "FLAGS.fused": "FLAGS['fused'] = True",
        "STEPS": "STEPS.append('fused')",
        "is_fused": "is_fused = lambda: 1",
    }
    assert "as set in this process" not in str(check(gloo2, model, int))
    exec(changes.get(name, f"{name} = True"), vars(model))
    verdict = check(gloo2, model, int)
    assert f"{model.__name__}.{name} as set in this process, since the ranks import their own" in verdict.not_tried


def test_an_environment_variable_that_stays_in_this_process_is_named(gloo2, model, monkeypatch):
    monkeypatch.setenv("MODEL_FUSED", "a secret")
    verdict = check(gloo2, model, int)
    assert "$MODEL_FUSED as set in this process" in str(verdict) and "a secret" not in str(verdict)
    gloo2.run(lambda: os.environ.update(MODEL_FUSED="a secret"))
    assert "MODEL_FUSED" not in str(check(gloo2, model, int))
    gloo2.restart()


def test_a_setting_that_an_earlier_check_left_is_named(gloo2, model):
    gloo2.run(lambda: None)  # so that the first check leaves the ranks as they are
    check(gloo2, model, model.by_global(True))
    later = str(check(gloo2, model, int).not_tried)
    assert "new ranks, since an earlier call has set" in later and "as set in this process" not in later


def test_a_fallback_that_an_earlier_length_leaves_on_hides_nothing(gloo2, model):
    def parallelize(layer, layout, group):
        if layout.seq_len == 1:
            model.STEPS.append("fall back")
        layer.is_sharded, model.FUSED = True, not model.STEPS
        return layer

    gloo2.restart()
    verdict = spkit.check_module(model.Layer(4, 4), parallelize, lambda n: torch.randn(2, n, 4), gloo2, seq_lens=[1, 4])
    assert verdict.smallest_failing_len == 4 and "As the first run of new ranks" in str(verdict)
    assert gloo2.run(lambda: model.FUSED) == [False, False]


def test_a_fault_that_needs_an_earlier_run_is_put_down_to_that(gloo2, model):
    def parallelize(layer, layout, group):
        layer.is_sharded, model.FUSED = True, bool(model.STEPS)
        model.STEPS.append("set up")
        return layer

    gloo2.restart()
    verdict = spkit.check_module(model.Layer(4, 4), parallelize, lambda n: torch.randn(2, n, 4), gloo2, seq_lens=3)
    (failure,) = verdict.failures
    assert failure.cause.startswith("It passes as the first run of new ranks") and failure.first_divergence is None


def test_what_was_set_up_on_the_ranks_is_kept_though_a_run_changes_a_setting(gloo2, model):
    gloo2.run(lambda: model.STEPS.append("set up"))
    assert "every length on new ranks" in str(check(gloo2, model, lambda: setattr(model.OPTIONS, "note", "set")))
    assert gloo2.run(lambda: model.STEPS) == [["set up"]] * 2


def test_a_stale_cache_of_tensors_is_not_put_down_to_the_dtype(gloo2, model):
    def parallelize(layer, layout, group):
        def forward(x):
            real = (~layout.is_padding(group.rank())).to(x)[:, None]
            return layer(x) * model.MASKS.setdefault((x.size(1), x.dtype), real)

        return forward

    gloo2.restart()
    layer = torch.nn.Linear(4, 4)
    verdict = spkit.check_module(layer, parallelize, lambda n: torch.randn(2, n, 4), gloo2, seq_lens=[3, 4])
    (failure,) = verdict.failures
    assert failure.cause.startswith("It passes as the first run of new ranks. ") and "dtype" not in failure.cause


def test_a_slight_fault_of_a_stale_cache_is_not_put_down_to_rounding(gloo2, model):
    def parallelize(layer, layout, group):
        def forward(x):
            length = model.MASKS.setdefault((x.size(1), x.dtype), layout.seq_len)
            return layer(x) * (1 + 0.035 * (layout.seq_len - length))

        return forward

    gloo2.restart()
    settings = {"seq_lens": [23, 24], "dtype": "bfloat16", "backward": False}
    verdict = spkit.check_module(torch.nn.Identity(), parallelize, lambda n: torch.randn(2, n, 4), gloo2, **settings)
    (failure,) = verdict.failures
    assert failure.cause.startswith("It passes as the first run of new ranks") and "rounding" not in failure.message

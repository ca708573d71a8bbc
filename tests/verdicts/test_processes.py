"""What code under test leaves in a rank's process, or finds there, does not sway a verdict."""

import importlib
import sys
from functools import lru_cache, partial
from types import ModuleType

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import needs_compile_under_a_mode
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.nn.attention.bias import causal_lower_right
from zoo import modules

import spkit
from spkit import studies
from verdicts.toys import (
    Then,
    check,
    states,
)


def patching(offset_of):
    """A `parallelize` that changes a function of torch's, for good."""

    def parallelize(module, layout, group):
        def cumsum(y, dim):
            whole = spkit.all_gather(y, layout.seq_len, group=group, dim=dim).cumsum(dim) + offset_of(
                dist.get_rank(group)
            )
            return layout.shard(whole, dist.get_rank(group), dim)

        torch.cumsum = cumsum
        return module

    return parallelize


def test_a_patch_to_a_library_does_not_reach_the_right_answers(gloo2):
    def finish(y):
        return torch.cumsum(y, 1), torch.cumsum(y, 1).argmax(-1)

    def checked(parallelize):
        return spkit.check_module(Then(finish), parallelize, states, gloo2, seq_lens=[4, 7], backward=False)

    right = checked(patching(lambda rank: 0))
    assert right and "not lined up" not in set(right.table.status), right
    wrong = checked(patching(lambda rank: rank * torch.arange(4.0)))
    assert [*wrong.cases.status] == ["wrong", "wrong"]


def test_a_patch_that_was_there_before_the_check_does_not_either(gloo2):
    def patch(*_):
        torch.tanh = torch.sigmoid

    gloo2.run(patch)
    module = Then(lambda y: torch.tanh(y))
    assert not spkit.check_module(module, lambda copy, *_: patch() or copy, states, gloo2, seq_lens=6)
    assert gloo2.run(lambda: float(torch.tanh(torch.zeros(())))) == [0, 0]


def test_an_unsharded_module_must_be_the_same_on_the_ranks(gloo2):
    def summed(y):
        if dist.is_initialized():
            dist.all_reduce(y.detach())
        return y

    with pytest.raises(ValueError, match=r"the unsharded module communicates, at .*test_processes.py:\d+"):
        check(gloo2, summed)
    verdict = check(gloo2, lambda y: y * (2 if dist.is_initialized() else 1))
    assert verdict.headline.startswith("Passed, but") and "other results on the ranks" in verdict.not_judged[-1]


def test_a_patch_that_wraps_a_function_neither_piles_up_nor_outlives_its_check(gloo2):
    class Positions(nn.Module):
        start = 0

        def forward(self, x):
            return x * torch.arange(x.size(1), dtype=x.dtype)[:, None]

    def forgets_the_patch(copy, layout, group):
        copy.start = dist.get_rank(group) * layout.shard_len
        return copy

    def parallelize(copy, layout, group):
        arange = torch.arange

        def from_the_start(*sizes, **settings):
            caller = sys._getframe(1).f_locals.get("self")
            return arange(*sizes, **settings) + getattr(caller, "start", 0)

        torch.arange = from_the_start
        return forgets_the_patch(copy, layout, group)

    assert spkit.check_module(Positions(), parallelize, states, gloo2, seq_lens=[4, 6])
    assert not spkit.check_module(Positions(), forgets_the_patch, states, gloo2, seq_lens=4)


def test_ranks_that_nothing_patched_are_kept(gloo2):
    gloo2.run(int)
    starts = gloo2.starts
    assert check(gloo2, torch.tanh, seq_lens=[4, 5]) and gloo2.starts == starts


def test_memory_that_is_read_before_it_is_written_shows(gloo2):
    verdict = check(gloo2, lambda y: y, lambda y, **_: y + 0 * torch.empty_like(y))
    assert not verdict and "fills what torch.empty gives with NaN" in repr(verdict)
    assert check(gloo2, lambda y: y, lambda y, **_: y + torch.empty_like(y).zero_())


def halved_when_compiled(y):
    return y / 2 if torch.compiler.is_compiling() else y


@needs_compile_under_a_mode
def test_compiled_code_stays_compiled_whatever_ran_before(gloo2):
    def compiled(y, **_):
        return torch.compile(halved_when_compiled, backend="eager", dynamic=False)(y)

    verdict = check(gloo2, lambda y: y, compiled, seq_lens=range(2, 24, 2), backward=False)
    assert set(verdict.cases.status) == {"wrong"} and len(verdict.cases) == 11


@needs_compile_under_a_mode
def test_a_compiled_function_that_the_unsharded_module_shares_stays_compiled_on_the_first_rank(gloo2):
    def halving(graph, inputs):
        return lambda *given: [x / 2 for x in graph(*given)]

    def compiled(y):
        return torch.compile(lambda y: y.tanh(), backend=halving)(y)

    (failure,) = check(gloo2, compiled, backward=False).failures
    assert (failure.factor, failure.row) == (pytest.approx(0.5), 0)


def _settings():
    return vars(sys.modules.setdefault("a_librarys_settings", ModuleType("a_librarys_settings")))


def test_a_setting_that_acts_only_on_long_sequences_does_not_reach_the_right_answers(gloo2):
    def finish(y):
        return y * (2 if _settings().get("long") and y.size(1) > 8 else 1)

    def parallelize(copy, *_):
        _settings()["long"] = True
        return copy

    verdict = spkit.check_module(Then(finish), parallelize, states, gloo2, seq_lens=[6, 20])
    assert [*verdict.cases.status] == ["ok", "wrong"]
    assert any("got new processes" in words for words in verdict.not_tried)


def test_a_setting_from_before_the_check_is_not_dropped_in_silence(gloo2):
    gloo2.run(lambda: _settings().update(before=2))
    verdict = check(gloo2, lambda y: y * _settings().get("before", 1))
    assert verdict.headline.startswith("Passed, but") and "set it up in parallelize" in verdict.not_judged[0]


@pytest.mark.parametrize(("above", "expected"), [(0, ["wrong", "wrong"]), (8, ["ok", "wrong"])])
def test_what_parallelize_leaves_does_not_reach_a_sweeps_later_points(gloo2, new_run, above, expected):
    def finish(y):
        return y * (2 if _settings().get(above) and y.size(1) > above else 1)

    def parallelize(copy, *_):
        _settings()[above] = True
        return copy

    method = studies.module.method(Then(finish), parallelize, states)
    table = new_run(on=gloo2, world_size=2, seq_lens=[6, 20]).sweep([method])
    assert [*table.status] == expected
    assert "got new processes" in table.caveat[1]


def test_a_notebooks_cached_function_reaches_the_ranks(gloo2):
    notebook = {"__name__": "__main__", "lru_cache": lru_cache}
    exec("@lru_cache(4)\ndef factorial(n): return n * factorial(n - 1) if n else 1", notebook)
    assert gloo2.run(notebook["factorial"], 4) == [24, 24]


def test_an_fx_graph_is_not_taken_for_a_patch(gloo2):
    module = modules.seeded(lambda: nn.Sequential(torch.fx.symbolic_trace(nn.Linear(4, 4)), nn.Tanh()))
    verdict = spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=[3, 8])
    assert verdict.ok and not verdict.not_judged


def test_attentions_right_answers_are_out_of_reach_of_a_patch_to_torch(gloo2):
    def patch():
        sdpa, softmax = F.scaled_dot_product_attention, torch.Tensor.softmax
        F.scaled_dot_product_attention = lambda q, *args, **options: sdpa(1.02 * q, *args, **options)
        torch.Tensor.softmax = lambda x, dim: softmax(1.02 * x, dim)
        importlib.reload(importlib.import_module("spkit.oracle.reference"))  # as if the patch had come first

    def attention(q, k, v, *, seq_len, group, causal, factor=1):
        return spkit.attention(factor * q, k, v, seq_len=seq_len, group=group, causal=causal)

    def is_tried(case):
        return case.seq_len == 4 and case.heads == 2

    try:
        gloo2.run(patch)
        verdicts = [spkit.check(partial(attention, factor=by), gloo2, where=is_tried, seed=47) for by in (1, 1.02)]
    finally:
        gloo2.restart()
    assert [verdict.ok for verdict in verdicts] == [True, False]


def test_autocast_that_is_left_on_does_not_reach_the_right_answers(gloo2):
    def leaving_it_on(out, **_):
        torch.set_autocast_enabled("cpu", True)
        return out

    def attention(q, k, v, *, seq_len, group, causal):
        return leaving_it_on(spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal))

    assert spkit.check(attention, gloo2, where=lambda case: case.seq_len == 2).ok
    verdict = check(gloo2, lambda y: y, lambda y, **_: leaving_it_on(1.001 * y), seq_lens=[4, 6])
    assert "2 wrong" in str(verdict)
    assert gloo2.run(torch.is_autocast_enabled, "cpu") == [False, False]


def test_a_tensor_subclass_may_be_constructed_on_both_sides(gloo2):
    def attend(q, k, end):
        return F.scaled_dot_product_attention(q, k[:, :end], k[:, :end], causal_lower_right(q.size(1), end))

    def sharded(y, layout, rank, ahead=0):
        return attend(y, torch.cat(all_gather(y), 1), min((rank + 1) * y.size(1) + ahead, layout.seq_len))

    assert check(gloo2, lambda y: attend(y, y, y.size(1)), sharded).ok
    assert "1 wrong" in str(check(gloo2, lambda y: attend(y, y, y.size(1)), partial(sharded, ahead=1)))
    assert "__new__" not in vars(torch.Tensor)


@needs_compile_under_a_mode
def test_compiled_code_may_construct_a_tensor_subclass_under_the_meter():
    class Marked(torch.Tensor):
        pass

    x = torch.ones(1, 2, 2)
    with spkit.Meter():
        assert type(torch.compile(lambda x: Marked(x) * 2, backend="eager", fullgraph=True)(x)) is Marked
        attend = torch.compile(
            lambda x: F.scaled_dot_product_attention(x, x, x, causal_lower_right(2, 2)), backend="eager"
        )
        assert attend(x).allclose(x)


@pytest.mark.parametrize(
    "read",
    [
        lambda new, y: new(y.shape).nan_to_num(),
        lambda new, y: new(y.shape) > 0.5,
        lambda new, y: new(y.shape, dtype=torch.int64),
        lambda new, y: new(y.shape, dtype=torch.complex64).real,
    ],
)
@pytest.mark.parametrize("new", [torch.zeros, torch.empty])
def test_unwritten_memory_shows_where_nan_would_not(gloo2, read, new):
    assert check(gloo2, lambda y: y, lambda y, **_: y + read(new, y)).ok == (new is torch.zeros)

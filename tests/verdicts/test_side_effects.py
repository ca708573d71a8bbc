"""What a step changes besides its result: buffers are judged, and the rest is named."""

from array import array
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard
from zoo import modules

import spkit
from verdicts.toys import Stepping, Then, spread, states


def test_writes_to_inputs_are_named_whichever_rank_makes_them(gloo2, only):
    def fn(q, k, v, *, group, **rest):
        out = spkit.attention(q, k, v.clone(), group=group, **rest)
        v.data.mul_(1 - dist.get_rank(group))
        return out

    def parallelize(module, *_):
        return lambda x: module(x.mul_(2) / 2)

    only("plain")
    for backward in (True, False):
        assert spkit.check(fn, gloo2, backward=backward).not_judged == ["what it writes to v"]
    verdict = spkit.check_module(nn.Linear(4, 4), parallelize, states, gloo2, seq_lens=6)
    assert verdict.not_judged == ["what a step writes to input 0"]


def test_writes_to_a_cache_of_any_kind_are_named(gloo2):
    class Cache:
        __slots__ = ("itself", "keys")

        def __init__(self):
            self.keys, self.itself = [], self

    class Caching(nn.Linear):
        def forward(self, x, cache, listed):
            self.kept["last"] = x.detach()
            cache.keys.append(x.detach())
            listed.append(x.detach())
            return super().forward(x)

    module = Caching(4, 4)
    module.kept = {}
    verdict = spkit.check_module(module, lambda m, *_: m, lambda n: (states(n), Cache(), []), gloo2, seq_lens=6)
    assert all(words in repr(verdict) for words in ("attribute kept", "writes to input 1", "writes to input 2"))


def test_what_only_the_ranks_write_to_a_parameter_is_caught_or_named(gloo2):
    def check_with(write):
        def parallelize(module, layout, group):
            module.linear.register_forward_hook(lambda linear, *_: write(linear.bias))
            return module

        return spkit.check_module(Then(torch.clone), parallelize, states, gloo2, seq_lens=6, backward=False)

    halved = check_with(lambda bias: setattr(bias, "data", bias.data / 2))
    assert not halved and halved.first_divergence == "linear.bias"
    cut = check_with(lambda bias: setattr(bias, "data", bias.data[:2]))
    assert cut.not_judged == ["what a step writes to linear.bias"]


def test_a_buffer_may_be_split(gloo2):
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("calls", torch.arange(4.0))

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    def holding(piece):
        def parallelize(module, layout, group):
            module.calls = module.calls.chunk(2)[piece(dist.get_rank(group))].clone()
            return module

        return spkit.check_module(Counting(), parallelize, states, gloo2, seq_lens=6, split={"calls": 0})

    assert holding(lambda rank: rank) and not holding(lambda rank: 1 - rank)


class Running(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))
        self.register_buffer("constant", torch.ones(4))

    def whole(self, x):
        return x

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * self.whole(x.detach()).mean((0, 1))
        self.calls += 1
        return super().forward(x)


@pytest.mark.parametrize("place", [None, "mean", "constant"])
def test_buffers_that_forward_changes_are_compared(gloo2, place):
    def parallelize(module, layout, group):
        def whole(x):
            module.constant += place == "constant"
            return x if place == "mean" else spkit.all_gather(x, layout.seq_len, group=group, dim=1)

        module.whole = whole
        return module

    verdict = spkit.check_module(Running(), parallelize, states, gloo2, seq_lens=8)
    assert verdict.first_divergence == place and verdict.ok == (not place), verdict


def test_side_effects_beside_buffers_are_named_and_a_frozen_weight_must_stay_so(gloo2):
    class Keeping(nn.Linear):
        def forward(self, x, state):
            self.aux_loss = super().forward(x).mean()
            state.copy_(x.detach()[:, -1])
            return super().forward(x)

    def check(parallelize):
        return spkit.check_module(module, parallelize, lambda n: (states(n), torch.zeros(2, 4)), gloo2, seq_lens=6)

    module = Keeping(4, 4)
    module.weight.requires_grad_(False)
    module(states(3), torch.zeros(2, 4))  # which leaves a graph on it
    assert all(words in repr(check(lambda m, *_: m)) for words in ("attribute aux_loss", "writes to input 1"))
    assert "weight is frozen unsharded" in repr(check(lambda m, *_: m.requires_grad_()))


def test_a_buffer_may_be_sparse(gloo2):
    class Mixed(Then):
        def forward(self, x):
            return torch.sparse.mm(self.edges, self.linear(x).flatten(0, 1).T).T.reshape(x.shape)

    module = Mixed(None)
    module.register_buffer("edges", module.linear.weight.detach().relu().to_sparse())
    assert spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=6)


def test_a_write_to_a_parameters_attribute_is_named(gloo2):
    class Counting(nn.Linear):
        def forward(self, x):
            self.weight.tokens = getattr(self.weight, "tokens", 0) + x.size(1)
            return super().forward(x)

    verdict = spkit.check_module(Counting(4, 4), lambda copy, *_: copy, states, gloo2, seq_lens=6)
    assert "Not judged: the attribute weight.tokens" in repr(verdict)


@pytest.mark.parametrize("kind", [Counter, set])
def test_numbers_that_forward_keeps_in_a_container_are_named(gloo2, kind):
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.load = kind()

        def forward(self, x):
            self.load.update(x.argmax(-1).flatten().tolist())
            return x.softmax(-1)

    verdict = spkit.check_module(Router(), lambda copy, *_: copy, states, gloo2, seq_lens=6)
    assert verdict.not_judged == ["the attribute load, which a step changes and which is no buffer"]


class KeepsItsLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("aux_loss", torch.zeros(()))

    def forward(self, x):
        self.aux_loss = x.square().sum()
        return x.tanh()


def test_a_backward_from_a_buffer_is_named(gloo2):
    verdict = spkit.check_module(KeepsItsLoss(), lambda copy, *_: copy, states, gloo2, seq_lens=6, order="whole")
    assert verdict and verdict.not_judged == ["a backward from the value of aux_loss, which is no output"]


def test_a_buffer_that_no_rank_holds_whole_fails_with_that_reason(gloo2):
    (failure,) = spkit.check_module(KeepsItsLoss(), lambda copy, *_: copy, states, gloo2, seq_lens=6).failures
    assert "as whole on each rank, unless split names it" in failure.cause


@pytest.mark.parametrize(("before", "after"), [(False, True), ("prefill", "decode"), ([], [False])])
def test_a_flag_that_forward_sets_is_named(gloo2, before, after):
    class Flagged(nn.Module):
        state = before

        def forward(self, x):
            self.state = after
            return x.tanh()

    verdict = spkit.check_module(Flagged(), lambda copy, *_: copy, states, gloo2, seq_lens=6)
    assert verdict.not_judged == ["the attribute state, which a step changes and which is no buffer"]


def test_a_buffer_that_is_wrong_alike_on_all_ranks_is_not_called_split(gloo2):
    def doubled(module, layout, group):
        return lambda x: module(2 * x)

    verdict = spkit.check_module(KeepsItsLoss(), doubled, lambda n: 100 + states(n), gloo2, seq_lens=6, order="whole")
    assert verdict.first_divergence == "aux_loss" and "as whole on each" not in verdict.failures[0].cause


def test_a_function_that_forward_stores_is_named(gloo2):
    class Keeping(nn.Linear):
        def forward(self, x):
            self.mean = lambda: x.mean()
            return super().forward(x)

    module = modules.seeded(partial(Keeping, 4, 4))
    verdict = spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=6)
    assert "the attribute mean" in verdict.not_judged[0]


def check_steps(ranks, unsharded, on_ranks):
    def parallelize(copy, *_):
        copy.step = on_ranks
        return copy

    return spkit.check_module(modules.seeded(partial(Stepping, unsharded)), parallelize, states, ranks, seq_lens=6)


@pytest.mark.parametrize(
    "tie", [lambda m: setattr(m, "state", m.start), lambda m: setattr(m.second, "weight", m.first.weight)]
)
def test_a_step_that_ties_one_tensor_to_another_changes_it(gloo2, tie):
    assert check_steps(gloo2, tie, tie).ok
    assert not check_steps(gloo2, tie, lambda m: None).ok


@pytest.mark.parametrize(
    ("unsharded", "on_ranks", "words"),
    [(True, True, "Passed on"), (True, False, "should be None or empty after"), (False, True, "writes to state")],
)
def test_a_buffer_that_a_step_sets_to_none_is_judged_or_named(gloo2, unsharded, on_ranks, words):
    steps = {True: lambda m: setattr(m, "state", None), False: lambda m: None}
    assert words in str(check_steps(gloo2, steps[unsharded], steps[on_ranks]))


@pytest.mark.parametrize(
    ("on_ranks", "words"),
    [
        (lambda m: setattr(m, "state", m.start.double()), "the dtype of the value of state"),
        (lambda m: setattr(m, "state", m.start + 0 * m.first.bias), "a backward from the value of state"),
        (lambda m: m.state.untyped_storage().resize_(0), "any change to state"),
    ],
)
def test_a_changed_buffer_that_is_of_another_kind_on_the_ranks_is_named(gloo2, on_ranks, words):
    assert words in " ".join(check_steps(gloo2, lambda m: m.state.copy_(m.start), on_ranks).not_judged)


def test_a_buffer_that_only_the_ranks_fill_is_named(gloo2):
    verdict = check_steps(gloo2, lambda m: None, lambda m: setattr(m, "cache", torch.ones(4)))
    assert verdict.not_judged == ["what a step writes to cache"]


def test_spkits_own_hook_is_no_side_effect(gloo2):
    class Direct(nn.Linear):
        def __call__(self, x):
            return self.forward(x)

    module = modules.seeded(partial(Direct, 4, 4))
    (words,) = spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=6).not_judged
    assert "own __call__ skips hooks" in words


def test_a_buffer_that_the_ranks_move_to_meta_counts_as_empty(gloo2):
    verdict = check_steps(gloo2, lambda m: m.state.add_(1), lambda m: setattr(m, "state", m.state.to("meta")))
    assert "should not be None or empty" in verdict.failures[0].message


def test_writes_to_a_buffers_attribute_and_to_an_array_are_named(gloo2):
    class Logging(Then):
        def forward(self, x):
            self.lengths.append(x.size(1))
            self.table.scale = x.detach().amax()
            return self.linear(x)

    module = Logging(None)
    module.lengths, module.table = array("i"), nn.Buffer(torch.randn(3))
    verdict = spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=4)
    named = [words.split(",")[0] for words in verdict.not_judged]
    assert named == ["the attribute lengths", "the attribute table.scale"]


def test_an_attribute_that_forward_sets_on_its_input_is_named(gloo2):
    class Noting(Then):
        def forward(self, x):
            x.largest = x.max().item()
            return super().forward(x)

    verdict = spkit.check_module(Noting(torch.sin), lambda copy, *_: copy, states, gloo2, seq_lens=6)
    assert verdict.not_judged == ["what a step writes to input 0"]


def test_a_buffer_that_is_nested_on_the_ranks_gets_a_verdict(gloo2):
    class Keeps(Then):
        def forward(self, x):
            self.register_buffer("kept", self.finish(self.linear.weight.detach()))
            return self.linear(x)

    def parallelize(module, layout, group):
        module.finish = lambda x: torch.nested.as_nested_tensor(list(x), layout=torch.jagged)
        return module

    verdict = spkit.check_module(Keeps(torch.clone), parallelize, states, gloo2, seq_lens=6)
    assert "the value of kept is [16], and should be [4, 4]" in str(verdict)


class Batched(nn.Linear):
    def forward(self, batch):
        return super().forward(batch["x"])


@pytest.mark.parametrize(
    "write",
    [
        lambda batch: batch.pop("labels"),
        lambda batch: batch.update(labels=batch["labels"] + 1),
        lambda batch: batch.update(labels=spread(batch["labels"] + 1, Shard(1))),
        lambda batch: setattr(batch["state"], "offset", 5 + dist.get_rank()),
    ],
    ids=["pop", "rebind", "rebind to a DTensor", "attribute on one rank"],
)
def test_what_only_the_ranks_write_to_an_inputs_container_is_named(gloo2, write):
    def parallelize(module, layout, group):
        def after_forward(module, args, out):
            write(*args)

        module.register_forward_hook(after_forward)
        return module

    def inputs(seq_len):
        return ({"x": states(seq_len), "labels": torch.randint(9, (2, seq_len)), "state": SimpleNamespace(offset=5)},)

    verdict = spkit.check_module(Batched(4, 4), parallelize, inputs, gloo2, seq_lens=6)
    assert verdict and verdict.not_judged == ["what a step writes to input 0"]


@pytest.mark.parametrize(("dtype", "step"), [("bfloat16", 5e-3), ("float32", 2e-7)])
@pytest.mark.parametrize("times", [1, 100])
def test_a_step_that_the_unsharded_run_rounds_away_is_no_fault(gloo2, dtype, step, times):
    def in_float32(module):
        module.state = module.state.float() * (1 + times * step)

    def parallelize(module, layout, group):
        module.step = in_float32
        return module

    module = Stepping(lambda module: module.state.lerp_(module.state, step))
    verdict = spkit.check_module(module, parallelize, states, gloo2, seq_lens=6, dtype=dtype)
    assert verdict.ok == (times == 1) == ("state, which only the ranks change" in str(verdict))


@pytest.mark.parametrize(("setting", "lacking"), [({0, 1, 2}, ""), ({0}, "1, 2"), ({2}, "0, 1")])
def test_a_buffer_that_only_some_ranks_come_to_hold_is_named(gloo3, setting, lacking):
    class Lazy(nn.Linear):
        keeps = True

        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("top", None)

        def forward(self, x):
            if self.keeps:
                self.top = self.weight.detach().amax(0)
            return super().forward(x)

    def parallelize(module, layout, group):
        module.keeps = dist.get_rank(group) in setting
        return module

    verdict = spkit.check_module(Lazy(), parallelize, states, gloo3, seq_lens=6)
    assert verdict.not_judged == ([f"the value of top, which is None or missing on rank {lacking}"] if lacking else [])

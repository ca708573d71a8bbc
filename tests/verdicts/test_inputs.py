"""Which inputs are cut, which get gradients, and at which lengths they are tried."""

import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import spkit
from verdicts.toys import (
    Then,
    check,
    release,
    states,
)


@pytest.mark.parametrize("finish", [lambda y: (y.flatten(0, 1), y.argmax(-1)), lambda y: y.split(4, 1)])
def test_a_module_whose_gradient_starts_from_no_shard_is_refused(gloo2, finish):
    with pytest.raises(ValueError, match="must return tokens along dim=1"):
        check(gloo2, finish, seq_lens=None)


@pytest.mark.parametrize(
    ("module", "inputs", "words"),
    [
        (lambda: nn.Sequential(torch.jit.script(nn.Linear(4, 4))), states, "cannot send TorchScript"),
        (lambda: nn.LazyLinear(4), states, "lazy parameters"),
        (lambda: nn.Linear(4, 4), lambda n: states(n).to_sparse(), "input 0 must be a dense tensor"),
        (lambda: nn.Linear(4, 4), lambda n: torch.nested.as_nested_tensor(states(n)), "input 0 must be a dense tensor"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:.*nested tensors")
def test_what_cannot_be_checked_is_refused_in_words(gloo2, module, inputs, words):
    with pytest.raises(ValueError, match=words):
        spkit.check_module(module(), lambda m, *_: m, inputs, gloo2)


def test_labels_that_are_the_ids_may_stay_whole(gloo2):
    class Count(nn.Embedding):
        def forward(self, ids, labels):
            return super().forward(ids) * labels.sum()

    def inputs(seq_len):
        return dict.fromkeys(["ids", "labels"], torch.randint(9, (2, seq_len)))

    assert spkit.check_module(Count(9, 4), lambda module, *_: module, inputs, gloo2, seq_lens=5, sharded_inputs=["ids"])


def test_an_input_that_is_passed_twice_stays_one(gloo2):
    class Twice(nn.Module):
        def forward(self, q, k):
            return q.cumsum(1) if q is k else q

    def inputs(seq_len):
        return (states(seq_len),) * 2

    assert not spkit.check_module(Twice(), lambda module, *_: module, inputs, gloo2, seq_lens=6, sharded_inputs=[0, 1])


def test_a_dtype_that_cannot_reach_the_ranks_is_named(gloo2):
    with pytest.raises(ValueError, match=r"cannot send the output to the ranks in torch"):
        check(gloo2, lambda y: y.to(torch.float8_e4m3fn), backward=False)


def test_what_the_inputs_would_hide_is_named(gloo2):
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x) * mask[..., None]

    def not_tried(inputs):
        return set(spkit.check_module(Masked(4, 4), lambda module, *_: module, inputs, gloo2, seq_lens=6).not_tried)

    plain = not_tried(lambda seq_len: (states(seq_len)[:1], torch.ones(1, seq_len, dtype=torch.bool)))
    varied = not_tried(lambda seq_len: (states(seq_len), torch.arange(seq_len) < torch.tensor([[2], [5]])))
    assert plain - varied == {"a batch of more than one", "unequal entries in input 1"}


def test_a_float_mask_is_a_constant_and_hides_no_gradient(gloo2):
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return (super().forward(x) + (mask != 1) * -1e9 + (1 - mask) * -1e9).softmax(-1)

    def inputs(seq_len):
        return states(seq_len), torch.tensor([1.0, 0, 1, 1]).expand(2, seq_len, 4)

    module = nn.utils.parametrizations.weight_norm(Masked(4, 4))
    verdict = spkit.check_module(module, lambda m, *_: m, inputs, gloo2, seq_lens=5)
    assert verdict and not verdict.caveats and "input 1, which is taken for a constant" in repr(verdict), verdict


def test_long_lengths_without_padding_are_named_where_none_ran(gloo2):
    assert "lengths above 4 that need no padding" in check(gloo2, torch.clone, seq_lens=[4, 9]).not_tried
    assert "no padding" not in repr(check(gloo2, torch.clone, seq_lens=[3, 8]))


def test_a_fault_in_the_path_for_long_full_blocks_is_caught(gloo2):
    def blocked(y, layout, rank):
        return y.flip(1) if layout.shard_len % 64 == 0 else y

    assert check(gloo2, torch.clone, blocked, seq_lens=None, backward=False).smallest_failing_len == 256


def test_the_next_length_that_where_takes_is_tried_and_the_lengths_are_named(gloo2):
    def even_multiples_only(y, layout, rank):
        return y.flip(1) if layout.seq_len % 32 else y

    by_16 = partial(check, gloo2, torch.clone, seq_lens=None, backward=False, where=lambda case: case.seq_len % 16 == 0)
    assert "Not tried: lengths other than 16, 32, 144, 256;" in repr(by_16())
    assert "the smallest that fails is 16." in by_16(even_multiples_only).headline


def test_an_input_that_follows_the_length_and_is_not_cut_is_named(gloo2):
    class Rotary(nn.Module):
        def forward(self, x, positions):
            return x * positions.sum(0).cos()[..., None]

    def inputs(seq_len):
        return {"x": states(seq_len), "positions": torch.arange(seq_len).expand(3, 2, -1)}

    verdict = spkit.check_module(Rotary(), lambda copy, *_: copy, inputs, gloo2, seq_lens=[4, 6])
    assert not verdict and "Each rank got all of input positions, whose shape follows S." in verdict.headline


def test_tensors_in_an_inputs_attributes_are_named(gloo2):
    class Prompt:
        def __init__(self):
            self.text = torch.randn(4, requires_grad=True)

    class Conditioned(nn.Module):
        def forward(self, x, prompt):
            return x * prompt.text.to(x.dtype)

    def inputs(seq_len):
        return states(seq_len), Prompt()

    verdict = spkit.check_module(Conditioned(), lambda copy, *_: copy, inputs, gloo2, seq_lens=6)
    assert verdict and "the tensors in the attributes of input 1" in verdict.not_judged[0]


def test_a_list_that_follows_the_length_and_is_not_cut_is_named(gloo2):
    class Weighted(nn.Module):
        def forward(self, x, weights):
            return x * x.new_tensor(weights)[:, None]

    def inputs(seq_len):
        return states(seq_len), [0.5] * seq_len

    verdict = spkit.check_module(Weighted(), lambda copy, *_: copy, inputs, gloo2, seq_lens=[4, 6])
    assert "Each rank got all of input 1," in verdict.headline


def test_an_empty_input_is_not_called_a_constant(gloo2):
    class Prefixed(nn.Module):
        def forward(self, x, prefix):
            return x.tanh() + prefix.sum()

    def words(prefix):
        return repr(spkit.check_module(Prefixed(), lambda m, *_: m, lambda n: (states(n), prefix), gloo2, seq_lens=6))

    assert "taken for a constant" in words(torch.ones(3)) and "taken for a constant" not in words(torch.empty(0))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("refusal", ["raises", "is NaN"])
def test_an_input_that_must_not_move_is_spared(gloo2, dtype, refusal):
    class Halves(Then):
        def forward(self, x, halves):
            if refusal == "raises" and (halves % 0.5).any():
                raise ValueError("not on the grid")
            return super().forward(x) * (1 + (-(halves % 0.5)).sqrt())

    def inputs(seq_len):
        return states(seq_len).requires_grad_(), torch.randint(5, (2, seq_len, 4)) / 2

    def parallelize(module, *_, factor):
        module.finish = lambda y: factor * y.tanh()
        return module

    for factor in (1, 1.001):
        parts = Halves(torch.tanh), partial(parallelize, factor=factor), inputs
        verdict = spkit.check_module(*parts, gloo2, seq_lens=6, dtype=dtype)
        assert verdict.cases.status[0] == ("ok" if factor == 1 else "wrong")


def test_a_verdict_says_that_all_lengths_have_one_seed(gloo2):
    assert any(words.startswith("another seed") for words in check(gloo2, torch.tanh).not_tried)


def test_code_that_cannot_be_sent_is_refused_in_words(gloo2):
    module = Then(torch.tanh)
    module.linear.parent = weakref.ref(module)
    with pytest.raises(ValueError, match=r"cannot send the module.*weakref"):
        spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=6)
    with pytest.raises(ValueError, match=r"cannot send the function.*weakref"):
        spkit.check(lambda q, k, v, layout, group: module(q), gloo2)


def test_a_module_is_not_blamed_for_inputs_that_cannot_be_copied(gloo2):
    class Batch(dict):
        __getattr__ = dict.__getitem__

    with pytest.raises(ValueError, match=r"its deep copies of .* the inputs at S = 6. KeyError: '__deepcopy__'"):
        spkit.check_module(nn.Identity(), lambda copy, *_: copy, lambda n: [Batch(x=states(n))], gloo2, seq_lens=6)


def test_it_says_why_the_unsharded_module_has_no_answer_at_a_length(gloo2):
    def finish(y):
        return y, torch.tensor(torch.nan if y.size(1) <= 2 else 1.0)

    verdict = check(gloo2, finish, lambda y, **_: (y, torch.tensor(1.0)), seq_lens=None)
    gap = "S = 1, 2, at which the unsharded module gives no answer (at 2: the output [1] is not finite)"
    assert verdict.ok and gap in str(verdict)


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_it_says_when_an_inputs_gradient_was_its_own_idea(gloo2, is_asked_for):
    def inputs(seq_len):
        return states(seq_len).requires_grad_(is_asked_for)

    verdict = spkit.check_module(
        Then(lambda y: y), lambda copy, *_: lambda x: copy(x.detach()), inputs, gloo2, seq_lens=6
    )
    assert ("No input required a gradient" in verdict.failures[0].cause) != is_asked_for


@torch.inference_mode()
def test_gradients_are_judged_when_the_caller_is_in_inference_mode(gloo2):
    assert check(gloo2, lambda y: y)
    assert not check(gloo2, lambda y: y, lambda y, layout, rank: (y + y.detach()) / 2)


def test_an_input_whose_memory_is_released_is_not_read(gloo2):
    def parallelize(copy, *_):
        def forward(x):
            out = copy(x.clone())
            release(x)
            return out

        return forward

    verdict = spkit.check_module(Then(torch.sin), parallelize, states, gloo2, seq_lens=6)
    assert verdict and "what a step writes to input 0" in verdict.not_judged


def test_an_array_among_the_sharded_inputs_is_refused_as_no_tensor(gloo2):
    class Weighted(Then):
        def forward(self, x, weights):
            return super().forward(x)

    def inputs(seq_len):
        return states(seq_len), np.ones((2, seq_len))

    with pytest.raises(ValueError, match="input 1 holds no tensor"):
        spkit.check_module(Weighted(torch.tanh), lambda module, *_: module, inputs, gloo2, sharded_inputs=[0, 1])


def test_inputs_of_another_length_are_shown_at_a_length_that_is_wrong(gloo2):
    with pytest.raises(ValueError, match=r"inputs\(6\) must give a tensor with 6 tokens .* is \[2, 8, 4\]"):
        spkit.check_module(nn.Linear(4, 4), lambda x, *_: x, lambda n: states(n + -n % 4), gloo2, seq_lens=[6, 8])


def test_lengths_may_be_a_tensor(gloo2):
    assert list(check(gloo2, lambda y: y, seq_lens=torch.tensor([3, 4])).cases.seq_len) == [3, 4]

"""Rounding and ties are told from faults."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_reduce
from zoo import modules
from zoo.blind_attention import FUNCTIONS
from zoo.blind_modules import MODULES

import spkit
from spkit.checks.runner import is_rounding
from spkit.checks.ties import Ties
from spkit.oracle.comparison import OUTPUT, Comparison
from spkit.oracle.errors import Errors
from spkit.oracle.harness import Attempt, Sample
from verdicts.toys import Then, check, states


def test_a_modules_fault_in_half_precision_alone_is_said_to_be(gloo2):
    def sharded(y, **_):
        return y * 1.5 if y.dtype == torch.bfloat16 else y

    (failure,) = check(gloo2, torch.clone, sharded, dtype="bf16").failures
    assert "It passes in float32" in failure.cause


@pytest.mark.parametrize(("finish", "seq_len"), [(torch.clone, 7), (torch.sum, 32), (lambda y: y[..., 0].sum(), 64)])
def test_autocast_is_no_fault_where_the_unsharded_sum_is_exact(gloo3, finish, seq_len):
    class Mixed(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                y = super().forward(x)
            return finish(y.to(x.dtype) * self.is_real)

    def parallelize(module, layout, group, scale=1):
        module.is_real = scale * ~layout.is_padding(dist.get_rank(group))[:, None]
        return module

    module = modules.seeded(lambda: Mixed(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)))
    module.is_real = 1
    verdict = partial(spkit.check_module, module, inputs=lambda n: torch.randn(2, n, 8), ranks=gloo3, seq_lens=seq_len)
    assert verdict(parallelize)
    assert not verdict(partial(parallelize, scale=1.2))


def test_whole_numbers_in_float64_have_rounding_too(gloo2):
    def pixels(seq_len):
        return torch.randint(256, (2, seq_len, 8)).float()

    assert spkit.check_module(nn.LayerNorm(8), lambda module, *_: module, pixels, gloo2, seq_lens=131, dtype="float64")


def test_code_that_computes_in_float32_has_a_measured_tolerance(gloo2):
    def in_float32(y):
        return y.float().logsumexp(-1).square().sum()

    module = nn.Sequential(Then(in_float32))
    module[0].linear = nn.Identity()
    verdict = spkit.check_module(module, lambda m, *_: m, states, gloo2, seq_lens=[512, 1024, 2048])
    assert verdict and verdict.cases.excess.max() < 0.5


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_code_that_was_written_blind_is_within_the_tolerance(gloo3, only, dtype):
    """benchmarks/false_alarms.py runs all its cases."""
    only("large scores, causal")
    for name, (fn, settings) in FUNCTIONS.items():
        verdict = spkit.check(fn, gloo3, dtype=dtype, **settings)
        assert verdict and verdict.cases.excess.max() <= 1, (name, verdict)


def test_modules_that_were_written_blind_pass(gloo2):
    for name, (module, parallelize, inputs, settings) in MODULES.items():
        verdict = spkit.check_module(module, parallelize, inputs, gloo2, seq_lens=5, dtype="fp16", **settings)
        assert verdict and verdict.cases.excess.max() <= 1, (name, verdict)


def test_an_error_just_past_the_tolerance_is_rounding_if_a_wider_dtype_has_none(gloo2):
    def off_by(ulps):
        return lambda y, layout, rank: y * (1 + ulps * torch.finfo(y.dtype).eps * (y.dtype != torch.float64))

    tolerance = check(gloo2, torch.clone, backward=False).table.tolerance.iloc[-1] / torch.finfo(torch.float32).eps
    verdicts = [check(gloo2, torch.clone, off_by(n * tolerance / 4), backward=False) for n in (2, 3, 4, 6, 40)]
    assert any("rounding is past the tolerance" in verdict.headline for verdict in verdicts) and not verdicts[-1]
    for verdict in verdicts:
        assert bool(verdict) == (verdict.cases.excess[0] <= 2)


def test_a_loss_whose_terms_cancel_is_judged_by_its_gradients(gloo2):
    def policy_loss(y):
        advantages = y.detach() - y.detach().mean(-1, keepdim=True)
        return ((y - y.detach()).exp() * advantages / advantages.std(-1, keepdim=True)).sum()

    verdict = check(gloo2, policy_loss)
    assert verdict and "the output, since the unsharded result is too noisy" in verdict.not_judged[0], verdict
    assert not check(gloo2, policy_loss, lambda y, layout, rank: policy_loss(y) * (1 + rank))


def test_a_row_of_one_number_may_be_near_zero_by_chance():
    x = torch.randn(4096, generator=torch.Generator().manual_seed(0))
    sums = x.view(4, -1).cumsum(1)
    carries = sums[:, -1].cumsum(0) - sums[:, -1]
    judge = spkit.judge(lambda x: x.cumsum(0), x)
    assert judge((sums + carries[:, None]).flatten(), None).ok
    assert not judge((sums + 1.0001 * carries[:, None]).flatten(), None).ok


def test_an_algorithm_that_rounds_worse_is_told_from_a_fault(gloo2):
    def cause(sharded):
        return check(gloo2, lambda y: y, lambda y, layout, rank: sharded(y)).failures[0].cause

    assert "In float64 the error all but goes" in cause(lambda y: y + 1000 - 1000)
    assert "In float64" not in cause(lambda y: y + 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_rounding_of_a_step_that_is_always_float32_is_no_fault(gloo2, dtype):
    def rotated(y, first=0):
        angles = (torch.arange(y.size(1)) + 8192 - first).float() * 0.7 + torch.tensor(first).float() * 0.7
        return y * angles.sin()[:, None]

    def sharded(y, layout, rank):
        return rotated(y, 4000) if rank == 0 else rotated(nn.functional.pad(y, (0, 0, 8, 0)), 4000)[:, 8:]

    assert check(gloo2, rotated, sharded, seq_lens=16, dtype=dtype)
    assert not check(gloo2, rotated, lambda y, layout, rank: rotated(y), seq_lens=16, dtype=dtype)


def test_ties_in_a_top_k_are_offered_as_a_cause(gloo2):
    def picked(y, scores):
        return y.gather(-1, scores(y).topk(2).indices)

    def from_the_other_end(y, layout, rank, scores):
        return picked(y.flip(-1), scores)

    tied = partial(torch.clamp, max=-9)
    assert "ties" in check(gloo2, partial(picked, scores=tied), partial(from_the_other_end, scores=tied)).summary
    wrong = check(gloo2, partial(picked, scores=torch.abs), partial(from_the_other_end, scores=torch.neg))
    assert not wrong and "ties" not in wrong.summary


def test_a_top_k_that_cannot_be_repeated_loses_only_that_cause(gloo2):
    def largest(y):
        values = y.new_empty(0)
        torch.topk(y.detach(), 1, out=(values, torch.empty(0, dtype=torch.long)))
        return y * values

    assert check(gloo2, largest, lambda y, layout, rank: 2 * largest(y)).failures[0].factor == pytest.approx(2)


def test_an_error_is_called_small_only_if_every_part_of_it_is(gloo2):
    def cause(sharded):
        return check(gloo2, lambda y: y, lambda y, layout, rank: sharded(y)).failures[0].cause

    assert "Look for a slight fault" in cause(lambda y: y * (1 + 5e-6))
    assert "small" not in cause(lambda y: y * (1 + 5e-6) + (y - y.detach()))


def test_a_one_pass_variance_gets_its_cause_even_in_a_step_that_is_always_float32(gloo2):
    def normalised(y, variance):
        x = y.float() + 8
        return ((x - x.mean(-1, keepdim=True)) * variance(x)[..., None].rsqrt()).to(y.dtype)

    def one_pass(y, **_):
        return normalised(y, lambda x: x.square().mean(-1) - x.mean(-1).square())

    (failure,) = check(gloo2, partial(normalised, variance=lambda x: x.var(-1, correction=0)), one_pass).failures
    assert "once spkit forces every step" in failure.cause


@pytest.mark.parametrize(("dtype", "seq_len"), [("float16", 93), ("bfloat16", 54)])
def test_a_lone_bias_whose_gradient_cancels_by_chance_passes(gloo3, dtype, seq_len):
    def halved(module, layout, group):
        module.bias.register_hook(lambda grad: grad / 2)
        return module

    verdict = partial(spkit.check_module, nn.Linear(4, 1), inputs=states, ranks=gloo3, dtype=dtype)
    assert verdict(lambda copy, *_: copy, seq_lens=seq_len)
    assert not verdict(halved, seq_lens=[seq_len, 6])


@pytest.mark.parametrize(
    "pool",
    [
        lambda y: y.amax(1),
        lambda y: y.min(1).values,
        torch.max,
        torch.argmax,
        lambda y: y.median(1),
        lambda y: y.kthvalue(2, 1),
        lambda y: y.quantile(0.3, 1),
        lambda y: nn.MaxPool1d(2)(y.mT),
        lambda y: nn.AdaptiveMaxPool1d(1, return_indices=True)(y.mT),
        lambda y: y.aminmax(dim=1),
        lambda y: y.norm(torch.inf, 1),
        lambda y: F.normalize(y, p=torch.inf, dim=1),
        lambda y: y.new_full((2, 1, 4), -9).scatter_reduce_(1, torch.zeros_like(y).long(), y, "amax"),
        lambda y: F.embedding_bag(torch.arange(y.size(1))[None], y[0], mode="max"),
    ],
)
def test_a_maximum_meets_ties_only_among_equal_entries(pool):
    x = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
    for scores, has_ties in ((x, False), (x.repeat_interleave(2, 1), True)):
        with Ties() as ties:
            pool(scores)
        assert ties.were_met == has_ties


def test_integers_meet_ties_only_where_an_index_is_picked():
    def meets_ties(pick, scores):
        with Ties() as ties:
            pick(torch.tensor(scores))
        return ties.were_met

    for pick in (partial(torch.topk, k=2), torch.argsort, torch.argmax):
        assert meets_ties(pick, [1, 0, 1, 1]) and not meets_ties(pick, [3, 0, 2, 1])
    assert not meets_ties(torch.max, [1, 0, 1]) and not meets_ties(partial(torch.argsort, stable=True), [1, 0, 1])


def test_a_mask_that_overflows_only_in_the_float64_copy_is_judged(gloo2):
    def attend(y):
        scores = y.masked_fill(y[..., :1] > 0, torch.finfo(y.dtype).min)
        return scores.softmax(-1, dtype=torch.float32).to(y.dtype) * y

    assert check(gloo2, attend).cases.status.tolist() == ["ok"]
    assert check(gloo2, attend, lambda y, layout, rank: attend(y + rank / 100)).cases.status.tolist() == ["wrong"]


def test_an_algorithm_that_rounds_worse_is_called_so_in_half_precision_too(gloo2):
    (failure,) = check(gloo2, torch.tanh, lambda y, **_: y.tanh() + 200 - 200, dtype="bf16").failures
    assert "In float64 the error all but goes" in failure.cause


def with_a_tie(seq_len):
    """With the first seed alone, one value lies where rounding decides a ReLU."""
    x = states(seq_len)
    x[0, 0, 0] = 2**-27 if torch.initial_seed() == 0 else x[0, 0, 0]
    return x


def test_a_relu_that_rounding_flips_is_no_fault_and_is_named(gloo2):
    def check_relu(sharded):
        return spkit.check_module(nn.ReLU(), lambda *_: sharded, with_a_tie, gloo2, seq_lens=6)

    flipped = check_relu(lambda x: (x + 1 - 1).relu())
    assert flipped and "its rounding is past the tolerance" in flipped.headline and "3 other draws" in repr(flipped)
    assert not check_relu(lambda x: x.relu() + ((x > 0) & (x + 1 == 1)))  # a wrong output is never let off so
    assert not check_relu(lambda x: (x + 1e7 - 1e7).relu())
    assert not check_relu(lambda x: x.relu() * (x.abs() + 1 - 1) / (x.abs() + 1 - 1))


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_an_error_that_does_not_come_again_is_no_rounding(gloo2, dtype, tmp_path):
    def wrong_once(y, layout, rank):
        is_first = not (tmp_path / str(rank)).exists()
        (tmp_path / str(rank)).touch()
        return 2 * y if is_first else y

    assert not check(gloo2, lambda y: y, wrong_once, dtype=dtype)


@pytest.mark.parametrize("is_made_inside", [False, True])
def test_a_fault_at_a_tie_is_no_rounding(gloo2, is_made_inside):
    class Largest(nn.Module):
        def forward(self, x):
            return (x + is_made_inside).amax(-1)

    def inputs(seq_len):
        x = states(seq_len)
        if torch.initial_seed() == 0:
            x[0, 0] = torch.tensor([0.001, 0.002, -1, -1] if is_made_inside else [1.001, 1.002, -1, -1])
        return x

    def counts_a_tie_twice(x):
        y = x + is_made_inside
        return y.amax(-1) * (y == y.amax(-1, keepdim=True)).sum(-1)

    (failure,) = spkit.check_module(
        Largest(), lambda *_: counts_a_tie_twice, inputs, gloo2, seq_lens=2, dtype="bf16"
    ).failures
    assert ("It passes in float32" in failure.cause) == is_made_inside


@pytest.mark.parametrize(("error", "is_ok"), [(1e-9, True), (1e-3, False)])
def test_a_result_that_is_zero_at_one_length_gets_the_others_tolerance(gloo2, error, is_ok):
    def centred(y, layout, rank):
        total = all_reduce((y * ~layout.is_padding(rank)[:, None]).sum(1, keepdim=True))
        return y - total / layout.seq_len + error * (layout.seq_len == 1)

    verdict = check(gloo2, lambda y: y - y.mean(1, keepdim=True), centred, seq_lens=[1, 6])
    assert verdict.ok == is_ok and "exactly 0 unsharded" in verdict.cases.message[0]


def test_a_buffer_in_half_precision_is_not_said_to_be_cured_by_float64(gloo2):
    def through_a_buffer(y, **_):
        return torch.empty(y.shape, dtype=torch.bfloat16).copy_(y).to(y.dtype)

    (failure,) = check(gloo2, torch.clone, through_a_buffer).failures
    assert "In float64" not in failure.cause and "names a narrower dtype" in failure.cause


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rewards", [[1, 0, 0, 0], [1, 0, 0, 1]])
def test_a_loss_whose_terms_cancel_may_round_as_they_do(gloo3, rewards, dtype):
    class OnPolicy(nn.Linear):
        weights, offset = None, 0

        def forward(self, x):
            score, reward = super().forward(x)[..., 0], torch.tensor(rewards).to(x)
            advantage = (reward - reward.mean()) / (reward.std() + 1e-4)
            losses = -(score - score.detach()).exp() * advantage[:, None]
            return (losses.mean() if self.weights is None else (losses * self.weights.to(x)).sum()) + self.offset

    def verdict(offset):
        def parallelize(copy, layout, group):
            real = ~layout.is_padding(group.rank())
            copy.weights, copy.offset = real.double() / (4 * layout.seq_len), offset
            return copy

        module, settings = modules.seeded(partial(OnPolicy, 4, 1)), {"seq_lens": [5, 17, 48], "dtype": dtype}
        return spkit.check_module(module, parallelize, lambda n: torch.randn(4, n, 4), gloo3, loss="share", **settings)

    right = verdict(0)
    assert right.ok and any(words.startswith("the output") for words in right.not_judged)
    assert [*verdict(1e-5).cases.status] == ["wrong"] * 3


def test_a_buffer_that_the_ranks_rebuild_in_float32_is_explained(gloo2):
    def frequencies():
        return torch.tensor([301.3, 707.7, 1003.1, 411.9])

    class Waves(Then):
        def forward(self, x):
            return self.linear(x) * self.inv_freq.float().cos().to(x.dtype)

    def rebuild(copy, layout, group):
        copy.inv_freq = frequencies()
        return copy

    module = Waves(None)
    module.register_buffer("inv_freq", frequencies())
    verdict = spkit.check_module(module, rebuild, states, gloo2, seq_lens=6, dtype="bf16")
    assert "a float32 run passes only without that" in verdict.failures[0].cause
    assert "rounded to torch.bfloat16 unsharded too" in str(verdict)
    doubled = check(gloo2, lambda y: y, lambda y, layout, rank: 2 * y, dtype="bf16")
    assert "only without that" not in doubled.failures[0].cause


def test_it_says_when_a_wider_dtype_could_not_be_tried(gloo2):
    def half_only(y, layout, rank):
        assert y.dtype == torch.bfloat16
        return y + 1

    assert "No sharper result came in float32" in check(gloo2, lambda y: y, half_only, dtype="bf16").failures[0].cause


@pytest.mark.quick
@pytest.mark.parametrize(("error", "when_wider", "counts"), [(0.5, 0.5, False), (0.5, 1e-9, True), (1e-6, 1e-6, True)])
def test_a_large_error_just_past_its_tolerance_is_rounding_only_if_it_shrinks(error, when_wider, counts):
    def attempt(status, error, tolerance, **more):
        errors = Errors.of([Comparison(OUTPUT, error, tolerance, error, tolerance)])
        return Attempt(status, samples=(Sample(errors, {}, None, None, None, None),), **more)

    assert is_rounding(attempt("wrong", error, error / 1.5, when_wider=attempt("ok", when_wider, 1))) == counts


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex32_is_refused_unsharded_and_judged_on_the_ranks(gloo2):
    def wide(y):
        return torch.complex(y.float(), y.float())

    with pytest.raises(ValueError, match=r"cannot send the output to the ranks in .*complex32"):
        check(gloo2, lambda y: wide(y).chalf(), dtype="float16")
    assert "is torch.complex32 on the ranks" in str(check(gloo2, wide, lambda y, **_: wide(y).chalf(), dtype="float16"))


@pytest.mark.quick
def test_a_python_float_of_integer_inputs_may_round_as_float32():
    ids = torch.arange(21)
    judge = spkit.judge(lambda ids: (ids % 3 == 0).float().mean().item() + 0.0, ids)
    assert judge(1 / 3, None).ok and not judge(0.3334, None).ok


@pytest.mark.quick
def test_a_float64_from_narrower_weights_and_ids_may_round_as_they_do():
    table, ids = modules.seeded(partial(nn.Embedding, 9, 64)), torch.arange(9)
    judge, loss = spkit.judge(lambda ids: table(ids).exp().mean().double(), ids), table(ids).exp().mean().double()
    assert judge(loss, None).ok and not judge(1.0001 * loss, None).ok


@pytest.mark.quick
def test_a_python_float_from_float64_weights_keeps_their_tolerance():
    table, ids = modules.seeded(partial(nn.Embedding, 9, 64)).double(), torch.arange(9)
    judge, loss = spkit.judge(lambda ids: table(ids).exp().mean().item(), ids), table(ids).exp().mean().item()
    assert judge(loss, None).ok and not judge((1 + 1e-9) * loss, None).ok


def test_a_minimum_of_two_tensors_is_no_pick_among_ties():
    x = torch.ones(4)
    with Ties() as ties:
        torch.min(x, x.clamp(0, 2))
    assert not ties.were_met


def test_a_variance_in_one_pass_is_put_down_to_rounding_however_badly_it_cancels(gloo2):
    def in_one_pass(y, layout, rank):
        return (y + 300).square().mean(-1) - (y + 300).mean(-1).square()

    verdict = check(gloo2, lambda y: (y + 300).var(-1, correction=0), in_one_pass, backward=False)
    assert "rounds worse than unsharded" in verdict.failures[0].cause

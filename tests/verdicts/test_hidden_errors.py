"""Masks, huge entries and faint branches do not hide an error in silence."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import spkit
from verdicts.toys import Then, check, states


@pytest.mark.parametrize(("fill", "dtype"), [(-1e9, "fp32"), (-1e4, "bf16"), (-torch.inf, "fp64"), ("min", "fp16")])
@pytest.mark.parametrize("channels", [1, 3])
def test_masked_entries_do_not_hide_their_row(gloo2, fill, dtype, channels):
    def masked(y):
        return y.masked_fill(torch.arange(4) < channels, torch.finfo(y.dtype).min if fill == "min" else fill)

    assert check(gloo2, masked, dtype=dtype)
    assert not check(gloo2, masked, lambda y, layout, rank: masked(y + rank / 4), dtype=dtype, backward=False)
    assert not check(gloo2, masked, lambda y, layout, rank: y if rank else masked(y), dtype=dtype, backward=False)


def test_a_masked_token_does_not_hide_the_others(gloo2):
    def masked(y):
        return y.masked_fill(y[..., :1].sum(0, keepdim=True) > 0, -1e9)

    assert check(gloo2, masked, seq_lens=16)
    assert not check(gloo2, masked, lambda y, layout, rank: masked(y) + rank / 100, seq_lens=16)


def test_a_mask_does_not_hide_large_values_beside_it():
    x = torch.cat([200 + torch.arange(32.0).view(4, 8), torch.zeros(1, 8)])

    def masked(x):
        return x.masked_fill(torch.arange(8) == 7, -torch.inf)

    judge = spkit.judge(masked, x)
    assert judge(masked(x), None).ok and not judge(masked(1.01 * x), None).ok


def test_entries_that_a_huge_one_hides_in_a_parameters_gradient_are_named(gloo2):
    def check_scaled(largest):
        return check(gloo2, lambda y: y * torch.tensor([largest, 1, 1, 1]).to(y))

    assert not check_scaled(100).not_judged
    assert "the gradient of linear.weight, in the smaller entries" in check_scaled(1e9).not_judged[0]


def test_one_huge_gradient_does_not_hide_the_others(gloo2):
    class Normalise(nn.Module):
        def forward(self, x):
            return nn.functional.normalize(x, dim=-1)

    def with_a_zero_token(seq_len):
        return states(seq_len) * (torch.arange(seq_len) > 0)[:, None]

    def halve_later_gradients(module, layout, group):
        return lambda x: (module(x) + module(x).detach()) / 2 if dist.get_rank(group) else module(x)

    assert spkit.check_module(Normalise(), lambda module, *_: module, with_a_zero_token, gloo2, seq_lens=6)
    assert not spkit.check_module(Normalise(), halve_later_gradients, with_a_zero_token, gloo2, seq_lens=6)


def test_a_branch_behind_a_small_layer_scale_is_named(gloo2):
    class Block(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.branch, self.scale = Then(torch.tanh), nn.Parameter(torch.full((4,), scale))

        def forward(self, x):
            return x + self.scale * self.branch(x)

    def check(scale):
        return spkit.check_module(Block(scale), lambda module, *_: module, states, gloo2, seq_lens=6)

    assert not check(0.1).not_judged
    assert "branch.linear.weight, in what that branch passes on" in check(1e-6).not_judged[0]


def test_a_pass_says_how_large_an_error_could_hide_in_it(gloo2):
    def off_by(share):
        return check(gloo2, torch.clone, lambda y, layout, rank: y * (1 + share), dtype="bf16")

    verdict = off_by(0.005)
    widest = verdict.cases.row_tolerance.max()
    assert verdict and widest > 0.005 and f"An error of up to {widest:.2g} of a row's size may pass" in str(verdict)
    assert not off_by(2 * widest)


def test_each_rank_has_a_largest_gradient_of_its_own(gloo2):
    def scaled(y, **_):
        y.register_hook(lambda grad: grad / grad.abs().max())
        return y

    assert not check(gloo2, scaled, scaled, seq_lens=256)


def test_a_gradient_that_is_too_noisy_at_some_lengths_is_named(gloo2):
    def doubled_frames(seq_len):
        return states(seq_len).repeat_interleave(2, 1)[:, :seq_len]

    module = Then(lambda y: y.amax(1))
    verdict = spkit.check_module(module, lambda copy, *_: copy, doubled_frames, gloo2, order="whole", seq_lens=[1, 8])
    assert any("input 0, in 1 of the cases, since the unsharded result is too noisy" in x for x in verdict.not_judged)


def test_tiny_rows_that_differ_are_named(gloo2):
    def decaying(y, positions):
        return y * 1e-3 ** positions.to(y)[:, None]

    def check_with(last):
        def sharded(y, layout, rank):
            return decaying(y, layout.positions(rank)) * torch.where(layout.positions(rank) == 5, last, 1)[:, None]

        return check(gloo2, lambda y: decaying(y, torch.arange(y.size(1))), sharded, backward=False)

    assert check_with(1).not_judged == []
    assert check_with(0).not_judged == [
        "the output, in rows that differ, and are too small beside the others or their terms to count"
    ]


@pytest.mark.parametrize("error", [0, 0.3])
def test_a_small_channel_that_differs_is_named(gloo2, error):
    def in_units(y, error=0, **_):
        return y * torch.tensor([1, 1e-3, 1e-6, 1e-9 * (1 + error)]).to(y)

    verdict = check(gloo2, in_units, partial(in_units, error=error), seq_lens=16, backward=False)
    assert verdict and ("in channels that differ" in str(verdict)) == bool(error)


@pytest.mark.parametrize("leak", [0, 1])
def test_a_row_of_zeros_that_a_huge_row_lets_off_is_named(leak):
    x = torch.randn(16, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    x[0] *= 300

    def masked(x, leak=0):
        return torch.cat([x[:12] * 1.1, leak * x[12:]])

    errors = spkit.judge(masked, x)(masked(x, leak), None)
    assert errors.ok and any("in rows" in words for words in errors.comparisons[0].let_off) == bool(leak)


def test_a_gradient_that_underflows_is_named_as_such(gloo2):
    verdict = check(gloo2, lambda y: y.detach() + 1e-6 * y, dtype="float16")
    assert verdict and "linear.bias" in verdict.not_judged[0] and "underflows" in verdict.not_judged[0]


def check_clipping(ranks, bound, dtype):
    """Many inputs lie exactly on the bound, where the gradient jumps. The port loses one token's gradient."""

    class Clipping(Then):
        def forward(self, x):
            return self.linear(x.clamp(-bound, bound))

    def clipped(seq_len):
        return states(seq_len).clamp(-bound, bound)

    def with_a_gradient_lost(copy, layout, group):
        return lambda x: copy(torch.cat([x[:, :1].detach(), x[:, 1:]], 1))

    return spkit.check_module(Clipping(None), with_a_gradient_lost, clipped, ranks, seq_lens=16, dtype=dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_inputs_on_a_round_threshold_hide_no_fault(gloo2, dtype):
    verdict = check_clipping(gloo2, 1, dtype)
    assert not verdict and "The gradient of input 0 is off" in str(verdict)
    assert not any(words in str(verdict) for words in ("No sharper result", "It passes in", "all but goes"))


def test_a_fault_that_a_wider_run_is_too_noisy_to_see_is_no_rounding(gloo2):
    verdict = check_clipping(gloo2, 17 / 16, "float32")
    assert "No sharper result came in float64" in verdict.failures[0].cause
    assert "It passes in" not in str(verdict) and "all but goes" not in str(verdict)


def mean_of_known(dtype, missing):
    """The judge of such a mean, and its right value."""
    targets = torch.cat([3 + torch.arange(63.0) / 101, torch.tensor([missing])]).to(dtype)
    return spkit.judge(lambda y: y[y != missing].mean(), targets), targets[:-1].mean()


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("missing", [-1, -999, 0.5])
def test_a_sentinel_does_not_widen_the_tolerance(dtype, missing):
    judge, right = mean_of_known(dtype, missing)
    assert judge(right, None).ok
    assert not judge(right * (1 + 16 * torch.finfo(dtype).eps), None).ok


@pytest.mark.quick
def test_a_large_error_that_passes_beside_a_sentinel_is_named():
    judge, right = mean_of_known(torch.float64, -1 / 16)
    assert not judge(right, None).not_judged
    assert "far more than this dtype rounds" in judge(1.01 * right, None).not_judged[0]


@pytest.mark.quick
def test_a_narrow_output_does_not_widen_the_tolerance_of_another():
    x = torch.linspace(-1, 2, 24).view(6, 4)
    judge = spkit.judge(lambda x: (x.bfloat16(), x.logsumexp(0)), x)
    assert judge((x.bfloat16(), x.logsumexp(0)), None).ok
    assert not judge((x.bfloat16(), x.logsumexp(0).bfloat16().float()), None).ok


@pytest.mark.quick
def test_gradients_in_float8_are_looked_at():
    judge, x = spkit.judge(torch.clone, torch.ones(2)), torch.ones(2)
    assert [judge(x, [(x * value).to(torch.float8_e4m3fn)]).ok for value in (1, torch.nan)] == [True, False]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_tiny_row_of_few_values_that_differs_is_named(dtype):
    x = torch.linspace(1, 2, 20).mul(torch.tensor([1, -1]).repeat(10)).to(dtype)
    x[3] = 1e-3 if dtype == torch.bfloat16 else 3e-7
    judge = spkit.judge(torch.sin, x)
    assert not judge(x.sin(), None).not_judged
    found = judge(x.sin().index_add(0, torch.tensor([3]), x[3:4] / 2), None)
    assert found.ok and "in rows that differ" in found.not_judged[0]

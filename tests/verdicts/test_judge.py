"""`spkit.judge` follows the same rules."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Partial

import spkit
from verdicts.toys import spread, states


def test_judge_takes_only_tensors():
    with pytest.raises(ValueError, match="must be tensors"):
        spkit.judge(torch.mul, torch.ones(2), 3)


def test_judge_takes_a_closure_and_spares_a_modules_buffers():
    norm, x = nn.BatchNorm1d(4), states(5)[0]
    assert spkit.judge(norm, x)(nn.BatchNorm1d(4)(x), None).ok and norm.num_batches_tracked == 0
    layer = nn.Linear(4, 4)
    assert spkit.judge(lambda x: layer(x).relu(), x)(layer(x).relu(), None).ok


def test_judge_spares_a_closures_state_or_refuses_it():
    x, mean, calls = states(5)[0], torch.zeros(4), []
    judge = spkit.judge(lambda x: x - mean.lerp_(x.mean(0), 0.1), x)
    assert not mean.any() and judge(x - 0.1 * x.mean(0), None).ok and not judge(x, None).ok
    with pytest.raises(ValueError, match="another result each time"):
        spkit.judge(lambda x: calls.append(0) or x * len(calls), x)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("right", "got"),
    [
        (torch.tensor([2**30 + 1]), torch.tensor([2**30 + 1]).float()),
        (torch.tensor([127], dtype=torch.int8), torch.tensor([-1], dtype=torch.int8)),
        (torch.tensor([0]), torch.tensor([-(2**63)])),
        (torch.tensor([2**60 + 1]), torch.tensor([2**60])),
        (torch.tensor([True, False]), torch.tensor([True, True])),
    ],
)
def test_judge_holds_integers_and_bools_exact(right, got):
    judge = spkit.judge(torch.clone, right)
    assert judge(right, None).ok and not judge(got, None).ok


@pytest.mark.quick
def test_the_right_answers_dtype_picks_judges_rule():
    torch.manual_seed(0)
    x, table, weight = torch.randn(500, 64).bfloat16(), torch.randn(50, 512), torch.randn(512, 64)
    choose = spkit.judge(lambda x: (x @ weight[:64].to(x)).argmax(1), x)
    choices = (x @ weight[:64].bfloat16()).argmax(1)
    assert choose(choices, None).ok and not choose(choices + 20, None).ok

    embed = spkit.judge(lambda ids: table[ids] @ weight, torch.arange(50))
    in_halves = table[:, :256] @ weight[:256] + table[:, 256:] @ weight[256:]
    assert embed(in_halves, None).ok and not embed(1.001 * in_halves, None).ok


@pytest.mark.quick
def test_judge_is_never_ok_where_it_could_not_tell():
    torch.manual_seed(0)
    x, router, experts = (torch.randn(shape).bfloat16() for shape in ((2000, 16), (16, 8), (8, 16)))
    judge = spkit.judge(lambda x, router, experts: experts[(x @ router).argmax(1)], x, router, experts)
    out = experts[(x @ router).argmax(1)]
    assert all("too noisy" in judge(each, None).faults[0] for each in (0 * out, -out))


@pytest.mark.quick
def test_judge_takes_a_module_and_leaves_its_inputs_alone():
    x, layer = torch.randn(8, 8), nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8))
    before = x.clone()
    assert spkit.judge(layer, x)(layer(before.clone()), None).ok and x.equal(before)


def test_judge_allows_for_a_step_that_is_always_float32():
    x, positions = torch.randn(64, 4), 8192

    def rotated(x):
        return x * (torch.arange(positions, positions + 64) * 0.7).sin()[:, None]

    exact = x * (torch.arange(positions, positions + 64).double() * 0.7).sin()[:, None]
    assert spkit.judge(rotated, x)(exact.float(), None).ok
    assert not spkit.judge(rotated, x)(1.02 * exact.float(), None).ok


@pytest.mark.parametrize(
    "convert", [torch.Tensor.to_sparse, partial(torch.nested.as_nested_tensor, layout=torch.jagged)]
)
def test_a_judge_refuses_inputs_that_are_not_dense(convert):
    with pytest.raises(ValueError, match="must be dense"):
        spkit.judge(torch.sin, convert(torch.eye(3)))


def test_a_judge_names_placements_and_another_dtype(gloo2):
    def uncompared():
        return spkit.judge(torch.signbit, torch.ones(3))(spread(torch.zeros(3).long(), Partial()), None).not_compared

    placements, dtype = gloo2.run(uncompared)[0]
    assert placements.startswith("the placements of the output") and dtype.startswith("the dtype of the output")


def test_judge_refuses_a_result_whose_shape_changes_with_rounding():
    x = torch.tensor([[1.0], [2**-10]], dtype=torch.bfloat16)
    with pytest.raises(spkit.Unsupported, match="shape of the output changes with rounding"):
        spkit.judge(lambda x: x[x[:, 0] + 1 > 1], x)


@pytest.mark.quick
def test_judge_finds_gradients_in_a_dicts_values_or_says_that_it_found_none():
    x = torch.ones(3)
    judge, grads = spkit.judge(torch.clone, x), {"weight": x * torch.nan}
    assert not judge(x, grads.values()).ok
    assert "no tensor was found in their generator" in judge(x, (each for each in grads.values())).not_compared[0]


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_judged_function_may_differentiate_by_its_input(dtype):
    x = torch.linspace(-1, 2, 24, dtype=dtype).view(6, 4).requires_grad_()
    judge = spkit.judge(lambda x: torch.autograd.grad(x.sin().sum(), x)[0], x)
    assert judge(x.cos(), None).ok and not judge(x.sin(), None).ok


def test_judge_says_when_a_narrower_input_widens_the_tolerance():
    x, mask = states(64)[0].float(), torch.ones(64, 1)
    coarse = spkit.judge(torch.mul, x, mask.bfloat16())(1.005 * x, None)
    assert coarse.ok and "to the precision of torch.float32, since an input is torch.bfloat16" in str(coarse.not_judged)
    assert not spkit.judge(torch.mul, x, mask)(1.005 * x, None).ok
    assert not spkit.judge(torch.Tensor.float, x.bfloat16())(x.bfloat16().float(), None).not_judged


def test_a_scalars_shape_is_given_as_it_is():
    x = states(5)[0]
    judge = spkit.judge(torch.sum, x)
    assert judge(x.sum(0), None).faults == ["the output is [4], and should be []."]
    in_a_row = judge(x.sum()[None], None)
    assert in_a_row.ok and "the shape of the output, which is [1], and [] unsharded" in in_a_row.not_compared


def test_a_finite_first_bad_row_is_not_called_not_finite():
    x = states(5)[0]
    judge, got = spkit.judge(torch.clone, x), x.clone()
    got[3] = torch.nan
    assert judge(got, None).faults == ["The output is not finite. The first bad row is 3."]
    got[1] += 1
    assert judge(got, None).faults == ["The output is wrong, and further on is not finite. The first bad row is 1."]


def test_a_scalar_that_has_underflowed_has_no_factor():
    one = torch.ones((), dtype=torch.float64)
    assert spkit.judge(torch.clone, one)(one * 1e-310, None).first_bad.factor is None

"""Parameters and their gradients, however the ranks hold them."""

from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.nn.functional import all_reduce
from torch.nn.utils import prune
from zoo import modules

import spkit
from spkit.checks.unsharded import ModuleUnderTest
from verdicts.toys import Stepping, Then, check, release, states


def test_a_lambda_uses_the_weights_of_its_own_copy(gloo2):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.scale = nn.Parameter(torch.arange(2.0, 6)), lambda x: x * self.weight

        def forward(self, x):
            return self.scale(x)

    module = Scaled()
    verdict = spkit.check_module(module, lambda m, *_: lambda x: x * m.weight, states, gloo2, seq_lens=6)
    assert verdict and not verdict.caveats and module.weight.grad is None


def test_the_modes_and_weights_that_a_module_lacks_are_named(gloo2):
    def not_tried(module):
        return spkit.check_module(module, lambda module, *_: module, states, gloo2, seq_lens=6).not_tried

    assert {"eval mode", "forward under no_grad", "inputs that need no gradient"} <= set(not_tried(nn.Linear(4, 4)))
    assert "other values than 0 or 1, which hide faults, in weight, bias" in not_tried(nn.LayerNorm(4))
    assert "training mode" in not_tried(nn.Sequential(nn.Linear(4, 4), nn.Dropout().eval()))


def test_a_parameter_that_parallelize_adds_is_named(gloo2):
    def add_a_shift(module, layout, group):
        module.shift = nn.Parameter(torch.zeros(4))
        module.finish = module.shift.add
        return module

    verdict = spkit.check_module(Then(torch.clone), add_a_shift, states, gloo2, seq_lens=6)
    assert verdict and verdict.not_judged == ["the gradient of shift, which only the sharded module trains"]


def test_a_weight_that_no_optimizer_would_find_is_named(gloo2):
    def as_an_attribute(module, layout, group):
        module.weight = module._parameters.pop("weight").detach().requires_grad_()
        return module

    verdict = spkit.check_module(nn.Linear(4, 4), as_an_attribute, states, gloo2, seq_lens=6)
    assert verdict and verdict.not_judged == ["how weight trains, since parameters() leaves it out on the ranks"]


def test_copies_keep_a_parameters_attributes(gloo2):
    def sync(module, group):
        for x in module.parameters():
            if getattr(x, "sequence_parallel", False):
                dist.all_reduce(x.grad, group=group)

    module = Then(torch.tanh)
    for x in module.parameters():
        x.sequence_parallel = True
    assert spkit.check_module(module, lambda copy, *_: copy, states, gloo2, sync=sync, seq_lens=6)


def test_copies_keep_a_parameters_hooks(gloo2):
    def with_a_new_weight(copy, layout, group):
        copy.linear.weight = nn.Parameter(copy.linear.weight.detach())
        return copy

    module = Then(torch.tanh)
    module.linear.weight.register_hook(lambda grad: grad.tril())
    assert spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=6).headline.startswith("Passed on")
    assert spkit.check_module(module, with_a_new_weight, states, gloo2, seq_lens=6).first_divergence == "linear.weight"


def test_what_copying_changes_is_named(gloo2):
    module = Then(torch.tanh)
    module.register_buffer("times", torch.rand(3, dtype=torch.float64))
    module.register_buffer("last_time", module.times[-1:])
    module.gains = [torch.ones(4, requires_grad=True)]
    words = "; ".join(spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=4).not_tried)
    assert "mix of dtypes" in words and "memory that times, last_time share" in words
    assert "not among its parameters" in words


def test_weights_that_are_alike_and_a_class_attribute_are_named(gloo2):
    class Counting(Then):
        largest = torch.zeros(())

        def forward(self, x):
            Counting.largest = x.detach().sum()
            return self.linear(x)

    module = Counting(None)
    module.register_buffer("scales", torch.full((4,), 0.02))
    module.register_buffer("twin", module.linear.bias.detach().clone())
    words = "; ".join(spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=4).not_tried)
    assert "unequal values in scales, twin, linear.bias" in words and "the attribute largest" in words


def test_a_fused_weight_that_is_cut_by_its_halves_is_named(gloo2):
    def gated(y):
        gate, up = y.chunk(2, -1)
        return gate.sigmoid() * up

    def parallelize(copy, layout, group, halves):
        rank, weight = dist.get_rank(group), copy.linear.weight.detach()
        copy.linear.weight = nn.Parameter(torch.cat([half.chunk(2)[rank] for half in weight.chunk(halves)]))
        return lambda x: spkit.all_to_all(copy(spkit.all_gather(x, 6, group=group, dim=1)), 1, 2, group=group)

    module = Then(gated)
    module.linear.bias = None
    right, wrong = (
        spkit.check_module(
            module, partial(parallelize, halves=n), states, gloo2, seq_lens=6, split={"linear.weight": 0}
        )
        for n in (2, 1)
    )
    assert right and "linear.weight, whose entries the ranks hold in another order" in right.not_judged[0]
    assert not wrong and not wrong.not_judged


def test_a_weight_that_parallelize_rescales_is_named(gloo2):
    def parallelize(copy, layout, group):
        copy.linear.weight.data /= 2
        copy.linear.weight.register_hook(lambda grad: grad / 2)
        return lambda x: copy(2 * x)

    verdict = spkit.check_module(Then(lambda y: y), parallelize, states, gloo2, seq_lens=6)
    assert verdict and verdict.not_judged == [
        "how linear.weight trains, since the ranks hold other values under that name"
    ]


@pytest.mark.parametrize("use_orig_params", [True, False])
def test_gradients_that_fsdp1_flattens_are_named(gloo2, use_orig_params):
    def parallelize(copy, layout, group):
        return FullyShardedDataParallel(copy, group, device_id=torch.device("cpu"), use_orig_params=use_orig_params)

    verdict = spkit.check_module(Then(torch.sin), parallelize, states, gloo2, seq_lens=6)
    assert verdict and "FSDP1 flattens" in verdict.not_judged[-1]


@pytest.mark.parametrize("factor", [1, 2])
def test_experts_that_a_rank_renumbers_are_judged(gloo2, factor):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

        def forward(self, x):
            return sum(expert(x).tanh() for expert in self.experts)

    def parallelize(module, layout, group):
        module.experts = module.experts[dist.get_rank(group) :: 2]
        module.experts[1].bias.register_hook(lambda gradient: factor * gradient)
        return lambda x: spkit.reduce_scatter(module(spkit.all_gather(x, 6, group=group, dim=1)), group=group, dim=1)

    verdict = spkit.check_module(modules.seeded(Experts), parallelize, states, gloo2, seq_lens=6)
    assert verdict.first_divergence == (None if factor == 1 else "experts.3.bias") and not verdict.not_judged


def test_a_module_that_a_closure_hides_is_named(gloo2):
    def parallelize(module, layout, group):
        return partial(Then(torch.tanh))

    verdict = spkit.check_module(Then(torch.tanh), parallelize, states, gloo2, seq_lens=6)
    assert not verdict and verdict.not_judged[0].endswith("since parallelize returned a function")


@pytest.mark.parametrize("before", [None, nn.Parameter(torch.zeros(4))])
def test_a_parameter_that_forward_makes_is_judged(gloo2, before):
    class StartsLate(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift, self.factor = before, 1

        def forward(self, x):
            self.shift = nn.Parameter(torch.linspace(1, 2, 4).round().to(x))
            return x + self.factor * self.shift - (self.factor - 1) * self.shift.detach()

    def check_with(factor):
        def parallelize(module, *_):
            module.factor = factor
            return module

        return spkit.check_module(StartsLate(), parallelize, states, gloo2, seq_lens=6)

    assert check_with(1) and check_with(2).failures[0].factor == pytest.approx(2)


@pytest.mark.parametrize("register", ["register_forward_pre_hook", "register_forward_hook"])
def test_the_parameter_that_the_ranks_hold_after_the_step_is_the_one_that_is_judged(gloo2, register):
    def replace_weight(linear, *_):
        linear.weight = nn.Parameter(linear.weight.detach())

    def parallelize(module, *_):
        getattr(module.linear, register)(replace_weight)
        return module

    verdict = spkit.check_module(Then(torch.tanh), parallelize, states, gloo2, seq_lens=6)
    assert verdict.ok == ("pre" in register) and verdict.not_judged[0].startswith("how linear.weight trains")


def test_split_is_told_the_name_of_a_tied_weight():
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    module[1].weight = module[0].weight
    with pytest.raises(ValueError, match=r"1\.weight is tied to 0\.weight"):
        ModuleUnderTest(module, print, states, 1, {"1.weight": 0}, None, True)


def test_a_weight_that_comes_by_a_closure_is_named(gloo2):
    weight = nn.Parameter(torch.randn(4))
    verdicts = [check(gloo2, finish) for finish in (lambda y: y * weight.to(y), torch.tanh)]
    assert ["not among its parameters" in str(verdict) for verdict in verdicts] == [True, False]


def test_one_weight_that_reduces_its_own_gradient_is_named(gloo2):
    def verdict(divisor):
        def parallelize(module, *_):
            module.linear.bias.register_hook(lambda gradient: all_reduce(gradient) / divisor)
            return module

        return spkit.check_module(Then(torch.tanh), parallelize, states, gloo2, seq_lens=6)

    summed, averaged = verdict(1), verdict(2)
    assert not summed and "sums them again" in summed.failures[0].cause
    assert averaged and "averaged already" in averaged.not_judged[0]


def test_a_gradient_that_is_kept_outside_grad_is_explained(gloo2):
    def move(weight):
        weight.main_grad, weight.grad = weight.grad, None

    def parallelize(module, *_):
        for weight in module.parameters():
            weight.register_post_accumulate_grad_hook(move)
        return module

    def sync(module, group):
        for weight in module.parameters():
            weight.grad = all_reduce(weight.main_grad)

    run = partial(spkit.check_module, Then(torch.tanh), parallelize, states, gloo2, seq_lens=6)
    assert "main_grad" in run().failures[0].cause and run(sync=sync)


def test_a_weight_outside_ddp_is_said_to_need_a_sync(gloo2):
    def parallelize(copy, layout, group):
        copy[0] = nn.parallel.DistributedDataParallel(copy[0], process_group=group)
        return copy

    module = modules.seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    (failure,) = spkit.check_module(module, parallelize, states, gloo2, seq_lens=6).failures
    assert "gradient of 1." in failure.message and "the rest needs a sync" in failure.message


def test_a_weight_that_cannot_be_read_is_named(gloo2):
    class Packed(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function in (torch.Tensor.copy_, torch.zeros_like):
                raise NotImplementedError
            return super().__torch_function__(function, types, args, kwargs)

    def parallelize(copy, *_):
        copy.start = nn.Parameter(copy.start.as_subclass(Packed), requires_grad=False)
        return copy

    module = Stepping(lambda m: None)
    module.start = nn.Parameter(module.start, requires_grad=False)
    verdict = spkit.check_module(module, parallelize, states, gloo2, seq_lens=6)
    assert verdict and "any change to start" in verdict.not_judged[0]


@pytest.mark.parametrize("compile_it", [torch.jit.script, lambda copy: torch.jit.trace(copy, states(3))])
def test_parallelize_may_return_torchscript(gloo2, compile_it):
    module = modules.seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    assert spkit.check_module(module, lambda copy, *_: compile_it(copy), states, gloo2, seq_lens=6).ok


def test_a_weight_that_parallelize_computes_is_not_said_to_have_a_gradient_of_zero(gloo2):
    class Times(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def forward(self, weight):
            return weight.detach() + self.factor * (weight - weight.detach())

    def verdict(change):
        module = modules.seeded(partial(nn.Linear, 4, 4))
        return spkit.check_module(module, lambda copy, *_: change(copy), states, gloo2, seq_lens=6)

    def parametrized(factor):
        return verdict(lambda copy: nn.utils.parametrize.register_parametrization(copy, "weight", Times(factor)))

    assert parametrized(1).headline.startswith("Passed on")
    assert parametrized(0.5).failures[0].factor == pytest.approx(0.5)
    assert "has no parameter weight" in verdict(lambda copy: prune.identity(copy, "weight")).failures[0].message


def test_a_weight_whose_memory_is_released_is_not_read(gloo2):
    def parallelize(copy, *_):
        copy.start.untyped_storage().resize_(0)
        return copy

    assert spkit.check_module(Stepping(lambda m: None), parallelize, states, gloo2, seq_lens=6).ok


class Fused(nn.Module):
    """A gate and a value from one weight."""

    def __init__(self, values):
        super().__init__()
        self.weight = nn.Parameter(values)

    def forward(self, x):
        gate, value = (x @ self.weight.T).chunk(2, -1)
        return gate.sigmoid() * value


def test_a_weight_whose_rows_repeat_is_named_and_explains_another_order(gloo2):
    def with_rows_swapped(copy, layout, group):
        order = torch.tensor([1, 0, 3, 2])
        copy.weight = nn.Parameter(copy.weight.detach()[order])
        return lambda x: copy(x).flip(-1)

    torch.manual_seed(0)
    same_rows, random = Fused(torch.randn(4).repeat(4, 1)), Fused(torch.randn(4, 4))
    verdict = spkit.check_module(same_rows, with_rows_swapped, states, gloo2, seq_lens=6)
    assert "The values of weight repeat" in verdict.failures[0].cause
    assert "unequal values in weight, whose slices repeat" in str(verdict)
    verdict = spkit.check_module(random, with_rows_swapped, states, gloo2, seq_lens=6)
    assert verdict and "repeat" not in str(verdict)


def test_complex_weights_are_widened_with_the_rest(gloo2):
    class Mixing(Then):
        def forward(self, x):
            return (torch.complex(x, self.linear(x)) @ self.mix).real

    module = Mixing(None)
    module.mix = nn.Parameter(torch.randn(4, 4, dtype=torch.complex64))
    assert spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=4, dtype="float64")


def test_the_unsharded_module_may_release_its_input_and_list_only_some_parameters(gloo2):
    class Adapter(nn.Sequential):
        def parameters(self, recurse=True):
            return self[1].parameters()

        def forward(self, x):
            out = super().forward(x.clone())
            release(x)
            return out

    module = Adapter(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
    verdict = spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=6)
    assert verdict and verdict.not_judged == ["what a step writes to input 0"]


def test_renumbered_copies_of_layers_fail_with_that_cause(gloo2):
    def parallelize(module, layout, group):
        return nn.Sequential(nn.Identity(), *deepcopy(module))

    module = modules.seeded(lambda: nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))))
    verdict = spkit.check_module(module, parallelize, states, gloo2, seq_lens=6)
    assert "spkit finds parameters by name, and the ranks' 2.bias has other values" in verdict.failures[0].cause


def test_a_module_may_list_its_parameters_without_torchs_arguments(gloo2):
    class Listed(Then):
        def named_parameters(self, recurse=True):
            return super().named_parameters(recurse=recurse)

    assert spkit.check_module(Listed(torch.tanh), lambda module, *_: module, states, gloo2, seq_lens=6)


def test_a_sparse_gradient_that_may_have_been_made_dense_is_named(gloo2):
    def parallelize(module, layout, group):
        module.sparse = False
        return module

    verdict = spkit.check_module(
        nn.Embedding(9, 4, sparse=True), parallelize, lambda n: torch.randint(9, (2, n)), gloo2, seq_lens=4
    )
    assert verdict and verdict.not_judged == ["whether the gradient of weight stays sparse (its values are judged)"]


def test_a_parameter_on_the_meta_device_is_not_said_to_have_lost_its_name(gloo2):
    def without_the_tower(module, layout, group):
        module.tower.to("meta")
        return module

    module = Then(torch.clone)
    module.tower = nn.Linear(4, 4)
    verdict = spkit.check_module(module, without_the_tower, states, gloo2, seq_lens=6)
    assert "only on the meta device" in verdict.failures[0].message
    module.tower.requires_grad_(False)
    assert spkit.check_module(module, without_the_tower, states, gloo2, seq_lens=6)

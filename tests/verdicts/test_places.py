"""The submodule that is blamed is the one at fault."""

from collections import OrderedDict
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_gather, all_reduce
from zoo import modules

import spkit
from spkit import plots
from verdicts.toys import Core, Stack, Then, check, states, with_core


def test_wrong_complex_angles_are_blamed_on_what_made_them(gloo2):
    class Rotate(nn.Module):
        def forward(self, x, angles):
            return (x * angles).real

    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.rotate = Rotate()

        def forward(self, x):
            return self.rotate(x, (1j * torch.arange(x.size(1), dtype=x.dtype)[:, None]).exp())

    assert spkit.check_module(Rotary(), lambda m, *_: m, states, gloo2, seq_lens=6).first_divergence == ""


def test_a_child_is_not_blamed_for_an_input_that_its_parent_detached(gloo2):
    class Product(nn.Module):
        def forward(self, x, y):
            return x * y.tanh()

    def parallelize(module, *_):
        return lambda x: module.finish(module.linear(x).detach(), x)

    module = Then(Product())
    module.forward = lambda x: module.finish(module.linear(x), x)
    assert spkit.check_module(module, parallelize, states, gloo2, seq_lens=6).first_divergence != "finish"


def test_a_child_is_not_blamed_for_what_its_parent_gives_it(gloo2):
    def parallelize(module, layout, group):
        return lambda x: module.finish(module.linear(x).flip(1))

    assert spkit.check_module(Then(nn.Tanh()), parallelize, states, gloo2, seq_lens=6).first_divergence == ""


def test_a_fault_in_backward_is_located_at_its_submodule(gloo2):
    halved = with_core(lambda x, layout: (x.detach() + (x - x.detach()) / 2).tanh())
    assert spkit.check_module(Stack(), halved, states, gloo2, seq_lens=5).first_divergence == "core"


def test_a_local_result_that_the_parent_reduces_is_not_blamed(gloo2):
    class Pool(nn.Module):
        def forward(self, x):
            return x.amax(1, keepdim=True)

    class Pooled(Stack):
        def __init__(self):
            super().__init__()
            self.pool, self.reduce = Pool(), torch.clone

        def forward(self, x):
            x = self.first(x)
            return self.core(self.last(x - self.reduce(self.pool(x))))

    def parallelize(module, layout, group):
        module.reduce = lambda x: spkit.all_gather(x, 2, group=group, dim=1).amax(1, keepdim=True)
        return with_core(lambda x, layout: x)(module, layout, group)

    assert spkit.check_module(Pooled(), parallelize, states, gloo2, seq_lens=6).first_divergence == "core"


def test_the_headline_has_the_most_specific_place(gloo2):
    def parallelize(module, layout, group):
        if layout.seq_len == 17:
            return lambda x: 2 * module(x)
        return with_core(lambda x, layout: x)(module, layout, group)

    verdict = spkit.check_module(Stack(), parallelize, states, gloo2, seq_lens=[3, 9, 17])
    assert [failure.first_divergence for failure in verdict.failures] == ["core", "core", ""]
    assert "It first diverges at core." in verdict.headline


@pytest.mark.parametrize("settings", [{}, {"split": {}, "backward": False}])
def test_another_ranks_slice_is_blamed_on_its_layer(gloo3, settings):
    entry = modules.block()

    def parallelize(block, layout, group):
        for x in block.mlp.up.parameters():
            x.data = x.data.roll(len(x) // 3, 0)
        return entry.parallelize(block, layout, group)

    verdict = spkit.check_module(
        entry.module, parallelize, entry.inputs, gloo3, seq_lens=5, **entry.settings | settings
    )
    assert verdict.first_divergence == "mlp.up"
    axes = plots.depth(verdict).axes[0]
    at = [label.get_text() for label in axes.get_xticklabels()].index("mlp.up")
    assert (axes.patches[0].get_x(), axes.patches[0].get_width()) == (at - 1, 1)


def test_a_submodule_whose_input_cannot_be_lined_up_is_not_blamed(gloo2):
    class WithoutAHalo(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(4, 4, 3)

        def forward(self, x):
            return self.conv(nn.functional.pad(x.mT, (2, 0))).mT

    verdict = spkit.check_module(WithoutAHalo(), lambda copy, *_: copy, states, gloo2, seq_lens=12)
    assert verdict.first_divergence == ""


def test_a_fault_is_located_on_the_path_that_was_judged(gloo2):
    def parallelize(copy, layout, group):
        copy.linear.register_forward_hook(lambda _, given, y: y + 1 if torch.is_grad_enabled() else y)
        return copy

    assert spkit.check_module(Then(torch.tanh), parallelize, states, gloo2, seq_lens=6).first_divergence == "linear"


def test_a_write_to_a_submodules_output_does_not_draw_the_blame_to_it(gloo2):
    class Flipped(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.act, self.last = nn.Linear(4, 4), nn.Tanh(), Then(partial(torch.cumsum, dim=1))

        def forward(self, x):
            h = self.linear(x.flip(1))
            h += 1
            return self.last(self.act(h.flip(1)))

    assert spkit.check_module(Flipped(), lambda copy, *_: copy, states, gloo2, seq_lens=8).first_divergence == "last"


def test_a_fault_is_placed_beside_a_submodule_that_runs_under_vmap(gloo2):
    class Mapped(nn.Sequential):
        def forward(self, x):
            return self[1](torch.vmap(self[0])(x))

    module = Mapped(nn.Linear(4, 4), Then(lambda y: y.cumsum(1)))
    assert spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=6).first_divergence == "1"


def test_a_shards_mean_that_feeds_only_a_right_output_is_not_blamed(gloo2):
    class Routed(nn.Module):
        complete = staticmethod(torch.clone)

        def __init__(self):
            super().__init__()
            self.router, self.scan = Then(lambda y: y.softmax(-1).mean((0, 1))), Then(lambda y: y.cumsum(1))

        def forward(self, x):
            load = self.complete(self.router(x))
            return self.scan(x), load

    def parallelize(module, layout, group):
        module.complete = lambda load: all_reduce(load / 2, group=group)
        return module

    assert spkit.check_module(Routed(), parallelize, states, gloo2, seq_lens=[4, 128]).first_divergence == "scan"


def test_a_fault_that_a_dull_submodule_hides_in_half_precision_is_still_located(gloo2):
    class Faint(nn.Module):
        def forward(self, h):
            return 1 + h / 1000

    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.early, self.gate = Then(torch.tanh), Faint()

        def forward(self, x):
            h = self.early(x)
            return h * self.gate(h)

    def parallelize(module, layout, group):
        module.early.finish = torch.cos
        return module

    assert spkit.check_module(Gated(), parallelize, states, gloo2, seq_lens=8, dtype="bf16").first_divergence == "early"


def test_a_wrong_gradient_beside_a_noisy_output_does_not_clear_forward(gloo2):
    def noisy(y):
        return y + 2000 - 2000

    def doubled_in_backward(y, **_):
        return noisy(y + (y - y.detach()))

    (failure,) = check(gloo2, noisy, doubled_in_backward, dtype="bf16").failures
    assert "too noisy in this dtype to judge, so the fault may be in forward" in failure.cause


class Centred(nn.Module):
    def forward(self, x):
        return (x - x.mean(1, keepdim=True)).tanh()


@pytest.mark.parametrize("leaking", ["1", "3"])
def test_a_gradient_that_leaks_into_pad_rows_is_placed_where_it_began(gloo2, leaking):
    def parallelize(module, layout, group):
        is_real = ~layout.is_padding(dist.get_rank(group))[:, None]

        def centre(x, leaks):
            real = x + (x * is_real - x).detach() if leaks else x * is_real
            return (x - all_reduce(real.sum(1, keepdim=True), group=group) / layout.seq_len).tanh()

        for name in ("1", "3"):
            module.get_submodule(name).forward = partial(centre, leaks=name == leaking)
        return module

    def build():
        return nn.Sequential(nn.Linear(4, 4), Centred(), nn.Linear(4, 4), Centred())

    verdict = spkit.check_module(modules.seeded(build), parallelize, states, gloo2, seq_lens=[6, 7])
    assert [(failure.seq_len, failure.first_divergence) for failure in verdict.failures] == [(7, leaking)]


def test_a_new_child_of_a_renumbered_submodule_is_lined_up_with_its_own_parent(gloo2):
    def parallelize(module, *_):
        first, second = module
        first[1], second[1] = nn.Tanh(), nn.Tanh()
        module[0], module[1] = second, first
        return lambda x: second(first(x)) / 2

    module = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))
    verdict = spkit.check_module(module, parallelize, states, gloo2, seq_lens=6)
    assert verdict.first_divergence == "" and set(verdict.table.query("name == '0.1'").status) == {"agrees"}


class Pooled(nn.Module):
    """A loss, with a layer before it whose backward `parallelize` can spoil."""

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(4, 4), Then(torch.tanh), nn.Linear(4, 4)
        self.head, self.loss, self.gather = nn.Linear(4, 1), nn.MSELoss(), torch.clone

    def forward(self, x):
        scores = self.head(self.gather(self.last(self.middle(self.first(x)))))
        return self.loss(scores, torch.ones_like(scores))


def with_more_gradient(y):
    return 1.5 * y - 0.5 * y.detach()


@pytest.mark.parametrize("averages", [False, True])
@pytest.mark.parametrize("place", ["middle", ""])
def test_a_loss_that_every_rank_repeats_is_not_blamed_for_an_earlier_layers_backward(gloo2, averages, place):
    def parallelize(module, layout, group):
        def gather(y):
            return torch.cat(all_gather(y if place else with_more_gradient(y), group), 1)

        module.gather = gather
        if place:
            module.middle.finish = lambda y: with_more_gradient(y.tanh())
        if averages:
            return nn.parallel.DistributedDataParallel(module, process_group=group)
        return lambda x: module(x) / 2

    verdict = spkit.check_module(modules.seeded(Pooled), parallelize, states, gloo2, seq_lens=6)
    assert verdict.first_divergence == place


def test_a_gradient_that_is_right_again_further_on_is_no_place(gloo2):
    def parallelize(module, layout, group):
        module[0].finish = lambda y: with_more_gradient(y.tanh())
        return lambda x: module[2](module[1](module[0](x)).flip(1)).flip(1)

    module = modules.seeded(lambda: nn.Sequential(Then(torch.tanh), nn.Linear(4, 4), nn.Linear(4, 4)))
    assert spkit.check_module(module, parallelize, states, gloo2, seq_lens=6).first_divergence == "0"


def test_a_difference_that_one_use_cancels_and_another_keeps_is_the_place(gloo2):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.softmax, self.last = Then(torch.tanh), nn.Softmax(-1), nn.Linear(4, 4)

        def forward(self, x):
            y = self.first(x)
            return self.last(y * self.softmax(y))

    def parallelize(module, *_):
        module.first.finish = lambda y: y.tanh() + 1
        return module

    assert spkit.check_module(modules.seeded(Gated), parallelize, states, gloo2, seq_lens=6).first_divergence == "first"


def test_a_wrong_buffer_is_named_with_those_that_it_may_come_from(gloo2):
    class Counting(nn.Linear):
        def forward(self, x):
            self.count += x.size(1)
            self.share.copy_(1 / self.count)
            return super().forward(x)

    module = modules.seeded(partial(Counting, 4, 4))
    module.share, module.count = nn.Buffer(torch.zeros(2)), nn.Buffer(torch.ones(2))
    (failure,) = spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=6).failures
    assert failure.first_divergence == "share" and "may start in count" in failure.cause


def test_calls_of_a_submodule_in_another_order_are_not_the_place(gloo2):
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.key, self.mix, self.is_swapped = nn.LayerNorm(4), nn.Linear(4, 4), Then(torch.tanh), False

        def forward(self, x):
            if self.is_swapped:
                k, q = self.norm(self.key(x)), self.norm(x)
            else:
                q, k = self.norm(x), self.norm(self.key(x))
            return self.mix(k) * q

    def parallelize(copy, *_):
        copy.is_swapped, copy.mix.finish = True, torch.sin
        return copy

    assert spkit.check_module(modules.seeded(Shared), parallelize, states, gloo2, seq_lens=6).first_divergence == "mix"


def test_a_fault_is_placed_beside_a_scripted_submodule(gloo2):
    def parallelize(copy, *_):
        copy[0] = torch.jit.script(copy[0])
        copy[1].linear.forward = lambda x: 2 * x
        return copy

    module = modules.seeded(lambda: nn.Sequential(nn.Linear(4, 4), Then(torch.sin)))
    assert spkit.check_module(module, parallelize, states, gloo2, seq_lens=6).first_divergence == "1.linear"


def test_a_wrong_output_is_not_excused_by_another_view_of_its_tensor(gloo2):
    class Halves(nn.Module):
        factor = 1

        def forward(self, x):
            first, second = (x := x.tanh())[..., :2], x[..., 2:]
            return first if self.factor == 1 else first * self.factor, second

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.halves, self.first, self.second = Halves(), nn.Linear(2, 2), nn.Linear(2, 2)

        def forward(self, x):
            first, second = self.halves(x)
            return self.first(first) + self.second(second)

    def parallelize(copy, *_):
        copy.halves.factor = 1.5
        return copy

    verdict = spkit.check_module(modules.seeded(Model), parallelize, states, gloo2, seq_lens=6)
    assert verdict.first_divergence == "halves"


def test_equal_shares_of_a_latents_gradient_are_no_fault(gloo2):
    class Read(nn.Module):
        gather = staticmethod(lambda x: x)

        def forward(self, latents, x):
            x = self.gather(x)
            return (latents @ x.mT).softmax(-1) @ x

    class Perceiver(nn.Module):
        def __init__(self):
            super().__init__()
            self.latents, self.early, self.read = nn.Parameter(torch.randn(1, 3, 4)), nn.Linear(4, 4), Read()

        def forward(self, x):
            return self.read(self.latents.expand(2, -1, -1), self.early(x)).square().mean()

    def parallelize(copy, layout, group):
        early = copy.early.forward
        copy.early.forward = lambda x: 1.5 * early(x) - 0.5 * early(x).detach()
        copy.read.gather = partial(spkit.all_gather, seq_len=layout.seq_len, group=group, dim=1)
        return lambda x: copy(x) / 2

    verdict = spkit.check_module(modules.seeded(Perceiver), parallelize, states, gloo2, seq_lens=6)
    assert verdict.first_divergence == "early"


def test_a_fault_in_forward_that_half_precision_hides_is_placed_there(gloo2):
    def slightly_off(copy, *_):
        copy[0].finish = lambda y: 2 * y - 0.998 * y.detach()
        return copy

    module = nn.Sequential(Then(lambda y: y), Then(torch.tanh))
    (failure,) = spkit.check_module(module, slightly_off, states, gloo2, seq_lens=6, dtype="bfloat16").failures
    assert failure.first_divergence == "0" and "In float32 an output is wrong too" in failure.cause


def test_a_wrong_buffer_points_to_a_submodule_that_differs_before_it(gloo2):
    class Tracking(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.load = nn.Linear(4, 4), Then(lambda y: y.cumsum(1))
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.total = self.load(x).detach().sum((0, 1))
            return self.linear(x)

    verdict = spkit.check_module(Tracking(), lambda copy, *_: copy, states, gloo2, seq_lens=6)
    assert verdict.first_divergence == "total" and "may be in any layer that feeds it" in str(verdict)
    assert "differs at or inside load" in verdict.failures[0].cause


def test_a_layer_that_is_called_for_each_token_is_no_difference_in_forward(gloo3):
    class Stepped(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.cell = nn.Tanh()

        def forward(self, x):
            return torch.stack([self.cell(token) for token in super().forward(x).unbind(1)], 1)

    def parallelize(module, layout, group):
        module[1].finish = lambda y: 2 * y - y.detach()
        return module

    verdict = spkit.check_module(nn.Sequential(Stepped(), Then(torch.clone)), parallelize, states, gloo3, seq_lens=6)
    assert verdict.first_divergence == "1" and "forward differs" not in str(verdict)


def test_an_activation_in_place_does_not_move_the_blame(gloo2):
    def parallelize(module, layout, group):
        module[1].forward = lambda y: 2 * y - y.detach()
        return module

    module = nn.Sequential(Then(torch.tanh).linear, nn.Identity(), nn.ReLU(inplace=True))
    assert spkit.check_module(module, parallelize, states, gloo2, seq_lens=6).first_divergence == "1"


def test_a_cut_in_the_graph_is_placed_where_it_is(gloo2):
    class WithResidual(nn.Linear):
        def forward(self, x):
            return super().forward(x), x

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.core = WithResidual(4, 4), nn.Tanh()

        def forward(self, x):
            h, residual = self.norm(x)
            return self.core(h) + residual

    def parallelize(module, layout, group):
        module.core.forward = lambda h: h.detach().tanh()
        return module

    assert spkit.check_module(Block(), parallelize, states, gloo2, seq_lens=6).first_divergence == "core"


def test_rounding_does_not_take_the_blame_for_a_gross_fault_further_on(gloo2):
    def parallelize(module, layout, group):
        module[0].forward = lambda x: x * (1 + 16 * torch.finfo(x.dtype).eps)
        return module

    module = nn.Sequential(nn.Identity(), nn.Softmax(dim=1))
    verdict = spkit.check_module(module, parallelize, states, gloo2, seq_lens=6)
    assert verdict.table.set_index("name").status["0"] == "differs" and verdict.first_divergence == "1"


def test_a_layer_that_differentiates_in_forward_is_not_blamed_for_a_later_fault(gloo2):
    class Force(Then):
        def forward(self, x):
            return torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)[0]

    def parallelize(module, layout, group):
        module[2].finish = lambda y: 2 * y - y.detach()
        return module

    module = nn.Sequential(Then(torch.tanh), Force(torch.tanh), Then(torch.clone))
    assert spkit.check_module(module, parallelize, states, gloo2, seq_lens=6).first_divergence == "2"


def test_a_fault_that_hooks_turn_off_gets_no_place(gloo2):
    def parallelize(layer, layout, group):
        attend = layer.self_attn.forward
        layer.self_attn.forward = lambda q, k, v, **options: attend(q, *[torch.cat(all_gather(k), 1)] * 2, **options)
        return layer

    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    verdict = spkit.check_module(layer, parallelize, states, gloo2, seq_lens=6, backward=False)
    assert not verdict.ok and verdict.first_divergence is None
    assert "a path that hooks turn off" in verdict.failures[0].cause
    assert "agrees" not in set(verdict.table.status)


def test_nan_in_pad_rows_is_placed_where_it_is_made(gloo2):
    def parallelize(module, layout, group):
        pad_rows = layout.is_padding(dist.get_rank(group))[:, None]
        module[1].forward = lambda x: x + torch.where(pad_rows, torch.nan, 0)
        return module

    module = nn.Sequential(nn.Linear(4, 4), nn.Identity(), nn.Linear(4, 4), nn.Tanh())
    assert spkit.check_module(module, parallelize, states, gloo2, seq_lens=5).first_divergence == "1"


def test_an_equal_share_of_a_gradient_is_lined_up_beside_a_sharded_branch(gloo2):
    class Heads(nn.Module):
        shared = 1

        def __init__(self):
            super().__init__()
            self.trunk, self.pool, self.head = nn.Linear(4, 4), Then(lambda y: y.sum(1)), nn.Linear(4, 4)

        def forward(self, x):
            h = self.trunk(x)
            pooled = self.pool(h)
            return pooled.detach() + (pooled - pooled.detach()) / self.shared, self.head(h)

    def parallelize(module, layout, group):
        module.shared = 2
        module.pool.finish = lambda y: all_reduce((2 * y - y.detach()).sum(1))  # with twice the gradient
        return module

    assert spkit.check_module(Heads(), parallelize, states, gloo2, seq_lens=6).first_divergence == "pool"


@pytest.mark.parametrize("has_two_faults", [False, True])
def test_a_wrong_gradient_after_the_place_is_pointed_out(gloo2, has_two_faults):
    def parallelize(module, layout, group):
        module[1].register_forward_hook(lambda _, given, y: 2 * y - y.detach())
        if has_two_faults:
            module[2].bias.register_hook(lambda gradient: 2 * gradient)
        return module

    module = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    (failure,) = spkit.check_module(module, parallelize, states, gloo2, seq_lens=6).failures
    assert failure.first_divergence == "1"
    assert ("2.bias is in a layer that finishes after 1" in failure.cause) == has_two_faults


def test_contiguous_positions_under_zigzag_are_not_taken_for_a_slice_of_the_features(gloo2):
    class Positions(nn.Module):
        rank = 0

        def forward(self, x):
            return (torch.arange(x.size(1)) + self.rank * x.size(1)).to(x.dtype).sin()[:, None].expand_as(x)

    class Embedded(nn.Module):
        def __init__(self):
            super().__init__()
            self.positions, self.linear = Positions(), nn.Linear(4, 4)

        def forward(self, x):
            return self.linear(x) + self.positions(x)

    def parallelize(module, layout, group):
        module.positions.rank = dist.get_rank(group)
        return module

    assert spkit.check_module(Embedded(), parallelize, states, gloo2, seq_lens=8).ok
    verdict = spkit.check_module(Embedded(), parallelize, states, gloo2, seq_lens=8, order="zigzag")
    assert verdict.first_divergence == "positions"


def test_a_length_of_one_does_not_blame_a_neighbour(gloo2):
    def next_ranks_shard(x, layout):
        whole = spkit.all_gather(x, layout.seq_len, dim=1).tanh()
        return layout.shard(whole, 1 - dist.get_rank(), 1)

    module = nn.Sequential(OrderedDict(first=nn.Linear(4, 4), core=Core(), last=nn.Linear(4, 4)))
    verdict = spkit.check_module(module, with_core(next_ranks_shard), states, gloo2, seq_lens=[1, 6])
    assert [failure.first_divergence for failure in verdict.failures] == [None, "core"]


@pytest.mark.parametrize("order", ["contiguous", "zigzag"])
@pytest.mark.parametrize("is_batch_first", [True, False])
def test_a_fault_is_found_among_layers_that_flatten_the_tokens(gloo2, order, is_batch_first):
    class Flat(Stack):
        def forward(self, x):
            x = x if is_batch_first else x.transpose(0, 1)
            y = self.last(self.core(self.first(x.flatten(0, 1)))).view(x.shape)
            return y if is_batch_first else y.transpose(0, 1)

    wrong = with_core(lambda x, layout: x.sigmoid())
    verdict = spkit.check_module(Flat(), wrong, lambda n: torch.randn(3, n, 4), gloo2, seq_lens=[7, 8], order=order)
    assert [failure.first_divergence for failure in verdict.failures] == ["core", "core"]

"""A loss has one reading, which is named, and which holds for the gradients too."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_gather, all_reduce
from zoo import modules

import spkit
from verdicts.toys import Then, check, states


def test_a_whole_output_that_every_rank_backpropagates_is_named_in_the_cause(gloo2):
    def sharded(y, layout, rank):
        return y, spkit.all_gather(y, layout.seq_len, dim=1)[:, -1]

    (failure,) = check(gloo2, lambda y: (y, y[:, -1]), sharded).failures
    assert "Every rank holds all of the output [1], and starts backward from it" in failure.cause


def mean(y):
    return y.square().mean()


def share(y, layout, rank):
    return (y.square() * ~layout.is_padding(rank)[:, None]).sum() / (8 * layout.seq_len)


def whole(y, layout, rank):
    mine = share(y, layout, rank)
    dist.all_reduce(total := mine.detach().clone())
    return total + (mine - mine.detach())


def test_the_reading_of_a_loss_is_named_and_can_be_demanded(gloo3):
    def logged(y):
        return {"y": y, "logged": mean(y).item()}

    verdict = check(gloo3, logged)
    assert verdict.readings == {"the output ['logged']": "share_times_p"} and "P times each rank's" in verdict.headline
    for loss in ("whole", {"logged": "whole"}):
        assert not check(gloo3, logged, loss=loss)
    with pytest.raises(ValueError, match="no output without tokens has the key 'loged'"):
        check(gloo3, logged, loss={"loged": "whole"})


def test_one_reading_holds_at_every_length(gloo3):
    verdict = check(gloo3, mean, lambda y, layout, rank: (share if layout.pad_len else whole)(y, layout, rank), "4,5,6")
    assert list(verdict.cases.status) == ["ok", "ok", "wrong"] and verdict.readings == {"the output": "share"}


@pytest.mark.parametrize("with_states", [False, True])
def test_under_ddp_the_inputs_gradients_are_p_times_as_large(gloo3, with_states):
    def finish(y):
        return (mean(y), y) if with_states else mean(y)

    def parallelize(module, layout, group):
        return nn.parallel.DistributedDataParallel(module, process_group=group)

    verdict = spkit.check_module(Then(finish), parallelize, states, gloo3, seq_lens=6)
    assert verdict and verdict.readings["the gradient of input 0"] == "shard_times_p", verdict


@pytest.mark.parametrize("averages", [True, False])
def test_a_loss_that_every_rank_backpropagates_may_come_with_states_where_ranks_average(gloo3, averages):
    def parallelize(module, layout, group):
        module.finish = lambda y: (mean(spkit.all_gather(y, layout.seq_len, group=group, dim=1)), y)
        return nn.parallel.DistributedDataParallel(module, process_group=group) if averages else module

    verdict = spkit.check_module(Then(lambda y: (mean(y), y)), parallelize, states, gloo3, seq_lens=[5, 6])
    assert verdict.ok == averages == ("gradient from above" in verdict.headline), verdict


def test_a_loss_gets_a_gradient_other_than_one(gloo2):
    def ignoring(y, layout, rank):
        loss = share(y, layout, rank)
        if loss.requires_grad:
            loss.register_hook(torch.ones_like)
        return loss

    assert check(gloo2, mean, share) and not check(gloo2, mean, ignoring)


def test_ddp_in_a_closure_still_averages(gloo2):
    def parallelize(module, layout, group):
        module.finish = partial(share, layout=layout, rank=dist.get_rank(group))
        wrapped = nn.parallel.DistributedDataParallel(module, process_group=group)
        return lambda x: wrapped(x)

    assert "1/2 of the right one" in repr(spkit.check_module(Then(mean), parallelize, states, gloo2, seq_lens=6))


def test_the_ranks_own_means_are_not_taken_for_the_whole_in_bf16(gloo2):
    assert check(gloo2, mean, dtype="bf16", seq_lens=512).readings["the output"] == "share_times_p"


def test_p_times_the_whole_loss_is_named_and_passes_on_demand(gloo3):
    def tripled(y, layout, rank):
        return 3 * whole(y, layout, rank)

    assert "is 3 times the right one" in check(gloo3, mean, tripled).failures[0].cause
    assert check(gloo3, mean, tripled, loss="whole_times_p")


def test_a_factor_of_p_that_a_convention_would_explain_says_so(gloo2):
    def sums_in_hooks(copy, layout, group):
        for x in copy.parameters():
            x.register_post_accumulate_grad_hook(lambda x: dist.all_reduce(x.grad, group=group))
        return copy

    def cause(parallelize):
        return spkit.check_module(Then(torch.tanh), parallelize, states, gloo2, seq_lens=6).failures[0].cause

    assert "pass a sync that does nothing" in cause(sums_in_hooks)
    assert "If the ranks average" in cause(lambda copy, *_: nn.parallel.DistributedDataParallel(copy))


def test_a_last_state_that_only_the_last_rank_holds_is_said_to_be_right_there(gloo2):
    (failure,) = check(gloo2, lambda y: (y, y[:, -1].detach())).failures
    assert failure.rank == 0 and "it is right only on rank 1, and is read as whole on each." in failure.cause


def test_another_fill_is_no_factor(gloo2):
    def masked(y, fill=-torch.inf):
        return y.masked_fill(torch.ones(4, dtype=torch.bool), fill)

    (failure,) = check(gloo2, masked, lambda y, layout, rank: masked(y, -1e4), backward=False).failures
    assert failure.factor is None and "times" not in failure.cause


def test_a_reading_that_fits_one_length_by_chance_is_not_named(gloo3):
    def local(y, layout, rank):
        return y.abs().masked_fill(layout.is_padding(rank)[:, None], 0).amax()

    verdict = check(gloo3, lambda y: y.abs().amax(), local, seq_lens=[1, 6, 9], backward=False)
    assert list(verdict.cases.status) == ["ok", "wrong", "wrong"] and not verdict.readings


def test_no_reading_is_named_for_the_gradients_of_a_wrong_forward_pass(gloo2):
    def sharded(y, layout, rank):
        return 2 * y.sum(), y.detach() + 1

    assert list(check(gloo2, lambda y: (y.sum(), y.detach()), sharded).readings) == ["the output [0]"]


@pytest.mark.parametrize(("divisor", "is_right"), [(1, True), (2, True), (4, False)])
def test_a_split_weight_may_undo_the_scaling_of_the_loss(gloo2, divisor, is_right):
    def parallelize(module, layout, group):
        module.weight = nn.Parameter(module.weight.detach().chunk(2)[dist.get_rank()])
        module.weight.register_hook(lambda gradient: gradient / divisor)
        module.register_forward_pre_hook(lambda _, given: torch.cat(all_gather(*given), 1))
        return lambda x: 2 * module(x)

    class Squares(nn.Linear):
        def forward(self, x):
            return super().forward(x).square().sum()

    module = modules.seeded(partial(Squares, 4, 4, bias=False))
    verdict = spkit.check_module(module, parallelize, states, gloo2, seq_lens=6, split={"weight": 0})
    assert verdict.ok == is_right


def test_a_loss_of_zero_does_not_tell_its_reading_and_the_verdict_says_so(gloo2):
    def on_policy(y):
        return (y - y.detach()).sum()

    run = partial(check, gloo2, on_policy, lambda y, layout, rank: 2 * on_policy(y))
    assert "fits several readings" in (cause := run().failures[0].cause) and 'loss="share_times_p"' in cause
    assert run(loss="share_times_p")


def test_a_factor_is_named_only_if_it_explains_the_error():
    x = torch.randn(16, 64, generator=torch.Generator().manual_seed(0)).half()
    judge = spkit.judge(torch.clone, x)
    assert judge(1.02 * x, None).first_bad.factor == pytest.approx(1.02, abs=1e-3)
    assert judge(torch.cat([x[:4], 1.007 * x[4:]]), None).first_bad.factor is None


@pytest.mark.parametrize("factor", [1, 2])
def test_wholes_that_differ_in_their_last_bits_are_not_read_as_the_ranks_own_means(gloo2, factor):
    def whole(y, layout, rank):
        mine = factor * y[:, ~layout.is_padding(rank)].square().sum()
        total = all_reduce(mine.detach()) / factor
        last_bits = (rank - 0.5) * 30 * torch.finfo(y.dtype).eps * (layout.seq_len == 6)
        return mine - mine.detach() + total * (1 + last_bits)

    verdict = check(gloo2, lambda y: y.square().sum(), whole, seq_lens=[4, 6])
    assert verdict.readings["the output"] == "whole" and verdict.cases.excess[1] > 1
    assert (verdict.cases.status[0] == "ok") == (factor == 1)


def test_own_means_that_would_pass_as_whole_leave_the_gradients_factor_open(gloo2):
    def loss(y):
        return y.square().float().mean()

    def nearly_alike(y, rank, **_):
        return all_reduce(loss(y)) / 2 * (1 + (rank - 0.5) / 2000)

    verdict = check(gloo2, loss, nearly_alike, dtype="bfloat16")
    assert verdict and "a factor of P in the gradients" in verdict.not_judged[0]
    assert not check(gloo2, loss, nearly_alike, dtype="bfloat16", loss="share_times_p").not_judged


def test_a_complex_scalar_gets_a_complex_gradient_from_above(gloo2):
    def phasor(y):
        return torch.polar(torch.ones_like(y), y).sum()

    def conjugating(y, **_):
        share = phasor(y)
        share.register_hook(torch.conj_physical)
        return share

    assert check(gloo2, phasor, lambda y, **_: phasor(y), loss="share")
    assert not check(gloo2, phasor, conjugating, loss="share")


@pytest.mark.parametrize("off_at", [4, 6])
def test_a_loss_that_is_a_plain_zero_at_one_length_is_judged_at_the_others(gloo2, off_at):
    def with_loss(y, seq_len, factor=1):
        loss = y.square().sum()
        return y, 0 if seq_len == off_at else loss.detach() + factor * (loss - loss.detach())

    def verdict(factor):
        def sharded(y, layout, rank):
            return with_loss(y, layout.seq_len, factor)

        return check(gloo2, lambda y: with_loss(y, y.size(1)), sharded, seq_lens=[4, 6])

    right, wrong = verdict(1), verdict(2)
    assert right and not right.not_judged
    assert [failure.seq_len for failure in wrong.failures] == [10 - off_at]


def test_ranks_that_average_still_do_at_a_length_where_the_loss_is_off(gloo2):
    def with_loss(y, seq_len, factor=1):
        return y, y.new_zeros(()) if seq_len == 2 else factor * y.square().sum()

    def times_p(y, layout, rank):
        return with_loss(y, layout.seq_len, 2)

    def average(module, group):
        for parameter in module.parameters():
            parameter.grad = all_reduce(parameter.grad) / 2

    assert check(gloo2, lambda y: with_loss(y, y.size(1)), times_p, seq_lens=[2, 4, 6], sync=average)


def test_a_failing_length_is_measured_by_the_reading_that_the_headline_names(gloo2):
    def with_rows(y, **_):
        return y, y.size(1)  # pad rows too

    verdict = check(gloo2, with_rows, with_rows, seq_lens=[4, 6, 17])
    assert verdict.readings == {"the output [1]": "share"}
    assert "is off by up to 1, and must be exact" in str(verdict)


def test_a_gradient_that_was_averaged_for_another_outputs_sake_says_so(gloo2):
    verdict = check(gloo2, lambda y: (y, y.square().mean()), lambda y, **_: (y + y - y.detach(), y.square().mean()))
    assert "since it read the output [1] as that of ranks that average" in verdict.failures[0].cause


@pytest.mark.parametrize("times", [0, 1, 2])
def test_an_auxiliary_loss_is_not_lost_among_the_other_gradients(gloo2, times):
    def sharded(y, layout, rank):
        share = 1e-7 * y.square().sum()
        return y, share.detach() + times * (share - share.detach())

    verdict = check(gloo2, lambda y: (y, 1e-7 * y.square().sum()), sharded)
    assert verdict.ok == (times == 1)
    assert ("0 for every output but the output [1]" in str(verdict)) == (times != 1)


def test_a_loss_that_is_0_at_short_lengths_is_judged_alone_at_a_long_one(gloo2):
    def finish(y, length, times=1):
        share = 1e-7 * y.square().sum() * (length > 8)
        return y, share.detach() + times * (share - share.detach())

    sharded = lambda y, layout, rank: finish(y, layout.seq_len, 2)  # noqa: E731
    verdict = check(gloo2, lambda y: finish(y, y.size(1)), sharded, seq_lens=[6, 10, 12])
    assert [failure.seq_len for failure in verdict.failures] == [10, 12] and "outputs is all zeros" not in str(verdict)


def test_a_loss_whose_gradient_alone_is_too_noisy_is_named(gloo2):
    def finish(y):
        return y, 1e-3 * (1e-3 * y).softmax(-1).square().sum()

    verdict = check(gloo2, finish, dtype="bfloat16", loss="share")
    assert any(words.startswith("the gradient from the output [1] to") for words in verdict.not_judged)


@pytest.mark.parametrize("forgets_to_divide", [False, True])
def test_a_loss_is_also_tried_with_the_gradient_that_backward_gives_it(gloo2, forgets_to_divide):
    class FusedMean(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y, count):
            ctx.saved = y.detach(), count
            return y.square().sum() / count

        @staticmethod
        def backward(ctx, above):
            y, count = ctx.saved
            if above == 1:
                return (2 * y if forgets_to_divide else 2 * y / count), None
            return 2 * y / count * above, None

    verdict = check(gloo2, lambda y: y.square().mean(), lambda y, layout, rank: FusedMean.apply(y, 48))
    assert verdict.ok != forgets_to_divide
    assert ("With a gradient from above of 1" in str(verdict)) == forgets_to_divide


def test_a_scalar_that_fits_no_reading_is_told_which_there_are(gloo2):
    verdict = check(gloo2, lambda y: (y, y.detach().max()))
    assert "spkit reads the output [1] as whole on each rank, or as shares that add up" in verdict.failures[0].cause


@pytest.mark.parametrize("times", [1, 2])
def test_the_verdict_says_when_shards_get_p_times_the_gradient_from_above(gloo2, times):
    def finish(y, times=1):
        return {"states": y, "loss": times * y.square().sum()}

    verdict = check(gloo2, finish, lambda y, layout, rank: finish(y, times))
    assert verdict and ("It read the shards' gradient from above" in verdict.headline) == (times == 2)

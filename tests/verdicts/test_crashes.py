"""A hang has its rank, a crash its line and phase, and a doubtful refusal leads the headline."""

import os
import sys
from contextlib import suppress
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import on
from torch import nn
from torch.utils.checkpoint import checkpoint
from zoo import attention as zoo

import spkit
from spkit import studies
from spkit.cli.page import Section
from spkit.cli.report import console_lines
from verdicts.toys import Stack, Then, check, states, with_core


def test_a_rank_that_skips_a_collective_is_named(gloo3):
    def sharded(y, layout, rank):
        if layout.real_len(rank):
            spkit.all_gather(y, layout.seq_len, dim=1)
        return y

    (failure,) = check(gloo3, torch.clone, sharded, seq_lens=2, timeout=1).failures
    assert (failure.status, failure.rank) == ("hung", 2) and "That was in forward" in failure.message


def crashing(x, layout):
    def in_backward(grad):
        raise KeyError(layout.seq_len)

    if layout.pad_len:
        return x.view(layout.seq_len, 100)
    x = x.tanh()
    x.register_hook(in_backward)
    return x + 0


def test_a_crash_has_its_line_submodule_and_phase(gloo2):
    verdict = spkit.check_module(Stack(), with_core(crashing), states, gloo2, seq_lens=[3, 4, 5, 6])
    first = crashing.__code__.co_firstlineno
    found = [(each.site.phase, each.site.file, each.site.line - first, each.inside) for each in verdict.failures]
    assert found == [("forward", __file__, 5, "core"), ("backward", __file__, 2, "core")] * 2
    assert repr(verdict).count("crashed in 2 cases") == 2


def test_a_submodule_whose_error_was_caught_is_not_blamed_for_the_next(gloo2):
    def parallelize(module, *_):
        def forward(x):
            with suppress(RuntimeError):
                module.linear(x[..., :3])
            return x.view(7)

        module.forward = forward
        return module

    (failure,) = spkit.check_module(Then(torch.tanh), parallelize, states, gloo2, seq_lens=6).failures
    assert failure.status == "crashed" and not failure.inside


def test_a_check_stops_where_the_plainest_case_slips(gloo2):
    def fn(q, k, v, **rest):
        import a_kernel_that_is_not_installed  # noqa: F401

    verdict = spkit.check(fn, gloo2)
    assert list(verdict.table.status) == ["crashed"] and verdict.failures[0].site.function == "fn"


def test_an_error_in_spkit_is_no_verdict(gloo2, only, monkeypatch):
    def break_the_meter(rank, group):
        sys.modules["spkit.meter.meter"].find_origin = lambda: None

    only("plain")
    on(gloo2, 2, break_the_meter)
    with pytest.raises(RuntimeError, match="an error in spkit itself"):
        spkit.check(zoo.pad_keys, gloo2)
    gloo2.restart()


def test_a_refusal_that_no_statement_made_leads_the_headline(gloo2, only):
    def fn(q, k, v, **rest):
        return spkit.attention(q + 0 * k, k, v, **rest)

    def on_purpose(q, k, v, **rest):
        if k.size(2) != q.size(2):
            raise RuntimeError("K must equal H")
        return fn(q, k, v, **rest)

    only("plain", "plain, causal", "grouped heads")
    assert spkit.check(fn, gloo2).headline.startswith("Passed, but it refused 1 case for what looks more like a bug")
    assert spkit.check(on_purpose, gloo2).headline.startswith("Passed on")


def test_an_uncaught_control_is_on_the_consoles_first_line(gloo2, new_run):
    run = new_run(on=gloo2, world_size=2, seq_lens=8)
    run.sweep([*studies.attention.methods(), studies.attention.CONTROLS[0]])
    verdict = run.finish()
    first = next(console_lines(Section("02", "", 0, [{"verdict": verdict._asdict()}])))
    assert "was not caught" in verdict.lines[0] and first.startswith('ok     02, but: The control "zero-padded keys"')


def test_a_collective_that_forward_leaves_open_is_not_blamed_on_backward(gloo2):
    def stray(y, layout, rank):
        if rank == 0:
            dist.all_reduce(torch.zeros(2), async_op=True)
        return y

    (failure,) = check(gloo2, torch.clone, stray, timeout=1).failures
    assert "after forward" in failure.message and "in backward" not in failure.message


class RaisesInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise RuntimeError("no backward")


def test_a_crash_in_backward_is_inside_the_submodule_that_made_the_step(gloo2):
    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.gather, self.table, self.act = torch.clone, nn.Embedding(1, 4), nn.ReLU(inplace=True)

        def forward(self, x):
            return self.act(self.gather(x)) + self.table(torch.tensor(0))

    def parallelize(module, layout, group):
        module.finish.gather = RaisesInBackward.apply
        return module

    (failure,) = spkit.check_module(Then(Mixer()), parallelize, states, gloo2, seq_lens=6).failures
    assert (failure.site.phase, failure.inside) == ("backward", "finish")


def test_a_crash_in_recomputing_is_not_placed_at_the_step_that_asked_for_it(gloo2):
    def parallelize(module, *_):
        once = [1]
        module[0].register_forward_hook(lambda _, given, out: out * once.pop())
        return partial(checkpoint, module, use_reentrant=False)

    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    (failure,) = spkit.check_module(module, parallelize, states, gloo2, seq_lens=6).failures
    assert failure.site.phase == "backward" and not failure.inside


def test_a_crash_in_ddps_hook_is_placed_in_no_layer(gloo2):
    def parallelize(module, layout, group):
        wrapped = nn.parallel.DistributedDataParallel(module, process_group=group)
        wrapped.register_comm_hook(None, lambda state, bucket: 1 / 0)
        return wrapped

    (failure,) = spkit.check_module(Then(torch.tanh), parallelize, states, gloo2, seq_lens=6).failures
    assert failure.site.phase == "backward" and not failure.inside


def test_a_crash_in_sync_is_not_simply_put_in_backward(gloo2):
    (failure,) = check(gloo2, torch.tanh, sync=lambda module, group: 1 / 0).failures
    assert failure.message.endswith("Your sync counts as part of backward.")


def test_a_stop_iteration_has_its_place_and_its_length_counts_as_tried(gloo2):
    def runs_out(y, layout, rank):
        return next(iter([] if layout.pad_len and rank else [y]))

    verdict = check(gloo2, torch.clone, runs_out, seq_lens=[5, 6])
    assert (verdict.failures[0].site.exception, verdict.failures[0].site.function) == ("StopIteration", "runs_out")
    assert "lengths other than 5, 6" in str(verdict) and "lengths that need padding" not in verdict.not_tried


def test_a_death_in_parallelize_is_not_said_to_be_in_forward(gloo2):
    verdict = spkit.check_module(Then(torch.sin), lambda *_: os._exit(1), states, gloo2, seq_lens=6)
    assert "That was in setting up" in verdict.failures[0].message


OPEN = []  # keeps handles and their tensors alive


def leaving_open(start, in_backward=False):
    def call(_=None):
        if dist.get_rank() == 1:
            OPEN.append(start(torch.zeros(2)))

    def finish(y, **_):
        if in_backward:
            y.register_hook(call)
        else:
            call()
        return y

    return finish


def passing_round(y, rank, from_any=False, **_):
    for work in [dist.isend(torch.zeros(2), 1 - rank), dist.irecv(torch.zeros(2), None if from_any else 1 - rank)]:
        work.wait()
    return y


@pytest.mark.parametrize(
    ("finish", "rank", "said"),
    [
        (leaving_open(partial(dist.isend, dst=0)), 0, "Rank 0 started 0 receives from rank 1, which started 1 send"),
        (leaving_open(partial(dist.irecv, src=0)), 0, "Rank 1 started 1 receive from rank 0, which started 0 sends"),
        (leaving_open(dist.irecv), None, "Rank 1 started 1 receive from its peers"),
        (leaving_open(partial(dist.all_reduce, async_op=True), True), 0, "more collectives than rank 0"),
    ],
    ids=["send", "receive", "receive from any", "collective in backward"],
)
def test_a_call_that_no_peer_answers_fails_and_does_not_spoil_the_next_check(gloo2, finish, rank, said):
    (failure,) = check(gloo2, torch.clone, finish).failures
    assert (failure.status, failure.rank) == ("hung", rank) and said in failure.message and __file__ in failure.message
    assert check(gloo2, torch.clone, passing_round, timeout=3)


def test_a_receive_from_any_rank_answers_a_send(gloo2):
    assert check(gloo2, torch.clone, partial(passing_round, from_any=True))


def test_backward_may_receive_what_forward_sent(gloo2):
    def finish(y, rank, **_):
        work = dist.isend(torch.zeros(2), 1 - rank)

        def receive(_):
            dist.recv(torch.zeros(2), 1 - rank)
            work.wait()

        y.register_hook(receive)
        return y

    assert check(gloo2, torch.clone, finish)


def test_sends_that_a_crash_leaves_open_do_not_spoil_the_next_check(gloo2):
    def finish(y, rank, **_):
        x = torch.zeros(3)
        OPEN.append((x, dist.isend(x, 1 - rank)))
        raise KeyError("before the receive")

    assert check(gloo2, torch.clone, finish).failures[0].status == "crashed"
    assert check(gloo2, torch.clone, passing_round, timeout=3)


def in_a_new_group(y, ranks, **_):
    if dist.get_rank() in ranks:
        dist.new_group(ranks, timeout=timedelta(seconds=2))
    return y


def test_a_group_that_only_its_members_ask_for_fails_and_does_not_spoil_the_next(gloo2):
    (failure,) = check(gloo2, torch.clone, partial(in_a_new_group, ranks=[0])).failures
    assert (failure.status, failure.rank) == ("hung", 1) and "called new_group more often" in failure.message
    assert check(gloo2, torch.clone, partial(in_a_new_group, ranks=[0, 1]))


def test_a_failure_that_earlier_code_may_have_caused_says_so(gloo2):
    gloo2.run(in_a_new_group, None, [0])
    verdict = check(gloo2, torch.clone, partial(in_a_new_group, ranks=[0, 1]), seq_lens=[4, 6])
    assert list(verdict.cases.status) == ["crashed", "ok"] and "ran other code before" in verdict.failures[0].message

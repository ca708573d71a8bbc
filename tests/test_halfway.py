"""The checks meet real code halfway: its limits, Megatron's packed format, its own cutting, and any inputs."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from zoo import attention as zoo
from zoo.blind_attention import all_reduce

import spkit


def is_aligned(case):
    bounds = case.cu_seqlens or [case.seq_len]
    return case.causal and case.heads == case.kv_heads and all(n % (2 * case.world_size) == 0 for n in bounds)


def fussy(q, k, v, *, seq_len, group, causal, window=None, cu_seqlens=None, slack=0):
    assert causal and q.size(2) == k.size(2) and all(n % (2 * group.size()) == 0 for n in cu_seqlens or [seq_len])
    settings = {"window": window and window + slack, "cu_seqlens": cu_seqlens}
    return spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=True, **settings)


SOME = "plain", "a batch", "grouped heads", "dirty pad rows", "a second geometry", "a window", "packed documents"


@pytest.mark.parametrize("settings", [{}, {"where": is_aligned, "strict": True}])
def test_the_nearest_case_that_is_taken_keeps_its_difficulty(gloo2, only, settings):
    only(*SOME)
    verdict = spkit.check(fussy, gloo2, **settings)
    ran = verdict.table[verdict.table.status == "ok"].set_index("case").input
    assert verdict and ("unsupported" in set(verdict.table.status)) == (not settings), verdict
    assert "B=3" in ran["a batch, or near it"] and "another geometry" in ran["a second geometry, or near it"]
    assert "window=3" in ran["a window, or near it"] and "[0, 4, 8, 16, 24]" in ran["packed documents, or near it"]
    (never,) = (words for words in verdict.not_tried if "no case ran" in words)
    assert all(name in never for name in ("not causal", "fewer K/V heads", "need padding")) and "window" not in never
    assert "Only with a window" in spkit.check(partial(fussy, slack=1), gloo2, **settings).failures[0].cause


def test_a_strict_check_fails_a_refusal_within_where(gloo2, only):
    only("plain, causal", "grouped heads")
    verdict = spkit.check(fussy, gloo2, where=lambda case: case.causal, strict=True)
    assert not verdict and {failure.status for failure in verdict.failures} == {"unsupported"}


def test_where_caps_the_length_and_picks_the_head_size(gloo2, only):
    only("long")
    verdict = spkit.check(spkit.attention, gloo2, where=lambda case: case.seq_len < 400 and case.head_dim == 64)
    assert verdict and verdict.longest == 260 and "d=64" in verdict.table.input[0]
    for where, message in [(lambda case: False, "excludes every case"), (True, "must be a function")]:
        with pytest.raises(ValueError, match=message):
            spkit.check(spkit.attention, gloo2, where=where)


def test_a_modules_lengths_are_rounded_up(gloo2):
    def parallelize(module, layout, group):
        assert layout.seq_len % 64 == 0
        return module

    arguments = nn.Linear(2, 2), parallelize, lambda n: torch.randn(1, n, 2), gloo2
    verdict = spkit.check_module(*arguments, where=lambda case: case.seq_len % 64 == 0, strict=True)
    assert verdict and list(verdict.cases.seq_len) == [64, 192, 256]
    assert "lengths that need padding" in verdict.not_tried
    assert spkit.check_module(*arguments).longest == 256
    assert not spkit.check_module(*arguments, seq_lens=[4, 64], strict=True)


@pytest.mark.parametrize("pads_are_keys", [False, True])
def test_a_function_in_thd_order_may_go_by_the_padded_bounds(gloo2, only, pads_are_keys):
    def fn(q, k, v, *, group, causal, cu_seqlens_padded, **_):
        """Pad rows end their document, so only a causal mask hides them."""
        layout = spkit.Layout.thd(cu_seqlens_padded, group.size())
        return spkit.attention(q, k, v, group=group, causal=causal, order=layout, cu_seqlens=cu_seqlens_padded)

    only("packed documents, padded", "plain")
    verdict = spkit.check(fn, gloo2, order="thd", where=lambda case: case.causal != pads_are_keys)
    assert verdict.ok != pads_are_keys and "cu_seqlens" in verdict.table.input.iloc[-1], verdict
    with pytest.raises(ValueError, match='only order="thd" has'):
        spkit.check(fn, gloo2)


class Unshard(torch.autograd.Function):
    """Each rank has its own rows of the whole, and zeros in the others."""

    @staticmethod
    def forward(ctx, x):
        return all_reduce(x, None)

    @staticmethod
    def backward(ctx, grad):
        return grad


def mine(x):
    return (torch.arange(x.size(1)) % dist.get_world_size() == dist.get_rank()).view(-1, *[1] * (x.ndim - 2))


@pytest.mark.parametrize(
    ("join", "reading"),
    [
        (lambda out: Unshard.apply(out * mine(out)), "share"),
        (lambda out: out, "whole"),
        (lambda out: all_reduce(out * mine(out), None), None),  # whose gradients add up to P times the right ones
        (lambda out: out + dist.get_rank() / 100, None),
    ],
)
def test_attention_may_do_its_own_cutting(gloo2, only, join, reading):
    only("the tail is kept", "a second geometry")
    verdict = spkit.check(lambda q, k, v, causal, **_: join(zoo.plain(q, k, v, causal)), gloo2, order="whole")
    assert verdict.ok == bool(reading) and (not reading or set(verdict.readings.values()) == {reading}), verdict


@dataclass
class Prompt:
    text: torch.Tensor
    gain: float


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Linear(4, 4), nn.Linear(4, 4)

    def join(self, y):
        return y

    def forward(self, states, prompt, timestep):
        text = self.embed(prompt.text)
        return self.join(self.mix(sdpa(states * timestep, text, text)) * prompt.gain)


def conditioned_inputs(seq_len):
    return {
        "states": torch.randn(2, seq_len, 4),
        "prompt": Prompt(torch.randn(2, 6, 4), 0.5),
        "timestep": torch.rand(1),
    }


@pytest.mark.parametrize("seq_lens", [6, [5, 6]])
def test_inputs_without_tokens_go_to_each_rank_whole_at_any_length(gloo2, seq_lens):
    def check(parallelize):
        return spkit.check_module(Conditioned(), parallelize, conditioned_inputs, gloo2, seq_lens=seq_lens)

    def detaching(module, layout, group):
        return lambda states, prompt, timestep: module(states, prompt, timestep.detach())

    verdict = check(lambda module, *_: module)
    assert verdict and verdict.readings["the gradient of input prompt['text']"] == "share", verdict
    assert "input timestep" in check(detaching).failures[0].message


def test_the_user_says_which_inputs_are_cut_where_one_length_cannot(gloo2):
    check = partial(
        spkit.check_module, Conditioned(), lambda m, *_: m, lambda _: conditioned_inputs(6), gloo2, seq_lens=6
    )
    with pytest.raises(ValueError, match="Pass sharded_inputs"):
        check()
    with pytest.raises(ValueError, match="input timestep must have 6 tokens"):
        check(sharded_inputs=["timestep"])
    assert check(sharded_inputs=["states"])


def test_a_module_may_do_its_own_cutting(gloo2):
    def check(join):
        def parallelize(module, layout, group):
            module.join = join
            return module

        return spkit.check_module(Conditioned(), parallelize, conditioned_inputs, gloo2, order="whole", seq_lens=[1, 5])

    verdict = check(lambda y: Unshard.apply(y * mine(y)))
    assert verdict and set(verdict.readings.values()) == {"share"} and "add up over the ranks" in verdict.headline
    assert not check(lambda y: y * mine(y))

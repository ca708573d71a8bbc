"""No false "ok" and no false alarm: all that comes back is judged or named, and a place or a cause is true."""

import importlib
import os
import sys
import weakref
from array import array
from collections import Counter, namedtuple
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from types import ModuleType

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import needs_compile_under_a_mode, on
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.nn.functional import all_gather, all_reduce
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from zoo import attention as zoo
from zoo import modules
from zoo.blind_attention import FUNCTIONS
from zoo.blind_modules import MODULES
from zoo.decode import decode

import spkit
from spkit import plots, studies
from spkit.checks.cases import decode_cases, prefill_cases
from spkit.checks.runner import is_rounding
from spkit.checks.ties import Ties
from spkit.checks.unsharded import ModuleUnderTest
from spkit.cli.page import Section
from spkit.cli.report import console_lines
from spkit.errors import UnsupportedCollective
from spkit.oracle.comparison import OUTPUT, Comparison
from spkit.oracle.errors import Errors
from spkit.oracle.harness import Attempt, Sample


class Then(nn.Module):
    """A linear layer, and then `finish(y)`."""

    def __init__(self, finish):
        super().__init__()
        self.linear, self.finish = modules.seeded(partial(nn.Linear, 4, 4)), finish

    def forward(self, x):
        return self.finish(self.linear(x))


def states(seq_len):
    return torch.randn(2, seq_len, 4)


def check(ranks, finish, sharded=None, seq_lens=6, **settings):
    """`sharded(y, layout, rank)` takes the place of `finish` on the ranks."""

    def parallelize(module, layout, group):
        if sharded:
            module.finish = partial(sharded, layout=layout, rank=dist.get_rank(group))
        return module

    return spkit.check_module(Then(finish), parallelize, states, ranks, seq_lens=seq_lens, **settings)


# All that comes back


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


@pytest.mark.parametrize(
    ("pool", "first", "inputs"),
    [
        (torch.amax, partial(nn.Embedding, 50, 64), lambda seq_len: torch.randint(50, (2, seq_len))),
        (torch.amin, nn.Identity, lambda seq_len: 1 + torch.rand(2, seq_len, 8)),
    ],
)
def test_pad_rows_show_in_any_pool(gloo2, pool, first, inputs):
    class Pool(nn.Sequential):
        def forward(self, x):
            return pool(super().forward(x), 1)

    def parallelize(module, layout, group):
        return partial(with_pad_rows, module[0], layout, group)

    def with_pad_rows(layer, layout, group, x):
        return pool(spkit.all_gather(layer(x), layout.padded_len, group=group, dim=1), 1)

    verdict = spkit.check_module(Pool(modules.seeded(first)), parallelize, inputs, gloo2, seq_lens=[3, 4])
    assert [failure.seq_len for failure in verdict.failures if failure.part == "output"] == [3]


def test_what_a_function_leaves_beside_right_values_is_named(gloo2, only):
    def fn(q, k, v, *, seq_len, group, causal):
        is_padding = spkit.Padding(seq_len, 2).is_padding(dist.get_rank(group))
        q.register_hook(lambda grad: grad.masked_fill(is_padding[:, None, None], torch.nan))
        return spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal).double()

    def step(q, k, v, **rest):
        return spkit.decode_attention(q, k.mul_(q.size(-1) ** -0.5), v, scale=1.0, **rest)

    only("plain", "the tail is kept")
    verdict = spkit.check(fn, gloo2)
    assert verdict.headline.startswith("Passed, but not all that came back could be judged")
    assert "the gradient of q in pad rows" in str(verdict) and "the dtype of the output" in str(verdict)
    assert spkit.check(step, gloo2, phase="decode").not_judged == ["what it writes to k"]


def test_an_option_is_crossed_with_the_others(gloo2, only):
    def fn(q, k, v, *, window=None, scale=None, **rest):
        return spkit.attention(q, k, v, window=window, scale=None if window else scale, **rest)

    only("a window", "a scale", "a window and a scale")
    assert [failure.case.name for failure in spkit.check(fn, gloo2).failures] == ["a window and a scale"]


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
    assert verdict.not_judged == ["what forward writes to input 0"]


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize(
    ("setting", "new"),
    [("seq_len", "a new length"), ("causal", "a new mask"), ("cu_seqlens", "new documents"), ("window", "a new window"),
     ("scale", "a new scale")],
)  # fmt: skip
def test_a_setting_that_is_kept_by_shape_is_caught(gloo2, only, setting, new, is_global):
    own = {}

    def fn(q, k, v, *, seq_len, group, causal, cu_seqlens=None, window=None, scale=None):
        kept = vars(sys.modules.setdefault(setting, ModuleType(setting))) if is_global else own
        given = {"seq_len": seq_len, "causal": causal, "cu_seqlens": cu_seqlens, "window": window, "scale": scale}
        given[setting] = kept.setdefault(q.shape, given[setting])
        return spkit.attention(q, k, v, group=group, **given)

    only(f"{new} in a shape already seen")
    (failure,) = spkit.check(fn, gloo2).failures
    assert "state from the first call is being reused" in failure.cause


def test_a_decode_step_must_leave_nothing_to_the_next(gloo2):
    kept = {}

    def stale(q, k, v, *, cache_lens, **rest):
        return spkit.decode_attention(q, k, v, cache_lens=kept.setdefault(k.shape, cache_lens), **rest)

    def clearing(q, k, v, *, cache_lens, **rest):
        out = spkit.decode_attention(q, k, v, cache_lens=cache_lens, **rest)
        cache_lens.clear()
        return out

    (failure,) = spkit.check(stale, gloo2, phase="decode").failures
    assert failure.case.name == "the next step" and "state from the first call" in failure.cause
    assert spkit.check(clearing, gloo2, phase="decode").not_judged == ["what it writes to cache_lens"]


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


def test_a_write_to_the_gradient_from_above_is_named(gloo2, only):
    def overwriting(x, **_):
        x.register_hook(lambda grad: grad.mul_(2) / 2)
        return x

    def fn(q, k, v, **rest):
        return overwriting(spkit.attention(q, k, v, **rest))

    only("plain")
    for verdict in (spkit.check(fn, gloo2), check(gloo2, torch.clone, overwriting)):
        assert verdict and "writes to the gradient from above" in verdict.not_judged[0]


@pytest.mark.parametrize("finish", [lambda y: (y.flatten(0, 1), y.argmax(-1)), lambda y: y.split(4, 1)])
def test_a_module_whose_gradient_starts_from_no_shard_is_refused(gloo2, finish):
    with pytest.raises(ValueError, match="must return tokens along dim=1"):
        check(gloo2, finish, seq_lens=None)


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


def test_a_whole_output_that_every_rank_backpropagates_is_named_in_the_cause(gloo2):
    def sharded(y, layout, rank):
        return y, spkit.all_gather(y, layout.seq_len, dim=1)[:, -1]

    (failure,) = check(gloo2, lambda y: (y, y[:, -1]), sharded).failures
    assert "Every rank holds all of the output [1], and starts backward from it" in failure.cause


def test_a_modules_fault_in_half_precision_alone_is_said_to_be(gloo2):
    def sharded(y, **_):
        return y * 1.5 if y.dtype == torch.bfloat16 else y

    (failure,) = check(gloo2, torch.clone, sharded, dtype="bf16").failures
    assert "It passes in float32" in failure.cause


def test_the_sizes_and_scores_that_no_case_has_are_named(gloo2, only):
    only("plain")
    words = "; ".join(spkit.check(spkit.attention, gloo2).not_tried)
    assert "head sizes other than 16, and dv above d" in words
    assert "a window as wide as the sequence" in words and "all far below 0" in words


def test_a_child_is_not_blamed_for_an_input_that_its_parent_detached(gloo2):
    class Product(nn.Module):
        def forward(self, x, y):
            return x * y.tanh()

    def parallelize(module, *_):
        return lambda x: module.finish(module.linear(x).detach(), x)

    module = Then(Product())
    module.forward = lambda x: module.finish(module.linear(x), x)
    assert spkit.check_module(module, parallelize, states, gloo2, seq_lens=6).first_divergence != "finish"


def test_judge_takes_only_tensors():
    with pytest.raises(ValueError, match="must be tensors"):
        spkit.judge(torch.mul, torch.ones(2), 3)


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


def test_a_window_must_not_reach_pad_keys(gloo2, only):
    def fn(q, k, v, *, seq_len, window=None, **rest):
        return spkit.attention(q, k, v, seq_len=2 * q.size(1) if window else seq_len, window=window, **rest)

    only("a window", "a window wider than a shard, padded", "a window, padded")
    assert [failure.case.name for failure in spkit.check(fn, gloo2).failures] == ["a window, padded"]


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


def test_the_modes_and_weights_that_a_module_lacks_are_named(gloo2):
    def not_tried(module):
        return spkit.check_module(module, lambda module, *_: module, states, gloo2, seq_lens=6).not_tried

    assert {"eval mode", "forward under no_grad", "inputs that need no gradient"} <= set(not_tried(nn.Linear(4, 4)))
    assert "other values than 0 or 1, which hide faults, in weight, bias" in not_tried(nn.LayerNorm(4))
    assert "training mode" in not_tried(nn.Sequential(nn.Linear(4, 4), nn.Dropout().eval()))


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


def test_labels_that_are_the_ids_may_stay_whole(gloo2):
    class Count(nn.Embedding):
        def forward(self, ids, labels):
            return super().forward(ids) * labels.sum()

    def inputs(seq_len):
        return dict.fromkeys(["ids", "labels"], torch.randint(9, (2, seq_len)))

    assert spkit.check_module(Count(9, 4), lambda module, *_: module, inputs, gloo2, seq_lens=5, sharded_inputs=["ids"])


def test_whole_numbers_in_float64_have_rounding_too(gloo2):
    def pixels(seq_len):
        return torch.randint(256, (2, seq_len, 8)).float()

    assert spkit.check_module(nn.LayerNorm(8), lambda module, *_: module, pixels, gloo2, seq_lens=131, dtype="float64")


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


def test_a_child_is_not_blamed_for_what_its_parent_gives_it(gloo2):
    def parallelize(module, layout, group):
        return lambda x: module.finish(module.linear(x).flip(1))

    assert spkit.check_module(Then(nn.Tanh()), parallelize, states, gloo2, seq_lens=6).first_divergence == ""


@dataclass
class Extra:
    states: torch.Tensor


STRUCTURES = {
    "a dataclass": (lambda y: (y, Extra(2 * y)), lambda y: (y, Extra(99 + 0 * y))),
    "a float": (lambda y: {"y": y, "loss": 1.5}, lambda y: {"y": y, "loss": 1.25}),
    "a complex output": (lambda y: torch.complex(y, y * y), lambda y: torch.complex(y, y * y).conj()),
    "a missing key": (lambda y: {"y": y, "z": y + 1}, lambda y: {"y": y, "z": None}),
    "ids through bf16": (lambda y: (y, ids(y, 49_999)), lambda y: (y, ids(y, 49_999).bfloat16().long())),
    "int64 through fp32": (lambda y: (y, ids(y, 2**30 + 1)), lambda y: (y, ids(y, 2**30 + 1).float().long())),
    "bools": (lambda y: (y, y > 0), lambda y: (y, y > 0.25)),
}


def ids(y, value):
    return torch.full(y.shape[:2], value)


@pytest.mark.parametrize("name", STRUCTURES)
def test_any_structure_is_judged(gloo2, name):
    right, wrong = STRUCTURES[name]
    verdict = check(gloo2, right)
    assert verdict and not verdict.caveats, verdict
    assert check(gloo2, right, lambda y, layout, rank: wrong(y)).failures[0].part == "output"


@pytest.mark.parametrize("pieces", [lambda y: y.unbind(1), lambda y: [{"chunk": x} for x in y.split(2, 1)]])
@pytest.mark.parametrize("seq_lens", [4, [2, 4]])
def test_a_list_whose_length_follows_the_sequence_is_named(gloo2, pieces, seq_lens):
    verdict = check(gloo2, lambda y: (y, pieces(y)), seq_lens=seq_lens)
    assert verdict and verdict.not_judged[0] == "the output [1], a list whose length follows S"
    assert verdict.not_judged[1] == "backward from an output that was not judged"
    with pytest.raises(ValueError, match="a list whose length follows S"):
        check(gloo2, pieces, seq_lens=seq_lens)


def test_a_nested_tensor_is_named(gloo2):
    verdict = check(gloo2, lambda y: (y, torch.nested.as_nested_tensor(list(y), layout=torch.jagged)))
    assert verdict and verdict.not_judged == [
        "the output [1], since a nested tensor cannot be compared",
        "backward from an output that was not judged",
    ]


def test_a_parameter_that_parallelize_adds_is_named(gloo2):
    def add_a_shift(module, layout, group):
        module.shift = nn.Parameter(torch.zeros(4))
        module.finish = module.shift.add
        return module

    verdict = spkit.check_module(Then(torch.clone), add_a_shift, states, gloo2, seq_lens=6)
    assert verdict and verdict.not_judged == ["the gradient of shift, which only the sharded module trains"]


def test_what_the_inputs_would_hide_is_named(gloo2):
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x) * mask[..., None]

    def not_tried(inputs):
        return set(spkit.check_module(Masked(4, 4), lambda module, *_: module, inputs, gloo2, seq_lens=6).not_tried)

    plain = not_tried(lambda seq_len: (states(seq_len)[:1], torch.ones(1, seq_len, dtype=torch.bool)))
    varied = not_tried(lambda seq_len: (states(seq_len), torch.arange(seq_len) < torch.tensor([[2], [5]])))
    assert plain - varied == {"a batch of more than one", "unequal entries in input 1"}


def test_a_pass_says_how_large_an_error_could_hide_in_it(gloo2):
    def off_by(share):
        return check(gloo2, torch.clone, lambda y, layout, rank: y * (1 + share), dtype="bf16")

    verdict = off_by(0.005)
    widest = verdict.cases.row_tolerance.max()
    assert verdict and widest > 0.005 and f"An error of up to {widest:.2g} of a row's size may pass" in str(verdict)
    assert not off_by(2 * widest)


def test_probabilities_stay_probabilities_in_pad_rows(gloo2):
    def inputs(seq_len):
        return torch.rand(2, seq_len, 4), torch.rand(2, seq_len, 4)

    assert spkit.check_module(nn.BCELoss(reduction="none"), lambda module, *_: module, inputs, gloo2, seq_lens=5)


def test_the_pad_rows_with_which_a_module_passes_are_named(gloo2):
    def cause(finish, inputs):
        module = nn.Sequential(Then(finish))
        module[0].linear = nn.Identity()
        return spkit.check_module(module, lambda module, *_: module, inputs, gloo2, seq_lens=[5, 6]).failures[0].cause

    assert "pad rows hold zeros" in cause(lambda x: x.square().sum(), states)
    up_to_five = torch.distributions.Uniform(0, 5, validate_args=True)
    assert "other tokens' values" in cause(up_to_five.cdf, lambda seq_len: 4 + torch.rand(2, seq_len, 4))
    with_any_pad_rows = cause(lambda x: x.exp().sum(), states)
    assert "It passes where" not in with_any_pad_rows and "It passes with" not in with_any_pad_rows


def test_code_that_counts_on_padded_labels_is_told_what_they_hold(gloo2):
    def inputs(seq_len):
        return torch.randn(2, 4, seq_len), torch.randint(4, (2, 1, seq_len))

    class Loss(nn.Module):
        def forward(self, logits, labels):
            return nn.functional.cross_entropy(logits, labels[:, 0], reduction="sum")

    def filling(copy, layout, group):
        return lambda logits, labels: copy(logits, labels.masked_fill(layout.is_padding(dist.get_rank(group)), -100))

    run = partial(spkit.check_module, Loss(), inputs=inputs, ranks=gloo2, seq_lens=[5, 6], dim=2)
    assert "spkit pads input 1 with values like the real ones" in run(lambda copy, *_: copy).failures[0].cause
    assert run(filling)


def test_zeros_in_pad_rows_must_not_spoil_the_gradients(gloo2):
    class Cosine(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y / y.norm(dim=-1, keepdim=True)

    verdict = spkit.check_module(Cosine(4, 4, bias=False), lambda module, *_: module, states, gloo2, seq_lens=[5, 6])
    (failure,) = verdict.failures
    assert failure.message.startswith("With zeros in the pad rows: The gradient of weight is not finite")
    assert "a division by a pad row" in failure.cause


def test_what_only_the_ranks_write_to_a_parameter_is_caught_or_named(gloo2):
    def check_with(write):
        def parallelize(module, layout, group):
            module.linear.register_forward_hook(lambda linear, *_: write(linear.bias))
            return module

        return spkit.check_module(Then(torch.clone), parallelize, states, gloo2, seq_lens=6, backward=False)

    halved = check_with(lambda bias: setattr(bias, "data", bias.data / 2))
    assert not halved and halved.first_divergence == "linear.bias"
    cut = check_with(lambda bias: setattr(bias, "data", bias.data[:2]))
    assert cut.not_judged == ["what forward writes to linear.bias"]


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


def test_outputs_are_matched_by_key(gloo2):
    assert check(gloo2, lambda y: {"a": y, "b": y * y}, lambda y, layout, rank: {"b": y * y, "a": y})


def test_what_cannot_be_compared_is_named(gloo2):
    verdict = check(
        gloo2,
        lambda y: {"y": y, "flat": y.flatten(0, 1), "cache": object()},
        lambda y, layout, rank: {"y": y, "more": y},
    )
    assert verdict and verdict.headline.startswith("Passed, but not all that came back could be judged")
    assert [any(f"['{key}']" in words for words in verdict.not_tried) for key in ("flat", "cache", "more")] == [
        True
    ] * 3


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.a, self.b = nn.Parameter(torch.randn(4, 2)), nn.Parameter(torch.zeros(2, 4))

    def forward(self, x, gain=1):
        return super().forward(x) + gain * x @ self.a @ self.b


def test_a_gradient_of_zeros_and_an_unset_parameter_are_named(gloo2, new_run):
    arguments = Adapted(), lambda module, *_: module, states
    verdict = spkit.check_module(*arguments, gloo2, seq_lens=4, sync=modules.summing(skip=["a"]))
    assert (
        verdict and "the gradient of a, since the right value from the judged outputs is all zeros" in verdict.not_tried
    )
    assert "gain of forward, which the inputs do not set" in verdict.not_tried

    run = new_run(on=gloo2, world_size=2, seq_lens=4)
    run.sweep([studies.module.method(*arguments)])
    finished = run.finish()
    assert "the gradient of a" in finished.lines[0] and finished.conclusion == "The run passed, with 1 caveat."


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


def test_gradients_that_a_study_leaves_unjudged_are_named(gloo2, new_run):
    def method(name, gradient):
        x = torch.ones(3)
        return spkit.Method(
            name, lambda *_: spkit.Trial(x.clone, spkit.judge(torch.clone, x), lambda out: gradient * x)
        )

    def unsupported(point, group):
        raise UnsupportedCollective("The chip has none.")

    methods = [method("finite", 1), method("not", torch.nan), spkit.Method("refused", unsupported)]
    table = new_run(on=gloo2, world_size=2, seq_lens=3).sweep(methods)
    assert list(table.status) == ["ok", "wrong", "unsupported"] and "Not judged: the gradients" in table.caveat[0]


def test_parameters_that_no_case_sets_are_named(gloo2, only, few_cases):
    def fn(q, k, v, *, sinks=None, **rest):
        return spkit.attention(q, k, v, **rest)

    only("plain")
    assert "the function's sinks, which no case sets" in spkit.check(fn, gloo2).not_tried
    assert "requests with unequal numbers of new tokens" in spkit.check(decode, gloo2, phase="decode").not_tried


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


def test_a_float_mask_is_a_constant_and_hides_no_gradient(gloo2):
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return (super().forward(x) + (mask != 1) * -1e9 + (1 - mask) * -1e9).softmax(-1)

    def inputs(seq_len):
        return states(seq_len), torch.tensor([1.0, 0, 1, 1]).expand(2, seq_len, 4)

    module = nn.utils.parametrizations.weight_norm(Masked(4, 4))
    verdict = spkit.check_module(module, lambda m, *_: m, inputs, gloo2, seq_lens=5)
    assert verdict and not verdict.caveats and "input 1, which is taken for a constant" in repr(verdict), verdict


@pytest.mark.quick
def test_judge_takes_a_module_and_leaves_its_inputs_alone():
    x, layer = torch.randn(8, 8), nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8))
    before = x.clone()
    assert spkit.judge(layer, x)(layer(before.clone()), None).ok and x.equal(before)


def test_backward_must_survive_the_next_layers_forward(gloo2, only):
    class Stashing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            sys.modules.setdefault("stash", ModuleType("stash")).x = x.detach()
            return x.square() / x

        @staticmethod
        def backward(ctx, grad):
            return grad * sys.modules["stash"].x / ctx.x

    def fn(q, k, v, **rest):
        same_q = Stashing.apply(q)
        same_q.grad_fn.x = q.detach()
        return spkit.attention(same_q, k, v, **rest)

    only("plain", "new values in a shape already seen")
    assert list(spkit.check(fn, gloo2).table.status) == ["ok", "wrong"]


# Conventions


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


def test_code_that_computes_in_float32_has_a_measured_tolerance(gloo2):
    def in_float32(y):
        return y.float().logsumexp(-1).square().sum()

    module = nn.Sequential(Then(in_float32))
    module[0].linear = nn.Identity()
    verdict = spkit.check_module(module, lambda m, *_: m, states, gloo2, seq_lens=[512, 1024, 2048])
    assert verdict and verdict.cases.excess.max() < 0.5


def test_p_times_the_whole_loss_is_named_and_passes_on_demand(gloo3):
    def tripled(y, layout, rank):
        return 3 * whole(y, layout, rank)

    assert "is 3 times the right one" in check(gloo3, mean, tripled).failures[0].cause
    assert check(gloo3, mean, tripled, loss="whole_times_p")


# Rounding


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


# Places and causes


def test_a_rank_that_skips_a_collective_is_named(gloo3):
    def sharded(y, layout, rank):
        if layout.real_len(rank):
            spkit.all_gather(y, layout.seq_len, dim=1)
        return y

    (failure,) = check(gloo3, torch.clone, sharded, seq_lens=2, timeout=1).failures
    assert (failure.status, failure.rank) == ("hung", 2) and "That was in forward" in failure.message


class Core(nn.Module):
    def forward(self, x):
        return x.tanh()


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.core, self.last = nn.Linear(4, 4), Core(), nn.Linear(4, 4)

    def forward(self, x):
        x = self.first(x)
        return self.last(x + self.core(x))


def with_core(forward):
    def parallelize(module, layout, group):
        module.core.forward = partial(forward, layout=layout)
        return module

    return parallelize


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


def test_a_fault_of_one_dtype_is_said_to_be(gloo2, only):
    def fn(q, k, v, **rest):
        q.to(torch.float32).mul_(2)  # an alias in float32, and a copy in half precision
        return spkit.attention(q, k, v, **rest)

    only("plain")
    assert spkit.check(fn, gloo2).failures[0].cause.startswith("It passes in float16")


def test_a_failure_that_does_not_come_again_gets_no_cause(gloo2, only):
    def fn(q, k, v, **rest):
        seen = sys.modules.setdefault("seen", ModuleType("seen")).__dict__.setdefault("values", float(v.sum()))
        return spkit.attention(q, k, v, **rest) + (seen == float(v.sum()))

    only("a batch")
    assert "It passes with other random values" in spkit.check(fn, gloo2).failures[0].cause


def test_an_error_in_spkit_is_no_verdict(gloo2, only, monkeypatch):
    def break_the_meter(rank, group):
        sys.modules["spkit.meter.meter"].find_origin = lambda: None

    only("plain")
    on(gloo2, 2, break_the_meter)
    with pytest.raises(RuntimeError, match="an error in spkit itself"):
        spkit.check(zoo.pad_keys, gloo2)
    gloo2.restart()


# Headlines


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


# What parallelize leaves behind


def patching(offset_of):
    """A `parallelize` that changes a function of torch's, for good."""

    def parallelize(module, layout, group):
        def cumsum(y, dim):
            whole = spkit.all_gather(y, layout.seq_len, group=group, dim=dim).cumsum(dim) + offset_of(
                dist.get_rank(group)
            )
            return layout.shard(whole, dist.get_rank(group), dim)

        torch.cumsum = cumsum
        return module

    return parallelize


def test_a_patch_to_a_library_does_not_reach_the_right_answers(gloo2):
    def finish(y):
        return torch.cumsum(y, 1), torch.cumsum(y, 1).argmax(-1)

    def checked(parallelize):
        return spkit.check_module(Then(finish), parallelize, states, gloo2, seq_lens=[4, 7], backward=False)

    right = checked(patching(lambda rank: 0))
    assert right and "not lined up" not in set(right.table.status), right
    wrong = checked(patching(lambda rank: rank * torch.arange(4.0)))
    assert [*wrong.cases.status] == ["wrong", "wrong"]


def test_a_patch_that_was_there_before_the_check_does_not_either(gloo2):
    def patch(*_):
        torch.tanh = torch.sigmoid

    gloo2.run(patch)
    module = Then(lambda y: torch.tanh(y))
    assert not spkit.check_module(module, lambda copy, *_: patch() or copy, states, gloo2, seq_lens=6)
    assert gloo2.run(lambda: float(torch.tanh(torch.zeros(())))) == [0, 0]


def test_an_unsharded_module_must_be_the_same_on_the_ranks(gloo2):
    def summed(y):
        if dist.is_initialized():
            dist.all_reduce(y.detach())
        return y

    with pytest.raises(ValueError, match=r"the unsharded module communicates, at .*test_verdicts.py:\d+"):
        check(gloo2, summed)
    verdict = check(gloo2, lambda y: y * (2 if dist.is_initialized() else 1))
    assert verdict.headline.startswith("Passed, but") and "other results on the ranks" in verdict.not_judged[-1]


def test_pad_rows_of_sparse_labels_hold_a_label(gloo2):
    class Loss(Then):
        def forward(self, x, labels):
            return nn.functional.cross_entropy(self.linear(x)[0], labels[0], reduction="sum")

    def inputs(seq_len):
        return states(seq_len)[:1], torch.randint(4, (1, seq_len)).where(torch.rand(seq_len) < 0.1, -100)

    assert not spkit.check_module(Loss(None), lambda copy, *_: copy, inputs, gloo2, seq_lens=[129, 131])


def test_a_loss_whose_terms_cancel_is_judged_by_its_gradients(gloo2):
    def policy_loss(y):
        advantages = y.detach() - y.detach().mean(-1, keepdim=True)
        return ((y - y.detach()).exp() * advantages / advantages.std(-1, keepdim=True)).sum()

    verdict = check(gloo2, policy_loss)
    assert verdict and "the output, since the unsharded result is too noisy" in verdict.not_judged[0], verdict
    assert not check(gloo2, policy_loss, lambda y, layout, rank: policy_loss(y) * (1 + rank))


# Copies are the whole module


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


def test_a_buffer_may_be_sparse(gloo2):
    class Mixed(Then):
        def forward(self, x):
            return torch.sparse.mm(self.edges, self.linear(x).flatten(0, 1).T).T.reshape(x.shape)

    module = Mixed(None)
    module.register_buffer("edges", module.linear.weight.detach().relu().to_sparse())
    assert spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=6)


def test_an_attribute_that_is_added_to_an_output_is_named(gloo2):
    def with_a_loss(y):
        y.aux_loss = y.mean()
        return {"states": y}

    assert "the attribute aux_loss of the output ['states']" in check(gloo2, with_a_loss).not_judged[0]


def test_a_submodule_whose_input_cannot_be_lined_up_is_not_blamed(gloo2):
    class WithoutAHalo(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(4, 4, 3)

        def forward(self, x):
            return self.conv(nn.functional.pad(x.mT, (2, 0))).mT

    verdict = spkit.check_module(WithoutAHalo(), lambda copy, *_: copy, states, gloo2, seq_lens=12)
    assert verdict.first_divergence == ""


# Cases


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("option", ["packed", "window", "scale"])
def test_each_option_meets_every_pair_of_heads_mask_and_padding(ranks, option):
    def traits(case):
        heads = case.heads > case.kv_heads, case.kv_heads == 1, case.kv_heads % ranks > 0
        return {("heads", heads), ("causal", case.causal), ("padded", case.padded)}

    met = [traits(case) for case in prefill_cases(ranks, 0) if getattr(case, option) and not case.subgroup]
    every = set().union(*met)
    assert len(every) == 4 + 2 + 2
    assert all(any({a, b} <= each for each in met) for a in every for b in every if a[0] != b[0])


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_documents_and_windows_meet_the_edges_of_shards(ranks):
    cases = prefill_cases(ranks, 0)
    for causal in (False, True):
        its = [case for case in cases if case.causal == causal]
        assert any(case.padding.shard_len in case.cu_seqlens for case in its if case.packed)
        assert any(case.window > (ranks - 1) * case.padding.shard_len for case in its if case.window)


def test_peers_that_are_found_by_adding_fail_in_a_group_of_every_other_rank(ranks, only):
    def fn(q, k, v, *, group, **rest):
        first = dist.get_rank() - dist.get_rank(group)
        peers = dist.get_process_group_ranks(group or dist.group.WORLD)
        return spkit.attention(q, k, v, group=group, **rest) + (peers[-1] != first + len(peers) - 1)

    only("a subgroup", "every other rank")
    [failure] = spkit.check(fn, ranks).failures
    assert failure.cause.startswith("Only where the group's ranks are not adjacent")


def test_a_patch_that_wraps_a_function_neither_piles_up_nor_outlives_its_check(gloo2):
    class Positions(nn.Module):
        start = 0

        def forward(self, x):
            return x * torch.arange(x.size(1), dtype=x.dtype)[:, None]

    def forgets_the_patch(copy, layout, group):
        copy.start = dist.get_rank(group) * layout.shard_len
        return copy

    def parallelize(copy, layout, group):
        arange = torch.arange

        def from_the_start(*sizes, **settings):
            caller = sys._getframe(1).f_locals.get("self")
            return arange(*sizes, **settings) + getattr(caller, "start", 0)

        torch.arange = from_the_start
        return forgets_the_patch(copy, layout, group)

    assert spkit.check_module(Positions(), parallelize, states, gloo2, seq_lens=[4, 6])
    assert not spkit.check_module(Positions(), forgets_the_patch, states, gloo2, seq_lens=4)


def test_ranks_that_nothing_patched_are_kept(gloo2):
    gloo2.run(int)
    starts = gloo2.starts
    assert check(gloo2, torch.tanh, seq_lens=[4, 5]) and gloo2.starts == starts


def test_what_copying_changes_is_named(gloo2):
    module = Then(torch.tanh)
    module.register_buffer("times", torch.rand(3, dtype=torch.float64))
    module.register_buffer("last_time", module.times[-1:])
    module.gains = [torch.ones(4, requires_grad=True)]
    words = "; ".join(spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=4).not_tried)
    assert "mix of dtypes" in words and "memory that times, last_time share" in words
    assert "not among its parameters" in words


def test_a_row_of_one_number_may_be_near_zero_by_chance():
    x = torch.randn(4096, generator=torch.Generator().manual_seed(0))
    sums = x.view(4, -1).cumsum(1)
    carries = sums[:, -1].cumsum(0) - sums[:, -1]
    judge = spkit.judge(lambda x: x.cumsum(0), x)
    assert judge((sums + carries[:, None]).flatten(), None).ok
    assert not judge((sums + 1.0001 * carries[:, None]).flatten(), None).ok


def test_a_fault_is_located_on_the_path_that_was_judged(gloo2):
    def parallelize(copy, layout, group):
        copy.linear.register_forward_hook(lambda _, given, y: y + 1 if torch.is_grad_enabled() else y)
        return copy

    assert spkit.check_module(Then(torch.tanh), parallelize, states, gloo2, seq_lens=6).first_divergence == "linear"


def test_an_algorithm_that_rounds_worse_is_told_from_a_fault(gloo2):
    def cause(sharded):
        return check(gloo2, lambda y: y, lambda y, layout, rank: sharded(y)).failures[0].cause

    assert "In float64 the error all but goes" in cause(lambda y: y + 1000 - 1000)
    assert "In float64" not in cause(lambda y: y + 1e-4)


def test_attention_may_use_a_reentrant_checkpoint(gloo2, only):
    def fn(q, k, v, **rest):
        return torch.utils.checkpoint.checkpoint(partial(spkit.attention, **rest), q, k, v, use_reentrant=True)

    only("plain", "new values in a shape already seen")
    assert spkit.check(fn, gloo2)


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


def test_outputs_that_pickle_cannot_carry_are_judged(gloo2):
    class Marked(torch.Tensor):
        pass

    assert check(gloo2, lambda y: y.as_subclass(Marked))
    assert not check(gloo2, torch.tanh, lambda y, layout, rank: y.tanh().to(torch.float8_e4m3fn), backward=False)


@pytest.mark.parametrize(("seq_len", "dtype"), [(5, "fp64"), (5, "fp32"), (6, "fp32")])
def test_a_failure_that_comes_once_is_blamed_on_neither_pad_rows_nor_the_dtype(gloo2, tmp_path, seq_len, dtype):
    def wrong_once(y, layout, rank):
        is_first = not (mark := tmp_path / str(rank)).exists()
        mark.touch()
        return y + is_first

    (failure,) = check(gloo2, lambda y: y, wrong_once, seq_lens=seq_len, dtype=dtype).failures
    assert failure.cause.startswith("Run again on the same inputs") and failure.cause.endswith("before it is written.")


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


def test_a_factor_of_p_that_a_convention_would_explain_says_so(gloo2):
    def sums_in_hooks(copy, layout, group):
        for x in copy.parameters():
            x.register_post_accumulate_grad_hook(lambda x: dist.all_reduce(x.grad, group=group))
        return copy

    def cause(parallelize):
        return spkit.check_module(Then(torch.tanh), parallelize, states, gloo2, seq_lens=6).failures[0].cause

    assert "pass a sync that does nothing" in cause(sums_in_hooks)
    assert "If the ranks average" in cause(lambda copy, *_: nn.parallel.DistributedDataParallel(copy))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_rounding_of_a_step_that_is_always_float32_is_no_fault(gloo2, dtype):
    def rotated(y, first=0):
        angles = (torch.arange(y.size(1)) + 8192 - first).float() * 0.7 + torch.tensor(first).float() * 0.7
        return y * angles.sin()[:, None]

    def sharded(y, layout, rank):
        return rotated(y, 4000) if rank == 0 else rotated(nn.functional.pad(y, (0, 0, 8, 0)), 4000)[:, 8:]

    assert check(gloo2, rotated, sharded, seq_lens=16, dtype=dtype)
    assert not check(gloo2, rotated, lambda y, layout, rank: rotated(y), seq_lens=16, dtype=dtype)


def test_judge_allows_for_a_step_that_is_always_float32():
    x, positions = torch.randn(64, 4), 8192

    def rotated(x):
        return x * (torch.arange(positions, positions + 64) * 0.7).sin()[:, None]

    exact = x * (torch.arange(positions, positions + 64).double() * 0.7).sin()[:, None]
    assert spkit.judge(rotated, x)(exact.float(), None).ok
    assert not spkit.judge(rotated, x)(1.02 * exact.float(), None).ok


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


def test_a_cache_that_grows_at_the_longest_length_alone_is_named(gloo2):
    class Positions(Then):
        def __init__(self):
            super().__init__(None)
            self.register_buffer("cache", torch.arange(4.0))

        def forward(self, x, rows=slice(None), length=None):
            length = length or x.size(1)
            if length > len(self.cache):
                self.cache = torch.arange(length).to(x)
            return self.linear(x) * self.cache[:length][rows, None]

    def parallelize(copy, layout, group):
        return partial(copy, rows=layout.positions(dist.get_rank(group)), length=layout.padded_len)

    verdict = spkit.check_module(Positions(), parallelize, states, gloo2, seq_lens=[2, 3, 7])
    assert verdict and "cache, whose shape follows S" in verdict.not_judged[0]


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


def test_an_error_is_called_small_only_if_every_part_of_it_is(gloo2):
    def cause(sharded):
        return check(gloo2, lambda y: y, lambda y, layout, rank: sharded(y)).failures[0].cause

    assert "Look for a slight fault" in cause(lambda y: y * (1 + 5e-6))
    assert "small" not in cause(lambda y: y * (1 + 5e-6) + (y - y.detach()))


def test_a_fault_is_placed_beside_a_submodule_that_runs_under_vmap(gloo2):
    class Mapped(nn.Sequential):
        def forward(self, x):
            return self[1](torch.vmap(self[0])(x))

    module = Mapped(nn.Linear(4, 4), Then(lambda y: y.cumsum(1)))
    assert spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=6).first_divergence == "1"


def test_nan_in_an_outputs_pad_rows_and_a_plain_counter_are_named(gloo2):
    class Counting(Then):
        tokens = 0

        def forward(self, x):
            self.tokens += x.size(1)
            return self.linear(x)

    def with_nan(y, layout, rank):
        return y.masked_fill(layout.is_padding(rank)[:, None], torch.nan)

    assert "whose NaN would reach" in check(gloo2, lambda y: y, with_nan, seq_lens=5).not_judged[0]
    verdict = spkit.check_module(
        Counting(None), lambda copy, *_: copy, torch.inference_mode()(states), gloo2, seq_lens=4
    )
    assert verdict and verdict.not_judged[0].startswith("the attribute tokens")


def test_a_collective_that_forward_leaves_open_is_not_blamed_on_backward(gloo2):
    def stray(y, layout, rank):
        if rank == 0:
            dist.all_reduce(torch.zeros(2), async_op=True)
        return y

    (failure,) = check(gloo2, torch.clone, stray, timeout=1).failures
    assert "after forward" in failure.message and "in backward" not in failure.message


def test_a_write_to_a_parameters_attribute_is_named(gloo2):
    class Counting(nn.Linear):
        def forward(self, x):
            self.weight.tokens = getattr(self.weight, "tokens", 0) + x.size(1)
            return super().forward(x)

    verdict = spkit.check_module(Counting(4, 4), lambda copy, *_: copy, states, gloo2, seq_lens=6)
    assert "Not judged: the attribute weight.tokens" in repr(verdict)


@pytest.mark.parametrize(("dtype", "buffer"), [("float32", torch.bfloat16), ("float64", torch.float32)])
def test_a_narrow_buffer_for_the_gradient_from_above_is_caught(gloo2, dtype, buffer):
    def narrow(y, layout, rank):
        y.register_hook(lambda grad: grad.to(buffer).to(grad.dtype))
        return y

    assert check(gloo2, torch.clone, dtype=dtype)
    assert not check(gloo2, torch.clone, narrow, dtype=dtype)


def test_each_rank_has_a_largest_gradient_of_its_own(gloo2):
    def scaled(y, **_):
        y.register_hook(lambda grad: grad / grad.abs().max())
        return y

    assert not check(gloo2, scaled, scaled, seq_lens=256)


def test_a_pack_of_one_document_has_its_bounds(gloo2, only):
    def with_a_shortcut(q, k, v, *, causal, cu_seqlens, **rest):
        return spkit.attention(q, k, v, causal=causal and len(cu_seqlens) > 2, cu_seqlens=cu_seqlens, **rest)

    only("packed documents, causal", "one document")
    assert list(spkit.check(with_a_shortcut, gloo2).cases.status) == ["ok", "wrong"]


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
@pytest.mark.parametrize("causal", [False, True])
def test_some_pack_has_a_document_from_the_first_rank_to_the_last(ranks, causal):
    packs = [case for case in prefill_cases(ranks, 0) if case.causal == causal and len(case.cu_seqlens or []) > 2]
    holders = {
        (case.padding.holder(start)[0], case.padding.holder(stop - 1)[0])
        for case in packs
        for start, stop in pairwise(case.cu_seqlens)
    }
    assert (0, ranks - 1) in holders


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_an_output_that_is_always_zero_is_named(gloo2, dtype):
    verdict = check(gloo2, lambda y: {"y": y, "hits": (y > 100).sum().to(dtype)}, seq_lens=[4, 6])
    assert verdict and verdict.not_judged == ["the output ['hits'], since the right value is all zeros"]


def test_a_one_pass_variance_gets_its_cause_even_in_a_step_that_is_always_float32(gloo2):
    def normalised(y, variance):
        x = y.float() + 8
        return ((x - x.mean(-1, keepdim=True)) * variance(x)[..., None].rsqrt()).to(y.dtype)

    def one_pass(y, **_):
        return normalised(y, lambda x: x.square().mean(-1) - x.mean(-1).square())

    (failure,) = check(gloo2, partial(normalised, variance=lambda x: x.var(-1, correction=0)), one_pass).failures
    assert "once spkit forces every step" in failure.cause


def test_a_last_state_that_only_the_last_rank_holds_is_said_to_be_right_there(gloo2):
    (failure,) = check(gloo2, lambda y: (y, y[:, -1].detach())).failures
    assert failure.rank == 0 and "it is right only on rank 1, and is read as whole on each." in failure.cause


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


@pytest.mark.parametrize(("dtype", "seq_len"), [("float16", 93), ("bfloat16", 54)])
def test_a_lone_bias_whose_gradient_cancels_by_chance_passes(gloo3, dtype, seq_len):
    def halved(module, layout, group):
        module.bias.register_hook(lambda grad: grad / 2)
        return module

    verdict = partial(spkit.check_module, nn.Linear(4, 1), inputs=states, ranks=gloo3, dtype=dtype)
    assert verdict(lambda copy, *_: copy, seq_lens=seq_len)
    assert not verdict(halved, seq_lens=[seq_len, 6])


def test_long_lengths_without_padding_are_named_where_none_ran(gloo2):
    assert "lengths above 4 that need no padding" in check(gloo2, torch.clone, seq_lens=[4, 9]).not_tried
    assert "no padding" not in repr(check(gloo2, torch.clone, seq_lens=[3, 8]))


def test_a_fault_at_the_longest_length_is_not_put_down_to_the_fill_of_ids(gloo2):
    def wrong_when_long(module, layout, group):
        return lambda ids: module(ids) + (layout.seq_len > 8)

    verdict = spkit.check_module(
        nn.Embedding(9, 4), wrong_when_long, lambda n: torch.randint(9, (2, n)), gloo2, seq_lens=[3, 4, 5, 9]
    )
    assert [(failure.seq_len, failure.cause) for failure in verdict.failures] == [(9, "")]


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_the_cases_pair_the_difficulties_that_select_a_kernel(ranks):
    cases = prefill_cases(ranks, 0)
    for option in ("packed", "window", "scale"):
        assert any(getattr(case, option) and case.heads % ranks for case in cases)
    assert any(case.window and case.seq_len > 1024 for case in decode_cases(ranks))
    assert any(case.narrow_v and case.padded for case in cases)
    assert any(case.seq_len > 1024 and case.kv_heads < case.heads for case in cases)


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


def test_an_output_that_loses_its_tokens_at_one_length_is_refused_for_that_length(gloo2):
    with pytest.raises(ValueError, match=r"is \[2, 4\] for 1 token\."):
        check(gloo2, torch.squeeze, seq_lens=[1, 6])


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


def test_a_gathered_output_is_called_so(gloo3):
    def gathered(y, layout, rank):
        return torch.cat(all_gather(y), 1)[:, : layout.seq_len]

    verdict = check(gloo3, torch.tanh, lambda y, **where: gathered(y.tanh(), **where), seq_lens=[1, 6])
    assert "If the ranks gather it, return the rank's shard" in repr(verdict)


def test_pad_rows_are_not_blamed_where_full_shards_of_that_size_fail_too(gloo2):
    def in_pairs_only(y, layout, rank):
        return y.tanh() if layout.shard_len % 2 == 0 else y

    verdict = check(gloo2, torch.tanh, in_pairs_only, seq_lens=[4, 5, 8, 9])
    assert list(verdict.cases.status) == ["ok", "wrong", "ok", "wrong"] and "need pad rows" not in repr(verdict)


def test_an_input_that_follows_the_length_and_is_not_cut_is_named(gloo2):
    class Rotary(nn.Module):
        def forward(self, x, positions):
            return x * positions.sum(0).cos()[..., None]

    def inputs(seq_len):
        return {"x": states(seq_len), "positions": torch.arange(seq_len).expand(3, 2, -1)}

    verdict = spkit.check_module(Rotary(), lambda copy, *_: copy, inputs, gloo2, seq_lens=[4, 6])
    assert not verdict and "Each rank got all of input positions, whose shape follows S." in verdict.headline


def test_targets_that_hold_nan_are_not_padded_with_nan_alone(gloo2):
    class Regression(nn.Module):
        def forward(self, x, targets):
            return ((x - targets.nan_to_num()) * ~targets.isnan()).square().sum()

    def inputs(seq_len):
        return states(seq_len).requires_grad_(), states(seq_len).masked_fill(states(seq_len) > 1, torch.nan)

    verdict = spkit.check_module(Regression(), lambda copy, *_: copy, inputs, gloo2, seq_lens=[16, 17])
    assert list(verdict.cases.status) == ["ok", "wrong"]


def test_a_gradient_that_is_too_noisy_at_some_lengths_is_named(gloo2):
    def doubled_frames(seq_len):
        return states(seq_len).repeat_interleave(2, 1)[:, :seq_len]

    module = Then(lambda y: y.amax(1))
    verdict = spkit.check_module(module, lambda copy, *_: copy, doubled_frames, gloo2, order="whole", seq_lens=[1, 8])
    assert any("input 0, in 1 of the cases, since the unsharded result is too noisy" in x for x in verdict.not_judged)


@pytest.mark.parametrize("is_a_leaf", [True, False])
def test_a_loss_that_one_rank_takes_out_of_the_graph_is_named(gloo2, is_a_leaf):
    def from_the_last_token(y, layout, rank):
        return y, y[:, -1].sum() if rank else torch.zeros((), requires_grad=is_a_leaf)

    verdict = check(gloo2, lambda y: (y, y[:, -1].sum()), from_the_last_token)
    assert "Passed, but" in verdict.headline and "a backward from the output [1] alone" in verdict.not_judged[0]


def test_an_output_that_only_the_ranks_detach_is_the_cause(gloo2):
    (failure,) = check(gloo2, lambda y: (y, y.tanh()), lambda y, **_: (y, y.tanh().detach())).failures
    assert "If one is only logged, detach it unsharded too." in failure.cause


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


def test_a_mask_that_overflows_only_in_the_float64_copy_is_judged(gloo2):
    def attend(y):
        scores = y.masked_fill(y[..., :1] > 0, torch.finfo(y.dtype).min)
        return scores.softmax(-1, dtype=torch.float32).to(y.dtype) * y

    assert check(gloo2, attend).cases.status.tolist() == ["ok"]
    assert check(gloo2, attend, lambda y, layout, rank: attend(y + rank / 100)).cases.status.tolist() == ["wrong"]


def test_an_algorithm_that_rounds_worse_is_called_so_in_half_precision_too(gloo2):
    (failure,) = check(gloo2, torch.tanh, lambda y, **_: y.tanh() + 200 - 200, dtype="bf16").failures
    assert "In float64 the error all but goes" in failure.cause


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
    assert "A buffer is read as whole on each rank" in failure.cause


def test_a_list_that_follows_the_length_and_is_not_cut_is_named(gloo2):
    class Weighted(nn.Module):
        def forward(self, x, weights):
            return x * x.new_tensor(weights)[:, None]

    def inputs(seq_len):
        return states(seq_len), [0.5] * seq_len

    verdict = spkit.check_module(Weighted(), lambda copy, *_: copy, inputs, gloo2, seq_lens=[4, 6])
    assert "Each rank got all of input 1," in verdict.headline


def test_a_fault_of_any_longer_shard_is_not_blamed_on_a_subgroup(gloo3, only):
    def right_for_one_row(q, k, v, *, seq_len, group, causal):
        out = spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal)
        return out if q.size(1) == 1 else 2 * out

    only("a subgroup, padded")
    (failure,) = spkit.check(right_for_one_row, gloo3, backward=False).failures
    assert "subgroup" not in failure.cause


def test_no_difficulty_is_blamed_that_the_smallest_input_lacks(gloo2, only):
    def wrong_in_two_ways(q, k, v, *, seq_len, group, causal):
        out = spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal)
        return 2 * out if q.size(0) > 1 or q.size(1) == 1 else out

    only("a batch")
    (failure,) = spkit.check(wrong_in_two_ways, gloo2, backward=False).failures
    assert failure.smallest.batch == 1 and "B > 1" not in failure.cause


def test_a_wrong_gradient_beside_a_noisy_output_does_not_clear_forward(gloo2):
    def noisy(y):
        return y + 2000 - 2000

    def doubled_in_backward(y, **_):
        return noisy(y + (y - y.detach()))

    (failure,) = check(gloo2, noisy, doubled_in_backward, dtype="bf16").failures
    assert "too noisy in this dtype to judge, so the fault may be in forward" in failure.cause


def test_an_empty_input_is_not_called_a_constant(gloo2):
    class Prefixed(nn.Module):
        def forward(self, x, prefix):
            return x.tanh() + prefix.sum()

    def words(prefix):
        return repr(spkit.check_module(Prefixed(), lambda m, *_: m, lambda n: (states(n), prefix), gloo2, seq_lens=6))

    assert "taken for a constant" in words(torch.ones(3)) and "taken for a constant" not in words(torch.empty(0))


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


def test_a_slip_in_parallelize_is_not_blamed_on_pad_rows(gloo2):
    def ids(seq_len):
        return torch.randint(4, (2, seq_len))

    (failure,) = spkit.check_module(nn.Embedding(4, 4), lambda m, *_: m.missing, ids, gloo2).failures
    assert failure.status == "crashed" and not failure.cause


def test_memory_that_is_read_before_it_is_written_shows(gloo2):
    verdict = check(gloo2, lambda y: y, lambda y, **_: y + 0 * torch.empty_like(y))
    assert not verdict and "fills what torch.empty gives with NaN" in repr(verdict)
    assert check(gloo2, lambda y: y, lambda y, **_: y + torch.empty_like(y).zero_())


@pytest.mark.parametrize(("before", "after"), [(False, True), ("prefill", "decode"), ([], [False])])
def test_a_flag_that_forward_sets_is_named(gloo2, before, after):
    class Flagged(nn.Module):
        state = before

        def forward(self, x):
            self.state = after
            return x.tanh()

    verdict = spkit.check_module(Flagged(), lambda copy, *_: copy, states, gloo2, seq_lens=6)
    assert verdict.not_judged == ["the attribute state, which a step changes and which is no buffer"]


def test_tiny_rows_that_differ_are_named(gloo2):
    def decaying(y, positions):
        return y * 1e-3 ** positions.to(y)[:, None]

    def check_with(last):
        def sharded(y, layout, rank):
            return decaying(y, layout.positions(rank)) * torch.where(layout.positions(rank) == 5, last, 1)[:, None]

        return check(gloo2, lambda y: decaying(y, torch.arange(y.size(1))), sharded, backward=False)

    assert check_with(1).not_judged == []
    assert check_with(0).not_judged == [
        "the output, in rows that differ, and are too small beside the largest to count"
    ]


def by_flex_attention(y):
    heads = y.reshape(-1, 1, 2, 2)
    return flex_attention(heads, heads, heads).reshape_as(y)


def by_cond(y):
    return torch.cond(y.isfinite().all(), torch.sin, torch.cos, (y,))


@needs_compile_under_a_mode
@pytest.mark.parametrize("finish", [by_flex_attention, by_cond])
def test_operators_that_take_functions_are_judged(gloo2, finish):
    assert check(gloo2, finish, backward=finish is by_cond).cases.status.tolist() == ["ok"]  # flex has none on a CPU
    assert check(gloo2, finish, lambda y, **_: finish(2 * y), backward=False).cases.status.tolist() == ["wrong"]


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


def halved_when_compiled(y):
    return y / 2 if torch.compiler.is_compiling() else y


@needs_compile_under_a_mode
def test_compiled_code_stays_compiled_whatever_ran_before(gloo2):
    def compiled(y, **_):
        return torch.compile(halved_when_compiled, backend="eager", dynamic=False)(y)

    verdict = check(gloo2, lambda y: y, compiled, seq_lens=range(2, 24, 2), backward=False)
    assert set(verdict.cases.status) == {"wrong"} and len(verdict.cases) == 11


@needs_compile_under_a_mode
def test_a_compiled_function_that_the_unsharded_module_shares_stays_compiled_on_the_first_rank(gloo2):
    def halving(graph, inputs):
        return lambda *given: [x / 2 for x in graph(*given)]

    def compiled(y):
        return torch.compile(lambda y: y.tanh(), backend=halving)(y)

    (failure,) = check(gloo2, compiled, backward=False).failures
    assert (failure.factor, failure.row) == (pytest.approx(0.5), 0)


def test_no_reading_is_named_for_the_gradients_of_a_wrong_forward_pass(gloo2):
    def sharded(y, layout, rank):
        return 2 * y.sum(), y.detach() + 1

    assert list(check(gloo2, lambda y: (y.sum(), y.detach()), sharded).readings) == ["the output [0]"]


def test_a_buffer_that_is_wrong_alike_on_all_ranks_is_not_called_split(gloo2):
    def doubled(module, layout, group):
        return lambda x: module(2 * x)

    verdict = spkit.check_module(KeepsItsLoss(), doubled, lambda n: 100 + states(n), gloo2, seq_lens=6, order="whole")
    assert verdict.first_divergence == "aux_loss" and "read as whole" not in verdict.failures[0].cause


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


@pytest.mark.parametrize(
    "convert", [torch.Tensor.to_sparse, partial(torch.nested.as_nested_tensor, layout=torch.jagged)]
)
def test_a_judge_refuses_inputs_that_are_not_dense(convert):
    with pytest.raises(ValueError, match="must be dense"):
        spkit.judge(torch.sin, convert(torch.eye(3)))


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


def test_a_new_child_of_a_renumbered_submodule_is_lined_up_with_its_own_parent(gloo2):
    def parallelize(module, *_):
        first, second = module
        first[1], second[1] = nn.Tanh(), nn.Tanh()
        module[0], module[1] = second, first
        return lambda x: second(first(x)) / 2

    module = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))
    verdict = spkit.check_module(module, parallelize, states, gloo2, seq_lens=6)
    assert verdict.first_divergence == "" and set(verdict.table.query("name == '0.1'").status) == {"agrees"}


def test_split_is_told_the_name_of_a_tied_weight():
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    module[1].weight = module[0].weight
    with pytest.raises(ValueError, match=r"1\.weight is tied to 0\.weight"):
        ModuleUnderTest(module, print, states, 1, {"1.weight": 0}, None, True)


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


def test_a_crash_in_sync_is_not_simply_put_in_backward(gloo2):
    (failure,) = check(gloo2, torch.tanh, sync=lambda module, group: 1 / 0).failures
    assert failure.message.endswith("Your sync counts as part of backward.")


def spread(y, placement):
    return DTensor.from_local(y, DeviceMesh.from_group(dist.group.WORLD, "cpu"), [placement])


@pytest.mark.parametrize("placement", [Shard(1), Shard(-2), Shard(0), Replicate(), Partial()], ids=str)
def test_a_shard_that_is_a_dtensor_must_be_placed_as_one(gloo2, placement):
    verdict = check(gloo2, lambda y: y, lambda y, **_: spread(y, placement))
    assert verdict.ok == (placement in (Shard(1), Shard(-2))) and not verdict.not_judged
    assert verdict.ok or "is a DTensor placed as" in verdict.failures[0].message


@pytest.mark.parametrize(
    "finish", [torch.mean, torch.sum, lambda y: y.sum(1), lambda y: (y, y.detach().max())], ids=range(4)
)
def test_any_other_dtensor_stands_for_its_full_tensor(gloo2, finish):
    verdict = check(gloo2, finish, lambda y, **_: finish(spread(y, Shard(1))))
    assert verdict and not verdict.not_judged
    assert verdict.cases.bytes_sent[0] == verdict.cases.bytes_backward[0] == 0


def test_a_share_that_claims_to_be_replicated_fails(gloo2):
    assert not check(gloo2, torch.sum, lambda y, **_: spread(y.sum(), Replicate()))


def test_a_share_that_is_asked_for_is_a_dtensors_local_tensor(gloo2):
    verdict = check(gloo2, torch.sum, lambda y, **_: spread(y.sum(), Partial()), loss="share")
    assert verdict and verdict.not_judged[0].startswith("the placements of the output")


def test_a_judge_names_placements_and_another_dtype(gloo2):
    def uncompared():
        return spkit.judge(torch.signbit, torch.ones(3))(spread(torch.zeros(3).long(), Partial()), None).not_compared

    placements, dtype = gloo2.run(uncompared)[0]
    assert placements.startswith("the placements of the output") and dtype.startswith("the dtype of the output")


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


@pytest.mark.parametrize(("error", "is_ok"), [(1e-9, True), (1e-3, False)])
def test_a_result_that_is_zero_at_one_length_gets_the_others_tolerance(gloo2, error, is_ok):
    def centred(y, layout, rank):
        total = all_reduce((y * ~layout.is_padding(rank)[:, None]).sum(1, keepdim=True))
        return y - total / layout.seq_len + error * (layout.seq_len == 1)

    verdict = check(gloo2, lambda y: y - y.mean(1, keepdim=True), centred, seq_lens=[1, 6])
    assert verdict.ok == is_ok and "exactly 0 unsharded" in verdict.cases.message[0]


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


def test_the_size_of_an_error_is_true_of_large_integers_and_explained_for_masks():
    ids, scores = torch.tensor([2**62]), torch.tensor([[0.5, -torch.inf]])
    assert "off by up to 100," in spkit.judge(torch.clone, ids)(ids + 100, None).faults[0]
    assert "off by up to 0.5," in spkit.judge(torch.clone, ids // 2**61)(torch.tensor([2.5]), None).faults[0]
    assert not spkit.judge(torch.clone, ids + 1)(ids.double(), None).ok
    assert "huge entries" in spkit.judge(torch.clone, scores)(scores.abs(), None).faults[0]


@pytest.mark.parametrize("error", [0, 0.3])
def test_a_small_channel_that_differs_is_named(gloo2, error):
    def in_units(y, error=0, **_):
        return y * torch.tensor([1, 1e-3, 1e-6, 1e-9 * (1 + error)]).to(y)

    verdict = check(gloo2, in_units, partial(in_units, error=error), seq_lens=16, backward=False)
    assert verdict and ("in channels that differ" in str(verdict)) == bool(error)


def test_a_verdict_says_that_all_lengths_have_one_seed(gloo2):
    assert any(words.startswith("another seed") for words in check(gloo2, torch.tanh).not_tried)


def test_a_loss_of_zero_does_not_tell_its_reading_and_the_verdict_says_so(gloo2):
    def on_policy(y):
        return (y - y.detach()).sum()

    run = partial(check, gloo2, on_policy, lambda y, layout, rank: 2 * on_policy(y))
    assert "fits several readings" in (cause := run().failures[0].cause) and 'loss="share_times_p"' in cause
    assert run(loss="share_times_p")


def test_a_quantized_output_is_judged_by_its_values(gloo2):
    def quantized(y, shift=0, **_):
        return torch.quantize_per_tensor(y.float() + shift, 0.25, 0, torch.qint8)

    assert check(gloo2, quantized, backward=False)
    assert not check(gloo2, quantized, partial(quantized, shift=1), backward=False)


def test_a_stop_iteration_has_its_place_and_its_length_counts_as_tried(gloo2):
    def runs_out(y, layout, rank):
        return next(iter([] if layout.pad_len and rank else [y]))

    verdict = check(gloo2, torch.clone, runs_out, seq_lens=[5, 6])
    assert (verdict.failures[0].site.exception, verdict.failures[0].site.function) == ("StopIteration", "runs_out")
    assert "lengths other than 5, 6" in str(verdict) and "lengths that need padding" not in verdict.not_tried


def test_a_pass_says_how_a_pooled_output_was_backpropagated(gloo2):
    def pooled(y, layout, rank):
        return y.sum(1) + (all_reduce(y.sum(1)) - y.sum(1)).detach()

    verdict = check(gloo2, lambda y: y.sum(1), pooled)
    assert verdict and "differs among the ranks for the output" in str(verdict)


def test_quoted_values_have_enough_digits_to_differ():
    x = torch.ones(4, 8)
    bad = spkit.judge(torch.clone, x)(x + 4e-6, None).first_bad
    assert bad.expected == (1,) and bad.got == (pytest.approx(1.000004, abs=1e-7),)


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


def test_a_factor_is_named_only_if_it_explains_the_error():
    x = torch.randn(16, 64, generator=torch.Generator().manual_seed(0)).half()
    judge = spkit.judge(torch.clone, x)
    assert judge(1.02 * x, None).first_bad.factor == pytest.approx(1.02, abs=1e-3)
    assert judge(torch.cat([x[:4], 1.007 * x[4:]]), None).first_bad.factor is None


def test_a_buffer_in_half_precision_is_not_said_to_be_cured_by_float64(gloo2):
    def through_a_buffer(y, **_):
        return torch.empty(y.shape, dtype=torch.bfloat16).copy_(y).to(y.dtype)

    (failure,) = check(gloo2, torch.clone, through_a_buffer).failures
    assert "In float64" not in failure.cause and "names a narrower dtype" in failure.cause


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


def test_judge_refuses_a_result_whose_shape_changes_with_rounding():
    x = torch.tensor([[1.0], [2**-10]], dtype=torch.bfloat16)
    with pytest.raises(spkit.Unsupported, match="shape of the output changes with rounding"):
        spkit.judge(lambda x: x[x[:, 0] + 1 > 1], x)


def test_ranks_that_average_still_do_at_a_length_where_the_loss_is_off(gloo2):
    def with_loss(y, seq_len, factor=1):
        return y, y.new_zeros(()) if seq_len == 2 else factor * y.square().sum()

    def times_p(y, layout, rank):
        return with_loss(y, layout.seq_len, 2)

    def average(module, group):
        for parameter in module.parameters():
            parameter.grad = all_reduce(parameter.grad) / 2

    assert check(gloo2, lambda y: with_loss(y, y.size(1)), times_p, seq_lens=[2, 4, 6], sync=average)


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


def _settings():
    return vars(sys.modules.setdefault("a_librarys_settings", ModuleType("a_librarys_settings")))


def test_a_setting_that_acts_only_on_long_sequences_does_not_reach_the_right_answers(gloo2):
    def finish(y):
        return y * (2 if _settings().get("long") and y.size(1) > 8 else 1)

    def parallelize(copy, *_):
        _settings()["long"] = True
        return copy

    verdict = spkit.check_module(Then(finish), parallelize, states, gloo2, seq_lens=[6, 20])
    assert [*verdict.cases.status] == ["ok", "wrong"]
    assert any("got new processes" in words for words in verdict.not_tried)


def test_a_setting_from_before_the_check_is_not_dropped_in_silence(gloo2):
    gloo2.run(lambda: _settings().update(before=2))
    verdict = check(gloo2, lambda y: y * _settings().get("before", 1))
    assert verdict.headline.startswith("Passed, but") and "set it up in parallelize" in verdict.not_judged[0]


def test_a_weight_outside_ddp_is_said_to_need_a_sync(gloo2):
    def parallelize(copy, layout, group):
        copy[0] = nn.parallel.DistributedDataParallel(copy[0], process_group=group)
        return copy

    module = modules.seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    (failure,) = spkit.check_module(module, parallelize, states, gloo2, seq_lens=6).failures
    assert "gradient of 1." in failure.message and "the rest needs a sync" in failure.message


def test_code_that_cannot_be_sent_is_refused_in_words(gloo2):
    module = Then(torch.tanh)
    module.linear.parent = weakref.ref(module)
    with pytest.raises(ValueError, match=r"cannot send the module.*weakref"):
        spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=6)
    with pytest.raises(ValueError, match=r"cannot send the function.*weakref"):
        spkit.check(lambda q, k, v, layout, group: module(q), gloo2)


@pytest.mark.parametrize(("above", "expected"), [(0, ["wrong", "wrong"]), (8, ["ok", "wrong"])])
def test_what_parallelize_leaves_does_not_reach_a_sweeps_later_points(gloo2, new_run, above, expected):
    def finish(y):
        return y * (2 if _settings().get(above) and y.size(1) > above else 1)

    def parallelize(copy, *_):
        _settings()[above] = True
        return copy

    method = studies.module.method(Then(finish), parallelize, states)
    table = new_run(on=gloo2, world_size=2, seq_lens=[6, 20]).sweep([method])
    assert [*table.status] == expected
    assert "got new processes" in table.caveat[1]


def test_a_function_that_forward_stores_is_named(gloo2):
    class Keeping(nn.Linear):
        def forward(self, x):
            self.mean = lambda: x.mean()
            return super().forward(x)

    module = modules.seeded(partial(Keeping, 4, 4))
    verdict = spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=6)
    assert "the attribute mean" in verdict.not_judged[0]


class Stepping(nn.Module):
    """`step(self)` changes its state before each use."""

    def __init__(self, step):
        super().__init__()
        self.first, self.second, self.step = nn.Linear(4, 4), nn.Linear(4, 4), step
        self.register_buffer("start", torch.randn(4))
        self.register_buffer("state", torch.randn(4))
        self.register_buffer("cache", None)

    def forward(self, x):
        self.step(self)
        return self.second(self.first(x).tanh())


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


def test_a_none_that_the_ranks_omit_is_named(gloo2):
    verdict = check(gloo2, lambda y: {"y": y, "cache": None}, lambda y, layout, rank: {"y": y})
    assert verdict and "['cache'], which is None unsharded" in verdict.not_judged[0]


def test_a_buffer_that_only_the_ranks_fill_is_named(gloo2):
    verdict = check_steps(gloo2, lambda m: None, lambda m: setattr(m, "cache", torch.ones(4)))
    assert verdict.not_judged == ["what forward writes to cache"]


def test_a_case_without_pad_rows_is_not_put_down_to_them(gloo2, monkeypatch):
    monkeypatch.setattr("spkit.checks.diagnosis._EXPERIMENTS_S", torch.inf)  # or a busy machine would lose causes

    def two_faults(q, k, v, *, seq_len, group, causal):
        if q.size(0) > 1 or seq_len % 2:
            k = k.detach() + 0 * k
        return spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal)

    failures = spkit.check(two_faults, gloo2, where=lambda case: case.seq_len < 40 and case.world_size == 2).failures
    causes = [failure.cause for failure in failures if not failure.case.padded]
    assert causes and all("Only where B > 1" in cause for cause in causes)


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


def test_spkits_own_hook_is_no_side_effect(gloo2):
    class Direct(nn.Linear):
        def __call__(self, x):
            return self.forward(x)

    module = modules.seeded(partial(Direct, 4, 4))
    (words,) = spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=6).not_judged
    assert "own __call__ skips hooks" in words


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


def test_a_notebooks_cached_function_reaches_the_ranks(gloo2):
    notebook = {"__name__": "__main__", "lru_cache": lru_cache}
    exec("@lru_cache(4)\ndef factorial(n): return n * factorial(n - 1) if n else 1", notebook)
    assert gloo2.run(notebook["factorial"], 4) == [24, 24]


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


def test_a_wrong_output_of_a_tensor_subclass_gets_a_verdict(gloo2):
    class Tagged(torch.Tensor):
        pass

    assert not check(gloo2, lambda y: y.as_subclass(Tagged), lambda y, layout, rank: 2 * y.as_subclass(Tagged)).ok


def test_an_output_without_values_is_named(gloo2):
    verdict = check(gloo2, lambda y: {"states": y, "like": torch.empty(3, device="meta")})
    assert verdict.ok and "'like'" in verdict.not_judged[0]


def test_a_fault_is_placed_beside_a_scripted_submodule(gloo2):
    def parallelize(copy, *_):
        copy[0] = torch.jit.script(copy[0])
        copy[1].linear.forward = lambda x: 2 * x
        return copy

    module = modules.seeded(lambda: nn.Sequential(nn.Linear(4, 4), Then(torch.sin)))
    assert spkit.check_module(module, parallelize, states, gloo2, seq_lens=6).first_divergence == "1.linear"


def test_an_fx_graph_is_not_taken_for_a_patch(gloo2):
    module = modules.seeded(lambda: nn.Sequential(torch.fx.symbolic_trace(nn.Linear(4, 4)), nn.Tanh()))
    verdict = spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=[3, 8])
    assert verdict.ok and not verdict.not_judged


@pytest.mark.parametrize("shift", [0, 1])
def test_ids_that_the_ranks_return_unsigned_are_judged(gloo2, shift):
    def sharded(y, layout, rank):
        return y, (y.argmax(-1) + shift).to(torch.uint32)

    assert check(gloo2, lambda y: (y, y.argmax(-1)), sharded).ok == (shift == 0)


def test_a_buffer_that_the_ranks_move_to_meta_counts_as_empty(gloo2):
    verdict = check_steps(gloo2, lambda m: m.state.add_(1), lambda m: setattr(m, "state", m.state.to("meta")))
    assert "should not be None or empty" in verdict.failures[0].message


def test_a_weight_whose_memory_is_released_is_not_read(gloo2):
    def parallelize(copy, *_):
        copy.start.untyped_storage().resize_(0)
        return copy

    assert spkit.check_module(Stepping(lambda m: None), parallelize, states, gloo2, seq_lens=6).ok


def test_a_death_in_parallelize_is_not_said_to_be_in_forward(gloo2):
    verdict = spkit.check_module(Then(torch.sin), lambda *_: os._exit(1), states, gloo2, seq_lens=6)
    assert "That was in setting up" in verdict.failures[0].message


def test_an_output_that_may_be_a_windows_cache_is_named(gloo2):
    verdict = check(gloo2, lambda y: (y, y[:, -256:].detach()))
    assert any("if the output [1] is a window's cache" in words for words in verdict.not_tried)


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


@pytest.mark.parametrize("factor", [1, 2])
def test_a_tree_with_links_to_its_parents_is_judged(gloo2, factor):
    def tree(y, factor=1, **_):
        root = {"value": y}
        root["child"] = {"value": y * factor, "parent": root}
        return root

    verdict = check(gloo2, tree, partial(tree, factor=factor))
    assert verdict.ok == (factor == 1)
    assert "['child']['parent']" in str(verdict.not_judged)


def test_a_module_is_not_blamed_for_inputs_that_cannot_be_copied(gloo2):
    class Batch(dict):
        __getattr__ = dict.__getitem__

    with pytest.raises(ValueError, match=r"its deep copies of .* the inputs at S = 6. KeyError: '__deepcopy__'"):
        spkit.check_module(nn.Identity(), lambda copy, *_: copy, lambda n: [Batch(x=states(n))], gloo2, seq_lens=6)


@pytest.mark.parametrize("forgotten", [None, "config", "batch"])
def test_a_dict_that_is_its_own_attributes_keeps_them(gloo2, forgotten):
    class AttrDict(dict):
        def __init__(self, **entries):
            super().__init__(entries)
            self.__dict__ = self

    class Scaled(nn.Linear):
        forgets = None

        def forward(self, batch):
            holders = {"config": self.config, "batch": batch}
            scales = [getattr(holder, "scale", 1) for name, holder in holders.items() if name != self.forgets]
            return super().forward(batch["x"]) * sum(scale - 1 for scale in [2, *scales])

    def parallelize(copy, layout, group):
        copy.forgets = forgotten
        return copy

    module = Scaled(4, 4)
    module.config = AttrDict(scale=2)
    verdict = spkit.check_module(module, parallelize, lambda n: [AttrDict(x=states(n), scale=3)], gloo2, seq_lens=6)
    assert verdict.ok == (forgotten is None)


def test_it_says_why_the_unsharded_module_has_no_answer_at_a_length(gloo2):
    def finish(y):
        return y, torch.tensor(torch.nan if y.size(1) <= 2 else 1.0)

    verdict = check(gloo2, finish, lambda y, **_: (y, torch.tensor(1.0)), seq_lens=None)
    gap = "S = 1, 2, at which the unsharded module gives no answer (at 2: the output [1] is not finite)"
    assert verdict.ok and gap in str(verdict)


def test_inf_in_an_outputs_pad_rows_is_named_unless_it_is_a_masks(gloo2):
    def with_inf(y, layout, rank):
        return y.masked_fill(layout.is_padding(rank)[:, None], torch.inf)

    def masked(y):
        return y.masked_fill(torch.arange(4) == 0, -torch.inf)

    assert "whose inf would make NaN" in check(gloo2, lambda y: y, with_inf, seq_lens=5).not_judged[0]
    assert not any("whose inf" in words for words in check(gloo2, masked, seq_lens=5).not_judged)


@pytest.mark.quick
def test_judge_finds_gradients_in_a_dicts_values_or_says_that_it_found_none():
    x = torch.ones(3)
    judge, grads = spkit.judge(torch.clone, x), {"weight": x * torch.nan}
    assert not judge(x, grads.values()).ok
    assert "no tensor was found in their generator" in judge(x, (each for each in grads.values())).not_compared[0]


@pytest.mark.quick
def test_a_wrong_integer_says_which_entries_were_left_out_as_unsteady():
    x = torch.tensor([[0.3, 0.3], [0.1, 0.9], [0.1, 0.9]])
    judge = spkit.judge(lambda x: x.argmax(1), x)
    (fault,) = judge(torch.tensor([1, 1, 0]), None).faults
    assert "first bad row is 2" in fault and "of which 1 differ too, from row 0 on" in fault
    assert "leaves out" not in judge(torch.tensor([0, 1, 0]), None).faults[0]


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


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_it_says_when_an_inputs_gradient_was_its_own_idea(gloo2, is_asked_for):
    def inputs(seq_len):
        return states(seq_len).requires_grad_(is_asked_for)

    verdict = spkit.check_module(
        Then(lambda y: y), lambda copy, *_: lambda x: copy(x.detach()), inputs, gloo2, seq_lens=6
    )
    assert ("No input required a gradient" in verdict.failures[0].cause) != is_asked_for


@pytest.mark.quick
@pytest.mark.parametrize("value", [2**63, 2**70, np.ones(2, np.longdouble), np.ones(2, ">f4"), np.array(["a"])])
def test_a_number_that_no_tensor_can_hold_is_named(value):
    x = torch.ones(3)
    errors = spkit.judge(lambda x: (x, value), x)((x, value), None)
    assert errors.ok and "the output [1], since a" in errors.not_compared[0]


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
@pytest.mark.parametrize("masked", [np.ma.masked_array, torch.masked.masked_tensor])
def test_an_output_with_a_mask_of_its_own_is_named(gloo2, masked):
    verdict = check(gloo2, lambda y: (y, masked(torch.ones(4), y[0, 0] > 0)))
    assert verdict and verdict.not_judged[0].startswith("the output [1], since a Masked")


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


def test_complex_weights_are_widened_with_the_rest(gloo2):
    class Mixing(Then):
        def forward(self, x):
            return (torch.complex(x, self.linear(x)) @ self.mix).real

    module = Mixing(None)
    module.mix = nn.Parameter(torch.randn(4, 4, dtype=torch.complex64))
    assert spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=4, dtype="float64")


@torch.inference_mode()
def test_gradients_are_judged_when_the_caller_is_in_inference_mode(gloo2):
    assert check(gloo2, lambda y: y)
    assert not check(gloo2, lambda y: y, lambda y, layout, rank: (y + y.detach()) / 2)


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
@pytest.mark.parametrize(("error", "when_wider", "counts"), [(0.5, 0.5, False), (0.5, 1e-9, True), (1e-6, 1e-6, True)])
def test_a_large_error_just_past_its_tolerance_is_rounding_only_if_it_shrinks(error, when_wider, counts):
    def attempt(status, error, tolerance, **more):
        errors = Errors.of([Comparison(OUTPUT, error, tolerance, error, tolerance)])
        return Attempt(status, samples=(Sample(errors, {}, None, None, None, None),), **more)

    assert is_rounding(attempt("wrong", error, error / 1.5, when_wider=attempt("ok", when_wider, 1))) == counts


def release(x):
    x.untyped_storage().resize_(0)


def overwrite(x):
    x.data.zero_()


def spoiled_in_backward(y, spoil):
    out = y.clone()
    if out.requires_grad:
        values = out.detach()
        out.register_hook(lambda _: spoil(values))
    return out


@pytest.mark.parametrize("spoil", [release, overwrite])
@pytest.mark.parametrize("error", [0, 1])
def test_an_output_is_judged_as_forward_returned_it(gloo2, spoil, error):
    verdict = check(gloo2, torch.sin, lambda y, layout, rank: spoiled_in_backward(y.sin() + error, spoil))
    assert verdict.ok != bool(error)
    assert verdict.not_judged == ["what backward writes to the output, which is judged as forward returned it"]


@pytest.mark.parametrize("spoil", [release, overwrite])
def test_attention_may_reuse_the_memory_of_its_arguments_and_its_output(gloo2, spoil):
    def attention(q, k, v, *, seq_len, group, causal):
        out = spkit.attention(q.clone(), k, v, seq_len=seq_len, group=group, causal=causal)
        spoil(q)
        return spoiled_in_backward(out, spoil)

    verdict = spkit.check(attention, gloo2, where=lambda case: case.seq_len == 8)
    assert verdict and "writes to q" in str(verdict) and "backward writes to the output" in str(verdict)


def test_an_input_whose_memory_is_released_is_not_read(gloo2):
    def parallelize(copy, *_):
        def forward(x):
            out = copy(x.clone())
            release(x)
            return out

        return forward

    verdict = spkit.check_module(Then(torch.sin), parallelize, states, gloo2, seq_lens=6)
    assert verdict and "what forward writes to input 0" in verdict.not_judged


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex32_is_refused_unsharded_and_judged_on_the_ranks(gloo2):
    def wide(y):
        return torch.complex(y.float(), y.float())

    with pytest.raises(ValueError, match=r"cannot send the output to the ranks in .*complex32"):
        check(gloo2, lambda y: wide(y).chalf(), dtype="float16")
    assert "is torch.complex32 on the ranks" in str(check(gloo2, wide, lambda y, **_: wide(y).chalf(), dtype="float16"))


def test_an_output_that_is_a_leaf_unsharded_too_is_not_called_detached(gloo2):
    verdict = check(gloo2, lambda y: (y, torch.ones((), requires_grad=True)))
    assert verdict and not verdict.not_judged


@pytest.mark.parametrize("fault", ["mesh", "shape", "stride"])
def test_a_dtensor_that_joins_its_shards_in_another_way_is_named(gloo2, fault):
    def claimed(y, **_):
        mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
        if fault == "mesh":
            mesh = DeviceMesh("cpu", [1, 0])
        placement = _StridedShard(1, split_factor=3) if fault == "stride" else Shard(1)
        size = {"shape": y.shape, "stride": y.stride()} if fault == "shape" else {}
        return DTensor.from_local(y, mesh, [placement], **size)

    verdict = check(gloo2, lambda y: y, claimed, backward=False)
    assert verdict.not_judged == ["the full tensor of the output, which is not its shards joined in rank order"]


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8),
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
        lambda: torch.empty(2, device="meta"),
    ],
    ids=["quantized", "jagged", "meta"],
)
def test_an_attribute_may_hold_any_kind_of_tensor(gloo2, make):
    module = Then(torch.sin)
    module.kept = make()
    verdict = spkit.check_module(module, lambda copy, *_: copy, states, gloo2, seq_lens=6)
    assert verdict and not verdict.not_judged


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
    assert verdict and verdict.not_judged == ["what forward writes to input 0"]


def test_attention_that_returns_float8_is_wrong(gloo2):
    def attention(q, k, v, *, seq_len, group, causal):
        return spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal).to(torch.float8_e4m3fn)

    verdict = spkit.check(attention, gloo2, where=lambda case: case.seq_len == 8)
    assert {failure.status for failure in verdict.failures} == {"wrong"}


@pytest.mark.parametrize("value", [0.25, [3, 4], np.ones(2)], ids=str)
def test_numbers_that_are_attached_to_an_output_are_named(gloo2, value):
    def with_scale(y):
        y.scale = value
        return y

    assert check(gloo2, with_scale).not_judged == ["the attribute scale of the output, which is no key or field"]


def test_an_attribute_that_forward_sets_on_its_input_is_named(gloo2):
    class Noting(Then):
        def forward(self, x):
            x.largest = x.max().item()
            return super().forward(x)

    verdict = spkit.check_module(Noting(torch.sin), lambda copy, *_: copy, states, gloo2, seq_lens=6)
    assert verdict.not_judged == ["what forward writes to input 0"]


def test_a_fault_before_a_jagged_tensor_gets_a_verdict(gloo2):
    def through_jagged(y):
        jagged = torch.nested.nested_tensor_from_jagged(y.flatten(0, 1), torch.arange(3) * y.size(1))
        return jagged.sin().values().view_as(y)

    verdict = check(gloo2, through_jagged, lambda y, **_: through_jagged(y * 1.01), backward=False)
    assert [failure.status for failure in verdict.failures] == ["wrong"]


@pytest.mark.quick
def test_a_narrow_output_does_not_widen_the_tolerance_of_another():
    x = torch.linspace(-1, 2, 24).view(6, 4)
    judge = spkit.judge(lambda x: (x.bfloat16(), x.logsumexp(0)), x)
    assert judge((x.bfloat16(), x.logsumexp(0)), None).ok
    assert not judge((x.bfloat16(), x.logsumexp(0).bfloat16().float()), None).ok


def test_a_fault_in_forward_that_half_precision_hides_is_placed_there(gloo2):
    def slightly_off(copy, *_):
        copy[0].finish = lambda y: 2 * y - 0.998 * y.detach()
        return copy

    module = nn.Sequential(Then(lambda y: y), Then(torch.tanh))
    (failure,) = spkit.check_module(module, slightly_off, states, gloo2, seq_lens=6, dtype="bfloat16").failures
    assert failure.first_divergence == "0" and "In float32 an output is wrong too" in failure.cause


def test_a_fault_at_a_subgroups_head_size_is_not_put_down_to_the_subgroup(gloo):
    def attention(q, k, v, *, seq_len, group, causal):
        padded_size = 1 << (q.size(-1) - 1).bit_length()
        return spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal, scale=padded_size**-0.5)

    verdict = spkit.check(attention, gloo, where=lambda case: case.seq_len < 20)
    assert verdict.failures and all("no power of two" in failure.cause for failure in verdict.failures)
    assert all("d=48" in str(failure.smallest) for failure in verdict.failures)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_judged_function_may_differentiate_by_its_input(dtype):
    x = torch.linspace(-1, 2, 24, dtype=dtype).view(6, 4).requires_grad_()
    judge = spkit.judge(lambda x: torch.autograd.grad(x.sin().sum(), x)[0], x)
    assert judge(x.cos(), None).ok and not judge(x.sin(), None).ok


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


def test_a_failing_length_is_measured_by_the_reading_that_the_headline_names(gloo2):
    def with_rows(y, **_):
        return y, y.size(1)  # pad rows too

    verdict = check(gloo2, with_rows, with_rows, seq_lens=[4, 6, 17])
    assert verdict.readings == {"the output [1]": "share"}
    assert "is off by up to 1, and must be exact" in str(verdict)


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


@pytest.mark.parametrize("key", [nn.Identity, object, partial(torch.zeros, 1)])
def test_every_entry_is_judged_where_keys_look_alike(gloo2, key):
    def cache(y, first=1, **_):
        return {key(): first * y, key(): 2 * y}

    right, wrong = check(gloo2, cache, cache), check(gloo2, cache, partial(cache, first=3))
    assert right and right.not_judged == ["the keys of the output, which are objects that spkit cannot match"]
    assert "The output [entry 0 in order of insertion] is off" in str(wrong)


def test_a_named_tuple_whose_fields_come_in_another_order_is_named(gloo2):
    def moments(fields, y, **_):
        return namedtuple("Moments", fields)(mean=y, spread=y.exp())

    unsharded = partial(moments, "mean spread")
    assert not check(gloo2, unsharded, unsharded).not_judged
    verdict = check(gloo2, unsharded, partial(moments, "spread mean"))
    assert verdict.not_judged == ["the order of the fields of the output, which is another than unsharded"]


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


def test_a_numpy_key_is_the_number_that_it_holds(gloo2):
    assert not check(gloo2, lambda y: {1: y}, lambda y, **_: {np.int64(1): y}).not_judged


@pytest.mark.quick
def test_a_python_float_of_integer_inputs_may_round_as_float32():
    ids = torch.arange(21)
    judge = spkit.judge(lambda ids: (ids % 3 == 0).float().mean().item() + 0.0, ids)
    assert judge(1 / 3, None).ok and not judge(0.3334, None).ok


@pytest.mark.quick
def test_gradients_in_float8_are_looked_at():
    judge, x = spkit.judge(torch.clone, torch.ones(2)), torch.ones(2)
    assert [judge(x, [(x * value).to(torch.float8_e4m3fn)]).ok for value in (1, torch.nan)] == [True, False]


def test_attentions_right_answers_are_out_of_reach_of_a_patch_to_torch(gloo2):
    def patch():
        sdpa, softmax = F.scaled_dot_product_attention, torch.Tensor.softmax
        F.scaled_dot_product_attention = lambda q, *args, **options: sdpa(1.02 * q, *args, **options)
        torch.Tensor.softmax = lambda x, dim: softmax(1.02 * x, dim)
        importlib.reload(importlib.import_module("spkit.oracle.reference"))  # as if the patch had come first

    def attention(q, k, v, *, seq_len, group, causal, factor=1):
        return spkit.attention(factor * q, k, v, seq_len=seq_len, group=group, causal=causal)

    def is_tried(case):
        return case.seq_len == 4 and case.heads == 2

    try:
        gloo2.run(patch)
        verdicts = [spkit.check(partial(attention, factor=by), gloo2, where=is_tried, seed=47) for by in (1, 1.02)]
    finally:
        gloo2.restart()
    assert [verdict.ok for verdict in verdicts] == [True, False]


@pytest.mark.parametrize("order", ["whole", "contiguous"])
def test_attention_may_return_a_dtensor(gloo2, order):
    def attention(q, k, v, *, seq_len, group, causal):
        if order == "whole":
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)
        else:
            out = spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal)
        placement = Replicate() if order == "whole" else Shard(1)
        return DTensor.from_local(out, DeviceMesh.from_group(group, "cpu"), [placement], run_check=False)

    verdict = spkit.check(attention, gloo2, order=order, where=lambda case: case.seq_len == 4 and case.heads == 2)
    assert verdict and any("placements" in words for words in verdict.not_judged) == (order != "whole")


@pytest.mark.parametrize("kind", [torch.Tensor.to_sparse, lambda x: x.to("meta"), lambda x: x.to(torch.uint32)])
def test_attention_that_returns_an_odd_tensor_gets_a_verdict(gloo2, kind):
    def attention(q, k, v, *, seq_len, group, causal):
        return kind(q.abs())

    verdict = spkit.check(attention, gloo2, backward=False, where=lambda case: case.seq_len == 4 and case.heads == 2)
    assert set(verdict.cases.status) == {"wrong"}


@pytest.mark.quick
def test_a_float64_from_narrower_weights_and_ids_may_round_as_they_do():
    table, ids = modules.seeded(partial(nn.Embedding, 9, 64)), torch.arange(9)
    judge, loss = spkit.judge(lambda ids: table(ids).exp().mean().double(), ids), table(ids).exp().mean().double()
    assert judge(loss, None).ok and not judge(1.0001 * loss, None).ok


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


def test_a_gradient_that_was_averaged_for_another_outputs_sake_says_so(gloo2):
    verdict = check(gloo2, lambda y: (y, y.square().mean()), lambda y, **_: (y + y - y.detach(), y.square().mean()))
    assert "since it read the output [1] as that of ranks that average" in verdict.failures[0].cause


def test_a_layer_that_differentiates_in_forward_is_not_blamed_for_a_later_fault(gloo2):
    class Force(Then):
        def forward(self, x):
            return torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)[0]

    def parallelize(module, layout, group):
        module[2].finish = lambda y: 2 * y - y.detach()
        return module

    module = nn.Sequential(Then(torch.tanh), Force(torch.tanh), Then(torch.clone))
    assert spkit.check_module(module, parallelize, states, gloo2, seq_lens=6).first_divergence == "2"


def test_an_array_among_the_sharded_inputs_is_refused_as_no_tensor(gloo2):
    class Weighted(Then):
        def forward(self, x, weights):
            return super().forward(x)

    def inputs(seq_len):
        return states(seq_len), np.ones((2, seq_len))

    with pytest.raises(ValueError, match="input 1 holds no tensor"):
        spkit.check_module(Weighted(torch.tanh), lambda module, *_: module, inputs, gloo2, sharded_inputs=[0, 1])


@pytest.mark.quick
def test_a_python_float_from_float64_weights_keeps_their_tolerance():
    table, ids = modules.seeded(partial(nn.Embedding, 9, 64)).double(), torch.arange(9)
    judge, loss = spkit.judge(lambda ids: table(ids).exp().mean().item(), ids), table(ids).exp().mean().item()
    assert judge(loss, None).ok and not judge((1 + 1e-9) * loss, None).ok


def test_autocast_that_is_left_on_does_not_reach_the_right_answers(gloo2):
    def leaving_it_on(out, **_):
        torch.set_autocast_enabled("cpu", True)
        return out

    def attention(q, k, v, *, seq_len, group, causal):
        return leaving_it_on(spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal))

    assert spkit.check(attention, gloo2, where=lambda case: case.seq_len == 2).ok
    verdict = check(gloo2, lambda y: y, lambda y, **_: leaving_it_on(1.001 * y), seq_lens=[4, 6])
    assert "2 wrong" in str(verdict)
    assert gloo2.run(torch.is_autocast_enabled, "cpu") == [False, False]


def test_a_tensor_subclass_may_be_constructed_on_both_sides(gloo2):
    def attend(q, k, end):
        return F.scaled_dot_product_attention(q, k[:, :end], k[:, :end], causal_lower_right(q.size(1), end))

    def sharded(y, layout, rank, ahead=0):
        return attend(y, torch.cat(all_gather(y), 1), min((rank + 1) * y.size(1) + ahead, layout.seq_len))

    assert check(gloo2, lambda y: attend(y, y, y.size(1)), sharded).ok
    assert "1 wrong" in str(check(gloo2, lambda y: attend(y, y, y.size(1)), partial(sharded, ahead=1)))
    assert "__new__" not in vars(torch.Tensor)


@needs_compile_under_a_mode
def test_compiled_code_may_construct_a_tensor_subclass_under_the_meter():
    class Marked(torch.Tensor):
        pass

    x = torch.ones(1, 2, 2)
    with spkit.Meter():
        assert type(torch.compile(lambda x: Marked(x) * 2, backend="eager", fullgraph=True)(x)) is Marked
        attend = torch.compile(
            lambda x: F.scaled_dot_product_attention(x, x, x, causal_lower_right(2, 2)), backend="eager"
        )
        assert attend(x).allclose(x)


def test_inputs_of_another_length_are_shown_at_a_length_that_is_wrong(gloo2):
    with pytest.raises(ValueError, match=r"inputs\(6\) must give a tensor with 6 tokens .* is \[2, 8, 4\]"):
        spkit.check_module(nn.Linear(4, 4), lambda x, *_: x, lambda n: states(n + -n % 4), gloo2, seq_lens=[6, 8])


@pytest.mark.parametrize("times", [0, 1, 2])
def test_an_auxiliary_loss_is_not_lost_among_the_other_gradients(gloo2, times):
    def sharded(y, layout, rank):
        share = 1e-7 * y.square().sum()
        return y, share.detach() + times * (share - share.detach())

    verdict = check(gloo2, lambda y: (y, 1e-7 * y.square().sum()), sharded)
    assert verdict.ok == (times == 1)
    assert ("0 for every output but the output [1]" in str(verdict)) == (times != 1)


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


def test_lengths_may_be_a_tensor(gloo2):
    assert list(check(gloo2, lambda y: y, seq_lens=torch.tensor([3, 4])).cases.seq_len) == [3, 4]


@pytest.mark.parametrize(
    "read",
    [
        lambda new, y: new(y.shape).nan_to_num(),
        lambda new, y: new(y.shape) > 0.5,
        lambda new, y: new(y.shape, dtype=torch.int64),
        lambda new, y: new(y.shape, dtype=torch.complex64).real,
    ],
)
@pytest.mark.parametrize("new", [torch.zeros, torch.empty])
def test_unwritten_memory_shows_where_nan_would_not(gloo2, read, new):
    assert check(gloo2, lambda y: y, lambda y, **_: y + read(new, y)).ok == (new is torch.zeros)


def test_a_loss_that_is_0_at_short_lengths_is_judged_alone_at_a_long_one(gloo2):
    def finish(y, length, times=1):
        share = 1e-7 * y.square().sum() * (length > 8)
        return y, share.detach() + times * (share - share.detach())

    sharded = lambda y, layout, rank: finish(y, layout.seq_len, 2)  # noqa: E731
    verdict = check(gloo2, lambda y: finish(y, y.size(1)), sharded, seq_lens=[6, 10, 12])
    assert [failure.seq_len for failure in verdict.failures] == [10, 12] and "outputs is all zeros" not in str(verdict)


def test_a_minimum_of_two_tensors_is_no_pick_among_ties():
    x = torch.ones(4)
    with Ties() as ties:
        torch.min(x, x.clamp(0, 2))
    assert not ties.were_met


def test_a_loss_whose_gradient_alone_is_too_noisy_is_named(gloo2):
    def finish(y):
        return y, 1e-3 * (1e-3 * y).softmax(-1).square().sum()

    verdict = check(gloo2, finish, dtype="bfloat16", loss="share")
    assert any(words.startswith("the gradient from the output [1] to") for words in verdict.not_judged)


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


@pytest.mark.parametrize(("times", "status"), [(1, "ok"), (2, "wrong")])
def test_a_sync_whose_bytes_cannot_be_counted_is_still_judged(gloo2, times, status):
    def sync(module, group):
        for _ in range(times):
            dist.all_reduce(module.weight.grad, group=group)

    module = nn.Embedding(9, 4, sparse=True)
    verdict = spkit.check_module(
        module, lambda x, *_: x, lambda n: torch.randint(9, (2, n)), gloo2, sync=sync, seq_lens=5
    )
    assert list(verdict.cases.status) == [status]
    assert verdict.cases.bytes_backward.isna().all() and "count is incomplete in 1 case" in verdict.headline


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


@pytest.mark.parametrize("dtype", [torch.bool, torch.long, torch.float32])
@pytest.mark.parametrize("seq_len", [5, 17, 131])
def test_a_masked_sum_that_counts_pad_rows_fails_though_the_mask_starts_off(gloo2, dtype, seq_len):
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return (super().forward(x).square() * mask[..., None]).sum()

    def inputs(n):
        return states(n), (torch.arange(n) >= max(1, n // 4)).expand(2, n).to(dtype)

    verdict = spkit.check_module(Masked(4, 4), lambda m, *_: m, inputs, gloo2, seq_lens=seq_len)
    assert not verdict.ok and "It passes where pad rows hold zeros" in verdict.failures[0].cause


@pytest.mark.parametrize("fragile", [[1], [17], [1, 3, 17]])
def test_zeros_in_the_pad_rows_are_tried_at_every_length(gloo2, fragile):
    class Normalised(nn.Linear):
        is_safe = True

        def forward(self, x):
            return super().forward(x / x.norm(dim=-1, keepdim=True).clamp(min=1e-3 if self.is_safe else 0))

    def parallelize(module, layout, group):
        module.is_safe = layout.seq_len not in fragile
        return module

    verdict = spkit.check_module(Normalised(4, 4), parallelize, states, gloo2, seq_lens=[1, 3, 17])
    assert [failure.seq_len for failure in verdict.failures] == fragile and "With zeros" in str(verdict)


@pytest.mark.quick
@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
def test_the_longest_document_or_request_comes_first_last_and_between(ranks):
    """Or a max_seqlen that leaves one of them out would pass."""
    documents = [np.diff(case.cu_seqlens) for case in prefill_cases(ranks, 0) if case.packed and not case.subgroup]
    for batches in (documents, [np.array(case.cache_lens) for case in decode_cases(ranks)]):
        uneven = [lengths for lengths in batches if len(lengths) > 1 and (lengths == lengths.max()).sum() == 1]
        places = {(lengths.argmax() > 0, lengths.argmax() < len(lengths) - 1) for lengths in uneven}
        assert len(places) == 3


def test_causes_allow_for_state_that_backward_keeps(gloo2):
    def accumulating(q, k, v, *, seq_len, group, causal):
        kept = vars(sys.modules.setdefault("kept_gradients", ModuleType("kept_gradients")))
        k = k.clone()
        k.register_hook(lambda dk: kept.setdefault(f"{dk.shape} {dk.dtype}", torch.zeros_like(dk)).add_(dk).clone())
        return spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal)

    gloo2.restart()
    verdict = spkit.check(accumulating, gloo2, where=lambda case: case.seq_len in (4, 8) and case.world_size == 2)
    causes = [failure.cause for failure in verdict.failures if failure.cause]
    assert causes and all("state" in cause for cause in causes)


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


def test_a_gradient_that_is_left_on_another_rank_is_not_called_absent(gloo2, only):
    def fn(q, k, v, *, seq_len, group, causal):
        v = v.clone()
        v.register_hook(lambda dv: all_gather(dv.contiguous(), group)[1 - dist.get_rank(group)])
        return spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal)

    only("the tail is kept")
    (failure,) = spkit.check(fn, gloo2).failures
    assert "on another rank" in failure.cause and "It is not differentiable" not in failure.cause

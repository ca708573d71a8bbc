"""Every kind of output is judged, or named as not judged."""

from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import needs_compile_under_a_mode
from torch import nn
from torch.distributed.nn.functional import all_gather, all_reduce
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.attention.flex_attention import flex_attention
from zoo import modules

import spkit
from spkit import studies
from verdicts.toys import Then, check, overwrite, release, spoiled_in_backward, spread, states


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


def test_an_attribute_that_is_added_to_an_output_is_named(gloo2):
    def with_a_loss(y):
        y.aux_loss = y.mean()
        return {"states": y}

    assert "the attribute aux_loss of the output ['states']" in check(gloo2, with_a_loss).not_judged[0]


def test_outputs_that_pickle_cannot_carry_are_judged(gloo2):
    class Marked(torch.Tensor):
        pass

    assert check(gloo2, lambda y: y.as_subclass(Marked))
    assert not check(gloo2, torch.tanh, lambda y, layout, rank: y.tanh().to(torch.float8_e4m3fn), backward=False)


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_an_output_that_is_always_zero_is_named(gloo2, dtype):
    verdict = check(gloo2, lambda y: {"y": y, "hits": (y > 100).sum().to(dtype)}, seq_lens=[4, 6])
    assert verdict and verdict.not_judged == ["the output ['hits'], since the right value is all zeros"]


def test_an_output_that_loses_its_tokens_at_one_length_is_refused_for_that_length(gloo2):
    with pytest.raises(ValueError, match=r"is \[2, 4\] for 1 token\."):
        check(gloo2, torch.squeeze, seq_lens=[1, 6])


def test_a_gathered_output_is_called_so(gloo3):
    def gathered(y, layout, rank):
        return torch.cat(all_gather(y), 1)[:, : layout.seq_len]

    verdict = check(gloo3, torch.tanh, lambda y, **where: gathered(y.tanh(), **where), seq_lens=[1, 6])
    assert "If the ranks gather it, return the rank's shard" in repr(verdict)


@pytest.mark.parametrize("is_a_leaf", [True, False])
def test_a_loss_that_one_rank_takes_out_of_the_graph_is_named(gloo2, is_a_leaf):
    def from_the_last_token(y, layout, rank):
        return y, y[:, -1].sum() if rank else torch.zeros((), requires_grad=is_a_leaf)

    verdict = check(gloo2, lambda y: (y, y[:, -1].sum()), from_the_last_token)
    assert "Passed, but" in verdict.headline and "a backward from the output [1] alone" in verdict.not_judged[0]


def test_an_output_that_only_the_ranks_detach_is_the_cause(gloo2):
    (failure,) = check(gloo2, lambda y: (y, y.tanh()), lambda y, **_: (y, y.tanh().detach())).failures
    assert "If one is only logged, detach it unsharded too." in failure.cause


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


def test_the_size_of_an_error_is_true_of_large_integers_and_explained_for_masks():
    ids, scores = torch.tensor([2**62]), torch.tensor([[0.5, -torch.inf]])
    assert "off by up to 100," in spkit.judge(torch.clone, ids)(ids + 100, None).faults[0]
    assert "off by up to 0.5," in spkit.judge(torch.clone, ids // 2**61)(torch.tensor([2.5]), None).faults[0]
    assert not spkit.judge(torch.clone, ids + 1)(ids.double(), None).ok
    assert "huge entries" in spkit.judge(torch.clone, scores)(scores.abs(), None).faults[0]


def test_a_quantized_output_is_judged_by_its_values(gloo2):
    def quantized(y, shift=0, **_):
        return torch.quantize_per_tensor(y.float() + shift, 0.25, 0, torch.qint8)

    assert check(gloo2, quantized, backward=False)
    assert not check(gloo2, quantized, partial(quantized, shift=1), backward=False)


def test_a_pass_says_how_a_pooled_output_was_backpropagated(gloo2):
    def pooled(y, layout, rank):
        return y.sum(1) + (all_reduce(y.sum(1)) - y.sum(1)).detach()

    verdict = check(gloo2, lambda y: y.sum(1), pooled)
    assert verdict and "differs among the ranks for the output" in str(verdict)


def test_quoted_values_have_enough_digits_to_differ():
    x = torch.ones(4, 8)
    bad = spkit.judge(torch.clone, x)(x + 4e-6, None).first_bad
    assert bad.expected == (1,) and bad.got == (pytest.approx(1.000004, abs=1e-7),)


def test_a_none_that_the_ranks_omit_is_named(gloo2):
    verdict = check(gloo2, lambda y: {"y": y, "cache": None}, lambda y, layout, rank: {"y": y})
    assert verdict and "['cache'], which is None unsharded" in verdict.not_judged[0]


def test_a_wrong_output_of_a_tensor_subclass_gets_a_verdict(gloo2):
    class Tagged(torch.Tensor):
        pass

    assert not check(gloo2, lambda y: y.as_subclass(Tagged), lambda y, layout, rank: 2 * y.as_subclass(Tagged)).ok


def test_an_output_without_values_is_named(gloo2):
    verdict = check(gloo2, lambda y: {"states": y, "like": torch.empty(3, device="meta")})
    assert verdict.ok and "'like'" in verdict.not_judged[0]


@pytest.mark.parametrize("shift", [0, 1])
def test_ids_that_the_ranks_return_unsigned_are_judged(gloo2, shift):
    def sharded(y, layout, rank):
        return y, (y.argmax(-1) + shift).to(torch.uint32)

    assert check(gloo2, lambda y: (y, y.argmax(-1)), sharded).ok == (shift == 0)


def test_an_output_that_may_be_a_windows_cache_is_named(gloo2):
    verdict = check(gloo2, lambda y: (y, y[:, -256:].detach()))
    assert any("if the output [1] is a window's cache" in words for words in verdict.not_tried)


@pytest.mark.parametrize("factor", [1, 2])
def test_a_tree_with_links_to_its_parents_is_judged(gloo2, factor):
    def tree(y, factor=1, **_):
        root = {"value": y}
        root["child"] = {"value": y * factor, "parent": root}
        return root

    verdict = check(gloo2, tree, partial(tree, factor=factor))
    assert verdict.ok == (factor == 1)
    assert "['child']['parent']" in str(verdict.not_judged)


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


def test_inf_in_an_outputs_pad_rows_is_named_unless_it_is_a_masks(gloo2):
    def with_inf(y, layout, rank):
        return y.masked_fill(layout.is_padding(rank)[:, None], torch.inf)

    def masked(y):
        return y.masked_fill(torch.arange(4) == 0, -torch.inf)

    assert "whose inf would make NaN" in check(gloo2, lambda y: y, with_inf, seq_lens=5).not_judged[0]
    assert not any("whose inf" in words for words in check(gloo2, masked, seq_lens=5).not_judged)


@pytest.mark.quick
def test_a_wrong_integer_says_which_entries_were_left_out_as_unsteady():
    x = torch.tensor([[0.3, 0.3], [0.1, 0.9], [0.1, 0.9]])
    judge = spkit.judge(lambda x: x.argmax(1), x)
    (fault,) = judge(torch.tensor([1, 1, 0]), None).faults
    assert "first bad row is 2" in fault and "of which 1 differ too, from row 0 on" in fault
    assert "leaves out" not in judge(torch.tensor([0, 1, 0]), None).faults[0]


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


@pytest.mark.parametrize("spoil", [release, overwrite])
@pytest.mark.parametrize("error", [0, 1])
def test_an_output_is_judged_as_forward_returned_it(gloo2, spoil, error):
    verdict = check(gloo2, torch.sin, lambda y, layout, rank: spoiled_in_backward(y.sin() + error, spoil))
    assert verdict.ok != bool(error)
    assert verdict.not_judged == [
        "what backward or a later call writes to the output, which is judged as forward returned it"
    ]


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


@pytest.mark.parametrize("value", [0.25, [3, 4], np.ones(2)], ids=str)
def test_numbers_that_are_attached_to_an_output_are_named(gloo2, value):
    def with_scale(y):
        y.scale = value
        return y

    assert check(gloo2, with_scale).not_judged == ["the attribute scale of the output, which is no key or field"]


def test_a_fault_before_a_jagged_tensor_gets_a_verdict(gloo2):
    def through_jagged(y):
        jagged = torch.nested.nested_tensor_from_jagged(y.flatten(0, 1), torch.arange(3) * y.size(1))
        return jagged.sin().values().view_as(y)

    verdict = check(gloo2, through_jagged, lambda y, **_: through_jagged(y * 1.01), backward=False)
    assert [failure.status for failure in verdict.failures] == ["wrong"]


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


def test_a_numpy_key_is_the_number_that_it_holds(gloo2):
    assert not check(gloo2, lambda y: {1: y}, lambda y, **_: {np.int64(1): y}).not_judged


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


def test_a_sweep_judges_what_it_cannot_count(gloo2, new_run):
    def sync(module, group):
        dist.all_reduce(module.weight.grad, group=group)

    arguments = nn.Embedding(9, 4, sparse=True), lambda x, *_: x, lambda n: torch.randint(9, (2, n))
    run = new_run(on=gloo2, world_size=2, seq_lens=4)
    table = run.sweep([studies.module.method(*arguments, sync=sync)])
    assert list(table.status) == ["ok"] and table.bytes_backward.isna().all()


@pytest.mark.parametrize("fill", [-torch.inf, torch.inf, torch.nan])
def test_values_that_are_not_finite_give_no_factor_and_no_word_on_readings(gloo2, fill):
    def masked(y, channel=0, fill=-torch.inf, **_):
        return y.masked_fill(torch.arange(4) == channel, fill)

    (failure,) = check(gloo2, masked, partial(masked, channel=1, fill=fill)).failures
    assert "is not finite" in failure.message and failure.factor is None and not failure.cause


@pytest.mark.parametrize("is_sparse_unsharded", [True, False])
def test_an_output_that_is_sparse_on_one_side_is_named(gloo2, is_sparse_unsharded):
    ways = [lambda y, **_: y, lambda y, **_: y.to_sparse()]
    verdict = check(gloo2, ways[is_sparse_unsharded], ways[not is_sparse_unsharded])
    assert verdict and [words.split(",")[0] for words in verdict.not_judged] == ["how the output is stored"]

"""Code that reads pad rows fails, and they are blamed only where they are the cause."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from zoo import modules

import spkit
from verdicts.toys import Then, check, states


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


def test_pad_rows_of_sparse_labels_hold_a_label(gloo2):
    class Loss(Then):
        def forward(self, x, labels):
            return nn.functional.cross_entropy(self.linear(x)[0], labels[0], reduction="sum")

    def inputs(seq_len):
        return states(seq_len)[:1], torch.randint(4, (1, seq_len)).where(torch.rand(seq_len) < 0.1, -100)

    assert not spkit.check_module(Loss(None), lambda copy, *_: copy, inputs, gloo2, seq_lens=[129, 131])


@pytest.mark.parametrize(("seq_len", "dtype"), [(5, "fp64"), (5, "fp32"), (6, "fp32")])
def test_a_failure_that_comes_once_is_blamed_on_neither_pad_rows_nor_the_dtype(gloo2, tmp_path, seq_len, dtype):
    def wrong_once(y, layout, rank):
        is_first = not (mark := tmp_path / str(rank)).exists()
        mark.touch()
        return y + is_first

    (failure,) = check(gloo2, lambda y: y, wrong_once, seq_lens=seq_len, dtype=dtype).failures
    assert failure.cause.startswith("Run again on the same inputs") and failure.cause.endswith("before it is written.")


def test_a_fault_at_the_longest_length_is_not_put_down_to_the_fill_of_ids(gloo2):
    def wrong_when_long(module, layout, group):
        return lambda ids: module(ids) + (layout.seq_len > 8)

    verdict = spkit.check_module(
        nn.Embedding(9, 4), wrong_when_long, lambda n: torch.randint(9, (2, n)), gloo2, seq_lens=[3, 4, 5, 9]
    )
    assert [(failure.seq_len, failure.cause) for failure in verdict.failures] == [(9, "")]


def test_pad_rows_are_not_blamed_where_full_shards_of_that_size_fail_too(gloo2):
    def in_pairs_only(y, layout, rank):
        return y.tanh() if layout.shard_len % 2 == 0 else y

    verdict = check(gloo2, torch.tanh, in_pairs_only, seq_lens=[4, 5, 8, 9])
    assert list(verdict.cases.status) == ["ok", "wrong", "ok", "wrong"] and "need pad rows" not in repr(verdict)


def test_targets_that_hold_nan_are_not_padded_with_nan_alone(gloo2):
    class Regression(nn.Module):
        def forward(self, x, targets):
            return ((x - targets.nan_to_num()) * ~targets.isnan()).square().sum()

    def inputs(seq_len):
        return states(seq_len).requires_grad_(), states(seq_len).masked_fill(states(seq_len) > 1, torch.nan)

    verdict = spkit.check_module(Regression(), lambda copy, *_: copy, inputs, gloo2, seq_lens=[16, 17])
    assert list(verdict.cases.status) == ["ok", "wrong"]


def test_a_slip_in_parallelize_is_not_blamed_on_pad_rows(gloo2):
    def ids(seq_len):
        return torch.randint(4, (2, seq_len))

    (failure,) = spkit.check_module(nn.Embedding(4, 4), lambda m, *_: m.missing, ids, gloo2).failures
    assert failure.status == "crashed" and not failure.cause


def test_a_case_without_pad_rows_is_not_put_down_to_them(gloo2, monkeypatch):
    monkeypatch.setattr("spkit.checks.diagnosis._EXPERIMENTS_S", torch.inf)  # or a busy machine would lose causes

    def two_faults(q, k, v, *, seq_len, group, causal):
        if q.size(0) > 1 or seq_len % 2:
            k = k.detach() + 0 * k
        return spkit.attention(q, k, v, seq_len=seq_len, group=group, causal=causal)

    failures = spkit.check(two_faults, gloo2, where=lambda case: case.seq_len < 40 and case.world_size == 2).failures
    causes = [failure.cause for failure in failures if not failure.case.padded]
    assert causes and all("Only where B > 1" in cause for cause in causes)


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


@pytest.mark.parametrize("limit", [0.5, 1, 2])
def test_inputs_whose_pad_rows_cannot_exceed_the_real_ones_are_named(gloo2, limit):
    def inputs(n):
        return (2 * states(n)).clamp(-limit, limit)

    verdict = spkit.check_module(Then(torch.tanh), lambda m, *_: m, inputs, gloo2, seq_lens=17)
    assert ("so a maximum that reads those rows may pass" in str(verdict)) == (limit == 1)


def test_the_fill_of_a_mask_is_named_where_one_length_depends_on_it(gloo2):
    class Masked(nn.Linear):
        def forward(self, x, is_padding):
            return super().forward(x).masked_fill(is_padding[..., None], 0).sum()

    def parallelize(module, layout, group):
        is_real = ~layout.is_padding(group.rank()) | (layout.seq_len == 9)
        return lambda x, is_padding: module(x, is_padding | ~is_real)

    def inputs(n):
        return states(n), torch.zeros(2, n, dtype=torch.bool)

    verdict = spkit.check_module(Masked(4, 4), parallelize, inputs, gloo2, seq_lens=[3, 4, 5, 9])
    assert "spkit pads input 1 with values like the real ones" in verdict.failures[0].cause

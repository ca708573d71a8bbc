"""`spkit.check_module` both ways, on three ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from zoo import modules as zoo

import spkit
from spkit import plots, studies
from spkit.checks.divergence import arrangements


def check(ranks, entry, **settings):
    return spkit.check_module(entry.module, entry.parallelize, entry.inputs, ranks, **entry.settings | settings)


def unchanged(module, layout, group):
    return module


@pytest.mark.parametrize("name", zoo.RIGHT)
def test_right_modules_pass_in_every_dtype(gloo3, whole_zoo, record_property, name):
    for index, dtype in enumerate(["float32", "bfloat16", "float16", "float64"]):
        for seed in [index, index + 4] if whole_zoo else [index]:
            lengths = None if whole_zoo else [17, 1, 4, 6][index]
            verdict = check(gloo3, zoo.RIGHT[name], dtype=dtype, seed=seed, seq_lens=lengths)
            record_property(f"{dtype}, seed {seed}", float(verdict.cases.excess.max()))
            assert set(verdict.cases.status) == {"ok"} and set(verdict.table.status) == {"agrees"}, verdict
            assert verdict.first_divergence is None and verdict.cases.bytes_sent.min() > 0


@pytest.mark.parametrize("name", zoo.WRONG)
def test_wrong_modules_are_caught_and_located(gloo3, whole_zoo, name):
    entry = zoo.WRONG[name]
    verdict = check(gloo3, entry, seq_lens=None if whole_zoo else [1, entry.smallest if entry.smallest > 1 else 17])
    assert (verdict.first_divergence, verdict.smallest_failing_len) == (entry.first_divergence, entry.smallest), verdict
    assert not verdict and verdict.failures[-1].first_divergence == entry.first_divergence, verdict


@pytest.mark.parametrize(("pieces", "summed"), [([1, 1, 1], True), ([[1], [2], [1]], True), ([[1], [1], [1]], False)])
def test_shares_that_round_alike_are_still_read_as_partial_sums(pieces, summed):
    pieces = list(torch.tensor(pieces, dtype=torch.bfloat16))
    assert any("partial sums" in words for words, _ in arrangements(pieces, sum(pieces), spkit.Padding(9, 3))) == summed


def test_the_verdict_gives_its_evidence(gloo3):
    verdict = check(gloo3, zoo.WRONG["pad rows in a mean"], seq_lens="17, 18")
    assert list(verdict.cases.status) == ["wrong", "ok"] and "only at those that need pad rows" in repr(verdict)
    rows = verdict.table[verdict.table.seq_len == 17].set_index("name")
    assert list(rows.status[["attention", "shift", "mean", "mlp", ""]]) == ["agrees"] * 2 + ["differs"] * 3
    assert rows.bytes_sent["mlp"] == 2 * 2 * (2 * 18 * zoo.WIDTH * 4)
    assert rows.bytes_sent[""] == verdict.cases.bytes_sent[0]
    assert "first divergence: mean" in [text.get_text() for text in plots.depth(verdict).axes[0].texts]
    assert "1/3 of the right one" in check(gloo3, zoo.WRONG["sync averages"], seq_lens=17).failures[0].cause


class Positional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.positions, self.last = nn.Linear(4, 4), None, nn.Linear(4, 4)

    def forward(self, x):
        positions = torch.arange(x.size(1)) if self.positions is None else self.positions
        return self.last(self.first(x) * positions[:, None])


def test_a_layout_is_tried_at_its_own_length(gloo3):
    def with_positions(module, layout, group):
        module.positions = layout.positions(dist.get_rank(group))
        return module

    def run(parallelize, **settings):
        return spkit.check_module(Positional(), parallelize, lambda n: torch.randn(2, n, 4), gloo3, **settings)

    layout = spkit.Layout([[range(3, 4)], [range(0, 3), range(7, 9)], [range(4, 7)]])
    right = run(with_positions, order=layout)
    assert right.ok and list(right.cases.seq_len) == [9] and set(right.table.status) == {"agrees"}, right
    failure = run(unchanged, order=layout).failures[0]
    assert (failure.row, failure.rank) == (3, 0)
    with pytest.raises(ValueError, match="layout of 9 tokens"):
        run(with_positions, order=layout, seq_lens=8)
    with pytest.raises(ValueError, match="depends on the documents"):
        run(with_positions, order="balanced", seq_lens=8)


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.scale, self.last = nn.Linear(4, 12, bias=False), nn.Identity(), nn.Linear(6, 4)

    def forward(self, x):
        gate, value = self.both(x).chunk(2, -1)
        return self.last(self.scale(gate.sigmoid() * value))


def test_a_fused_projection_is_lined_up_and_a_bypassed_submodule_is_named(gloo3):
    def parallelize(module, layout, group):
        rank, where = dist.get_rank(group), {"group": group, "dim": 0}
        module.both.weight.data = module.both.weight.data.view(2, 3, 2, 4)[:, rank].flatten(0, 1)

        def forward(x):
            gate, value = module.both(spkit.all_gather(x, layout.seq_len, **where)).chunk(2, -1)
            hidden = spkit.all_gather(gate.sigmoid() * value, 6, group=group, dim=1)
            return module.last(layout.shard(hidden, rank))

        return forward

    verdict = spkit.check_module(
        Fused(), parallelize, lambda n: torch.randn(n, 4), gloo3, dim=0, seq_lens=5, backward=False
    )
    rows = verdict.table.set_index("name")
    assert verdict and "another order" in rows.note["both"] and rows.status["scale"] == "not lined up"
    assert "1 submodule could not be lined up: scale" in verdict.headline


def test_what_cannot_be_judged_does_not_pass(gloo3):
    def renamed(module, layout, group):
        module.register_parameter("w", module._parameters.pop("weight"))
        module.forward = lambda x: x @ module.w.T
        return module

    def gathers(module, layout, group):
        return lambda x: spkit.all_gather(module(x), layout.seq_len, group=group, dim=1)

    layer = nn.Linear(zoo.WIDTH, 4, bias=False)
    for parallelize, message in [
        (renamed, "no parameter weight"),
        (gathers, "is [2, 5, 4], and should be [2, 2, 4]"),
        (lambda module, layout, group: None, "must return the module"),
        (lambda module, layout, group: lambda x: module(x).detach(), "has no gradient"),
        (lambda module, layout, group: module.wieght, "AttributeError"),
    ]:
        verdict = spkit.check_module(layer, parallelize, zoo.states, gloo3, seq_lens=5)
        assert not verdict and message in repr(verdict)


def test_a_wrong_factor_shows_through_a_relus_noise_in_bf16(gloo3):
    def a_third(module, layout, group):
        module[0].weight.register_hook(lambda grad: grad / 3)
        return module

    torch.manual_seed(0)
    mlp = nn.Sequential(nn.Linear(zoo.WIDTH, 256), nn.ReLU(), nn.Linear(256, 4))
    assert spkit.check_module(mlp, a_third, zoo.states, gloo3, dtype="bf16", seq_lens=48).first_divergence == "0.weight"


def test_a_wide_layer_passes_in_shards_of_a_few_rows(gloo3):
    layer = nn.Linear(32, 16384)
    assert spkit.check_module(layer, unchanged, lambda n: torch.randn(1, n, 32), gloo3, seq_lens=5)


class Loss(nn.Linear):
    def forward(self, labels):
        return cross_entropy(super().forward(torch.ones_like(labels)[..., None].to(self.weight)).mT, labels)


@pytest.mark.parametrize(("times", "ok"), [(3, True), (1, False)])
def test_a_rebuilt_module_under_ddp_is_taken_to_reduce_its_own_gradients(gloo3, times, ok):
    def parallelize(module, layout, group):
        class Share(Loss):
            def forward(self, labels):
                return super().forward(labels) * times / 3

        share = Share(1, 4)
        share.load_state_dict(module.state_dict())
        return nn.parallel.DistributedDataParallel(share, process_group=group)

    verdict = spkit.check_module(Loss(1, 4), parallelize, lambda n: torch.randint(4, (2, n)), gloo3, seq_lens=6)
    assert verdict.ok == ok and (ok or "1/3 of the right one" in verdict.failures[0].cause), verdict


def test_an_accident_at_padded_lengths_is_no_limit(gloo3):
    def parallelize(module, layout, group):
        return lambda x: module(x.view(2, layout.seq_len // 3, zoo.WIDTH))

    verdict = spkit.check_module(nn.Linear(zoo.WIDTH, 4), parallelize, zoo.states, gloo3, seq_lens=[3, 4])
    assert list(verdict.cases.status) == ["ok", "crashed"]


def test_lengths_that_the_module_does_not_take_are_listed(gloo3):
    class Short(nn.Linear):
        def forward(self, x):
            assert x.size(1) <= 2
            return {"states": super().forward(x), "cache": None}

    verdict = spkit.check_module(Short(zoo.WIDTH, 4), unchanged, zoo.states, gloo3, chip="310p")
    assert verdict and verdict.longest == 2 and "S = 3, 4, 6, 7, 17, 48, 131, 192, at which" in repr(verdict)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"module": nn.Linear}, "must be the unsharded torch.nn.Module"),
        ({"inputs": torch.ones(1)}, r"Pass a function inputs\(seq_len\)"),
        ({"inputs": lambda n: torch.ones(n, 2, zoo.WIDTH)}, "tokens along dim=1"),
        ({"split": {"wieght": 0}}, "Did you mean 'weight'"),
        ({"split": {"bias": 1}}, "no dimension 1"),
        ({"module": nn.Dropout()}, r"call \.eval\(\)"),
        ({"module": nn.Flatten(0)}, "or a scalar loss"),
        ({"inputs": lambda n: zoo.states(n) / 0}, "is not finite"),
        ({"seq_lens": [0]}, "seq_lens"),
        ({"sync": print, "backward": False}, "Leave one of them out"),
    ],
)
def test_bad_arguments_are_refused_before_any_rank_is_asked(gloo3, monkeypatch, changes, message):
    monkeypatch.setattr(gloo3, "run", None)
    arguments = {"module": nn.Linear(zoo.WIDTH, 4), "parallelize": unchanged, "inputs": zoo.states, "ranks": gloo3}
    with pytest.raises(ValueError, match=message):
        spkit.check_module(**arguments | changes)


def test_the_same_arguments_make_a_method(gloo3, new_run):
    def method(name, entry):
        return studies.module.method(entry.module, entry.parallelize, entry.inputs, name, **entry.settings)

    methods = [method("right", zoo.block()), method("wrong", zoo.WRONG["pad rows in a mean"])]
    table = new_run(on=gloo3, world_size=3, seq_lens=[5, 6]).sweep(methods)
    assert list(table.status) == ["ok", "wrong", "ok", "ok"] and set(table.model) == {"Block"}
    assert (table.bytes_wire > table.bytes_metered).all() and table.grad_row_error.notna().all()
    assert "another seed" not in table.to_csv()  # what no check tries is no caveat of a point

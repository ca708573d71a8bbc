import random
from contextlib import nullcontext
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
from support import SUBGROUP, close, draw, exactly, on, refused, scattered
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.checkpoint import create_selective_checkpoint_contexts as keeping

import spkit
from spkit import Geometry, Padding, Problem
from spkit.layout.cost import candidates
from spkit.layout.padding import ALL_ORDERS
from spkit.meter.dry_run import fake_rank
from spkit.ops import transport
from spkit.ops.attention import _executor
from spkit.ops.groups import chip_of
from spkit.ops.ulysses import ulysses_attention
from spkit.oracle.attention_case import AttentionCase

HEADS = [(1, 1), (4, 4), (7, 1), (8, 2), (9, 3), (14, 2), (6, 6)]


def settings_of(problem):
    padding, mask = problem.padding, problem.mask
    return {
        "seq_len": padding.seq_len,
        "order": padding.order,
        "causal": mask.causal,
        "cu_seqlens": [0, *mask.bounds, padding.seq_len],  # with empty documents
        "window": mask.window,
    }


def verify(rank, group, case, options, fill=float("nan")):
    """Right outputs and gradients, zeros in the pad rows, and the predicted bytes. Returns the backward bytes."""
    problem = case.problem
    inputs = [x.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for x in case.shards(rank, fill)]
    is_pad, upstream = problem.padding.is_padding(rank), case.upstream(rank)
    upstream[:, is_pad] = fill
    with spkit.ascend.emulate(problem.chip) if problem.chip else nullcontext():
        with spkit.Meter() as forward:
            out = spkit.attention(*inputs, group=group, **options, **settings_of(problem))
        with spkit.Meter() as backward:
            grads = torch.autograd.grad(out, inputs, upstream)
    where = f"{options} {problem}"
    faults = case.judge(out, grads, group).faults
    assert not faults, f"{faults} {where}"
    assert out.dtype == inputs[0].dtype and out.is_contiguous() and out.shape == upstream.shape, where
    assert not any(x[:, is_pad].any() for x in (out, *grads)), where
    if problem.chip or not chip_of(out.device.type):
        require_predicted(forward, rank, group, spkit.predict(problem, **options))
    return backward.bytes_sent, [call.kind for call in forward.calls + backward.calls]


def require_predicted(meter, rank, group, cost):
    peers = dist.get_process_group_ranks(group or dist.group.WORLD)
    assert meter.bytes_sent == cost.bytes_by_rank[rank], cost
    assert tuple(meter.bytes_to.get(peer, 0) for peer in peers) == cost.traffic[rank], cost


def every_strategy(problem):
    return [{"strategy": "inner"}, *(cost.options for cost in candidates(problem))]


def random_problems(world_size, count, dtypes, chip=None, seed=0):
    chance = random.Random(world_size + seed)
    for index in range(count):
        seq_len = [37, world_size + 1, max(world_size - 1, 1), 1, world_size, 13][index % 6]
        cuts = sorted(chance.choices(range(seq_len + 1), k=chance.choice([0, 0, 3])))
        yield Problem.of(
            Geometry(*chance.choice(HEADS), 2 * world_size, chance.choice([1, 2, 2]) * world_size),
            seq_len,
            world_size,
            dtype=chance.choice(dtypes),
            batch=chance.choice([1, 2]),
            causal=chance.random() < 0.5,
            cu_seqlens=[0, *cuts, seq_len],
            window=chance.choice([None, None, 1, 4]),
            order=chance.choice([*ALL_ORDERS, scattered(seq_len, world_size, index)]),
            chip=chip,
        )


def verify_all(ranks, members, problems, small_bytes=transport.SMALL_BYTES):
    def fn(rank, group, problem):
        case = AttentionCase(problem)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(transport, "SMALL_BYTES", small_bytes)
            _executor.cache_clear()
            return [verify(rank, group, case, options) for options in every_strategy(problem)]

    for problem in problems:
        for options, *by_rank in zip(every_strategy(problem), *on(ranks, members, fn, problem)):
            sent, calls = zip(*by_rank)
            assert all(kinds == calls[0] for kinds in calls)
            assert ranks.chip or sum(sent) == spkit.predict(problem, **options).bytes_backward, options


@pytest.fixture
def dtypes(ranks):
    return ["float32", "float16"] if ranks.device == "npu" else ["float64", "float32", "float16", "bfloat16"]


@pytest.mark.quick
@pytest.mark.parametrize("small_bytes", [0, 2**20], ids=["apart", "fused"])
@pytest.mark.parametrize("members", [range(1), range(2), SUBGROUP, range(4)])
def test_every_strategy_on_a_seeded_grid(ranks, dtypes, members, small_bytes):
    verify_all(ranks, members, random_problems(len(members), 6, dtypes, seed=small_bytes), small_bytes)


@pytest.mark.parametrize("world_size", [6, 8])
def test_more_ranks(eight, world_size):
    verify_all(eight, world_size, random_problems(world_size, 2, ["float32"]))


@pytest.mark.parametrize(("chip", "world_size"), [("310p", 4), ("310p", 6), ("310p", 8), ("910a", 3)])
def test_under_a_chips_limits(gloo8, chip, world_size):
    verify_all(gloo8, world_size, random_problems(world_size, 3 if world_size < 6 else 2, ["float32", "float16"], chip))


@pytest.mark.parametrize("mask", [{"causal": True}, {"window": 300}, {"causal": True, "cu_seqlens": [0, 5, 900, 1201]}])
def test_several_blocks_of_queries(ranks, mask):
    verify_all(ranks, 4, [Problem.of(Geometry(6, 2, 8, 8), 1201, 4, order="zigzag", **mask)])


THD = {"cu_seqlens": [0, 1, 14, 14, 20, 22, 37], "order": "thd"}  # on 3 ranks, each has pad rows between real ones


@pytest.mark.parametrize("mask", [{}, {"causal": True, "window": 4}, {"causal": True, "chip": "910a"}])
def test_pad_rows_inside_a_shard(gloo, mask):
    verify_all(gloo, SUBGROUP, [Problem.of(Geometry(4, 2, 6, 6), 37, 3, batch=2, **THD, **mask)])


def test_the_long_oracle_finds_the_real_rows_of_a_thd_shard(ranks):
    def fn(rank, group):
        problem = Problem.of(Geometry(2, 1, 8, 8), 301, 3, causal=True, cu_seqlens=[0, 7, 200, 301], order="thd")
        case = AttentionCase(problem, most_scores=1)
        assert case.is_long
        verify(rank, group, case, {"strategy": "ring"})

    on(ranks, SUBGROUP, fn)


def test_a_thd_layout_places_the_tokens_and_cu_seqlens_mask_them(ranks):
    def fn(rank, group):
        bounds, layout = THD["cu_seqlens"], spkit.Layout.thd(THD["cu_seqlens"], 3)
        x = layout.shard(draw(1, 37, 3, 8), rank, dim=1, fill=float("nan")).requires_grad_()
        attend = partial(spkit.attention, x, x, x, group=group, order=layout)
        with torch.inference_mode():  # which must leave nothing in the schedule that training cannot use
            attend()
        plain = ulysses_attention(x, x, x, seq_len=37, group=group, order=layout)
        close(attend(), plain)
        close(*(torch.autograd.grad(out.sum(), x) for out in (attend(), plain)))
        other_documents = Problem.of(Geometry(3, 3, 8, 8), 37, 3, cu_seqlens=[0, 9, 37], order=layout)
        verify(rank, group, AttentionCase(other_documents), {"strategy": "gather_kv"})

        padded = layout.cu_seqlens_padded
        refused(lambda: attend(cu_seqlens=padded), "bounds in the whole, unpadded sequence")
        refused(lambda: attend(cu_seqlens=padded, seq_len=padded[-1]), "Count real tokens only")
        refused(lambda: attend(cu_seqlens=bounds, order=spkit.Layout.thd(padded, 3)), "ends at 37.*unpadded")
        refused(lambda: attend(cu_seqlens=bounds, order="thd"), r"spkit.Layout.thd\(cu_seqlens")

    on(ranks, SUBGROUP, fn)


def probe(rank, group, seq_len, **settings):
    size = dist.get_world_size(group)
    v = torch.arange(1.0, seq_len + 1, device=spkit.current_device()).view(1, -1, 1, 1).expand(1, -1, size, 8)
    v = Padding(seq_len, size).shard(v, rank, dim=1).requires_grad_()
    out = spkit.attention(0 * v, 0 * v, v, seq_len=seq_len, group=group, **settings)
    assert torch.autograd.grad(out.sum(), v)[0].isfinite().all()
    return spkit.all_gather(out, seq_len, group=group, dim=1)[0, :, -1, -1].tolist()


@pytest.mark.parametrize("strategy", ["ulysses", "inner", "gather_kv", "hybrid", "auto", "ring"])
@pytest.mark.parametrize(
    ("world_size", "seq_len", "settings", "expected"),
    [
        (2, 5, {"causal": True}, [1, 1.5, 2, 2.5, 3]),
        (2, 3, {}, [2, 2, 2]),
        (4, 1, {}, [1]),
        (2, 8, {"causal": True, "cu_seqlens": torch.tensor([0, 3, 8])}, [1, 1.5, 2, 4, 4.5, 5, 5.5, 6]),
        (2, 5, {"window": 2}, [1.5, 2, 3, 4, 4.5]),
    ],
)
def test_probes(ranks, strategy, world_size, seq_len, settings, expected):
    for found in on(ranks, world_size, probe, seq_len, strategy=strategy, **settings):
        assert found == pytest.approx(expected)


def test_fewer_kv_heads_than_ranks(ranks):
    def fn(rank, group):
        v = (draw(1, 1, 2, 8) * 0 + torch.arange(2, device=spkit.current_device())[:, None]).requires_grad_()
        out = spkit.attention(v.new_zeros(1, 1, 8, 8), v.new_zeros(1, 1, 2, 8), v)
        return out[0, 0, :, 0].tolist(), torch.autograd.grad(out.sum(), v)[0].unique().tolist()

    assert on(ranks, 4, fn) == [([0, 0, 0, 0, 1, 1, 1, 1], [4])] * 4


@pytest.mark.parametrize(
    ("world_size", "strategy", "heads_seen"),
    [(4, "auto", [(3, 1), (3, 1), (3, 1), None]), (2, "ulysses", [(5, 5), (4, 4)]), (2, "inner", [(9, 9)] * 2)],
)
def test_local_attn(ranks, world_size, strategy, heads_seen):
    def fn(rank, group):
        case, seen = AttentionCase(Problem.of(Geometry(9, 3, 8, 4), 7, world_size, batch=2, causal=True)), [None]

        def kernel(q, k, v):
            assert q.shape[:2] == (2, 7) and q.is_contiguous()
            seen.append((q.size(2), k.size(2)))
            return sdpa(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True, enable_gqa=True).transpose(1, 2)

        inputs = case.shards(rank)
        out = spkit.attention(*inputs, seq_len=7, group=group, strategy=strategy, local_attn=kernel)
        assert case.judge(out, torch.autograd.grad(out, inputs, case.upstream(rank)), group).ok
        return seen[-1]

    assert on(ranks, world_size, fn) == heads_seen


def test_a_kernel_that_ignores_k_and_v_does_not_strand_the_idle_rank(ranks):
    def fn(rank, group):
        q, k, v = draw(1, 2, 3, 4).requires_grad_(), draw(1, 2, 1, 4).requires_grad_(), draw(1, 2, 1, 2)
        out = spkit.attention(q, k, v, local_attn=lambda q, k, v: q[..., :2])
        out.mul_(2).sum().backward()
        exactly(out, 2 * q[..., :2])
        exactly(k.grad, 0 * k)

    on(ranks, 4, fn)


def test_without_a_process_group_it_is_plain_attention():
    q, k, v = (draw(2, 5, 3, 8, seed=seed) / 8 for seed in range(3))
    expected = sdpa(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True, scale=0.3).transpose(1, 2)
    close(spkit.attention(q, k, v, causal=True, scale=0.3), expected)


@pytest.mark.parametrize("v_dim", [8, 4], ids=["fused", "matmuls"])
def test_selective_checkpointing_may_keep_a_kernels_results(gloo, v_dim):
    def fn(rank, group):
        def loss(*inputs):
            return spkit.attention(*inputs, group=group, causal=True, strategy="ring").sin().sum()

        aten = torch.ops.aten
        kept = [aten.bmm.default, aten._scaled_dot_product_flash_attention_for_cpu.default]
        inputs = [(draw(1, 70, 2, dim, seed=rank + n) / 8).requires_grad_() for n, dim in enumerate((8, 8, v_dim))]
        again = checkpoint(loss, *inputs, use_reentrant=False, context_fn=partial(keeping, kept))
        exactly(torch.autograd.grad(again, inputs), torch.autograd.grad(loss(*inputs), inputs))

    on(gloo, 2, fn)


def by_definition(q, k, v, window):
    """Causal."""
    k, v = (x.repeat_interleave(q.size(2) // x.size(2), 2) for x in (k, v))
    behind = torch.arange(q.size(1))[:, None] - torch.arange(q.size(1))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) / q.size(3) ** 0.5
    return torch.einsum("bhij,bjhd->bihd", scores.masked_fill((behind < 0) | (behind >= window), -1e9).softmax(-1), v)


def whole_inputs(v_dim):
    return [(draw(1, 7, *shape, seed=n) / 8).double() for n, shape in enumerate(Geometry(3, 1, 8, v_dim).shapes)]


def second_derivative(attend, inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    grads = torch.autograd.grad(attend(*leaves).square().sum(), leaves, create_graph=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)


@pytest.mark.parametrize(("v_dim", "window"), [(8, 7), (4, 7), (4, 3)])
def test_torch_func_and_second_derivatives_without_a_process_group(v_dim, window):
    inputs = whole_inputs(v_dim)
    ours, right = partial(spkit.attention, causal=True, window=window), partial(by_definition, window=window)

    def transformed(attend):
        grads = torch.func.grad(lambda *qkv: attend(*qkv).square().sum(), (0, 1, 2))(*inputs)
        return grads, torch.func.vmap(attend)(*(torch.stack([x, 2 * x]) for x in inputs))

    close(transformed(ours), transformed(right))
    close(second_derivative(ours, inputs), second_derivative(right, inputs))
    if v_dim != 8:  # torch's fused kernel has no forward mode
        close(*(torch.func.jvp(attend, tuple(inputs), tuple(inputs)) for attend in (ours, right)))


@pytest.mark.parametrize("strategy", ["ulysses", "gather_kv", "hybrid"])
def test_second_derivatives_on_ranks(gloo, strategy):
    def fn(rank, group):
        inputs, cut = whole_inputs(4), partial(Padding(7, 4).shard, rank=rank, dim=1)
        options = spkit.studies.attention.options(strategy, 4)
        found = second_derivative(partial(spkit.attention, seq_len=7, causal=True, **options), map(cut, inputs))
        close(found, tuple(map(cut, second_derivative(partial(by_definition, window=7), inputs))))

    on(gloo, 4, fn)


def test_derivatives_that_it_does_not_have_are_refused(ranks):
    def fn(rank, group):
        x = (draw(1, 5, 2, 8) / 8).requires_grad_()
        out = spkit.attention(x, x, x, group=group, strategy="ring")
        (grad,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(grad.square().sum() + x.sum(), x)
        refused(lambda: spkit.attention(x, x, x, scale=torch.ones((), requires_grad=True)), "no gradient")

    on(ranks, 2, fn)


@pytest.mark.parametrize(("dtype", "other"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_autocast_to_the_other_half_precision_dtype_changes_nothing(gloo, dtype, other):
    problem = Problem.of(Geometry(3, 1, 8, 8), 7, 2, order="zigzag")

    def everything(rank, group):
        x = (draw(1, 7, 3, 8, dtype=dtype) / 8).requires_grad_()
        q = spkit.reduce_scatter(x, group=group, dim=1, order="zigzag") + problem.padding.shard(x, rank, dim=1)
        settings = {"seq_len": 7, "group": group, "order": "zigzag"}
        outs = [spkit.attention(q, q[:, :, :1], q[:, :, 1:2], **settings, **plan) for plan in every_strategy(problem)]
        new = spkit.decode_attention(x[:, :1], x, x, cache_lens=[9], group=group)
        return x, [*(spkit.all_gather(out, 7, group=group, dim=1, order="zigzag") for out in outs), new]

    def fn(rank, group):
        with torch.autocast("cpu", other):
            under_autocast = everything(rank, group)
        results = [
            (outs, torch.autograd.grad(sum(outs[:-1]).sum(), x))
            for x, outs in (under_autocast, everything(rank, group))
        ]
        exactly(*results)

    on(gloo, 2, fn)


def test_a_scale_of_0_is_a_plain_mean():
    x = draw(1, 5, 2, 8)
    close(spkit.attention(x, x, x, causal=True, scale=0), x.cumsum(1) / torch.arange(1, 6).view(1, 5, 1, 1))


def test_bad_calls_are_refused_before_any_communication(ranks):
    def fn(rank, group):
        x, attention = draw(1, 2, 8, 8), spkit.attention
        refused(lambda: attention(x, x[:, :, :3], x[:, :, :3], group=group), "k has 3 heads.*q's 8")
        refused(lambda: attention(x, x, x, seq_len=20, group=group), "q has 2 rows.*20 tokens")
        refused(lambda: attention(x[0], x[0], x[0], group=group), r"\[2, 8, 8\]")
        refused(lambda: attention(x, x.half(), x, group=group), "share a dtype")
        refused(lambda: attention(x.int(), x.int(), x.int(), group=group), "int32")
        refused(lambda: attention(x, x, x, group=group, strategy="rings"), "strategy must be")
        refused(lambda: attention(x, x, x, group=group, strategy="ring", local_attn=sdpa), "whole sequences")
        refused(lambda: attention(x, x, x, group=group, strategy="ring", key_ranks=3), "key_ranks=3 goes with")
        refused(lambda: attention(x, x, x, group=group, strategy="hybrid", key_ranks=2), "does not divide")
        refused(lambda: attention(x, x, x, group=group, memory_limit=10), "memory_limit is 10 B")
        refused(lambda: attention(x, x, x, group=group, v_dim=4), "pass None for v")
        refused(lambda: attention(x, x, None, group=group), "v_dim")
        refused(lambda: attention(x, x, None, group=group, v_dim=9), "only 8")
        refused(lambda: attention(x, x, x, group=group, order="balanced"), "spkit.Layout.balanced")
        refused(lambda: attention(x, x, x, group=group, order=Padding(4, 2)), "for 2 ranks")
        refused(lambda: attention(x, x, x, group=group, order=Padding(6, 3), seq_len=5), "token 5 is past the end")
        refused(lambda: attention(x, x, x, group=group, strategy="inner"), "3 does not divide the head size, 8")
        refused(lambda: attention(x, x, x, group=group, strategy="gather_kv", local_attn=sdpa), "whole sequences")
        refused(lambda: attention(x, x, x, group=group, cu_seqlens=[0, 2]), "cu_seqlens")

    on(ranks, SUBGROUP, fn)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        return result


@pytest.mark.parametrize(
    ("v_dim", "settings", "chip"),
    [(8, {}, None), (4, {"causal": True}, None), (8, {"window": 300}, None), (8, {"causal": True}, "310p")],
)
def test_memory_is_linear_in_the_length(v_dim, settings, chip):
    def footprint(seq_len):
        q, k, v = (draw(1, seq_len, *shape).requires_grad_() for shape in Geometry(2, 1, 8, v_dim).shapes)
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x)
        with spkit.ascend.emulate(chip) if chip else nullcontext(), Largest() as largest:
            with hooks:
                out = spkit.attention(q, k, v, **settings)
            kept = sum(saved)
            out.sum().backward()
        return largest.elements, kept

    assert all(long <= 2 * short for short, long in zip(footprint(1024), footprint(2048)))


@pytest.mark.parametrize("chip", [None, "310p"])
def test_the_library_runs_on_meta_tensors(chip):
    """A value read on the host, or a tensor made on the CPU, fails there."""
    for rank, strategy in product((0, 7), ("ulysses", "inner", "gather_kv", "auto")):
        with fake_rank(rank, 8), spkit.ascend.emulate(chip) if chip else nullcontext(), spkit.Meter() as meter:
            q, k, v = (torch.empty(2, 76, h, 16, device="meta", requires_grad=True) for h in (6, 2, 2))
            out = spkit.attention(q, k, v, seq_len=601, causal=True, window=9, order="zigzag", strategy=strategy)
            out = spkit.reduce_scatter(spkit.all_gather(out, 601, dim=1), dim=1)
            grads = torch.autograd.grad(out.sum(), (q, k, v))
        assert [x.shape for x in grads] == [q.shape, k.shape, v.shape] and meter.bytes_sent


@pytest.mark.parametrize(
    ("strategy", "world_size", "chip"),
    [*product(["ulysses", "inner", "gather_kv", "auto"], [8], ["310p", None]), ("ring", 8, None), ("auto", 64, None)],
)
def test_a_dry_run_equals_the_prediction(strategy, world_size, chip):
    problem = Problem.of("qwen2.5-7b", 10**6 + 3, world_size, causal=True, order="zigzag", chip=chip)
    assert spkit.dry_run(problem, strategy) == spkit.predict(problem, strategy).bytes_by_rank

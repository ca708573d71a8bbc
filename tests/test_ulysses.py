"""The public all-to-all, and Ulysses as it is plainly written on it."""

from contextlib import nullcontext
from itertools import product

import pytest
import torch
import torch.distributed as dist
from support import SUBGROUP, draw, exactly, on, refused

import spkit
from spkit import Geometry, studies
from spkit.ops.ulysses import ulysses_attention

pytestmark = pytest.mark.quick


def swapped(by_rank, rank, scatter_dim, gather_dim):
    return torch.cat([x.chunk(len(by_rank), scatter_dim)[rank] for x in by_rank], gather_dim)


def _every_pair_of_dimensions(rank, group, chip):
    size = dist.get_world_size(group)
    wholes = [draw(2 * size, size, size, seed=peer).transpose(0, 2) for peer in range(size)]
    for dims in product((0, 1, -1), repeat=2):
        upstreams = [swapped(wholes, peer, *dims) + peer for peer in range(size)]
        x = wholes[rank].clone().requires_grad_()
        with spkit.ascend.emulate(chip) if chip else nullcontext():
            with spkit.Meter() as meter:
                out = spkit.all_to_all(x, *dims, group=group)
            (grad,) = torch.autograd.grad(out.mul_(1), x, upstreams[rank])  # it may be written to
        exactly(out, swapped(wholes, rank, *dims))
        exactly(grad, swapped(upstreams, rank, *dims[::-1]))
        assert out.is_contiguous()
    return meter.bytes_sent / x.nbytes


@pytest.mark.parametrize(
    ("members", "chip", "share_sent"), [(1, None, 0), (SUBGROUP, None, 2 / 3), (4, "310p", 3 / 4), (5, "310p", 4)]
)
def test_values_gradients_and_bytes(gloo8, members, chip, share_sent):
    assert set(on(gloo8, members, _every_pair_of_dimensions, chip)) == {share_sent}


def test_it_compiles_and_takes_empty_tensors(ranks):
    def fn(rank, group):
        def there_and_back(x):
            return spkit.all_to_all(spkit.all_to_all(x, 0, 1, group=group).cumsum(1), 1, 0, group=group)

        torch._dynamo.reset()
        x = draw(2, 4, seed=rank)
        exactly(torch.compile(there_and_back, fullgraph=True, backend="aot_eager")(x), there_and_back(x))
        assert spkit.all_to_all(x[:0], 0, 1, group=group).shape == (0, 8)

    on(ranks, 2, fn)


def test_bad_calls_are_refused_before_any_communication(ranks):
    def fn(rank, group):
        x = draw(1, 2, 6, 8)
        refused(lambda: spkit.all_to_all(x, 1, 2, group=group), r"3 ranks do not divide.*Padding\(2, 3\)")
        refused(lambda: spkit.all_to_all(x, 2, 4, group=group), "gather_dim is 4")
        refused(lambda: spkit.all_to_all(x, 2.0, 1, group=group), "scatter_dim is 2.0")
        refused(lambda: ulysses_attention(x, x, x, seq_len=9, group=group), "q has 2 rows")
        refused(lambda: ulysses_attention(x, x[:, :, :4], x[:, :, :4], seq_len=5, group=group), "k has 4 heads")
        with spkit.ascend.emulate("310p"):
            refused(lambda: spkit.all_to_all(x.bfloat16(), 2, 1, group=group), "Use float16")

    on(ranks, SUBGROUP, fn)


def test_plain_ulysses_is_right_and_sends_the_predicted_bytes(new_run, gloo8):
    models = [Geometry(8, 4, 8, 8), Geometry(7, 1, 8, 4)]
    run = new_run(on=gloo8, model=models, seq_lens=[1, 13], world_size=[2, 5], causal=True, batch=2)
    plain = [studies.attention.PLAIN]
    run.sweep(plain, world_size=2, order="zigzag")
    run.sweep(plain, world_size=5, chip="310p", causal=False, seq_lens=13)
    assert set(run.table.status) == {"ok"} and run.table.bytes_metered.equals(run.table.bytes_predicted)
    assert set(run.sweep(plain, window=3).status) == {"unsupported"}

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from support import SUBGROUP, draw, exactly, on, refused

import spkit
from spkit.meter.wire import bytes_written

pytestmark = pytest.mark.quick


def _both_ways(rank, group, order):
    size = dist.get_world_size(group)
    for seq_len in {1, max(size - 1, 1), size, size + 1, 13}:
        for dim in (0, 1, -1):
            padding, shape = spkit.Padding(seq_len, size, order), [2, 3, 2]
            shape[dim] = seq_len
            wholes = [draw(*shape[::-1], seed=r).permute(2, 1, 0) for r in range(size)]
            shards = [padding.shard(x, r, dim, fill=99) for r, x in enumerate(wholes)]
            joined = padding.from_rank_order(torch.cat(shards, dim), dim)
            x, shard = wholes[rank].clone().requires_grad_(), shards[rank].clone().requires_grad_()

            scattered = spkit.reduce_scatter(x, group=group, dim=dim, order=order)
            exactly(scattered, padding.shard(sum(wholes), rank, dim))
            exactly(torch.autograd.grad(scattered, x, shards[rank])[0], joined)
            gathered = spkit.all_gather(shard, seq_len, group=group, dim=dim, order=order)
            exactly(gathered, joined)
            exactly(torch.autograd.grad(gathered, shard, wholes[rank])[0], scattered)


@pytest.mark.parametrize("order", ["contiguous", "zigzag"])
@pytest.mark.parametrize("members", [1, 4, SUBGROUP])
def test_values_and_gradients(ranks, members, order):
    on(ranks, members, _both_ways, order)


def test_the_tail_is_kept(ranks):
    def fn(rank, group):
        shard = spkit.Padding(7, 4).shard(torch.arange(7, device=spkit.current_device()), rank)
        return spkit.all_gather(shard, 7).tolist()

    assert on(ranks, 4, fn) == [list(range(7))] * 4


def test_half_precision_travels_as_it_is_and_is_summed_in_fp32(gloo):
    def fn(rank, group):
        with spkit.Meter() as meter:
            total = spkit.reduce_scatter(torch.full((4,), [256, 1, 1, -256][rank], dtype=torch.bfloat16))
        return total.item(), total.dtype, meter.bytes_sent

    assert on(gloo, 4, fn) == [(2, torch.bfloat16, 6)] * 4


def test_reduce_scatter_puts_the_ideal_bytes_on_the_wire(gloo):
    def fn(rank, group):
        x, before = torch.ones(1024, 1024), bytes_written()
        spkit.reduce_scatter(x)
        return bytes_written() - before

    assert sum(on(gloo, 4, fn)) == pytest.approx(3 * 4 * 2**20, rel=0.01)


def test_a_wrong_row_count_or_group_is_refused(ranks):
    def fn():
        from spkit.ranks.devices import subgroup

        refused(lambda: spkit.all_gather(draw(3), 7), "3 rows.*7 tokens.*2 rows")
        others = subgroup(SUBGROUP)
        if dist.get_rank() == 0:
            refused(lambda: spkit.reduce_scatter(draw(3), group=others), "not in the group")

    ranks.run(fn)


def test_without_a_process_group():
    x = draw(5, 2)
    exactly(spkit.all_gather(spkit.reduce_scatter(x, order="zigzag"), 5, order="zigzag"), x)


SCRIPT = """
import weakref, torch, torch.distributed as dist, spkit
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
group = weakref.ref(dist.group.WORLD)
with spkit.Meter():
    spkit.attention(*[spkit.reduce_scatter(torch.ones(1, 2, 2, 2))] * 3)
dist.destroy_process_group()
print(group())
"""


def test_a_script_can_destroy_its_group():
    """One that lives on keeps gloo's threads, which abort about one exit in ten."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True).endswith("None\n")

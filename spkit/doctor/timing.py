"""The doctor's timings: three collectives over message sizes, within and between servers, a matmul and attention."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

import spkit
from spkit.doctor.findings import LINKS, TIMED, Curve, Timings
from spkit.layout.chips import Chip, can
from spkit.meter.meter import Meter
from spkit.ops.groups import Group, all_to_all_rows, current_device, stack_ranks
from spkit.ranks import devices
from spkit.ranks.blame import RankError
from spkit.ranks.ranks import Ranks

_MESSAGE_BYTES = [4**power * 1024 for power in range(10)]  # of the whole array: 1 KiB to 256 MiB
_MATMUL_SIZES = [2**power for power in range(7, 14)]
_ATTENTION_LENGTHS, _HEADS, _HEAD_DIM = [2**power for power in range(7, 16)], 8, 128
_ENOUGH_S = 0.05  # a call that takes this long is bound by bandwidth or arithmetic, so no larger one is tried
_LAPS = 7


def time_ranks(ranks: Ranks, chip: Chip | None) -> Timings:
    """What the chip lacks, or what fails, has no time."""
    servers, curves = ranks.servers, []
    for link, groups in zip(LINKS, (servers, list(zip(*servers)))):
        size = len(groups[0])
        for collective in TIMED:
            if size > 1 and can(chip, collective, "float32", size, "sum" if collective == "all_reduce" else ""):
                with suppress(RankError):
                    bytes_sent, seconds = zip(*ranks.run(_sweep_sizes, collective, groups)[0])
                    curves.append(Curve(collective, link, size, bytes_sent, seconds))

    matmul, attention = {}, {}
    for dtype in ("float32", "float16", "bfloat16"):
        if can(chip, "all_gather", dtype, 1):  # a chip that cannot move a dtype does not have it
            with suppress(RankError):
                matmul[dtype] = ranks.run(_matmul_tflops, dtype)[0]
                attention[dtype] = ranks.run(_attention_tflops, dtype)[0]
    return Timings(ranks.hardware[0]["device_name"], len(servers), ranks.world_size, tuple(curves), matmul, attention)


def _sweep_sizes(collective: str, groups: list[tuple[int, ...]]) -> list[tuple[int, float]]:
    """This rank's bytes and the slowest rank's seconds, at each size. The groups run at once, as in a model."""
    made = [(members, devices.subgroup(members)) for members in groups]
    mine = [group for members, group in made if dist.get_rank() in members]
    points = {}
    for nbytes in _MESSAGE_BYTES:
        call = _collective(collective, nbytes, mine[0]) if mine else lambda: None
        with Meter() as meter:
            call()
        points[meter.bytes_sent] = seconds = _seconds(call)
        if seconds > _ENOUGH_S:
            break
    return list(points.items())


def _collective(collective: str, nbytes: int, group: Group) -> Callable[[], Any]:
    size = dist.get_world_size(group)
    x = torch.zeros(size, max(nbytes // 4 // size, 1), dtype=torch.float32, device=current_device())
    if collective == "all_gather":
        return partial(stack_ranks, x[0], group)
    if collective == "all_to_all":
        return partial(all_to_all_rows, x, group)
    return partial(dist.all_reduce, x, group=group)


def _matmul_tflops(dtype: str) -> float:
    for size in _MATMUL_SIZES:
        x = torch.randn(size, size).to(current_device(), getattr(torch, dtype))
        seconds = _seconds(partial(torch.mm, x, x))
        if seconds > _ENOUGH_S:
            break
    return 2 * size**3 / seconds / 1e12


def _attention_tflops(dtype: str) -> float:
    """Of spkit's own kernel, causal, on each rank alone. It needs longer than a matmul to come near its best."""
    alone = [devices.subgroup([rank]) for rank in range(dist.get_world_size())][dist.get_rank()]
    for seq_len in _ATTENTION_LENGTHS:
        x = torch.randn(1, seq_len, _HEADS, _HEAD_DIM).to(current_device(), getattr(torch, dtype))
        seconds = _seconds(partial(spkit.attention, x, x, x, group=alone, causal=True))
        if seconds > 3 * _ENOUGH_S:
            break
    return 2 * _HEADS * _HEAD_DIM * seq_len * (seq_len + 1) / seconds / 1e12


def _seconds(call: Callable[[], Any]) -> float:
    """The median also leaves out a first lap that warms up."""
    return median(devices.timed_lap(call, None).seconds for _ in range(_LAPS))

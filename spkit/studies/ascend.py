"""A serving step's small traffic on a 310P: token ids broadcast, and int64 counts reduced."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
import torch
import torch.distributed as dist
from torch import Tensor

from spkit.ascend.shims_310p import shims
from spkit.errors import Unsupported, one_of
from spkit.lab.study import Method, Point, Row
from spkit.layout.chips import can, first_supported
from spkit.layout.routes import ROUTES, broadcast_way, int64_reduce_way
from spkit.meter.emulation import emulate
from spkit.ops.groups import Group, current_device, stack_ranks
from spkit.oracle.harness import Trial
from spkit.oracle.judge import judge
from spkit.studies import attention

IntegerCall = Callable[[Tensor, Point, Group], Tensor]


def _prepare(collective: str, call: IntegerCall, point: Point, group: Group) -> Trial:
    members = dist.get_process_group_ranks(group or dist.group.WORLD)
    # Counts reach past 2^53, where a detour through a float would show.
    most = 2**17 if collective == "broadcast" else 2**55
    values = [
        torch.randint(most, (point.seq_len,), generator=torch.Generator().manual_seed(point.seed + r)) for r in members
    ]
    expected = values[0] if collective == "broadcast" else torch.stack(values).sum(0)
    mine = values[dist.get_rank(group)].to(current_device())
    return Trial(lambda: call(mine.clone(), point, group), judge(torch.clone, expected))


def _call(collective: str, route: str, x: Tensor, point: Point, group: Group) -> Tensor:
    # Without a shim, the table does the refusing even on a real chip, which might return garbage without a word.
    guard = emulate(point.chip) if route == "no shim" and point.chip else nullcontext()
    with guard, shims(route if route in ROUTES else None):
        dist.broadcast(x, 0, group) if collective == "broadcast" else dist.all_reduce(x, group=group)
    return x


def _predict(collective: str, route: str, point: Point) -> Row:
    ranks, nbytes, is_broadcast = point.world_size, 8 * point.seq_len, collective == "broadcast"
    if route == "native":
        first_supported(point.chip, [collective], "int64", ranks)
    if route not in ROUTES or can(point.chip, collective, "int64", ranks, "" if is_broadcast else "sum"):
        if is_broadcast:
            return {"bytes_predicted": (ranks - 1) * nbytes, "links": ranks - 1}
        return {"bytes_predicted": 2 * (ranks - 1) * nbytes}
    if is_broadcast:
        way = broadcast_way(point.chip, route, nbytes, ranks)
    else:
        way = int64_reduce_way(point.chip, route, point.seq_len, ranks, "sum")
    return {"bytes_predicted": way.bytes_total, "plan": way.name}


def _not_in_place(x: Tensor, point: Point, group: Group) -> Tensor:
    stack_ranks(x, group).sum(0)  # returned to a caller who, as with torch's own call, does not look at it
    return x


def _src_as_index(x: Tensor, point: Point, group: Group) -> Tensor:
    return stack_ranks(x, group)[1]  # the source is global rank 1, which is the first of this group


def _needs_three_ranks(point: Point) -> Row:
    if point.world_size < 3:
        raise Unsupported("It needs a subgroup of two ranks or more without rank 0.")
    return {}


def method(name: str, collective: str, call: IntegerCall, **fields: Any) -> Method:
    """`call(x, point, group)` gets S int64 values, and returns their "broadcast" from rank 0, or "all_reduce"."""
    prepare = partial(_prepare, one_of("collective", collective, ("broadcast", "all_reduce")), call)
    fields = {"fixed": {"dtype": "int64"}, "editable": getattr(call, "func", call).__module__ != __name__} | fields
    return Method(f"{collective}: {name}", prepare, family=collective, **fields)


METHODS = [
    method(
        route,
        collective,
        partial(_call, collective, route),
        predict=partial(_predict, collective, route),
        fixed={"dtype": "int64", "chip": None} if route == "native" else {"dtype": "int64"},
    )
    for collective in ("broadcast", "all_reduce")
    for route in ("native", "no shim", *ROUTES)
]
CONTROLS = [
    method(
        "src as an index",
        "broadcast",
        _src_as_index,
        predict=_needs_three_ranks,
        control=True,
        members=partial(range, 1),
    ),
    method("not in place", "all_reduce", _not_in_place, control=True),
]
_STRATEGIES = attention.methods(["ulysses", "gather_kv"])
ATTENTION = [
    *_STRATEGIES,
    *(replace(each, fixed={"chip": None}) for each in _STRATEGIES),  # the same without the limits
    attention.BACKWARD_CONTROL,
]


def savings(table: pd.DataFrame) -> Iterator[str]:
    """What the lean route saves, at the most ranks and the longest length."""
    right = table[table.status == "ok"].sort_values(["world_size", "seq_len"]).groupby("method").last()
    return (
        f"On {right.world_size[lean]} ranks, {name} by the gather route sends "
        f"{right.bytes_metered[gather] / right.bytes_metered[lean]:.2f} times the bytes of the lean one."
        for name in ("broadcast", "all_reduce")
        if (lean := f"{name}: lean") in right.index
        and (gather := f"{name}: gather") in right.index
        and right.bytes_metered[lean]
    )


def cost_of_limit(table: pd.DataFrame) -> Iterator[str]:
    """What the chip's limits add to attention's bytes, at the most ranks."""
    right = table[(table.status == "ok") & (table.bytes_metered.fillna(0) > 0)]
    both = right[right.chip != ""].merge(
        right[right.chip == ""], on=["method", *(name for name in attention.points_shared(table) if name != "chip")]
    )
    return (
        f"On {row.world_size} ranks, {name} sends {row.bytes_metered_x / row.bytes_metered_y:.2f} times as many "
        f"bytes under the {row.chip_x.upper()}'s limits as without them."
        for name, row in both.sort_values("world_size").groupby("method").last().iterrows()
    )

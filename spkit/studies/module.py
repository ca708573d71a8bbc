"""Your own sharded module as a method of a sweep."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from spkit.checks.leftovers import Leftovers
from spkit.checks.module_trial import ModuleTrial
from spkit.checks.runner import KEPT_STATE
from spkit.checks.sharded import Setting, Sharded
from spkit.checks.structure import find_structure
from spkit.checks.unsharded import Inputs, Loss, ModuleUnderTest, Parallelize, Sync
from spkit.errors import one_of
from spkit.lab.study import Method, Point
from spkit.layout.padding import ORDERS
from spkit.models import Geometry
from spkit.ops.groups import Group
from spkit.oracle.crash import LIMITS
from spkit.oracle.harness import Trial
from spkit.ranks.ranks import Ranks


def method(
    module: nn.Module,
    parallelize: Parallelize,
    inputs: Inputs,
    name: str | None = None,
    *,
    dim: int = 1,
    order: str = "contiguous",
    split: Mapping[str, int] | None = None,
    sync: Sync | None = None,
    loss: Loss = None,
    sharded_inputs: Collection[int | str] | None = None,
    backward: bool = True,
    control: bool = False,
) -> Method:
    """The arguments are those of `spkit.check_module`. The rows' `model` is the name of the module's class."""
    under_test = ModuleUnderTest(module, parallelize, inputs, dim, split or {}, sync, backward, loss, sharded_inputs)

    def prepare(point: Point, group: Group) -> Trial:
        sharded = Sharded(under_test, Setting(point.padding, point.dtype, point.seed), group)
        return ModuleTrial(sharded).trial().with_not_compared(list(sharded.structure.not_tried))

    model = Geometry(1, 1, 1, 1, name=type(module).__name__)  # only its name is used
    return Method(
        name or str(getattr(parallelize, "__name__", "yours")),
        prepare,
        control=control,
        fixed={"model": model, "causal": False, "order": one_of("order", order, ORDERS)},
        refusals=LIMITS,
        editable=True,
        around=partial(_without_leftovers, under_test),
    )


@contextmanager
def _without_leftovers(under_test: ModuleUnderTest, ranks: Ranks, point: Point) -> Iterator[list[str]]:
    """A sweep keeps its ranks, and what `parallelize` leaves there must not reach other points' right answers."""
    length, dtype = point.seq_len, getattr(torch, point.dtype)
    try:
        seen = under_test.observe(under_test.in_dtype(dtype), under_test.draw(length, dtype, point.seed))
        reference = under_test.reference(seen, find_structure(under_test, {length: seen}, dtype, point.seed))
        leftovers = Leftovers(ranks, lambda _: reference, length)
    except Exception:  # the ranks meet the same error, and the row gives it
        yield []
        return
    leftovers.clear()
    unjudged, starts = sorted(leftovers.not_judged), ranks.starts
    yield unjudged
    leftovers.clear()
    if ranks.starts != starts:
        unjudged.append(KEPT_STATE)

"""Your own sharded module as a method of a sweep."""

from collections.abc import Collection, Mapping

from torch import nn

from spkit.checks import never_tried
from spkit.checks.leftovers import noting_changes
from spkit.checks.module_trial import ModuleTrial
from spkit.checks.sharded import Setting, Sharded
from spkit.checks.unsharded import Inputs, Loss, ModuleUnderTest, Parallelize, Sync
from spkit.errors import one_of
from spkit.lab.study import Method, Point
from spkit.layout.padding import ORDERS
from spkit.models import Geometry
from spkit.ops.groups import Group
from spkit.oracle.crash import LIMITS
from spkit.oracle.harness import Trial
from spkit.oracle.widening import widened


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
        its_own_gaps = [words for words in sharded.structure.not_tried if words not in never_tried.ALL]
        trial = ModuleTrial(sharded).trial().with_not_compared(its_own_gaps)
        return noting_changes(trial, lambda: sharded.solve_unsharded(widened)) if sharded.rank == 0 else trial

    model = Geometry(1, 1, 1, 1, name=type(module).__name__)  # only its name is used
    return Method(
        name or str(getattr(parallelize, "__name__", "yours")),
        prepare,
        control=control,
        fixed={"model": model, "causal": False, "order": one_of("order", order, ORDERS)},
        refusals=LIMITS,
        editable=True,
    )

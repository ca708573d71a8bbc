"""Your own sharded module as a method of a sweep."""

from collections.abc import Mapping

from torch import nn

from spkit.checks.sharded import Sharded
from spkit.checks.subject import Inputs, Parallelize, Subject, Sync
from spkit.lab.harness import LIMITS, Trial
from spkit.lab.study import Method, Point
from spkit.layout.errors import one_of
from spkit.layout.models import Geometry
from spkit.layout.padding import ORDERS
from spkit.ops.groups import Group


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
    backward: bool = True,
    control: bool = False,
) -> Method:
    """The arguments are those of `spkit.check_module`. The rows' `model` is the name of the module's class."""
    subject = Subject(module, parallelize, inputs, dim, split or {}, sync, backward)

    def prepare(point: Point, group: Group) -> Trial:
        return Sharded(subject, point.padding, point.dtype, point.seed, group).trial()

    model = Geometry(1, 1, 1, 1, name=type(module).__name__)  # only its name is used
    return Method(
        name or str(getattr(parallelize, "__name__", "yours")),
        prepare,
        control=control,
        fixed={"model": model, "causal": False, "order": one_of("order", order, ORDERS)},
        refusals=LIMITS,
        editable=True,
    )

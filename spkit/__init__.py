"""A workbench for sequence parallelism: is it right, and how many bytes does it move?

Names load on first use, so `import spkit` is instant and the planner works without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from spkit import ascend as ascend
    from spkit import compat as compat
    from spkit import hf as hf
    from spkit import plots as plots
    from spkit import studies as studies
    from spkit.checks.attention import check as check
    from spkit.checks.module import check_module as check_module
    from spkit.errors import Unsupported as Unsupported
    from spkit.lab.changes import compare as compare
    from spkit.lab.parameters import notebook_parameters as notebook_parameters
    from spkit.lab.results import load_results as load_results
    from spkit.lab.run import Run as Run
    from spkit.lab.study import Method as Method
    from spkit.lab.study import Point as Point
    from spkit.layout.cost import predict as predict
    from spkit.layout.padding import Layout as Layout
    from spkit.layout.padding import Padding as Padding
    from spkit.layout.problem import Problem as Problem
    from spkit.meter.dry_run import dry_run as dry_run
    from spkit.meter.meter import Meter as Meter
    from spkit.meter.profiles import load_profile as load_profile
    from spkit.models import Geometry as Geometry
    from spkit.models import load_model as load_model
    from spkit.ops.attention import attention as attention
    from spkit.ops.collectives import all_gather as all_gather
    from spkit.ops.collectives import reduce_scatter as reduce_scatter
    from spkit.ops.decode import decode_attention as decode_attention
    from spkit.ops.decode import shard_cache as shard_cache
    from spkit.ops.groups import current_device as current_device
    from spkit.ops.ulysses import all_to_all as all_to_all
    from spkit.oracle.errors import Errors as Errors
    from spkit.oracle.harness import Trial as Trial
    from spkit.oracle.judge import judge as judge
    from spkit.planner.question import plan as plan
    from spkit.ranks.blame import RankError as RankError
    from spkit.ranks.ranks import Ranks as Ranks

_SUBMODULES = ("ascend", "compat", "hf", "plots", "studies")
_HOMES = {
    "Errors": "oracle.errors",
    "Geometry": "models",
    "Layout": "layout.padding",
    "Meter": "meter.meter",
    "Method": "lab.study",
    "Padding": "layout.padding",
    "Point": "lab.study",
    "Problem": "layout.problem",
    "RankError": "ranks.blame",
    "Ranks": "ranks.ranks",
    "Run": "lab.run",
    "Trial": "oracle.harness",
    "Unsupported": "errors",
    "all_gather": "ops.collectives",
    "all_to_all": "ops.ulysses",
    "attention": "ops.attention",
    "check": "checks.attention",
    "check_module": "checks.module",
    "compare": "lab.changes",
    "current_device": "ops.groups",
    "decode_attention": "ops.decode",
    "dry_run": "meter.dry_run",
    "judge": "oracle.judge",
    "load_model": "models",
    "load_profile": "meter.profiles",
    "load_results": "lab.results",
    "notebook_parameters": "lab.parameters",
    "plan": "planner.question",
    "predict": "layout.cost",
    "reduce_scatter": "ops.collectives",
    "shard_cache": "ops.decode",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES and name not in _SUBMODULES:
        raise AttributeError(f"module 'spkit' has no attribute {name!r}")
    from spkit.errors import explaining_missing_cann

    with explaining_missing_cann():
        module = import_module(f"spkit.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_SUBMODULES})

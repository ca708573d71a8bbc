"""What would go into a model: collectives and attention."""

import gc
import sys
from importlib import import_module
from types import FunctionType

from spkit.errors import explaining_missing_cann

with explaining_missing_cann():
    import torch.distributed as dist


def _load_dynamo() -> None:
    """Custom operators and dispatch modes would load it at their first call.

    It brings in functions whose default argument is `group.WORLD`. That is None before `init_process_group`. After it,
    they would keep the group alive past `destroy_process_group`, and gloo's threads would now and then abort the exit.
    """
    import_module("torch._dynamo")
    if (world := dist.group.WORLD) is not None:
        for function in gc.get_objects():
            defaults = function.__defaults__ if type(function) is FunctionType else None
            if defaults and any(value is world for value in defaults) and function.__module__.startswith("torch."):
                function.__defaults__ = tuple(None if value is world else value for value in defaults)


if "torch._dynamo" not in sys.modules:
    _load_dynamo()

"""One call of a collective as it reaches the backend: the bytes for each rank, and the user's line that made it."""

import os
import site
import sys
import sysconfig
import threading
from collections.abc import Callable
from dataclasses import dataclass
from traceback import walk_stack
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

import spkit
from spkit.meter.stacks import main_threads_stack
from spkit.ops.groups import op_name

_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "scripts")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    *(package.__path__[0] + os.sep for package in (spkit, torch)),
    "<frozen ",
    "<eval_with_key>",  # a graph that torch has traced
)
_BACKWARD = (torch.autograd.backward.__code__, torch.autograd.grad.__code__)


@dataclass(frozen=True)
class Collective:
    kind: str
    group: dist.ProcessGroup
    arguments: dict[str, Any]  # by the names in the schemas of the c10d operators
    operator: Callable[..., Any] | None = None  # that one, where the call came by one

    @property
    def op(self) -> str:
        if "reduce_op" not in self.arguments:
            return ""
        op = self.arguments["reduce_op"]
        if isinstance(op, dist.ReduceOp):
            return op_name(op)
        # torch 2.7 does not tell which reduction it is.
        return op_name(dist.ReduceOp.RedOpType(op.op())) if hasattr(op, "op") else "sum"

    @property
    def peer(self) -> int | None:
        """The root, or the other end of a send or a receive, by its rank in the group."""
        return next((self.arguments[name] for name in ("root_rank", "dst", "src") if name in self.arguments), None)

    @property
    def global_peer(self) -> int | None:
        return None if self.peer is None else dist.get_process_group_ranks(self.group)[self.peer]

    @property
    def inputs(self) -> list[Tensor]:
        return self._tensors("input", "tensors")

    @property
    def outputs(self) -> list[Tensor]:
        return self._tensors("output")

    def _tensors(self, *prefixes: str) -> list[Tensor]:
        values = [value for name, value in self.arguments.items() if name.startswith(prefixes)]
        return [x for x in tree_leaves(values) if isinstance(x, Tensor)]

    def addressed(self) -> dict[int, int]:
        """Payload bytes by the receiver's rank in the group, by the convention in docs/measurement.md."""
        rank, size = self.group.rank(), self.group.size()
        total, everyone = sum(x.nbytes for x in self.inputs), range(size)
        match self.kind:
            case "all_gather":
                return dict.fromkeys(everyone, total)
            case "broadcast":
                return dict.fromkeys(everyone, total) if rank == self.arguments["root_rank"] else {}
            case "gather" | "reduce":
                return {self.arguments["root_rank"]: total}
            case "send":
                return {self.arguments["dst"]: total}
            case "recv" | "barrier":
                return {}
            case "all_reduce":
                mine = _even(2 * (size - 1) * total, size)[rank]
                return dict(zip((peer for peer in everyone if peer != rank), _even(mine, size - 1)))
        return dict(enumerate(self.pieces("input")))  # what is left hands each rank a piece of its own

    def pieces(self, side: str) -> list[int]:
        """Each rank's bytes of the "input" or the "output": by split sizes, as a list, or in equal parts."""
        size, tensors = self.group.size(), [x.nbytes for x in self._tensors(side)]
        if splits := self.arguments.get(f"{side}_split_sizes"):
            return [rows * (sum(tensors) // max(sum(splits), 1)) for rows in splits]
        if f"{side}_tensors" in self.arguments:
            return [sum(tensors[peer::size]) for peer in range(size)]
        return [sum(tensors) // size] * size


def _even(total: int, parts: int) -> list[int]:
    return [total // parts + (i < total % parts) for i in range(parts)]


class Function(NamedTuple):
    file: str
    name: str
    globals: dict[str, Any]


class Origin(NamedTuple):
    file: str  # empty where no code of the user's is on the stack
    line: int
    phase: str  # forward or backward
    through: list[Function]  # from the collective out to the user's innermost


def is_installed(file: str) -> bool:
    """As opposed to the user's own."""
    return file.startswith(_INSTALLED)


def find_origin(is_helper: Callable[[str, str], bool] | None = None) -> Origin:
    """The innermost line of the user's, or its caller's where `is_helper(file, function)` and it has one.

    A device's backward thread and a backend's callbacks act for the main thread, so its stack continues theirs.
    """
    stack = list(walk_stack(sys._getframe(1)))  # with this frame in it, the list would be a cycle that holds tensors
    if threading.current_thread() is not threading.main_thread():
        stack += main_threads_stack()
    phase = "backward" if any(frame.f_code is code for frame, _ in stack for code in _BACKWARD) else "forward"
    origin = Origin("", 0, phase, [])
    for frame, line in stack:
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        if not origin.file:
            origin.through.append(Function(file, name, frame.f_globals))
        if not is_installed(file):
            origin = origin._replace(file=file, line=line)
            if not (is_helper and is_helper(file, getattr(frame.f_code, "co_qualname", name))):  # new in Python 3.11
                break
    return origin

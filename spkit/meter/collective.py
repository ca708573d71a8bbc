"""One call of a collective, as it reaches the backend, and the bytes that it addresses to each rank."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from spkit.ops.groups import op_name


@dataclass(frozen=True)
class Collective:
    kind: str
    group: dist.ProcessGroup
    arguments: dict[str, Any]  # by the names in the schemas of the c10d operators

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

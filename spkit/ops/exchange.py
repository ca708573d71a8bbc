"""The executor: brings q, k and v to the ranks that a plan names, and the output back."""

from collections.abc import Sequence
from math import gcd

import torch
from torch import Tensor

from spkit.layout.padding import extend
from spkit.layout.plan import Plan
from spkit.ops import moves
from spkit.ops.kernel import repeat_heads
from spkit.ops.transport import Group


class Exchange:
    """One rank's part of a plan. It holds nothing but what follows from its arguments, so it can be used again."""

    def __init__(self, plan: Plan, rank: int, by_gather: bool, device: torch.device) -> None:
        self.plan, self.rank, self.by_gather, self.device = plan, rank, by_gather, device
        self.queries, self.keys = plan.queries[rank], plan.keys[rank]
        self._real_len, self._shard_len = plan.padding.real_len(rank), plan.padding.shard_len
        # Teams of one keep their queries, and a lone rank keeps everything.
        self._kinds = "qkk" if plan.head_ranks > 1 else "kk" if plan.padding.world_size > 1 else ""
        shares = [self.queries if kind == "q" else self.keys for kind in self._kinds]
        self._shapes = [(share.row_count, len(share.heads)) for share in shares]
        # Kernels want as many query heads on each K/V head. A run of heads may cut a group, so even them out.
        counts = plan.queries_per_kv_head(rank)
        self._repeats = [count // gcd(*counts) for count in counts]
        self._routes: dict[str, moves.Route] = {}

    def spread(self, q: Tensor, k: Tensor, v: Tensor, group: Group) -> Sequence[Tensor]:
        """[batch, seq/P, heads, dim] -> [batch, this rank's rows, its heads, dim]"""
        small = q.nbytes + k.nbytes + v.nbytes <= moves.SMALL_BYTES
        tensors = [q, k, v] if self._real_len == self._shard_len else [x[:, : self._real_len] for x in (q, k, v)]
        if kinds := self._kinds:
            cells = [_to_cells(x) for x in tensors[-len(kinds) :]]
            if small and q.size(3) == v.size(3) and not self.by_gather:  # one all-to-all, for two more copies
                (together,) = moves.move([self._route(kinds)], True, group, torch.cat(cells))
                moved = together.split_with_sizes([rows * heads for rows, heads in self._shapes])
            else:
                moved = moves.move([self._route(kind) for kind in kinds], True, group, *cells)
            tensors[-len(kinds) :] = [_from_cells(x, *shape) for x, shape in zip(moved, self._shapes)]
        return tensors[0], repeat_heads(tensors[1], self._repeats), repeat_heads(tensors[2], self._repeats)

    def collect(self, out: Tensor, group: Group) -> Tensor:
        """[batch, this rank's rows, its heads, dim] -> [batch, seq/P, heads, dim], with zeros in the pad rows."""
        if "q" in self._kinds:
            (cells,) = moves.move([self._route("q")], False, group, _to_cells(out))
            out = _from_cells(cells, self._real_len, self.plan.heads)
        return extend(out, self._shard_len, dim=1).contiguous()

    def _route(self, kinds: str) -> moves.Route:
        if kinds not in self._routes:
            self._routes[kinds] = moves.route(self.plan, self.rank, kinds, self.by_gather, self.device)
        return self._routes[kinds]


def _to_cells(x: Tensor) -> Tensor:
    batch, rows, heads, dim = x.shape
    return x.reshape(rows * heads, 1, dim) if batch == 1 else x.flatten(1, 2).transpose(0, 1)


def _from_cells(cells: Tensor, rows: int, heads: int) -> Tensor:
    _, batch, dim = cells.shape
    return (cells if batch == 1 else cells.transpose(0, 1)).view(batch, rows, heads, dim)

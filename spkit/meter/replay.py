"""A call's collectives by themselves: recorded once, and made again on blank tensors, so that they can be timed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count, groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from spkit.meter.collective import Collective
from spkit.meter.watch import Watch


@dataclass(frozen=True)
class _Blank:
    """In a tensor's place, so that a recording keeps no memory alive."""

    nth: int  # in its call
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Recording(Watch):
    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Collective] = []

    def around(self, collective: Collective) -> AbstractContextManager[None]:
        numbers = count()
        blanks = tree_map_only(
            Tensor, lambda x: _Blank(next(numbers), x.shape, x.dtype, x.device), collective.arguments
        )
        self._calls.append(replace(collective, arguments=blanks))
        return nullcontext()

    def unknown(self, reason: str) -> None:
        """The meter beside this is then incomplete, and nothing is replayed."""

    @property
    def is_empty(self) -> bool:
        return not self._calls

    @property
    def can_replay(self) -> bool:
        """Not a receive from any rank, and not a collective that torch_npu makes past torch's operators."""
        return all(call.peer is not None if _is_point_to_point(call) else call.operator for call in self._calls)

    def replay(self) -> Callable[[], None]:
        """The function that makes the calls again. Calls of one size share their tensors."""

        @cache
        def zeros(blank: _Blank, kind: str) -> Tensor:
            return torch.zeros(blank.shape, dtype=blank.dtype, device=blank.device)

        calls = [
            replace(call, arguments=tree_map_only(_Blank, partial(zeros, kind=call.kind), call.arguments))
            for call in self._calls
        ]
        return partial(_make, calls)


def _make(calls: list[Collective]) -> None:
    """Ranks may have started asynchronous calls in different orders, so such a call holds up only its own group.

    Sends and receives that follow one another go as one batch, since one alone may wait for the next for ever.
    """
    batches: list[Any] = []
    running: dict[Any, Any] = {}  # by group
    for (is_batch, group), run in groupby(calls, lambda call: (_is_point_to_point(call), call.group)):
        if is_batch:
            batches += dist.batch_isend_irecv(list(map(_as_operation, run)))
            continue
        for call in run:
            assert call.operator
            _wait(running.pop(group, None))
            running[group] = tree_leaves(call.operator(**call.arguments))[-1]
            if call.arguments.get("async_op") is False:
                _wait(running.pop(group))
    for work in (*running.values(), *batches):
        _wait(work)


def _wait(work: Any) -> None:
    if work is not None:
        work.wait()


def _is_point_to_point(call: Collective) -> bool:
    return call.kind in ("send", "recv")


def _as_operation(call: Collective) -> dist.P2POp:
    start = dist.isend if call.kind == "send" else dist.irecv
    tag = call.arguments.get("tag", 0)
    return dist.P2POp(start, call.inputs[0], group=call.group, tag=tag, group_peer=call.peer)

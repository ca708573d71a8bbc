"""Metered bytes: what a rank hands to torch.distributed for other ranks."""

from collections import Counter
from dataclasses import dataclass
from threading import get_ident
from typing import Any
from warnings import warn

import torch.distributed as dist

from spkit.layout.chips import dtype_name
from spkit.layout.display import bytes_text, count_text, html_table
from spkit.meter.watch import Collective, UnknownCollective, Watch
from spkit.ops.internals import collectives_by_group, collectives_entered


@dataclass(frozen=True)
class Call:
    kind: str
    dtype: str
    bytes_to: dict[int, int]  # by global rank

    @property
    def bytes_sent(self) -> int:
        return sum(self.bytes_to.values())


class Meter(Watch):
    """Counts what this rank sends within the block. It slows every operator, so time with it off.

    The backend numbers every call that reaches it. Numbers that the meter did not see are `calls_missed`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.calls_missed = 0
        self._at_start: dict[str, int] = {}  # each group's count of calls when the block began
        self._at_call: dict[int, int] = {}  # by thread, the count before the call that it is making
        self._seen: set[tuple[str, int]] = set()  # group and number

    def __enter__(self) -> "Meter":
        self._at_start = collectives_by_group()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self.calls_missed += sum(
            (name, number) not in self._seen
            for name, count in collectives_by_group().items()
            for number in range(self._at_start.get(name, 0), count)
        )
        if self.calls_missed and exception[0] is None:
            warn(self._caveat.strip(), RuntimeWarning, stacklevel=2)

    @property
    def complete(self) -> bool:
        """False where calls reached the backend unseen, so that the byte counts are too low."""
        return not self.calls_missed

    @property
    def _caveat(self) -> str:
        if self.complete:
            return ""
        return f" The meter's count is incomplete: {count_text(self.calls_missed, 'call')} reached the backend unseen."

    @property
    def bytes_sent(self) -> int:
        return sum(call.bytes_sent for call in self.calls)

    @property
    def bytes_to(self) -> dict[int, int]:
        """By global rank of the receiver: one row of the traffic matrix."""
        return dict(sum((Counter(call.bytes_to) for call in self.calls), Counter()))

    def before(self, collective: Collective) -> None:
        if any(x.is_sparse for x in collective.inputs):
            raise UnknownCollective("spkit cannot count a sparse tensor's bytes, which depend on the backend.")
        self._at_call[get_ident()] = collectives_entered(collective.group) or 0

    def after(self, collective: Collective) -> None:
        group, inputs = collective.group, collective.inputs
        # One call may take several numbers, as gloo's reduce-scatter of a list does.
        numbers = range(self._at_call.pop(get_ident()), collectives_entered(group) or 0)
        self._seen.update((group.group_name, number) for number in numbers)
        ranks = dist.get_process_group_ranks(group)
        sent = {ranks[peer]: n for peer, n in _addressed(collective).items() if n and peer != group.rank()}
        self.calls.append(Call(collective.kind, dtype_name(inputs[0].dtype) if inputs else "", sent))

    def __repr__(self) -> str:
        missed = "" if self.complete else f", incomplete: calls_missed={self.calls_missed}"
        return f"Meter(bytes_sent={self.bytes_sent}, calls={len(self.calls)}{missed})"

    def _repr_html_(self) -> str:
        return html_table(
            f"{bytes_text(self.bytes_sent)} sent in {len(self.calls)} calls.{self._caveat}",
            ("collective", "dtype", "bytes sent", "to ranks"),
            ((c.kind, c.dtype, f"{c.bytes_sent:,}", ", ".join(map(str, c.bytes_to))) for c in self.calls),
        )


def _addressed(collective: Collective) -> dict[int, int]:
    """Payload bytes by the receiver's rank in the group, by the convention in docs/measurement.md."""
    rank, size = collective.group.rank(), collective.group.size()
    arguments, pieces = collective.arguments, [x.nbytes for x in collective.inputs]
    total, everyone = sum(pieces), range(size)
    match collective.kind:
        case "all_gather":
            return dict.fromkeys(everyone, total)
        case "broadcast":
            return dict.fromkeys(everyone, total * (rank == arguments["root_rank"]))
        case "gather" | "reduce":
            return {arguments["root_rank"]: total}
        case "send":
            return {arguments["dst"]: total}
        case "recv" | "barrier":
            return {}
        case "all_reduce":
            mine = _even(2 * (size - 1) * total, size)[rank]
            return dict(zip((peer for peer in everyone if peer != rank), _even(mine, size - 1)))
    # What is left hands each rank a piece of its own: by split sizes, as a list, or in equal parts.
    if splits := arguments.get("input_split_sizes"):
        row_bytes = total // max(sum(splits), 1)
        return {peer: rows * row_bytes for peer, rows in enumerate(splits)}
    if "input_tensors" in arguments:
        return {peer: sum(pieces[peer::size]) for peer in everyone}
    return dict.fromkeys(everyone, total // size)


def _even(total: int, parts: int) -> list[int]:
    return [total // parts + (i < total % parts) for i in range(parts)]

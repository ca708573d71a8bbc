"""Metered bytes: what a rank hands to torch.distributed for other ranks."""

from collections import Counter
from dataclasses import dataclass

import torch.distributed as dist

from spkit.layout.chips import dtype_name
from spkit.layout.display import bytes_text, html_table
from spkit.meter.watch import Collective, Watch


@dataclass(frozen=True)
class Call:
    kind: str
    dtype: str
    bytes_to: dict[int, int]  # by global rank

    @property
    def bytes_sent(self) -> int:
        return sum(self.bytes_to.values())


class Meter(Watch):
    """Counts what this rank sends within the block. It slows every operator, so time with it off."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    @property
    def bytes_sent(self) -> int:
        return sum(call.bytes_sent for call in self.calls)

    @property
    def bytes_to(self) -> dict[int, int]:
        """By global rank of the receiver: one row of the traffic matrix."""
        return dict(sum((Counter(call.bytes_to) for call in self.calls), Counter()))

    def after(self, collective: Collective) -> None:
        group, inputs = collective.group, collective.inputs
        ranks = dist.get_process_group_ranks(group)
        sent = {ranks[peer]: n for peer, n in _addressed(collective).items() if n and peer != group.rank()}
        self.calls.append(Call(collective.kind, dtype_name(inputs[0].dtype) if inputs else "", sent))

    def __repr__(self) -> str:
        return f"Meter(bytes_sent={self.bytes_sent}, calls={len(self.calls)})"

    def _repr_html_(self) -> str:
        return html_table(
            f"{bytes_text(self.bytes_sent)} sent in {len(self.calls)} calls",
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

"""Whether a sweep's points fit in the memory of each host and card. One that cannot is refused before it starts."""

from collections.abc import Iterable, Sequence
from math import ceil
from typing import NamedTuple

import psutil

from spkit.errors import Unsupported
from spkit.lab.study import Memory, Method, Point
from spkit.meter.meter import ranks_text
from spkit.ranks.ranks import Ranks
from spkit.text.display import bytes_text, count_text

_WAY_OUT = "Use shorter lengths or more hosts. Notebook 02's planned_seq_lens and `spkit plan` predict without memory."


class Host(NamedTuple):
    ranks: Sequence[int]
    memory_bytes: int
    card_bytes: int | None  # of each rank's card. None for CPU ranks.


def this_machine(world_size: int) -> list[Host]:
    return [Host(range(world_size), psutil.virtual_memory().total, None)]


def hosts_of(ranks: Ranks) -> list[Host]:
    firsts = [ranks.hardware[members[0]] for members in ranks.servers]
    return [Host(members, its["memory_bytes"], its["card_bytes"]) for members, its in zip(ranks.servers, firsts)]


def require_fit(points: Iterable[tuple[Method | None, Point]], hosts: list[Host], token_bytes: int | None) -> None:
    """Without a method, it goes by what any would need. The error is about the longest point that does not fit."""
    for method, point in sorted(points, key=lambda pair: pair[1].seq_len, reverse=True):
        need = _of_inputs(point, token_bytes)
        if method and method.memory:
            try:
                need = method.memory(point)
            except Unsupported:  # it will not run
                continue
        members = method.members(point.world_size) if method else range(point.world_size)
        if shortfall := _shortfall(need, members, hosts):
            what = f"{point.batch * point.seq_len:,} tokens of {method.name if method else point.model.name}"
            raise ValueError(f"seq_lens: {what} on {count_text(len(members), 'rank')} {shortfall}. {_WAY_OUT}")


def _of_inputs(point: Point, token_bytes: int | None) -> Memory:
    if token_bytes:
        return Memory(point.batch * point.seq_len * token_bytes)
    width = min(point.model.hidden_size, sum(heads * dim for heads, dim in point.model.shapes))
    return Memory(point.batch * ceil(point.seq_len / point.world_size) * width * 4)


def _shortfall(need: Memory, members: range, hosts: list[Host]) -> str:
    """What each host that takes part would need, where any has too little."""
    is_short, on_hosts = False, []
    for host in hosts:
        if ranks := [rank for rank in host.ranks if rank in members]:
            in_all = len(ranks) * (need.host_bytes if host.card_bytes else sum(need))
            text = f"{bytes_text(in_all)} on the host of ranks {ranks_text(ranks)}"
            text += f", which has {bytes_text(host.memory_bytes)}"
            is_short |= in_all > host.memory_bytes
            if host.card_bytes:
                text += f", and {bytes_text(need.device_bytes)} on each of its cards of {bytes_text(host.card_bytes)}"
                is_short |= need.device_bytes > host.card_bytes
            on_hosts.append(text)
    return f"need at least {'; '.join(on_hosts)}" if is_short else ""

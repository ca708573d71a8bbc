"""Calls that a rank makes and its peers never answer.

If nothing waits for one, the step ends well. The call then meets the peers' next, and spoils or hangs that one.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from spkit.meter.meter import Call, Meter
from spkit.text.display import count_text

Meters = Mapping[int, Sequence[Meter]]  # by rank, those of each phase of one step


class Unanswered(NamedTuple):
    missing: int | None  # the rank that did not answer, unless any might have
    words: str


class _Way(NamedTuple):
    group: tuple[int, ...]
    source: int | None  # None for all, where the destination takes some message from any
    destination: int | None


def find_unanswered(meters: Meters) -> Unanswered | None:
    """None too where some calls went unseen."""
    if not all(meter.complete for its in meters.values() for meter in its):
        return None
    return next(chain(_new_groups(meters), _sends_and_receives(meters), _collectives(meters)), None)


def may_spoil_later_calls(meters: Meters) -> bool:
    """Of a step that was cut short, or that only some ranks took. An open collective shows in the backend's counts."""
    return any(chain(_new_groups(meters), _sends_and_receives(meters)))


def _new_groups(meters: Meters) -> Iterator[Unanswered]:
    """torch names a group by how many the rank has asked for."""
    ahead, behind = _most_and_fewest({rank: sum(meter.groups_made for meter in its) for rank, its in meters.items()})
    if ahead != behind:
        words = f"Rank {ahead} called new_group more often than rank {behind}. Each must call it, member or not."
        yield Unanswered(behind, words)


def _sends_and_receives(meters: Meters) -> Iterator[Unanswered]:
    everyones = _everyones(meters)
    take_from_any = {rank for rank, call, peer in everyones if call.kind == "recv" and peer is None}
    sends, receives = defaultdict(list), defaultdict(list)
    for rank, call, peer in everyones:
        if call.kind == "send":
            sends[_Way(call.group, None if peer in take_from_any else rank, peer)].append(call)
        elif call.kind == "recv":
            receives[_Way(call.group, None if rank in take_from_any else peer, rank)].append(call)
    for way in [*sends, *receives]:
        sent, received = sends[way], receives[way]
        source = "its peers" if way.source is None else f"rank {way.source}"
        counts = (
            f"Rank {way.destination} started {count_text(len(received), 'receive')} from {source}, "
            f"which started {count_text(len(sent), 'send')} to it."
        )
        if len(sent) > len(received):
            yield Unanswered(way.destination, f"{counts} {_where_last(sent)}")
        elif len(received) > len(sent):
            yield Unanswered(way.source, f"{counts} {_where_last(received)}")


def _collectives(meters: Meters) -> Iterator[Unanswered]:
    by_group: dict[tuple[int, ...], dict[int, list[Call]]] = {}
    for rank, call, _ in _everyones(meters):
        if call.kind not in ("send", "recv"):
            by_group.setdefault(call.group, {member: [] for member in call.group})[rank].append(call)
    for calls in by_group.values():
        ahead, behind = _most_and_fewest({rank: len(its) for rank, its in calls.items()})
        if ahead != behind:
            counts = f"Rank {ahead} started more collectives than rank {behind} in one group."
            yield Unanswered(behind, f"{counts} {_where_last(calls[ahead])}")


def _everyones(meters: Meters) -> list[tuple[int, Call, int | None]]:
    return [(rank, call, peer) for rank, its in meters.items() for meter in its for call, peer in meter.started]


def _most_and_fewest(counts: Mapping[int, int]) -> tuple[int, int]:
    """The same rank twice, where all counts are equal."""
    return max(counts, key=counts.__getitem__), min(counts, key=counts.__getitem__)


def _where_last(calls: list[Call]) -> str:
    """Counts do not tell which call is the one too many."""
    last = calls[-1]
    return (
        f"The last {last.kind} is at {last.file}:{last.line}." if last.file else f"A library made the last {last.kind}."
    )

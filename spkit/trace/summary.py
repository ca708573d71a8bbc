"""What the ranks' files say together: the totals, and the first call on which the ranks disagree.

A group's members must make the same calls in the same order, and so must the two ends of a send. Each such sequence is
a channel. The ranks' records are read side by side, so only calls that still wait for their peers are in memory.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

from spkit.meter.emulation import Refusal
from spkit.meter.meter import ByLine, Site
from spkit.trace import files
from spkit.trace.record import Record


class Summary:
    def __init__(self, folder: Path) -> None:
        self.start, paths, self.foreign, self.unnamed = files.files_of_run(folder)
        everyone = range(self.start.world_size)
        self.missing = [rank for rank in everyone if rank not in paths]
        self.by_line = ByLine()  # summed over ranks
        self.by_rank = {rank: ByLine() for rank in paths}
        self.traffic = [[0] * len(everyone) for _ in everyone]  # bytes [from][to]
        self.refusals: dict[Site, Refusal] = {}
        self.unseen: dict[str, set[int]] = defaultdict(set)  # the ranks, by what had no count
        self.last: dict[int, Record] = {}
        self.ends: dict[int, files.End | None] = dict.fromkeys(paths)
        self.cut: dict[int, int] = {}  # by rank, the line at which its file cannot be read
        self.unmatched = set(self.start.through)  # helpers that no call came through

        records = {rank: self._read(rank, path) for rank, path in paths.items()}
        self.disagreement = first_disagreement(records)
        for rest in records.values():
            deque(rest, maxlen=0)  # the totals also hold what came after a disagreement
        if self.disagreement and not self.disagreement.what:
            absent = {rank for rank, record in self.disagreement.meeting.calls.items() if not record}
            if absent <= self.cut.keys():  # they may have made the call
                self.disagreement = None

    def _read(self, rank: int, path: Path) -> Iterator[Record]:
        for key, body in files.read(path):
            if key == "end":
                self.ends[rank] = files.End(**body)
            elif key == "unseen":
                self.unseen[body].add(rank)
            elif key == "cut":
                self.cut[rank] = body
            elif key == "through":
                self.unmatched.discard(body)
            elif key == "call":
                self._add(rank, record := Record.from_json(body))
                yield record

    def _add(self, rank: int, record: Record) -> None:
        self.last[rank] = record
        self.by_line.add(record.call)
        self.by_rank[rank].add(record.call)
        for peer, sent in record.call.bytes_to.items():
            self.traffic[rank][peer] += sent
        if record.refusal:
            self.refusals[record.call.site] = record.refusal

    @property
    def ok(self) -> bool:
        has_failed = any(not end or end.status for end in self.ends.values())
        # A call that was not seen was not checked against the chip either.
        is_unchecked = self.missing or self.cut or (self.unseen and self.start.chip)
        return not (has_failed or is_unchecked or self.refusals or self.disagreement or self.unmatched)


class Channel(NamedTuple):
    group_name: str
    ranks: tuple[int, ...]  # for sends, from and to
    tag: int | None = None  # None for collectives


class Meeting(NamedTuple):
    channel: Channel
    number: int  # of the call in its channel, from 1
    calls: dict[int, Record | None]  # by rank


class Disagreement(NamedTuple):
    meeting: Meeting
    what: str  # kind, reduction, dtype, root, size or order. Empty where a rank never made the call.


def first_disagreement(records: dict[int, Iterator[Record]]) -> Disagreement | None:
    """Among the ranks that have records."""
    hear_anyone: set[int] = set()  # ranks that receive from any source, so that sends to them cannot be paired
    crossings: dict[tuple[object, ...], Meeting] = {}
    for meeting in _meetings(records, hear_anyone):
        if meeting.channel.tag is not None and meeting.channel.ranks[1] in hear_anyone:
            continue
        calls = {rank: record for rank, record in meeting.calls.items() if record}
        if len(calls) < len(meeting.calls):
            return Disagreement(meeting, "")
        if what := _difference(calls):
            return Disagreement(meeting, what)
        # Ranks may well call from different lines. But two that swap places mix up their tensors without an error.
        first = next(iter(calls.values()))
        for rank, other in calls.items():
            here, there = (first.call.file, first.call.line), (other.call.file, other.call.line)
            if here != there and first.peer is None and first.call.kind != "barrier":
                if earlier := crossings.get((meeting.channel, rank, there, here)):
                    return Disagreement(earlier, "order")
                crossings.setdefault((meeting.channel, rank, here, there), meeting)
    return None


def _meetings(records: dict[int, Iterator[Record]], hear_anyone: set[int]) -> Iterator[Meeting]:
    """Each channel's calls, side by side. Last come those that some rank never made, the earliest first."""
    waiting: dict[Channel, dict[int, deque[tuple[int, Record]]]] = {}  # each with its place in its rank's file
    met: Counter[Channel] = Counter()
    backlog = dict.fromkeys(records, 0)
    unread = {rank: enumerate(calls) for rank, calls in records.items()}

    def meet(channel: Channel) -> Meeting:
        met[channel] += 1
        calls = {rank: queue.popleft()[1] if queue else None for rank, queue in waiting[channel].items()}
        for rank in calls:
            backlog[rank] -= 1
        return Meeting(channel, met[channel], calls)

    while unread:
        rank = min(unread, key=backlog.__getitem__)
        if not (entry := next(unread[rank], None)):
            del unread[rank]
        elif channel := _channel(rank, entry[1]):
            if channel not in waiting:
                waiting[channel] = {member: deque() for member in channel.ranks if member in records}
            waiting[channel][rank].append(entry)
            backlog[rank] += 1
            if all(waiting[channel].values()):
                yield meet(channel)
        else:
            hear_anyone.add(rank)

    places = {channel: [queue[0][0] for queue in queues.values() if queue] for channel, queues in waiting.items()}
    yield from map(meet, sorted(filter(places.get, places), key=lambda channel: min(places[channel])))


def _channel(rank: int, record: Record) -> Channel | None:
    if record.call.kind not in ("send", "recv"):
        return Channel(record.group_name, record.call.group)
    if record.peer is None:
        return None
    ends = (rank, record.peer) if record.call.kind == "send" else (record.peer, rank)
    return Channel(record.group_name, ends, record.tag)


def _difference(calls: dict[int, Record]) -> str:
    first, *others = (_terms(record) for record in calls.values())
    for name, value in first.items():
        if any(other[name] != value for other in others):
            return name
    if first["kind"] == "all_to_all":
        for sender, receiver in permutations(calls, 2):
            if calls[sender].call.bytes_to.get(receiver, 0) != calls[receiver].bytes_from[sender]:
                return "size"
    return ""


def _terms(record: Record) -> dict[str, object]:
    call = record.call
    kind, root = ("send", None) if call.kind in ("send", "recv") else (call.kind, record.peer)
    return {"kind": kind, "reduction": call.op, "dtype": call.dtype, "root": root, "size": record.nbytes}

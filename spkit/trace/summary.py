"""What the ranks' files say together."""

from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path

from spkit.ascend.refusals import Refusal
from spkit.meter.calls import ByLine, Site
from spkit.trace import files
from spkit.trace.agreement import first_disagreement
from spkit.trace.record import Record


class Summary:
    def __init__(self, folder: Path) -> None:
        self.start, paths = files.read_start(folder), files.paths_of_run(folder)
        everyone = range(self.start.world_size)
        self.missing = [rank for rank in everyone if rank not in paths]
        self.by_line = ByLine()  # summed over ranks
        self.by_rank = {rank: ByLine() for rank in paths}
        self.traffic = [[0] * len(everyone) for _ in everyone]  # bytes [from][to]
        self.refusals: dict[Site, Refusal] = {}
        self.unseen: dict[str, set[int]] = defaultdict(set)  # the ranks, by what had no count
        self.last: dict[int, Record] = {}
        self.ends: dict[int, files.End | None] = dict.fromkeys(paths)

        records = {rank: self._read(rank, path) for rank, path in paths.items()}
        self.disagreement = first_disagreement(records)
        for rest in records.values():
            deque(rest, maxlen=0)  # the totals also hold what came after a disagreement

    def _read(self, rank: int, path: Path) -> Iterator[Record]:
        for key, body in files.read(path):
            if key == "end":
                self.ends[rank] = files.End(**body)
            elif key == "unseen":
                self.unseen[body].add(rank)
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
        is_unchecked = self.missing or (self.unseen and self.start.chip)
        return not (has_failed or is_unchecked or self.refusals or self.disagreement)

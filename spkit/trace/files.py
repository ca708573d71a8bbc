"""A rank's file: one JSON object a line, written as things happen, so that it outlives a hang or a kill.

Each line has one key. `start` comes first, and `end` last. Between them are `run`, a name that the ranks share, before
any call; `call`; `unseen` for what has no count; and `through` for a helper that was met. Format 1 had no `run` and no
`through`.
"""

import json
import os
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

FORMAT_VERSION = 2
_LONGEST_END = 256  # bytes


class Start(NamedTuple):
    format_version: int
    script: str
    world_size: int
    chip: str  # its title, or empty
    time: float  # by its own node's clock
    through: Sequence[str] = ()


class End(NamedTuple):
    status: int  # as subprocess gives it: below 0 for a signal
    was_told_to_stop: bool = False


def path_of(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.jsonl"


def begin(path: Path, script: str, world_size: int, chip: str, through: Sequence[str] = ()) -> None:
    path.write_bytes(b"")
    append(path, "start", Start(FORMAT_VERSION, script, world_size, chip, time.time(), through)._asdict())


def append(path: Path, key: str, body: Any) -> None:
    with path.open("ab") as file:  # without a buffer, a full disk would shorten the line and raise nothing
        file.write(json.dumps({key: body}, separators=(",", ":")).encode() + b"\n")


def read(path: Path) -> Iterator[tuple[str, Any]]:
    """A line that a kill or a full disk has cut short ends the file, as the key `cut` with its number."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                try:
                    ((key, body),) = json.loads(line).items()
                except (ValueError, AttributeError):
                    yield "cut", number
                    return
                yield key, body


def read_start(path: Path) -> Start | None:
    body = dict(islice(read(path), 1)).get("start")
    if not isinstance(body, dict) or body.get("format_version") not in (1, FORMAT_VERSION):
        return None
    return Start(**body)


def read_run(path: Path) -> str:
    """Empty in format 1, and where the script ended before the ranks had met."""
    for key, body in read(path):
        if key in ("run", "call"):
            return body if key == "run" else ""
    return ""


class RunFiles(NamedTuple):
    start: Start  # rank 0's
    paths: dict[int, Path]  # by rank
    foreign: list[int]  # ranks whose file is of another run
    unnamed: list[int]  # ranks whose file names no run, and is taken to be of this one


def files_of_run(folder: Path) -> RunFiles:
    """The run is that of rank 0."""
    if not (first := path_of(folder, 0)).is_file():
        raise ValueError(
            f"{folder} has no {first.name}. Pass a script to run, or the --out folder of an earlier trace."
        )
    if not (start := read_start(first)):
        raise ValueError(f"{first} does not start as a file of `spkit trace` does, in this release or an earlier one.")
    found, run = RunFiles(start, {}, [], []), ""
    for rank in range(start.world_size):
        if (path := path_of(folder, rank)).is_file() and (own_start := read_start(path)):
            own_run = read_run(path)
            run = run or own_run
            is_alike = (own_start.format_version, own_start.world_size) == (start.format_version, start.world_size)
            if not is_alike or own_run not in (run, ""):
                found.foreign.append(rank)
                continue
            found.paths[rank] = path
            if not own_run:
                found.unnamed.append(rank)
    return found


def has_ended(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _LONGEST_END, 0))
        return b'{"end":' in file.read()

"""A rank's file: one JSON object a line, written as things happen, so that it outlives a hang or a kill.

Each line has one key. `start` comes first, and `end` last. Between them are `call`, and `unseen` for what has no count.
"""

import json
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

FORMAT_VERSION = 1
_LONGEST_END = 256  # bytes
_STAGGER_S = 2  # by which another rank may start before rank 0


class Start(NamedTuple):
    format_version: int
    script: str
    world_size: int
    chip: str  # its title, or empty
    time: float  # by the file system's clock


class End(NamedTuple):
    status: int  # as subprocess gives it: below 0 for a signal
    was_told_to_stop: bool = False


def path_of(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.jsonl"


def begin(path: Path, script: str, world_size: int, chip: str) -> None:
    path.write_bytes(b"")
    append(path, "start", Start(FORMAT_VERSION, script, world_size, chip, path.stat().st_mtime)._asdict())


def append(path: Path, key: str, body: Any) -> None:
    with path.open("ab", buffering=0) as file:
        file.write(json.dumps({key: body}, separators=(",", ":")).encode() + b"\n")


def read(path: Path) -> Iterator[tuple[str, Any]]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.strip() and line.endswith(b"\n"):  # or the writer was killed in the middle of it
                try:
                    ((key, body),) = json.loads(line).items()
                except (ValueError, AttributeError):
                    raise ValueError(f"{path}, line {number}: this is not a record of `spkit trace`.") from None
                yield key, body


def read_start(folder: Path) -> Start:
    first = path_of(folder, 0)
    if not first.is_file():
        raise ValueError(
            f"{folder} has no {first.name}. Pass a script to run, or the --out folder of an earlier trace."
        )
    body = dict(islice(read(first), 1)).get("start", {})
    if body.get("format_version") != FORMAT_VERSION:
        raise ValueError(f"{first} is not from this release of `spkit trace`.")
    return Start(**body)


def paths_of_run(folder: Path) -> dict[int, Path]:
    """By rank. A file that is older than rank 0's start was left by an earlier run."""
    start = read_start(folder)
    paths = {rank: path_of(folder, rank) for rank in range(start.world_size)}
    return {rank: path for rank, path in paths.items() if not rank or _written_since(path, start.time - _STAGGER_S)}


def _written_since(path: Path, time: float) -> bool:
    return path.is_file() and path.stat().st_mtime >= time


def has_ended(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _LONGEST_END, 0))
        return b'{"end":' in file.read()

"""A notebook's results on disk: each row as soon as it is measured, and never mixed with another run's."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from spkit.lab.columns import COLUMNS, OwnColumns, key_of, plain_cell
from spkit.lab.results import FIGURE_DATA, FORMAT_VERSION, csv_line, read_description, read_rows
from spkit.lab.study import Row

Key = tuple[tuple[str, str], ...]

_locks: dict[Path, FileLock] = {}  # by path, so that rerunning a cell takes over from the cell's last run


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"Cannot write results to {folder}: {error.strerror or error}. Rows that were saved are intact. Free some "
            "space and run again with the same out_dir, or choose another."
        ) from error


def lock(path: Path) -> FileLock:
    """Hold `path` until `unlock`, or until this process ends. Its folder is made if need be."""
    unlock(path)
    held = FileLock(path.resolve(), blocking=False, thread_local=False)
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    try:
        held.acquire()
    except Timeout:
        raise ValueError(f"Another run is writing to {path.parent}. Wait for it, or choose another folder.") from None
    except (OSError, NotImplementedError):  # some network file systems have no locks
        pass
    _locks[path.resolve()] = held
    return held


def unlock(path: Path) -> None:
    if held := _locks.pop(path.resolve(), None):
        held.release()


def new_folder(name: str) -> Path:
    with writing(Path("runs")):
        Path("runs").mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{datetime.now():%Y%m%d-%H%M%S}-{name}-", dir="runs"))
        folder.chmod(Path("runs").stat().st_mode)
    return folder


def _as_stored(row: Row) -> Row:
    return {plain_cell(str(name)): plain_cell(value) for name, value in row.items()}


def stored_key(row: Row) -> Key:
    return key_of(_as_stored(row))


def _identity(description: dict[str, Any]) -> dict[str, Any]:
    """All that must be the same for rows to share a folder."""
    fingerprint = description.get("code", {}).get("fingerprint")
    code = {"spkit version": description["versions"]["spkit"], "the fingerprint of spkit's source": fingerprint}
    return code | description["settings"]


class Store:
    """`<name>.csv` and `<name>.json` in a folder. `description` holds the settings and versions."""

    def __init__(self, folder: Path, name: str, description: dict[str, Any], overwrite: bool) -> None:
        self.folder = folder
        self.csv, self.json = folder / f"{name}.csv", folder / f"{name}.json"
        self._lock = folder / f".{name}.lock"
        self.description = {"format_version": FORMAT_VERSION, **description}
        self.rows: dict[Key, Row] = {}
        self._open(overwrite)
        self.describe(verdict=None)

    def _open(self, overwrite: bool = False) -> None:
        self._held = lock(self._lock)
        try:
            if overwrite:
                self._remove_figures()
            rows = read_rows(self.csv) if self.csv.exists() and not overwrite else []
            if rows:
                self._require_same_run()
        except ValueError:
            self.release()
            raise
        self.rows = {key_of(row): row for row in rows}
        self._rewrite()

    def reopen(self) -> None:
        """Get ready to write. Since a release, another run may have been here."""
        if not self._held.is_locked:
            self._open()

    def release(self) -> None:
        unlock(self._lock)

    def _require_same_run(self) -> None:
        way_out = "Choose another out_dir, or set overwrite to replace them."
        if not self.json.exists():
            raise ValueError(f"{self.csv} holds results, but {self.json.name}, with their settings, is gone. {way_out}")
        stored = read_description(self.json)
        before, now = _identity(stored), _identity(self.description)
        changes = [
            f"{k} was {before.get(k)} and is now {now.get(k)}" for k in before | now if before.get(k) != now.get(k)
        ]
        if changes:
            raise ValueError(f"{self.folder} holds results of another run: {'; '.join(changes)}. {way_out}")
        versions = stored["versions"]
        for name, version in self.description["versions"].items():  # rows may now come from two releases of torch
            if not versions.setdefault(name, version).endswith(version):
                versions[name] += f", then {version}"
        self.description = stored

    def _remove_figures(self) -> None:
        with suppress(OSError, ValueError):
            for name in read_description(self.json).get("figures", {}):
                for suffix in (".png", ".pdf", FIGURE_DATA):
                    (self.folder / (Path(name).name + suffix)).unlink(missing_ok=True)

    def describe(self, **entries: Any) -> None:
        self.description |= entries
        self._replace(self.json, json.dumps(self.description, indent=1, ensure_ascii=False) + "\n")

    def append(self, row: Row) -> None:
        row = _as_stored(row)
        self._own_columns.add(row)
        if self._own_columns.kinds != self._own:
            self._rewrite(row)
        with writing(self.folder), open(self.csv, "ab", buffering=0) as file:
            size, rest = file.tell(), csv_line(row, [*self._own, *COLUMNS]).encode(errors="replace")
            try:
                while rest:
                    rest = rest[file.write(rest) :]
                os.fsync(file.fileno())
            except OSError:
                file.truncate(size)
                raise
        self.rows[key_of(row)] = row

    def drop(self, keys: Iterable[Key]) -> None:
        self.reopen()
        if unwanted := self.rows.keys() & set(keys):
            self.rows = {key: row for key, row in self.rows.items() if key not in unwanted}
            self.description["verdict"] = None
            self._rewrite()

    def _rewrite(self, *coming: Row) -> None:
        """With a column for all that the rows hold, and that those to come will."""
        self._own_columns = OwnColumns([*self.rows.values(), *coming])
        self._own = self._own_columns.kinds  # as the file has them
        names = [*self._own, *COLUMNS]
        rows = [{name: name for name in names}, *self.rows.values()]
        # The rows go first, so that no kill leaves old ones under new settings.
        self._replace(self.csv, "".join(csv_line(row, names) for row in rows))
        self.describe(columns={name: kind.__name__ for name, kind in self._own.items()})

    def _replace(self, path: Path, text: str) -> None:
        scratch = path.with_name(f".{path.name}.new")
        with writing(self.folder):
            with open(scratch, "w", encoding="utf-8", errors="replace") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(path)

"""`spkit trace`: on each rank, a light parent that runs the script in a child and so outlives whatever ends it."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from math import inf
from pathlib import Path

from spkit.layout.chips import find_chip
from spkit.trace import files

_GRACE_S = 5  # after a signal, for the script to end, and then again for the other ranks. torchrun allows 30 in all.


def trace(script: Path, arguments: list[str], chip: str | None, out: Path | None, through: list[str]) -> int:
    if script.is_dir():
        if chip or out or through or arguments:
            raise ValueError(f"{script} is a folder, so its records are only read again. Pass nothing else with it.")
        return _report(script)
    if not script.is_file():
        raise ValueError(f"There is no script {script}.")
    title = find_chip(chip).title if chip else ""
    rank, folder = int(os.environ.get("RANK", 0)), (out or Path("runs/trace")).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    path = files.path_of(folder, rank)
    files.begin(path, script.name, int(os.environ.get("WORLD_SIZE", 1)), title, through)

    patience = _Patience()
    recorder = [sys.executable, "-m", "spkit.trace.record", str(os.getpid()), str(path), chip or ""]
    with subprocess.Popen([*recorder, str(script), *arguments]) as child:
        patience.wait(lambda: child.poll() is not None)
        child.kill()  # a rank that waits in a collective does not hear an interrupt
    files.append(path, "end", files.End(child.returncode, patience.is_short)._asdict())
    if rank:  # a finding is for rank 0 to tell: an exit status here would have torchrun end it too soon
        return int(child.returncode != 0)

    patience = _Patience(is_short=patience.is_short or child.returncode != 0)
    patience.wait(lambda: all(map(files.has_ended, files.files_of_run(folder).paths.values())))
    return _report(folder)


class _Patience:
    """Endless, until this process is told to stop. torchrun tells its whole process group, and so the script too."""

    def __init__(self, is_short: bool = False) -> None:
        self._deadline = time.monotonic() + _GRACE_S if is_short else inf
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._shorten)

    def _shorten(self, *signal_and_frame: object) -> None:
        self._deadline = min(self._deadline, time.monotonic() + _GRACE_S)

    @property
    def is_short(self) -> bool:
        return self._deadline < inf

    def wait(self, done: Callable[[], bool]) -> None:
        while not done() and time.monotonic() < self._deadline:
            time.sleep(0.05)


def _report(folder: Path) -> int:
    # These bring torch and matplotlib, which only rank 0 needs.
    from spkit.plots.grids import rank_to_rank
    from spkit.trace.report import paragraphs, write_csv
    from spkit.trace.summary import Summary

    summary = Summary(folder)
    print("", *paragraphs(summary, folder), "", sep="\n\n", end="", flush=True)  # first, since the disk may be full
    write_csv(summary, folder / "calls.csv")
    title = f"Who sends what to whom in {summary.start.script} (metered)"
    rank_to_rank(summary.traffic, title, summary.missing).savefig(folder / "traffic.png", dpi=150)
    print(f"Saved calls.csv and traffic.png in {folder}.", flush=True)
    return int(not summary.ok)

"""The parent of local ranks: `python -m spkit.ranks.fork_server FOLDER DEVICE MODULE...`.

It starts and kills ranks on orders from standard input, and reports their exits on standard output. When the
kernel ends, however it does, this kills them all and removes its folder.

CPU ranks are forked, so the modules are imported once and a restart takes a fraction of a second. A process that may
touch an accelerator must not be a fork, so those ranks start afresh.
"""

import gc
import json
import os
import select
import shutil
import signal
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from spkit.errors import explaining_missing_cann


def main(folder: Path, device: str, modules: list[str]) -> None:
    kernel, reports = os.getppid(), os.dup(1)
    os.dup2(2, 1)  # whatever an import prints goes to the log
    children: dict[int, int] = {}
    try:
        gc.disable()  # imports make a million objects that all stay
        with explaining_missing_cann():
            import torch
        on_cpu = device == "cpu" or (device == "auto" and not torch.version.cuda and not find_spec("torch_npu"))
        if on_cpu:
            for name in modules:
                import_module(name)
        gc.freeze()  # and no rank need look through them, which would copy their pages
        gc.enable()
        with open(0, "rb", buffering=0) as orders:
            while os.getppid() == kernel:
                if select.select([orders], [], [], 0.05)[0]:
                    if not (line := orders.readline()) or (order := json.loads(line))["ranks"] is None:
                        return
                    _kill(children)
                    for rank, environment in enumerate(order["ranks"]):
                        children[_spawn(folder / f"rank{rank}.log", environment, on_cpu, reports)] = rank
                while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    with suppress(OSError):
                        os.killpg(ended[0], signal.SIGKILL)  # whatever it had started
                    report = [order["token"], children.pop(ended[0]), os.waitstatus_to_exitcode(ended[1])]
                    os.write(reports, json.dumps(report).encode() + b"\n")
    finally:
        _kill(children)
        shutil.rmtree(folder, ignore_errors=True)


def _spawn(log: Path, environment: dict[str, str], on_cpu: bool, reports: int) -> int:
    if pid := os.fork():
        with suppress(OSError):  # the child does the same, and either may be first
            os.setpgid(pid, pid)
        return pid
    os.setpgid(0, 0)
    os.close(reports)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(1, 2)
    os.environ.update(environment)
    if not on_cpu:
        os.execv(sys.executable, [sys.executable, "-c", "from spkit.ranks.worker import main; main(None)"])
    _work()


def _work() -> NoReturn:
    try:
        import_module("torch").seed()  # or every fork would draw the same numbers
        import_module("numpy.random").seed()
        import_module("spkit.ranks.worker").main(None)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _kill(children: dict[int, int]) -> None:
    for pid in children:
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    while children:
        os.waitpid(children.popitem()[0], 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
    os._exit(0)  # to unload torch would keep the kernel waiting

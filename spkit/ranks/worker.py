"""The loop that a rank runs, started locally or by torchrun. RANK, LOCAL_RANK and WORLD_SIZE say which rank it is."""

import faulthandler
import io
import os
import pickle
import queue
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from typing import Any, NoReturn

import psutil
import torch.distributed as dist

import spkit.compat  # noqa: F401  It registers torch.ops.spkit, which a cell's function may name
from spkit.cpu_kernels.supply import supplied, supply
from spkit.meter import wire
from spkit.meter.internals import collectives_by_group
from spkit.meter.stacks import main_threads_stack
from spkit.ops.groups import load_dynamo
from spkit.ranks import devices
from spkit.ranks.blame import State
from spkit.ranks.link import Link, WrongKey, dumps, join_timeout_s, read_address, read_key, silence_timeout_s, versions
from spkit.ranks.own_files import import_from, own_file

_modules_seen: set[str] = set()


def serve_cluster() -> int:
    """`spkit worker`"""
    main(silence_timeout_s())
    return 0


def main(silence_s: float | None) -> None:
    """Serve drivers until one says stop."""
    if missing := [name for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE") if name not in os.environ]:
        raise ValueError(
            f"{missing[0]} is not set. Start workers with `torchrun ... -m spkit worker` (docs/cluster.md)."
        )
    faulthandler.enable()
    load_dynamo()
    address, key = read_address(os.environ.get("SPKIT_ADDRESS")), read_key(os.environ.get("SPKIT_KEY_FILE"))
    while _serve(_connect(address, key, silence_s)) == "detach":
        if supplied:  # the next driver may not want substitutes, and libraries hold on to those that they imported
            _restart()


def _connect(address: tuple[str, int], key: bytes, silence_s: float | None) -> Link:
    deadline = time.monotonic() + join_timeout_s()
    while True:
        try:
            link = Link(socket.create_connection(address, timeout=5), key, driver=False, silence_s=silence_s)
            hello = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
            link.send("hello", {**hello, "host": socket.gethostname(), "versions": versions()})
            return link
        except WrongKey as error:
            raise ValueError(str(error)) from None
        except OSError as error:
            if time.monotonic() > deadline:
                raise ValueError(
                    f"No notebook answered at {address[0]}:{address[1]} in {join_timeout_s():g} s ({error}). "
                    "Check SPKIT_ADDRESS, or raise SPKIT_JOIN_TIMEOUT."
                ) from None
            time.sleep(0.2)


def _serve(link: Link) -> str:
    wire.ignored = {link.socket.fileno()}
    orders: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(link, orders), daemon=True).start()
    while (order := orders.get())[0] not in ("stop", "detach"):
        try:
            with redirect_stdout(_Forward(link, "stdout")), redirect_stderr(_Forward(link, "stderr")):
                reply: tuple[str, Any] = "result", dumps(_ORDERS[order[0]](*order[1]))
        except BaseException as error:  # sys.exit in a cell's function is that call's failure, not the worker's
            details = getattr(error, "spkit_details", None)
            reply = "error", (type(error).__name__, str(error), traceback.format_exc(), details)
        if files := list(_new_own_modules()):
            link.send("imported", files)
        link.send(*reply)
    link.close()
    devices.leave()
    return order[0]


def _start(
    device: str, world_size: int, store_file: str | None, token: str, cpu_kernels: bool, path: list[str]
) -> dict[str, Any]:
    rank = int(os.environ["RANK"])
    description = devices.bind(device, int(os.environ["LOCAL_RANK"]))
    if cpu_kernels:
        sys.path.extend(entry for entry in path if entry not in sys.path)  # a real package may be only there
        description["substitutes"] = supply()
    if store_file:
        store: dist.Store = dist.FileStore(store_file, -1)
    else:  # torchrun's store outlives restarts, so each start takes keys of its own
        store = dist.PrefixStore(token, next(dist.rendezvous("env://"))[0])
    devices.join(description["device"], store, rank, world_size)
    return description


def _call(path: list[str], files: dict[str, str], payload: bytes) -> Any:
    import_from(files)
    sys.path.extend(entry for entry in path if entry not in sys.path)
    function, args, kwargs = pickle.loads(payload)
    return function(*args, **kwargs)


_ORDERS: dict[str, Callable[..., Any]] = {"start": _start, "call": _call, "round trip": devices.round_trip}


def _new_own_modules() -> Iterator[str]:
    """The files of the user's own modules, which may be edited, that were imported since the last look."""
    if len(sys.modules) == len(_modules_seen):
        return
    names = set(sys.modules)
    new = names - _modules_seen
    _modules_seen.clear()  # of those that have been removed too, or the counts would never be equal again
    _modules_seen.update(names)
    yield from filter(None, map(own_file, new))


def _listen(link: Link, orders: "queue.SimpleQueue[tuple[str, Any]]") -> None:
    """Answers the driver even while the main thread is stuck."""
    entered_before: dict[str, int] = {}  # the latest call. Earlier sends may have left the ranks' counts unequal.
    try:
        while True:
            kind, body = link.receive()
            if kind == "call":
                entered_before = collectives_by_group()
            if kind == "probe":
                link.send("state", _state(entered_before))
            elif kind == "cpu time":
                link.send("cpu time", _cpu_seconds())
            elif kind == "restart":
                _restart()
            elif kind == "refused":
                _quit(body)
            else:
                orders.put((kind, body))
                if kind in ("stop", "detach"):
                    return
    except OSError as error:
        _quit(f"Lost the notebook ({error}).")


def _restart() -> NoReturn:
    """The only way out of a collective. The process id stays, so torchrun never knows."""
    # The backend's sockets must go with the exec. Closing them before it would abort the backend's threads.
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2}:
        with suppress(OSError):
            os.set_inheritable(descriptor, False)
    os.execv(sys.executable, sys.orig_argv)


def _quit(reason: str) -> NoReturn:
    os.write(2, f"spkit worker, rank {os.environ['RANK']}: {reason}\n".encode())
    os._exit(1)


def _state(entered_before: dict[str, int]) -> State:
    frames = traceback.StackSummary.extract(reversed(main_threads_stack()))
    # There is none where the main thread has just left a generator, whose frame then leads nowhere.
    last_own = max((i for i, frame in enumerate(frames) if frame.filename == __file__), default=0)
    entered = {group: count - entered_before.get(group, 0) for group, count in collectives_by_group().items()}
    return State(entered, "".join(traceback.format_list(frames[last_own:])))


def _cpu_seconds() -> float:
    """Of this process and of those that it has started, such as a compiler."""
    total = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


class _Forward(io.TextIOBase):
    """Sends what a rank prints to the notebook."""

    def __init__(self, link: Link, stream: str) -> None:
        self._link, self._stream = link, stream

    def write(self, text: str) -> int:
        with suppress(OSError):  # a logger may hold on to this after the driver has gone
            self._link.send(self._stream, text)
        return len(text)

    def fileno(self) -> int:
        return 1 if self._stream == "stdout" else 2

    def close(self) -> None:
        pass

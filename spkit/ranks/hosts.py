"""Where ranks come from: started on this machine, or started by torchrun on a cluster."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from spkit.errors import MAX_LOCAL_RANKS
from spkit.ranks.link import Link, read_address, read_key, silence_timeout_s


def on_cluster() -> bool:
    return bool(os.environ.get("SPKIT_ADDRESS"))


def require_local_limit(world_size: int) -> None:
    if world_size > MAX_LOCAL_RANKS:
        raise ValueError(
            f"world_size is {world_size}, past the limit of {MAX_LOCAL_RANKS} ranks on one machine. "
            "Use a cluster (docs/cluster.md), or `spkit plan`, which needs no ranks."
        )


class Local:
    """Subprocesses, a file store, and nothing listening beyond loopback."""

    address = ("127.0.0.1", 0)
    preloaded = ("spkit.ranks.worker", "torch._dynamo", "pandas")  # or each new rank would load them, on the clock
    silence_s = None  # the fork server knows whether a process lives, and a busy machine must not pass for a dead one

    def __init__(self, world_size: int, device: str) -> None:
        require_local_limit(world_size)
        self.world_size, self.device, self.key = world_size, device, secrets.token_hex(32).encode()
        self._fork_server: subprocess.Popen[bytes] | None = None
        self._token = ""
        self._on_exit: Callable[[int, str], None] = lambda rank, how: None

    def launch(self, port: int, token: str, on_exit: Callable[[int, str], None]) -> str | None:
        """Start the ranks, and return the file through which they find each other."""
        self._token, self._on_exit = token, on_exit
        if not self._fork_server or self._fork_server.poll() is not None:
            self._start_fork_server()
        shared = {"WORLD_SIZE": str(self.world_size), "LOCAL_WORLD_SIZE": str(self.world_size)}
        shared |= {"SPKIT_ADDRESS": f"127.0.0.1:{port}", "SPKIT_KEY_FILE": str(self._folder / "key")}
        self._order([{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(self.world_size)])
        return str(self._folder / f"store-{token}")

    def _start_fork_server(self) -> None:
        self._folder, self._log_read = Path(tempfile.mkdtemp(prefix="spkit-")), [0] * self.world_size
        (self._folder / "key").touch(0o600)
        (self._folder / "key").write_bytes(self.key)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        threads, loopback = str(max(1, cores // self.world_size)), "lo0" if sys.platform == "darwin" else "lo"
        environment = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, "PYTHONUNBUFFERED": "1"}
        environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        log = tempfile.TemporaryFile()  # noqa: SIM115  (`follow` closes it)
        self._fork_server = subprocess.Popen(
            [sys.executable, "-m", "spkit.ranks.fork_server", str(self._folder), self.device, *self.preloaded],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env={**os.environ, **environment},
            start_new_session=True,  # Jupyter interrupts the kernel's whole process group
        )

        def follow(server: subprocess.Popen[bytes]) -> None:
            assert server.stdout
            with log, server.stdout:
                for token, rank, code in map(json.loads, server.stdout):
                    if token == self._token:
                        self._on_exit(rank, describe_exit(code))
                log.seek(0)
                self._on_exit(0, f"lost the process that starts it:\n{log.read().decode(errors='replace')[-2000:]}")

        threading.Thread(target=follow, args=(self._fork_server,), daemon=True).start()

    def _order(self, ranks: list[dict[str, str]] | None) -> None:
        assert self._fork_server and self._fork_server.stdin
        with suppress(OSError):  # a fork server that has died is reported by its follower
            os.write(
                self._fork_server.stdin.fileno(), json.dumps({"token": self._token, "ranks": ranks}).encode() + b"\n"
            )

    def new_output(self, rank: int) -> str:
        """What the rank has written below Python, as C++ code and subprocesses do, since the last look."""
        try:
            with open(self._folder / f"rank{rank}.log", "rb") as log:
                log.seek(self._log_read[rank])
                data = log.read()
        except OSError:
            return ""
        self._log_read[rank] += len(data)
        return data.decode(errors="replace")

    def abandon(self, links: Iterable[Link]) -> None:
        self._token = ""
        self._order([])

    def close(self, links: Iterable[Link], keep_workers: bool) -> None:
        if self._fork_server and self._fork_server.stdin:
            self._order(None)  # in words, since a fork of the kernel may hold the pipe open
            self._fork_server.stdin.close()
            self._fork_server.wait()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"


class Cluster:
    """Workers that torchrun started, which connect to SPKIT_ADDRESS."""

    def __init__(self) -> None:
        self.address = read_address(os.environ.get("SPKIT_ADDRESS"))
        self.key = read_key(os.environ.get("SPKIT_KEY_FILE"))
        self.silence_s = silence_timeout_s()

    def launch(self, port: int, token: str, on_exit: Callable[[int, str], None]) -> str | None:
        return None

    def new_output(self, rank: int) -> str:
        return ""  # it is in torchrun's log

    def abandon(self, links: Iterable[Link]) -> None:
        tell(links, "restart")

    def close(self, links: Iterable[Link], keep_workers: bool) -> None:
        tell(links, "detach" if keep_workers or os.environ.get("SPKIT_KEEP_WORKERS") == "1" else "stop")


def tell(links: Iterable[Link], kind: str, body: object = None) -> None:
    for link in links:
        with suppress(OSError):  # whoever reads the link reports that it has gone
            link.send(kind, body)


def listen(address: tuple[str, int]) -> socket.socket:
    try:
        return socket.create_server(
            address, family=socket.AF_INET6 if ":" in address[0] else socket.AF_INET, backlog=1024
        )
    except OSError as error:
        raise ValueError(
            f"Cannot listen for ranks at {address[0]}:{address[1]} ({error.strerror}). SPKIT_ADDRESS must be an "
            "address of this machine, and only one Ranks at a time can use it."
        ) from None

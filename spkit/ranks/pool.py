"""The driver's side of the links. Threads turn what happens into events, and the caller's thread acts on them."""

import os
import pickle
import queue
import re
import secrets
import socket
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from spkit.ranks.blame import Outcome, Raised, RankError
from spkit.ranks.hosts import Cluster, Local, listen, on_cluster, tell
from spkit.ranks.link import Link, WrongKey, join_timeout_s, versions
from spkit.ranks.own_files import own_files

_DISMISS_S = 30  # how long to wait for restarting workers, only to tell them to stop
_GRACE_S = 2.0  # how long after a failure the other ranks have to say what they saw
_ROUND_TRIP_S = 10
_WATCH_S = 0.5  # how long ranks are watched, to tell work from waiting
_WORKING_SHARE = 0.1  # of a core, over all ranks. CPU ranks that wait in a collective use next to none.


class Event(NamedTuple):
    kind: str
    rank: int = -1
    body: Any = None


class JoinError(ConnectionError):
    """The ranks could not be brought together."""


class Pool:
    def __init__(self, world_size: int, device: str, cpu_kernels: bool) -> None:
        self.world_size, self.device, self.cpu_kernels = world_size, device, cpu_kernels
        self.hosts = Cluster() if on_cluster() else Local(world_size, device)
        self.links: dict[int, Link] = {}  # a cluster may have more workers than ranks, and the rest stand by
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.imported: dict[str, int | None] = {}
        self.files: dict[str, str] = {}  # from which to import the user's modules. A cluster's nodes find their own.
        self.restarting = False
        self.starts = 0
        self.waiting_is_busy = False  # a host spins while it waits for its accelerator
        self.listener: socket.socket | None = None
        self.unfinished_lines: dict[tuple[int, str], list[str]] = defaultdict(list)

    def start(self) -> list[dict[str, Any]]:
        deadline = time.monotonic() + join_timeout_s()
        self.starts += 1
        while True:
            token = secrets.token_hex(8)
            try:
                store_file = self._gather(token, deadline)
                settings = self.device, self.world_size, store_file, token, self.cpu_kernels, sys.path
                hardware = self.ask("start", settings, max(deadline - time.monotonic(), 10))
                self.waiting_is_busy = hardware[0]["device"] != "cpu"
                return hardware
            except RankError as error:
                self.abandon()
                if error.kind == "raised" and error.raised[error.rank].type == "ValueError":
                    raise ValueError(error.raised[error.rank].message) from None
                if isinstance(self.hosts, Local) and self.starts > 1:  # they have run before, so only this call fails
                    raise
                # While torchrun restarts a node, a worker of its last attempt may join and then be killed.
                if error.kind != "died" or isinstance(self.hosts, Local) or time.monotonic() > deadline:
                    raise JoinError(f"The ranks could not start. {error}") from None
            except BaseException:
                self.abandon()
                raise

    def _gather(self, token: str, deadline: float) -> str | None:
        """Wait until every worker has proved the key."""
        port, events = (self.listener or self._listen()).getsockname()[1], self.events
        store_file = self.hosts.launch(port, token, lambda rank, how: events.put(Event("exit", rank, how)))
        expected, note = self.world_size, ""
        while missing := [rank for rank in range(expected) if rank not in self.links]:
            kind, rank, body = self._next_event(deadline)
            if kind == "hello":
                self.links[rank], hello = body
                expected = hello["world_size"]
                if problem := self._mismatch(hello):
                    tell([self.links.pop(rank)], "refused", problem)
                    raise JoinError(problem)
            elif kind == "exit":
                raise RankError(rank, "died", body, self.hosts.new_output(rank))
            elif kind == "lost" and self.links.get(rank) is body[0]:
                del self.links[rank]
            elif kind == "wrong key":
                note = " A worker with another key was turned away."
            elif kind == "timeout":
                raise JoinError(
                    f"Ranks {missing} did not join in {join_timeout_s():g} s.{note} Check that torchrun is running on "
                    "every node with the same SPKIT_ADDRESS and key, or raise SPKIT_JOIN_TIMEOUT."
                )
        self._stop_listening()
        return store_file

    def _listen(self) -> socket.socket:
        self.events = queue.SimpleQueue()  # a new one, since threads of earlier ranks may still report
        self.listener = listen(self.hosts.address)
        threading.Thread(target=self._accept, args=(self.listener, self.events), daemon=True).start()
        return self.listener

    def _mismatch(self, hello: dict[str, Any]) -> str | None:
        if hello["world_size"] < self.world_size:
            return f"world_size is {self.world_size}, but torchrun started only {hello['world_size']} workers."
        for name, ours in versions().items():
            if (theirs := hello["versions"].get(name)) != ours:
                where = f"Rank {hello['rank']} on {hello['host']}"
                return f"{where} has {name} {theirs}, and the notebook has {ours}. Install the same on every node."
        return None

    def _accept(self, listener: socket.socket, events: queue.SimpleQueue) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._read, args=(listener.accept()[0], events), daemon=True).start()

    def _read(self, connection: socket.socket, events: queue.SimpleQueue) -> None:
        try:
            link = Link(connection, self.hosts.key, driver=True, silence_s=self.hosts.silence_s)
            hello = link.receive()[1]
        except OSError as error:
            if isinstance(error, WrongKey):
                events.put(Event("wrong key"))
            return
        events.put(Event("hello", hello["rank"], (link, hello)))
        try:
            while True:
                kind, body = link.receive()
                events.put(Event(kind, hello["rank"], body))
        except OSError as error:
            how = f"was silent for {self.hosts.silence_s or 0:g} s" if isinstance(error, TimeoutError) else "has gone"
            events.put(Event("lost", hello["rank"], (link, f"on {hello['host']} {how}.")))
            link.close()

    def _next_event(self, deadline: float) -> Event:
        try:
            return self.events.get(timeout=min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX))
        except queue.Empty:
            return Event("timeout")

    def is_ready(self) -> bool:
        """Whether the ranks are up, on current code. One that ended between calls is no fault of the next call."""
        before, self.files = self.files, self.files | (own_files() if isinstance(self.hosts, Local) else {})
        if not self.links:
            return False
        outcome = Outcome(self.world_size)
        self._wait(outcome, 0, lambda: self.events.empty())
        has_moved = any(file in self.imported and file != self.files[name] for name, file in before.items())
        if outcome.lost or has_moved or any(_edited_at(file) != stamp for file, stamp in self.imported.items()):
            self.abandon()
        return bool(self.links)

    def ask(self, kind: str, body: Any, timeout_s: float, extensions: int = 0) -> list[Any]:
        """Ranks that are still computing at the deadline get as long again, up to `extensions` times."""
        outcome, waited_s = Outcome(self.world_size), 0.0
        try:
            tell(self._members(), kind, body)
            for extensions_left in range(extensions, -1, -1):
                self._wait(outcome, timeout_s, lambda: outcome.decided)
                waited_s += timeout_s
                if outcome.decided or not extensions_left or not self._is_working(outcome):
                    break
            if len(outcome.results) < self.world_size:
                self._investigate(outcome, max(timeout_s, _GRACE_S) if extensions else _GRACE_S)
        except BaseException:  # an interrupted cell
            self.abandon()
            raise
        output = {rank: self.hosts.new_output(rank) for rank in range(self.world_size)}
        for rank in sorted(output.keys() - outcome.lost.keys()):
            self._show(rank, "stderr", output[rank])
        for (rank, stream), rest in list(self.unfinished_lines.items()):
            self._show(rank, stream, "\n" if rest else "")
        if len(outcome.results) == self.world_size:
            return [pickle.loads(outcome.results[rank]) for rank in range(self.world_size)]
        if kind == "round trip" or not outcome.ranks_can_go_on:
            self.abandon()
        elif kind == "call":
            # They are in step, but an error can also leave a backend inside a group call, or end a device's queue.
            with suppress(RankError):
                self.ask("round trip", (), _ROUND_TRIP_S)
        raise outcome.error(waited_s, output)

    def _is_working(self, outcome: Outcome) -> bool:
        def cpu_seconds() -> float:
            outcome.cpu_seconds.clear()
            tell(self._members(), "cpu time")
            self._wait(outcome, _GRACE_S, lambda: len(outcome.cpu_seconds) == self.world_size)
            return sum(outcome.cpu_seconds.values())

        if self.waiting_is_busy:
            self._probe(outcome)
            if outcome.all_wait_for_one_that_returned:
                return False
        before = cpu_seconds()
        self._wait(outcome, _WATCH_S, lambda: outcome.decided)
        return cpu_seconds() - before > _WORKING_SHARE * _WATCH_S

    def _probe(self, outcome: Outcome) -> None:
        outcome.states.clear()
        tell(self._members(), "probe")
        self._wait(outcome, _GRACE_S, lambda: len(outcome.states) == self.world_size or bool(outcome.lost))

    def _investigate(self, outcome: Outcome, patience_s: float) -> None:
        """Something went wrong. Hear the other ranks out, since the first to speak may be only a witness."""
        start = time.monotonic()
        while not outcome.lost:
            settled = not outcome.pending or not outcome.raised
            self._probe(outcome)
            blocked = outcome.pending and outcome.own_faults and all(map(outcome.is_ahead, outcome.pending))
            # Counts cannot show that a send is blocked. But only a rank that has sent nothing can still refuse.
            may_refuse = not all(map(outcome.has_communicated, outcome.pending))
            if settled or blocked or time.monotonic() - start > (patience_s if may_refuse else _GRACE_S):
                break
            self._wait(outcome, 0.05, lambda: not outcome.pending)
        if outcome.raised and not outcome.own_faults:
            self._wait(outcome, _GRACE_S, lambda: bool(outcome.lost))

    def _wait(self, outcome: Outcome, seconds: float, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while not done():
            kind, rank, body = self._next_event(deadline)
            if kind in ("stdout", "stderr"):
                self._show(rank, kind, body)
            elif kind == "result":
                outcome.results[rank] = body
            elif kind == "error":
                outcome.raised[rank] = Raised(*body)
            elif kind == "imported":
                self.imported |= {file: _edited_at(file) for file in body}
            elif kind == "state":
                outcome.states[rank] = body
            elif kind == "cpu time":
                outcome.cpu_seconds[rank] = body
            elif kind == "exit":
                outcome.lost.setdefault(rank, body)
            # Of a local rank, the fork server's word follows in a moment, and gives the cause.
            elif kind == "lost" and isinstance(self.hosts, Cluster) and body[0] in self._members():
                outcome.lost.setdefault(rank, body[1])
            if kind == "timeout" or (seconds and time.monotonic() > deadline):
                return

    def _show(self, rank: int, stream: str, text: str) -> None:
        """Line by line, so that ranks do not mix. A progress bar's carriage return ends a line too."""
        unfinished = self.unfinished_lines[rank, stream]
        *lines, rest = re.split(r"(?<=\n)|(?<=\r)(?!\n)", text)
        for end in lines:
            line = "".join([*unfinished, end])
            unfinished.clear()
            if line != "\r" and not line.startswith("[Gloo] Rank"):  # some releases announce every connection
                getattr(sys, stream).write(f"[rank {rank}] {line}")
        if rest:
            unfinished.append(rest)

    def _members(self) -> list[Link]:
        return [link for rank, link in self.links.items() if rank < self.world_size]

    def _stop_listening(self) -> None:
        if self.listener:
            with suppress(OSError):
                self.listener.shutdown(socket.SHUT_RDWR)  # wakes the thread that is accepting
            self.listener.close()
            self.listener = None

    def abandon(self) -> None:
        self._stop_listening()
        links, self.links, self.imported = self.links, {}, {}
        self.restarting = len(links) >= self.world_size
        if self.restarting and isinstance(self.hosts, Cluster):
            with suppress(ValueError):  # the next call tries again, and reports it
                self._listen()  # at once, so that the workers have a link to wait on, however long the pause
        self.hosts.abandon(links.values())

    def close(self, keep_workers: bool = False) -> None:
        if isinstance(self.hosts, Cluster) and self.restarting and not self.links:  # the last call failed
            with suppress(OSError, ValueError, RuntimeError):
                self._gather("", time.monotonic() + _DISMISS_S)
        self._stop_listening()
        self.hosts.close(self.links.values(), keep_workers)
        self.links = {}


def _edited_at(file: str) -> int | None:
    return os.stat(file).st_mtime_ns if os.path.exists(file) else None

"""Warm ranks that run functions from a notebook. The kernel is their driver, and is not a rank itself."""

import os
import sys
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from spkit.errors import one_of, seconds, whole
from spkit.layout.chips import CHIPS, DEVICES, DOCTOR_ADVICE, UNKNOWN
from spkit.ranks.link import dumps
from spkit.ranks.pool import Pool

_sole_users: "weakref.WeakSet[Ranks]" = weakref.WeakSet()  # those on cards that serve one process at a time


class Ranks:
    """`world_size` processes with the default process group ready.

    They start on this machine or, where SPKIT_ADDRESS is set, are the first `world_size` that torchrun started.
    `timeout` is each call's deadline in seconds. After a failure that leaves ranks waiting for each other, the next
    call gets new ones, as it does once a module of your own that they imported has been edited.

    With `cpu_kernels`, CPU ranks get substitutes for flash_attn, torch_npu's fused attention and the like
    (docs/cpu_kernels.md). `substitutes` names those that they got.
    """

    def __init__(
        self, world_size: int, device: str = "cpu", *, timeout: float = 600, cpu_kernels: bool = False
    ) -> None:
        self.world_size, self.timeout = whole("world_size", world_size), seconds("timeout", timeout)
        if not isinstance(cpu_kernels, bool):
            raise ValueError(f"cpu_kernels must be True or False, not {cpu_kernels!r}.")
        if one_of("device", device, DEVICES) != "cpu" and cpu_kernels:
            raise ValueError(f'cpu_kernels is for CPU ranks, and device is "{device}". Drop it, or pass device="cpu".')
        self.cpu_kernels = cpu_kernels
        self.substitutes: list[str] = []
        self.environment = dict(os.environ)  # of this process, as local ranks got it
        self._pool = Pool(self.world_size, device, cpu_kernels)
        self._busy, self._extensions = threading.Lock(), 0
        self._finalizer = weakref.finalize(self, self._pool.close)
        try:
            self.hardware: list[dict[str, Any]] = self._start()  # by rank: host, device, chip and so on
        except BaseException:
            self.close()
            raise
        self.device: str = self.hardware[0]["device"]
        self.chip: str = self.hardware[0]["chip"]
        if self.chip == UNKNOWN.name:
            name = self.hardware[0]["device_name"]
            warnings.warn(f"{name} is a chip unknown to spkit, so no limits are assumed. {DOCTOR_ADVICE}", stacklevel=2)
        if self.chip and not CHIPS.get(self.chip, UNKNOWN).shares_cards:
            _sole_users.add(self)

    def _start(self) -> list[dict[str, Any]]:
        if self._pool.device != "cpu":
            for other in list(_sole_users):
                if not other._busy.locked():
                    other.restart()  # it takes the cards back at its next call
        hardware = self._pool.start()
        self.are_new = True  # they have run nothing yet
        self.has_run_users_code = False  # by `run`, so that a restart would lose what that has set up
        self.substitutes = list(dict.fromkeys(name for rank in hardware for name in rank.pop("substitutes", ())))
        return hardware

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """`fn(*args, **kwargs)` on every rank, and the results by rank. Tensors come back on the CPU."""
        if self.closed:
            raise ValueError("These ranks are closed. Make new ones with spkit.Ranks.")
        payload = dumps((fn, args, kwargs))
        with self._busy:
            if not self._pool.is_ready():
                self._start()
            self.are_new = False
            self.has_run_users_code |= not _is_a_step_of_spkits(fn)
            return self._pool.ask("call", (sys.path, self._pool.files, payload), self.timeout, self._extensions)

    @contextmanager
    def deadline(self, timeout: float, *, extensions: int = 0) -> Iterator[None]:
        """Another timeout for the calls within the block.

        Ranks that are still computing when it passes, and not just waiting, get as long again up to `extensions` times.
        """
        before = self.timeout, self._extensions
        self.timeout, self._extensions = seconds("timeout", timeout), extensions
        try:
            yield
        finally:
            self.timeout, self._extensions = before

    @property
    def servers(self) -> list[tuple[int, ...]]:
        """Each one's ranks."""
        by_server = defaultdict(list)
        for rank, hardware in enumerate(self.hardware):
            by_server[hardware["host"], hardware["node"]].append(rank)
        return [tuple(members) for members in by_server.values()]

    @property
    def starts(self) -> int:
        """How many times the processes have been started. What a rank had loaded or kept is gone with each."""
        return self._pool.starts

    @property
    def are_up(self) -> bool:
        """False where the next call gets new processes."""
        return bool(self._pool.links)

    def restart(self) -> None:
        """Give the next call new processes."""
        with self._busy:
            if self.are_up:
                self._pool.abandon()

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    def close(self, *, keep_workers: bool = False) -> None:
        """End the ranks. On a cluster, `keep_workers` leaves them waiting for the next `Ranks`."""
        if self._finalizer.detach():
            self._pool.close(keep_workers)

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        kernels = ", cpu_kernels=True" if self.cpu_kernels else ""
        return f"Ranks({self.world_size}, device={self.device!r}{kernels})" + (" (closed)" if self.closed else "")


def _is_a_step_of_spkits(fn: Callable[..., Any]) -> bool:
    """A public function, such as one that installs shims, may be the user's way of setting the ranks up."""
    module, name = str(getattr(fn, "__module__", "")), str(getattr(fn, "__name__", ""))
    return fn is int or fn is hash or (module.startswith("spkit.") and name.startswith("_"))

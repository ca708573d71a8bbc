"""The process that runs the user's script: `python -m spkit.trace.record PARENT FILE CHIP SCRIPT [ARG ...]`."""

import os
import runpy
import secrets
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch.distributed as dist

from spkit.layout.chips import Chip, find_chip
from spkit.meter.collective import Collective, Origin, find_origin
from spkit.meter.emulation import Refusal, find_refusal
from spkit.meter.meter import Call, Meter
from spkit.ops.groups import assume, current_device
from spkit.trace import files


@dataclass(frozen=True)
class Record:
    """A call, and what its peers' calls must agree with. Ranks are global."""

    call: Call
    group_name: str
    nbytes: int  # the size on which all agree, or 0 where it is by pair
    bytes_from: dict[int, int]  # for an all-to-all, what this rank has made room for
    peer: int | None  # the root, or the other end of a send or a receive
    tag: int
    refusal: Refusal | None

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"call": vars(self.call)}

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> "Record":
        def by_rank(counts: dict[str, int]) -> dict[int, int]:
            return {int(rank): count for rank, count in counts.items()}

        call, refusal = body["call"], body["refusal"]
        call |= {"bytes_to": by_rank(call["bytes_to"]), "shape": tuple(call["shape"]), "group": tuple(call["group"])}
        body |= {"call": Call(**call), "refusal": refusal and Refusal(*refusal)}
        body["bytes_from"] = by_rank(body["bytes_from"])
        return cls(**body)


class Recorder(Meter):
    """Writes each call before it is made, since it may never return, and keeps none."""

    def __init__(self, path: Path, chip: Chip | None, through: Sequence[str] = ()) -> None:
        super().__init__()
        self._path, self._chip, self._has_joined = path, chip, False
        self._helpers = {name: Path(name).expanduser().resolve() for name in through}  # before the script moves
        self._is_helper = cache(self._note_helper)

    def join_run(self, store: dist.Store) -> None:
        """Each rank offers a name, and all get the first. None waits for another, which may never come."""
        self._has_joined = True
        with suppress(dist.DistError):  # the store has gone with its host
            files.append(self._path, "run", store.compare_set("spkit/trace/run", "", secrets.token_hex(8)).decode())

    def _note_helper(self, file: str, function: str) -> bool:
        real = Path(file).resolve()
        names = [
            name for name, path in self._helpers.items() if real.is_relative_to(path) or f".{name}." in f".{function}."
        ]
        for name in names:
            files.append(self._path, "through", name)
        return bool(names)

    @contextmanager
    def around(self, collective: Collective) -> Iterator[None]:
        if dist.get_rank() != int(os.environ.get("RANK", 0)):
            raise ValueError(f"This is rank {dist.get_rank()}, and RANK does not say so. Start it with torchrun.")
        if not self._has_joined:
            self.join_run(dist.distributed_c10d._get_default_store())
        files.append(self._path, "call", self._record(collective, find_origin(self._is_helper)).to_json())
        with self.accounting(collective.group):
            yield

    def unknown(self, reason: str) -> None:
        origin = find_origin(self._is_helper)
        files.append(self._path, "unseen", f"{origin.file}:{origin.line}: {reason}")

    def missed(self, calls: int) -> None:
        files.append(
            self._path, "unseen", "Calls reached the backend unseen, as from a thread's functional collective."
        )

    def _record(self, collective: Collective, origin: Origin) -> Record:
        call, peer, tag = Call.of(collective, origin), collective.global_peer, collective.arguments.get("tag", 0)
        nbytes, bytes_from = 0, {}
        if call.kind == "all_to_all":
            bytes_from = dict(zip(call.group, collective.pieces("output")))
        else:
            alike = collective.outputs if call.kind in ("all_gather", "scatter") else collective.inputs
            nbytes = sum(x.nbytes for x in alike)
        refusal = self._refusal(collective, origin, call)
        return Record(call, collective.group.group_name, nbytes, bytes_from, peer, tag, refusal)

    def _refusal(self, collective: Collective, origin: Origin, call: Call) -> Refusal | None:
        devices = {x.device.type for x in collective.inputs + collective.outputs}
        if not self._chip or (devices == {"cpu"} and current_device().type != "cpu"):  # gloo's, beside an accelerator
            return None
        ranks_a_server = int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size()))
        if lack := self._chip.lack_of_servers(len({rank // ranks_a_server for rank in call.group})):
            return Refusal(*lack)
        return find_refusal(self._chip, collective, origin)


def _end_with(parent: int) -> None:
    """torchrun knows only of the parent, and would leave this process behind if that were killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def main(parent: str, path: str, chip_name: str, script: str, *arguments: str) -> None:
    threading.Thread(target=_end_with, args=(int(parent),), daemon=True).start()
    chip = find_chip(chip_name) if chip_name else None
    start = files.read_start(Path(path))
    recorder = Recorder(Path(path), chip, start.through if start else ())
    # torchrun's RUN_ID is "none" by default, but its store is new with each run, and is there before the script's own.
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        recorder.join_run(dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
    sys.argv, sys.path[0] = [script, *arguments], os.path.dirname(os.path.realpath(script))
    # spkit's own collectives, and the shims if the script installs them, go the way that they would on the chip.
    with assume(chip, on_cpu=True) if chip else nullcontext(), recorder:
        runpy.run_path(os.path.abspath(script), run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])

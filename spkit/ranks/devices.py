"""What a rank needs to know of its device. Only ranks call this: asking about an NPU initialises it."""

import ctypes
import os
import pickle
import platform
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import psutil
import torch
import torch.distributed as dist

from spkit.ascend.shims_310p import set_route
from spkit.errors import missing_cann
from spkit.layout.chips import UNKNOWN
from spkit.meter import wire
from spkit.ops.groups import all_to_all_rows, chip_of, current_device, rank_and_size

BACKENDS = {"cpu": "gloo", "npu": "cpu:gloo,npu:hccl", "cuda": "cpu:gloo,cuda:nccl"}
GROUP_TIMEOUT = timedelta(days=1)  # the driver's deadline comes first, because it can tell who is at fault
# What CANN's operator compiler imports and torch-npu does not bring, by module and by package.
_CANN_NEEDS = {"decorator": "decorator", "scipy": "scipy", "attr": "attrs", "google": "protobuf", "absl": "absl-py"}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's numbers for them

Result = TypeVar("Result")

_subgroups: dict[tuple[int, ...], Any] = {}


def _count(kind: str) -> int:
    if kind == "npu":
        if not find_spec("torch_npu"):
            return 0
        try:
            import torch_npu  # noqa: F401
        except ImportError as error:
            raise ValueError(missing_cann(error)) from None
    module = getattr(torch, kind)
    return module.device_count() if module.is_available() else 0


def bind(kind: str, local_rank: int) -> dict[str, Any]:
    """Bind this process to its device, and describe it."""
    if kind == "auto":
        kind = next((kind for kind in ("npu", "cuda") if _count(kind)), "cpu")
    name, card_bytes = _cpu_name(), None
    if kind == "cpu":
        _take_turns()
    else:
        if not (count := _count(kind)):
            cure = "Install CANN and torch-npu (docs/ascend.md)" if kind == "npu" else "Install torch's CUDA build"
            raise ValueError(f'device is "{kind}", but torch finds no such device. {cure}, or pass device="cpu".')
        if local_rank >= count:
            raise ValueError(
                f"Local rank {local_rank} has no device: {socket.gethostname()} has {count} of kind {kind}, and each "
                f"rank needs its own. Ask for at most {count} ranks a host."
            )
        if kind == "npu":
            _bind_npu(local_rank)
        else:
            torch.cuda.set_device(local_rank)
            # cuDNN picks TF32 by shape, so a shard might round 500 times worse than the whole that sets its tolerance.
            torch.backends.cudnn.allow_tf32 = False
        name = getattr(torch, kind).get_device_name(local_rank)
        card_bytes = getattr(torch, kind).get_device_properties(local_rank).total_memory
    chip = chip_of(kind) or (UNKNOWN if kind == "npu" else None)
    return {
        "host": socket.gethostname(),
        "node": int(os.environ.get("GROUP_RANK", 0)),
        "device": kind,
        "device_name": name,
        "chip": chip.name if chip else "",
        "memory_bytes": psutil.virtual_memory().total,
        "card_bytes": card_bytes,
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
    }


def _take_turns() -> None:
    """For threads that start from now on, one that wakes does not displace one that runs.

    Where ranks share cores, gloo's socket thread would displace the holder of a lock, and then spin on that lock.
    """
    with suppress(AttributeError, OSError):  # only Linux has this policy
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _bind_npu(local_rank: int) -> None:
    npu = import_module("torch_npu").npu
    try:
        npu.set_device(local_rank)
    except RuntimeError as error:
        if missing := [package for module, package in _CANN_NEEDS.items() if not find_spec(module)]:
            cure = f"CANN needs Python packages that are not installed. Run `pip install {' '.join(missing)}`."
            raise ValueError(f"The NPU could not start. {cure}\n{error}") from None
        raise
    # The 310P and 910A would otherwise compile each new shape, and a sweep is all new shapes.
    npu.set_compile_mode(jit_compile=os.environ.get("SPKIT_NPU_JIT_COMPILE") == "1")
    chip = chip_of("npu")
    if chip and chip.name == "310p":
        set_route("gather")
    if chip and chip.shares_cards:  # HCCL's ports are fixed by default, so a second process on the card would fail
        os.environ.setdefault("HCCL_NPU_SOCKET_PORT_RANGE", "auto")
        if "HCCL_IF_BASE_PORT" not in os.environ:  # which a range would overrule
            os.environ.setdefault("HCCL_HOST_SOCKET_PORT_RANGE", "auto")


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())


def join(kind: str, store: dist.Store, rank: int, world_size: int) -> None:
    dist.init_process_group(BACKENDS[kind], store=store, rank=rank, world_size=world_size, timeout=GROUP_TIMEOUT)
    round_trip()  # the first collective builds the communicator


def round_trip() -> None:
    """Raises unless the device computes and its ranks reach each other."""
    (rank, size), chip = rank_and_size(None), chip_of(current_device().type)
    # A 310P has no communicator across servers, which a sweep reports by row.
    if chip and chip.one_server and size > int(os.environ.get("LOCAL_WORLD_SIZE", size)):
        synchronize()
    elif (found := largest(rank + 1, None)) != size:
        raise RuntimeError(f"The largest of the numbers 1 to {size}, by all-reduce, came out as {found}.")


def leave() -> None:
    _subgroups.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def subgroup(ranks: Sequence[int]) -> Any:
    """The group of those ranks, made once, since each HCCL communicator holds 400 MB. Every rank must call this."""
    key = tuple(ranks)
    if len(key) == dist.get_world_size():
        return None
    if key not in _subgroups:
        _subgroups[key] = dist.new_group(list(key), timeout=GROUP_TIMEOUT)
    return _subgroups[key]


def synchronize() -> None:
    getattr(torch, current_device().type).synchronize()


def finish_queue() -> None:
    """Waits for this stream's work, so that an error or a hang in it shows now. Other streams may stay busy."""
    if (device := current_device()).type != "cpu":
        torch.zeros((), device=device).item()


def largest(value: float, group: Any) -> float:
    """The largest of the ranks' values. It waits for all of them, and every chip has it, so it is the barrier too."""
    values = torch.tensor(value, dtype=torch.float32, device=current_device())
    dist.all_reduce(values, dist.ReduceOp.MAX, group=group)
    return values.item()


class Lap(NamedTuple):
    seconds: float  # of the slowest rank
    bytes_wire: int | None  # of this rank


def timed_lap(call: Callable[[], Any], group: Any, *, count_wire: bool = False) -> Lap:
    """The ranks start together. Only CPU ranks have sockets to count, and counting them takes a moment."""
    count_wire = count_wire and current_device().type == "cpu"
    largest(0, group)
    before = wire.bytes_written() if count_wire else None
    start = time.perf_counter()
    call()
    synchronize()
    seconds = time.perf_counter() - start
    after = wire.bytes_written() if count_wire else None
    return Lap(largest(seconds, group), None if before is None or after is None else after - before)


def on_first_rank(decide: Callable[[list[Any]], Result], mine: Any, group: Any) -> Result:
    """`decide` runs on the group's first rank, with what each rank brought, and every rank gets its result.

    All of it travels between CPUs, so it works whatever the chip lacks.
    """
    rank, size = rank_and_size(group)
    if size == 1:
        return decide([mine])
    brought = _exchange({0: mine}, group)
    return _exchange(dict.fromkeys(range(size), decide(brought)) if rank == 0 else {}, group)[0]


def _exchange(values: dict[int, Any], group: Any) -> list[Any]:
    """Sends each value to its rank, and returns those that came.

    Unlike send and recv, an all-to-all keeps the ranks' counts of collectives equal, and blame goes by those.
    """
    data = [pickle.dumps(values[rank]) if rank in values else b"" for rank in range(dist.get_world_size(group))]
    send = [len(piece) for piece in data]
    receive = all_to_all_rows(torch.tensor(send, device="cpu"), group).tolist()
    outbox = torch.from_numpy(np.frombuffer(bytearray().join(data), np.uint8))
    return [
        pickle.loads(x.numpy().data) for x in all_to_all_rows(outbox, group, send, receive).split(receive) if len(x)
    ]


def take_peak_memory() -> int | None:
    """The most device memory that tensors have held since the last call, in bytes. None on the CPU."""
    if (kind := current_device().type) == "cpu":
        return None
    module = getattr(torch, kind)
    peak = module.max_memory_allocated()
    module.reset_peak_memory_stats()
    return peak


@contextmanager
def returning_memory() -> Iterator[None]:
    """Within the block, a freed tensor of 3 MiB or more goes straight back to the system.

    glibc would keep those of up to 32 MiB, in pieces that fit no later one, which adds half to a long point's peak.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        yield
        return
    libc.mallopt(_M_MMAP_THRESHOLD, 3 * 2**20)
    libc.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
    libc.malloc_trim(0)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # where glibc's own soon settles

"""What several test files need."""

import random
import signal
import socket
import threading
import time
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import spkit
from spkit.doctor import timing
from spkit.ranks.devices import subgroup

PATIENCE_S = 600  # for what must happen, however slow the machine is
SUBGROUP = range(1, 4)  # without rank 0, so that a global rank cannot pass for a group's
exactly = partial(torch.testing.assert_close, rtol=0, atol=0, check_device=False)
close = partial(torch.testing.assert_close, check_device=False)
needs_compile_under_a_mode = pytest.mark.skipif(
    not hasattr(TorchDispatchMode, "ignore_compile_internals"),
    reason="this torch turns torch.compile off under any dispatch mode",
)


def on(ranks, members, fn, *args, **kwargs):
    """`fn(rank, group, ...)` on those ranks, or on the first so many, and their results."""
    members = range(members) if isinstance(members, int) else members
    return ranks.run(_member, members, fn, args, kwargs)[members.start : members.stop]


def _member(members, fn, args, kwargs):
    group = subgroup(members)
    return fn(dist.get_rank(group), group, *args, **kwargs) if dist.get_rank() in members else None


def draw(*shape, seed=0, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(seed)).to(spkit.current_device(), dtype)


def scattered(seq_len, world_size, seed=0):
    """A layout with no pattern: ranks hold unequal numbers of tokens, perhaps none."""
    chance, spans = random.Random(seed), [[] for _ in range(world_size)]
    for start, stop in pairwise(sorted([0, seq_len, *chance.choices(range(seq_len), k=2 * world_size)])):
        chance.choice(spans).append(range(start, stop))
    return spkit.Layout(spans)


def refused(call, match, kind=ValueError):
    """`call` raises, and has not communicated."""
    with spkit.Meter() as meter, pytest.raises(kind, match=match):
        call()
    assert not meter.calls


def shorten_timings():
    """The doctor's, on this rank."""
    timing._MESSAGE_BYTES, timing._MATMUL_SIZES, timing._ENOUGH_S, timing._LAPS = [1024, 4096], [32], 60, 1
    timing._ATTENTION_LENGTHS = [32]


def eventually(condition, seconds=PATIENCE_S):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def peek(events):
    waiting = [events.get() for _ in range(events.qsize())]
    for event in waiting:
        events.put(event)
    return waiting


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def interrupted_once(marker):
    """Ctrl-C for this thread, as soon as that file exists."""

    thread = threading.get_ident()

    def interrupt():
        eventually(marker.exists)
        signal.pthread_kill(thread, signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        yield


def when_idle(ranks, seconds=1):
    """A deadline that passes only once the ranks are just waiting, so that a slow machine does not trip it."""
    return ranks.deadline(seconds, extensions=PATIENCE_S)

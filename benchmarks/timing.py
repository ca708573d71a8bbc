"""What the race measures, on each rank. Entrants take turns on the same ranks, and each result is judged."""

import ctypes
import random
import re
import time
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from peers import Attention

import spkit
from spkit.meter.wire import bytes_written
from spkit.oracle.attention_case import AttentionCase

Measures = dict[str, dict[str, Any]]  # by entrant, then by name


class Entrant(NamedTuple):
    attend: Attention
    problem: spkit.Problem  # with the layout that it takes


_case = lru_cache(maxsize=4)(AttentionCase)


def take_turns(laps: dict[str, Callable[[], Any]], budget_s: float, least: int) -> dict[str, list[Any]]:
    """Rounds of one lap each, in shuffled order, until the time is spent."""
    results: dict[str, list[Any]] = {name: [] for name in laps}
    names, start = list(laps), time.perf_counter()
    for turn in range(300):
        for name in random.Random(turn).sample(names, len(names)):
            dist.barrier()
            results[name].append(laps[name]())
        spent = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(spent, dist.ReduceOp.MAX)
        if turn + 1 >= least and spent > budget_s:
            break
    return results


def time_exchange(entrants: dict[str, Entrant], budget_s: float) -> Measures:
    """For entrants whose kernel does nothing."""

    def lap(attend: Attention, inputs: list[torch.Tensor]) -> float:
        start = time.perf_counter()
        attend(*inputs)
        return time.perf_counter() - start

    rank = dist.get_rank()
    laps = {name: partial(lap, attend, _case(problem).shards(rank)) for name, (attend, problem) in entrants.items()}
    with torch.no_grad():
        take_turns(laps, 0, least=2)
        return {name: {"exchange": seconds} for name, seconds in take_turns(laps, budget_s, least=15).items()}


def time_call(entrants: dict[str, Entrant], budget_s: float) -> Measures:
    """Forward, then backward. Each entrant's last output and gradients are judged against the float64 reference."""
    rank, last = dist.get_rank(), {}

    def lap(name: str, inputs: list[torch.Tensor], upstream: torch.Tensor) -> dict[str, float]:
        last.pop(name, None)
        sent, cpu_start, start = bytes_written(), time.process_time(), time.perf_counter()
        out = entrants[name].attend(*inputs)
        forward, forward_cpu = time.perf_counter() - start, time.process_time() - cpu_start
        sent, start = bytes_written() - sent, time.perf_counter()
        last[name] = out, torch.autograd.grad(out, inputs, upstream)
        return {"forward": forward, "both": forward + time.perf_counter() - start, "cpu": forward_cpu, "sent": sent}

    cases = {name: _case(entrant.problem) for name, entrant in entrants.items()}
    laps = {name: partial(lap, name, case.shards(rank), case.upstream(rank)) for name, case in cases.items()}
    return {
        name: {
            **{measure: [each[measure] for each in found] for measure in ("forward", "both", "cpu")},
            "bytes_wire": found[-1]["sent"],
            "right": cases[name].judge(*last[name]).ok,
        }
        for name, found in take_turns(laps, budget_s, least=3).items()
    }


def peak_memory(entrants: dict[str, Entrant], budget_s: float) -> Measures:
    """How far resident memory rises, forward and with backward, on ranks whose allocator returns what is freed."""

    def status(field: str) -> int:
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    rank, peaks = dist.get_rank(), {}
    for name, (attend, problem) in entrants.items():
        inputs, upstream = _case(problem).shards(rank), _case(problem).upstream(rank)
        for _ in range(2 if problem.padding.seq_len <= 2048 else 1):  # one-off set-up would show at short lengths
            for _ in range(4):  # gloo's threads hold on to the tensors of their last calls
                dist.barrier()
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
            before = status("VmRSS")
            out = attend(*inputs)
            peaks[name] = {"forward_peak_bytes": status("VmHWM") - before}
            torch.autograd.grad(out, inputs, upstream)
            peaks[name]["peak_bytes"] = status("VmHWM") - before
            del out
    return peaks

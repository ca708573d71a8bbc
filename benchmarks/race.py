"""spkit's Ulysses against its peers: same ranks, same inputs, same local kernel, taking turns. fp32, causal, B = 1."""

import argparse
import ctypes
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
from peers import CONTENDERS, Attention, kernel

import spkit
from spkit.lab.attention_case import AttentionCase
from spkit.meter.wire import bytes_written

MODELS = ["gpt2", "smollm2-135m", "qwen2.5-0.5b", "llama-3.1-8b"]


def entrants(problem: spkit.Problem, local_attn: Attention) -> Iterator[tuple[str, Attention]]:
    for name, wrap in CONTENDERS.items():
        try:
            yield name, wrap(local_attn, problem.geometry.heads, problem.geometry.kv_heads)
        except spkit.Unsupported:
            continue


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


def time_exchange(problem: spkit.Problem) -> dict[str, dict[str, Any]]:
    """The two exchanges around a kernel that does nothing."""
    inputs = AttentionCase(problem).shards(dist.get_rank())

    def lap(fn: Attention) -> tuple[float, int]:
        sent, start = bytes_written(), time.perf_counter()
        fn(*inputs)
        return time.perf_counter() - start, bytes_written() - sent

    laps = {name: lambda fn=fn: lap(fn) for name, fn in entrants(problem, lambda q, k, v: q)}
    with torch.no_grad():
        take_turns(laps, 0, least=2)
        results = take_turns(laps, 5, least=15)
    return {name: {"exchange": [s for s, _ in r], "bytes_wire": r[-1][1]} for name, r in results.items()}


def time_whole_call(problem: spkit.Problem) -> dict[str, dict[str, Any]]:
    """Forward, then backward. Every lap's output and gradients are checked against the float64 reference."""
    case, rank = AttentionCase(problem), dist.get_rank()
    inputs, upstream = case.shards(rank), case.upstream(rank)

    def lap(fn: Attention) -> tuple[float, float, bool]:
        start = time.perf_counter()
        out = fn(*inputs)
        forward = time.perf_counter() - start
        grads = torch.autograd.grad(out, inputs, upstream)
        both = time.perf_counter() - start
        dist.barrier()  # or checking would take a core from a rank that is still being timed
        return forward, both, case.judge(out, grads).ok

    results = take_turns({name: lambda fn=fn: lap(fn) for name, fn in entrants(problem, kernel)}, 5, least=3)
    return {name: dict(zip(("forward", "both", "right"), zip(*laps))) for name, laps in results.items()}


def peak_memory(problem: spkit.Problem) -> dict[str, dict[str, Any]]:
    """How far resident memory rises in a forward and backward pass, on ranks whose allocator returns what is freed."""

    def status(field: str) -> int:
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    case, rank, peaks = AttentionCase(problem), dist.get_rank(), {}
    inputs, upstream = case.shards(rank), case.upstream(rank)
    for name, fn in entrants(problem, kernel):
        for _ in range(1 + (problem.padding.seq_len <= 2048)):  # one-off set-up would show at short lengths
            for _ in range(4):  # gloo's threads hold on to the tensors of their last calls
                dist.barrier()
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
            before = status("VmRSS")
            torch.autograd.grad(fn(*inputs), inputs, upstream)
            peaks[name] = {"peak_bytes": status("VmHWM") - before}
    return peaks


def summarise(name: str, by_rank: list[Any]) -> dict[str, Any]:
    if name == "bytes_wire":
        return {name: sum(by_rank)}
    if name == "peak_bytes":
        return {name: max(by_rank)}
    if name == "right":
        return {name: bool(np.all(by_rank))}
    low, median, high = np.percentile(1e3 * np.max(by_rank, axis=0), [25, 50, 75])  # of the slowest rank
    return {f"{name}_ms": median, f"{name}_iqr_ms": high - low, f"{name}_laps": len(by_rank[0])}


def main() -> None:
    parts = {"exchange": time_exchange, "call": time_whole_call, "memory": peak_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--world-sizes", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--seq-lens", nargs="+", type=int, default=[64, 512, 2048, 8192])
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--out", type=Path, default=Path("runs/race.csv"))
    args = parser.parse_args()
    args.out.parent.mkdir(parents=True, exist_ok=True)

    rows: dict[tuple[Any, ...], dict[str, Any]] = {}
    for part, world_size in product(args.parts, args.world_sizes):
        os.environ.pop("MALLOC_MMAP_THRESHOLD_", None)
        if part == "memory":
            os.environ["MALLOC_MMAP_THRESHOLD_"] = "16384"
        with spkit.Ranks(world_size, timeout=3600) as ranks:
            for model, seq_len in product(args.models, args.seq_lens):
                print(f"{part}: {model}, P = {world_size}, S = {seq_len}", flush=True)
                found = ranks.run(parts[part], spkit.Problem.of(model, seq_len, world_size, causal=True))
                for library, measures in found[0].items():
                    key = {"model": model, "world_size": world_size, "seq_len": seq_len, "library": library}
                    row = rows.setdefault(tuple(key.values()), key)
                    for name in measures:
                        row |= summarise(name, [rank[library][name] for rank in found])
                pd.DataFrame(rows.values()).to_csv(args.out, index=False, float_format="%.6g")


if __name__ == "__main__":
    main()

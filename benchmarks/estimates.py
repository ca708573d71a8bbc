"""The planner's estimate of one attention call, from the doctor's timings, beside its measured time.

python benchmarks/estimates.py --out runs/estimates.csv
benchmarks/slow_link.sh python benchmarks/estimates.py --link slow --out runs/estimates_slow.csv
"""

import argparse
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import median

import pandas as pd
import torch

import spkit
from spkit.doctor.findings import load_timings
from spkit.layout.cost import candidates
from spkit.planner.cluster import Cluster
from spkit.planner.step import prefill_plan, prefill_plans
from spkit.planner.work import Split, Workload
from spkit.ranks.devices import largest

DTYPE, ORDER = "float32", "zigzag"
JUDGED_FROM = 2048


def doctors_cluster(world_size):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "doctor.json")
        doctor = ["doctor", "--device", "cpu", "--world-size", str(world_size), "--only", "timings", "--save", file]
        subprocess.run([sys.executable, "-m", "spkit", *doctor], check=True)
        timings = load_timings(file)
    return Cluster(1, world_size, timings=timings).in_dtype(DTYPE)


def median_seconds(problem, plans, laps):
    """On each rank. The plans take turns, so that a slow spell of the machine falls on all of them."""
    q, k, v = (torch.randn(1, problem.padding.shard_len, *shape) for shape in problem.geometry.shapes)
    times = [[] for _ in plans]
    for _, (found, options) in product(range(1 + laps), zip(times, plans)):
        largest(0, None)
        start = time.perf_counter()
        spkit.attention(q, k, v, seq_len=problem.padding.seq_len, causal=True, order=ORDER, **options)
        found.append(largest(time.perf_counter() - start, None))
    return [median(found[1:]) for found in times]


def rows(ranks, cluster, name, seq_len, laps):
    work, split = Workload(spkit.load_model(name), seq_len, dtype=DTYPE), Split(1, cluster.cards, ORDER)
    (attention,) = work.model.attentions
    problem = spkit.Problem.of(name, seq_len, cluster.cards, dtype=DTYPE, causal=True, order=ORDER)
    costs = [*candidates(problem), spkit.predict(problem, "inner")]
    pick = prefill_plans(attention, work, cluster, split, problem.padding, float("inf"))[0]
    measured = ranks.run(median_seconds, problem, [cost.options for cost in costs], laps)[0]
    for cost, seconds in zip(costs, measured):
        price = prefill_plan(problem, cost, attention, cluster, split).price
        yield {
            "model": name,
            "seq_len": seq_len,
            "strategy": cost.name,
            "pick": cost.name == pick.name,
            "estimated_compute_ms": 1e3 * price.compute_s,
            "estimated_communication_ms": 1e3 * price.communication_s,
            "measured_ms": 1e3 * seconds,
            "error": price.total_s / seconds - 1,
            "over_fastest": seconds / min(measured),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["qwen2.5-0.5b", "llama-3.1-8b"])
    parser.add_argument("--seq-lens", nargs="+", type=int, default=[512, 2048, 3072, 4096])
    parser.add_argument("--world-size", type=int, default=2, help="no more than there are cores")
    parser.add_argument("--laps", type=int, default=3)
    parser.add_argument("--link", default="loopback", help="its name, for the table")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()

    cluster = doctors_cluster(arguments.world_size)
    with spkit.Ranks(arguments.world_size, "cpu") as ranks:
        cases = product(arguments.models, arguments.seq_lens)
        table = pd.DataFrame(row for case in cases for row in rows(ranks, cluster, *case, arguments.laps)).round(3)
    table.insert(0, "link", arguments.link)
    print(table.to_string(index=False))
    if arguments.out:
        table.to_csv(arguments.out, index=False)
    judged = table[table.seq_len >= JUDGED_FROM]
    print(f"From S = {JUDGED_FROM}: the median error is {judged.error.abs().median():.0%} (goal: 25%),")
    print(f"and the worst pick takes {judged.over_fastest[judged.pick].max():.2f} times the fastest (goal: 1.10).")


if __name__ == "__main__":
    main()

"""spkit against its peers: same ranks, same inputs, same local kernel, taking turns. fp32, causal, B = 1.

Rows of the heats that are run replace those in the CSV. Heats named "slow ..." need benchmarks/slow_link.sh.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch.distributed as dist
from peers import CONTENDERS, Attention, kernel
from rings import torch_ring
from timing import Entrant, Measures, peak_memory, time_call, time_exchange

import spkit
from spkit.studies.documents import published

MODELS = ["gpt2", "smollm2-135m", "qwen2.5-0.5b", "llama-3.1-8b"]
GROUPED = MODELS[2:]


class Point(NamedTuple):
    model: str
    world_size: int
    seq_len: int
    pack: int = -1  # the seed of its documents, or -1 for one long document

    def problem(self, order: str = "contiguous") -> spkit.Problem:
        bounds = published(self.seq_len // 4).pack(self.seq_len, self.pack) if self.pack >= 0 else None
        return spkit.Problem.of(self.model, self.seq_len, self.world_size, causal=True, cu_seqlens=bounds, order=order)


def ours(point: Point, strategy: str, order: str) -> Entrant:
    problem = point.problem(order)
    settings = {"causal": True, "cu_seqlens": problem.mask.bounds, "order": problem.padding, "strategy": strategy}
    return Entrant(partial(spkit.attention, **settings), problem)


def ulysses(point: Point, local_attn: Attention = kernel) -> dict[str, Entrant]:
    problem, entrants = point.problem(), {}
    for name, wrap in CONTENDERS.items():
        with suppress(spkit.Unsupported):
            entrants[name] = Entrant(wrap(local_attn, problem.geometry.heads, problem.geometry.kv_heads), problem)
    return entrants


def rings(point: Point) -> dict[str, Entrant]:
    theirs = partial(torch_ring, seq_len=point.seq_len, group=dist.group.WORLD, causal=True, order="zigzag")
    return {"spkit ring": ours(point, "ring", "zigzag"), "torch ring": Entrant(theirs, point.problem("zigzag"))}


def ring_and_gather(point: Point) -> dict[str, Entrant]:
    return {f"spkit {strategy}": ours(point, strategy, "zigzag") for strategy in ("ring", "gather_kv")}


def everyone(point: Point) -> dict[str, Entrant]:
    return ulysses(point) | rings(point) | ring_and_gather(point)


def layouts(point: Point) -> dict[str, Entrant]:
    return {order: ours(point, "gather_kv", order) for order in ("contiguous", "balanced")}


def more_layouts(point: Point) -> dict[str, Entrant]:
    more = {"per_document": ours(point, "gather_kv", "per_document"), "ulysses": ours(point, "ulysses", "contiguous")}
    return layouts(point) | more


class Heat(NamedTuple):
    entrants: Callable[[Point], dict[str, Entrant]]
    measure: Callable[[dict[str, Entrant], float], Measures]
    points: list[Point]


def grid(*axes: Any) -> list[Point]:
    return [Point(*values) for values in product(*axes)]


EVERY_LENGTH = grid(MODELS, [2, 4], [64, 512, 2048, 8192])
# At 8,192 a call is nearly all kernel, which the Ulysses entrants share. So only one model is run there.
QUICKER = [point for point in EVERY_LENGTH if point.seq_len < 8192 or point.model == "smollm2-135m"]
HEATS = {
    "exchange": Heat(partial(ulysses, local_attn=lambda q, k, v: q), time_exchange, EVERY_LENGTH),
    "ulysses": Heat(ulysses, time_call, QUICKER),
    "ulysses memory": Heat(ulysses, peak_memory, QUICKER),
    "ring": Heat(rings, time_call, grid(GROUPED, [2], [2048, 8192]) + grid(GROUPED[:1], [4], [2048, 8192])),
    "ring memory": Heat(ring_and_gather, peak_memory, grid(["gpt2"], [8], [2048, 8192])),
    "packs": Heat(layouts, time_call, grid(["qwen2.5-0.5b"], [2, 8], [16384], range(3))),
    "slow link": Heat(everyone, time_call, grid(GROUPED, [2], [2048])),
    "slow packs": Heat(more_layouts, time_call, grid(["qwen2.5-0.5b"], [2], [16384], range(2))),
}


def run_point(heat: Heat, point: Point, budget_s: float) -> Measures:
    entrants = heat.entrants(point)
    found = heat.measure(entrants, budget_s)
    for name, (attend, problem) in entrants.items():
        if point.pack >= 0:
            found[name]["imbalance"] = spkit.predict(problem, attend.keywords["strategy"]).imbalance
    return found


def summarise(name: str, by_rank: list[Any]) -> dict[str, Any]:
    if name == "bytes_wire":
        return {name: sum(by_rank)}
    if name == "right":
        return {name: all(by_rank)}
    if not isinstance(by_rank[0], list):
        return {name: max(by_rank)}
    low, median, high = np.percentile(1e3 * np.max(by_rank, axis=0), [25, 50, 75])  # of the slowest rank
    return {f"{name}_ms": median, f"{name}_iqr_ms": high - low, "laps": len(by_rank[0])}


def run_heat(name: str, budget_s: float) -> Iterator[dict[str, Any]]:
    heat = HEATS[name]
    os.environ.pop("MALLOC_MMAP_THRESHOLD_", None)
    if heat.measure is peak_memory:
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "16384"
    for world_size in sorted({point.world_size for point in heat.points}):
        with spkit.Ranks(world_size, timeout=3600) as ranks:
            for point in (point for point in heat.points if point.world_size == world_size):
                print(f"{name}: {point}", flush=True)
                by_rank = ranks.run(run_point, heat, point, budget_s)
                for entrant, measures in by_rank[0].items():
                    row = {"heat": name, **point._asdict(), "entrant": entrant}
                    for measure in measures:
                        row |= summarise(measure, [found[entrant][measure] for found in by_rank])
                    yield row


def main() -> None:
    here = [name for name in HEATS if name.startswith("slow") == ("SPKIT_SLOW_LINK" in os.environ)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heats", nargs="+", choices=here, default=here)
    parser.add_argument("--seconds", type=float, default=3, help="to spend on a point, where its laps are short")
    parser.add_argument("--out", type=Path, default=Path("runs/race.csv"))
    args = parser.parse_args()
    args.out.parent.mkdir(parents=True, exist_ok=True)

    for name in args.heats:
        table = pd.DataFrame(run_heat(name, args.seconds))
        if args.out.exists():
            table = pd.concat([pd.read_csv(args.out).query("heat != @name"), table])
        table.to_csv(args.out, index=False, float_format="%.6g")


if __name__ == "__main__":
    main()

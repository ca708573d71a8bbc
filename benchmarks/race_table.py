"""The race's CSV as a table of targets, and as the figure of docs/evidence.md."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

import spkit
from spkit.plots.style import BLUE, RED, canvas, legend, styled

POINT = ["model", "world_size", "seq_len", "pack"]
PEERS = ["xtuner", "yunchang", "deepspeed"]
PASSES = {"forward_ms": "forward", "both_ms": "with backward"}


class Target(NamedTuple):
    """Above 1, spkit is ahead."""

    name: str
    goal: float | None
    ratios: pd.Series


def heat(table: pd.DataFrame, name: str) -> pd.DataFrame:
    return table[table.heat == name].pivot(index=POINT, columns="entrant")


def over(values: pd.DataFrame, theirs: list[str], ours: str = "spkit") -> pd.Series:
    return (values[theirs].min(axis=1) / values[ours]).dropna()


def ulysses_targets(table: pd.DataFrame) -> Iterator[Target]:
    call, exchange, memory = (heat(table, name) for name in ("ulysses", "exchange", "ulysses memory"))
    problems = {point: spkit.Problem.of(point[0], point[2], point[1], causal=True) for point in exchange.index}
    is_uneven = pd.Series({point: p.geometry.heads % p.padding.world_size > 0 for point, p in problems.items()})
    uneven = call[is_uneven[call.index].to_numpy()]
    work = [
        spkit.predict(problems[at], "inner").imbalance / spkit.predict(problems[at]).imbalance for at in uneven.index
    ]
    for measure, what in PASSES.items():
        name, over_xtuner = f"Ulysses, P does not divide H, {what}: speed over", over(uneven[measure], ["xtuner"])
        yield Target(f"{name} xtuner's at S = 2,048", 2, over_xtuner.xs(2048, level="seq_len"))
        yield Target(f"{name} xtuner's and the work ratio, at 8,192", 0.9, (over_xtuner / work).xs(8192, level=2))
        yield Target(f"{name} DeepSpeed's", 1, over(uneven[measure], ["deepspeed"]))
    even = over(exchange[~is_uneven.to_numpy()].exchange_ms, PEERS)
    yield Target("Ulysses, P divides H, exchange: speed over the best peer's at S = 64", 1.3, even.xs(64, level=2))
    yield Target("Ulysses, P divides H, exchange: speed over the best peer's", 1, even)
    yield Target("Ulysses: the leanest peer's peak memory over spkit's", 1, over(memory.peak_bytes, PEERS))
    peaks = memory.peak_bytes.spkit.unstack("seq_len")
    yield Target("Ulysses: memory a token at S = 512 over that at 8,192", 0.9, (16 * peaks[512] / peaks[8192]).dropna())


def ring_targets(table: pd.DataFrame) -> Iterator[Target]:
    ring, memory, slow = (heat(table, name) for name in ("ring", "ring memory", "slow link"))
    for measure, what in PASSES.items():
        yield Target(f"Ring, {what}: speed over torch's", 1, over(ring[measure], ["torch ring"], "spkit ring"))
    yield Target(
        "Ring: torch's forward bytes over spkit's", 1 / 0.76, over(ring.bytes_wire, ["torch ring"], "spkit ring")
    )
    peaks = over(memory.forward_peak_bytes, ["spkit gather_kv"], "spkit ring")
    yield Target("Ring on 8 ranks, forward: gather_kv's peak memory over its own", 2, peaks)
    for measure, what in PASSES.items():
        times = slow[measure].assign(best=slow[measure].filter(like="spkit").min(axis=1))
        name = f"Slow link, {what}: spkit's best speed over"
        yield Target(f"{name} the best Ulysses peer's", 1.4, over(times, PEERS, "best"))
        yield Target(f"{name} torch's ring's", 1, over(times, ["torch ring"], "best"))


def pack_targets(table: pd.DataFrame) -> Iterator[Target]:
    packs, slow = heat(table, "packs"), heat(table, "slow packs")
    expected = over(packs.imbalance, ["contiguous"], "balanced")
    for ranks, measure, what in ((2, "forward_ms", "wall time"), (8, "cpu_ms", "the busiest rank's CPU time")):
        gain, name = over(packs[measure], ["contiguous"], "balanced"), f"Packs on {ranks} ranks, {what}:"
        yield Target(f"{name} contiguous over balanced", None, gain.xs(ranks, level="world_size"))
        yield Target(f"{name} that over the ratio of imbalances", 0.85, (gain / expected).xs(ranks, level="world_size"))
    for other in ("contiguous", "per_document", "ulysses"):
        gain = over(slow.forward_ms, [other], "balanced")
        yield Target(f"Packs on the slow link: balanced's speed over {other}'s", None, gain)


def markdown(targets: Iterable[Target]) -> str:
    rows = [["ratio", "goal", "found", "met at"], ["---"] * 4]
    for name, goal, ratios in targets:
        found = " to ".join(dict.fromkeys(f"{value:.2f}" for value in (ratios.min(), ratios.max())))
        rows.append(
            [name, f"{goal:.3g}", found, f"{(ratios >= goal).sum()} of {len(ratios)}"]
            if goal
            else [name, "", found, ""]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


@styled
def draw(targets: list[Target]) -> Figure:
    figure, (axes,) = canvas("The race, on CPU ranks: one dot for each point", 1, (11, 0.28 * len(targets) + 0.6))
    styles = {
        "goal": {"marker": "|", "markersize": 14, "color": "black", "linestyle": "none"},
        "meets it, or has none": {"marker": "o", "color": BLUE, "alpha": 0.6, "linestyle": "none"},
        "falls short": {"marker": "X", "color": RED, "alpha": 0.7, "linestyle": "none"},
    }
    for row, (_, goal, ratios) in enumerate(targets):
        met = ratios >= (goal or 0)
        for values, style in zip(([goal] if goal else [], ratios[met], ratios[~met]), styles.values()):
            axes.plot(values, [row] * len(values), **style)
    axes.set(xscale="log", xlabel="ratio (to the right, spkit is further ahead)", ylim=(len(targets) - 0.5, -0.5))
    axes.set_xticks([0.5, 0.7, 1, 1.5, 2, 3, 5], ["0.5", "0.7", "1", "1.5", "2", "3", "5"])
    axes.set_yticks(range(len(targets)), [target.name for target in targets], fontsize="small")
    axes.minorticks_off()
    axes.grid()
    legend([axes], styles)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv")
    parser.add_argument("--figure", default="runs/race.png")
    args = parser.parse_args()
    table = pd.read_csv(args.csv)
    if len(wrong := table[table.right.eq(False)]):
        sys.exit(f"These gave wrong results:\n{wrong[['heat', *POINT, 'entrant']]}")
    targets = [*ulysses_targets(table), *ring_targets(table), *pack_targets(table)]
    print(markdown(targets))
    draw(targets).savefig(args.figure, dpi=120)


if __name__ == "__main__":
    main()

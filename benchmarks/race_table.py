"""The race's CSV as the Markdown of docs/benchmarks.md: python benchmarks/race_table.py runs/race.csv"""

import sys
from collections.abc import Iterable, Iterator

import pandas as pd

import spkit

POINT = ["model", "world_size", "seq_len"]
MEASURES = {
    "exchange_ms": "exchange",
    "forward_ms": "forward",
    "both_ms": "with backward",
    "peak_bytes": "peak memory",
    "bytes_wire": "wire",
}


def markdown(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def cell(rows: pd.DataFrame, measure: str) -> str:
    ours, peers = rows.loc["spkit"], rows[measure].drop("spkit")
    if measure.endswith("_ms"):
        spread = ours[measure.replace("_ms", "_iqr_ms")] / 2 / ours[measure]
        value = f"{ours[measure]:,.{int(ours[measure] < 100)}f} ±{spread:.0%}"
    else:
        value = f"{ours[measure] / 2**20:,.1f}"
    return f"{value} · **{peers.min() / ours[measure]:.2f}** {peers.idxmin()[0]}"


def targets(table: pd.DataFrame) -> Iterator[tuple[str, float, pd.Series]]:
    """Each target, the ratio that meets it, and the ratios found."""
    wide = table.pivot(index=POINT, columns="library")
    problems = [spkit.Problem.of(model, seq_len, ranks, causal=True) for model, ranks, seq_len in wide.index]
    uneven = pd.Series([p.geometry.heads % p.padding.world_size > 0 for p in problems], wide.index)
    work = pd.Series([spkit.predict(p, "inner").imbalance / spkit.predict(p).imbalance for p in problems], wide.index)
    seq_len = wide.index.get_level_values("seq_len")

    def over(measure: str, *peers: str) -> pd.Series:
        return wide[measure][list(peers or ("xtuner", "yunchang", "deepspeed"))].min(axis=1) / wide[measure]["spkit"]

    for measure in ("forward_ms", "both_ms"):
        name = f"P does not divide H, {MEASURES[measure]}"
        yield f"{name}: speed over xtuner's at S = 2,048", 2, over(measure, "xtuner")[uneven & (seq_len == 2048)]
        yield (
            f"{name}: that over the work ratio, at longer S",
            0.9,
            (over(measure, "xtuner") / work)[uneven & (seq_len > 2048)],
        )
        yield f"{name}: speed over DeepSpeed's", 1, over(measure, "deepspeed")[uneven].dropna()
    yield (
        "P divides H, exchange: speed over the fastest peer's at S = 64",
        1.3,
        over("exchange_ms")[~uneven & (seq_len == 64)],
    )
    yield "P divides H, exchange: the same at every S", 1, over("exchange_ms")[~uneven]
    yield "Peak memory: the leanest peer's over spkit's", 1, over("peak_bytes")
    per_token = (wide["peak_bytes"]["spkit"] / seq_len).unstack("seq_len")
    if {512, 8192} <= set(per_token):
        yield "Peak memory a token: at S = 512 over at S = 8,192", 0.9, per_token[512] / per_token[8192]


def main(path: str) -> None:
    table = pd.read_csv(path)
    if not table.right.all():
        sys.exit(f"These gave wrong results:\n{table[~table.right][[*POINT, 'library']]}")
    met = (
        (name, goal, f"{ratios.min():.2f} to {ratios.max():.2f}", f"{(ratios >= goal).sum()} of {len(ratios)}")
        for name, goal, ratios in targets(table)
        if len(ratios)
    )
    print(markdown(["target", "goal", "found", "met at"], met), end="\n\n")
    groups = table.groupby(POINT, sort=False)
    rows = ([*point, *(cell(rows.set_index("library"), measure) for measure in MEASURES)] for point, rows in groups)
    header = [f"{name} ({'ms' if measure.endswith('_ms') else 'MiB'})" for measure, name in MEASURES.items()]
    print(markdown(["model", "P", "S", *header], sorted(rows, key=lambda row: row[:3])))


if __name__ == "__main__":
    main(sys.argv[1])

"""Beyond this machine: predicted and traced costs, and the published figures beside ours."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import pandas as pd
import torch

from spkit.errors import Unsupported
from spkit.lab.documents import Documents
from spkit.lab.run import Run
from spkit.lab.study import Point, Row
from spkit.layout.chips import CHIPS
from spkit.layout.cost import predict
from spkit.layout.problem import Problem
from spkit.meter.dry_run import dry_run, fake_rank, traced_bytes
from spkit.meter.meter import Meter
from spkit.models import Geometry, load_model
from spkit.ops.collectives import all_gather, all_reduce, reduce_scatter
from spkit.ops.ulysses import ulysses_attention
from spkit.studies.attention import PLAIN, options, points_shared, predicted
from spkit.text.display import bytes_text

Job = tuple[Row, Callable[[], Row]]

_MOST_RANKS_CONFIRMED = 64  # a dry run takes its ranks one after another


def _work_out(strategy: str, point: Point, trace: bool) -> Row:
    try:
        row = dict(PLAIN.predict(point)) if strategy == PLAIN.name else predicted(strategy, point)
    except Unsupported as error:
        return {"status": "unsupported", "reason": str(error)}
    if trace:
        row["bytes_metered"] = sum(_dry_run(strategy, point))
        if row["bytes_metered"] != row["bytes_predicted"]:
            return {**row, "status": "wrong", "reason": "the traced bytes differ from the prediction"}
    return {**row, "status": "ok"}


def _dry_run(strategy: str, point: Point) -> tuple[int, ...]:
    if strategy == PLAIN.name:
        plain = partial(ulysses_attention, seq_len=point.seq_len, causal=point.causal, order=point.padding)
        return traced_bytes(point.problem, plain)
    return dry_run(point.problem, **options(strategy, point.world_size))


def predictions(points: Iterable[Point], strategies: Iterable[str]) -> list[Job]:
    """Jobs for `Run.record`, by arithmetic alone."""
    return [(p.row(s, "", "predicted"), partial(_work_out, s, p, False)) for p in points for s in strategies]


def every_kind(points: Iterable[Point]) -> list[Job]:
    """Jobs for `plots.cheapest`: auto and Ulysses for each kind of attention layer that the points' models have.

    A point's own window overrules the layer's. A latent gets a row of its own, against Ulysses on the expanded heads.
    """
    jobs: list[Job] = []
    for point in points:
        for attention in load_model(point.model).attentions:
            geometry = replace(attention.geometry, name=point.model.name)
            layer = replace(point, model=geometry, window=point.window or attention.window)
            if attention.chunk:  # to a mask, a chunk is a document
                layer = replace(layer, documents=point.documents or Documents((attention.chunk,)))
            jobs += predictions([layer], ["auto", "ulysses"])
            if attention.latent:
                named = replace(layer, model=replace(geometry, name=f"{geometry.name}, latent"))
                jobs.append((named.row("auto", "", "predicted"), partial(_on_the_latent, layer, attention.latent)))
                jobs += predictions([named], ["ulysses"])
    return jobs


def _on_the_latent(point: Point, latent: Geometry) -> Row:
    try:
        cost = predict(replace(point.problem, geometry=latent, latent=True), "auto")
    except Unsupported as error:
        return {"status": "unsupported", "reason": str(error)}
    return {"bytes_predicted": cost.bytes_total, "plan": cost.name, "work_imbalance": cost.imbalance, "status": "ok"}


def traces(points: Iterable[Point], strategies: Iterable[str]) -> list[Job]:
    """Jobs for `Run.record`, by metering the real code on meta tensors."""
    return [(p.row(s, "meta", "traced"), partial(_work_out, s, p, True)) for p in points for s in strategies]


def planned(run: Run, strategies: Sequence[str]) -> list[Job]:
    """Jobs for `Run.record`: the run's lengths and ranks with its planned ones, less the points that it measures.

    For each number of ranks, a dry run confirms the shortest and the longest of those predictions.
    """
    settings, jobs = run.settings, []
    chip = settings["chip"] or CHIPS.get(run.ranks.chip)
    for world_size in sorted({*settings["world_size"], *(settings["planned_world_sizes"] or ())}):
        lengths = {*settings["seq_lens"], *(settings["planned_seq_lens"] or ())}
        if world_size in settings["world_size"]:
            lengths -= set(settings["seq_lens"])
        for length in sorted(lengths):
            is_confirmed = length in (min(lengths), max(lengths)) and world_size <= _MOST_RANKS_CONFIRMED
            points = run.points(seq_lens=length, world_size=world_size, chip=chip)
            jobs += traces(points, strategies) if is_confirmed else predictions(points, strategies)
    return jobs


def furthest(table: pd.DataFrame) -> Iterator[str]:
    """One sentence on the bytes at the longest length on the most ranks, which says whether they were measured."""
    rows = table[~table.control & (table.status == "ok")].dropna(subset="bytes_predicted")
    for name in ("seq_len", "world_size"):
        rows = rows[rows[name] == rows[name].max()]
    for _, same in rows.groupby(points_shared(rows), dropna=False, sort=False):
        first = same.iloc[0]
        sent = ", ".join(f"{bytes_text(row.bytes_predicted)} by {row.method}" for row in same.itertuples())
        how = "measured" if first.source in ("measured", "emulated") else "predicted, not measured"
        yield (
            f"For {first.model} in {first['dtype']} at S = {first.seq_len:,} on {first.world_size} ranks, one layer's "
            f"forward pass sends {sent} ({how})."
        )


def _scatter_and_gather_over_all_reduce(world_size: int) -> float:
    x = torch.empty(4096, 64, device="meta")
    with fake_rank(0, world_size):
        with Meter() as pair:
            all_gather(reduce_scatter(x), len(x))
        with Meter() as single:
            all_reduce(x)
    return pair.bytes_sent / single.bytes_sent


def published() -> pd.DataFrame:
    """Each paper's formula, evaluated, beside spkit's own count for the same case."""
    seq_len, ranks, mib = 32768, 8, 2**20
    plain = Problem.of("wan2.1-1.3b", seq_len, 4, dtype="bfloat16")  # K = H, as the first two papers assume
    grouped = Problem.of("llama-3.1-8b", seq_len, ranks, dtype="bfloat16")
    ulysses = 4 * seq_len * plain.geometry.heads * plain.geometry.head_dim / 4 * 2 / mib
    cost, case = predict(plain), "Wan2.1-1.3B, S = 32,768, P = 4, bf16"
    own_piece = "The paper counts the piece that a rank keeps. Without it, the factor is (P-1)/P = 3/4."
    rows = [
        (
            "DeepSpeed-Ulysses", f"MiB a rank, forward; {case}",
            ulysses, cost.bytes_by_rank[0] / mib, "predicted", own_piece,
        ),
        (
            "USP (arXiv 2405.07719, table 2)", f"MiB a rank, forward and backward; {case}",
            2 * ulysses, (cost.bytes_total + cost.bytes_backward) / 4 / mib, "predicted", own_piece,
        ),
        (
            "LoongTrain (arXiv 2406.18485, 4.5)", "MiB a rank, forward; Llama-3.1-8B, S = 32,768, P = 8, bf16",
            70, predict(grouped).bytes_by_rank[0] / mib, "predicted",
            "It keeps (P-1)/P, and sends K and V at their own size.",
        ),
        (
            "Korthikanti et al. (arXiv 2205.05198, 4.2.2)", "reduce-scatter and all-gather, over all-reduce; P = 8",
            1, _scatter_and_gather_over_all_reduce(ranks), "traced",
            "Equal where P divides S. Otherwise pad rows add to it.",
        ),
    ]  # fmt: skip
    return pd.DataFrame(rows, columns=["paper", "quantity", "published", "spkit", "source", "explanation"])


def agreement(papers: pd.DataFrame) -> Iterator[str]:
    for row in papers.itertuples():
        yield f"{row.paper}: spkit counts {row.spkit / row.published:.2f} times its figure."

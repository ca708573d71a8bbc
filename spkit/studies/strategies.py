"""Beyond this machine: predicted and traced costs, and the published figures beside ours."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import pandas as pd
import torch

from spkit.errors import Unsupported
from spkit.lab.documents import Documents
from spkit.lab.study import Point, Row
from spkit.layout.cost import predict
from spkit.layout.problem import Problem
from spkit.meter.dry_run import dry_run, fake_rank
from spkit.meter.meter import Meter
from spkit.models import Geometry, load_model
from spkit.ops.collectives import all_gather, all_reduce, reduce_scatter
from spkit.studies.attention import options, predicted

Job = tuple[Row, Callable[[], Row]]


def _work_out(strategy: str, point: Point, trace: bool) -> Row:
    try:
        row = predicted(strategy, point)
    except Unsupported as error:
        return {"status": "unsupported", "reason": str(error)}
    if trace:
        row["bytes_metered"] = sum(dry_run(point.problem, **options(strategy, point.world_size)))
        if row["bytes_metered"] != row["bytes_predicted"]:
            return {**row, "status": "wrong", "reason": "the traced bytes differ from the prediction"}
    return {**row, "status": "ok"}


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

"""`spkit plan --world-size`: every strategy for one layer of each kind that the model has."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import spkit
from spkit.errors import Unsupported
from spkit.lab import parameters
from spkit.layout.cost import WORK_SLACK_PERCENT, Cost
from spkit.layout.padding import ALL_ORDERS
from spkit.layout.problem import Problem
from spkit.models import Attention, Model, load_model
from spkit.models.layers import Layer
from spkit.planner.layer import HEADER, cheaper_order, compare, costs, pick_for
from spkit.planner.question import pack
from spkit.planner.work import bounds_of
from spkit.text.display import bytes_text, count_text, text_table

LinkSpeed = tuple[float, float] | None  # GB/s and microseconds


class _Case(NamedTuple):
    model: Model
    attention: Attention
    problem: Problem
    order: str
    documents: int


def plan_layers(
    as_json: bool,
    bandwidth_gb_s: str | None = None,
    latency_us: str | None = None,
    dry_run: bool = False,
    **options: Any,
) -> int:
    if latency_us and not bandwidth_gb_s:
        raise ValueError("--latency-us needs --bandwidth-gb-s too, to estimate a time.")
    link = None
    if bandwidth_gb_s:
        latency = parameters.positive("--latency-us", latency_us) if latency_us not in (None, "0") else 0
        link = parameters.positive("--bandwidth-gb-s", bandwidth_gb_s), latency
    cases = list(_cases(**options))
    rows: list[dict[str, Any]] = []
    status = 0
    for case in cases:
        pick, traced = pick_for(case.problem), None
        if isinstance(pick, Cost) and dry_run:
            traced = spkit.dry_run(case.problem, **pick.options)
        if isinstance(pick, Unsupported) or traced not in (None, pick.bytes_by_rank):
            status = 1
        if as_json:
            rows += _rows(case, pick, link, traced)
        else:
            print(_heading(case), *_lines(case, pick, link, traced), "", sep="\n")
    if as_json:
        print(json.dumps(rows, indent=1))
    else:
        for model in dict.fromkeys(case.model for case in cases if case.model.notes):
            print(f"Of {model.name}:", *model.notes, "", sep="\n")
    return status


def _cases(
    model: str, seq_len: str, batch: str, order: str = "contiguous", window: str | None = None, **rest: Any
) -> Iterator[_Case]:
    settings = parameters.parse({"causal": False, "chip": None, "documents": None, "seed": 0} | rest)
    axes: list[list[Any]] = [
        parameters.several(lambda _, name: _with_window(load_model(name), window))("model", model),
        *(settings[name] for name in ("world_size", "dtype", "causal")),
        parameters.several(parameters.choice(ALL_ORDERS))("order", order),
        settings["documents"],
        parameters.several(parameters.integer)("--seq-len", seq_len),
    ]
    for each, world_size, dtype, causal, order_name, documents, length in product(*axes):
        bounds = pack(documents, length, settings["seed"])
        for attention in each.attentions:
            for geometry in filter(None, (attention.geometry, attention.latent)):
                problem = Problem.of(
                    geometry, length, world_size, dtype=dtype, causal=causal, order=order_name, chip=settings["chip"],
                    batch=parameters.integer("--batch", batch), window=attention.window,
                    cu_seqlens=bounds_of(attention, length, bounds), latent=geometry is attention.latent,
                )  # fmt: skip
                yield _Case(each, attention, problem, order_name, len(bounds) - 1 if bounds else 0)


def _with_window(model: Model, window: str | None) -> Model:
    """On every attention layer, in place of its own window or chunks."""
    if not window:
        return model
    size = parameters.integer("--window", window)
    layers = (
        Layer(replace(mixer, window=size, chunk=None) if isinstance(mixer, Attention) else mixer, mlp)
        for mixer, mlp in model.layers
    )
    return replace(model, layers=tuple(layers))


def _heading(case: _Case) -> str:
    problem, sizes = case.problem, case.problem.geometry
    words = [f"{case.model.name} ({sizes.heads}/{sizes.kv_heads} heads of {sizes.head_dim})"]
    words += [f"S = {problem.padding.seq_len:,}", f"P = {problem.padding.world_size}", f"B = {problem.batch}"]
    words += [problem.dtype, "causal" if problem.mask.causal else "non-causal", case.order]
    if problem.mask.window:
        words.append(f"window {problem.mask.window}")
    if case.documents:
        words.append(f"a pack of {count_text(case.documents, 'document')}")
    if problem.chip:
        words.append(problem.chip.title)
    return ", ".join(words)


def _lines(case: _Case, pick: Cost | Unsupported, link: LinkSpeed, traced: tuple[int, ...] | None) -> Iterator[str]:
    if isinstance(pick, Unsupported):
        yield f"No strategy can run. {pick}"
        return
    yield "Predicted, for one attention layer's forward pass:\n"
    yield text_table([*HEADER[:-1], *(["estimated time"] if link else []), HEADER[-1]], compare(case.problem, link))
    call = ", ".join(f"{name}={json.dumps(value)}" for name, value in _options(case, pick).items())
    yield f"\nPick: {call}, the fewest bytes among plans within {WORK_SLACK_PERCENT}% of the best balance of work."
    if traced:
        same = "as predicted on every rank" if traced == pick.bytes_by_rank else "which DIFFERS from the prediction"
        yield f"Traced on meta tensors: {sum(traced):,} bytes, {same}."
    yield from _notes(case, pick)


def _options(case: _Case, cost: Cost) -> dict[str, Any]:
    return cost.options | ({"v_dim": case.problem.geometry.v_dim} if case.problem.latent else {})


def _notes(case: _Case, pick: Cost) -> Iterator[str]:
    model, attention, problem = case.model, case.attention, case.problem
    if rival := cheaper_order(problem):
        order, cost = rival
        yield (
            f"Note: with --order {order}, {cost.name} would send {bytes_text(cost.bytes_total)}, "
            f"in place of {bytes_text(pick.bytes_total)}."
        )
    if len(model.mixers) > 1 or attention.latent or attention.chunk:
        yield f"Note: this is for {model.attentions[attention]} of its {len(model.layers)} layers: {attention}."
    if problem.latent:
        absorbed, expanded = (sizes.head_dim + sizes.v_dim for sizes in (problem.geometry, attention.geometry))
        yield f"Note: here the latent travels in place of K and V, for {absorbed / expanded:.1f} times the FLOPs."


def _rows(case: _Case, pick: Cost | Unsupported, link: LinkSpeed, traced: tuple[int, ...] | None) -> Iterator[dict]:
    problem, notes = case.problem, _notes(case, pick) if isinstance(pick, Cost) else []
    setting = {
        "model": case.model.name, "kind": str(case.attention), "layers": case.model.attentions[case.attention],
        "latent": problem.latent, "seq_len": problem.padding.seq_len, "world_size": problem.padding.world_size,
        "batch": problem.batch, "dtype": problem.dtype, "causal": problem.mask.causal, "order": case.order,
        "window": problem.mask.window, "notes": [*notes, *case.model.notes],
    }  # fmt: skip
    for name, cost in costs(problem).items():
        row = setting | {"strategy": name, "runs": isinstance(cost, Cost), "pick": False}
        if isinstance(cost, Unsupported):
            yield row | {"reason": str(cost)}
            continue
        is_pick = isinstance(pick, Cost) and name == pick.name
        yield row | {
            "pick": is_pick,
            "options": _options(case, cost),
            "bytes_total": cost.bytes_total,
            "bytes_busiest_rank": max(cost.bytes_by_rank),
            "bytes_traced": sum(traced) if traced and is_pick else None,
            "work_imbalance": cost.imbalance,
            "buffer_bytes": cost.buffer_bytes,
            "estimated_communication_ms": cost.time_ms(*link) if link else None,
        }

"""One attention layer on P ranks: every strategy's predicted cost side by side, for `spkit plan` and the sliders."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from spkit.errors import MAX_PLANNED_CARDS, Unsupported
from spkit.lab import parameters
from spkit.layout.cost import WORK_SLACK_PERCENT, Cost, divisors, is_as_balanced, predict
from spkit.layout.padding import ALL_ORDERS, find_layout
from spkit.layout.problem import Problem
from spkit.models import Attention, Model, load_model
from spkit.models.layers import Layer
from spkit.planner.question import pack
from spkit.planner.work import MUCH_CHEAPER, bounds_of, orders_for
from spkit.text.display import bytes_text, count_text, text_table
from spkit.text.values import choice, integer, several

HEADER = ("strategy", "bytes", "busiest rank", "work imbalance", "buffers", "runs")


LinkSpeed = tuple[float, float] | None  # GB/s and microseconds


def _whole_key_plans(world_size: int) -> list[tuple[str, str, int | None]]:
    """Each plan's name, and the strategy and head_ranks that ask for it."""
    hybrids = [(f"hybrid {n}", "hybrid", n) for n in divisors(world_size)[-2:0:-1]]
    return [("ulysses", "ulysses", None), *hybrids, ("gather_kv", "gather_kv", None), ("inner", "inner", None)]


def pick_for(problem: Problem) -> Cost | Unsupported:
    return _attempt(problem, "auto")


def _attempt(problem: Problem, strategy: str, head_ranks: int | None = None) -> Cost | Unsupported:
    try:
        return predict(problem, strategy, head_ranks)
    except Unsupported as refusal:
        return refusal


def costs(problem: Problem) -> dict[str, Cost | Unsupported]:
    """By name. Of the many plans that split the keys, only one that `auto` picks is among them."""
    asked = [*_whole_key_plans(problem.padding.world_size), ("ring", "ring", None)]
    found = {name: _attempt(problem, strategy, head_ranks) for name, strategy, head_ranks in asked}
    if isinstance(pick := pick_for(problem), Cost):
        found[pick.name] = pick
    return found


def compare(problem: Problem, link: LinkSpeed = None) -> Iterator[list[str]]:
    """Rows under HEADER. Given a link's GB/s and microseconds, the estimated time comes before the last column."""
    pick = pick_for(problem)
    for name, cost in costs(problem).items():
        if isinstance(cost, Unsupported):
            yield [name, *["-"] * (len(HEADER) - 2 + bool(link)), f"no. {cost}"]
            continue
        runs = "yes, by all-gather" if problem.by_gather else "yes"
        yield [
            name,
            bytes_text(cost.bytes_total),
            bytes_text(max(cost.bytes_by_rank)),
            f"{cost.imbalance:.2f}",
            bytes_text(cost.buffer_bytes),
            *([f"{cost.time_ms(*link):,.3f} ms"] if link else []),
            f"{runs}  ← the pick" if isinstance(pick, Cost) and name == pick.name else runs,
        ]


def cheaper_order(problem: Problem) -> tuple[str, Cost] | None:
    """The order in which `auto` would send the least, where that is much less and its work is no worse balanced."""
    layout, mask, pick = problem.padding, problem.mask, predict(problem, "auto")
    # Weighing every plan again would double the wait for a very large group.
    options: dict[str, Any] = {"strategy": "auto"} if layout.world_size <= MAX_PLANNED_CARDS else pick.options
    rivals = []
    for order in orders_for(mask.causal, has_documents=len(mask.bounds) > 2):
        cost = predict(replace(problem, padding=find_layout(order, layout.seq_len, layout.world_size, mask)), **options)
        if cost.bytes_total < MUCH_CHEAPER * pick.bytes_total and is_as_balanced(cost.most_work, pick.most_work):
            rivals.append((order, cost))
    return min(rivals, key=lambda rival: rival[1].bytes_total, default=None)


class LayerQuestion(NamedTuple):
    model: Model
    attention: Attention
    problem: Problem
    order: str
    documents: int
    read: str = ""  # what those were drawn from


def layer_questions(
    model: str, seq_len: str, batch: str, order: str = "contiguous", window: str | None = None, **rest: Any
) -> Iterator[LayerQuestion]:
    settings = parameters.parse({"causal": False, "chip": None, "documents": None, "seed": 0} | rest)
    axes: list[list[Any]] = [
        several(lambda _, name: _with_window(load_model(name), window))("model", model),
        *(settings[name] for name in ("world_size", "dtype", "causal")),
        several(choice(ALL_ORDERS))("order", order),
        settings["documents"],
        several(integer)("--seq-len", seq_len),
    ]
    for each, world_size, dtype, causal, order_name, documents, length in product(*axes):
        bounds = pack(documents, length, settings["seed"])
        for attention in each.attentions:
            for geometry in filter(None, (attention.geometry, attention.latent)):
                problem = Problem.of(
                    geometry, length, world_size, dtype=dtype, causal=causal, order=order_name, chip=settings["chip"],
                    batch=integer("--batch", batch), window=attention.window,
                    cu_seqlens=bounds_of(attention, length, bounds), latent=geometry is attention.latent,
                )  # fmt: skip
                read = documents.summary if documents else ""
                yield LayerQuestion(each, attention, problem, order_name, len(bounds) - 1 if bounds else 0, read)


def _with_window(model: Model, window: str | None) -> Model:
    """On every attention layer, in place of its own window or chunks."""
    if not window:
        return model
    size = integer("--window", window)
    layers = (
        Layer(replace(mixer, window=size, chunk=None) if isinstance(mixer, Attention) else mixer, mlp)
        for mixer, mlp in model.layers
    )
    return replace(model, layers=tuple(layers))


def layer_heading(question: LayerQuestion) -> str:
    problem, sizes = question.problem, question.problem.geometry
    words = [f"{question.model.name} ({sizes.heads}/{sizes.kv_heads} heads of {sizes.head_dim})"]
    words += [f"S = {problem.padding.seq_len:,}", f"P = {problem.padding.world_size}", f"B = {problem.batch}"]
    words += [problem.dtype, "causal" if problem.mask.causal else "non-causal", question.order]
    if problem.mask.window:
        words.append(f"window {problem.mask.window}")
    if question.documents:
        words.append(f"a pack of {count_text(question.documents, 'document')}")
    if problem.chip:
        words.append(problem.chip.title)
    return ", ".join(words)


def layer_lines(
    question: LayerQuestion, pick: Cost | Unsupported, link: LinkSpeed, traced: tuple[int, ...] | None
) -> Iterator[str]:
    if isinstance(pick, Unsupported):
        yield f"No strategy can run. {pick}"
        return
    yield "Predicted, for one attention layer's forward pass:\n"
    yield text_table([*HEADER[:-1], *(["estimated time"] if link else []), HEADER[-1]], compare(question.problem, link))
    call = ", ".join(f"{name}={json.dumps(value)}" for name, value in _options(question, pick).items())
    yield f"\nPick: {call}, the fewest bytes among plans within {WORK_SLACK_PERCENT}% of the best balance of work."
    if traced:
        same = "as predicted on every rank" if traced == pick.bytes_by_rank else "which DIFFERS from the prediction"
        yield f"Traced on meta tensors: {sum(traced):,} bytes, {same}."
    yield from _notes(question, pick)


def _options(question: LayerQuestion, cost: Cost) -> dict[str, Any]:
    return cost.options | ({"v_dim": question.problem.geometry.v_dim} if question.problem.latent else {})


def _notes(question: LayerQuestion, pick: Cost) -> Iterator[str]:
    model, attention, problem = question.model, question.attention, question.problem
    if question.read:
        yield question.read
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


def layer_rows(
    question: LayerQuestion, pick: Cost | Unsupported, link: LinkSpeed, traced: tuple[int, ...] | None
) -> Iterator[dict]:
    problem, notes = question.problem, _notes(question, pick) if isinstance(pick, Cost) else []
    setting = {
        "model": question.model.name, "kind": str(question.attention),
        "layers": question.model.attentions[question.attention],
        "latent": problem.latent, "seq_len": problem.padding.seq_len, "world_size": problem.padding.world_size,
        "batch": problem.batch, "dtype": problem.dtype, "causal": problem.mask.causal, "order": question.order,
        "window": problem.mask.window, "notes": [*notes, *question.model.notes],
    }  # fmt: skip
    for name, cost in costs(problem).items():
        row = setting | {"strategy": name, "runs": isinstance(cost, Cost), "pick": False}
        if isinstance(cost, Unsupported):
            yield row | {"reason": str(cost)}
            continue
        is_pick = isinstance(pick, Cost) and name == pick.name
        yield row | {
            "pick": is_pick,
            "options": _options(question, cost),
            "bytes_total": cost.bytes_total,
            "bytes_busiest_rank": max(cost.bytes_by_rank),
            "bytes_traced": sum(traced) if traced and is_pick else None,
            "work_imbalance": cost.imbalance,
            "buffer_bytes": cost.buffer_bytes,
            "estimated_communication_ms": cost.time_ms(*link) if link else None,
        }

"""Every layout of one workload side by side: the pick, its reason, and what the figures leave out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from spkit.errors import Unsupported
from spkit.layout.cost import WORK_SLACK_PERCENT, divisors
from spkit.planner.cluster import BETWEEN_WEIGHT, Cluster, best_first
from spkit.planner.step import Step
from spkit.planner.work import MUCH_CHEAPER, Split, Workload, orders_for
from spkit.text.display import bytes_text, count_text

_NEAR_TIE = 1.05
_TIGHT = 0.1  # of a card's memory, left over


@dataclass(frozen=True, eq=False)
class Answer:
    work: Workload
    cluster: Cluster
    tps: Sequence[int] = ()  # by default, all that divide the cards
    orders: Sequence[str] = ()  # by default, all that suit the mask
    read: Sequence[str] = ()  # what the user's files were read as

    @cached_property
    def outcomes(self) -> dict[Split, Step | Unsupported]:
        """Each layout in its best order, or why it cannot run."""
        outcomes: dict[Split, Step | Unsupported] = {}
        for split in self._splits():
            try:
                outcomes[split] = self._in_best_order(split, self.orders)
            except Unsupported as refusal:
                outcomes[split] = refusal
        return outcomes

    def _splits(self) -> Iterator[Split]:
        for tp in self.tps or divisors(self.cluster.cards):
            yield (split := Split(tp, self.cluster.cards // tp))
            if self.work.phase == "decode" and split.sp > 1:
                yield replace(split, shards_cache=True)

    def _in_best_order(self, split: Split, orders: Sequence[str]) -> Step:
        if self.work.phase == "decode":
            orders = [""]
        elif split.sp == 1:
            orders = ["contiguous"]
        orders = orders or orders_for(self.work.causal, bool(self.work.cu_seqlens))
        steps = [Step(self.work, self.cluster, replace(split, order=order)) for order in orders]
        return _ranked(_fitting(steps) or steps)[0]

    @property
    def steps(self) -> list[Step]:
        return [outcome for outcome in self.outcomes.values() if isinstance(outcome, Step)]

    @cached_property
    def ranking(self) -> list[Step]:
        """The layouts that fit, best first."""
        return _ranked(fitting) if (fitting := _fitting(self.steps)) else []

    @property
    def pick(self) -> Step | None:
        return self.ranking[0] if self.ranking else None

    @property
    def reason(self) -> str:
        if not self.steps:
            return "No layout can run."
        if not self.pick:
            leanest = min(self.steps, key=lambda step: step.memory_bytes)
            return (
                f"No layout fits. The leanest, {leanest.split.label}, needs {bytes_text(leanest.memory_bytes)} a card."
            )
        verb, price = "fit" if self.cluster.memory_bytes else "run", self.pick.price
        if len(self.ranking) == 1:
            return f"It is the only layout that {verb}s."
        among, second = f"the {len(self.ranking)} layouts that {verb}", self.ranking[1]
        if price.total_s and second.price.total_s:
            ratio = second.price.total_s / price.total_s
            tie = ", which is a near tie" if ratio < _NEAR_TIE else ""
            return (
                f"It has the least estimated time of {among}. {second.split.label} takes {ratio - 1:.1%} longer{tie}."
            )
        if price.communication_s is not None:
            measure = "the least estimated time in communication"
        elif self.cluster.servers > 1:
            measure = f"the fewest bytes (each between servers counting as {BETWEEN_WEIGHT})"
        else:
            measure = "the fewest bytes"
        return f"Of {among}, it has {measure}, among those within {WORK_SLACK_PERCENT}% of the best balance of work."

    @property
    def conclusion(self) -> str:
        return f"Pick: {self.pick.split.label}. {self.reason}" if self.pick else self.reason

    @cached_property
    def notes(self) -> list[str]:
        return [*self.read, *self.work.model.notes, *self._alternatives(), *self._caveats()]

    def _alternatives(self) -> Iterator[str]:
        if not (pick := self.pick) or self.work.phase == "decode":
            return
        if self.orders and (free := self._in_best_order(pick.split, ())).bytes_total <= MUCH_CHEAPER * pick.bytes_total:
            yield (
                f"In {free.split.order} order, {pick.split.name} would send {bytes_text(free.bytes_total)} in all, "
                f"in place of {bytes_text(pick.bytes_total)}."
            )
        with_sp = [step.split for step in (pick, *self.steps) if step.split.sp > 1]
        if with_sp and any(attention.latent for attention in self.work.model.attentions):
            yield from self._latent_beside_expanded(with_sp[0])

    def _latent_beside_expanded(self, split: Split) -> Iterator[str]:
        """By bytes alone, since time or memory may have hidden the form that sends less."""
        bare = Cluster(self.cluster.servers, self.cluster.cards_per_server, chip=self.cluster.chip)
        step = replace(self, cluster=bare)._in_best_order(split, self.orders)
        plans = next(plans for attention, plans in step.weighed_plans.items() if attention.latent)
        latent, expanded = (next(plan for plan in plans if plan.latent == form) for form in (True, False))
        yield (
            f"At {split.name} in {step.split.order} order, a layer sends {bytes_text(latent.exchange.bytes_total)} in "
            f"all by {latent.name}, and {bytes_text(expanded.exchange.bytes_total)} by {expanded.name} on the expanded "
            f"heads. Attention on the latent takes {latent.flops / expanded.flops:.1f} times the FLOPs."
        )

    def _caveats(self) -> Iterator[str]:
        cluster, is_decode = self.cluster, self.work.phase == "decode"
        if any(cluster.cards_per_server % step.split.weight_ways for step in self.steps):
            yield (
                "Where the weights are split across servers, an all-reduce is counted as a direct exchange between "
                "all pairs of cards. A hierarchical one sends less between servers."
            )
        if not cluster.memory_bytes:
            yield "Give memory to see which layouts fit. Without it, the pick may not."
        else:
            yield "Memory leaves out the runtime, its communicators and fragmentation, so keep a few GiB spare."
            if self.pick and (spare := cluster.memory_bytes - self.pick.memory_bytes) < _TIGHT * cluster.memory_bytes:
                yield f"The pick is a tight fit: it leaves {bytes_text(spare)} of a card."
        is_linked = cluster.link_gb_s or cluster.timings
        if lacking := [name for name, known in (("link_gb_s", is_linked), ("tflops", cluster.tflops)) if not known]:
            yield f"For estimated times, give {' and '.join(lacking)}, or timings from spkit doctor."
        if is_decode and cluster.tflops and not cluster.memory_gb_s:
            yield "Compute counts FLOPs alone, but decode mostly waits for weights and cache. Give memory_gb_s."
        if is_decode and cluster.link_gb_s and not cluster.latency_us:
            yield "Communication counts bytes alone, but decode's messages are small. Give latency_us."

    @property
    def heading(self) -> str:
        work, cluster = self.work, self.cluster
        servers = f"{count_text(cluster.servers, 'server')} of {count_text(cluster.cards_per_server, 'card')}"
        words = [f"{work.model.name} on {servers}"]
        if cluster.chip:
            words.append(cluster.chip.title)
        if cluster.memory_bytes:
            words.append(f"{bytes_text(cluster.memory_bytes)} each")
        words += [work.phase, f"S = {work.seq_len:,}", f"B = {work.batch}", work.dtype]
        words.append("causal" if work.causal else "non-causal")
        if work.weight_bits:
            words.append(f"{work.weight_bits}-bit weights")
        if work.cu_seqlens:
            words.append(f"a pack of {count_text(len(work.cu_seqlens) - 1, 'document')}")
        return ", ".join(words)

    def rows(self) -> Iterator[dict[str, Any]]:
        """One for each layout. Its bytes and times are those of the busiest card, and None where they are unknown."""
        work, cluster = self.work, self.cluster
        for split, outcome in self.outcomes.items():
            row = {
                "model": work.model.name, "phase": work.phase, "seq_len": work.seq_len, "batch": work.batch,
                "dtype": work.dtype, "causal": work.causal, "servers": cluster.servers,
                "cards_per_server": cluster.cards_per_server, "card_memory_bytes": cluster.memory_bytes,
                "layout": split.label, "tp": split.tp, "sp": split.sp,
                "cache_sharded": split.shards_cache or (work.phase == "prefill" and split.sp > 1),
                "runs": isinstance(outcome, Step), "pick": outcome is self.pick,
            }  # fmt: skip
            if isinstance(outcome, Step):
                row |= {name: figure(outcome) for name, figure in _FIGURES.items()}
                row["reason"] = self.reason if outcome is self.pick or not self.pick else ""
            else:
                row |= dict.fromkeys(_FIGURES) | {"reason": str(outcome)}
            yield row


def _fitting(steps: list[Step]) -> list[Step]:
    return [step for step in steps if step.fits is not False]


def _ranked(steps: list[Step]) -> list[Step]:
    return best_first({step: step.price for step in steps})


def _plans_text(step: Step) -> str:
    if len(names := {plan.name for plan in step.plans.values()}) == 1:
        return names.pop()
    return "; ".join(dict.fromkeys(f"{kind.kind}: {plan.name}" for kind, plan in step.plans.items()))


def _ms(seconds: float | None) -> float | None:
    return None if seconds is None else 1e3 * seconds


_FIGURES: dict[str, Callable[[Step], Any]] = {
    "order": lambda step: step.split.order or None,
    "attention": _plans_text,
    "plans": lambda step: [
        {"layers": step.work.model.attentions[kind], "kind": str(kind), "latent": plan.latent, "options": plan.options}
        for kind, plan in step.plans.items()
    ],
    "bytes_within": lambda step: step.price.bytes_within,
    "bytes_between": lambda step: step.price.bytes_between,
    "bytes_all_cards": lambda step: step.bytes_total,
    "weights_bytes": lambda step: step.weights_bytes,
    "kv_cache_bytes": lambda step: step.cache_bytes,
    "buffer_bytes": lambda step: step.buffer_bytes,
    "memory_bytes": lambda step: step.memory_bytes,
    "fits": lambda step: step.fits,
    "estimated_compute_ms": lambda step: _ms(step.price.compute_s),
    "estimated_communication_ms": lambda step: _ms(step.price.communication_s),
    "estimated_communication_share": lambda step: step.price.communication_share,
}


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "layout": ("layout", str),
    "order": ("order", str),
    "attention": ("attention", str),
    "bytes_within": ("within", bytes_text),
    "bytes_between": ("between", bytes_text),
    "weights_bytes": ("weights", bytes_text),
    "kv_cache_bytes": ("KV cache", bytes_text),
    "buffer_bytes": ("buffers", bytes_text),
    "fits": ("fits", lambda fits: "yes" if fits else "no"),
    "estimated_compute_ms": ("est. compute", lambda ms: _time_text(ms)),
    "estimated_communication_ms": ("est. comm.", lambda ms: _time_text(ms)),
    "estimated_communication_share": ("share", "{:.1%}".format),
}


def answer_table(answer: Answer) -> tuple[list[str], list[list[str]]]:
    """The header and the rows, without the columns of which nothing is known."""
    rows = list(answer.rows())
    shown = {name: column for name, column in _COLUMNS.items() if any(row[name] is not None for row in rows)}
    lines = []
    for row in rows:
        cells = ["-" if row[name] is None else text(row[name]) for name, (_, text) in shown.items()]
        if not row["runs"]:
            lines.append([*cells, row["reason"]])
        else:
            lines.append([*cells, "← the pick" if row["pick"] else ""])
    return [*(title for title, _ in shown.values()), ""], lines


def _time_text(ms: float) -> str:
    return f"{ms / 1e3:,.2f} s" if ms >= 1e3 else f"{ms:.3g} ms"

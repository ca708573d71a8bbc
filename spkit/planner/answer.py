"""Every layout of one workload side by side: the pick, its reason, and what the figures leave out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from spkit.errors import Unsupported
from spkit.layout.cost import WORK_SLACK_PERCENT, divisors
from spkit.planner.cluster import BETWEEN_WEIGHT, Cluster, best_first, busiest_bytes
from spkit.planner.step import Step
from spkit.planner.work import MUCH_CHEAPER, Split, Workload
from spkit.text.display import bytes_text, count_text

ESTIMATE_ERROR = 0.15  # how far estimated times are from measured ones, by docs/evidence.md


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
        orders = orders or self.work.orders(split.sp)
        steps = [Step(self.work, self.cluster, replace(split, order=order)) for order in orders]
        return _ranked(_fitting(steps) or steps)[0]

    @property
    def steps(self) -> list[Step]:
        return [outcome for outcome in self.outcomes.values() if isinstance(outcome, Step)]

    @cached_property
    def _contenders(self) -> list[Step]:
        """The layouts that may fit, best first. One that vLLM would refuse is among them only where all are such."""
        fitting = _fitting(self.steps)
        return _ranked([step for step in fitting if not step.vllm_refusal] or fitting)

    @property
    def unsettled(self) -> tuple[str, ...]:
        """Why the pick is withheld: it is not known whether the best layout fits."""
        return self._contenders[0].unsettled if self._contenders else ()

    @property
    def ranking(self) -> list[Step]:
        """The layouts that fit, best first. Empty where the pick is withheld."""
        return [] if self.unsettled else [step for step in self._contenders if not step.unsettled]

    @property
    def pick(self) -> Step | None:
        return self.ranking[0] if self.ranking else None

    @property
    def ties(self) -> list[Step]:
        """The layouts over which the pick's lead is smaller than the estimate's own error."""
        if not (self.pick and self.pick.price.total_s):
            return []
        most_s = (1 + ESTIMATE_ERROR) * self.pick.price.total_s
        return [step for step in self.ranking[1:] if (step.price.total_s or 0) < most_s]

    @property
    def reason(self) -> str:
        if not self.steps:
            return "No layout can run."
        if self.unsettled:
            return " ".join(["The pick is unknown.", *self.unsettled])
        if not self.pick:
            leanest = min(self.steps, key=lambda step: step.least_memory_bytes)
            return (
                f"No layout fits. The leanest, {leanest.split.label}, needs at least "
                f"{bytes_text(leanest.least_memory_bytes)} a card, and has {bytes_text(self.cluster.usable_bytes)}."
            )
        if self.pick.vllm_refusal:
            return f"{self._lead(self.pick)} vLLM would refuse it: {self.pick.vllm_refusal}."
        return self._lead(self.pick)

    def _lead(self, pick: Step) -> str:
        verb, price = "fit" if self.cluster.memory_bytes else "run", pick.price
        is_narrowed = len(self._contenders) < len(_fitting(self.steps))
        accepted = " and that vLLM accepts" if is_narrowed else ""
        if len(self.ranking) == 1:
            return f"It is the only layout that {verb}s{accepted}."
        among, second = f"the {len(self.ranking)} layouts that {verb}{accepted}", self.ranking[1]
        if price.total_s and second.price.total_s:
            lead = f"{second.split.label} takes {second.price.total_s / price.total_s - 1:.1%} longer"
            if self.ties:
                lead += f", which is a tie: estimates are good to about {ESTIMATE_ERROR:.0%}"
            return f"It has the least estimated time of {among}. {lead}."
        if price.communication_s is not None:
            measure = "the least estimated time in communication"
        else:
            measure = "the fewest bytes on its busiest links" if self.cluster.mesh else "the fewest bytes"
            if self.cluster.servers > 1:
                measure += f" (each between servers counting as {BETWEEN_WEIGHT})"
        return f"Of {among}, it has {measure}, among those within {WORK_SLACK_PERCENT}% of the best balance of work."

    @property
    def conclusion(self) -> str:
        return f"Pick: {self.pick.split.label}. {self.reason}" if self.pick else self.reason

    @cached_property
    def notes(self) -> list[str]:
        doubts = dict.fromkeys(doubt for step in self.steps for doubt in step.unsettled if doubt not in self.unsettled)
        return [*self.read, *self.work.model.notes, *doubts, *self._alternatives(), *self._caveats()]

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
        work, cluster, is_decode = self.work, self.cluster, self.work.phase == "decode"
        if any(cluster.cards_per_server % step.split.weight_ways for step in self.steps):
            yield (
                "An all-reduce across servers has the bytes of a direct exchange between all pairs of cards, and the "
                "time of a hierarchical one, which sends less between servers."
            )
        if any(step.expert_exchanges for step in self.steps):
            yield "Expert dispatch and combine are an expectation under even routing. Times and the pick include them."
        if work.widths.layers > work.widths.experts:
            yield f"Only the routed experts count as {work.weight_bits}-bit. The other weights count as {work.dtype}."
        if not cluster.memory_bytes:
            yield "Give memory to see which layouts fit. Without it, the pick may not."
        else:
            yield (
                f"{bytes_text(cluster.reserve_bytes)} of each card is kept for the runtime, its communicators and "
                "fragmentation. Give reserve to change that."
            )
        speeds = {"link_gb_s": cluster.has_link_speeds, "tflops": cluster.tflops}
        if lacking := [name for name, known in speeds.items() if not known]:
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
        if cluster.mesh:
            words.append("full mesh")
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
        work, cluster, ties = self.work, self.cluster, self.ties
        for split, outcome in self.outcomes.items():
            row = {
                "model": work.model.name, "phase": work.phase, "seq_len": work.seq_len, "batch": work.batch,
                "dtype": work.dtype, "causal": work.causal, "servers": cluster.servers,
                "cards_per_server": cluster.cards_per_server, "card_memory_bytes": cluster.memory_bytes,
                "card_reserve_bytes": cluster.reserve_bytes if cluster.memory_bytes else None, "mesh": cluster.mesh,
                "layout": split.label, "tp": split.tp, "sp": split.sp,
                "cache_sharded": split.shards_cache or (work.phase == "prefill" and split.sp > 1),
                "runs": isinstance(outcome, Step), "pick": outcome is self.pick, "tie": outcome in ties,
            }  # fmt: skip
            if self.unsettled and outcome in _fitting(self.steps):
                row |= {"pick": None, "tie": None}
            if isinstance(outcome, Step):
                row |= {name: figure(outcome) for name, figure in _FIGURES.items()}
                row["reason"] = self.reason if outcome is self.pick or not self.pick else " ".join(outcome.unsettled)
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


def _expert_bytes(step: Step) -> tuple[int | None, int | None]:
    return busiest_bytes(step.expert_exchanges) if step.expert_exchanges else (None, None)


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
    "expected_expert_bytes_within": lambda step: _expert_bytes(step)[0],
    "expected_expert_bytes_between": lambda step: _expert_bytes(step)[1],
    "weights_bytes": lambda step: step.weights_bytes,
    "kv_cache_bytes": lambda step: step.cache_bytes,
    "buffer_bytes": lambda step: step.buffer_bytes,
    "memory_bytes": lambda step: step.memory_bytes,
    "fits": lambda step: step.fits,
    "unsettled": lambda step: " ".join(step.unsettled),
    "vllm_refusal": lambda step: step.vllm_refusal,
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
    "expected_expert_bytes_within": ("expected experts within", bytes_text),
    "expected_expert_bytes_between": ("and between", bytes_text),
    "weights_bytes": ("weights", bytes_text),
    "kv_cache_bytes": ("KV cache", bytes_text),
    "buffer_bytes": ("buffers", bytes_text),
    "fits": ("fits", str),
    "estimated_compute_ms": ("est. compute", lambda ms: _time_text(ms)),
    "estimated_communication_ms": ("est. comm.", lambda ms: _time_text(ms)),
    "estimated_communication_share": ("share", "{:.1%}".format),
}


def answer_table(answer: Answer) -> tuple[list[str], list[list[str]]]:
    """The header and the rows, without the columns of which nothing is known."""
    rows = [row | {"fits": _fits_text(row)} for row in answer.rows()]
    shown = {name: column for name, column in _COLUMNS.items() if any(row[name] is not None for row in rows)}
    lines = [
        [*("-" if row[name] is None else text(row[name]) for name, (_, text) in shown.items()), _remark(row)]
        for row in rows
    ]
    return [*(title for title, _ in shown.values()), ""], lines


def _fits_text(row: dict[str, Any]) -> str | None:
    if row["unsettled"]:
        return "unknown"
    return {True: "yes", False: "no", None: None}[row["fits"]]


def _remark(row: dict[str, Any]) -> str:
    if not row["runs"]:
        return row["reason"]
    remarks = []
    if row["pick"]:
        remarks.append("← the pick")
    if row["tie"]:
        remarks.append("a tie")
    if row["vllm_refusal"]:
        remarks.append(f"vLLM would refuse it: {row['vllm_refusal']}")
    return "; ".join(remarks)


def _time_text(ms: float) -> str:
    return f"{ms / 1e3:,.2f} s" if ms >= 1e3 else f"{ms:.3g} ms"

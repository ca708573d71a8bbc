"""A whole forward step in one layout: each kind of attention's best plan, every exchange, a card's memory and work."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any

import numpy as np

from spkit.layout.chips import DTYPE_BYTES, can, first_supported
from spkit.layout.cost import Cost, candidates, cheapest_first, decode_cost
from spkit.layout.mask import Mask
from spkit.layout.padding import Layout
from spkit.layout.problem import Problem
from spkit.layout.routes import broadcast_way, int64_reduce_way
from spkit.models import Attention, Geometry
from spkit.planner.cluster import Cluster, Exchange, Price, best_first
from spkit.planner.work import Split, Widths, Workload, bounds_of

_PAIRS_PRICED, _FEWEST_PLANS = 2**16, 3

_ID_BYTES = 8
_CALL_BYTES = 256 * 2**20  # the most that one call of spkit's own kernel holds, at any length


@dataclass(frozen=True, eq=False)
class AttentionPlan:
    """For one layer. Sizes are those of the busiest card."""

    name: str
    options: dict[str, Any]  # for spkit.attention
    latent: bool
    exchange: Exchange
    flops: int
    price: Price
    buffer_bytes: int


@dataclass(frozen=True, eq=False)
class Step:
    """Sizes are those of the fullest card. Where the layout cannot run, `price` raises `Unsupported`."""

    work: Workload
    cluster: Cluster
    split: Split

    @cached_property
    def layout(self) -> Layout:
        """Of the tokens, in prefill."""
        return self.work.layout(self.split.order, self.split.sp)

    @property
    def requests(self) -> int:
        """That a card has a part in. A group that lacks one runs a dummy, as it does a pad row."""
        if self.work.phase == "prefill" or self.split.shards_cache:
            return self.work.batch
        return -(-self.work.batch // self.split.sp)

    @property
    def rows(self) -> int:
        """The tokens that go through a card's matrices."""
        return self.requests * self.layout.shard_len if self.work.phase == "prefill" else self.requests

    @property
    def _new_tokens(self) -> int:
        return self.work.batch * self.work.seq_len if self.work.phase == "prefill" else self.work.batch

    # Memory

    @cached_property
    def _layer_parameters(self) -> float:
        """Those on a card that every row goes through."""
        model, on_card = self.work.model, self.split.parameters
        total = sum(count * on_card(mlp.weights) for mlp, count in model.mlps.items())
        for mixer, count in model.mixers.items():
            if mixer:
                total += count * on_card(mixer.weights, mixer.geometry.kv_heads if isinstance(mixer, Attention) else 1)
        return total

    def _weights_bytes(self, widths: Widths) -> int:
        model = self.work.model
        experts = sum(count * mlp.weights.experts for mlp, count in model.mlps.items()) / self.split.cards
        embeddings = self.split.parameters(model.embeddings)
        return round(embeddings * widths.embeddings + self._layer_parameters * widths.layers + experts * widths.experts)

    @property
    def weights_bytes(self) -> int:
        return self._weights_bytes(self.work.widths)

    @property
    def cache_bytes(self) -> int:
        by_kind = (
            count * cached_tokens(attention, self.work, self.split) * cached_channels(attention, self.split)
            for attention, count in self.work.model.attentions.items()
        )
        return self.requests * sum(by_kind) * self.work.element_bytes

    @property
    def _states_bytes(self) -> int:
        return self.rows * self.work.model.hidden_size * self.work.element_bytes

    @property
    def _standing_bytes(self) -> int:
        """The residual and its norm, and what linear attention or a state space keeps of each request, in float32."""
        return 2 * self._states_bytes + 4 * self.requests * self.work.model.state_elements // self.split.weight_ways

    @property
    def _mlp_bytes(self) -> int:
        widest = 0.0
        for mlp in self.work.model.mlps:
            inputs, routed = mlp.matrices - 1, self._new_tokens * mlp.experts_per_token / self.split.cards
            dense = self.rows * inputs * mlp.width / self.split.weight_ways
            widest = max(widest, dense, routed * (mlp.hidden_size + inputs * mlp.expert_width))
        return round(widest * self.work.element_bytes)

    @property
    def buffer_bytes(self) -> int:
        """What stands throughout, with the largest that any attention or MLP needs beside it."""
        return self._standing_bytes + max(self._mlp_bytes, *(plan.buffer_bytes for plan in self.plans.values()))

    @property
    def memory_bytes(self) -> int:
        return self.weights_bytes + self.cache_bytes + self.buffer_bytes

    @property
    def least_memory_bytes(self) -> int:
        """With the weights as narrow as their quantization could have made them."""
        return self._weights_bytes(self.work.least_widths) + self.cache_bytes + self.buffer_bytes

    @property
    def fits(self) -> bool | None:
        """None where no memory is given, or where something is `unsettled`."""
        if self.unsettled or not self.cluster.memory_bytes:
            return None
        return self.memory_bytes <= self.cluster.usable_bytes

    @property
    def unsettled(self) -> tuple[str, ...]:
        """What could change whether it fits, each with what would settle it."""
        model, usable = self.work.model, self.cluster.usable_bytes
        if self.least_memory_bytes > usable:
            return () if model.is_lower_bound else model.unsettled
        if self.memory_bytes <= usable:
            return model.unsettled
        if self.work.weight_bits:
            doubt = (
                "A layout is so near the limit that it matters which matrices the checkpoint keeps wide, and how many "
                "scales. The size of its files would settle that."
            )
        else:
            doubt = f"The checkpoint is quantized ({model.quantization}), so it may fit. Give weight_bits."
        return (*model.unsettled, doubt)

    @property
    def vllm_refusal(self) -> str:
        return self.split.vllm_refusal(self.work.model)

    # Communication

    @cached_property
    def weighed_plans(self) -> dict[Attention, list[AttentionPlan]]:
        """For each kind of attention, best first."""
        setting, kinds = (self.work, self.cluster, self.split), self.work.model.attentions
        if self.work.phase == "decode":
            return {attention: [decode_plan(attention, *setting, self.requests)] for attention in kinds}
        return {attention: prefill_plans(attention, *setting, self.layout, self._room_bytes) for attention in kinds}

    @property
    def _room_bytes(self) -> float:
        """For attention's buffers. Where no plan would make it fit, it gets the one that a larger card would run."""
        for widths in (self.work.widths, self.work.least_widths):
            room = self.cluster.usable_bytes - self._weights_bytes(widths) - self.cache_bytes - self._standing_bytes
            if room >= self._mlp_bytes:
                return room
        return inf

    @property
    def plans(self) -> dict[Attention, AttentionPlan]:
        return {attention: plans[0] for attention, plans in self.weighed_plans.items()}

    @cached_property
    def exchanges(self) -> list[tuple[int, Exchange]]:
        """Those whose bytes are exact, each with its number of calls."""
        model, ways = self.work.model, self.split.weight_ways
        first_supported(self.cluster.chip, ["all_reduce"], self.work.dtype, ways)
        # Routed experts alone have nothing to sum, since each is whole on its card.
        sums = sum(bool(mixer) + bool(mlp and mlp.width) for mixer, mlp in model.layers) + bool(model.vocab_size)
        summed = self.cluster.all_reduce("TP all-reduce", self.split.weight_groups, self._states_bytes)
        found = [(sums, summed), *((model.attentions[kind], plan.exchange) for kind, plan in self.plans.items())]
        if self._samples:
            logits_bytes = self.requests * -(-model.vocab_size // ways) * self.work.element_bytes
            found.append((1, self.cluster.exchange("logits", "all_gather", self.split.weight_groups, logits_bytes)))
        if model.vocab_size and self.split.cards > 1:
            found += [(1, exchange) for exchange in self._integer_exchanges()]
        return found

    @cached_property
    def expert_exchanges(self) -> list[tuple[int, Exchange]]:
        """Dispatch and combine, as an expectation under even routing, each with its number of calls.

        They come between the two halves of an all-reduce, where a card has its own part of its TP group's rows.
        Pad rows travel too. Without an all-to-all, every row goes to every card.
        """
        work, cards, found = self.work, self.split.cards, []
        own_bytes = -(-self.rows // self.split.weight_ways) * work.model.hidden_size * work.element_bytes
        for mlp, count in work.model.mlps.items():
            if not mlp.experts:
                continue
            collective = first_supported(self.cluster.chip, ["all_to_all", "all_gather"], work.dtype, cards)
            copies = mlp.experts_per_token / min(cards, mlp.experts) if collective == "all_to_all" else 1
            for name in ("expert dispatch", "expert combine"):
                exchange = self.cluster.exchange(name, collective, np.arange(cards)[None], copies * own_bytes)
                found.append((count, exchange._replace(is_expected=True)))
        return found

    @property
    def _samples(self) -> bool:
        return bool(self.work.model.vocab_size) and self.work.causal

    def _integer_exchanges(self) -> Iterator[Exchange]:
        """Card 0 broadcasts the token ids, and an all-reduce tells all the next ones. A 310P needs shims for both."""
        chip, cards = self.cluster.chip, self.split.cards
        everyone, pairs = np.arange(cards)[None], cards * (cards - 1)

        def shim(name: str, bytes_total: int) -> Exchange:
            return self.cluster.exchange(name, "all_gather", everyone, bytes_total / pairs)._replace(is_shim=True)

        ids_bytes = self._new_tokens * _ID_BYTES
        if can(chip, "broadcast", "int64", cards):
            yield self.cluster.exchange("token ids", "all_gather", everyone, ids_bytes * (everyone.T == 0))
        else:
            yield shim("token ids", broadcast_way(chip, "gather", ids_bytes, cards).bytes_total)
        if not self._samples:
            return
        if can(chip, "all_reduce", "int64", cards, "sum"):
            yield self.cluster.all_reduce("next tokens", everyone, self.work.batch * _ID_BYTES)
        else:
            yield shim("next tokens", int64_reduce_way(chip, "gather", self.work.batch, cards, "sum").bytes_total)

    @property
    def bytes_by_card(self) -> np.ndarray:
        """[card, link]: within its server, and between servers."""
        return np.sum([calls * np.stack([each.within, each.between], 1) for calls, each in self.exchanges], 0)

    @property
    def bytes_total(self) -> int:
        return round(self.bytes_by_card.sum())

    @property
    def shim_bytes(self) -> int:
        return sum(calls * exchange.bytes_total for calls, exchange in self.exchanges if exchange.is_shim)

    # Time

    @cached_property
    def price(self) -> Price:
        model, cards, widths = self.work.model, self.split.cards, self.work.widths
        head = model.vocab_size * model.hidden_size / self.split.weight_ways if self._samples else 0
        matmuls = 2 * (self.rows * self._layer_parameters + self.requests * head)
        bytes_read = self._layer_parameters * widths.layers + head * widths.embeddings + self.cache_bytes
        for mlp, count in model.mlps.items():
            if mlp.experts:
                visits, expert = self._new_tokens * mlp.experts_per_token, mlp.weights.experts / mlp.experts
                matmuls += 2 * count * visits * expert / cards
                bytes_read += count * min(visits, mlp.experts) * expert * widths.experts / cards
        layers = [(model.attentions[kind], plan) for kind, plan in self.plans.items()]
        attention = sum(count * plan.flops for count, plan in layers)
        work = matmuls + sum(count * plan.price.work for count, plan in layers)
        return self.cluster.price(self.exchanges + self.expert_exchanges, work, attention, matmuls, round(bytes_read))


def prefill_plans(
    attention: Attention, work: Workload, cluster: Cluster, split: Split, layout: Layout, room_bytes: float
) -> list[AttentionPlan]:
    """Those whose buffers fit, best first, or else the leanest alone.

    A ring gains by its overlap. Where that cannot be estimated, it is the last resort, as for `auto`.
    """
    forms = [attention.geometry, attention.latent] if attention.latent and split.sp > 1 else [attention.geometry]
    problems = [
        Problem.of(
            split.heads_of(geometry), work.seq_len, split.sp, dtype=work.dtype, batch=work.batch, causal=work.causal,
            cu_seqlens=bounds_of(attention, work.seq_len, work.cu_seqlens), window=attention.window, order=layout,
            chip=cluster.chip, latent=geometry is attention.latent,
        )
        for geometry in forms
    ]  # fmt: skip
    options = [(problem, cost) for problem in problems for cost in candidates(problem)]
    fitting = [option for option in options if _buffer_bytes(*option) <= room_bytes]
    if not (cluster.tflops and cluster.has_link_speeds and _is_unbroken(problems[0].mask)):
        fitting = [(problem, cost) for problem, cost in fitting if cost.options["strategy"] != "ring"] or fitting
    weighed = fitting or [min(options, key=lambda option: _buffer_bytes(*option))]
    plans = [
        prefill_plan(problem, cost, attention, cluster, split)
        for problem in problems
        for cost in _likeliest([cost for each, cost in weighed if each is problem])
    ]
    return best_first({plan: plan.price for plan in plans})


def _likeliest(costs: list[Cost]) -> list[Cost]:
    """All, up to 32 ranks. A traffic matrix grows as their square, so above that the balanced plans that send least."""
    if not costs:
        return []
    ranks = len(costs[0].bytes_by_rank)
    return cheapest_first(costs)[: max(_PAIRS_PRICED // ranks**2, _FEWEST_PLANS)]


def prefill_plan(problem: Problem, cost: Cost, attention: Attention, cluster: Cluster, split: Split) -> AttentionPlan:
    name, title = "local" if split.sp == 1 else cost.name, f"{attention.kind} attention"
    pairs = problem.batch * cost.most_work
    flops = _flops(problem.geometry, pairs)
    if cost.plan and cost.plan.ring:
        hiding_flops = flops if _is_unbroken(problem.mask) else 0
        exchange = cluster.ring(title, split.token_groups, cost.traffic, cost.plan.head_ranks, hiding_flops)
    else:
        collective = "all_gather" if split.sp > 1 and problem.by_gather else "all_to_all"
        exchange = cluster.exchange(title, collective, split.token_groups, cost.traffic, max(cost.steps, 1))
    price = cluster.price([(1, exchange)], _flops(attention.geometry, pairs), flops)
    name += " on the latent" if problem.latent else ""
    return AttentionPlan(name, cost.options, problem.latent, exchange, flops, price, _buffer_bytes(problem, cost))


def decode_plan(attention: Attention, work: Workload, cluster: Cluster, split: Split, requests: int) -> AttentionPlan:
    geometry, ranks = split.heads_of(attention.latent or attention.geometry), split.sp
    to_each, steps = 0, 1
    if split.shards_cache:
        cost = decode_cost(geometry, ranks, requests, 1, work.dtype, cluster.chip)
        to_each, steps = cost.bytes_sent // (ranks - 1), cost.steps
    exchange = cluster.exchange(f"{attention.kind} attention", "all_gather", split.token_groups, to_each, steps)
    flops = _flops(geometry, requests * geometry.heads * cached_tokens(attention, work, split))
    buffer_bytes = requests * geometry.heads * (geometry.head_dim + geometry.v_dim) * work.element_bytes + _CALL_BYTES
    name = "decode_attention" if split.shards_cache else "local"
    price = cluster.price([(1, exchange)], flops, flops)
    return AttentionPlan(name, {}, bool(attention.latent), exchange, flops, price, buffer_bytes)


def cached_tokens(attention: Attention, work: Workload, split: Split) -> int:
    """Of one request, on the card that holds most. A window's or a chunk's worth is all that need be kept."""
    kept = min(attention.reach or work.seq_len, work.seq_len)
    if work.phase == "prefill":
        return min(kept, -(-work.seq_len // split.sp)) if work.causal else 0
    return -(-kept // split.sp) if split.shards_cache else kept


def cached_channels(attention: Attention, split: Split) -> int:
    if attention.latent:
        return attention.latent.head_dim
    geometry = split.heads_of(attention.geometry)
    return geometry.kv_heads * (geometry.head_dim + geometry.v_dim)


def _is_unbroken(mask: Mask) -> bool:
    """One document with no window. Only then is a whole sequence one kernel call, and a ring busy at every step."""
    return len(mask.bounds) == 2 and not mask.window


def _flops(geometry: Geometry, pairs: int) -> int:
    """A multiplication and an addition for each channel of the scores, and of the values."""
    return 2 * pairs * (geometry.head_dim + geometry.v_dim)


def _buffer_bytes(problem: Problem, cost: Cost) -> int:
    """The plan's tile, the kernel's scratch and, where the tile is a copy, the rank's own q, k, v and output."""
    geometry, layout = problem.geometry, problem.padding
    channels = geometry.heads * (geometry.head_dim + geometry.v_dim) + geometry.kv_heads * problem.kv_channels
    shard = problem.batch * layout.shard_len * channels * DTYPE_BYTES[problem.dtype]
    return cost.buffer_bytes + _scratch_bytes(problem, cost) + (shard if layout.world_size > 1 else 0)


def _scratch_bytes(problem: Problem, cost: Cost) -> int:
    """A tile that takes several calls merges their results in fp32. A fused call's result can be as large as that."""
    plan, is_fused = cost.plan, not problem.chip or problem.chip.fused_attention
    if not plan or (is_fused and plan.ulysses_groups == 1 and _is_unbroken(problem.mask)):
        return _CALL_BYTES
    vectors = (
        problem.batch * problem.padding.shard_len * plan.head_ranks * plan.key_ranks * max(map(len, plan.member_heads))
    )
    merged = vectors * problem.geometry.v_dim * max(DTYPE_BYTES[problem.dtype], 4)
    return _CALL_BYTES + (2 * merged if is_fused else merged)

"""One kind of attention layer in one layout: its plans, and the best of them."""

from dataclasses import dataclass
from typing import Any

from spkit.layout.chips import DTYPE_BYTES
from spkit.layout.cost import Cost, candidates, cheapest_first, decode_cost
from spkit.layout.padding import Layout
from spkit.layout.problem import Problem
from spkit.models import Attention, Geometry
from spkit.planner.cluster import Cluster, Exchange, Price, best_first
from spkit.planner.work import Split, Workload, bounds_of

_PAIRS_PRICED, _FEWEST_PLANS = 2**16, 3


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


def prefill_plans(
    attention: Attention, work: Workload, cluster: Cluster, split: Split, layout: Layout, room_bytes: float
) -> list[AttentionPlan]:
    """Those whose buffers fit, best first, or else the leanest alone. As for `auto`, a ring is the last resort."""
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
    one_step = [(problem, cost) for problem, cost in fitting if cost.options["strategy"] != "ring"]
    weighed = one_step or fitting or [min(options, key=lambda option: _buffer_bytes(*option))]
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
    name = "local" if split.sp == 1 else cost.name
    collective = "all_gather" if split.sp > 1 and problem.by_gather else "all_to_all"
    exchange = cluster.exchange(f"{attention.kind} attention", collective, split.token_groups, cost.traffic, cost.steps)
    pairs = problem.batch * cost.most_work
    flops = _flops(problem.geometry, pairs)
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
    buffer_bytes = requests * geometry.heads * (geometry.head_dim + geometry.v_dim) * work.element_bytes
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


def _flops(geometry: Geometry, pairs: int) -> int:
    """A multiplication and an addition for each channel of the scores, and of the values."""
    return 2 * pairs * (geometry.head_dim + geometry.v_dim)


def _buffer_bytes(problem: Problem, cost: Cost) -> int:
    """The plan's tile and, where that is a copy, the rank's own shard of q, k, v and the output."""
    geometry, layout = problem.geometry, problem.padding
    channels = geometry.heads * (geometry.head_dim + geometry.v_dim) + geometry.kv_heads * problem.kv_channels
    shard = problem.batch * layout.shard_len * channels * DTYPE_BYTES[problem.dtype]
    return cost.buffer_bytes + (shard if layout.world_size > 1 else 0)

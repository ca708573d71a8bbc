"""Predicted cost: integer arithmetic on a plan, and the choice of the cheapest one.

Bytes are payload sent to other ranks. Nothing here is shared with the executor's routes or with the meter.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from spkit.layout.chips import DTYPE_BYTES
from spkit.layout.errors import one_of, whole
from spkit.layout.plan import Plan, Share
from spkit.layout.problem import Problem, inner_size

STRATEGIES = ("ulysses", "inner", "gather_kv", "hybrid", "auto")
WORK_SLACK_PERCENT = 15


@dataclass(frozen=True)
class Cost:
    plan: Plan | None  # inner SP has none
    bytes_by_rank: tuple[int, ...]  # sent in the forward pass
    bytes_backward: int
    work_by_rank: tuple[int, ...]  # visible query-key pairs times heads
    useful_work: int  # the same count for unsharded attention
    buffer_bytes: int  # q, k, v and output as the fullest rank computes with them, or as an all-gather delivers them
    steps: int  # exchanges that wait for one another

    @property
    def name(self) -> str:
        return self.plan.name if self.plan else "inner"

    @property
    def bytes_total(self) -> int:
        return sum(self.bytes_by_rank)

    @property
    def imbalance(self) -> float:
        """The busiest rank's work over an even share of the useful work."""
        return max(self.work_by_rank) * len(self.work_by_rank) / self.useful_work

    def time_ms(self, bandwidth_gb_s: float, latency_us: float = 0) -> float:
        """An estimate of the forward pass's communication, with every rank sending at once on a link of its own."""
        return max(self.bytes_by_rank) / bandwidth_gb_s / 1e6 + self.steps * latency_us / 1e3


def predict(problem: Problem, strategy: str = "ulysses", head_ranks: int | None = None) -> Cost:
    """What `spkit.attention` will cost with that strategy, and the plan that it will run."""
    one_of("strategy", strategy, STRATEGIES)
    world_size = problem.padding.world_size
    if head_ranks is not None:
        if strategy != "hybrid":
            raise ValueError(f'head_ranks={head_ranks} goes with strategy="hybrid", not "{strategy}".')
        head_ranks = whole("head_ranks", head_ranks)
        if world_size % head_ranks:
            raise ValueError(
                f"head_ranks is {head_ranks}, which does not divide the {world_size} ranks. "
                f"Pass one of {divisors(world_size)}, or None for the best."
            )
    if strategy == "inner":
        return _inner_cost(problem)
    head_ranks = {"ulysses": world_size, "gather_kv": 1}.get(strategy, head_ranks)
    return _plan_cost(problem, head_ranks) if head_ranks else _cheapest(problem)


def divisors(n: int) -> list[int]:
    return [i for i in range(1, n + 1) if n % i == 0]


@lru_cache(maxsize=64)
def _cheapest(problem: Problem) -> Cost:
    costs = [_plan_cost(problem, head_ranks) for head_ranks in divisors(problem.padding.world_size)]
    least_work = min(max(cost.work_by_rank) for cost in costs)
    balanced = [cost for cost in costs if 100 * max(cost.work_by_rank) <= (100 + WORK_SLACK_PERCENT) * least_work]
    return min(balanced, key=lambda cost: (cost.bytes_total, max(cost.work_by_rank)))


@lru_cache(maxsize=64)
def _plan_cost(problem: Problem, head_ranks: int) -> Cost:
    geometry, padding, mask = problem.geometry, problem.padding, problem.mask
    plan = Plan(padding, mask, geometry.heads, geometry.kv_heads, head_ranks)
    ranks, d, dv = padding.world_size, geometry.head_dim, geometry.v_dim
    buffer = (d + dv) * max(q.size + k.size for q, k in zip(plan.queries, plan.keys))

    if problem.by_gather:  # every buffer goes to every rank, padded to the longest
        moves_q = head_ranks > 1
        q_shard, q_share = moves_q * padding.shard_len * plan.heads, moves_q * max(q.size for q in plan.queries)
        k_shard, k_share = padding.shard_len * plan.kv_heads, max(k.size for k in plan.keys)
        forward = [(ranks - 1) * (d * q_shard + (d + dv) * k_shard + dv * q_share)] * ranks
        backward = ranks * (ranks - 1) * (dv * q_shard + (d + dv) * k_share + d * q_share)
        buffer += ranks * max(d * q_shard, d * k_shard, dv * k_shard, dv * q_share)
    else:
        wanted_before = _demand(plan.keys)
        forward = []
        for held, q, k in zip(plan.held, plan.queries, plan.keys):
            rows = sum(map(len, held))
            keys_out = sum(wanted_before(span.stop) - wanted_before(span.start) for span in held) - rows * len(k.heads)
            queries_out, outputs_back = rows * (plan.heads - len(q.heads)), q.size - rows * len(q.heads)
            forward.append(d * queries_out + (d + dv) * keys_out + dv * outputs_back)
        backward = sum(forward)  # each piece's gradient goes back the way that the piece came

    work = [sum(map(mask.pairs, q.rows)) * len(q.heads) for q in plan.queries]
    return _scaled(problem, plan, forward, backward, work, buffer, steps=(ranks > 1) + (head_ranks > 1))


def _demand(shares: Sequence[Share]) -> Callable[[int], int]:
    """n -> how many (token, head) pairs below token n the shares hold between them. Quick for thousands of ranks."""
    edges = sorted(
        (at, sign * len(share.heads))
        for share in shares
        for span in share.rows
        for at, sign in ((span.start, 1), (span.stop, -1))
    )
    slopes = [0, *accumulate(heads for _, heads in edges)]
    offsets = [0, *accumulate(at * heads for at, heads in edges)]

    def before(n: int) -> int:
        passed = bisect_left(edges, (n,))
        return n * slopes[passed] - offsets[passed]

    return before


def _inner_cost(problem: Problem) -> Cost:
    geometry, padding = problem.geometry, problem.padding
    ranks, d, dv = padding.world_size, geometry.head_dim, geometry.v_dim
    size = inner_size(geometry.heads, ranks, d, dv)
    shard = padding.shard_len * geometry.heads  # K and V are repeated to H heads, and pad rows travel
    buffer = 2 * (d + dv) * shard * size
    if problem.by_gather:
        exchange, regather = (ranks - 1) * shard, (ranks - 1) * shard * (size > 1)
        buffer += ranks * shard * max(d, dv)
    else:
        exchange, regather = (ranks - 1) * shard, (size - 1) * shard * ranks
    parts = 1 if problem.by_gather else ranks  # an all-to-all sends each peer one part of the shard
    forward = (2 * (d + dv) * exchange + (2 * d + dv) * regather) // parts
    backward = ranks * (2 * (d + dv) * exchange + dv * regather) // parts
    work = problem.mask.pairs(range(padding.seq_len)) * geometry.heads * size // ranks
    steps = 4 * (ranks > 1) + 3 * (size > 1)
    return _scaled(problem, None, [forward] * ranks, backward, [work] * ranks, buffer, steps)


def _scaled(
    problem: Problem, plan: Plan | None, forward: list[int], backward: int, work: list[int], buffer: int, steps: int
) -> Cost:
    """From elements of one batch row to bytes."""
    scale = problem.batch * DTYPE_BYTES[problem.dtype]
    useful = problem.mask.pairs(range(problem.padding.seq_len)) * problem.geometry.heads
    return Cost(plan, tuple(scale * n for n in forward), scale * backward, tuple(work), useful, scale * buffer, steps)

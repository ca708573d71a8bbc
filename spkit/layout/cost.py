"""Predicted cost: integer arithmetic on a plan, and the choice of the cheapest one.

Bytes are payload sent to other ranks. Nothing here is shared with the executor's routes or with the meter.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, TypeVar

from spkit.errors import Unsupported, UnsupportedCollective, one_of, whole
from spkit.layout.chips import DTYPE_BYTES, Chip, can, find_chip, first_supported
from spkit.layout.plan import InnerSP, Plan, Strategy, split_heads
from spkit.layout.problem import Problem, float_dtype, inner_size
from spkit.layout.spans import Tally, count, intersection
from spkit.models import Geometry
from spkit.text.display import bytes_text

STRATEGIES = ("ulysses", "inner", "gather_kv", "hybrid", "auto", "ring")
WORK_SLACK_PERCENT = 15
_RANKS_PRICED = 4096  # over all plans that split the keys, of which a large group has hundreds

Traffic = tuple[tuple[int, ...], ...]
Option = TypeVar("Option")


@dataclass(frozen=True)
class Cost:
    strategy: Strategy
    bytes_by_rank: tuple[int, ...]  # sent in the forward pass
    bytes_backward: int
    work_by_rank: tuple[int, ...]  # visible query-key pairs times heads
    useful_work: int  # the same count for unsharded attention
    buffer_bytes: int  # q, k, v and output as the fullest rank computes with them, or as an all-gather delivers them
    steps: int  # exchanges that wait for one another
    _traffic: Callable[[], Traffic] = field(compare=False, repr=False)

    @cached_property
    def traffic(self) -> Traffic:
        """Bytes [from][to], in the forward pass."""
        return self._traffic()

    @property
    def plan(self) -> Plan | None:
        """The tiles, where the strategy has them."""
        return self.strategy if isinstance(self.strategy, Plan) else None

    @property
    def name(self) -> str:
        return self.strategy.name

    @property
    def options(self) -> dict[str, Any]:
        return self.strategy.options

    @property
    def bytes_total(self) -> int:
        return sum(self.bytes_by_rank)

    @property
    def most_work(self) -> int:
        return max(self.work_by_rank)

    @property
    def imbalance(self) -> float:
        """The busiest rank's work over an even share of the useful work."""
        return self.most_work * len(self.work_by_rank) / self.useful_work

    def time_ms(self, bandwidth_gb_s: float, latency_us: float = 0) -> float:
        """An estimate of the forward pass's communication, with every rank sending at once on a link of its own."""
        return max(self.bytes_by_rank) / bandwidth_gb_s / 1e6 + self.steps * latency_us / 1e3


def predict(
    problem: Problem,
    strategy: str = "ulysses",
    head_ranks: int | None = None,
    key_ranks: int | None = None,
    memory_limit: int | None = None,
) -> Cost:
    """What `spkit.attention` will cost with those arguments, and the plan that it will run."""
    one_of("strategy", strategy, STRATEGIES)
    ranks = problem.padding.world_size
    head_ranks = _ways("head_ranks", head_ranks, strategy, ("hybrid", "ring"), ranks)
    key_ranks = _ways("key_ranks", key_ranks, strategy, ("hybrid",), ranks // (head_ranks or 1))
    if strategy == "inner":
        costs = [_inner_cost(problem)]
    elif strategy == "ring":
        costs = [_plan_cost(problem, head_ranks or 1, ring=True)]
    elif strategy in ("ulysses", "gather_kv"):
        costs = [_plan_cost(problem, ranks if strategy == "ulysses" else 1)]
    elif head_ranks:
        costs = [_plan_cost(problem, head_ranks, key_ranks or 1)]
    elif key_ranks:
        costs = [_plan_cost(problem, ways, key_ranks) for ways in divisors(ranks // key_ranks)]
    else:
        costs = list(_one_step_costs(problem))
        if memory_limit is not None and not _fitting(costs, memory_limit):
            costs += _ring_costs(problem)

    if memory_limit is not None:
        if not _fitting(costs, memory_limit):
            leanest = min(costs, key=lambda cost: cost.buffer_bytes)
            way_out = "more ranks or a smaller batch" if len(costs) > 1 else 'strategy="auto", or more ranks'
            raise Unsupported(
                f"memory_limit is {bytes_text(memory_limit)}, but even {leanest.name} needs "
                f"{bytes_text(leanest.buffer_bytes)} of buffers on a rank. Use {way_out}."
            )
        costs = _fitting(costs, memory_limit)
    return cheapest_first(costs)[0]


def cheapest_first(costs: Collection[Cost]) -> list[Cost]:
    return balanced_first(
        costs, work=lambda cost: cost.most_work, price=lambda cost: (cost.bytes_total, cost.most_work)
    )


def balanced_first(
    options: Collection[Option], work: Callable[[Option], float], price: Callable[[Option], tuple[float, ...]]
) -> list[Option]:
    """The one rule for a pick: by price among those whose work is as balanced as the best's, and then by work."""
    least = min(map(work, options), default=0)

    def place(option: Option) -> tuple[float, ...]:
        return 0 if is_as_balanced(work(option), least) else work(option), *price(option)

    return sorted(options, key=place)


def is_as_balanced(work: float, least: float) -> bool:
    """Of the busiest rank's work in two plans."""
    return 100 * work <= (100 + WORK_SLACK_PERCENT) * least


def candidates(problem: Problem) -> list[Cost]:
    """Every plan that `auto` weighs. It turns to the rings, which come last, only where no other fits in memory."""
    return [*_one_step_costs(problem), *_ring_costs(problem)]


class DecodeCost(NamedTuple):
    bytes_sent: int  # by each rank, whatever the context's length
    steps: int  # exchanges that wait for one another


def decode_cost(
    geometry: Geometry, world_size: int, batch: int, tokens: int, dtype: str, chip: Chip | None
) -> DecodeCost:
    require_decode_heads(geometry.heads, world_size)
    first_supported(chip, ["all_gather"], dtype, world_size)
    element, wide = DTYPE_BYTES[dtype], _lse_bytes(dtype)
    if can(chip, "all_to_all", "uint8", world_size):
        result, steps = geometry.v_dim * element + wide, 2
    else:  # all ranks' LSEs are gathered, and the weighted outputs are summed
        sums = ["all_to_all", "reduce_scatter", "all_gather"]
        by_gather = first_supported(chip, sums, f"float{8 * wide}", world_size) == "all_gather"
        outputs = world_size * geometry.v_dim if by_gather else geometry.v_dim
        result, steps = (world_size + outputs) * wide, 3
    rows = batch * tokens * geometry.heads // world_size
    return DecodeCost((world_size - 1) * rows * (geometry.head_dim * element + result), steps)


def predict_decode(
    geometry: Geometry,
    world_size: int,
    *,
    batch: int = 1,
    tokens: int = 1,
    dtype: object = "float32",
    chip: str | Chip | None = None,
) -> int:
    """The bytes that each rank sends in `spkit.decode_attention`, whatever the context's length."""
    sizes = whole("world_size", world_size), whole("batch", batch), whole("tokens", tokens)
    return decode_cost(geometry, *sizes, float_dtype(dtype), find_chip(chip) if chip else None).bytes_sent


def require_decode_heads(heads: int, world_size: int) -> None:
    if heads % world_size:
        raise Unsupported(f"Decode gives each rank as many heads, and {world_size} does not divide {heads}.")


def divisors(n: int) -> list[int]:
    return [i for i in range(1, n + 1) if n % i == 0]


def _ways(name: str, ways: int | None, strategy: str, strategies: tuple[str, ...], ranks: int) -> int | None:
    if ways is None:
        return None
    if strategy not in strategies:
        known = " or ".join(f'"{each}"' for each in strategies)
        raise ValueError(f'{name}={ways} goes with strategy={known}, not "{strategy}".')
    ways = whole(name, ways)
    if ranks % ways:
        raise ValueError(
            f"{name} is {ways}, which does not divide the {ranks} ranks{' a head has' if name == 'key_ranks' else ''}. "
            f"Pass one of {divisors(ranks)}, or None."
        )
    return ways


def _fitting(costs: list[Cost], memory_limit: int) -> list[Cost]:
    return [cost for cost in costs if cost.buffer_bytes <= whole("memory_limit", memory_limit)]


@lru_cache(maxsize=16)
def _one_step_costs(problem: Problem) -> tuple[Cost, ...]:
    """Every split of the heads. Of the splits of the keys, all up to 128 ranks, and above that the likeliest."""
    geometry, ranks, size = problem.geometry, problem.padding.world_size, _Sizes.of(problem)

    def unmasked_bytes(split: tuple[int, int]) -> int:
        plan = Plan(problem.padding, problem.mask, geometry.heads, geometry.kv_heads, *split)
        kv_copies = count(plan.member_kv_heads) * plan.ulysses_groups // plan.key_ranks
        return (size.query + size.output) * geometry.heads * plan.key_ranks + size.key_value * kv_copies

    def shares_work_evenly(head_ranks: int) -> bool:
        most = max(map(len, split_heads(geometry.heads, geometry.kv_heads, head_ranks)))
        return is_as_balanced(most * head_ranks, geometry.heads)

    ways = divisors(ranks)
    tiles = [(head_ranks, key_ranks) for head_ranks in ways for key_ranks in divisors(ranks // head_ranks)[1:]]
    if len(tiles) * ranks > _RANKS_PRICED:
        even = set(filter(shares_work_evenly, ways))
        tiles = sorted((split for split in tiles if split[0] in even), key=unmasked_bytes)
        del tiles[max(_RANKS_PRICED // ranks, 2) :]
    return tuple(_plan_cost(problem, *split) for split in [*((head_ranks, 1) for head_ranks in ways), *tiles])


def _ring_costs(problem: Problem) -> list[Cost]:
    if problem.by_gather:
        return []
    return [_plan_cost(problem, ways, ring=True) for ways in divisors(problem.padding.world_size)[:-1]]


def _lse_bytes(dtype: str) -> int:
    return max(DTYPE_BYTES[dtype], 4)


class _Sizes(NamedTuple):
    """The bytes of one head of one token, over the batch."""

    query: int
    key_value: int
    output: int
    lse: int

    @classmethod
    def of(cls, problem: Problem) -> "_Sizes":
        channels = (problem.geometry.head_dim, problem.kv_channels, problem.geometry.v_dim)
        query, key_value, output = (problem.batch * DTYPE_BYTES[problem.dtype] * n for n in channels)
        return cls(query, key_value, output, problem.batch * _lse_bytes(problem.dtype))


def _plan_cost(problem: Problem, head_ranks: int, key_ranks: int = 1, ring: bool = False) -> Cost:
    geometry = problem.geometry
    plan = Plan(problem.padding, problem.mask, geometry.heads, geometry.kv_heads, head_ranks, key_ranks, ring)
    return _price(problem, plan)


@lru_cache(maxsize=128)
def _price(problem: Problem, plan: Plan) -> Cost:
    ranks, size = problem.padding.world_size, _Sizes.of(problem)
    heads, kv_heads = list(map(len, plan.member_heads)), list(map(len, plan.member_kv_heads))
    query_rows, key_rows = list(map(count, plan.group_queries)), list(map(count, plan.group_keys))
    # Where keys are split, a result brings its LSE, and backward takes the merged result back with its gradient.
    result = size.output + size.lse if plan.key_ranks > 1 else size.output
    gradient = size.output + result if plan.key_ranks > 1 else size.output

    keys_at_once = key_rows
    if plan.ring:  # the group's own keys, those being computed with, and those that are arriving
        most = 3 * max(query_rows)
        keys_at_once = [min(rows, most) for rows in key_rows]
    buffer = max(
        (size.query + size.output) * queries * head_count + size.key_value * keys * kv_head_count
        for queries, keys in set(zip(query_rows, keys_at_once))
        for head_count, kv_head_count in set(zip(heads, kv_heads))
    )
    if plan.key_ranks > 1:
        buffer += result * plan.key_ranks * problem.padding.shard_len * plan.heads

    if problem.by_gather:  # every buffer goes to every rank, padded to the longest
        if plan.steps > 1:
            assert problem.chip
            raise UnsupportedCollective(
                f"A ring's steps are all-to-alls. {problem.chip.refusal('all_to_all', problem.dtype, ranks)} "
                'strategy="gather_kv" runs by all-gather.'
            )
        q_shard, q_tile = problem.padding.shard_len * plan.heads, max(query_rows) * max(heads)
        k_shard, k_tile = problem.padding.shard_len * plan.kv_heads, max(key_rows) * max(kv_heads)
        if not plan.moves_queries:
            q_shard = q_tile = 0
        to_each = size.query * q_shard + size.key_value * k_shard + result * q_tile
        forward, traffic = [(ranks - 1) * to_each] * ranks, partial(_even_traffic, ranks, to_each)
        backward = ranks * (ranks - 1) * (gradient * q_shard + size.key_value * k_tile + size.query * q_tile)
        buffer += ranks * max(size.query * q_shard, max(size.query, size.output) * k_shard, result * q_tile)
    else:
        sent = _heads_sent(plan, query_rows)
        forward = [size.query * q + size.key_value * k + result * out for q, k, out in zip(*sent)]
        traffic = partial(_traffic, plan, size.query, size.key_value, result)
        backward = (size.query + gradient) * sum(sent.queries) + size.key_value * sum(sent.keys)
        if plan.ring:  # it has kept only its own group's K and V, and fetches the others again
            from_other_groups = (sum(key_rows) - problem.padding.seq_len) * sum(kv_heads)
            backward += size.key_value * from_other_groups

    pairs = _pairs_by_group(plan)
    work = tuple(group_pairs * head_count for group_pairs in pairs for head_count in heads)
    steps = 0 if ranks == 1 else plan.steps if plan.head_ranks > 1 else max(plan.steps - 1, 1)
    if plan.moves_queries:
        steps += 1
    return Cost(plan, tuple(forward), backward, work, sum(work), buffer, steps, traffic)


def _pairs_by_group(plan: Plan) -> list[int]:
    both_ways, pairs = replace(plan.mask, causal=False), []
    for queries, keys in zip(plan.group_queries, plan.group_keys):
        if plan.key_ranks > 1:  # most of a pack's documents then have no key in the tile
            queries = intersection(queries, both_ways.seen_by(keys))
        tally = Tally(keys)
        pairs.append(sum(plan.mask.pairs(span, tally) for span in queries))
    return pairs


class _HeadsSent(NamedTuple):
    """By rank, the pairs of token and head that it sends to others."""

    queries: list[int]
    keys: list[int]
    results: list[int]


def _heads_sent(plan: Plan, query_rows: list[int]) -> _HeadsSent:
    """In time that is linear in the ranks: a key goes to each group that wants it, but for the part that stays."""
    wanted = Tally(span for spans in plan.group_keys for span in spans)
    kv_copies, sent = count(plan.member_kv_heads), _HeadsSent([], [], [])
    for rank, held in enumerate(plan.held):
        group, member = divmod(rank, plan.head_ranks)
        rows, heads = count(held), len(plan.member_heads[member])
        sent.queries.append(rows * (plan.heads * plan.key_ranks - heads))
        sent.keys.append(wanted.within(held) * kv_copies - rows * len(plan.member_kv_heads[member]))
        sent.results.append((query_rows[group] - rows) * heads)
    return sent


def _traffic(plan: Plan, query_bytes: int, key_value_bytes: int, result_bytes: int) -> Traffic:
    traffic = [[0] * len(plan.held) for _ in plan.held]
    for group in range(plan.ulysses_groups):
        queries, keys = Tally(plan.group_queries[group]), Tally(plan.group_keys[group])
        for holder, held in enumerate(plan.held):
            query_rows, key_rows = queries.within(held), keys.within(held)
            for rank, heads, kv_heads in zip(plan.group_ranks(group), plan.member_heads, plan.member_kv_heads):
                if rank != holder:
                    traffic[holder][rank] += query_bytes * query_rows * len(heads)
                    traffic[holder][rank] += key_value_bytes * key_rows * len(kv_heads)
                    traffic[rank][holder] += result_bytes * query_rows * len(heads)
    return tuple(map(tuple, traffic))


def _even_traffic(ranks: int, to_each: int, inner: int = 1, more_to_neighbours: int = 0) -> Traffic:
    def between(sender: int, receiver: int) -> int:
        if sender == receiver:
            return 0
        return to_each + more_to_neighbours if sender // inner == receiver // inner else to_each

    return tuple(tuple(between(sender, receiver) for receiver in range(ranks)) for sender in range(ranks))


def _inner_cost(problem: Problem) -> Cost:
    geometry, padding, size = problem.geometry, problem.padding, _Sizes.of(problem)
    ranks = padding.world_size
    inner = inner_size(geometry.heads, ranks, geometry.head_dim, geometry.v_dim)
    # K and V are repeated to H heads, and pad rows travel.
    inputs, output = (padding.shard_len * geometry.heads * n for n in (size.query + size.key_value, size.output))
    buffer = (inputs + output) * inner
    if problem.by_gather:  # the swaps and the inner groups' gathers all become all-gathers of whole shards
        gathers = 1 if inner > 1 else 0
        to_each, to_neighbours = inputs + output + gathers * inputs, 0
        backward = ranks * (ranks - 1) * (inputs + output + gathers * output)
        buffer += ranks * padding.shard_len * geometry.heads * max(size.query, size.output)
    else:
        to_each, to_neighbours = (inputs + output) // ranks, inputs
        backward = ranks * ((ranks - 1) * to_each + (inner - 1) * output)
    forward = (ranks - 1) * to_each + (inner - 1) * to_neighbours

    useful_work = problem.mask.pairs(range(padding.seq_len)) * geometry.heads
    tensors_in = 2 if problem.latent else 3
    steps = 0 if ranks == 1 else tensors_in + 1
    if inner > 1:
        steps += tensors_in
    traffic = partial(_even_traffic, ranks, to_each, inner, to_neighbours)
    work = (useful_work * inner // ranks,) * ranks
    return Cost(InnerSP(inner), (forward,) * ranks, backward, work, useful_work, buffer, steps, traffic)

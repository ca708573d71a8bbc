"""A small real model, run as the planner lays it out, to hold a whole step's prediction against the meter."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, einsum
from torch.nn.functional import pad, silu

import spkit
from spkit.errors import Unsupported
from spkit.lab.study import Method, Point, Row
from spkit.models import Attention, Model
from spkit.models.config import Config
from spkit.models.reading import read_model
from spkit.ops.collectives import all_reduce
from spkit.ops.groups import Group, current_device, rank_and_size, stack_ranks
from spkit.oracle.errors import Errors
from spkit.oracle.harness import Trial
from spkit.oracle.judge import judge
from spkit.planner.cluster import Cluster
from spkit.planner.step import Step
from spkit.planner.work import Split, Workload, bounds_of
from spkit.ranks.devices import subgroup

_LATENT = {"kv_lora_rank": 12, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8, "num_key_value_heads": 24}
_CONFIG = {
    "hidden_size": 32, "num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 8,
    "intermediate_size": 48, "vocab_size": 96, "sliding_window": 5, "attention_chunk_size": 6,
    "layer_types": ["full_attention", "sliding_attention", "chunked_attention", "full_attention", "mlp"],
    "per_layer_config": {"1": {"num_key_value_heads": 1}, "3": _LATENT},
}  # fmt: skip
TINY = read_model(Config.of(_CONFIG, "the tiny model"), "tiny")

Matrices = dict[str, Tensor]  # of one layer, each [heads or width, ..., inputs]
AllMatrices = dict[tuple[int, str], Tensor]  # by layer and name. The embeddings and the head count as layer -1.
Attend = Callable[[int, Attention, Matrices, Tensor], Tensor]  # a layer's index and normed input -> [B, S, heads, dv]


def _shapes(model: Model) -> dict[tuple[int, str], tuple[int, ...]]:
    hidden = model.hidden_size
    shapes: dict[tuple[int, str], tuple[int, ...]] = {
        (-1, name): (model.vocab_size, hidden) for name in ("embed", "head")
    }
    for index, (mixer, mlp) in enumerate(model.layers):
        layer: dict[str, tuple[int, ...]] = dict.fromkeys(("gate", "up", "down"), (mlp.width, hidden)) if mlp else {}
        if isinstance(mixer, Attention):
            (heads, d), keys, (_, dv) = mixer.geometry.shapes
            layer |= {"q": (heads, d, hidden), "out": (heads, dv, hidden)}
            if latent := mixer.latent:
                rank, rope = latent.v_dim, latent.head_dim - latent.v_dim
                layer |= {
                    "latent": (1, rank + rope, hidden),
                    "k_up": (heads, d - rope, rank),
                    "v_up": (heads, dv, rank),
                }
            else:
                layer |= {"k": (*keys, hidden), "v": (keys[0], dv, hidden)}
        shapes |= {(index, name): shape for name, shape in layer.items()}
    return shapes


def _of_layer(weights: AllMatrices, index: int) -> Matrices:
    return {name: matrix for (layer, name), matrix in weights.items() if layer == index}


def _norm(x: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def _project(x: Tensor, matrix: Tensor) -> Tensor:
    return einsum("bsi,hdi->bshd", x, matrix)


def _keys_and_values(w: Matrices, x: Tensor) -> tuple[Tensor, Tensor]:
    """With a latent, the expanded heads. They all share its last channels, which would carry the position."""
    if "latent" not in w:
        return _project(x, w["k"]), _project(x, w["v"])
    latent, rank = _project(x, w["latent"]), w["k_up"].size(2)
    own, values = (_project(latent[:, :, 0, :rank], w[name]) for name in ("k_up", "v_up"))
    return torch.cat([own, latent[..., rank:].expand(*own.shape[:3], -1)], -1), values


def _absorbed(w: Matrices, q: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
    """Attention on the latent itself: the expansion of K moves into the queries, and that of V onto the result."""
    own = w["k_up"].size(1)
    q = torch.cat([einsum("bshd,hdr->bshr", q[..., :own], w["k_up"]), q[..., own:]], -1)
    return einsum("bshr,hdr->bshd", attend(q), w["v_up"])


def _layers(
    model: Model, weights: AllMatrices, x: Tensor, attend: Attend, summed: Callable[[Tensor], Tensor]
) -> Tensor:
    for index, (mixer, mlp) in enumerate(model.layers):
        w = _of_layer(weights, index)
        if isinstance(mixer, Attention):
            x = x + summed(einsum("bshd,hdi->bsi", attend(index, mixer, w, _norm(x)), w["out"]))
        if mlp:
            x = x + summed((silu(_norm(x) @ w["gate"].T) * (_norm(x) @ w["up"].T)) @ w["down"])
    return x


def unsharded(work: Workload, weights: AllMatrices, ids: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
    """The final states, by a plain softmax under a whole mask, and each attention layer's input."""
    inputs = {}

    def attend(index: int, attention: Attention, w: Matrices, x: Tensor) -> Tensor:
        inputs[index], q = x, _project(x, w["q"])
        k, v = (each.repeat_interleave(q.size(2) // each.size(2), 2) for each in _keys_and_values(w, x))
        at = torch.arange(work.seq_len)
        document = torch.bucketize(at, torch.tensor(work.cu_seqlens or [0]), right=True)
        sees = (at[None] <= at[:, None]) & (document[None] == document[:, None])
        if attention.window:
            sees &= at[:, None] - at[None] < attention.window
        if attention.chunk:
            sees &= at[:, None] // attention.chunk == at[None] // attention.chunk
        scores = einsum("bqhd,bkhd->bhqk", q, k) * q.size(-1) ** -0.5
        hidden = scores.masked_fill(~sees.to(x.device), torch.finfo(x.dtype).min)
        return einsum("bhqk,bkhd->bqhd", hidden.softmax(-1), v)

    embeddings = weights[-1, "embed"]
    return _layers(work.model, weights, embeddings[ids.to(embeddings.device)], attend, lambda x: x), inputs


def _logits(weights: AllMatrices, states: Tensor) -> Tensor:
    return _norm(states) @ weights[-1, "head"].T


def _to_cache(w: Matrices, x: Tensor) -> tuple[Tensor, ...]:
    return (_project(x, w["latent"]),) if "latent" in w else _keys_and_values(w, x)


def _own_group(groups: list[list[int]]) -> Group:
    """Every rank must make every group."""
    made = {tuple(cards): subgroup(cards) for cards in groups}
    return next(group for cards, group in made.items() if dist.get_rank() in cards)


class Result(NamedTuple):
    states: Tensor  # [requests, rows, hidden]
    logits: Tensor  # [requests, vocabulary]
    next_tokens: Tensor  # [batch]


class Card:
    """One rank's part of a step. It keeps its share of the weights and, in decode, of the earlier tokens' cache."""

    def __init__(self, step: Step, weights: AllMatrices, ids: Tensor) -> None:
        self.step, self.work, split = step, step.work, step.split
        self.weight_group, self.token_group = map(
            _own_group, (split.weight_groups.tolist(), split.token_groups.tolist())
        )
        self.member, self.shard = dist.get_rank(self.weight_group), dist.get_rank(self.token_group)
        self.weights = {key: self._share(key[1], matrix) for key, matrix in weights.items()}
        if self.work.phase == "decode":
            alone = [[card] for card in range(split.cards)]
            self.cache_group = self.token_group if split.shards_cache else _own_group(alone)
            inputs = unsharded(self.work, weights, ids)[1]
            self.caches = {index: self._cache(_of_layer(self.weights, index), x) for index, x in inputs.items()}

    def _share(self, name: str, matrix: Tensor) -> Tensor:
        split = self.step.split
        ways = min(split.tp, len(matrix)) if name in ("k", "v", "latent") else split.weight_ways
        return matrix.chunk(ways)[self.member * ways // split.weight_ways]

    def _own_requests(self, x: Tensor) -> Tensor:
        return x if self.step.split.shards_cache else spkit.Padding(len(x), self.step.split.sp).shard(x, self.shard)

    def _cache(self, w: Matrices, x: Tensor) -> list[Tensor]:
        earlier = pad(self._own_requests(x)[:, :-1], (0, 0, 0, 1))  # the step itself must write the last token
        return [spkit.shard_cache(whole, *rank_and_size(self.cache_group)) for whole in _to_cache(w, earlier)]

    def forward(self, ids: Tensor) -> Result:
        """`ids` is [batch, new tokens], and only card 0's counts."""
        dist.broadcast(ids, 0)
        requests = torch.arange(1, len(ids) + 1, device=ids.device)  # from 1, since dummies are padded with 0
        if self.work.phase == "prefill":
            mine, attend = self.step.layout.shard(ids, self.shard, dim=1), self._prefill
            holder, last_row = self.step.layout.holder(self.work.seq_len - 1)
            answered = requests if self.shard == holder else 0 * requests
        else:
            mine, attend, last_row, answered = self._own_requests(ids), self._decode, 0, self._own_requests(requests)

        summed, table = partial(all_reduce, group=self.weight_group), self.weights[-1, "embed"]
        rows = mine - self.member * len(table)
        embedded = table[rows % len(table)].where(((rows >= 0) & (rows < len(table)))[..., None], 0)
        states = _layers(self.work.model, self.weights, summed(embedded), attend, summed)
        logits = torch.cat([*stack_ranks(_logits(self.weights, states[:, last_row]), self.weight_group)], 1)

        next_tokens = ids.new_zeros(len(ids) + 1)
        if self.member == 0:
            next_tokens[answered] = logits.argmax(1)
        next_tokens = next_tokens[1:].clone()
        dist.all_reduce(next_tokens)
        return Result(states, logits, next_tokens)

    def settings(self, attention: Attention) -> dict[str, Any]:
        """For `spkit.attention`: that kind of layer's mask, and the plan that the planner chose for it."""
        return {
            "seq_len": self.work.seq_len,
            "group": self.token_group,
            "order": self.step.layout,
            "causal": True,
            "window": attention.window,
            "cu_seqlens": bounds_of(attention, self.work.seq_len, self.work.cu_seqlens),
            "scale": attention.geometry.head_dim**-0.5,
            **self.step.plans[attention].options,
        }

    def _prefill(self, index: int, attention: Attention, w: Matrices, x: Tensor) -> Tensor:
        q, settings = _project(x, w["q"]), self.settings(attention)
        if self.step.plans[attention].latent:
            latent, rank = _project(x, w["latent"]), w["v_up"].size(2)
            return _absorbed(w, q, lambda q: spkit.attention(q, latent, None, v_dim=rank, **settings))
        k, v = _keys_and_values(w, x)
        return spkit.attention(q, k, v, **settings)

    def _decode(self, index: int, attention: Attention, w: Matrices, x: Tensor) -> Tensor:
        length, q, cache = self.work.seq_len, _project(x, w["q"]), self.caches[index]
        rank, ranks = rank_and_size(self.cache_group)
        if (length - 1) % ranks == rank:
            for stored, new in zip(cache, _to_cache(w, x)):
                stored[:, (length - 1) // ranks] = new[:, 0]
        attend = partial(
            spkit.decode_attention,
            cache_lens=[length] * len(q),
            group=self.cache_group,
            scale=attention.geometry.head_dim**-0.5,
            window=(length - 1) % attention.chunk + 1 if attention.chunk else attention.window,
        )
        if attention.latent:
            return _absorbed(w, q, lambda q: attend(q, cache[0], None, v_dim=w["v_up"].size(2)))
        return attend(q, *cache)

    def joined(self, result: Result) -> tuple[Tensor, Tensor]:
        """The whole batch's states and logits, from all the cards' parts."""
        if self.step.split.shards_cache:
            return result.states, result.logits
        states, logits = (stack_ranks(part, self.token_group) for part in result[:2])
        if self.work.phase == "decode":
            return states.flatten(0, 1)[: self.work.batch], logits.flatten(0, 1)[: self.work.batch]
        layout = self.step.layout
        return layout.from_rank_order(torch.cat([*states], 1), 1), logits[layout.holder(self.work.seq_len - 1)[0]]


def _as_rows(states: Tensor, logits: Tensor) -> Tensor:
    return torch.cat([pad(states.flatten(0, 1), (0, logits.size(1) - states.size(2))), logits])


def trial(step: Step, seed: int = 0, card_type: type[Card] = Card) -> Trial:
    """On every rank: the step with random weights, judged by the unsharded model's states and logits."""
    work, chance = step.work, torch.Generator().manual_seed(seed)
    ids = torch.randint(work.model.vocab_size, (work.batch, work.seq_len), generator=chance).to(current_device())
    weights = {
        key: (torch.randn(shape, generator=chance) * shape[-1] ** -0.5).to(current_device(), getattr(torch, work.dtype))
        for key, shape in _shapes(work.model).items()
    }
    new = slice(0 if work.phase == "prefill" else -1, None)

    def right_rows(*matrices: Tensor) -> Tensor:
        converted = dict(zip(weights, matrices))
        states = unsharded(work, converted, ids)[0]
        return _as_rows(states[:, new], _logits(converted, states[:, -1]))

    card, against_unsharded = card_type(step, weights, ids), judge(right_rows, *weights.values())

    def verdict(result: Result, _: object) -> Errors:
        states, logits = card.joined(result)
        if not torch.equal(result.next_tokens, logits.argmax(1)):
            return Errors(inf, 0.0)
        return against_unsharded(_as_rows(states, logits), None)

    given = ids[:, new] if dist.get_rank() == 0 else torch.zeros_like(ids[:, new])
    return Trial(lambda: card.forward(given.clone(memory_format=torch.contiguous_format)), verdict)


def step_at(point: Point, phase: str, tp: int, shards_cache: bool = False) -> Step:
    """The tiny model's step at a point of a sweep."""
    if point.world_size % tp:
        raise Unsupported(f"TP {tp} does not divide {point.world_size} ranks.")
    sp = point.world_size // tp
    bounds = tuple(point.cu_seqlens) if point.cu_seqlens and phase == "prefill" else None
    work = Workload(TINY, point.seq_len, point.batch, phase, point.dtype, cu_seqlens=bounds)
    return Step(
        work, Cluster(1, point.world_size, chip=point.chip), Split(tp, sp, point.order, shards_cache and sp > 1)
    )


def method(
    name: str, phase: str, tp: int, *, shards_cache: bool = False, card_type: type[Card] = Card, control: bool = False
) -> Method:
    def prepare(point: Point, group: Group) -> Trial:
        if point.world_size != dist.get_world_size():
            raise Unsupported("It makes groups of its own, so it runs only at the run's largest world size.")
        return trial(step_at(point, phase, tp, shards_cache), point.seed, card_type)

    def predict(point: Point) -> Row:
        predicted = step_at(point, phase, tp, shards_cache).bytes_total
        return {} if control else {"bytes_predicted": predicted}

    applies = ("batch", "documents") if phase == "prefill" else ("batch",)
    fixed = {"model": TINY.geometry, "causal": True}
    return Method(name, prepare, predict, control, fixed, editable=card_type is not Card, applies=applies)

"""What is to be run, and the ways to lay it on the cards."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from spkit.errors import Unsupported
from spkit.layout.chips import DTYPE_BYTES
from spkit.layout.mask import Mask
from spkit.layout.padding import ORDERS, Layout, find_layout
from spkit.models import Attention, Geometry, Model
from spkit.models.layers import Weights

PHASES = ("prefill", "decode")

MUCH_CHEAPER = 0.75  # of the bytes

_SCALE_BITS = 0.25  # for each weight of under 8 bits. MXFP4 keeps 8 for every 32 weights, and AWQ 20 for every 128.
_MOST_CHUNKS = 1024  # of a pack in per_document order


class Widths(NamedTuple):
    """The bytes of one parameter."""

    embeddings: float  # with the head
    layers: float  # apart from the routed experts
    experts: float


@dataclass(frozen=True)
class Workload:
    """One forward step: `batch` prompts of `seq_len` tokens, or one new token for as many requests of that length."""

    model: Model
    seq_len: int
    batch: int = 1
    phase: str = "prefill"
    dtype: str = "float16"
    causal: bool = True
    cu_seqlens: tuple[int, ...] | None = None
    weight_bits: int | None = None  # by default the dtype's

    @property
    def element_bytes(self) -> int:
        return DTYPE_BYTES[self.dtype]

    @property
    def widths(self) -> Widths:
        """Quantization leaves the embeddings wide. Below 8 bits, checkpoints with experts often narrow those alone."""
        wide, bits = self.element_bytes, self.weight_bits or 8 * self.element_bytes
        if bits >= 8:
            return Widths(max(wide, bits / 8), bits / 8, bits / 8)
        narrow = (bits + _SCALE_BITS) / 8
        return Widths(wide, wide if any(mlp.experts for mlp in self.model.mlps) else narrow, narrow)

    @property
    def least_widths(self) -> Widths:
        """With every layer narrowed and no scales. A checkpoint that is quantized to unknown bits may have only one."""
        bits = self.weight_bits or (1 if self.model.quantization else 8 * self.element_bytes)
        return self.widths._replace(layers=bits / 8, experts=bits / 8)

    def orders(self, world_size: int) -> list[str]:
        """Those to weigh. Many documents in 2P chunks each take seconds to price, and `balanced` cuts far fewer."""
        is_finely_cut = 2 * world_size * len(self.cu_seqlens or ()) > _MOST_CHUNKS
        orders = orders_for(self.causal, bool(self.cu_seqlens))
        return [order for order in orders if not (order == "per_document" and is_finely_cut)]

    def layout(self, order: str, world_size: int) -> Layout:
        return find_layout(order, self.seq_len, world_size, Mask.of(self.seq_len, self.causal, self.cu_seqlens))


def bounds_of(attention: Attention, seq_len: int, cu_seqlens: tuple[int, ...] | None) -> list[int]:
    """A layer's cu_seqlens. To a mask, a chunk is one more document."""
    return sorted({*(cu_seqlens or ()), *range(0, seq_len, attention.chunk or seq_len), seq_len})


def orders_for(causal: bool, has_documents: bool) -> tuple[str, ...]:
    """The orders that are worth trying."""
    if has_documents:
        return (*ORDERS, "per_document", "balanced")  # "thd" is per_document with more pad rows
    return ORDERS if causal else ORDERS[:1]


@dataclass(frozen=True)
class Split:
    """K/V heads are split `tp` ways, and tokens `sp` ways.

    In prefill, `sp` groups of `tp` neighbouring cards each hold the weights and a shard of the tokens, in `order`.
    In decode each such group serves its own requests, unless the cache is sharded. Then, as in vLLM's decode context
    parallelism, the weights are split over all the cards, and `sp` neighbours share each request's tokens.
    """

    tp: int
    sp: int
    order: str = ""
    shards_cache: bool = False

    @property
    def name(self) -> str:
        return f"TP {self.tp} × SP {self.sp}"

    @property
    def label(self) -> str:
        return f"{self.name}, cache sharded" if self.shards_cache else self.name

    @property
    def cards(self) -> int:
        return self.tp * self.sp

    @property
    def weight_ways(self) -> int:
        return self.cards if self.shards_cache else self.tp

    @cached_property
    def weight_groups(self) -> np.ndarray:
        """[group, member] -> card, for the cards that hold one copy of the weights."""
        return np.arange(self.cards).reshape(-1, self.weight_ways)

    @cached_property
    def token_groups(self) -> np.ndarray:
        """The same for the cards that share K/V heads, and split the tokens."""
        return np.arange(self.cards).reshape(self.tp, self.sp) if self.shards_cache else self.weight_groups.T

    def heads_of(self, geometry: Geometry) -> Geometry:
        """Those of one token group. Where there are fewer K/V heads than groups, each is copied."""
        heads, kv_heads = geometry.heads, geometry.kv_heads
        if heads % self.weight_ways:
            raise Unsupported(f"{heads} query heads cannot be split {self.weight_ways} ways.")
        if kv_heads % self.tp and self.tp % kv_heads:
            raise Unsupported(f"{kv_heads} K/V heads cannot be split {self.tp} ways.")
        return replace(geometry, heads=heads // self.tp, kv_heads=max(kv_heads // self.tp, 1))

    def vllm_refusal(self, model: Model) -> str:
        """Why vLLM would not start with the cache sharded so, in its own terms. Empty where it would."""
        if not self.shards_cache:
            return ""
        if any(attention.reach for attention in model.attentions):
            return "dcp takes no windowed or chunked layer"
        for attention in model.attentions:
            kv_heads = attention.geometry.kv_heads
            if not attention.latent and self.cards % (self.sp * kv_heads):
                return f"dcp {self.sp} times {kv_heads} K/V heads must divide tp {self.cards}"
        if self.sp != self.cards and model.is_sparse and any(attention.latent for attention in model.attentions):
            return f"on Ascend, sparse MLA needs dcp {self.sp} to equal tp {self.cards}"
        return ""

    def parameters(self, weights: Weights, kv_heads: int = 1) -> float:
        """On one card, apart from the experts'."""
        return weights.split / self.weight_ways + weights.by_kv_head / min(self.tp, kv_heads) + weights.copied

"""A model as its layers: what each attends to, and the sizes of its matrices. Norms and biases are not counted."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from spkit.errors import MAX_HEADS
from spkit.text.display import html_table


@dataclass(frozen=True)
class Geometry:
    heads: int
    kv_heads: int
    head_dim: int
    v_dim: int
    hidden_size: int = 0  # by default heads * head_dim
    name: str = field(default="", compare=False)
    source: str = field(default="", compare=False, repr=False)  # the id or path that was given, for the weights
    note: str = field(default="", compare=False, repr=False)  # which of its model's layers have it
    latent: "Geometry | None" = field(default=None, compare=False, repr=False)  # their absorbed form, if they have one

    def __post_init__(self) -> None:
        if min(self.heads, self.kv_heads, self.head_dim, self.v_dim) < 1:
            raise ValueError(f"Head counts and sizes must be at least 1, not {self}.")
        if self.heads > MAX_HEADS:
            raise ValueError(f"{self.heads:,} heads are past the limit of {MAX_HEADS:,}.")
        object.__setattr__(self, "hidden_size", self.hidden_size or self.heads * self.head_dim)
        if not self.name:
            object.__setattr__(self, "name", f"{self.heads}/{self.kv_heads}/{self.head_dim}/{self.v_dim}")
        require_groups_of_heads(self.heads, self.kv_heads)

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """[heads, dim] of q, k and v."""
        return (self.heads, self.head_dim), (self.kv_heads, self.head_dim), (self.kv_heads, self.v_dim)


def require_groups_of_heads(heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        raise ValueError(
            f"k has {kv_heads} heads, which does not divide q's {heads}. Pass K/V heads that divide the query heads."
        )


class Weights(NamedTuple):
    """Parameters, by how cards can share them."""

    split: int = 0  # by query head, or along the width
    by_kv_head: int = 0
    copied: int = 0  # to every card
    experts: int = 0


@dataclass(frozen=True)
class Attention:
    geometry: Geometry  # of the expanded heads, where there is a latent
    weights: Weights
    window: int | None = None
    chunk: int | None = None  # tokens see only their own run of this many
    latent: Geometry | None = None  # the absorbed form: one K/V head, whose first channels are the values

    @property
    def kind(self) -> str:
        if self.latent:
            return "latent"
        if self.window:
            return "windowed"
        return "chunked" if self.chunk else "full"

    @property
    def reach(self) -> int | None:
        """The most tokens that a causal query sees, where there is a limit."""
        return self.window or self.chunk

    @property
    def cached_channels(self) -> int:
        """For each token."""
        sizes = self.geometry
        return self.latent.head_dim if self.latent else sizes.kv_heads * (sizes.head_dim + sizes.v_dim)

    def __str__(self) -> str:
        sizes = self.geometry
        words = [f"{self.kind} attention", f"{sizes.heads}/{sizes.kv_heads} heads of {sizes.head_dim}"]
        if sizes.v_dim != sizes.head_dim:
            words.append(f"values of {sizes.v_dim}")
        if self.latent:
            words.append(f"latent of {self.latent.v_dim} + {self.latent.head_dim - self.latent.v_dim}")
        if self.window:
            words.append(f"window {self.window:,}")
        if self.chunk:
            words.append(f"chunks of {self.chunk:,}")
        return ", ".join(words)


@dataclass(frozen=True)
class OtherMixer:
    """What mixes tokens without a softmax over keys, such as linear attention. spkit has no plan for it."""

    kind: str
    weights: Weights  # all 0 where they could not be counted
    state: int = 0  # the elements that it keeps for one request of any length

    def __str__(self) -> str:
        return self.kind


@dataclass(frozen=True)
class Mlp:
    hidden_size: int
    matrices: int  # 3 where it is gated, or 2
    width: int  # of what every token goes through: the dense MLP, or the shared experts
    experts: int = 0
    expert_width: int = 0
    experts_per_token: int = 0

    @property
    def weights(self) -> Weights:
        per_width, router = self.matrices * self.hidden_size, self.experts * self.hidden_size
        return Weights(per_width * self.width, copied=router, experts=per_width * self.expert_width * self.experts)


class Layer(NamedTuple):
    mixer: Attention | OtherMixer | None
    mlp: Mlp | None


@dataclass(frozen=True)
class Model:
    name: str
    layers: tuple[Layer, ...] = field(repr=False)
    hidden_size: int
    vocab_size: int  # 0 where its inputs are not tokens
    embeddings: Weights  # with the output head, where that is not tied to them
    causal: bool
    not_priced: tuple[str, ...] = ()
    not_understood: tuple[str, ...] = ()  # keys of its config that look as if they matter
    lacking: str = ""  # why the weights cannot be counted. The attention is known all the same.
    unsettled: tuple[str, ...] = ()  # each thing that could change its sizes, with what would settle it
    is_lower_bound: bool = True  # whether its true weights and cache are at least those counted
    quantization: str = ""  # of its checkpoint
    is_sparse: bool = False  # its attention picks some keys by an indexer

    @cached_property
    def mixers(self) -> Counter[Attention | OtherMixer | None]:
        return Counter(layer.mixer for layer in self.layers)

    @cached_property
    def attentions(self) -> dict[Attention, int]:
        """Each kind, with how many layers have it. The commonest comes first."""
        return {mixer: count for mixer, count in self.mixers.most_common() if isinstance(mixer, Attention)}

    @cached_property
    def mlps(self) -> Counter[Mlp]:
        return Counter(layer.mlp for layer in self.layers if layer.mlp)

    @property
    def parameters(self) -> int:
        return sum(self.embeddings) + sum(sum(part.weights) for layer in self.layers for part in layer if part)

    def cache_elements(self, seq_len: int) -> int:
        """Of one request's keys and values, in all the layers."""
        return sum(
            count * attention.cached_channels * min(attention.reach or seq_len, seq_len)
            for attention, count in self.attentions.items()
        )

    @property
    def state_elements(self) -> int:
        """What the layers of linear attention and state space keep for one request."""
        return sum(mixer.state for mixer, _ in self.layers if isinstance(mixer, OtherMixer))

    @property
    def geometry(self) -> Geometry:
        """Of the commonest kind of attention, for what runs one geometry."""
        attention, count = next(iter(self.attentions.items()))
        note = f"The geometry of {self.name} is that of {count} of its {len(self.layers)} layers ({attention})."
        if attention.reach:
            note += " Only the heads are taken, so the mask is as you set it."
        if attention.latent:
            note += " The heads are the expanded ones."
        return replace(attention.geometry, name=self.name, note=" ".join([note, *self.doubts]), latent=attention.latent)

    @property
    def doubts(self) -> list[str]:
        if not self.not_understood:
            return []
        return [f"Not understood in the config, and so left out: {', '.join(self.not_understood)}."]

    @property
    def notes(self) -> list[str]:
        """What a figure for this model leaves out."""
        return [*(f"Not priced: {what}." for what in self.not_priced), *self.doubts]

    @property
    def kinds(self) -> list[tuple[int, str]]:
        return [(count, str(mixer or "no attention")) for mixer, count in self.mixers.most_common()]

    def _repr_html_(self) -> str:
        size = self.lacking or f"{self.parameters:,} parameters in its matrices."
        return html_table(" ".join([f"{self.name}: {size}", *self.notes]), ("layers", "kind"), self.kinds)

"""Servers of cards, and what an exchange costs on them. Every speed is the user's or the doctor's."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from spkit.doctor.findings import LINKS, Timings
from spkit.layout.chips import Chip
from spkit.layout.cost import Option, balanced_first

BETWEEN_WEIGHT = 10  # where no speed is known, a byte between servers counts as this many within one


class Transfer(NamedTuple):
    """A part of an exchange that ends before the next begins. Each figure is the most bytes that any card sends."""

    within: float  # to the cards of its own server
    to_one_card: float  # of those
    between: float
    overlap: float = 0  # the part of the layer's attention that is computed meanwhile


class Exchange(NamedTuple):
    """One call, made by all its groups at once."""

    name: str
    collective: str  # the one whose measured speed stands for it
    within: np.ndarray  # by card, the bytes that it sends to cards of its own server
    between: np.ndarray  # and to those of other servers
    transfers: tuple[Transfer, ...]  # from which its time is estimated
    is_shim: bool = False
    is_expected: bool = False  # its bytes are a mean, since they depend on the tokens
    attention_s: float = 0  # of its layer, which can hide its transfers

    @property
    def bytes_total(self) -> int:
        return round(self.within.sum() + self.between.sum())


class Price(NamedTuple):
    """What plans, orders and layouts are compared by. All is of the busiest card."""

    work: float  # FLOPs, with a latent counted as its expanded heads, so that this measures balance alone
    compute_s: float | None
    communication_s: float | None  # that compute does not hide
    bytes_between: int
    bytes_within: int
    load: int  # bytes, weighed by their links. It stands in for a time where no speed is known.

    @property
    def total_s(self) -> float | None:
        if self.compute_s is None or self.communication_s is None:
            return None
        return self.compute_s + self.communication_s

    @property
    def communication_share(self) -> float | None:
        return (self.communication_s or 0) / self.total_s if self.total_s else None


def best_first(prices: Mapping[Option, Price]) -> list[Option]:
    """By estimated time. Without one, those whose work is balanced come first, by what is known of their traffic."""

    def traffic(option: Option) -> tuple[float, ...]:
        return prices[option].communication_s or 0, prices[option].load

    if any(price.total_s is None for price in prices.values()):
        return balanced_first(prices, work=lambda option: prices[option].work, price=traffic)
    return sorted(prices, key=lambda option: (prices[option].total_s, *traffic(option)))


@dataclass(frozen=True)
class Cluster:
    """Card n is on server n // cards_per_server. The links are named as in `LINKS`."""

    servers: int
    cards_per_server: int
    memory_bytes: int | None = None
    link_gb_s: Mapping[str, float] = field(default_factory=dict)  # that one card can send
    latency_us: Mapping[str, float] = field(default_factory=dict)
    tflops: float | None = None
    memory_gb_s: float | None = None
    timings: Timings | None = None  # for the links that have no figure
    chip: Chip | None = None
    attention_tflops: float | None = None  # by default `tflops`
    mesh: bool = False  # a card has one link to each other card of its server, and they share its speed evenly
    reserve_bytes: int = 0  # of a card's memory, which the model cannot use

    @property
    def cards(self) -> int:
        return self.servers * self.cards_per_server

    @property
    def usable_bytes(self) -> float:
        return self.memory_bytes - self.reserve_bytes if self.memory_bytes else inf

    @property
    def has_link_speeds(self) -> bool:
        return bool(self.link_gb_s or self.timings)

    def in_dtype(self, dtype: str) -> "Cluster":
        """With the doctor's TFLOP/s for that dtype, unless the user gave a figure."""
        if self.tflops or not self.timings:
            return self
        matmul, attention = self.timings.matmul_tflops.get(dtype), self.timings.attention_tflops.get(dtype)
        return replace(self, tflops=matmul, attention_tflops=attention)

    def exchange(self, name: str, collective: str, groups: np.ndarray, traffic: ArrayLike, steps: int = 1) -> Exchange:
        """`groups` is [group, member] -> card. `traffic` is bytes [from][to] in each, or one number for all pairs."""
        near, far = self._by_link(groups, traffic)
        within, between = np.zeros(self.cards), np.zeros(self.cards)
        within[groups], between[groups] = near.sum(2), far.sum(2)
        return Exchange(name, collective, within, between, _transfers(near, far, steps))

    def all_reduce(self, name: str, groups: np.ndarray, array_bytes: int) -> Exchange:
        """Its bytes are of a direct exchange, as the meter counts them, and its time is of a hierarchical one.

        That sums within each server first, so a card has only its own part of the array to sum between servers.
        """
        server = groups // self.cards_per_server
        together = (server[:, :, None] == server[:, None, :]).sum(2)  # by card, its group's cards on its server
        servers = server[:, -1:] - server[:, :1] + 1
        part = 2 * array_bytes / together  # it travels once to be summed, and once more as the sum
        transfers = (
            Transfer((part * (together - 1)).max(), (part * (together > 1)).max(), 0),
            Transfer(0, 0, (part * (servers - 1) / servers).max()),
        )
        return self.exchange(name, "all_reduce", groups, 2 * array_bytes / groups.shape[1])._replace(
            transfers=transfers
        )

    def ring(self, name: str, groups: np.ndarray, traffic: ArrayLike, head_ranks: int, flops: int) -> Exchange:
        """While a Ulysses group computes with one group's keys, the next group's travel."""
        steps = groups.shape[1] // head_ranks
        shape = (len(groups), steps, head_ranks, steps, head_ranks)
        near, far = (sent.reshape(shape) for sent in self._by_link(groups, traffic))
        senders = np.arange(steps)

        def in_step(step: int) -> tuple[np.ndarray, np.ndarray]:
            receivers = (senders + step) % steps
            return near[:, senders, :, receivers], far[:, senders, :, receivers]

        transfers = _transfers(*in_step(0), steps=2)  # a group's own q, k and v go in first, and its output back last
        for step in range(1, steps):
            transfers += _transfers(*in_step(step), overlap=1 / steps)
        exchange = self.exchange(name, "all_to_all", groups, traffic)
        return exchange._replace(transfers=transfers, attention_s=self._compute_s(flops) or 0)

    def _by_link(self, groups: np.ndarray, traffic: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Bytes [group, from, to]: those that stay within a server, and those that leave it."""
        server = groups // self.cards_per_server
        sent = np.asarray(traffic, float) * (1 - np.eye(groups.shape[1]))
        leaves_server = server[:, :, None] != server[:, None, :]
        return sent * ~leaves_server, sent * leaves_server

    def price(
        self,
        exchanges: Iterable[tuple[int, Exchange]],
        work: float,
        attention_flops: float,
        matmul_flops: float = 0,
        bytes_read: int = 0,
    ) -> Price:
        """Of those exchanges, each with its number of calls, one after another."""
        exchanges = list(exchanges)
        within, between = busiest_bytes([(calls, each) for calls, each in exchanges if not each.is_expected])
        load = sum(calls * self._load(transfer) for calls, each in exchanges for transfer in each.transfers)
        communication_s = sum(calls * self.seconds(each) for calls, each in exchanges) if self.has_link_speeds else None
        compute_s = self._compute_s(attention_flops, matmul_flops, bytes_read)
        return Price(work, compute_s, communication_s, between, within, round(load))

    def _compute_s(self, attention_flops: float, matmul_flops: float = 0, bytes_read: int = 0) -> float | None:
        if not self.tflops:
            return None
        flops_s = (matmul_flops / self.tflops + attention_flops / (self.attention_tflops or self.tflops)) / 1e12
        return max(flops_s, bytes_read / (self.memory_gb_s or inf) / 1e9)

    def _load(self, transfer: Transfer) -> float:
        return self._within(transfer, self.cards_per_server) + BETWEEN_WEIGHT * transfer.between

    def _within(self, transfer: Transfer, cards: int) -> float:
        """In a mesh of that many cards, a transfer takes as long as if every link were as busy as its busiest."""
        return transfer.to_one_card * (cards - 1) if self.mesh else transfer.within

    def seconds(self, exchange: Exchange) -> float:
        """What compute does not hide. The two links work at once, so the slower one decides."""
        total = 0.0
        for transfer in exchange.transfers:
            slower = max(self._seconds(link, exchange.collective, transfer) for link in LINKS)
            total += max(slower - transfer.overlap * exchange.attention_s, 0)
        return float(total)

    def _seconds(self, link: str, collective: str, transfer: Transfer) -> float:
        def sent(cards: int) -> float:
            return self._within(transfer, cards) if link == "within" else transfer.between

        if not sent(self.cards_per_server):
            return 0
        if link in self.link_gb_s:
            return sent(self.cards_per_server) / self.link_gb_s[link] / 1e9 + self.latency_us.get(link, 0) / 1e6
        # A chip may have an all-to-all for a small group, and none for the group that the doctor timed.
        curve = self.timings and (self.timings.curve(collective, link) or self.timings.curve("all_gather", link))
        if not curve:
            raise ValueError(
                f"timings: the doctor timed nothing {link} servers. Run it on such ranks, or give link_gb_s."
            )
        return curve.seconds_for(sent(curve.ranks))


def _transfers(near: np.ndarray, far: np.ndarray, steps: int = 1, overlap: float = 0) -> tuple[Transfer, ...]:
    """Equal ones, from bytes [..., from, to] within servers and between them."""
    return (Transfer(near.sum(-1).max() / steps, near.max() / steps, far.sum(-1).max() / steps, overlap),) * steps


def busiest_bytes(exchanges: list[tuple[int, Exchange]]) -> tuple[int, int]:
    """The most that a card sends in all those calls: within its server, and between servers."""
    within = sum(calls * each.within for calls, each in exchanges)
    between = sum(calls * each.between for calls, each in exchanges)
    return round(np.max(within)), round(np.max(between))

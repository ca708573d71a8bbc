"""Servers of cards, and what an exchange costs on them. Every speed is the user's or the doctor's."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from spkit.doctor.findings import LINKS, Timings
from spkit.layout.chips import Chip
from spkit.layout.cost import Option, balanced_first

BETWEEN_WEIGHT = 10  # where no speed is known, a byte between servers counts as this many within one


class Exchange(NamedTuple):
    """One call, made by all its groups at once."""

    name: str
    collective: str  # the one whose measured speed stands for it
    within: np.ndarray  # by card, the bytes that it sends to cards of its own server
    between: np.ndarray  # and to those of other servers
    steps: int = 1  # that wait for one another
    is_shim: bool = False

    @property
    def bytes_total(self) -> int:
        return round(self.within.sum() + self.between.sum())


class Price(NamedTuple):
    """What plans, orders and layouts are compared by. All is of the busiest card."""

    work: float  # FLOPs, with a latent counted as its expanded heads, so that this measures balance alone
    compute_s: float | None
    communication_s: float | None
    bytes_between: int
    bytes_within: int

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
        price = prices[option]
        return price.communication_s or 0, BETWEEN_WEIGHT * price.bytes_between + price.bytes_within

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

    @property
    def cards(self) -> int:
        return self.servers * self.cards_per_server

    def in_dtype(self, dtype: str) -> "Cluster":
        """With the doctor's TFLOP/s for that dtype, unless the user gave a figure."""
        if self.tflops or not self.timings:
            return self
        matmul, attention = self.timings.matmul_tflops.get(dtype), self.timings.attention_tflops.get(dtype)
        return replace(self, tflops=matmul, attention_tflops=attention)

    def exchange(self, name: str, collective: str, groups: np.ndarray, traffic: ArrayLike, steps: int = 1) -> Exchange:
        """`groups` is [group, member] -> card. `traffic` is bytes [from][to] in each, or one number for all pairs."""
        size, server = groups.shape[1], groups // self.cards_per_server
        sent = np.asarray(traffic, float) * (1 - np.eye(size))
        leaves_server = server[:, :, None] != server[:, None, :]
        within, between = np.zeros(self.cards), np.zeros(self.cards)
        within[groups], between[groups] = (sent * ~leaves_server).sum(2), (sent * leaves_server).sum(2)
        return Exchange(name, collective, within, between, steps)

    def price(
        self,
        exchanges: Iterable[tuple[int, Exchange]],
        work: float,
        attention_flops: float,
        matmul_flops: float = 0,
        bytes_read: int = 0,
    ) -> Price:
        """Of those exchanges, each with its number of calls, one after another and never overlapped with compute."""
        within, between, communication_s = np.zeros(self.cards), np.zeros(self.cards), 0.0
        is_timed = bool(self.link_gb_s or self.timings)
        for calls, exchange in exchanges:
            within += calls * exchange.within
            between += calls * exchange.between
            communication_s += calls * self.seconds(exchange) if is_timed else 0
        compute_s = None
        if self.tflops:
            compute_s = (matmul_flops / self.tflops + attention_flops / (self.attention_tflops or self.tflops)) / 1e12
            if self.memory_gb_s:
                compute_s = max(compute_s, bytes_read / self.memory_gb_s / 1e9)
        return Price(work, compute_s, communication_s if is_timed else None, round(between.max()), round(within.max()))

    def seconds(self, exchange: Exchange) -> float:
        """The two links work at once, so the slower one decides."""
        busiest = zip(LINKS, (float(exchange.within.max()), float(exchange.between.max())))
        by_link = [self._seconds(link, exchange.collective, sent / exchange.steps) for link, sent in busiest if sent]
        return exchange.steps * max(by_link, default=0)

    def _seconds(self, link: str, collective: str, bytes_sent: float) -> float:
        if link in self.link_gb_s:
            return bytes_sent / self.link_gb_s[link] / 1e9 + self.latency_us.get(link, 0) / 1e6
        # A chip may have an all-to-all for a small group, and none for the group that the doctor timed.
        curve = self.timings and (self.timings.curve(collective, link) or self.timings.curve("all_gather", link))
        if not curve:
            raise ValueError(
                f"timings: the doctor timed nothing {link} servers. Run it on such ranks, or give link_gb_s."
            )
        return curve.seconds_for(bytes_sent)

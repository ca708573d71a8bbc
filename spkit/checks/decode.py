"""The inputs that `check(..., phase="decode")` tries, and the experiments that name a failure's cause."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from spkit.checks.diagnosis import Experiments, Failure, failure_of, passes, symptom_of
from spkit.checks.verdict import FAILING
from spkit.models import Geometry
from spkit.oracle.decode_case import DecodeCase
from spkit.oracle.harness import Attempt

_HEAD_DIM = 16


@dataclass(frozen=True)
class Step(DecodeCase):
    """A decode step, as one of a check's cases."""

    subgroup: bool = False  # every rank but rank 0
    name: str = field(default="", compare=False)

    @property
    def members(self) -> range:
        first = 1 if self.subgroup else 0
        return range(first, first + self.world_size)

    @property
    def needs(self) -> list[str]:
        settings = {"window": self.window, "scale": self.scale, "v_dim": self.latent}
        return [name for name, value in settings.items() if value]

    @property
    def turn(self) -> int:
        """So many tokens give every rank one run."""
        return self.interleave * self.world_size

    @property
    def has_empty_rank(self) -> bool:
        """Whether some rank has no key that the first new token of some request sees."""
        return min(self.cache_lens) - self.tokens < self.turn - self.interleave

    @property
    def traits(self) -> list[str]:
        present = {
            f"T={self.tokens}": self.tokens > 1,
            f"interleave={self.interleave}": self.interleave > 1,
            "a rank without keys": self.has_empty_rank,
            "dv=d/2": self.geometry.v_dim != _HEAD_DIM and not self.latent,
            f"v_dim={self.geometry.v_dim}": self.latent,
            f"window={self.window}": self.window,
            f"scale={self.scale}": self.scale,
            "dirty spare rows": self.dirty,
            "large scores": self.large,
            "subgroup without rank 0": self.subgroup,
        }
        return [trait for trait, is_present in present.items() if is_present]

    def __str__(self) -> str:
        heads = f"H={self.geometry.heads}, K={self.geometry.kv_heads}"
        return ", ".join([f"cache_lens={list(self.cache_lens)}, P={self.world_size}, {heads}", *self.traits])


def _geometry(ranks: int, kv_heads: int = 1, v_dim: int = _HEAD_DIM) -> Geometry:
    return Geometry(2 * ranks, kv_heads, _HEAD_DIM, v_dim)


def steps(p: int, dtype: str, seed: int) -> list[Step]:
    """For `p` ranks. The first ones have one difficulty each."""
    plain = Step(_geometry(p), p, (4 * p,), dirty=False, dtype=dtype, seed=seed)
    uneven = replace(plain, cache_lens=(4 * p + 1,))
    mixed = replace(plain, cache_lens=(9 * p + 2, 3, 5 * p - 1), dirty=True)
    named = {
        "plain": plain,
        "P does not divide the length": uneven,
        "dirty spare rows": replace(uneven, dirty=True),
        "two requests": replace(plain, cache_lens=(4 * p, 4 * p)),
        "requests of different lengths": replace(plain, cache_lens=(2 * p, 5 * p, 3 * p)),
        "one token": replace(plain, cache_lens=(1,)),
        "fewer tokens than ranks": replace(plain, cache_lens=(max(p - 1, 1),)),
        "one request leaves ranks empty": replace(plain, cache_lens=(4 * p, 1)),
        "several query tokens": replace(plain, tokens=3),
        "more query tokens than ranks": replace(uneven, tokens=2 * p + 1),
        "nothing but query tokens": replace(plain, tokens=4 * p),
        "a chunk of prefill": replace(plain, cache_lens=(301 + p,), tokens=130),
        "an interleave": replace(plain, cache_lens=(8 * p + 3,), interleave=4),
        "an interleave and several query tokens": replace(plain, cache_lens=(12 * p,), interleave=4, tokens=6),
        "an interleave that leaves ranks empty": replace(plain, cache_lens=(20,), interleave=16),
        "an interleave of 128": replace(plain, cache_lens=(256 * p + 77,), interleave=128),
        "grouped heads": replace(plain, geometry=_geometry(p, 2)),
        "a K/V head for each query head": replace(plain, geometry=_geometry(p, 2 * p)),
        "narrow values": replace(plain, geometry=_geometry(p, v_dim=_HEAD_DIM // 2)),
        "a latent": replace(plain, geometry=_geometry(p, v_dim=_HEAD_DIM // 2), latent=True),
        "large scores": replace(plain, cache_lens=(16 * p,), large=True),
        "a scale": replace(plain, scale=0.4),
        "a window": replace(plain, window=2 * p + 1),
        "a window that leaves ranks out": replace(plain, window=2),
        "a window, an interleave and several tokens": replace(mixed, window=7, interleave=2, tokens=3),
        "all at once": replace(mixed, geometry=_geometry(p, 2), interleave=3, tokens=2),
        "long": replace(plain, cache_lens=(1024 * p + 3, 700), dirty=True),
    }
    if p > 1:
        subgroup = replace(uneven, geometry=_geometry(p - 1), world_size=p - 1, subgroup=True)
        named["a subgroup"] = replace(subgroup, cache_lens=(4 * (p - 1),))
    return list(dict.fromkeys(replace(step, name=name) for name, step in named.items()))


class _Experiment(NamedTuple):
    changed: Step
    finding: str  # what it shows, if the changed step passes


def _simpler(step: Step) -> Iterator[_Experiment]:
    """Each has one difficulty fewer, or is this very step."""
    geometry, lengths, where = step.geometry, step.cache_lens, "token x lives on rank (x // interleave) % P"
    if step.subgroup:
        ranks = step.members.stop
        yield _Experiment(
            replace(step, subgroup=False, world_size=ranks, geometry=_geometry(ranks), cache_lens=(4 * ranks,)),
            f"Only in a subgroup of {step.world_size} ranks: the default group or a global rank is used in place of "
            "the group's, or the code does not suit that many ranks.",
        )
    if step.has_empty_rank:
        yield _Experiment(
            replace(step, cache_lens=tuple(length + step.turn for length in lengths)),
            "Only with an empty rank, which has no keys for some query. Its output must be 0, and its LSE must have no "
            "weight in the merge: neither 0 nor NaN.",
        )
    for changed, finding in (
        (replace(step, large=False), "Only with large scores: take the largest score or LSE off before exp."),
        (replace(step, scale=None), "Only with a scale: it must take the place of 1 / sqrt(d)."),
        (replace(step, window=None), "Only with a window: i sees j where i - j < window, perhaps on few ranks."),
        (replace(step, latent=False), "Only with v_dim: the values are the first channels of k_cache."),
        (replace(step, dirty=False), "Only where rows past a request's share are not zero: they reach the output."),
        (replace(step, interleave=1), f"Only where interleave is not 1, so the interleave is wrong: {where}."),
        (replace(step, tokens=1), "Only with several query tokens: the causal mask must go by global positions."),
        (replace(step, geometry=replace(geometry, kv_heads=1)), "Only with K > 1: head h uses K/V head h // (H / K)."),
    ):
        yield _Experiment(changed, finding)
    if not step.latent:
        yield _Experiment(replace(step, geometry=replace(geometry, v_dim=_HEAD_DIM)), "Only where dv differs from d.")
    for length in dict.fromkeys(lengths):
        yield _Experiment(
            replace(step, cache_lens=(length,)), "Only with several requests: each has a length and rows of its own."
        )
    yield _Experiment(
        replace(step, cache_lens=tuple(length + -length % step.turn for length in lengths)),
        f"Only where ranks hold unequal shares. Spare rows are attended, or the interleave is wrong: {where}.",
    )


def _known_mistakes(step: Step) -> Iterator[_Experiment]:
    if step.interleave > 1 or step.window:  # it fails only with these, so a match would be by chance
        return
    if step.tokens > 1:
        yield _Experiment(
            replace(step, causal=False), "The causal mask is missing: each query token sees the ones after it too."
        )
    yield _Experiment(
        replace(step, lse_factor=1 / math.log(2)), "The LSE is in base 2, and is merged as base e. Multiply it by ln 2."
    )
    yield _Experiment(
        replace(step, lse_factor=math.log(2)), "The LSE is in base e, and is merged as base 2. Use exp, not exp2."
    )
    yield _Experiment(replace(step, lse_factor=0), "The ranks' outputs are averaged. Weigh each by exp(LSE).")


def diagnose(results: dict[Step, Attempt], run: Callable[[Step], Attempt | None]) -> list[Failure]:
    failures, experiments = [], Experiments(run, results)
    for step in (step for step, found in results.items() if found.status in FAILING):
        smallest, alike = step, symptom_of(results[step])
        while simpler := next(
            (c for c, _ in _simpler(smallest) if c != smallest and symptom_of(experiments.run(c)) == alike), None
        ):
            smallest = simpler
        found, trials = experiments.known[smallest], [*_known_mistakes(smallest), *_simpler(smallest)]
        cause = next((finding for changed, finding in trials if passes(experiments.run(changed))), "")
        if not cause and found.bytes_sent == 0 and smallest.world_size > 1:
            cause = "Nothing was sent: each rank attends to its own keys alone."
        failures.append(failure_of(step, smallest, found, cause))
        experiments.start_clock()
    return failures

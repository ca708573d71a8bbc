"""Meeting the code halfway: in the place of a case that it does not take, the nearest one that it does."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from math import ceil
from typing import Any

from spkit.checks.difficulties import Prefill
from spkit.oracle.harness import Attempt

_BLOCKS = (16, 128)  # rows that a kernel may need in each half of a shard
_HEAD_SIZES = (64, 128)
_LONG = 256  # tokens
_FEWEST_UNITS = 6  # that make four documents
_MOST_TRIES = 6  # for one case


def _multiples(ranks: int) -> list[int]:
    return [ranks, 2 * ranks, *(2 * ranks * rows for rows in _BLOCKS)]


def _up(length: int, multiple: int) -> int:
    return ceil(length / multiple) * multiple


def rounded_up(length: int, ranks: int) -> list[int]:
    return sorted({_up(length, multiple) for multiple in _multiples(ranks)} - {length})


def _lengths(case: Prefill) -> Iterator[dict[str, int]]:
    """From near to far. A long case may also be shorter."""
    shorter = [case.seq_len // by for by in (2, 4, 8)] if case.seq_len > _LONG else []
    for length in (case.seq_len, *shorter):
        yield {"seq_len": length}
        for multiple in _multiples(case.world_size):
            yield {"seq_len": _up(length, multiple)}
            if case.packed:
                yield {"seq_len": max(_up(length, multiple), _FEWEST_UNITS * multiple), "document_multiple": multiple}


def _neighbours(case: Prefill) -> Iterator[Prefill]:
    """Those with the fewest changes come first. A case with a name keeps some difficulty that the plainest lacks."""
    heads = _up(case.heads, case.world_size)
    choices: list[list[dict[str, Any]]] = [
        [{}, *({"head_multiple": size} for size in _HEAD_SIZES)],
        list(_lengths(case)),
        [{}, {"causal": not case.causal}],
        [{}, {"kv_heads": case.heads}, {"heads": heads, "kv_heads": heads}],
        [{}, {"batch": 1}],
    ]
    changes = [{name: value for each in some for name, value in each.items()} for some in product(*choices)]
    changes.sort(key=lambda change: sum(getattr(case, name) != value for name, value in change.items()))
    plainest = Prefill(world_size=1, seq_len=2, heads=1, kv_heads=1)
    there_for = set() if case.name == "grid" else _difficulties(case) - _difficulties(plainest)
    for other in dict.fromkeys(replace(case, name=f"{case.name}, or near it", **change) for change in changes):
        if other.fits_layout:
            other = replace(other, dirty=other.dirty and other.padded)
            if not there_for or there_for & _difficulties(other):
                yield other


def _difficulties(case: Prefill) -> set[str]:
    return {*case.difficulties, *(["long"] if case.seq_len > _LONG else [])}


def _features(case: Prefill) -> set[object]:
    """All that code might refuse it for."""
    features: set[object] = {*_difficulties(case), ("head", case.head_multiple)}
    for what, lengths in (("length", [case.seq_len]), ("documents", case.cu_seqlens or [])):
        features |= {(what, unit) for unit in _multiples(case.world_size) if any(n % unit for n in lengths)}
    return features


def try_neighbours(
    cases: list[Prefill],
    results: Mapping[Any, Attempt],
    is_meant_for: Callable[[Prefill], bool],
    run: Callable[[Prefill], Attempt | None],
) -> dict[Prefill, Attempt]:
    """For each case that was excluded or refused, a new one that runs, where one is found.

    What the code refuses is learnt on the way. The features of a refused case that no case which ran has had are
    suspect, and no other case with all of them is tried.
    """
    taken: set[object] = set().union(*(_features(case) for case, found in results.items() if not found.was_refused))
    refused = [_features(case) for case, found in results.items() if found.was_refused]
    tried, new = set(results), {}
    for case in cases:
        if is_meant_for(case) and not (case in results and results[case].was_refused):
            continue
        tries_left, suspects = _MOST_TRIES, {frozenset(features - taken) for features in refused} - {frozenset()}
        for other in _neighbours(case):
            features = _features(other)
            if other in tried or any(each <= features for each in suspects) or not is_meant_for(other):
                continue
            tried.add(other)
            found = run(other)
            if found and not found.was_refused:
                new[other] = found
                taken |= features
                break
            if found:
                new[other] = found
                refused.append(features)
                suspects |= {frozenset(features - taken)} - {frozenset()}
            tries_left -= 1
            if not tries_left:
                break
        if not taken and not tries_left:  # it takes nothing like even the plainest case
            break
    return new

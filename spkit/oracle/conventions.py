"""The ways in which ranks may hold a value that is no shard, such as a loss. One of them must hold in every case."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from spkit.oracle.comparison import Comparison, Expected, Part, in_float64
from spkit.oracle.harness import Attempt
from spkit.oracle.leaves import is_same
from spkit.text.display import some_text

Case = TypeVar("Case")
Settled = Mapping[Part, str]  # the name of the reading that each part is held to


class Reading(NamedTuple):
    name: str
    words: str
    adds_up: bool = False  # over the ranks. Otherwise each rank's is judged by itself.
    times_p: bool = False


WHOLE = Reading("whole", "whole on each rank")
SHARE = Reading("share", "shares that add up over the ranks", adds_up=True)
SHARE_TIMES_P = Reading("share_times_p", "P times each rank's share, of which only the mean is right", True, True)
WHOLE_TIMES_P = Reading("whole_times_p", "P times the whole on each rank", times_p=True)
SHARD = Reading("shard", "")
SHARD_TIMES_P = Reading("shard_times_p", "P times the right one, as it is where ranks average", times_p=True)
OF_A_LOSS = {reading.name: reading for reading in (WHOLE, SHARE, SHARE_TIMES_P, WHOLE_TIMES_P)}
READINGS = OF_A_LOSS | {reading.name: reading for reading in (SHARD, SHARD_TIMES_P)}


def compare(
    right: Expected, pieces: list[Tensor], allowed: Sequence[Reading], ranks: int, settled: Settled
) -> Comparison:
    """By the first allowed reading that passes, or else the nearest. `pieces` are by rank, or their shards joined."""
    found = {reading: _read(right, pieces, reading, ranks) for reading in allowed}
    held_to = [reading for reading in allowed if reading.name == settled.get(right.part)] or allowed
    are_copies = all(is_same(piece, pieces[0]) for piece in pieces)
    nearest = held_to[0] if are_copies else min(held_to, key=lambda reading: found[reading].excess)
    fitting = [reading for reading in allowed if found[reading].ok]
    if not _are_alike(pieces):  # as wholes would be. In half precision the ranks' own means may all pass as the whole.
        held_to = sorted(held_to, key=lambda reading: reading == WHOLE)
    elif SHARE_TIMES_P in fitting and WHOLE in allowed and WHOLE not in fitting:  # a mean of wholes rounds better
        fitting.insert(0, WHOLE)
    chosen = next((reading for reading in held_to if reading in fitting), nearest)

    passing = tuple(reading.name for reading in fitting)
    comparison = replace(found[chosen], right_readings=passing, ranks_differ=not are_copies)
    if len(allowed) > 1 or chosen.times_p:
        comparison = replace(comparison, reading=chosen.name)
    if not comparison.ok and len(pieces) > 1:
        others = (reading for reading in OF_A_LOSS.values() if _read(right, pieces, reading, ranks).ok)
        comparison = replace(comparison, would_pass_as=next((reading.name for reading in others), ""))
    return comparison


def _are_alike(pieces: list[Tensor]) -> bool:
    """But for the last bits, in which wholes differ where each rank adds its own part last."""
    first, last_bits = pieces[0], 0.0
    if first.is_floating_point():
        last_bits = torch.finfo(first.dtype).eps * (2 if first.itemsize == 2 else 1024)
    return all(piece.double().allclose(first.double(), rtol=last_bits, atol=0) for piece in pieces)


def _read(right: Expected, pieces: list[Tensor], reading: Reading, ranks: int) -> Comparison:
    if reading.adds_up:
        pieces = [torch.stack([in_float64(x) if x.is_floating_point() else x.long() for x in pieces]).sum(0)]
    if reading.times_p:
        pieces = [in_float64(x) / ranks for x in pieces]
    if len(pieces) == 1:
        return right.compare(pieces[0])
    found = [replace(right.compare(piece), rank=rank) for rank, piece in enumerate(pieces)]
    if wrong := [each for each in found if not each.ok]:
        return replace(wrong[0], right_on=tuple(rank for rank, each in enumerate(found) if each.ok))
    return max(found, key=lambda each: each.excess)


def hold_throughout(results: dict[Case, Attempt], run_again: Callable[[Case, Settled], Attempt | None]) -> Settled:
    """Each part is held to the reading that suits most cases. Those that were read another way are judged again.

    One that passed nowhere is left open, since the reading that came nearest would make a right experiment fail too.
    """
    by_part = _by_part(results.values())
    settled = {part: _commonest(its) for part, its in by_part.items() if any(found.right_readings for found in its)}
    for case, attempt in results.items():
        if any(each.reading != settled.get(each.part, each.reading) for each in _with_a_reading([attempt])):
            results[case] = run_again(case, settled) or attempt
    return settled


def _commonest(comparisons: list[Comparison]) -> str:
    passes = Counter(name for found in comparisons for name in found.right_readings)
    choices = Counter(found.reading for found in comparisons)
    return max(READINGS, key=lambda name: (passes[name], choices[name]))


def readings_of(attempts: Iterable[Attempt]) -> dict[str, str]:
    """By part, in words, the name of the reading by which it passed. One that mostly fails has passed by chance."""
    attempts, readings = list(attempts), {}
    right_forward = _by_part(each for each in attempts if not each.first_bad or each.first_bad.part.kind == "gradient")
    for part, comparisons in _by_part(attempts).items():
        telling = right_forward[part] if part.kind == "gradient" else comparisons  # its reading follows the loss's
        passes = [found for found in telling if found.ok and not found.all_zeros]
        if passes and len(passes) >= sum(not found.ok for found in comparisons):
            readings[str(part)] = passes[-1].reading
    return readings


def left_open(attempts: Iterable[Attempt]) -> Iterator[str]:
    """In words, each loss that was read as the ranks' own means, and would pass as whole at every length too."""
    for part, comparisons in _by_part(attempts).items():
        fits_both = (each.reading == SHARE_TIMES_P.name and WHOLE.name in each.right_readings for each in comparisons)
        if part.kind == "output" and all(fits_both):
            yield f'a factor of P in the gradients from {part}, which loss="whole" would fit too'


def in_words(readings: Mapping[str, str]) -> Iterator[str]:
    for name in dict.fromkeys(readings.values()):
        if READINGS[name].words:
            parts = [part for part in readings if readings[part] == name]
            yield f"It read {some_text(parts)} as {READINGS[name].words}."


def _by_part(attempts: Iterable[Attempt]) -> dict[Part, list[Comparison]]:
    by_part = defaultdict(list)
    for found in _with_a_reading(attempts):
        by_part[found.part].append(found)
    return by_part


def _with_a_reading(attempts: Iterable[Attempt]) -> Iterator[Comparison]:
    for attempt in attempts:
        if attempt.samples:
            yield from (found for found in attempt.errors.comparisons if found.reading)

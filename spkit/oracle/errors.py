"""All the comparisons of one case: the worst errors, the first fault, and what could not be judged."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from math import inf
from typing import Any, NamedTuple

from spkit.oracle.comparison import Comparison, Part
from spkit.text.display import some_text


class Errors(NamedTuple):
    """The worst errors of a point's outputs and of its gradients. An exact method needs only the first two."""

    max_abs_error: float
    tolerance: float
    grad_error: float | None = None
    grad_tolerance: float | None = None
    row_error: float | None = None
    row_tolerance: float | None = None
    grad_row_error: float | None = None
    grad_row_tolerance: float | None = None
    comparisons: tuple[Comparison, ...] = ()  # what the numbers come from
    not_compared: tuple[str, ...] = ()  # in words, what came back and has no comparison
    too_noisy: str = ""  # in words, where no output is wrong, and yet one could be anything

    @classmethod
    def of(cls, comparisons: Iterable[Comparison], not_compared: Iterable[str] = ()) -> "Errors":
        comparisons = tuple(comparisons)
        numbers: dict[str, Any] = {}
        for kinds, names in _COLUMNS_OF.items():
            if found := [c for c in comparisons if c.part.kind in kinds]:
                # Only float64's rows have an absolute error, but no row may be anything but finite.
                error = max(c.error for c in found if c.tolerance is not None or c.error == inf)
                numbers |= dict(zip(names, (error, max(c.tolerance or 0.0 for c in found))))
                if not all(c.is_exact for c in found):
                    worst = max(found, key=lambda c: (c.row_excess, c.row_tolerance))
                    numbers |= dict(zip(names[2:], (worst.row_error, worst.row_tolerance)))
        return cls(**numbers, comparisons=comparisons, not_compared=tuple(dict.fromkeys(not_compared)))

    def with_not_compared(self, more: Iterable[str]) -> "Errors":
        return self._replace(not_compared=(*self.not_compared, *more))

    def needing_sharp_outputs(self, losses: Collection[Part] = ()) -> "Errors":
        """Not ok where an output's tolerance is so wide that half the right one would pass.

        A loss whose terms cancel, as a policy gradient's do, is all rounding in any dtype. Its gradients still tell.
        """
        blunt = [c.part for c in self.comparisons if c.part.kind == "output" and c.blunt]
        if any(c.part.kind == "gradient" and not c.why_unjudged for c in self.comparisons):
            blunt = [part for part in blunt if part not in losses]
        if self.first_bad or not blunt:
            return self
        words = f"Even unsharded, {blunt[0]} is too noisy in this dtype to judge anything by. Use a wider dtype."
        in_any = "Inputs on the edge of a step, as of floor, are noisy in any, and so is a generator without a seed."
        return self._replace(too_noisy=f"{words} {in_any}")

    @property
    def not_judged(self) -> list[str]:
        """In words, all that `ok` does not vouch for."""
        return not_judged([self])

    @property
    def is_blunt(self) -> bool:
        return any(found.blunt for found in self.comparisons)

    @property
    def columns(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for names in _COLUMNS_OF.values() for name in names}

    @property
    def wrong(self) -> list[Comparison]:
        return [found for found in self.comparisons if not found.ok]

    def are_smaller_than(self, before: "Errors") -> bool:
        """By half at least, in each part that was wrong there."""
        were_wrong = before.wrong
        for now in self.comparisons:
            wrong = [bad for bad in were_wrong if bad.part == now.part]
            if wrong and not any(now.error <= bad.error / 2 and now.row_error <= bad.row_error / 2 for bad in wrong):
                return False
        return True

    @property
    def first_bad(self) -> Comparison | None:
        """The first output that is wrong, or failing that the first gradient, at its first bad row."""
        for kinds in _COLUMNS_OF:
            if bad := [c for c in self.wrong if c.part.kind in kinds]:
                return min((c for c in bad if c.part == bad[0].part), key=lambda c: c.row or 0)
        return None

    @property
    def faults(self) -> list[str]:
        if self.too_noisy:
            return [self.too_noisy]
        if self.comparisons:
            return [str(self.first_bad)] if self.first_bad else []
        parts = {"output": (self.max_abs_error, self.tolerance), "gradient": (self.grad_error, self.grad_tolerance)}
        return [
            f"The {part} error {error:.3g} is above the tolerance {limit:.3g}."
            for part, (error, limit) in parts.items()
            if error is not None and limit is not None and not error <= limit
        ]

    @property
    def ok(self) -> bool:
        return not self.faults


_COLUMNS_OF = {
    ("output", "buffer"): ("max_abs_error", "tolerance", "row_error", "row_tolerance"),
    ("gradient",): ("grad_error", "grad_tolerance", "grad_row_error", "grad_row_tolerance"),
}


def not_judged(cases: Sequence[Errors]) -> list[str]:
    """In words, what came back and was not compared, or was compared in a way that could not tell."""
    by_part = defaultdict(list)
    for errors in cases:
        for found in errors.comparisons:
            by_part[found.part].append(found)
    parts_by_reason = defaultdict(list)
    for part, comparisons in by_part.items():
        for reason in _why_not_judged(comparisons):
            parts_by_reason[reason].append(str(part))
    uncompared = dict.fromkeys(words for errors in cases for words in errors.not_compared)
    return [*uncompared, *(f"{some_text(parts, 8)}, {reason}" for reason, parts in parts_by_reason.items())]


def _why_not_judged(comparisons: list[Comparison]) -> Iterator[str]:
    """Of one part, in all the cases."""
    if all(found.why_unjudged for found in comparisons):
        yield f"since {comparisons[-1].why_unjudged}"
        return
    with_size = [found for found in comparisons if not found.all_zeros]
    if noisy := [found for found in with_size if found.blunt]:
        yield f"in {len(noisy)} of the cases, since {noisy[-1].why_unjudged}"
    yield from dict.fromkeys(words for found in comparisons for words in found.let_off)
    blind_spots = [found.blind_spot for found in comparisons if found.blind_spot]
    if len(blind_spots) > len(with_size) / 2:  # in fewer, it is the values' chance
        yield blind_spots[-1]

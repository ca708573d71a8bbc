"""Lengths that `check_module` runs again in another way, for faults that the first runs would hide."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from typing import Any

from spkit.checks.module_runs import ModuleRuns
from spkit.checks.settings import changed_since
from spkit.oracle.comparison import Part
from spkit.oracle.harness import Attempt
from spkit.text.display import some_text

_MOST_LOSSES_ALONE = 4


class Reruns:
    """Make it once every length has run. A failure takes the place of that length's pass in `runs.results`."""

    def __init__(self, runs: ModuleRuns) -> None:
        self.runs = runs
        self.replaced: list[Attempt] = []  # those passes
        self.not_judged: dict[Part, str] = {}  # in words, by the loss that was tried alone
        self.right_afresh: set[int] = set()  # failing lengths that pass on new ranks
        self._try_zeros()
        self._try_losses_alone()
        self._try_a_gradient_of_one()
        self.changed_settings = changed_since(runs.runner.ranks)  # in the user's modules, by all these runs
        may_restart = not runs.runner.ranks.has_run_users_code  # which would drop what the user has set up
        if runs.failing and not self.changed_settings:
            self._repeat_the_first_failure()
        if may_restart and (runs.failing or self.changed_settings or self._put_down_to_rounding):
            self._try_afresh()
        self.spoils_the_ranks = may_restart and bool(self.changed_settings or self.right_afresh)  # for later calls

    def _try_zeros(self) -> None:
        """Which is how `layout.shard` pads. A division by them makes a NaN that no mask takes out of the gradients."""
        runs = self.runs
        if runs.failing or not runs.under_test.takes_pad_rows:
            return
        padded = [length for length in self._passed if runs.layout(length).pad_len]
        with self._trying(pad_rows="zeros"):
            for length in padded:
                self._fails_now(length, "With zeros in the pad rows")

    def _try_losses_alone(self) -> None:
        """Beside the hidden states' gradient, an auxiliary loss's is so slight that any error in it would pass."""
        if len(self.runs.structure.differentiable) < 2:
            return
        for part in self._losses[:_MOST_LOSSES_ALONE]:
            if self.runs.failing:
                return
            with self._trying(alone=part):
                self._some_fail_now(f"With a gradient from above of 0 for every output but {part}")

    def _try_a_gradient_of_one(self) -> None:
        """Which is what `loss.backward()` gives. Fused losses have a path of their own for it."""
        if self.runs.failing or not self._losses:
            return
        with self._trying(scalars_get_one=True):
            self._some_fail_now("With a gradient from above of 1 for each scalar")

    @contextmanager
    def _trying(self, **changes: Any) -> Iterator[None]:
        """A variant. It stays if a length fails in it, so that the diagnosis runs in that way too."""
        runs, before = self.runs, self.runs.variant
        runs.variant = before._replace(**changes)
        yield
        if not runs.failing:
            runs.variant = before

    def _repeat_the_first_failure(self) -> None:
        """On the same ranks. One that passes there would pass on new ones too, whatever its cause."""
        runs, length = self.runs, self.runs.failing[0]
        if runs.results[length].status == "wrong" and runs.passes_with(length):
            runs.unsteady.add(length)

    def _try_afresh(self) -> None:
        """A switch or a cache that one run leaves on the ranks may hide a fault from the next, or make one."""
        runs = self.runs
        runs.leftovers.always_restarts = True
        if runs.failing:
            self.right_afresh = set(takewhile(self._passes_afresh, runs.failing))
        else:
            self.right_afresh = set(filter(self._errs_less_afresh, self._put_down_to_rounding))
            for length in self.right_afresh:
                found = runs.results[length]
                runs.results[length] = replace(found, status="wrong", reason=str(found.errors.first_bad))
        it_matters = bool(self.right_afresh)
        if self.changed_settings and not runs.failing:
            it_matters = self._some_fail_now("As the first run of new ranks")
        runs.leftovers.always_restarts = it_matters  # for the diagnosis

    def _passes_afresh(self, length: int) -> bool:
        """Twice, since a race may go either way."""
        runs = self.runs
        if runs.results[length].status == "hung" or (length in runs.unsteady and not self.changed_settings):
            return False
        return runs.passes_with(length) and runs.passes_with(length)

    def _errs_less_afresh(self, length: int) -> bool:
        """Rounding would be the same there."""
        before, afresh = self.runs.results[length].errors, map(self.runs.run_with, [length, length])
        return all(found and found.status == "ok" and found.errors.are_smaller_than(before) for found in afresh)

    @property
    def _put_down_to_rounding(self) -> list[int]:
        return [length for length in self._passed if self.runs.results[length].errors.wrong]

    @property
    def _passed(self) -> list[int]:
        return sorted(length for length, found in self.runs.results.items() if found.status == "ok")

    @property
    def _losses(self) -> list[Part]:
        """The scalars that backward starts from, at the longest length that passed."""
        runs, structure = self.runs, self.runs.structure
        if not (self._passed and runs.under_test.backward):
            return []
        seen = runs.seen[max(self._passed)]
        without_tokens = structure.at(seen).in_the_graph - structure.with_tokens
        return [part for part, shape in seen.shapes.items() if part in without_tokens and shape.numel() == 1]

    def _some_fail_now(self, how: str) -> bool:
        """The longest length with pad rows, or the longest without. Then all run, so that they can be compared."""
        longest = {bool(self.runs.layout(length).pad_len): length for length in self._passed}
        if not any(self._fails_now(length, how) for length in longest.values()):
            return False
        for length in self._passed:
            self._fails_now(length, how)
        return True

    def _fails_now(self, length: int, how: str) -> bool:
        runs = self.runs
        found = runs.run(length, runs.settled)
        if found and runs.runner.fails(found):
            self.replaced.append(runs.results[length])
            runs.results[length] = replace(found, reason=f"{how}: {found.reason}")
            return True
        if (alone := runs.variant.alone) and (words := _left_open(alone, found)):
            self.not_judged[alone] = words
        return False


def _left_open(loss: Part, found: Attempt | None) -> str:
    """By a run that has a gradient from above for this output alone, and did not fail."""
    if not found or found.status != "ok":
        return f"the gradient from {loss} alone, since the run for that gave no result"
    gradients = [each for each in found.errors.comparisons if each.part.kind == "gradient" and not each.all_zeros]
    if not gradients:
        return f"the gradient from {loss} alone, which is all zeros at a length where that was tried"
    unclear = [each.part.name for each in gradients if each.blunt or each.let_off]
    return f"the gradient from {loss} to {some_text(unclear)}, too noisy or too small in this dtype" if unclear else ""

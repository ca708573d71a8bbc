"""The lengths at which `check_module` runs a module, and what came of each."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from math import ceil, isclose, isfinite
from typing import Any, NamedTuple

import torch

from spkit.checks.leftovers import Leftovers
from spkit.checks.module_trial import ModuleTrial
from spkit.checks.neighbours import rounded_up
from spkit.checks.runner import Prepare, Runner, is_rounding
from spkit.checks.sharded import Setting, Sharded
from spkit.checks.structure import find_structure
from spkit.checks.unsharded import ModuleUnderTest, Seen
from spkit.lab import parameters
from spkit.layout.mask import Mask
from spkit.layout.padding import Layout, find_layout
from spkit.ops.groups import Group
from spkit.oracle import conventions
from spkit.oracle.comparison import Part
from spkit.oracle.conventions import Settled
from spkit.oracle.harness import Attempt, Trial
from spkit.oracle.leaves import list_lengths
from spkit.oracle.runs import Results, holds_whole_numbers
from spkit.oracle.tolerance import MOST_DRAWS

_OTHER_INPUTS = 3  # draws that must all pass before an error counts as a flip
_AROUND_ZERO = "It counts as rounding, since it is within the least tolerance of the other lengths."
_FLIPPED = (
    f"So do {_OTHER_INPUTS} other draws of the inputs, as when a ReLU's gradient has flipped. They would also hide a "
    "fault that needs rare values in this dtype."
)


class Length(NamedTuple):
    """A case, as `where` gets it."""

    seq_len: int
    world_size: int


class Variant(NamedTuple):
    """How every length is run. It is the plain way, unless another has shown a fault or cleared a failure."""

    averages: bool = False  # so that the shards' gradient from above is P times as large
    pad_rows: str = "dirt"
    alone: Part | None = None  # the one output that has a gradient from above
    scalars_get_one: bool = False  # as their gradient from above


class ModuleRuns:
    """`mask` gives the documents, for an order that goes by them."""

    def __init__(self, under_test: ModuleUnderTest, runner: Runner, mask: Mask | None = None) -> None:
        self.under_test, self.runner, self.mask, self.ranks = under_test, runner, mask, runner.ranks.world_size
        self.dtype: torch.dtype = getattr(torch, runner.dtype)
        self.unsharded = under_test.in_dtype(self.dtype)
        self.parameter_names = {name for name, _ in self.unsharded.named_parameters()}
        self.seen: dict[int, Seen] = {}
        self.errors: dict[int, Exception] = {}  # of the unsharded module
        self.results: dict[int, Attempt] = {}
        self.settled: Settled = {}
        self.unsteady: set[int] = set()  # lengths at which two runs of the same inputs erred differently
        self.variant = Variant()
        self._least_tolerances: dict[Part, float] = {}  # known once every length has run

    def run_all(self, seq_lens: Any) -> None:
        p, is_free = self.ranks, seq_lens is None  # to choose other lengths
        long_and_whole = 64 * p * ceil(131 / (64 * p))  # code often has a path of its own for full blocks
        awkward = {1, 2, max(p - 1, 1), p, p + 1, 2 * p, 2 * p + 1, 17, 16 * p, 131, long_and_whole}
        self.wanted = sorted(awkward if is_free else parameters.parse({"seq_lens": seq_lens})["seq_lens"])
        choices = {length: self._in_place_of(length) if is_free else [length] for length in self.wanted}
        self._learn_structure(choices.values(), is_free)
        self.runner.require_sendable(self.under_test, "the module or its functions")
        self.runner.before_each_run = self.leftovers.clear

        self.left_out = self._run_lengths(choices)
        self._least_tolerances = _least_tolerances(self.results.values())
        self.results = {n: self._unless_rounding_around_zero(self.results[n]) for n in sorted(self.results)}
        self._try_averaging()
        self.settled = conventions.hold_throughout(self.results, self.run)

    @property
    def failing(self) -> list[int]:
        return [length for length, found in self.results.items() if self.runner.fails(found)]

    @property
    def shards_get_times_p(self) -> bool:
        """As their gradient from above, at some length, so that one average puts them and a loss right."""
        return any(found.samples[0].extras["shards_get_times_p"] for found in self.results.values() if found.samples)

    @property
    def padded_inputs(self) -> dict[str, torch.Tensor]:
        """Those whose pad rows spkit fills, by name, at the longest length."""
        if not self.under_test.takes_pad_rows:
            return {}
        inputs = self.seen[max(self.seen)].arguments.tensors
        return {part.name: x for part, x in inputs.items() if part in self.structure.with_tokens}

    @property
    def padded_ids(self) -> list[str]:
        """The inputs of whole numbers, such as labels and masks, whose pad rows spkit fills."""
        return [name for name, x in self.padded_inputs.items() if holds_whole_numbers(x)]

    @property
    def cut_inputs(self) -> list[str]:
        if self.under_test.cuts_itself:
            return []
        return sorted(part.name for part in self.structure.with_tokens if part.kind == "gradient")

    @property
    def uncut_inputs(self) -> list[str]:
        """Those that each rank gets whole although their shape follows S, as a mask of [B, 1, S, S] does."""
        if self.under_test.cuts_itself:
            return []
        shortest, longest = (self._sizes_of_uncut_inputs(length) for length in (min(self.seen), max(self.seen)))
        return [name for name, size in longest.items() if shortest.get(name, size) != size]

    def _sizes_of_uncut_inputs(self, length: int) -> dict[str, Any]:
        arguments = self.seen[length].arguments
        sizes: dict[str, Any] = {}
        for key, argument in arguments.by_key.items():
            sizes |= {f"input {key}{path}": size for path, size in list_lengths(argument).items()}
        uncut = {part.name: x.shape for part, x in arguments.tensors.items() if part not in self.structure.with_tokens}
        return sizes | uncut

    # Lengths

    def _in_place_of(self, length: int) -> list[int]:
        """The nearest length that the code is meant for, and those to try if that is refused."""
        rounder = rounded_up(length, self.ranks)
        upwards = range(length, max(rounder, default=length))
        nearest = next((n for n in upwards if self.runner.where(Length(n, self.ranks))), length)
        return sorted({length, nearest, *rounder})

    def can_run(self, length: int) -> bool:
        """Whether the code is meant for it, and the unsharded module takes it."""
        if length not in self.seen and length not in self.errors and self.runner.where(Length(length, self.ranks)):
            try:
                arguments = self.under_test.draw(length, self.dtype, self.runner.seed)
                self.seen[length] = self.under_test.observe(self.unsharded, arguments)
            except Exception as error:
                self.errors[length] = error
        return length in self.seen

    def _learn_structure(self, choices: Iterable[list[int]], is_free: bool) -> None:
        under_test, seed, firsts = self.under_test, self.runner.seed, []
        for lengths in choices:
            firsts.append(lengths[0])
            any(map(self.can_run, lengths))
        failed = [length for length in firsts if length in self.errors] or list(self.errors)
        if failed and not (is_free and self.seen):
            length = max(failed)
            error = self.errors[length]
            raise ValueError(
                f"spkit gets no answer from its deep copies of the unsharded module and the inputs at S = {length}. "
                f"{type(error).__name__}: {error}"
            ) from error
        if not self.seen:
            raise ValueError("where excludes every length, and their multiples of P too. Give seq_lens that it takes.")
        for length in self.seen:
            self.layout(length)
        self.structure = find_structure(under_test, self.seen, self.dtype, seed)
        several_tokens_each = min((length for length in self.seen if length > 2 * self.ranks), default=max(self.seen))
        try:
            self.leftovers = Leftovers(self.runner.ranks, self._reference, several_tokens_each)
        except RuntimeError as error:
            raise ValueError(
                f"The reference is a float64 copy of the module, which fails: {error} Where the module makes or casts "
                "a tensor, bring it to the dtype of its input. Where it sets something up once, do that on import, "
                "since spkit puts globals back after each run."
            ) from error

    def _reference(self, length: int) -> Callable[[], Results]:
        return self.under_test.reference(self.seen[length], self.structure)

    def _run_lengths(self, choices: Mapping[int, list[int]]) -> list[str]:
        """Each length or, where that is excluded or refused, the nearest that is not. In words, what was left out."""
        left_out = []
        for lengths in choices.values():
            for length in filter(self.can_run, lengths):
                found = self.results.get(length) or self.run(length, {})
                if not found:
                    left_out.append(f"S = {length}, which is like the lengths that hung")
                    break
                self.results[length] = found
                if found.crash and found.crash.is_slip and len(self.results) == 1 < len(self.seen):
                    return ["the other lengths, since the first one crashed"]
                if not found.was_refused:
                    break
        return left_out

    def _try_averaging(self) -> None:
        """Ranks that average may each backpropagate a whole loss. The shards beside it must then count P times too."""
        bad = [self.results[length].first_bad for length in self.failing]
        has_both = {part in self.structure.with_tokens for part in self.structure.differentiable} == {True, False}
        if not (has_both and bad and all(each and each.part.kind == "gradient" for each in bad)):
            return
        self.variant, again = Variant(averages=True), {}
        for length in (length for length, found in self.results.items() if found.samples):
            found = self.run(length, {})
            if not found or found.status != "ok":
                self.variant = Variant()
                return
            again[length] = found
        self.results |= again

    # Running

    def layout(self, length: int) -> Layout:
        return find_layout(self.runner.order, length, self.ranks, self.mask)

    def setting(self, length: int) -> Setting:
        runner, variant = self.runner, self.variant
        structure = self.structure.at(self.seen[length])
        structure = structure._replace(alone=variant.alone, scalars_get_one=variant.scalars_get_one)
        setting = Setting(self.layout(length), runner.dtype, runner.seed, structure, self.settled)
        return setting._replace(averages=variant.averages, pad_rows=variant.pad_rows, rounded_to=runner.dtype)

    def run(self, length: int, settled: Settled) -> Attempt | None:
        self.leftovers.next_length = length
        found = self._run_allowing_for_flips(length, settled)
        return found and self._unless_rounding_around_zero(found)

    def _unless_rounding_around_zero(self, found: Attempt) -> Attempt:
        """A result that is exactly 0 at one length, as a softmax's gradient is at S = 1, shows no rounding there."""
        if not found.first_bad:
            return found
        wrong = found.errors.wrong
        if all(bad.should_be_zeros and bad.error <= self._least_tolerances.get(bad.part, 0) for bad in wrong):
            return replace(found, status="ok", reason=f"{found.reason} {_AROUND_ZERO}")
        return found

    def _run_allowing_for_flips(self, length: int, settled: Settled) -> Attempt | None:
        runner, everyone = self.runner, range(self.ranks)
        traits = {f"S={length}", "padded" if self.layout(length).pad_len else "whole"}

        def prepare(dtype: str, **changes: Any) -> Prepare:
            setting = self.setting(length)._replace(settled=settled, dtype=dtype, **changes)
            return partial(_prepare, self.under_test, setting)

        found = runner.run(prepare, everyone, traits, runner.dtype)
        if not found or not (bad := found.first_bad) or bad.flaw:
            return found
        found = runner.with_wider_run(found, prepare, everyone, runner.dtype)
        if not found.passes_when_wider:
            return found

        # Rounding may have flipped a ReLU or a router on the ranks. Unlike a race, that happens again. Unlike a fault
        # in this dtype, it also happens in some of several unsharded runs, or else only with these inputs.
        again = runner.run_once(prepare(runner.dtype, least_draws=MOST_DRAWS), everyone, traits)
        if again and not _errs_alike(found, again):
            self.unsteady.add(length)
            return found
        if not again or not all(isfinite(each.error) for each in found.errors.comparisons):  # an overflow is no flip
            return found
        if again.status != "wrong":
            return again
        again = replace(again, when_wider=found.when_wider)
        rounding = runner.as_rounding(again, runner.dtype)
        if is_rounding(again):
            return rounding
        if bad.part.kind != "gradient":
            return again  # a wrong output may come from a tie, and is never put down to its inputs
        if not again.is_right_when_wider:  # a flip would be gone there
            return again
        seeds = range(runner.seed + 1, runner.seed + 1 + _OTHER_INPUTS)
        others = (runner.run(partial(prepare, seed=seed), everyone, traits, runner.dtype) for seed in seeds)
        if not all(other and other.status == "ok" for other in others):
            return again
        return replace(rounding, reason=f"{rounding.reason} {_FLIPPED}")

    def run_with(self, length: int, **changes: Any) -> Attempt | None:
        """An experiment, with those changes to the length's `Setting`."""
        self.leftovers.next_length = length
        prepare = partial(_prepare, self.under_test, self.setting(length)._replace(**changes))
        found = self.runner.run_once(prepare, range(self.ranks), set())
        return found and self._unless_rounding_around_zero(found)

    def passes_with(self, length: int, **changes: Any) -> bool:
        found = self.run_with(length, **changes)
        return bool(found and found.status == "ok")


def _least_tolerances(attempts: Iterable[Attempt]) -> dict[Part, float]:
    least: dict[Part, float] = {}
    for found in attempts:
        for each in found.errors.comparisons if found.samples else ():
            if each.tolerance:
                least[each.part] = min(each.tolerance, least.get(each.part, each.tolerance))
    return least


def _errs_alike(found: Attempt, again: Attempt) -> bool:
    errors = {each.part: each.error for each in again.errors.comparisons} if again.samples else {}
    return all(isclose(each.error, errors.get(each.part, 0), rel_tol=0.1) for each in found.errors.wrong)


def _prepare(under_test: ModuleUnderTest, setting: Setting, group: Group) -> Trial:
    sharded = Sharded(under_test, setting, group)
    return replace(ModuleTrial(sharded).trial(), extras=lambda out: {"shards_get_times_p": sharded.shards_get_times_p})

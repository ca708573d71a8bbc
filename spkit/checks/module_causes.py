"""What a module's failure may come from, in words. Each sentence rests on the comparison or on an experiment."""

from collections.abc import Iterator
from functools import cache, cached_property, partial
from math import ceil, isclose

import torch

from spkit.checks.module_places import HIDDEN, Places
from spkit.checks.module_runs import ModuleRuns
from spkit.checks.module_trial import SEEM_REDUCED, holds_other_values
from spkit.checks.sharded import DETACHED
from spkit.checks.state import repeats, state_of
from spkit.checks.verdict import factor_text
from spkit.layout.padding import Layout
from spkit.oracle import conventions
from spkit.oracle.comparison import Comparison, Part
from spkit.oracle.harness import Attempt
from spkit.text.display import some_text

_BEFORE_FORWARD = ("preparing", "setting up")
_FEWEST_RUNS = 4  # that must agree before pad rows are blamed, since a race may go either way
_FLOAT64_ROUNDING = 1e-10  # of a row's size, even where terms cancel badly
_SHRUNK = 1e-7  # of an error in float32. Rounding shrinks by 2e-9 in float64.
_UNSTEADY = (
    "Run again on the same inputs, a failing length gives another result. Look for a collective that nothing waits "
    "for, a cache that an earlier length filled, or memory that is read before it is written."
)
_IN_THIS_DTYPE_ONLY = (
    "as when it rounds worse than unsharded, has a race, or has a fault or a stale cache in this dtype"
)
_OTHER_PAD_ROWS = {
    "tokens": "It passes with other tokens' values in the pad rows. See whether larger ones leak, or are out of range.",
    "zeros": "It passes where pad rows hold zeros, so it is their contents that matter.",
}


class Causes:
    def __init__(self, runs: ModuleRuns, places: Places) -> None:
        self.runs, self.places = runs, places

    def of(self, length: int) -> list[str]:
        if length in self.runs.unsteady:  # so no experiment tells anything
            return [_UNSTEADY]
        found = self.runs.results[length]
        causes = list(self._of_a_wrong_result(length, found.first_bad)) if found.first_bad else []
        is_about_no_input = found.crash and (found.crash.is_slip or found.crash.site.phase in _BEFORE_FORWARD)
        if self.runs.layout(length).pad_len and not is_about_no_input:
            causes += self._by_the_pad_rows
        if length in self.places.hidden and _UNSTEADY not in causes:
            causes.append(HIDDEN)
        return causes

    def by_a_later_layer(self, length: int, bad: Comparison, place: str) -> Iterator[str]:
        """A fault in one layer's backward does not reach the weights of those that follow it."""
        finished = [row["name"] for row in self.places.depths[length].rows]
        owner = bad.part.name.rpartition(".")[0]
        later = finished[finished.index(place) + 1 :] if place in finished else []
        if owner and owner in later and not place.startswith(f"{owner}."):
            yield f"{bad.part.name} is in a layer that finishes after {place}. See whether it has a fault of its own."

    def _of_a_wrong_result(self, length: int, bad: Comparison) -> Iterator[str]:
        found, structure = self.runs.results[length], self.runs.structure
        if bad.part.kind == "gradient" and any(DETACHED in words for words in found.errors.not_compared):
            yield "spkit backpropagates from every output. If one is only logged, detach it unsharded too."
        if bad.part.kind == "buffer" and (others := _other_wrong_buffers(found, bad)):
            yield f"The fault may start in {some_text(others)}, also wrong. spkit does not see which is written first."
        if bad.part.kind == "buffer" and (faded := self.places.depths[length].faded):
            yield f"Forward differs at or inside {faded}. See whether that feeds it."
        if not bad.flaw:
            yield from self._by_the_pass(length, bad)
            yield from self._by_the_reading(found, bad)
            yield from self._by_the_size(length, bad)
            yield from self._by_the_weight(found, bad)
            yield from self._by_the_inputs(length, bad)
            yield from self._by_unrounded_values(length)
            if self.runs.under_test.meets_ties(self.runs.unsharded, self.runs.seen[length].arguments):
                yield "Unsharded, it picks among equal values. See whether the ranks only break those ties another way."
        if bad.flaw == "shape" and bad.part in structure.with_tokens and structure.is_guessed:
            yield "The module takes one length only, so spkit took a size of S for tokens. If it is not, change it."

    def _by_the_pass(self, length: int, bad: Comparison) -> Iterator[str]:
        found, wider = self.runs.results[length], self.runs.runner.wider_than(self.runs.runner.dtype)
        faded, comparisons = self.places.depths[length].faded, found.errors.comparisons
        if found.when_wider and found.when_wider.status != "wrong" and not found.is_right_when_wider:
            yield f"No sharper result came in {wider}, so spkit cannot tell a fault from rounding, such as a flip."
        if found.is_right_when_wider:
            yield f"It passes in {wider}, {_IN_THIS_DTYPE_ONLY}."
        elif bad.part.kind == "gradient" and self.places.hides_a_wrong_output(length):
            yield "In float32 an output is wrong too, and the place is from that run."
        elif bad.part.kind == "gradient" and any(each.blunt for each in comparisons if each.part.kind == "output"):
            yield "The output is too noisy in this dtype to judge, so the fault may be in forward."
        elif bad.part.kind == "gradient" and not faded:
            yield (
                "The output is within tolerance. See whether the fault is in backward, in how gradients are reduced, "
                "in a branch that a weight of 0 hides, or is too slight in forward to show."
            )
        elif bad.part.kind == "gradient":
            yield (
                f"The output is within tolerance, but forward differs at or inside {faded}. See whether that "
                "is only its way of sharding, and the fault is in backward."
            )

    def _by_the_weight(self, found: Attempt, bad: Comparison) -> Iterator[str]:
        name = bad.part.name
        if holds_other_values(name) in found.errors.not_compared:
            yield f"spkit finds parameters by name, and the ranks' {name} has other values. See whether it is another."
        weight = state_of(self.runs.unsharded).get(Part("buffer", name))
        if weight is not None and (bad.is_reordered or name in self.runs.under_test.cut_along) and repeats(weight):
            yield (
                f"The values of {name} repeat, so spkit cannot see whether the ranks hold them in another order, as "
                "when a fused weight is cut by heads. If they do, give it random values."
            )

    def _by_the_inputs(self, length: int, bad: Comparison) -> Iterator[str]:
        runs = self.runs
        if any(each.part not in runs.seen[length].arguments.tensors for each in runs.results[length].errors.wrong):
            return
        if not any(x.requires_grad for x in runs.under_test.given(length, runs.runner.seed).tensors.values()):
            yield (
                f"No input required a gradient, so spkit gave one to {bad.part.name}. If that is only data, detach it "
                "unsharded too."
            )

    def _by_unrounded_values(self, length: int) -> Iterator[str]:
        runs, found = self.runs, self.runs.results[length]
        if runs.dtype.itemsize > 2 or not found.when_wider or found.when_wider.status != "wrong":
            return
        unrounded = (runs.run_with(length, dtype="float32", rounded_to=None) for _ in range(2))
        if all(each and each.clears(found) for each in unrounded):
            yield (
                f"spkit rounds weights, buffers and inputs to {runs.runner.dtype}, unsharded too, and a float32 run "
                "passes only without that. See whether the ranks rebuild one, such as inv_freq, or err at a tie."
            )

    def _by_the_reading(self, found: Attempt, bad: Comparison) -> Iterator[str]:
        was_divided = bool(bad.reading) and conventions.READINGS[bad.reading].times_p
        losses = [] if self.runs.under_test.loss else _read_as_times_p(found)
        if bad.factor is not None and was_divided:
            yield f"Divided by P, as where ranks average, {bad.part} is {factor_text(bad.factor)}."
        elif bad.factor is not None:
            yield f"T{str(bad.part)[1:]} is {factor_text(bad.factor)}."
        elif bad.part.kind == "gradient" and was_divided and losses:
            yield (
                f"spkit divided the gradients by P, since it read {some_text(losses)} as that of ranks that average. "
                "If they do not, that output is wrong, and this gradient may be right."
            )
        if bad.factor == 0 and bad.part.kind == "gradient" and bad.part.name in self.runs.parameter_names:
            yield "spkit reads .grad. If the code keeps it elsewhere, as in main_grad, let sync copy it there."
        if bad.part.kind == "gradient" and self.runs.ranks > 1:
            yield from self._by_the_factor(found, bad.factor or 0)
        if bad.would_pass_as and bad.part.kind == "output":
            words = conventions.READINGS[bad.would_pass_as].words
            yield f'At this length that value would pass as {words}, which loss="{bad.would_pass_as}" asks for.'
        elif bad.would_pass_as == conventions.SHARE.name and bad.factor is None:  # equal parts may be FSDP's average
            yield "At this length, the ranks' values add up to the right one."
        if bad.right_on and bad.part.kind != "gradient":
            ranks = some_text([str(rank) for rank in bad.right_on])
            yield f"At this length it is right only on rank {ranks}, and is read as whole on each."
        elif bad.part.kind == "buffer" and bad.ranks_differ:
            yield f"spkit reads {bad.part.name} as whole on each rank, unless split names it."
        elif bad.part.kind == "output" and bad.ranks_differ and not bad.would_pass_as and bad.factor is None:
            how = "whole on each rank, or as shares that add up" if bad.reading else "whole on each rank"
            yield f"spkit reads {bad.part} as {how}. If it is a maximum, or only on rank 0, all-reduce it."
        if bad.part.kind == "gradient" and (whole := self._backpropagated_by_all(found)):
            yield (
                f"Every rank holds all of {whole[0]}, and starts backward from it. See whether a step that they all "
                f"repeat is counted {self.runs.ranks} times."
            )
        if self.runs.ranks > 1 and not self.runs.under_test.loss and bad.part.kind == "gradient":
            yield from self._by_the_loss(found, bad.factor or 0)

    def _by_the_loss(self, found: Attempt, factor: float) -> Iterator[str]:
        """Its value need not tell its reading. On-policy it is 0, and at first about ln(vocabulary) on every rank."""
        losses = [each for each in found.errors.comparisons if each.part.kind == "output" and each.reading]
        for loss in losses:
            others = [name for name in loss.right_readings if name != loss.reading]
            if loss.why_unjudged and others:
                choices = " or ".join(f'loss="{name}"' for name in others)
                yield f"The value of {loss.part} fits several readings. If spkit took the wrong one, pass {choices}."
                return
        if round(factor, 1) == self.runs.ranks and any(each.reading == conventions.WHOLE.name for each in losses):
            yield 'If each rank returns its own mean, and those only look alike, pass loss="share_times_p".'

    def _by_the_factor(self, found: Attempt, factor: float) -> Iterator[str]:
        ranks, structure = self.runs.ranks, self.runs.structure
        if isclose(factor, ranks, rel_tol=0.02) and SEEM_REDUCED in found.errors.not_compared:
            yield "If the module sums its own gradients, pass a sync that does nothing, or spkit sums them again."
        if isclose(factor * ranks, 1, rel_tol=0.02) and structure.differentiable <= structure.with_tokens:
            yield "If the ranks average, as DDP does, check the module together with the loss that makes up for it."

    def _by_the_size(self, length: int, bad: Comparison) -> Iterator[str]:
        found = self.runs.results[length]
        dtype, error = self.runs.dtype, _worst_error(found)
        in_float32_steps = error / torch.finfo(torch.float32).eps
        may_be_rounding = (bad.row_error < 0.1 or dtype.itemsize == 2) and not found.is_right_when_wider
        if dtype == torch.float64 and error < _FLOAT64_ROUNDING:
            yield "The error is so small that it may be the rounding of another algorithm, such as an FFT."
        elif dtype == torch.float64 and 1 / 32 < in_float32_steps < 32:
            yield "The error is as small as float32's rounding, as when some step computes in float32."
        elif dtype != torch.float64 and may_be_rounding and (cause := self._by_float64(length)):
            yield cause
        elif dtype == torch.float32 and in_float32_steps < 128:
            yield "The error is small. Look for a slight fault, or the rounding of a step that is always float32."

    def _by_float64(self, length: int) -> str:
        """As the code is or, since it may call .float(), with every step forced to float64."""
        if not self.runs.runner.wider_than("float32"):
            return ""
        found, run = self.runs.results[length], partial(self.runs.run_with, length, dtype="float64")
        as_it_is = found.when_wider if self.runs.dtype == torch.float32 else run()
        if _is_all_but_exact(as_it_is, found):
            return f"In float64 the error all but goes, {_IN_THIS_DTYPE_ONLY}."
        try:
            forced = run(forces_float64=True)
        except RuntimeError:  # spkit cannot widen some step, which loses only this cause
            return ""
        if _is_all_but_exact(forced, found):
            return (
                "The error all but goes once spkit forces every step and new tensor to float64. Look for one that "
                "names a narrower dtype, or that rounds worse than unsharded."
            )
        return ""

    @cached_property
    def _by_the_pad_rows(self) -> list[str]:
        runs, causes = self.runs, []
        padded = [length for length in runs.results if runs.layout(length).pad_len]
        can_repeat = all(length in padded and runs.results[length].status != "hung" for length in runs.failing)
        lengths = runs.failing * ceil(_FEWEST_RUNS / len(runs.failing))
        if can_repeat and any(map(runs.passes_with, lengths)):
            return [_UNSTEADY]
        if runs.variant.pad_rows == "zeros":
            return [
                "An earlier run passed with other values there. Look for a division by a pad row, or its logarithm."
            ]
        others = [found.status for length, found in runs.results.items() if length not in padded]
        is_most = len(runs.failing) > len(padded) / 2
        full = {runs.layout(length).padded_len for length in runs.failing}
        is_wrong_when_full = cache(lambda: any(map(self._is_wrong_at, sorted(full))))
        if {*others} == {"ok"} and is_most and not is_wrong_when_full():
            causes.append("Of the lengths tried, it fails only at those that need pad rows.")
        if not can_repeat:
            return causes
        for pad_rows, words in _OTHER_PAD_ROWS.items():
            if all(runs.passes_with(length, pad_rows=pad_rows) for length in lengths):
                return [*causes, words]
        if runs.padded_ids and not is_wrong_when_full():
            causes.append(
                f"spkit pads {some_text(runs.padded_ids)} with values like the real ones. If the code counts on a "
                "fill there, such as -100 or a mask's, write it where layout.is_padding(rank) is true."
            )
        return causes

    def _is_wrong_at(self, full: int) -> bool:
        """With shards as long as a failing length's, and real tokens in the place of the pad rows."""
        runs = self.runs
        has_one_length = runs.mask or isinstance(runs.runner.order, Layout)
        if has_one_length or not runs.can_run(full):
            return False
        found = runs.results.get(full) or runs.run_with(full)
        return bool(found and found.status == "wrong")

    def _backpropagated_by_all(self, found: Attempt) -> list[Part]:
        """The outputs with a gradient that are whole on each rank, where the others are shards."""
        if self.runs.under_test.cuts_itself:
            return []
        parts = self.runs.structure.differentiable - self.runs.structure.with_tokens
        wholes = [each.part for each in found.errors.comparisons if each.reading in ("", conventions.WHOLE.name)]
        return [part for part in wholes if part in parts]


def _read_as_times_p(found: Attempt) -> list[str]:
    outputs = [each for each in found.errors.comparisons if each.part.kind == "output" and each.reading]
    return [str(each.part) for each in outputs if conventions.READINGS[each.reading].times_p]


def _other_wrong_buffers(found: Attempt, bad: Comparison) -> list[str]:
    wrong = [each.part for each in found.errors.wrong if each.part != bad.part]
    return [part.name for part in dict.fromkeys(wrong) if part.kind == "buffer"]


def _worst_error(found: Attempt) -> float:
    """Of the parts that fail, as a share of a row's size."""
    return max((each.row_error for each in found.errors.wrong), default=0)


def _is_all_but_exact(found: Attempt | None, failed: Attempt) -> bool:
    if not found or not found.samples:
        return False
    most = max(_FLOAT64_ROUNDING, _SHRUNK * min(_worst_error(failed), 1))
    return _worst_error(found) < most and found.errors.are_smaller_than(failed.errors)

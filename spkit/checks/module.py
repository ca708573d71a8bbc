"""`spkit.check_module`: a verdict on a whole sharded module or training step."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import nn

from spkit.checks.divergence import Depths, error_columns, follow, follow_backward
from spkit.checks.module_verdict import COLUMNS, ModuleCheck, ModuleFailure, place_text
from spkit.checks.neighbours import rounded_up
from spkit.checks.runner import Prepare, Runner, Where
from spkit.checks.sharded import Setting, Sharded
from spkit.checks.unsharded import Inputs, Loss, ModuleUnderTest, Parallelize, Seen, Sync, state_of
from spkit.checks.verdict import case_row, cases_table, factor_text
from spkit.lab import parameters
from spkit.layout.chips import Chip
from spkit.layout.mask import Mask
from spkit.layout.padding import Layout, find_layout
from spkit.meter.emulation import on_chip
from spkit.ops.groups import Group
from spkit.oracle import conventions
from spkit.oracle.comparison import Comparison, Part, not_judged
from spkit.oracle.conventions import Settled
from spkit.oracle.crash import LIMITS, Site
from spkit.oracle.harness import Attempt, Trial, is_emulated
from spkit.oracle.tolerance import MOST_DRAWS, widened
from spkit.ranks.blame import RankError
from spkit.ranks.ranks import Ranks
from spkit.text.display import some_text

_OTHER_PAD_ROWS = {
    "tokens": "It passes where pad rows hold values like the real ones. spkit's are larger, and may be out of range.",
    "zeros": "It passes where pad rows hold zeros, so it is their contents that matter.",
}


class Length(NamedTuple):
    """A case, as `where` gets it."""

    seq_len: int
    world_size: int


def check_module(
    module: nn.Module,
    parallelize: Parallelize,
    inputs: Inputs,
    ranks: Ranks,
    *,
    dim: int = 1,
    order: str | Layout = "contiguous",
    split: Mapping[str, int] | None = None,
    sync: Sync | None = None,
    loss: Loss = None,
    sharded_inputs: Collection[int | str] | None = None,
    seq_lens: Iterable[int] | int | str | None = None,
    where: Where = None,
    strict: bool = False,
    dtype: object = "float32",
    chip: str | Chip | None = None,
    backward: bool = True,
    seed: int = 0,
    timeout: float = 30,
) -> ModuleCheck:
    """Compare a sharded module with the unsharded one at awkward lengths: outputs, buffers and every gradient.

    Args:
        module: The unsharded module. It is copied, and never changed.
        parallelize: `parallelize(copy, layout, group)` runs on each rank, and returns the module that takes shards.
            That returns shards where the unsharded one returns tokens, and a loss whole or as a share.
        inputs: `inputs(seq_len)` gives one argument, a tuple of them, or a dict of keywords. Tensors with tokens along
            `dim` at every length are cut in `order`, with dirt in the pad rows. All else goes to each rank whole.
        order: "contiguous", "zigzag" or a `Layout`, whose one length is then the one that is tried. Under "whole",
            each rank gets the whole inputs and returns the whole outputs.
        split: The dimension of each parameter that `parallelize` cut among the ranks. DTensors need no entry.
        sync: `sync(module, group)` is your own reduction of gradients, after which each rank's must be the unsharded
            ones. Without it, spkit sums over the ranks those that are not split.
        loss: How ranks must return a scalar: "whole", "share", "share_times_p" or "whole_times_p", or one of those by
            each output's key. By default any of the first three that holds at every length.
        sharded_inputs: The positions or keywords of the inputs to cut, where their shapes do not tell.
        where: `where(case)` says, from `case.seq_len` and `case.world_size`, whether the code is meant for a length.
        strict: A length within `where` that is refused fails the check.
    """
    runner = Runner(
        ranks, chip=chip, dtype=dtype, order=order, seed=seed, timeout=timeout, backward=backward, refusals=LIMITS,
        where=where, strict=strict,
    )  # fmt: skip
    split = {} if split is None else split
    under_test = ModuleUnderTest(
        module, parallelize, inputs, dim, split, sync, runner.backward, loss, sharded_inputs, runner.cuts_itself
    )
    if isinstance(order, Layout) and seq_lens is None:
        seq_lens = order.seq_len
    return ModuleChecker(under_test, runner).verdict(seq_lens)


class ModuleChecker:
    """`mask` gives the documents, for an order that goes by them."""

    def __init__(self, under_test: ModuleUnderTest, runner: Runner, mask: Mask | None = None) -> None:
        self.under_test, self.runner, self.mask, self.ranks = under_test, runner, mask, runner.ranks.world_size
        self.dtype: torch.dtype = getattr(torch, runner.dtype)
        self.unsharded = under_test.in_dtype(self.dtype)
        self.seen: dict[int, Seen] = {}
        self.errors: dict[int, Exception] = {}  # of the unsharded module
        self.results: dict[int, Attempt] = {}
        self.settled: Settled = {}
        self._right_in_float32: set[int] = set()  # lengths that failed in a narrower dtype
        self._crashed_in: dict[Site, str | None] = {}

    def verdict(self, seq_lens: Any) -> ModuleCheck:
        p, is_free = self.ranks, seq_lens is None  # to choose other lengths
        awkward = {1, 2, max(p - 1, 1), p, p + 1, 2 * p, 2 * p + 1, 17, 16 * p, 131}
        wanted = sorted(awkward if is_free else parameters.parse({"seq_lens": seq_lens})["seq_lens"])
        choices = {length: [length, *rounded_up(length, p)] if is_free else [length] for length in wanted}
        self._learn_structure(choices.values(), is_free)
        self.runner.ranks.run(bool, self.under_test)  # code that cannot be loaded there is an error, and no verdict

        left_out = self._run_lengths(choices)
        self.results = dict(sorted(self.results.items()))
        self.settled = conventions.hold_throughout(self.results, self._run)
        depths = {length: self._follow(length) for length in self.results}
        failures = [self._failure(n, depths[n]) for n, found in self.results.items() if self.runner.fails(found)]

        rows = [
            {"seq_len": length, "note": ""} | row
            for length, found in self.results.items()
            for row in (*depths[length].rows, *_rows_beside_outputs(found))
        ]
        table = pd.DataFrame(rows, columns=COLUMNS).astype({"bytes_sent": "Int64"})
        cases = [
            case_row(f"S={n}", n, each) | {"bytes_backward": each.bytes_backward} for n, each in self.results.items()
        ]
        unjudged = not_judged([found.errors for found in self.results.values() if found.samples])
        not_tried = [*self.runner.not_tried, *left_out, *self._not_tried(wanted), *unjudged]
        readings = conventions.readings_of(self.results.values())
        return ModuleCheck(table, failures, str(self.runner), cases_table(cases), not_tried, unjudged, readings)

    # Lengths

    def _can_run(self, length: int) -> bool:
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
            any(map(self._can_run, lengths))
        failed = [length for length in firsts if length in self.errors] or list(self.errors)
        if failed and not (is_free and self.seen):
            length = max(failed)
            error = self.errors[length]
            raise ValueError(f"The unsharded module cannot be run at S = {length}: {error}") from error
        if not self.seen:
            raise ValueError("where excludes every length, and their multiples of P too. Give seq_lens that it takes.")
        for length in self.seen:
            self._layout(length)
        self.structure = under_test.structure(self.seen, self.dtype, seed)
        try:
            under_test.solve(self.unsharded, under_test.draw(min(self.seen), self.dtype, seed), self.structure, widened)
        except RuntimeError as error:
            raise ValueError(
                f"The reference is a float64 copy of the module, which fails: {error} Where the module makes or casts "
                "a tensor, bring it to the dtype of its input."
            ) from error

    def _run_lengths(self, choices: Mapping[int, list[int]]) -> list[str]:
        """Each length or, where that is excluded or refused, the nearest that is not. In words, what was left out."""
        left_out = []
        for lengths in choices.values():
            for length in filter(self._can_run, lengths):
                found = self.results.get(length) or self._run(length, {})
                if not found:
                    left_out.append(f"S = {length}, which is like the lengths that hung")
                    break
                self.results[length] = found
                if found.crash and found.crash.is_slip and len(self.results) == 1 < len(self.seen):
                    return ["the other lengths, since the first one crashed"]
                if not found.was_refused:
                    break
        return left_out

    def _not_tried(self, wanted: list[int]) -> Iterator[str]:
        under_test = self.under_test
        if failed := [str(length) for length in wanted if length in self.errors]:
            yield f"S = {', '.join(failed)}, at which the unsharded module fails"
        if excluded := [str(length) for length in wanted if length not in self.seen and length not in self.errors]:
            yield f"S = {', '.join(excluded)}, which where excludes"
        ran = [length for length, found in self.results.items() if found.samples]
        if ran and self.ranks > 1 and not any(self._layout(length).pad_len for length in ran):
            yield "lengths that need padding"
        other_mode = "eval mode" if all(each.training for each in under_test.module.modules()) else "training mode"
        yield from ("a second call", "a subgroup", other_mode, *self.structure.not_tried)
        inputs = [x for seen in self.seen.values() for x in seen.arguments.tensors.values()]
        if under_test.backward and any(x.requires_grad for x in inputs):
            yield "inputs that need no gradient"
        weights = {part.name: x.to_dense() for part, x in state_of(self.unsharded).items() if x.is_floating_point()}
        if plain := [name for name, x in weights.items() if (x == 0).all() or (x == 1).all()]:
            yield f"other values than 0 or 1, which hide faults, in {some_text(plain)}"
        if under_test.backward and not under_test.sync and any(x.requires_grad for x in under_test.module.parameters()):
            yield "a reduction of gradients after backward, since no sync was given"

    # Running

    def _layout(self, length: int) -> Layout:
        return find_layout(self.runner.order, length, self.ranks, self.mask)

    def _setting(self, length: int) -> Setting:
        return Setting(self._layout(length), self.runner.dtype, self.runner.seed, self.structure, self.settled)

    def _run(self, length: int, settled: Settled) -> Attempt | None:
        runner, setting, everyone = self.runner, self._setting(length)._replace(settled=settled), range(self.ranks)

        def prepare(dtype: str, least_draws: int = 1) -> Prepare:
            return partial(_prepare, self.under_test, setting._replace(dtype=dtype, least_draws=least_draws))

        traits = {f"S={length}", "padded" if setting.layout.pad_len else "whole"}
        found = runner.run(prepare, everyone, traits, runner.dtype)
        if found and found.first_bad and not found.first_bad.flaw and self.dtype.itemsize == 2:
            # A ReLU or a router that flips on the ranks may not in one unsharded run, but does in some of several.
            forgiven = runner.unless_rounding(found, prepare, everyone, runner.dtype)
            if forgiven.status == "ok":
                self._right_in_float32.add(length)
                again = runner.run(partial(prepare, least_draws=MOST_DRAWS), everyone, traits, runner.dtype)
                return again or found
        return found

    def _on_ranks(self, function: Any, setting: Setting, *more: Any) -> Any:
        ranks, chip = self.runner.ranks, self.runner.chip
        with ranks.deadline(self.runner.timeout, extensions=100):
            return ranks.run(_with_taps, function, self.under_test, setting, chip, is_emulated(chip, ranks), *more)[0]

    def _follow(self, length: int) -> Depths:
        """The verdict is in by now. If the module cannot be tapped, it is only the fault's place that is lost."""
        if not self.results[length].samples:
            return Depths([], None)
        try:
            return self._on_ranks(follow, self._setting(length))
        except RankError as error:
            note = f"With hooks on its submodules, rank {error.rank} {error.summary}"
            return Depths([{"name": "", "kind": "submodule", "status": "not lined up", "note": note}], None)

    # Explaining

    def _failure(self, length: int, depths: Depths) -> ModuleFailure:
        found = self.results[length]
        bad, cause = found.first_bad, " ".join(self._causes(length, depths))
        if not bad:
            site = found.crash.site if found.crash else None
            inside = self._submodule_of(site, length) if site and found.status == "crashed" else None
            message = f"{found.reason} It is inside {inside}." if inside else found.reason
            return ModuleFailure(length, found.status, message, None, cause, rank=found.rank, site=site, inside=inside)
        if bad.part.kind == "gradient":
            place = self._place_in_backward(length, bad)
        elif bad.part.kind == "buffer":
            place = bad.part.name
        else:
            place = depths.first_divergence or ""
        return ModuleFailure(length, "wrong", found.reason, place, cause, bad.part.kind, bad.row, bad.rank, bad.factor)

    def _submodule_of(self, site: Site, length: int) -> str | None:
        """By crashing again, with taps."""
        if site not in self._crashed_in and site.phase in ("forward", "backward"):
            self._crashed_in[site] = None
            try:
                function, *more = (follow,) if site.phase == "forward" else (follow_backward, None)
                self._on_ranks(function, self._setting(length), *more)
            except RankError as error:
                if error.kind == "raised" and error.raised[error.rank].type == site.exception:
                    self._crashed_in[site] = error.raised[error.rank].details
        return self._crashed_in.get(site)

    def _place_in_backward(self, length: int, bad: Comparison) -> str:
        """The submodule whose backward first goes wrong, or else the wrong gradient that backward reaches first."""
        comparisons, trained = self.results[length].errors.comparisons, dict(self.unsharded.named_parameters())
        if not bad.flaw:
            of_inputs = [
                each.ok for each in comparisons if each.part.kind == "gradient" and each.part.name not in trained
            ]
            readings = [conventions.READINGS[each.reading] for each in comparisons if each.reading and each.ok]
            setting = self._setting(length)._replace(averages=any(reading.times_p for reading in readings))
            try:
                place = self._on_ranks(follow_backward, setting, all(of_inputs) if of_inputs else None)
            except RankError:
                place = None
            if place is not None:
                return place
        return bad.part.name if bad.part.name in trained and bad.flaw != "no gradient" else ""

    def _causes(self, length: int, depths: Depths) -> Iterator[str]:
        found = self.results[length]
        if (bad := found.first_bad) and not bad.flaw:
            if length in self._right_in_float32:
                yield "It passes in float32, so it either rounds worse than unsharded, or has a fault in this dtype."
            elif bad.part.kind == "gradient" and depths.faded is None:
                yield (
                    "The output is right. See whether the fault is in backward, in how gradients are reduced, or in a "
                    "branch that a weight of 0 hides."
                )
            elif bad.part.kind == "gradient":
                yield f"The output is within tolerance, but forward differs at {place_text(depths.faded or '')}."
            if bad.factor is not None:
                yield f"T{str(bad.part)[1:]} is {factor_text(bad.factor)}."
            if bad.would_pass_as and bad.part.kind == "output":
                words = conventions.READINGS[bad.would_pass_as].words
                yield f'At this length it would pass as {words}, which loss="{bad.would_pass_as}" asks for.'
            elif bad.would_pass_as == conventions.SHARE.name:
                yield "The ranks' values add up to the right one."
            if bad.part.kind == "gradient" and (whole := self._backpropagated_by_all(found)):
                yield (
                    f"Every rank backpropagates all of {whole[0]}. See whether a step that they all repeat is counted "
                    f"{self.ranks} times."
                )
            if self._may_be_local_means(found):
                yield 'If each rank returns its own mean, and those only look alike, pass loss="share_times_p".'
            if self.dtype.itemsize >= 4 and bad.row_error < 128 * torch.finfo(self.dtype).eps:
                yield "The error is so small that it may be the rounding of another algorithm, such as an FFT."
            elif self.dtype == torch.float64 and 1 / 32 < bad.row_error / torch.finfo(torch.float32).eps < 32:
                yield "The error is as small as float32's rounding, as when some step computes in float32."
        fails = {n: self.runner.fails(other) for n, other in self.results.items()}
        padded = [fails[n] for n in fails if self._layout(n).pad_len]
        unpadded = [self.results[n].status == "ok" for n in fails if not self._layout(n).pad_len]
        if self._layout(length).pad_len and unpadded and all(unpadded) and sum(padded) > len(padded) / 2:
            yield "It fails only at lengths that need pad rows."
        if self._layout(length).pad_len and self._harmless_pad_rows:
            yield self._harmless_pad_rows

    @cached_property
    def _harmless_pad_rows(self) -> str:
        """In words, other contents of the pad rows with which every failing length passes, if there are any."""
        failing = [length for length, found in self.results.items() if self.runner.fails(found)]
        if any(not self._layout(n).pad_len or self.results[n].status == "hung" for n in failing):
            return ""
        for pad_rows, words in _OTHER_PAD_ROWS.items():
            settings = (self._setting(length)._replace(pad_rows=pad_rows) for length in failing)
            prepares = (partial(_prepare, self.under_test, setting) for setting in settings)
            attempts = (self.runner.run_once(prepare, range(self.ranks), set()) for prepare in prepares)
            if all(found and found.status == "ok" for found in attempts):
                return words
        return ""

    def _backpropagated_by_all(self, found: Attempt) -> list[Part]:
        """The outputs with a gradient that are whole on each rank, where the others are shards."""
        if self.under_test.cuts_itself:
            return []
        parts = self.structure.differentiable - self.structure.with_tokens
        wholes = [each.part for each in found.errors.comparisons if each.reading in ("", conventions.WHOLE.name)]
        return [part for part in wholes if part in parts]

    def _may_be_local_means(self, found: Attempt) -> bool:
        """At a model's start every rank's loss is about ln(vocabulary), which no value tells from a whole one."""
        bad = found.first_bad
        readings = {each.reading for each in found.errors.comparisons if each.part.kind == "output"}
        is_times_p = bool(bad and bad.part.kind == "gradient" and round(bad.factor or 0, 1) == self.ranks)
        return is_times_p and conventions.WHOLE.name in readings and not self.under_test.loss


def _prepare(under_test: ModuleUnderTest, setting: Setting, group: Group) -> Trial:
    return Sharded(under_test, setting, group).trial()


def _with_taps(
    function: Any, under_test: ModuleUnderTest, setting: Setting, chip: Chip | None, emulated: bool, *more: Any
) -> Any:
    return function(Sharded(under_test, setting, None), on_chip(chip, emulated), *more)


def _rows_beside_outputs(found: Attempt) -> Iterator[dict[str, Any]]:
    for each in found.errors.comparisons if found.samples else ():
        if each.part.kind != "output":
            note = each.note or (factor_text(each.factor) if each.factor else each.why_unjudged)
            yield {"name": each.part.name, "kind": each.part.kind, **error_columns(each), "note": note}

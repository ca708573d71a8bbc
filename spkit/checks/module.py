"""`spkit.check_module`: a verdict on a whole sharded module or training step."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import nn

from spkit.checks.divergence import Depths, error_columns, follow
from spkit.checks.runner import Runner
from spkit.checks.sharded import Inputs, ModuleUnderTest, Parallelize, Sharded, Sync
from spkit.checks.verdict import FAILING, Finding, Verdict, case_row, cases_table, factor_text
from spkit.lab import parameters
from spkit.layout.chips import Chip
from spkit.layout.mask import Mask
from spkit.layout.padding import Layout, find_layout
from spkit.meter.emulation import on_chip
from spkit.ops.groups import Group
from spkit.oracle.harness import LIMITS, Attempt, Trial, is_emulated
from spkit.oracle.tolerance import widened
from spkit.ranks.blame import RankError
from spkit.ranks.ranks import Ranks
from spkit.text.display import bytes_text, count_text

COLUMNS = ["seq_len", "name", "kind", "status", "error", "tolerance", "excess", "bytes_sent", "note"]


@dataclass(frozen=True)
class ModuleFailure:
    seq_len: int
    status: str
    message: str
    first_divergence: str | None  # a submodule, "" for the module itself, or a parameter. None for a crash or a hang.
    cause: str  # empty where the evidence points to none
    part: str = ""  # what is wrong: output or gradient
    row: int | None = None  # the first bad one, as a position in the whole sequence
    rank: int | None = None
    factor: float | None = None  # where what is wrong is one multiple of the right value


@dataclass(frozen=True, repr=False)
class ModuleCheck(Verdict):
    """`table` has a row for each submodule and gradient at each length, and `cases` one for each length."""

    failures: list[ModuleFailure]  # the shortest first

    @property
    def smallest_failing_len(self) -> int | None:
        return self.failures[0].seq_len if self.failures else None

    @property
    def first_divergence(self) -> str | None:
        """The earliest submodule whose output differs although what came before it agreed, or else the parameter."""
        located = [failure for failure in self.failures if failure.first_divergence is not None]
        # A fault in forward spoils the gradients too, and at some lengths it shows only there.
        # The longest length goes first, since at the shortest one layout looks like another.
        in_forward = [failure for failure in located if failure.part == "output"]
        return (in_forward or located)[-1].first_divergence if located else None

    def _remarks(self) -> Iterator[str]:
        if self.failures:
            yield f"The smallest failing length is {self.smallest_failing_len}."
        if self.first_divergence is not None:
            yield f"It first diverges at {_place(self.first_divergence)}."
        for last in self.cases.dropna(subset="bytes_sent").tail(1).itertuples():
            backward = "" if pd.isna(last.bytes_backward) else f" and {bytes_text(last.bytes_backward)} backward"
            yield f"At S = {last.seq_len} the ranks sent {bytes_text(last.bytes_sent)} forward{backward}."
        is_lined_up = (self.table.status != "not lined up").groupby(self.table["name"], sort=False).any()
        if names := list(is_lined_up.index[~is_lined_up]):
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            yield f"{count_text(len(names), 'submodule')} could not be lined up: {', '.join(names[:3])}{more}."

    def _faults(self) -> Iterator[Finding]:
        alike = defaultdict(list)
        for failure in self.failures:
            alike[failure.status, failure.first_divergence].append(failure)
        for first, *others in alike.values():
            where = "" if first.first_divergence is None else f"It first diverges at {_place(first.first_divergence)}. "
            yield Finding(first.status, 1 + len(others), f"S={first.seq_len}", where + first.message, first.cause)


def _place(name: str) -> str:
    return name or "the module's own code, outside its submodules"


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
    seq_lens: Iterable[int] | int | str | None = None,
    dtype: object = "float32",
    chip: str | Chip | None = None,
    backward: bool = True,
    seed: int = 0,
    timeout: float = 30,
) -> ModuleCheck:
    """Compare a sharded module with the unsharded one at awkward lengths: outputs, the loss, and every gradient.

    Args:
        module: The unsharded module. It is copied, and never changed.
        parallelize: `parallelize(copy, layout, group)` runs on each rank, and returns the module that takes shards.
            That returns a shard or, where the unsharded one returns a scalar loss, that loss or its share of it.
        inputs: `inputs(seq_len)` gives a tensor or a tuple of them, with the tokens along `dim`. spkit cuts them in
            `order`, and fills the pad rows with dirt.
        order: "contiguous", "zigzag" or a `Layout`, whose one length is then the one that is tried.
        split: The dimension of each parameter that `parallelize` cut among the ranks. DTensors need no entry.
        sync: `sync(module, group)` is your own reduction of gradients, after which each rank's must be the unsharded
            ones. Without it, spkit sums over the ranks those that are not split.
    """
    runner = Runner(
        ranks, chip=chip, dtype=dtype, order=order, seed=seed, timeout=timeout, backward=backward, refusals=LIMITS
    )
    under_test = ModuleUnderTest(
        module, parallelize, inputs, dim, {} if split is None else split, sync, runner.backward
    )
    if isinstance(order, Layout) and seq_lens is None:
        seq_lens = order.seq_len
    return judge_module(under_test, runner, seq_lens)


def judge_module(under_test: ModuleUnderTest, runner: Runner, seq_lens: Any, mask: Mask | None = None) -> ModuleCheck:
    """`mask` gives the documents, for an order that goes by them."""
    ranks = runner.ranks
    lengths, not_tried = _runnable_lengths(under_test, runner, seq_lens)
    layouts = [find_layout(runner.order, length, ranks.world_size, mask) for length in lengths]
    ranks.run(bool, under_test)  # code that cannot be loaded there is an error, and no verdict

    results: dict[Layout, Attempt] = {}
    depths: dict[Layout, Depths] = {}
    for layout in layouts:
        prepare = partial(_prepare, under_test, layout, runner.dtype, runner.seed)
        traits = {f"S={layout.seq_len}", "padded" if layout.pad_len else "whole"}
        if found := runner.run(prepare, range(ranks.world_size), traits):
            results[layout] = found
            depths[layout] = _follow(under_test, layout, runner) if found.samples else Depths([], None)
        else:
            not_tried.append(f"S = {layout.seq_len}, which is like the lengths that hung")

    failures = [
        _failure(at, results, depths[at], under_test, runner)
        for at, found in results.items()
        if found.status in FAILING
    ]
    rows = [
        {"seq_len": layout.seq_len, "note": ""} | row
        for layout, found in results.items()
        for row in (*depths[layout].rows, *_gradient_rows(found))
    ]
    table = pd.DataFrame(rows, columns=COLUMNS).astype({"bytes_sent": "Int64"})
    cases = cases_table(
        [
            case_row(f"S={layout.seq_len}", layout.seq_len, found) | {"bytes_backward": found.bytes_backward}
            for layout, found in results.items()
        ]
    )
    if runner.backward and not under_test.sync and any(x.requires_grad for x in under_test.module.parameters()):
        not_tried.append("a reduction of gradients after backward, since no sync was given")
    is_noisy = (table.status == "too noisy").groupby(table["name"], sort=False).all()
    if noisy := list(is_noisy.index[is_noisy]):
        not_tried.append(f"the gradients of {', '.join(noisy)}, which are too noisy in {runner.dtype} to be judged")
    return ModuleCheck(table, failures, str(runner), cases, runner.not_tried + not_tried)


def _runnable_lengths(under_test: ModuleUnderTest, runner: Runner, seq_lens: Any) -> tuple[list[int], list[str]]:
    """The lengths to try, and in words those of spkit's own choice that the unsharded module does not take."""
    p, dtype = runner.ranks.world_size, getattr(torch, runner.dtype)
    awkward = {1, 2, max(p - 1, 1), p, p + 1, 2 * p, 2 * p + 1, 17, 16 * p, 131}
    wanted = sorted(awkward if seq_lens is None else parameters.parse({"seq_lens": seq_lens})["seq_lens"])
    unsharded, errors = under_test.in_dtype(dtype), {}
    for length in wanted:
        inputs = under_test.draw(length, dtype, runner.seed)
        try:
            for part, values in under_test.solve(unsharded, inputs, lambda x: x).items():
                if not values.isfinite().all():
                    raise ArithmeticError(f"{part} is not finite in {runner.dtype}")
        except Exception as error:
            errors[length] = error
            continue
        try:
            under_test.solve(unsharded, inputs, widened)
        except RuntimeError as error:
            raise ValueError(
                f"The reference is a float64 copy of the module, which fails: {error} Where the module makes or casts "
                "a tensor, bring it to the dtype of its input."
            ) from error
    if errors and (seq_lens is not None or len(errors) == len(wanted)):
        length = max(errors)
        raise ValueError(f"The unsharded module cannot be run at S = {length}: {errors[length]}") from errors[length]
    refused = [f"S = {', '.join(map(str, errors))}, at which the unsharded module fails"] if errors else []
    return [length for length in wanted if length not in errors], refused


def _prepare(under_test: ModuleUnderTest, layout: Layout, dtype: str, seed: int, group: Group) -> Trial:
    return Sharded(under_test, layout, dtype, seed, group).trial()


def _follow(under_test: ModuleUnderTest, layout: Layout, runner: Runner) -> Depths:
    """The verdict is in by now. If the module cannot be tapped, it is only the fault's place that is lost."""
    ranks, chip = runner.ranks, runner.chip
    emulated = is_emulated(chip, ranks)
    try:
        return ranks.run(_follow_on_rank, under_test, layout, runner.dtype, runner.seed, chip, emulated)[0]
    except RankError as error:
        note = f"With hooks on its submodules, rank {error.rank} {error.summary}"
        return Depths([{"name": "", "kind": "submodule", "status": "not lined up", "note": note}], None)


def _follow_on_rank(
    under_test: ModuleUnderTest, layout: Layout, dtype: str, seed: int, chip: Chip | None, emulated: bool
) -> Depths:
    return follow(Sharded(under_test, layout, dtype, seed, None), on_chip(chip, emulated))


def _gradient_rows(found: Attempt) -> Iterator[dict[str, Any]]:
    for comparison in found.errors.comparisons if found.samples else ():
        if comparison.part.kind == "gradient":
            note = comparison.note or (factor_text(comparison.factor) if comparison.factor else "")
            yield {"name": comparison.part.name, "kind": "gradient", **error_columns(comparison), "note": note}


def _causes(found: Attempt, depths: Depths, runner: Runner) -> Iterator[str]:
    bad = found.first_bad
    if not bad or bad.flaw:
        return
    if bad.part.kind == "gradient" and depths.faded is None:
        yield "The output is right, so the fault is in backward or in how gradients are reduced."
    elif bad.part.kind == "gradient":
        yield f"The output is within tolerance, but forward differs at {_place(depths.faded or '')}. Look there first."
    if bad.factor is not None:
        yield f"T{str(bad.part)[1:]} is {factor_text(bad.factor)}."
    if runner.dtype == "float64" and bad.row_error < 32 * torch.finfo(torch.float32).eps:
        yield "The error is as small as float32's rounding, as when some step computes in float32."


def _failure(
    layout: Layout, results: dict[Layout, Attempt], depths: Depths, under_test: ModuleUnderTest, runner: Runner
) -> ModuleFailure:
    found = results[layout]
    bad, causes = found.first_bad, list(_causes(found, depths, runner))
    padded = [other.status != "ok" for at, other in results.items() if at.pad_len]
    whole = [other.status == "ok" for at, other in results.items() if not at.pad_len]
    if layout.pad_len and whole and all(whole) and sum(padded) > len(padded) / 2:
        causes.append("It fails only at lengths that need pad rows.")
    if not bad:
        return ModuleFailure(layout.seq_len, found.status, found.reason, None, " ".join(causes), rank=found.rank)

    if bad.part.kind == "output":
        first = depths.first_divergence or ""
    else:  # the wrong gradient that backward reaches first
        is_parameter = bad.part.name in dict(under_test.module.named_parameters()) and bad.flaw != "no gradient"
        first = bad.part.name if is_parameter else ""
    return ModuleFailure(
        layout.seq_len, "wrong", found.reason, first, " ".join(causes), bad.part.kind, bad.row, bad.rank, bad.factor
    )

"""`spkit.check_module`: a verdict on a whole sharded module or training step."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import pandas as pd
import torch
from torch import nn

from spkit.checks.divergence import error_columns
from spkit.checks.module_diagnosis import Diagnosis
from spkit.checks.module_gaps import gaps_of
from spkit.checks.module_runs import ModuleRuns
from spkit.checks.module_verdict import COLUMNS, ModuleCheck
from spkit.checks.module_verdict import ModuleFailure as ModuleFailure  # released under this module's name
from spkit.checks.reruns import Reruns
from spkit.checks.runner import Runner, Where
from spkit.checks.unsharded import Inputs, Loss, ModuleUnderTest, Parallelize, Sync
from spkit.checks.verdict import case_row, cases_table, factor_text
from spkit.layout.chips import Chip
from spkit.layout.padding import Layout
from spkit.oracle import conventions
from spkit.oracle.crash import LIMITS
from spkit.oracle.errors import not_judged
from spkit.oracle.harness import Attempt
from spkit.ranks.ranks import Ranks


@torch.inference_mode(False)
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
        split: The dimension of each parameter or buffer that `parallelize` cut among the ranks. DTensors need no entry.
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
    return verdict_on(ModuleRuns(under_test, runner), seq_lens)


def verdict_on(runs: ModuleRuns, seq_lens: Any) -> ModuleCheck:
    runs.run_all(seq_lens)
    reruns = Reruns(runs)
    diagnosis = Diagnosis(runs, reruns)
    failures = diagnosis.failures()
    rows = [
        {"seq_len": length, "note": ""} | row
        for length, found in runs.results.items()
        for row in (*diagnosis.places.depths[length].rows, *_rows_beside_outputs(found))
    ]
    table = pd.DataFrame(rows, columns=COLUMNS).astype({"bytes_sent": "Int64"})
    cases = [case_row(f"S={n}", n, each) | {"bytes_backward": each.bytes_backward} for n, each in runs.results.items()]
    unjudged = not_judged([found.errors for found in (*reruns.replaced, *runs.results.values()) if found.samples])
    if runs.under_test.backward and not runs.under_test.loss:
        unjudged += conventions.left_open(runs.results.values())
    unjudged += [*sorted(runs.leftovers.not_judged), *reruns.not_judged.values()]
    runs.leftovers.always_restarts = reruns.spoils_the_ranks
    runs.leftovers.clear()  # for whatever the ranks run next
    not_tried = [*dict.fromkeys(gaps_of(runs, reruns)), *unjudged]
    readings = conventions.readings_of(runs.results.values())
    if runs.shards_get_times_p:
        readings = {"the shards' gradient from above": conventions.SHARD_TIMES_P.name} | readings
    return ModuleCheck(
        table, failures, str(runs.runner), cases_table(cases), not_tried, unjudged, readings,
        cut_inputs=runs.cut_inputs, uncut_inputs=runs.uncut_inputs,
    )  # fmt: skip


def _rows_beside_outputs(found: Attempt) -> Iterator[dict[str, Any]]:
    for each in found.errors.comparisons if found.samples else ():
        if each.part.kind != "output":
            note = each.note or (factor_text(each.factor) if each.factor else each.why_unjudged)
            yield {"name": each.part.name, "kind": each.part.kind, **error_columns(each), "note": note}

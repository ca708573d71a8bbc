"""`spkit plan`"""

from itertools import product

import spkit
from spkit.lab import parameters
from spkit.layout.comparison import HEADER, compare
from spkit.layout.cost import WORK_SLACK_PERCENT, predict
from spkit.layout.display import text_table
from spkit.layout.errors import Unsupported
from spkit.layout.problem import Problem


def plan(
    seq_len: str,
    batch: str,
    window: str | None,
    bandwidth_gb_s: str | None,
    latency_us: str | None,
    dry_run: bool,
    **rest: str,
) -> int:
    settings = parameters.parse(rest)
    if latency_us and not bandwidth_gb_s:
        raise ValueError("--latency-us needs --bandwidth-gb-s too, to estimate a time.")
    link = None
    if bandwidth_gb_s:
        latency = parameters.positive("--latency-us", latency_us) if latency_us not in (None, "0") else 0
        link = parameters.positive("--bandwidth-gb-s", bandwidth_gb_s), latency
    axes = [settings[name] for name in ("model", "world_size", "dtype", "causal", "order")]
    status = 0
    for model, world_size, dtype, causal, order, length in product(
        *axes, parameters.several(parameters.integer)("--seq-len", seq_len)
    ):
        problem = Problem.of(
            model, length, world_size, dtype=dtype, causal=causal, order=order, chip=settings["chip"],
            batch=parameters.integer("--batch", batch),
            window=parameters.integer("--window", window) if window else None,
        )  # fmt: skip
        status |= _show(problem, link, dry_run)
    return status


def _show(problem: Problem, link: tuple[float, float] | None, dry_run: bool) -> int:
    model, padding, mask = problem.geometry, problem.padding, problem.mask
    words = [
        f"{model.name} ({model.heads}/{model.kv_heads} heads of {model.head_dim})",
        f"S = {padding.seq_len:,}", f"P = {padding.world_size}", f"B = {problem.batch}", problem.dtype,
        "causal" if mask.causal else "non-causal", padding.order,
        *([f"window {mask.window}"] if mask.window else []), *([problem.chip.name.upper()] if problem.chip else []),
    ]  # fmt: skip
    try:
        pick = predict(problem, "auto")
    except Unsupported as error:
        print(f"{', '.join(words)}\nNo strategy can run. {error}\n")
        return 1
    assert pick.plan
    head_ranks = pick.plan.head_ranks
    traced = spkit.dry_run(problem, "hybrid", head_ranks) if dry_run else None
    print(f"{', '.join(words)}\nPredicted, for one attention layer's forward pass:\n")
    print(text_table([*HEADER[:-1], *(["estimated time"] if link else []), HEADER[-1]], compare(problem, link)))
    call = f'strategy="hybrid", head_ranks={head_ranks}' if "hybrid" in pick.name else f'strategy="{pick.name}"'
    print(f"\nPick: {call}, the fewest bytes among plans within {WORK_SLACK_PERCENT}% of the best balance of work.")
    if traced:
        same = "as predicted on every rank" if traced == pick.bytes_by_rank else "which DIFFERS from the prediction"
        print(f"Traced on meta tensors: {sum(traced):,} bytes, {same}.")
    print()
    return int(traced not in (None, pick.bytes_by_rank))

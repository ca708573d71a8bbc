"""What one `check_module` did not try, in words."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import nn

from spkit.checks import never_tried
from spkit.checks.module_runs import ModuleRuns
from spkit.checks.pad_rows import gets_larger_pad_rows
from spkit.checks.reruns import Reruns
from spkit.checks.state import repeats, state_of, untied
from spkit.layout.mask import Mask
from spkit.layout.padding import Layout
from spkit.text.display import some_text


def gaps_of(runs: ModuleRuns, reruns: Reruns) -> Iterator[str]:
    under_test = runs.under_test
    yield from runs.runner.not_tried
    yield from _lengths(runs)
    if reruns.changed_settings:
        yield f"every length on new ranks, since a run changes {some_text(reruns.changed_settings)} for the next"
    yield from never_tried.OF_A_MODULE
    yield "eval mode" if all(each.training for each in under_test.module.modules()) else "training mode"
    if under_test.draws_inputs:
        yield from never_tried.OF_DRAWN_INPUTS
    yield from runs.structure.not_tried
    yield from under_test.changed_by_copying(min(runs.seen), runs.dtype)
    if runs.ranks > 1 and len({*runs.runner.ranks.run(hash, "a name")}) == 1:  # as it is among forks
        yield "ranks that order a set of names differently, as they do under torchrun"
    if tame := [name for name, x in runs.padded_inputs.items() if not gets_larger_pad_rows(x)]:
        yield (
            f"more than a few values in the pad rows of {some_text(tame)}, or any above the real ones, "
            "so a maximum that reads those rows may pass"
        )
    yield from _hidden_by_weights(runs.unsharded)
    if caches := _possible_caches(runs):
        yield f"lengths past a window, if {some_text(caches)} is a window's cache and not the shard that it was read as"
    if pooled := _pooled_outputs(runs):
        yield (
            f"a gradient from above that differs among the ranks for {some_text(pooled)}, as from a layer that "
            "uses it on a shard (here all got the same one, and it counts once)"
        )
    if under_test.backward and not under_test.sync and any(x.requires_grad for x in under_test.module.parameters()):
        yield (
            "a reduction of gradients after backward, since no sync was given "
            "(spkit itself sums those that are not split or DTensors, unless any part is under DDP)"
        )


def _lengths(runs: ModuleRuns) -> Iterator[str]:
    yield from runs.left_out
    if failed := [length for length in runs.wanted if length in runs.errors]:
        error, lengths = runs.errors[failed[-1]], ", ".join(map(str, failed))
        why = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        yield f"S = {lengths}, at which the unsharded module gives no answer (at {failed[-1]}: {why})"
    if excluded := [str(length) for length in runs.wanted if length not in runs.seen and length not in runs.errors]:
        yield f"S = {', '.join(excluded)}, which where excludes"
    ran = {length: runs.layout(length) for length, found in runs.results.items() if found.status != "unsupported"}
    if not ran:
        return
    unpadded = [length for length, layout in ran.items() if not layout.pad_len]
    if runs.ranks > 1 and len(unpadded) == len(ran):
        yield "lengths that need padding"
    if max(ran) not in unpadded:
        yield f"lengths above {max(unpadded)} that need no padding" if unpadded else "lengths that need no padding"
    if all(layout.shard_len % 64 for layout in ran.values()):
        yield "shards of a multiple of 64 tokens"
    if runs.mask and runs.ranks > 1 and not any(_splits_a_document(layout, runs.mask) for layout in ran.values()):
        yield "a row or document that lies on several ranks"


def _splits_a_document(layout: Layout, mask: Mask) -> bool:
    holders = layout.from_rank_order(torch.arange(layout.padded_len) // layout.shard_len)
    return any(len(holders[start:stop].unique()) > 1 for start, stop in pairwise(mask.bounds))


def _hidden_by_weights(module: nn.Module) -> Iterator[str]:
    """Where weights are alike, code may take one for another."""
    state = untied(state_of(module))
    weights = {part.name: x.detach().to_dense() for part, x in state.items() if x.is_floating_point()}
    if plain := [name for name, x in weights.items() if (x == 0).all() or (x == 1).all()]:
        yield f"other values than 0 or 1, which hide faults, in {some_text(plain)}"
    others = {name: x for name, x in weights.items() if name not in plain and x.numel() > 1}
    sums = {name: (x.shape, float(x.double().sum())) for name, x in others.items()}
    copies = Counter(sums.values())
    if alike := [name for name, x in others.items() if repeats(x) or copies[sums[name]] > 1]:
        yield f"unequal values in {some_text(alike)}, whose slices repeat or equal another's, and so hide a mix-up"


def _pooled_outputs(runs: ModuleRuns) -> list[str]:
    """Those with a gradient that are whole on each rank, and are no scalar."""
    if runs.under_test.cuts_itself or runs.ranks == 1:
        return []
    shapes, parts = runs.seen[max(runs.seen)].shapes, runs.structure.differentiable - runs.structure.with_tokens
    return [str(part) for part, shape in shapes.items() if part in parts and shape.numel() > 1]


def _possible_caches(runs: ModuleRuns) -> list[str]:
    """The outputs with tokens beside the first."""
    if runs.under_test.cuts_itself or runs.ranks == 1:
        return []
    shapes = runs.seen[max(runs.seen)].shapes
    return [str(part) for part in shapes if part.kind == "output" and part in runs.structure.with_tokens][1:]

"""Where in a module the sharded forward pass first parts from the unsharded one."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor

from spkit.checks.line_up import readings
from spkit.checks.sharded import Sharded
from spkit.checks.subject import converted
from spkit.checks.taps import Call, Recording, Tap
from spkit.lab.comparison import Comparison, Part
from spkit.lab.oracle import Convert, Results, expect, kernels_for
from spkit.meter.meter import Meter
from spkit.ops.groups import current_device
from spkit.ranks.devices import on_first_rank

_MASK_SIZED = 1e30  # a mask's "minus infinity" depends on the dtype, so it has no float64 answer


class Depths(NamedTuple):
    rows: list[dict[str, Any]]  # one for each submodule that ran, in the order in which they finished
    first_divergence: str | None
    faded: str | None = None  # the first difference that was gone, or within tolerance, further on


class _LinedUp(NamedTuple):
    comparison: Comparison
    how: str


def follow(sharded: Sharded, chip: AbstractContextManager[None]) -> Depths:
    """Every rank runs the module again with its submodules tapped, and the first compares."""
    with chip:
        sharded.set_up()
        with Meter() as meter:
            mine = Recording(sharded.forward, sharded.submodules, meter)
    return on_first_rank(lambda by_rank: _depths(sharded, by_rank), (mine.values, mine.bytes_sent), sharded.group)


def _depths(sharded: Sharded, by_rank: list[Any]) -> Depths:
    unsharded = _record(sharded, lambda x: x.to(current_device()))
    lined_up = _line_up(sharded, unsharded, [values for values, _ in by_rank])
    outputs: dict[Call, list[Comparison]] = defaultdict(list)
    for tap, found in lined_up.items():
        if tap.output is not None:
            outputs[tap.call].append(found.comparison)
    agreeing = {call for call, comparisons in outputs.items() if all(found.ok for found in comparisons)}
    # A difference that is gone by the end of a call around it was only a way of sharding that spkit does not know.
    harmless = {
        tap for tap, found in lined_up.items() if not found.comparison.ok and agreeing & {*unsharded.stacks[tap]}
    }

    def blamed(taps: set[Tap]) -> Iterator[str]:
        for tap, found in lined_up.items():
            if tap in taps and not found.comparison.ok:
                # A wrong input was made by the code of the module that passed it.
                yield tap.call.module if tap.output is not None else unsharded.stacks[tap][-2].module

    rows = []
    for name in dict.fromkeys(tap.call.module for tap in unsharded.values if tap.output is not None):
        own = {tap: found for tap, found in lined_up.items() if tap.call.module == name and tap.output is not None}
        row = {"name": name, "kind": "submodule", "bytes_sent": sum(sent[name] for _, sent in by_rank)}
        if judged := [found for tap, found in own.items() if tap not in harmless]:
            comparison, how = max(judged, key=lambda found: found.comparison.excess)
            rows.append(row | error_columns(comparison) | {"note": how if comparison.ok else ""})
        else:
            ran = any(name in sent for _, sent in by_rank)
            note = (
                "its output differs, or is laid out in a way that spkit does not know"
                if ran
                else "the ranks did not call it"
            )
            rows.append(row | {"status": "not lined up", "note": note})
    return Depths(rows, next(blamed(set(lined_up) - harmless), None), next(blamed(harmless), None))


def error_columns(found: Comparison) -> dict[str, Any]:
    return {
        "status": ("too noisy" if found.blunt else "agrees") if found.ok else "differs",
        "error": found.row_error,
        "tolerance": found.row_tolerance,
        "excess": found.excess,
    }


def _record(sharded: Sharded, convert: Convert) -> Recording:
    subject, module = sharded.subject, converted(sharded.unsharded, convert)
    inputs = [convert(x).clone() for x in sharded.inputs]
    recording = Recording(lambda: subject.call(module, inputs), dict(module.named_modules()), None)
    for tap, x in recording.values.items():
        if tap.call.module:  # what the root returns is arranged so already
            recording.values[tap] = subject.as_sharded(x)
    return recording


def _line_up(sharded: Sharded, unsharded: Recording, by_rank: list[dict[Tap, Tensor]]) -> dict[Tap, _LinedUp]:
    """For each tap that the ranks have too, the reading of theirs that comes nearest."""
    layout, dim = sharded.layout, sharded.subject.dim

    def by_row(x: Tensor) -> Tensor:
        if sharded.subject.has_tokens(x, layout.seq_len):
            return x.movedim(dim, 0)
        return x.movedim(x.shape.index(layout.seq_len), 0) if layout.seq_len in x.shape else x[None]

    def part(tap: Tap) -> Part:
        return Part(kind=str(tap), name=tap.call.module)  # each of its own kind, since their sizes have no common scale

    def solve(convert: Convert) -> Results:
        values = _record(sharded, convert).values
        return {part(tap): by_row(x) for tap, x in values.items() if x.numel() and x.double().abs().max() < _MASK_SIZED}

    expected, lined_up = expect(solve, sharded.dtype, current_device(), kernels=kernels_for(solve, layout)), {}
    for tap, like in unsharded.values.items():
        right = expected.get(part(tap))
        if right and right.values.shape == by_row(like).shape and all(tap in values for values in by_rank):
            options = [
                _LinedUp(
                    max((right.compare(by_row(x)) for x in wholes), key=lambda found: found.excess), ", ".join(words)
                )
                for words, wholes in readings([values[tap] for values in by_rank], like, layout)
            ]
            if options:
                nearest = min(options, key=lambda option: option.comparison.excess)
                lined_up[tap] = next((option for option in options if option.comparison.ok), nearest)
    return lined_up

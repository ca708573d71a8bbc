"""Where in a module the sharded forward pass first parts from the unsharded one.

Both passes are recorded at every submodule. Inside a sharded module nobody says whether a tensor is a shard, a slice of
the features, a partial sum or a copy. So every reading that the shapes allow is tried, and the values decide. This only
locates a fault: it passes nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from spkit.checks.sharded import Sharded, converted, plain_copy
from spkit.layout.padding import Layout
from spkit.meter.meter import Meter
from spkit.ops.groups import current_device
from spkit.oracle.comparison import Comparison, Part
from spkit.oracle.tolerance import Convert, Results, expect, kernels_for
from spkit.ranks.devices import on_first_rank

_MASK_SIZED = 1e30  # a mask's "minus infinity" depends on the dtype, so it has no float64 answer


_FEATURES = "a slice of the features"


class Invocation(NamedTuple):
    module: str
    nth: int  # a submodule may be called several times


class Tap(NamedTuple):
    call: Invocation
    output: int | None  # which of the call's tensors, or None for its first input


class Recording:
    """What goes into and comes out of each submodule in one forward pass.

    `values` are in the order in which they came about. The root is the submodule named "".
    """

    def __init__(self, forward: Callable[[], Any], submodules: Mapping[str, nn.Module], meter: Meter | None) -> None:
        self.values: dict[Tap, Tensor] = {}
        self.stacks: dict[Tap, tuple[Invocation, ...]] = {}  # the calls that were open, from the root to the tap's own
        self.bytes_sent: Counter[str] = Counter()
        self._meter = meter
        self._open: list[tuple[Invocation, int]] = []  # each with the bytes that had been sent when it began
        self._calls: Counter[str] = Counter()
        # Hooks would change a compiled graph, or never run.
        with ExitStack() as hooks, torch.no_grad(), torch.compiler.set_stance("force_eager"):
            for name, module in submodules.items():
                if name:  # outside the module's own hooks, which may gather its input or reduce its output
                    enter = partial(self._enter, name)
                    hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(lambda module, args, out: self._leave(out)))
            self._enter("", None, (), {})
            self._leave(forward())

    @property
    def _sent(self) -> int:
        return self._meter.bytes_sent if self._meter else 0

    def _enter(self, name: str, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = Invocation(name, self._calls[name])
        self._calls[name] += 1
        self._open.append((call, self._sent))
        # The activation, and not a list of positions: given wrong ones, it is the submodule's output that is wrong.
        if activations := [x for x in _floats((args, kwargs)) if x.ndim > 1]:
            self._keep(Tap(call, None), activations[0])

    def _leave(self, out: Any) -> None:
        call, sent_before = self._open[-1]
        for index, x in enumerate(_floats(out)):
            self._keep(Tap(call, index), x)
        self.bytes_sent[call.module] += self._sent - sent_before
        self._open.pop()

    def _keep(self, tap: Tap, x: Tensor) -> None:
        self.values[tap] = plain_copy(x)
        self.stacks[tap] = tuple(call for call, _ in self._open)


def _floats(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.is_floating_point()]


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
    outputs: dict[Invocation, list[Comparison]] = defaultdict(list)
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
    under_test, module = sharded.under_test, converted(sharded.unsharded, convert)
    inputs = [convert(x).clone() for x in sharded.inputs]
    recording = Recording(lambda: under_test.call(module, inputs), dict(module.named_modules()), None)
    for tap, x in recording.values.items():
        if tap.call.module:  # what the root returns is arranged so already
            recording.values[tap] = under_test.as_sharded(x)
    return recording


def _line_up(sharded: Sharded, unsharded: Recording, by_rank: list[dict[Tap, Tensor]]) -> dict[Tap, _LinedUp]:
    """For each tap that the ranks have too, the reading of theirs that comes nearest."""
    layout, dim = sharded.layout, sharded.under_test.dim

    def by_row(x: Tensor) -> Tensor:
        if sharded.under_test.has_tokens(x, layout.seq_len):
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


class Reading(NamedTuple):
    words: tuple[str, ...]
    wholes: list[Tensor]  # each must equal the unsharded tensor


def readings(pieces: list[Tensor], right: Tensor, layout: Layout) -> Iterator[Reading]:
    """`pieces` are by rank, and `right` is the unsharded tensor."""
    if any(piece.ndim != right.ndim for piece in pieces):
        return
    found = [Reading((), pieces)]
    for dim in range(right.ndim):
        found = [further for reading in found for further in _along(dim, reading, right, layout)]
    for words, wholes in found:
        if len(wholes) == 1:
            yield Reading(words, wholes)
        else:
            yield Reading((*words, "a copy on each rank"), wholes)
            # Copies that happen to be 1/P of the right value are no partial sums. But single numbers may round alike.
            if right.ndim == 0 or not all(x.equal(wholes[0]) for x in wholes):
                yield Reading((*words, "partial sums"), [torch.stack(wholes).double().sum(0)])
    for words, wholes in found:  # as a fused projection's are, when each rank takes its heads of q, k and v
        for dim in range(right.ndim):
            if words[-1:] == (_FEATURES,) and pieces[0].size(dim) != right.size(dim) != layout.seq_len:
                ranked = torch.empty_like(wholes[0]).scatter_(dim, right.argsort(dim), wholes[0].sort(dim).values)
                yield Reading((*words, "in another order"), [ranked])


def _along(dim: int, reading: Reading, right: Tensor, layout: Layout) -> Iterator[Reading]:
    """The ways of bringing one dimension to its unsharded size."""
    words, pieces = reading
    size, sizes = right.size(dim), {piece.size(dim) for piece in pieces}
    if sizes == {size}:
        yield reading
    if size == layout.seq_len and sizes == {layout.padded_len}:
        if layout.pad_len:
            yield Reading((*words, "all tokens, padded"), [piece.narrow(dim, 0, size) for piece in pieces])
        if layout.order != "contiguous":
            yield Reading((*words, "all tokens, in rank order"), [layout.from_rank_order(x, dim) for x in pieces])
    others = {piece.shape[:dim] + piece.shape[dim + 1 :] for piece in pieces}
    if len(pieces) > 1 and len(others) == 1:
        joined = torch.cat(pieces, dim)
        if size == layout.seq_len and sizes == {layout.shard_len}:
            yield Reading((*words, "a shard of the tokens"), [layout.from_rank_order(joined, dim)])
        if joined.size(dim) == size:
            yield Reading((*words, _FEATURES), [joined])

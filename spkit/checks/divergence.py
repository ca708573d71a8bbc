"""Where in a module the sharded pass first parts from the unsharded one, in forward or in backward.

Both passes are recorded at every submodule. Inside a sharded module nobody says whether a tensor is a shard, a slice of
the features, a partial sum or a copy. So every arrangement that the shapes allow is tried, and the values decide. This
only locates a fault: it passes nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from spkit.checks.arrangements import ON_OTHER_RANKS, PARTIAL_SUMS, REORDERED, TOKENS, arrangements
from spkit.checks.copies import converted
from spkit.checks.recording import Invocation, Recording, Tap
from spkit.checks.running import nodes_before
from spkit.checks.sharded import Sharded
from spkit.checks.shared_state import putting_back
from spkit.ops.groups import current_device
from spkit.oracle.comparison import Comparison, Expected, Part
from spkit.oracle.leaves import outputs_of
from spkit.oracle.runs import Convert, Results, kernels_for
from spkit.oracle.tolerance import SLACK, expect
from spkit.oracle.unwritten import MeterWithDirtyMemory
from spkit.ranks.devices import on_first_rank

_MOST_GROWTH = 1000  # of an error, from one layer to a later one


class Depths(NamedTuple):
    rows: list[dict[str, Any]]  # one for each submodule that ran, in the order in which they finished
    first_divergence: str | None
    faded: str | None = None  # the first difference that was gone, or within tolerance, further on
    first_nan: str | None = None  # the submodule that makes one on the ranks alone, if only in pad rows
    right_shards: dict[str, float] = {}  # noqa: RUF012  The error of each output that agrees as one, by its path


class _LinedUp(NamedTuple):
    comparison: Comparison
    how: tuple[str, ...]
    fills_pad_rows: bool = False  # with other values than 0, if it is a shard


class _Unsharded(NamedTuple):
    """Made on the first rank, and before `parallelize` is called, since that may patch a library."""

    recording: Recording
    expected: dict[str, Expected]

    @classmethod
    def of(cls, sharded: Sharded, of_backward: bool) -> "_Unsharded":
        recording = _record(sharded, lambda x: x.to(current_device()), of_backward, with_graph=not of_backward)
        return cls(recording, _expect_taps(sharded, of_backward))


def follow(sharded: Sharded, chip: AbstractContextManager[None]) -> Depths:
    """Every rank runs the module again with its submodules tapped, and the first compares."""
    right = _Unsharded.of(sharded, of_backward=False) if sharded.rank == 0 else None
    mine = _record_shards(sharded, chip, of_backward=False)
    return on_first_rank(partial(_depths, sharded, right), (mine.values, mine.bytes_sent), sharded.group)


def follow_backward(
    sharded: Sharded, chip: AbstractContextManager[None], inputs_agree: bool | None = None, owner: str | None = None
) -> str | None:
    """The submodule whose backward first goes wrong, if any does.

    `inputs_agree` is None where none has a gradient. `owner` has a parameter whose gradient pad rows may have spoilt.
    """
    right = _Unsharded.of(sharded, of_backward=True) if sharded.rank == 0 else None

    def locate(by_rank: list[dict[Tap, Tensor]]) -> str | None:
        assert right
        unsharded, expected = right
        # Where ranks average their gradients, those of activations may rightly be P times as large.
        scales = [1, sharded.layout.world_size] if sharded.averages or sharded.may_average else [1]
        options = [
            _line_up(sharded, unsharded, expected, [{tap: x / by for tap, x in taps.items()} for taps in by_rank])
            for by in scales
        ]
        lined_up = max(options, key=lambda taps: sum(found.comparison.ok for found in taps.values()))
        if (source := _source_of_leak(owner, lined_up, unsharded)) is not None:
            return source
        last_agrees = not lined_up or list(lined_up.values())[-1].comparison.ok
        if last_agrees if inputs_agree is None else inputs_agree:
            return None
        return next(_blamed(lined_up, unsharded, set(lined_up) - _harmless(lined_up, unsharded)), None)

    return on_first_rank(locate, _record_shards(sharded, chip, of_backward=True).values, sharded.group)


def _source_of_leak(owner: str | None, lined_up: dict[Tap, _LinedUp], unsharded: Recording) -> str | None:
    """Where the gradient that `owner` is given in pad rows began. One that a mask took out again is harmless."""
    source = None
    for tap, found in lined_up.items():
        if not found.comparison.ok:
            return None
        if found.how == (TOKENS,):
            source = (source or tap) if found.fills_pad_rows else None
        if source and tap.call.module == owner and not tap.is_result:
            return source.call.module if source.is_result else unsharded.around(source.call)
    return None


def _record_shards(sharded: Sharded, chip: AbstractContextManager[None], of_backward: bool) -> Recording:
    with chip:
        with MeterWithDirtyMemory():
            sharded.set_up()
        with MeterWithDirtyMemory() as meter:
            recording = Recording(sharded.module.submodules, of_backward, meter, fills_unreached=True)
            try:
                return recording.run(sharded.forward, sharded.backward, with_graph=sharded.under_test.backward)
            except Exception as error:
                recording.running.blame(error)
                raise


def _harmless(lined_up: dict[Tap, _LinedUp], unsharded: Recording) -> set[Tap]:
    """A difference that is gone further on was only a way of sharding that spkit does not know."""
    results: dict[Invocation, list[bool]] = defaultdict(list)
    for tap, found in lined_up.items():
        if tap.is_result:
            results[tap.call].append(found.comparison.ok)
    agreeing = {call for call, are_ok in results.items() if all(are_ok)}
    differing = {tap for tap, found in lined_up.items() if not found.comparison.ok}
    within_a_right_call = {tap for tap in differing if agreeing & {*unsharded.stacks[tap.call]}}
    # A small fault may fade too, and show again later.
    gross = {tap for tap in differing if lined_up[tap].comparison.row_error > 0.1}
    telling = [tap for tap, found in lined_up.items() if found.comparison.ok and not found.comparison.why_unjudged]
    if unsharded.of_backward:
        return within_a_right_call | (gross & unsharded.ending_in(telling, differing - within_a_right_call))
    wrong_outputs = {tap for tap in differing if tap.is_result and not tap.call.module}
    beside_the_fault = differing - wrong_outputs - unsharded.feeding(wrong_outputs) if wrong_outputs else set()
    # Two outputs of one call may be views of one tensor, and the graph does not tell them apart.
    spoilt = {(tap.call, unsharded.nodes[tap]) for tap in differing if tap.is_result}
    telling = [tap for tap in telling if (tap.call, unsharded.nodes[tap]) not in spoilt]
    gone = unsharded.feeding(set(lined_up) - differing) - unsharded.feeding(wrong_outputs, avoiding=telling)
    return within_a_right_call | ((gross | beside_the_fault) & gone)


def _blamed(lined_up: dict[Tap, _LinedUp], unsharded: Recording, taps: set[Tap]) -> Iterator[str]:
    worst = max((lined_up[tap].comparison.row_error for tap in taps), default=0)

    def agrees(tap: Tap) -> bool:
        """Or is just past its tolerance, and far too slight to explain the worst difference."""
        found = lined_up[tap].comparison
        return found.ok or (found.excess <= SLACK and found.row_error < worst / _MOST_GROWTH)

    for tap in lined_up:
        if tap in taps and not agrees(tap):
            # What a submodule is given was made by its caller, which is to blame unless that is known to be right.
            given = Tap(tap.call, False, 0)
            is_given_right = agrees(given) if given in lined_up else given not in unsharded.values
            is_its_own = tap.is_result and is_given_right
            yield tap.call.module if is_its_own else unsharded.around(tap.call)


def _depths(sharded: Sharded, right: _Unsharded | None, by_rank: list[Any]) -> Depths:
    assert right
    unsharded, expected = right
    lined_up = _line_up(sharded, unsharded, expected, [values for values, _ in by_rank])
    harmless, rows = _harmless(lined_up, unsharded), []
    for name in dict.fromkeys(tap.call.module for tap in unsharded.values if tap.is_result):
        own = {tap: found for tap, found in lined_up.items() if tap.call.module == name and tap.is_result}
        row = {"name": name, "kind": "submodule", "bytes_sent": sum(sent[name] for _, sent in by_rank)}
        if judged := [found for tap, found in own.items() if tap not in harmless]:
            comparison, how, _ = max(judged, key=lambda found: found.comparison.excess)
            how += ("but another of its outputs is not lined up",) if len(judged) < len(own) else ()
            rows.append(row | error_columns(comparison) | {"note": ", ".join(how)})
        elif any(name in sent for _, sent in by_rank):
            note = "its output differs, or is laid out in a way that spkit does not know"
            rows.append(row | {"status": "not lined up", "note": note})
        else:
            rows.append(row | {"status": "not lined up", "note": "the ranks did not call it, or it is TorchScript"})
    first = next(_blamed(lined_up, unsharded, set(lined_up) - harmless), None)
    # A layer that is called once for each tile or token gets other tokens on the ranks, in calls of the same number.
    uneven = {call.module for call in _calls(unsharded.values) ^ _calls(by_rank[0][0])}
    faded = next(_blamed(lined_up, unsharded, {tap for tap in harmless if tap.call.module not in uneven}), None)
    nans = (tap for values, _ in by_rank for tap, x in values.items() if str(tap) in expected and x.isnan().any())
    first_nan = next((tap.call.module if tap.is_result else unsharded.around(tap.call) for tap in nans), None)
    outputs = {tap: found for tap, found in lined_up.items() if tap.is_result and not tap.call.module}
    shards = {str(tap.key): found.comparison for tap, found in outputs.items() if found.how == (TOKENS,)}
    right_shards = {path: found.row_error for path, found in shards.items() if found.ok}
    return Depths(rows, first, faded, first_nan, right_shards)


def _calls(values: dict[Tap, Tensor]) -> set[Invocation]:
    return {tap.call for tap in values}


def error_columns(found: Comparison) -> dict[str, Any]:
    return {
        "status": ("too noisy" if found.blunt else "agrees") if found.ok else "differs",
        "error": found.row_error,
        "tolerance": found.row_tolerance,
        "excess": found.excess,
    }


def _record(sharded: Sharded, convert: Convert, of_backward: bool, with_graph: bool = False) -> Recording:
    under_test, module = sharded.under_test, converted(sharded.unsharded, convert)
    inputs = under_test.leaves_of(sharded.arguments, convert)
    with putting_back(under_test.module):
        recording = Recording(dict(module.named_modules()), of_backward).run(
            lambda: under_test.call(module, sharded.arguments, inputs),
            lambda out: sharded.structure.run_backward(outputs_of(out), convert),
            with_graph or under_test.backward,  # code may take another path without one
        )
    for tap, x in recording.values.items():
        if tap.call.module:  # what the root returns is arranged so already
            recording.values[tap] = under_test.as_sharded(x)
    return recording


def _by_row(sharded: Sharded, x: Tensor) -> Tensor:
    seq_len = sharded.layout.seq_len
    if sharded.under_test.has_tokens(x.shape, seq_len):
        return x.movedim(sharded.under_test.dim, 0)
    return x.movedim(x.shape.index(seq_len), 0) if seq_len in x.shape else x[None]


def _expect_taps(sharded: Sharded, of_backward: bool) -> dict[str, Expected]:
    def solve(convert: Convert) -> Results:
        values = _record(sharded, convert, of_backward).values
        return {Part("submodule", str(tap)): _by_row(sharded, x) for tap, x in values.items() if not x.isnan().any()}

    expected = expect(
        solve, sharded.dtype, current_device(), kernels=kernels_for(solve, sharded.layout), is_unknown=True
    )
    return {part.name: right for part, right in expected.items()}


def _line_up(
    sharded: Sharded, unsharded: Recording, expected: dict[str, Expected], by_rank: list[dict[Tap, Tensor]]
) -> dict[Tap, _LinedUp]:
    """For each tap that the ranks have too, the arrangement of theirs that comes nearest."""
    lined_up: dict[Tap, _LinedUp] = {}
    counterparts: dict[Invocation, Invocation] = {}  # the ranks may call one submodule in another order
    unmatched: set[str] = set()  # submodules that were given something else in every call
    unequal: set[Any] = set()  # the nodes that get a gradient which differs among the ranks
    is_shared_equally = False  # a repeated step was, so the gradient of any whole tensor before it may be too
    for tap, like in unsharded.values.items():
        right, theirs = expected.get(str(tap)), tap._replace(call=counterparts.get(tap.call, tap.call))
        if not right or not like.numel() or not all(theirs in values for values in by_rank):
            continue
        if unsharded.of_backward and not all(values[theirs].equal(by_rank[0][theirs]) for values in by_rank):
            unequal |= {unsharded.nodes[tap], *nodes_before([unsharded.nodes[tap]], unequal)}
        # By every rank on the way here, as a loss on gathered logits is.
        is_repeated = unsharded.of_backward and unsharded.nodes[tap] not in unequal
        nearest = partial(_nearest, sharded, right, like, by_rank, is_repeated or is_shared_equally)
        found = nearest(theirs)
        is_first_given = not tap.is_result and tap.call not in counterparts
        if found and not found.comparison.ok and is_first_given and tap.call.module not in unmatched:
            if agreeing := _first_agreeing(_in_other_calls(tap, by_rank, set(counterparts.values())), nearest):
                theirs, found = agreeing
            else:
                unmatched.add(tap.call.module)
        counterparts[tap.call] = theirs.call
        if found:
            lined_up[tap] = found
            is_shared_equally |= is_repeated and PARTIAL_SUMS in found.how
    return lined_up


def _first_agreeing(taps: Iterator[Tap], nearest: Callable[[Tap], _LinedUp | None]) -> tuple[Tap, _LinedUp] | None:
    for tap in taps:
        if (found := nearest(tap)) and found.comparison.ok:
            return tap, found
    return None


def _in_other_calls(tap: Tap, by_rank: list[dict[Tap, Tensor]], taken: set[Invocation]) -> Iterator[Tap]:
    for other in by_rank[0]:
        is_its_like = other.call.module == tap.call.module and other._replace(call=tap.call) == tap
        if is_its_like and other.call not in taken and all(other in values for values in by_rank):
            yield other


def _nearest(
    sharded: Sharded, right: Expected, like: Tensor, by_rank: list[dict[Tap, Tensor]], is_repeated: bool, tap: Tap
) -> _LinedUp | None:
    pieces, options = [values[tap] for values in by_rank], []
    for words, wholes in arrangements(pieces, like, sharded.layout, is_repeated):
        worst = max((right.compare(_by_row(sharded, x)) for x in wholes), key=lambda found: found.excess)
        fills_pad_rows = words == (TOKENS,) and _count_nonzero(pieces) > _count_nonzero(wholes)
        options.append(_LinedUp(worst, words, fills_pad_rows))
    # A rank that holds another's slice has the right numbers too, in another order.
    misplaced = [each.how for each in options if ON_OTHER_RANKS in each.how and each.comparison.ok]
    is_in_rank_order = any(name.rpartition(".")[0] == tap.call.module for name in sharded.under_test.split)
    unfit = {ON_OTHER_RANKS, REORDERED} if misplaced or is_in_rank_order else {ON_OTHER_RANKS}
    options = [each for each in options if unfit.isdisjoint(each.how)]
    if passing := [each for each in options if each.comparison.ok]:
        return passing[0]
    if not options:
        return None
    nearest = min((each.comparison for each in options), key=lambda found: found.excess)
    return _LinedUp(nearest, misplaced[0] if misplaced else ())


def _count_nonzero(tensors: list[Tensor]) -> int:
    return sum(int(x.count_nonzero()) for x in tensors)

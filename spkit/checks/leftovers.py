"""What `parallelize` leaves in a rank's process, such as a patch to a library.

The right answers are computed on the first rank, so a patch from an earlier run would become part of them. And one
that wraps a function would wrap it again at each run.
"""

import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from math import isclose
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from spkit.meter.collective import Collective, find_origin
from spkit.meter.watch import Watch
from spkit.oracle.comparison import Part, in_float64
from spkit.oracle.runs import Results
from spkit.ranks.blame import RankError
from spkit.ranks.parcel import Parcel
from spkit.ranks.ranks import Ranks

_ALIKE = 1e-5  # as a share of a result's size. Even a float64 copy may compute some steps in float32.
_DIFFERS_ON_NEW_RANKS = "the module as it runs here, since even unsharded it gives other results on the ranks"
_SET_UP_BEFORE = (
    "the module with what was set up on the ranks before the check, which spkit dropped since it changes the unsharded "
    "results (set it up in parallelize)"
)


class Communicates(Exception):
    pass


class Alone(Watch):
    """Raises in place of a collective, which the other ranks would never join."""

    def around(self, collective: Collective) -> NoReturn:
        origin = find_origin()
        raise Communicates(f"{origin.file}:{origin.line}")


class _Digest(NamedTuple):
    size: float
    projection: float  # on a fixed random direction


_Digests = dict[Part, _Digest]


@dataclass
class _Probe:
    solve: Callable[[], Results]  # the unsharded results at one length
    here: _Digests

    @cached_property
    def parcel(self) -> Parcel:
        return Parcel(self.solve)


class Leftovers:
    """`reference(length)` gives the function for the unsharded results. The ranks are fit for use while that gives
    there what it gives here, and no function of any library has been replaced since the check began.

    It is tried at `usual_length` and at `next_length`, since a setting may act only on long sequences.
    """

    def __init__(self, ranks: Ranks, reference: Callable[[int], Callable[[], Results]], usual_length: int) -> None:
        self.ranks, self._reference = ranks, reference
        self.usual_length = self.next_length = usual_length
        self._by_length = {usual_length: self._probe(usual_length)}
        self._has_begun = False
        self.always_restarts = False  # where runs leave something that only the sharded module reads
        self.not_judged: set[str] = set()

    def _probe(self, length: int) -> _Probe:
        solve = self._reference(length)
        return _Probe(solve, _digests(solve()))

    def _probes(self) -> list[_Probe]:
        if self.next_length not in self._by_length:
            with suppress(Exception):  # the run itself will say why
                self._by_length[self.next_length] = self._probe(self.next_length)
        return [probe for length, probe in self._by_length.items() if length in (self.usual_length, self.next_length)]

    def clear(self) -> None:
        """Gives the ranks new processes, if they need them."""
        if self.always_restarts:
            self.ranks.restart()
        probes, is_from_before = self._probes(), not self._has_begun
        if _all_agree(self._on_the_ranks(probes), probes):
            return
        self.ranks.restart()
        found = self._on_the_ranks(probes)
        if isinstance(found, Communicates):
            raise ValueError(
                f"On the ranks, the unsharded module communicates, at {found}. Its results are the right answers, "
                "so it must run alone even where torch.distributed is initialised. Let parallelize turn that on."
            )
        if not _all_agree(found, probes):
            self.not_judged.add(_DIFFERS_ON_NEW_RANKS)
        elif is_from_before:
            self.not_judged.add(_SET_UP_BEFORE)

    def _on_the_ranks(self, probes: list[_Probe]) -> list[_Digests] | Exception | None:
        has_begun, self._has_begun = self._has_begun, True
        try:
            return self.ranks.run(_on_the_first, [probe.parcel for probe in probes], has_begun)[0]
        except RankError as error:
            return error


def _on_the_first(parcels: list[Parcel], has_begun: bool) -> list[_Digests] | Communicates | None:
    solvers = [parcel.open().value for parcel in parcels]  # on every rank, since that imports modules
    if dist.get_rank() or (has_begun and any(_was_patched(now, before) for now, before in _namespaces)):
        return None
    try:
        with Alone():
            results = [solve() for solve in solvers]
    except Communicates as error:
        return error
    if not (has_begun and _namespaces):
        _namespaces[:] = [(namespace, dict(namespace)) for namespace in _of_modules_and_classes()]
    return list(map(_digests, results))


_namespaces: list[tuple[Mapping[str, Any], dict[str, Any]]] = []  # on the first rank, each with a copy


def _of_modules_and_classes() -> Iterator[Mapping[str, Any]]:
    classes: dict[int, type] = {}
    for module in list(sys.modules.values()):
        yield (namespace := getattr(module, "__dict__", {}))
        classes |= {id(value): value for value in list(namespace.values()) if issubclass(type(value), type)}
    yield from map(vars, classes.values())


def _was_patched(now: Mapping[str, Any], before: dict[str, Any]) -> bool:
    """By anyone but torch, which patches itself when it first compiles, and spkit's meter."""
    if all(map(operator.is_, now.values(), before.values())):
        return False
    replaced = [new for name, new in now.items() if new is not before.get(name, new) and callable(before[name])]
    return any(_author(new) not in ("torch", "spkit") for new in replaced)


def _author(function: Any) -> str:
    if isinstance(function, FunctionType) and function.__code__.co_filename.startswith("<eval_with_key>"):
        return "torch"  # whose fx writes a forward anew whenever it loads a graph
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]


def _digests(results: Results) -> _Digests:
    digests = {}
    for part, x in results.items():
        x = in_float64(x).nan_to_num(0, 0, 0).asinh()  # so that a mask's huge entries do not hide the rest
        direction = torch.randn(x.shape, dtype=x.dtype, generator=torch.Generator().manual_seed(0))
        digests[part] = _Digest(float(x.norm()), float((x * direction).sum()))
    return digests


def _all_agree(found: list[_Digests] | Exception | None, probes: list[_Probe]) -> bool:
    return isinstance(found, list) and all(_are_alike(each, probe.here) for each, probe in zip(found, probes))


def _are_alike(found: _Digests, right: _Digests) -> bool:
    if found.keys() != right.keys():
        return False
    # A result that should be 0 is all rounding, so it is measured against the largest.
    are_close = partial(isclose, abs_tol=_ALIKE * max(each.size for each in right.values()))
    return all(are_close(found[part].projection, right[part].projection) for part in right)

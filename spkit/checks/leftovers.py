"""What `parallelize` leaves in a rank's process, such as a patch to a library.

The right answers are computed on the first rank, so a patch from an earlier run would become part of them.
"""

from collections.abc import Callable
from functools import partial
from math import isclose
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist

from spkit.meter.collective import Collective, find_origin
from spkit.meter.watch import Watch
from spkit.oracle.comparison import Part, in_float64
from spkit.oracle.tolerance import Results
from spkit.ranks.blame import RankError
from spkit.ranks.ranks import Ranks

_ALIKE = 1e-5  # as a share of a result's size. Even a float64 copy may compute some steps in float32.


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


class Leftovers:
    """`solve` gives the unsharded results. The ranks are fit for use while it gives there what it gives here."""

    def __init__(self, ranks: Ranks, solve: Callable[[], Results]) -> None:
        self.ranks, self.solve = ranks, solve
        self.here = _digests(solve())
        self.were_found = False
        self.new_ranks_differ = False

    def clear(self) -> None:
        """Gives the ranks new processes, if they need them."""
        if _are_alike(self._on_the_ranks(), self.here):
            return
        self.were_found = True
        self.ranks.restart()
        found = self._on_the_ranks()
        if isinstance(found, Communicates):
            raise ValueError(
                f"On the ranks, the unsharded module communicates, at {found}. Its results are the right answers, so "
                "it must run alone even where torch.distributed is initialised. Let parallelize turn that on."
            )
        self.new_ranks_differ |= not _are_alike(found, self.here)

    def _on_the_ranks(self) -> dict[Part, _Digest] | Exception:
        try:
            return self.ranks.run(_on_the_first, self.solve)[0]
        except RankError as error:
            return error


def _on_the_first(solve: Callable[[], Results]) -> dict[Part, _Digest] | Communicates:
    if dist.get_rank():
        return {}
    try:
        with Alone():
            results = solve()
    except Communicates as error:
        return error
    return _digests(results)


def _digests(results: Results) -> dict[Part, _Digest]:
    digests = {}
    for part, x in results.items():
        x = in_float64(x).nan_to_num(0, 0, 0).asinh()  # so that a mask's huge entries do not hide the rest
        direction = torch.randn(x.shape, dtype=x.dtype, generator=torch.Generator().manual_seed(0))
        digests[part] = _Digest(float(x.norm()), float((x * direction).sum()))
    return digests


def _are_alike(found: dict[Part, _Digest] | Exception, right: dict[Part, _Digest]) -> bool:
    if isinstance(found, Exception) or found.keys() != right.keys():
        return False
    # A result that should be 0 is all rounding, so it is measured against the largest.
    are_close = partial(isclose, abs_tol=_ALIKE * max(each.size for each in right.values()))
    return all(are_close(found[part].projection, right[part].projection) for part in right)

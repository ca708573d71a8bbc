"""The unsharded runs whose error sets the tolerance: the same computation, made to round in other ways."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from spkit.layout.padding import Layout
from spkit.meter.internals import OperatorMode
from spkit.oracle.comparison import Part, in_float64
from spkit.oracle.leaves import is_same

_SHORT_SHARD = 8  # rows
_ROUND = 1 / 8  # its multiples are the same number in any dtype, and their sums are exact
_NEAR, _FAR = 2**-40, 2**-34  # well above float64's epsilon, while their squares are well below

Convert = Callable[[Tensor], Tensor]
Results = dict[Part, Tensor]
Solve = Callable[[Convert], Results]  # the unsharded computation, which passes each input and weight through `Convert`


def holds_whole_numbers(x: Tensor) -> bool:
    """As a mask or a list of positions does, even in floats."""
    return not x.is_complex() and (not x.is_floating_point() or x.equal(x.round()))


@dataclass(frozen=True)
class Runs:
    dtype: torch.dtype
    device: torch.device
    keeps_round_numbers: bool  # which code may test for: a mask, a sentinel such as -1, or a threshold such as 0.5
    least_step: float = 0  # of a nudge, as a share of the value
    spared: tuple[Tensor, ...] = ()  # inputs that are never moved

    def sparing_what_is_refused(self, solve: Solve, measure: Callable[["Runs"], object]) -> "Runs":
        """Code may reject a moved input: a count that is no longer whole, or a probability just above 1."""
        given: list[Tensor] = []

        def note(x: Tensor) -> Tensor:
            given.append(x)
            return x.to(self.device)

        def refused(moved: list[Tensor]) -> list[Tensor]:
            ids, half = set(map(id, moved)), len(moved) // 2
            try:
                measure(replace(self, spared=tuple(x for x in given if id(x) not in ids)))
            except Exception:
                return refused(moved[:half]) + refused(moved[half:]) if half else moved
            return []

        solve(note)
        measure(replace(self, spared=tuple(given)))  # an error that no move causes is the caller's
        return replace(self, spared=tuple(refused(given)))

    def _moved(self, x: Tensor, factor: Callable[[Tensor], Tensor | float]) -> Tensor:
        """Times that factor, where it may move."""
        if not x.is_floating_point() or any(is_same(x, other) for other in self.spared):
            return x
        wide = in_float64(x)
        moved = wide * factor(x)
        return (moved.where(wide % _ROUND != 0, wide) if self.keeps_round_numbers else moved).to(x)

    def nudged(self, solve: Solve, draw: int) -> Solve:
        """The same computation with each input moved by a few of its last bits, so that everything rounds anew."""

        def factor(x: Tensor) -> Tensor:
            chance = torch.rand(x.shape, generator=torch.Generator().manual_seed(draw), dtype=torch.float64)
            return 1 - 4 * max(torch.finfo(x.dtype).eps, self.least_step) * chance

        return (lambda convert: solve(lambda x: convert(self._moved(x, factor)))) if draw else solve

    def in_dtype(self, solve: Solve) -> Iterator[tuple[Part, Tensor]]:
        """In float64 a plain run would round just as the reference does, and show no error.

        So there the inputs are scaled a little, which makes the run round anew. A second run, scaled further, measures
        the scaling's own effect, which is taken off.
        """
        if self.dtype != torch.float64:
            yield from solve(lambda x: x.to(self.device)).items()
            return

        def scaled(by: float) -> Results:
            return solve(lambda x: self._moved(x, lambda _: 1 + by).to(self.device))

        near, far = scaled(_NEAR), scaled(_FAR)
        for part in near:
            if part in far and far[part].shape == near[part].shape and near[part].dtype != torch.bool:
                effect = (far[part] - near[part]).where(far[part] != near[part], 0)  # an infinite mask has none
                yield part, near[part] - effect * _NEAR / (_FAR - _NEAR)


def kernels_for(solve: Solve, layout: Layout) -> list[Solve]:
    """`solve` and, where shards are short, the same with its matmuls cut as many ways as there are ranks.

    BLAS multiplies a few rows by a simpler kernel, whose sums of 4,096 terms were seen to round ten times worse.
    """

    def in_pieces(convert: Convert) -> Results:
        with _MatmulsInPieces(layout.world_size):
            return solve(convert)

    return [solve, in_pieces] if layout.shard_len <= _SHORT_SHARD else [solve]


class _MatmulsInPieces(OperatorMode):
    def __init__(self, pieces: int) -> None:
        super().__init__()
        self.pieces = pieces

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(x, Tensor) and x.layout != torch.strided for x in args):  # which cannot be cut
            return func(*args, **kwargs)
        if func is torch.ops.aten.mm.default:
            return torch.cat([func(rows, args[1]) for rows in args[0].chunk(self.pieces)])
        if func is torch.ops.aten.addmm.default and args[0].ndim == 1:
            return torch.cat([func(args[0], rows, args[2], **kwargs) for rows in args[1].chunk(self.pieces)])
        return func(*args, **kwargs)

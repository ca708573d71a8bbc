"""A module's backward pass, from the same gradients from above on the ranks as unsharded."""

from collections.abc import Callable, Collection, Mapping
from zlib import crc32

import torch
from torch import Tensor, nn

from spkit.oracle.comparison import Part
from spkit.oracle.leaves import is_same


def upstream(part: Part, shape: torch.Size, dtype: torch.dtype, draw: int = 0) -> Tensor:
    """The whole gradient from above for an output. It fills the dtype's bits, so that a narrower buffer shows."""
    if shape.numel() == 1 and not dtype.is_complex:  # not 1, which would hide a backward that ignores it
        odd = torch.randint(32, 57, shape, generator=_seeded_by(part.name)) | 1  # a round number is never nudged
        return (odd / 64).to(dtype)
    chance = _seeded_by(f"{part}, draw {draw}")  # a small seed would repeat the inputs
    drawn_in = torch.float32 if dtype.itemsize == 2 else dtype  # `wide` would answer otherwise under `InFloat64`
    return torch.randn(shape, generator=chance, dtype=drawn_in).to(dtype)


def is_in_the_graph(x: Tensor) -> bool:
    """A backward from any other leaf trains nothing, even if that requires a gradient."""
    return x.grad_fn is not None or isinstance(x, nn.Parameter)


def run_backward(
    outputs: Mapping[Part, Tensor], parts: Collection[Part], from_above: Callable[[Part, Tensor], Tensor]
) -> bool:
    """Whether it wrote to a gradient from above."""
    roots = {part: x for part, x in outputs.items() if part in parts and x.requires_grad}
    grads = [from_above(part, x).to(x.device, x.dtype) for part, x in roots.items()]
    before = [x.clone() for x in grads]  # a kernel's write leaves no trace in a tensor's version
    if roots:
        torch.autograd.backward(list(roots.values()), grads)
    return not all(map(is_same, grads, before))


def _seeded_by(words: str) -> torch.Generator:
    return torch.Generator().manual_seed(crc32(words.encode()))

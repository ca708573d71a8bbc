"""A chip's limits, imposed on ranks that do not have them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

from spkit.ascend.refusals import find_refusal
from spkit.ascend.stand_ins import shims
from spkit.layout.chips import Chip, find_chip
from spkit.layout.errors import UnsupportedCollective
from spkit.meter.collective import Collective
from spkit.meter.origin import find_origin
from spkit.meter.watch import Watch
from spkit.ops.groups import assume


@contextmanager
def emulate(chip: str | Path | Chip) -> Iterator[Chip]:
    """Within the block, tensors count as that chip's, and a collective that it lacks raises UnsupportedCollective.

    This emulates what is allowed, not speed or arithmetic. `chip` is a name, or a file from `spkit doctor --save`.
    """
    chip = find_chip(chip)
    with assume(chip, on_cpu=True), _Refuse(chip):
        yield chip


@contextmanager
def on_chip(chip: Chip | None, emulated: bool) -> Iterator[None]:
    """Ranks as they would be on that chip: with its limits, and on a 310P with the shims."""
    with ExitStack() as stack:
        if chip:
            stack.enter_context(emulate(chip) if emulated else assume(chip))
        if chip and chip.name == "310p":
            stack.enter_context(shims())
        yield


class _Refuse(Watch):
    def __init__(self, chip: Chip) -> None:
        super().__init__()
        self.chip = chip

    def around(self, collective: Collective) -> AbstractContextManager[None]:
        if refusal := find_refusal(self.chip, collective, find_origin()):
            raise UnsupportedCollective(f"{refusal.reason} {refusal.way_out}")
        return nullcontext()

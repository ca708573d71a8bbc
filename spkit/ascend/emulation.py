"""A chip's limits, imposed on ranks that do not have them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from spkit.ascend.stand_ins import shims
from spkit.layout.chips import Chip, find_chip
from spkit.layout.errors import UnsupportedCollective
from spkit.meter.watch import Collective, Watch
from spkit.ops.transport import assume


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

    def before(self, collective: Collective) -> None:
        if reason := next(filter(None, self._refusals(collective)), None):
            raise UnsupportedCollective(reason)

    def _refusals(self, collective: Collective) -> Iterator[str | None]:
        inputs, outputs = collective.inputs, collective.outputs
        kind = "send" if collective.kind == "recv" else collective.kind
        if kind == "all_gather" and "output_tensors" in collective.arguments:
            sizes = {x.numel() for x in outputs}
            if len(sizes) > 1:  # torch_npu falls back on broadcasts where a piece is empty
                kind = "gather" if 0 in sizes else "all_gather_uneven"
        for x in inputs + outputs:
            yield self.chip.refusal(kind, x.dtype, collective.group.size(), collective.op)
        if not all(x.is_contiguous() for x in inputs):
            yield f"HCCL's {collective.kind} takes contiguous tensors only. Call .contiguous() first."
        if kind == "all_to_all" and {x.data_ptr() for x in inputs} & {x.data_ptr() for x in outputs} - {0}:
            yield "HCCL's all_to_all cannot write over its input. Give it a separate output."

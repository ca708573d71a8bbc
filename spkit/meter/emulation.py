"""A chip's limits, imposed on ranks that do not have them: which calls it would refuse, and the way out of each."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from torch.distributed import c10d_logger
from torch.distributed import distributed_c10d as c10d

from spkit.ascend.shims_310p import are_installed, shims
from spkit.errors import UnsupportedCollective
from spkit.layout.chips import Chip, Entry, Lack, dtype_name, find_chip, has_shim
from spkit.meter.collective import Collective, Origin, find_origin
from spkit.meter.watch import Watch
from spkit.ops.groups import assume

_BY_SHIMS = {
    "covered": "The shims cover such a call: make it within `with spkit.ascend.shims():`.",
    "bypassed": "Such a call bypasses the shims, as functional collectives and names imported earlier do. "
    "Write it as dist.broadcast or dist.all_reduce, within `with spkit.ascend.shims():`.",
}
_FOR_DDP = (
    "DDP makes such calls from C++, so they bypass the shims. It makes none with init_sync=False, "
    "broadcast_buffers=False and find_unused_parameters=True. Give every rank the same weights yourself."
)
_FOR_DTENSOR = (
    "DTensor is sending out one rank's weights, and that bypasses the shims. "
    "Give every rank the same weights yourself, and pass src_data_rank=None."
)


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

    def sparse(self, collective: Collective) -> None:
        raise UnsupportedCollective(f"HCCL's {collective.kind} takes dense tensors only. Call .to_dense() first.")


class Refusal(NamedTuple):
    reason: str
    way_out: str
    shims: str = ""  # for a kind of call that has a shim, whether this one is "covered" or "bypassed"


def find_refusal(chip: Chip, collective: Collective, origin: Origin) -> Refusal | None:
    inputs, outputs, kind = collective.inputs, collective.outputs, _kind_in_table(collective)
    for dtype in dict.fromkeys(dtype_name(x.dtype) for x in inputs + outputs):
        if lack := chip.lack(kind, dtype, collective.group.size(), collective.op):
            if (collective.kind, kind) == ("all_gather", "broadcast"):
                return Refusal(f"An all_gather with an empty piece broadcasts. {lack.reason}", "Pad the pieces.")
            return _with_way_out(lack, (kind, dtype, collective.op), origin)
    if not all(x.is_contiguous() for x in inputs):
        return Refusal(f"HCCL's {collective.kind} takes contiguous tensors only.", "Call .contiguous() first.")
    if kind == "all_to_all" and {x.data_ptr() for x in inputs} & {x.data_ptr() for x in outputs} - {0}:
        return Refusal("HCCL's all_to_all cannot write over its input.", "Give it a separate output.")
    return None


def _kind_in_table(collective: Collective) -> str:
    if collective.kind == "all_gather" and len(sizes := set(collective.pieces("output"))) > 1:
        return "broadcast" if 0 in sizes else "all_gather_uneven"  # torch_npu's way where a piece is empty
    return "send" if collective.kind == "recv" else collective.kind


def _with_way_out(lack: Lack, entry: Entry, origin: Origin) -> Refusal:
    modules = {function.globals.get("__name__") for function in origin.through}
    shims = ""
    if has_shim(*entry):
        shims = "covered" if _would_meet_shim(entry[0], origin) else "bypassed"
    if "torch.distributed.tensor._collective_utils" in modules and entry[0] in ("scatter", "broadcast"):
        return Refusal(lack.reason, _FOR_DTENSOR, shims)
    if "torch.nn.parallel.distributed" in modules and shims == "bypassed":
        return Refusal(lack.reason, _FOR_DDP, shims)
    return Refusal(lack.reason, _BY_SHIMS.get(shims, lack.way_out), shims)


def _would_meet_shim(name: str, origin: Origin) -> bool:
    """Whether the call came by the function of that name, looked up in torch.distributed as it was called."""
    if are_installed():  # and yet it has come this far
        return False
    outward = dropwhile(lambda function: (function.file, function.name) != (c10d.__file__, name), origin.through)
    callers = [function for function in list(outward)[1:] if function.file != c10d_logger.__file__]  # a decorator
    if not callers:
        return False
    has_own_name = any(value is getattr(c10d, name) for value in list(callers[0].globals.values()))
    return callers[0].file == c10d.__file__ or not has_own_name

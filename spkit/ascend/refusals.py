"""Whether a chip would refuse a call that a rank is about to make, and what its author can do."""

from typing import NamedTuple

from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import distributed as ddp

from spkit.ascend import stand_ins
from spkit.layout.chips import Chip, dtype_name, has_shim
from spkit.meter.collective import Collective
from spkit.meter.origin import Origin

_COVERED = "The shims cover this call: run it within `with spkit.ascend.shims():`."
_BYPASSED = (
    "This call bypasses the shims, which replace only the names dist.broadcast and dist.all_reduce. "
    "Call those within `with spkit.ascend.shims():`, and not a functional collective or a name imported before."
)
_BYPASSED_BY_DDP = (
    "DDP makes this call from C++, so it bypasses the shims. It makes none with init_sync=False, "
    "broadcast_buffers=False and find_unused_parameters=True. Then broadcast the weights yourself, with the shims."
)


class Refusal(NamedTuple):
    reason: str
    way_out: str
    shims: str = ""  # for a kind of call that has a shim, whether this one is "covered" or "bypassed"


def find_refusal(chip: Chip, collective: Collective, origin: Origin) -> Refusal | None:
    inputs, outputs, kind = collective.inputs, collective.outputs, _kind_in_table(collective)
    for dtype in dict.fromkeys(dtype_name(x.dtype) for x in inputs + outputs):
        if lack := chip.lack(kind, dtype, collective.group.size(), collective.op):
            if has_shim(kind, dtype, collective.op):
                return _by_shims(lack.reason, kind, origin)
            return Refusal(*lack)
    if not all(x.is_contiguous() for x in inputs):
        return Refusal(f"HCCL's {collective.kind} takes contiguous tensors only.", "Call .contiguous() first.")
    if kind == "all_to_all" and {x.data_ptr() for x in inputs} & {x.data_ptr() for x in outputs} - {0}:
        return Refusal("HCCL's all_to_all cannot write over its input.", "Give it a separate output.")
    return None


def _kind_in_table(collective: Collective) -> str:
    if collective.kind == "all_gather" and len(sizes := set(collective.pieces("output"))) > 1:
        return "gather" if 0 in sizes else "all_gather_uneven"  # torch_npu broadcasts where a piece is empty
    return "send" if collective.kind == "recv" else collective.kind


def _by_shims(reason: str, kind: str, origin: Origin) -> Refusal:
    """A call that gets this far with the shims on has gone round them. With them off, its stack tells."""
    functions = {(code.co_filename, code.co_name) for code in origin.through}
    if (c10d.__file__, kind) in functions and not stand_ins.are_installed():
        return Refusal(reason, _COVERED, "covered")
    from_ddp = any(file == ddp.__file__ for file, _ in functions)
    return Refusal(reason, _BYPASSED_BY_DDP if from_ddp else _BYPASSED, "bypassed")

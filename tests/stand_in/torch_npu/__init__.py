"""A stand-in for torch_npu, for tests only: a device "npu" in CPU memory, and an HCCL made of gloo.

STAND_IN_CHIP picks the chip. Its fused attention is that of spkit.cpu_kernels. It shares no other code and no table
with spkit, and says nothing of a real chip's speed. It is there so that the code paths of an NPU run at all. Of a
chip's arithmetic it has one fact: a 310P multiplies float32 matrices in fp16.
"""


def _autoload():  # torch asks for this as it is imported, which may be from the lines below
    pass


from types import SimpleNamespace  # noqa: E402

from torch_npu import hccl, npu  # noqa: E402, F401
from torch_npu.attention import npu_fusion_attention, npu_fusion_attention_grad  # noqa: E402, F401

_C = SimpleNamespace(_distributed_c10d=SimpleNamespace(ProcessGroupHCCL=hccl.ProcessGroupHCCL))

"""The fused attention of the A2 and A3: spkit's substitute for it, on this device's memory."""

from importlib import import_module

from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_npu import npu
from torch_npu.device import is_npu, on_device, on_host


def _from_npu(x):
    assert is_npu(x), "The fused attention takes only tensors on the NPU."
    return on_host(x)


def _on_npu(name):
    def call(*args, **kwargs):
        assert npu.CHIP != "310p", "The 310P has no fused attention."
        substitute = import_module("spkit.cpu_kernels.torch_npu")  # not earlier: torch loads this file as it starts
        args, kwargs = tree_map_only(Tensor, _from_npu, (args, kwargs))
        return tree_map_only(Tensor, on_device, getattr(substitute, name)(*args, **kwargs))

    return call


npu_fusion_attention, npu_fusion_attention_grad = _on_npu("npu_fusion_attention"), _on_npu("npu_fusion_attention_grad")

"""Lets the libraries be imported without their heavy dependencies. It acts only on those that are on `sys.path`.

Two patches change what runs: `Tensor.view` in `_mindspeed`, and `_fusion_attention_v2`. All else only skips an
`__init__`, or supplies a name for an import.
"""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType

import torch


def prepare() -> None:
    if find_spec("swift"):
        _skip_init("swift")
        _skip_init("swift.sequence_parallel")
    if find_spec("ring_flash_attn"):
        _skip_init("ring_flash_attn")  # which imports private names from an older transformers
    if find_spec("mindspeed"):
        _mindspeed()
    if find_spec("yunchang") and find_spec("torch_npu"):
        vars(import_module("torch_npu")).setdefault("npu_fusion_attention_v2", _fusion_attention_v2)


def _mindspeed() -> None:
    _skip_init("mindspeed")
    # Without Megatron's command line, every option that the ring asks for has its default.
    unused = dict.fromkeys(["get_nccl_options", "get_context_parallel_global_ranks"])
    _skip_init("mindspeed.core.context_parallel", get_args=lambda: None, **unused)
    builders = ["FusionAttentionV2OpBuilder", "RingAttentionUpdateOpBuilder", "AdaptiveCpOpBuilder"]
    _stub("mindspeed.op_builder", **dict.fromkeys(builders, object))
    _stub("mindspeed.utils", batch_index=None)
    _stub("scipy.sparse.linalg", eigsh=None)

    # This changes behaviour: `view` copies a tensor that is not contiguous, where torch would raise. The wrapper is
    # MindSpeed's own. It applies it at start-up, and its TND ring does not run without it.
    basics = import_module("mindspeed.core.megatron_basic.requirements_basic")
    torch.Tensor.view = basics.ensure_contiguous_wrapper(torch.Tensor.view)


def _fusion_attention_v2(*args, pre_tokens, next_tokens, **options):
    """yunchang calls this kernel, which has no substitute. It gets the older one, with two names spelt its way."""
    older = import_module("torch_npu").npu_fusion_attention
    return older(*args, pre_tockens=pre_tokens, next_tockens=next_tokens, **options)


def _skip_init(package: str, **names: object) -> None:
    """Its files can be imported as usual, and its `__init__` never runs."""
    sys.modules[package] = module_from_spec(find_spec(package))
    vars(sys.modules[package]).update(names)


def _stub(module: str, **names: object) -> None:
    sys.modules[module] = ModuleType(module)
    vars(sys.modules[module]).update(names)

"""Puts the substitutes into this process for good, each only where the real thing is missing. Only ranks call this."""

import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.metadata import Distribution, DistributionFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from spkit.cpu_kernels import all_gather, aten, flash_attn, torch_npu

_MODULES = {"flash_attn": flash_attn, "flash_attn.flash_attn_interface": flash_attn, "torch_npu": torch_npu}

supplied: list[str] = []
_libraries: list[torch.library.Library] = []  # whose kernels last as long as they do


def supply() -> list[str]:
    """Returns the names of what it supplied."""
    supplied.extend(name for name in ("flash_attn", "torch_npu") if name not in sys.modules and not find_spec(name))
    sys.meta_path.append(_Finder())  # last, so that a real package comes first even if its path is added later
    if "torch_npu" in supplied:
        vars(torch)["npu"] = torch_npu.npu

    if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{aten.OPERATOR}", "CPU"):
        _libraries.append(library := torch.library.Library("aten", "IMPL"))
        library.impl(aten.OPERATOR, aten.forward, "CPU")
        library.impl(f"{aten.OPERATOR}_backward", aten.backward, "CPU")
        supplied.append("aten flash attention")

    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    library.impl("allgather_", all_gather.all_gather, all_gather.DISPATCH_KEY, with_keyset=True)
    supplied.append("uneven all_gather")

    if not torch.accelerator.is_available():  # with a card, torch itself relies on these two
        vars(torch.cuda)["current_device"] = lambda: torch.device("cpu")
        vars(torch.accelerator)["device_count"] = lambda: 1
        supplied.append("device queries")
    return supplied


class _Finder(DistributionFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_within_a_real_package = bool(path)
        if name not in _MODULES or name.partition(".")[0] not in supplied or is_within_a_real_package:
            return None
        file = str(_MODULES[name].__file__)
        spec = ModuleSpec(name, SourceFileLoader(name, file), origin=file, is_package="." not in name)
        spec.has_location = True
        return spec

    def find_distributions(self, context: Any = None) -> Iterator[Distribution]:
        """torch_npu has none. diffusers would take it for an NPU, and send its norms there too."""
        if "flash_attn" in supplied and getattr(context, "name", None) in (None, "flash_attn", "flash-attn"):
            yield _FlashAttnMetadata()


class _FlashAttnMetadata(Distribution):
    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: flash_attn\nVersion: {flash_attn.__version__}\n"
        return {"METADATA": metadata, "top_level.txt": "flash_attn\n"}.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / path

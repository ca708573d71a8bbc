"""What `parallelize` made of the module: where its submodules and weights now are, and what wraps them."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from spkit.oracle.comparison import Part


class Parallelized:
    """`parallelize` may change the copy, wrap it, or build another module, with or without the copy's parts."""

    def __init__(self, copy: nn.Module, parallelize: Callable[[nn.Module], Any]) -> None:
        self._wrappers: list[nn.Module] = []  # that were given a submodule while the code under test ran
        self._before, names = dict(copy.named_modules()), _names_in(copy)
        with self.noting_wrappers():
            self.call = parallelize(copy)
        if not callable(self.call):
            raise ValueError(f"parallelize must return the module that takes shards, not {self.call!r}.")
        self.root = self.call if isinstance(self.call, nn.Module) else copy
        self._in_use = set(self.root.modules())  # now, since a step may put other submodules in their place
        base = copy
        if copy not in self._in_use:
            base = max(self.root.modules(), key=lambda each: len(names & _names_in(each)))
        self.submodules = _counterparts(self._before, base)

    def noting_wrappers(self) -> RemovableHandle:
        """DDP may sit in a closure, or be made at the first call, as `replicate` makes it."""
        return register_module_module_registration_hook(lambda parent, *_: self._wrappers.append(parent))

    def held(self, parts: Iterable[Part]) -> dict[Part, Tensor]:
        """Its parameters or buffers that have these parts' names."""
        held = {}
        for part in parts:
            owner, _, attribute = part.name.rpartition(".")
            holders = [each for each in (self.submodules.get(owner), self._before.get(owner)) if each in self._in_use]
            stored = [_stored(module, attribute) for module in holders]
            if found := [x for x in stored if isinstance(x, Tensor) and not x.is_meta]:
                held[part] = found[0]
        return held

    @property
    def under_ddp(self) -> bool:
        return any(isinstance(module, DistributedDataParallel) for module in self._wrappers)

    @property
    def is_fsdp(self) -> bool:
        """Which gathers its parameters, and so changes them."""
        return self.is_fsdp1 or any(hasattr(module, "set_requires_gradient_sync") for module in self._in_use)

    @property
    def is_fsdp1(self) -> bool:
        return any(hasattr(module, "summon_full_params") for module in self._wrappers)


def _stored(module: nn.Module, name: str) -> Any:
    """Under a parametrization, the tensor that is trained."""
    if nn.utils.parametrize.is_parametrized(module, name):
        return getattr(module.get_submodule(f"parametrizations.{name}"), "original", None)
    return getattr(module, name, None)


def _counterparts(before: dict[str, nn.Module], root: nn.Module) -> dict[str, nn.Module]:
    """Of each submodule: a new one in its place, or else itself under any name, as when a rank renumbers experts."""
    found, originals = {"": root}, set(before.values())
    for name in filter(None, before):
        parent, _, key = name.rpartition(".")
        in_its_place = dict(found[parent]._modules.items()).get(key)  # TorchScript's is no dict
        found[name] = before[name] if in_its_place is None or in_its_place in originals else in_its_place
    return found


def _names_in(module: nn.Module) -> set[str]:
    return {name for name, _ in chain(module.named_modules(), module.named_parameters())}

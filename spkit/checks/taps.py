"""Recording what goes into and comes out of each submodule in one forward pass."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from spkit.checks.sharded import plain_copy
from spkit.meter.meter import Meter


class Call(NamedTuple):
    module: str
    nth: int  # a submodule may be called several times


class Tap(NamedTuple):
    call: Call
    output: int | None  # which of the call's tensors, or None for its first input


class Recording:
    """`values` are in the order in which they came about. The root is the submodule named ""."""

    def __init__(self, forward: Callable[[], Any], submodules: Mapping[str, nn.Module], meter: Meter | None) -> None:
        self.values: dict[Tap, Tensor] = {}
        self.stacks: dict[Tap, tuple[Call, ...]] = {}  # the calls that were open, from the root to the tap's own
        self.bytes_sent: Counter[str] = Counter()
        self._meter = meter
        self._open: list[tuple[Call, int]] = []  # each with the bytes that had been sent when it began
        self._calls: Counter[str] = Counter()
        # Hooks would change a compiled graph, or never run.
        with ExitStack() as hooks, torch.no_grad(), torch.compiler.set_stance("force_eager"):
            for name, module in submodules.items():
                if name:  # outside the module's own hooks, which may gather its input or reduce its output
                    enter = partial(self._enter, name)
                    hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(lambda module, args, out: self._leave(out)))
            self._enter("", None, (), {})
            self._leave(forward())

    @property
    def _sent(self) -> int:
        return self._meter.bytes_sent if self._meter else 0

    def _enter(self, name: str, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = Call(name, self._calls[name])
        self._calls[name] += 1
        self._open.append((call, self._sent))
        # The activation, and not a list of positions: given wrong ones, it is the submodule's output that is wrong.
        if activations := [x for x in _floats((args, kwargs)) if x.ndim > 1]:
            self._keep(Tap(call, None), activations[0])

    def _leave(self, out: Any) -> None:
        call, sent_before = self._open[-1]
        for index, x in enumerate(_floats(out)):
            self._keep(Tap(call, index), x)
        self.bytes_sent[call.module] += self._sent - sent_before
        self._open.pop()

    def _keep(self, tap: Tap, x: Tensor) -> None:
        self.values[tap] = plain_copy(x)
        self.stacks[tap] = tuple(call for call, _ in self._open)


def _floats(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.is_floating_point()]

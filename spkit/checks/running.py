"""Which submodule's own code is running, in forward or in backward, so that a crash can name it."""

from collections.abc import Iterable
from functools import partial
from traceback import walk_tb
from typing import Any

import torch
from torch import Tensor


class Running:
    """The root is the submodule named ""."""

    def __init__(self) -> None:
        self._name, self._is_in_backward = "", False
        self._turns: list[tuple[int, str]] = []  # autograd's number for its next node, whenever the name changed

    def turn_to(self, name: str) -> None:
        self._name = name
        self._turns.append((torch.autograd._get_sequence_nr(), name))

    def _return_to(self, name: str, *gradients: Any) -> None:
        self._name = name

    def follow_backward(self, outputs: Iterable[Tensor]) -> None:
        """While a node runs in backward, so does the submodule whose forward made it. Tensors' hooks run in between."""
        self._is_in_backward = True
        nodes = nodes_before([x.grad_fn for x in outputs], set())
        steps = sorted((node for node in nodes if node.next_functions), key=lambda node: -node._sequence_nr())
        makers = [self._maker_of(node) for node in steps]
        for node, maker, next_maker in zip(steps, makers, [*makers[1:], ""]):
            node.register_prehook(partial(self._return_to, maker))
            node.register_hook(partial(self._return_to, maker if maker == next_maker else ""))
        for leaf in nodes.difference(steps):  # where DDP reduces a whole bucket
            leaf.register_prehook(partial(self._return_to, ""))

    def _maker_of(self, node: Any) -> str:
        return next((name for first, name in reversed(self._turns) if first <= node._sequence_nr()), "")

    def blame(self, error: BaseException) -> None:
        """An exception takes the name of the innermost submodule to the driver."""
        modules = {frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__)}
        # A checkpoint recomputes for whichever step first needs it.
        is_recomputing = self._is_in_backward and "torch.utils.checkpoint" in modules
        vars(error).setdefault("spkit_details", "" if is_recomputing else self._name)


def nodes_before(last: list[Any], known: set[Any]) -> set[Any]:
    """These of autograd's nodes and all that they were computed from, as far as the `known` ones."""
    found, to_visit = set(), list(last)
    while to_visit:
        if (node := to_visit.pop()) is not None and node not in found and node not in known:
            found.add(node)
            to_visit += [earlier for earlier, _ in node.next_functions]
    return found

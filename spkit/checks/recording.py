"""What goes into and comes out of each submodule: in forward, or as gradients in backward."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from spkit.checks.running import Running, nodes_before
from spkit.checks.state import plain_copy
from spkit.meter.meter import Meter
from spkit.oracle.comparison import as_real
from spkit.oracle.leaves import has_values, leaves


class Invocation(NamedTuple):
    module: str
    nth: int  # a submodule may be called several times


class Tap(NamedTuple):
    call: Invocation
    is_result: bool  # an output in forward, or an input's gradient in backward. Otherwise it is given to the call.
    key: int | str  # which of the call's tensors


class Recording:
    """`values` are in the order in which they came about. The root is the submodule named "".

    With `fills_unreached`, a tensor in the graph that backward never comes to has a gradient of 0, as before a cut.
    """

    def __init__(
        self,
        submodules: Mapping[str, nn.Module],
        of_backward: bool,
        meter: Meter | None = None,
        fills_unreached: bool = False,
    ) -> None:
        self.values: dict[Tap, Tensor] = {}
        self.stacks: dict[Invocation, tuple[Invocation, ...]] = {}  # the calls around each, from the root to itself
        self.nodes: dict[Tap, Any] = {}  # of autograd's graph, where one is built
        self.bytes_sent: Counter[str] = Counter()
        self.running = Running()
        self._submodules, self.of_backward, self._meter = submodules, of_backward, meter
        self._open: list[tuple[Invocation, int]] = []  # each with the bytes that had been sent when it began
        self._calls: Counter[str] = Counter()
        self._fills_unreached = fills_unreached
        self._zeros: dict[Tap, Tensor] = {}

    def run(self, forward: Callable[[], Any], backward: Callable[[Any], Any], with_graph: bool = False) -> "Recording":
        # Hooks would change a compiled graph, or never run.
        with torch.set_grad_enabled(self.of_backward or with_graph), torch.compiler.set_stance("force_eager"):
            with self._hooked():
                self._enter("", None, (), {})
                out = self._leave(forward())
            if self.of_backward:
                self.values.clear()  # forward may have differentiated something itself
                self.running.follow_backward(_floats(out).values())
                backward(out)
                self.values = self._zeros | self.values
        return self

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in self._submodules.items():
                if name and not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    # Outside the module's own hooks, which may gather its input or reduce its output.
                    enter = partial(self._enter, name)
                    hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(self._returns_or_raises, always_call=True))
            yield

    @property
    def _sent(self) -> int:
        return self._meter.bytes_sent if self._meter else 0

    def _enter(self, name: str, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = Invocation(name, self._calls[name])
        self._calls[name] += 1
        self._open.append((call, self._sent))
        self.stacks[call] = tuple(call for call, _ in self._open)
        self.running.turn_to(name)
        if self.of_backward:
            args, kwargs = _apart((args, kwargs), lambda x: x.view_as(x))
            for index, x in enumerate(_floats((args, kwargs)).values()):
                if x.requires_grad:
                    self._keep_gradient(Tap(call, True, index), x)
        else:  # the activations, and not a list of positions: given wrong ones, it is the output that is wrong
            for index, x in enumerate(x for x in _floats((args, kwargs)).values() if x.ndim > 1):
                self._keep(Tap(call, False, index), x)
        return args, kwargs

    def _returns_or_raises(self, module: object, args: object, out: Any) -> Any:
        if error := sys.exc_info()[1]:  # which a module further out may catch
            self.running.blame(error)
        return self._leave(out)

    def _leave(self, out: Any) -> Any:
        call, sent_before = self._open.pop()
        self.bytes_sent[call.module] += self._sent - sent_before
        if self.of_backward:  # no view, whose hook a later write such as an in-place ReLU's would cut out of the graph
            out = _apart(out, Tensor.clone)
        for path, x in _floats(out).items():
            if not self.of_backward:
                self._keep(Tap(call, True, path), x)
            elif x.requires_grad and call.module:
                self._keep_gradient(Tap(call, False, path), x)
        self.running.turn_to(self.around(call))
        return out

    def _keep(self, tap: Tap, x: Tensor) -> None:
        # A write to a view, as `h += x` is to a Linear's output, cuts the view's own node out of the graph.
        base = x._base if tap.is_result and x._base is not None else x
        self.values[tap], self.nodes[tap] = as_real(plain_copy(x)), base.grad_fn

    def _keep_gradient(self, tap: Tap, x: Tensor) -> None:
        def keep(gradient: Tensor | None) -> None:
            if gradient is not None:
                self.values[tap] = as_real(plain_copy(gradient))

        self.nodes[tap] = x.grad_fn
        x.register_hook(keep)
        if self._fills_unreached and torch.is_grad_enabled():
            self._zeros[tap] = as_real(plain_copy(x)).zero_()

    def feeding(self, taps: Collection[Tap], avoiding: Collection[Tap] = ()) -> set[Tap]:
        """In forward, the earlier ones from which autograd computed any of these, by a way `avoiding` those others."""
        ends = {self.nodes[tap] for tap in avoiding}
        reached, found = set(ends), set()
        for tap, its_node in reversed(self.nodes.items()):
            if its_node in reached and its_node not in ends:
                found.add(tap)
            if tap in taps:
                reached |= nodes_before([its_node], reached)
        return found

    def ending_in(self, agreeing: Collection[Tap], differing: Collection[Tap]) -> set[Tap]:
        """In backward, those of `differing` that flow only into `agreeing` ones, at once or by way of each other."""
        ends = {self.nodes[tap] for tap in agreeing}
        found: set[Tap] = set()
        lasting: set[Any] = set()  # the nodes of the others
        for tap in (tap for tap in reversed(self.values) if tap in differing):
            reached = nodes_before([self.nodes[tap]], ends)
            meets_an_end = any(earlier in ends for node in reached for earlier, _ in node.next_functions)
            if meets_an_end and reached.isdisjoint(lasting):
                found.add(tap)
            else:
                lasting.add(self.nodes[tap])
        return found

    def around(self, call: Invocation) -> str:
        """The submodule that made the call."""
        return self.stacks[call][-2].module if call.module else ""


def _floats(tree: Any) -> dict[str, Tensor]:
    return {path: x for path, x in leaves(tree) if isinstance(x, Tensor) and _can_be_tapped(x)}


def _can_be_tapped(x: Tensor) -> bool:
    is_under_torch_func = torch._C._functorch.is_functorch_wrapped_tensor(x)  # and so cannot be copied out
    return (x.is_floating_point() or x.is_complex()) and not (x.is_nested or is_under_torch_func) and has_values(x)


def _apart(tree: Any, twin: Callable[[Tensor], Tensor]) -> Any:
    """A twin's gradient is what comes by this one call, and not by the tensor's other uses."""
    return tree_map_only(Tensor, lambda x: twin(x) if x.requires_grad and not x.is_nested else x, tree)

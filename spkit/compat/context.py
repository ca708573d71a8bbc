"""The per-step state that upstream reads from globals."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spkit.errors import whole
from spkit.layout.padding import Padding
from spkit.ops.groups import Group, rank_and_size


@dataclass(frozen=True)
class ForwardContext:
    group: Group = None
    # The token count, as an empty tensor's length: torch.compile makes a global integer a constant, and would
    # compile again for every count, but it lets a tensor's size vary.
    tokens: Tensor | None = None
    flashcomm_v1_enabled: bool = False
    attn_metadata: Any = None
    device_communicator: Any = None

    @property
    def num_tokens(self) -> int | None:
        return None if self.tokens is None else self.tokens.size(0)

    @property
    def padding(self) -> Padding | None:
        return None if self.tokens is None else Padding(self.tokens.size(0), rank_and_size(self.group)[1])


_current = ForwardContext()  # a plain global, since torch.compile cannot read a ContextVar


def current() -> ForwardContext:
    return _current


@contextmanager
def forward_context(
    *,
    group: Group = None,
    num_tokens: int | None = None,
    flashcomm_v1_enabled: bool = False,
    attn_metadata: Any = None,
    device_communicator: Any = None,
) -> Iterator[ForwardContext]:
    """The group and step that `spkit.compat` works on. An inner context replaces the whole of an outer one."""
    global _current
    if flashcomm_v1_enabled and num_tokens is None:
        raise ValueError("FlashComm needs num_tokens, since the pad size follows from it. Pass the step's token count.")
    tokens = None if num_tokens is None else torch.empty(whole("num_tokens", num_tokens), 0, device="cpu")
    outer = _current
    _current = ForwardContext(group, tokens, bool(flashcomm_v1_enabled), attn_metadata, device_communicator)
    try:
        yield _current
    finally:
        _current = outer

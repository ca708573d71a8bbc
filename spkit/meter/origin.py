"""Where in the user's own code a collective comes from."""

import os
import site
import sys
import sysconfig
import threading
from traceback import walk_stack
from typing import Any, NamedTuple

import torch

import spkit

_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "scripts")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    *(package.__path__[0] + os.sep for package in (spkit, torch)),
    "<frozen ",
    "<eval_with_key>",  # a graph that torch has traced
)
_BACKWARD = (torch.autograd.backward.__code__, torch.autograd.grad.__code__)


class Function(NamedTuple):
    file: str
    name: str
    globals: dict[str, Any]


class Origin(NamedTuple):
    file: str  # empty where no code of the user's is on the stack
    line: int
    phase: str  # forward or backward
    through: list[Function]  # from the collective out to that line's own


def is_installed(file: str) -> bool:
    """As opposed to the user's own."""
    return file.startswith(_INSTALLED)


def find_origin() -> Origin:
    """A device's backward thread and a backend's callbacks act for the main thread, so its stack continues theirs."""
    stack = list(walk_stack(sys._getframe(1)))  # with this frame in it, the list would be a cycle that holds tensors
    if threading.current_thread() is not (main := threading.main_thread()):
        stack += walk_stack(sys._current_frames()[main.ident or 0])
    phase = "backward" if any(frame.f_code is code for frame, _ in stack for code in _BACKWARD) else "forward"
    through = []
    for frame, line in stack:
        through.append(Function(frame.f_code.co_filename, frame.f_code.co_name, frame.f_globals))
        if not is_installed(frame.f_code.co_filename):
            return Origin(frame.f_code.co_filename, line, phase, through)
    return Origin("", 0, phase, through)

"""Where in the user's own code a collective comes from."""

import os
import site
import sys
import sysconfig
import threading
from itertools import takewhile
from traceback import walk_stack
from types import CodeType
from typing import NamedTuple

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


class Origin(NamedTuple):
    file: str  # empty where no code of the user's is on the stack
    line: int
    phase: str  # forward or backward
    through: tuple[CodeType, ...]  # the libraries' functions between the collective and that line, innermost first


def is_installed(file: str) -> bool:
    """As opposed to the user's own."""
    return file.startswith(_INSTALLED)


def find_origin() -> Origin:
    """A device's backward thread and a backend's callbacks act for the main thread, so its stack continues theirs."""
    stack = list(walk_stack(sys._getframe()))
    if threading.current_thread() is not (main := threading.main_thread()):
        stack += walk_stack(sys._current_frames()[main.ident or 0])
    codes = [frame.f_code for frame, _ in stack]
    through = tuple(takewhile(lambda code: is_installed(code.co_filename), codes))
    phase = "backward" if any(code is entry for code in codes for entry in _BACKWARD) else "forward"
    if len(through) == len(stack):
        return Origin("", 0, phase, through)
    frame, line = stack[len(through)]
    return Origin(frame.f_code.co_filename, line, phase, through)

"""The main thread's stack, as another thread reads it."""

import gc
import sys
import threading
from traceback import walk_stack
from types import FrameType

_one_reader = threading.Lock()


def main_threads_stack() -> list[tuple[FrameType, int]]:
    """Each frame and its line, the innermost first.

    Python 3.11 may collect garbage while it steps to a frame. If a finalizer then lets the main thread return from
    that frame, Python reads freed memory. So the collector waits.
    """
    with _one_reader:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return list(walk_stack(sys._current_frames()[threading.main_thread().ident or 0]))
        finally:
            if was_enabled:
                gc.enable()

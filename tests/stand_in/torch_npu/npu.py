"""`torch.npu`"""

import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

CHIP = os.environ["STAND_IN_CHIP"]
_NAME, _SOC_VERSION = {"310p": ("Ascend310P3", 202), "a2": ("Ascend910B3", 223), "950": ("Ascend950PR", 260)}[CHIP]

card = None
cann = 9  # the release, which decides how a batch of sends goes. A test sets it.
jit_compile = CHIP == "310p"
queue_has_ended = False  # as after an asynchronous error. A test sets it.


def set_device(index):
    global card
    card = index


def set_compile_mode(jit_compile=False):
    globals()["jit_compile"] = jit_compile


def current_device():
    return 0  # torch gives a device written in Python one index, so each process sees its card as the first


def device_count():
    return 8


def get_device_name(index=None):
    return _NAME


def get_device_properties(index=None):
    return SimpleNamespace(total_memory=(21 if CHIP == "310p" else 61) * 2**30)


def get_soc_version():
    return _SOC_VERSION


def get_amp_supported_dtype():
    return [torch.float16] if CHIP == "310p" else [torch.float16, torch.bfloat16]


def device(index):
    return nullcontext()


def _true():
    return True


def _nothing(*args):
    return None


is_available = is_initialized = _true
synchronize = reset_peak_memory_stats = max_memory_allocated = _is_in_bad_fork = _nothing
manual_seed = manual_seed_all = _nothing  # the random numbers are the CPU's
get_rng_state, set_rng_state = (lambda *args: torch.get_rng_state()), _nothing

_setup_privateuseone_for_python_backend("npu", sys.modules[__name__])

"""The stated limits, and the errors and argument checks that every layer shares."""

import difflib
import operator
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

# Each limit is well above real use, and is there to turn a slip of the finger into a quick error.
MAX_SEQ_LEN = 2**24
MAX_WORLD_SIZE = 2**14
MAX_LOCAL_RANKS = 64
MAX_TRACED_RANKS = 1024
MAX_POINTS = 2000  # in a sweep, for each method
MAX_HEADS = 4096
MAX_LAYERS = 1024
MAX_PLANNED_CARDS = 1024  # for a whole model, where each plan's traffic is worked out between all pairs of them


class Unsupported(ValueError):
    """A well-formed request that this strategy, chip or model cannot serve. Sweeps record it and go on."""


class UnsupportedCollective(Unsupported, RuntimeError):
    """A collective that the chip cannot run."""


def whole(name: str, value: Any, least: int = 1) -> int:
    """`value` as an integer of at least `least`. torch.compile's symbolic integers stay symbolic."""
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return value if isinstance(value, int) or type(value).__name__ == "SymInt" else operator.index(value)


def seconds(name: str, value: Any) -> float:
    if not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"{name} must be a number of seconds above 0, not {value!r}.")
    return value


def suggestion(word: object, known: Collection[str], cutoff: float = 0.6) -> str:
    close = difflib.get_close_matches(str(word), known, n=1, cutoff=cutoff)
    return f" Did you mean {close[0]!r}?" if close else ""


def one_of(name: str, value: Any, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise ValueError(f"{name} must be one of {', '.join(known)}, not {value!r}.{suggestion(value, known)}")
    return value


@contextmanager
def explaining_missing_cann() -> Iterator[None]:
    """Where torch-npu is installed and CANN is not, `import torch` itself fails. Say why, and what to do."""
    try:
        yield
    except RuntimeError as error:
        if "backend extension: torch_npu" not in str(error):
            raise
        raise ImportError(missing_cann(error)) from None


def missing_cann(cause: BaseException) -> str:
    while deeper := cause.__cause__ or cause.__context__:
        cause = deeper
    return (
        f"torch-npu is installed but could not load ({cause}). That usually means that CANN is missing or not on the "
        "library path. Run `source /usr/local/Ascend/ascend-toolkit/set_env.sh` (or your CANN's) before starting "
        'Python or Jupyter. To work on the CPU instead, set TORCH_DEVICE_BACKEND_AUTOLOAD=0 and pass device="cpu", '
        "or run `pip uninstall torch-npu`."
    )

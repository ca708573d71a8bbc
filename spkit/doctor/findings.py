"""The doctor's file: a chip as it was probed, and the timings from which the planner makes its estimates."""

import json
from bisect import bisect_left
from dataclasses import asdict, dataclass, field
from math import inf
from pathlib import Path

from spkit.errors import one_of
from spkit.layout.chips import DOCTOR_FORMAT, Chip

TIMED = ("all_gather", "all_to_all", "all_reduce")
LINKS = ("within", "between")  # servers


@dataclass(frozen=True)
class Curve:
    """One collective's time against its size, with every rank of the cluster busy in a group of the same kind."""

    collective: str
    link: str  # "within": a group is one server's ranks. "between": it has one rank of each server.
    ranks: int  # in a group
    bytes_sent: tuple[int, ...]  # by one rank to the others, rising
    seconds: tuple[float, ...]

    def __post_init__(self) -> None:
        one_of("collective", self.collective, TIMED)
        one_of("link", self.link, LINKS)
        is_rising = list(self.bytes_sent) == sorted(set(self.bytes_sent))
        is_positive = all(0 < value < inf for value in (*self.bytes_sent, *self.seconds))
        if not (is_rising and is_positive and len(self.bytes_sent) == len(self.seconds) > 0):
            raise ValueError(f"{self.collective} needs rising sizes, and a time above 0 for each")

    @property
    def latency_s(self) -> float:
        return self.seconds[0]

    @property
    def bandwidth_gb_s(self) -> float:
        """Of one rank, at the largest size."""
        return self.bytes_sent[-1] / self.seconds[-1] / 1e9

    def seconds_for(self, bytes_sent: float) -> float:
        """Interpolated. Below the sizes that were timed it is the latency, and above them the last bandwidth holds."""
        above = bisect_left(self.bytes_sent, bytes_sent)
        if above == 0:
            return self.latency_s
        if above == len(self.bytes_sent):
            return bytes_sent / self.bandwidth_gb_s / 1e9
        (small, large), (short, long) = self.bytes_sent[above - 1 : above + 1], self.seconds[above - 1 : above + 1]
        return short + (long - short) * (bytes_sent - small) / (large - small)


@dataclass(frozen=True)
class Timings:
    device_name: str
    servers: int
    ranks: int  # on all servers together
    curves: tuple[Curve, ...]
    matmul_tflops: dict[str, float]  # of one rank while all compute, by dtype
    attention_tflops: dict[str, float] = field(default_factory=dict)  # the same, counting visible pairs alone

    def __post_init__(self) -> None:
        if not all(0 < tflops < inf for tflops in (*self.matmul_tflops.values(), *self.attention_tflops.values())):
            raise ValueError("a matmul needs a speed above 0")

    def curve(self, collective: str, link: str = "within") -> Curve | None:
        """None where that was not timed: there was one server, or one rank on each, or the chip lacks it."""
        return next((curve for curve in self.curves if (curve.collective, curve.link) == (collective, link)), None)


def save_findings(path: Path, chip: Chip | None, timings: Timings | None) -> None:
    saved = chip.findings if chip else {"format_version": DOCTOR_FORMAT, "chip": None}
    path.write_text(json.dumps(saved | {"timings": asdict(timings) if timings else None}) + "\n")


def load_timings(path: str | Path) -> Timings | None:
    """From a file of `spkit doctor --save`. None where it holds no times, as those of format 1 do not."""
    try:
        saved = json.loads(Path(path).expanduser().read_bytes()).get("timings")
        if saved is None:
            return None
        curves = tuple(
            Curve(**{**curve, "bytes_sent": tuple(curve["bytes_sent"]), "seconds": tuple(curve["seconds"])})
            for curve in saved["curves"]
        )
        return Timings(**{**saved, "curves": curves})
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a file from `spkit doctor --save` ({error!r}).") from None

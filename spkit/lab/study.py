"""What a study is made of: the axes of a sweep, its points, and the methods that run at each.

Keys, stored columns and the panels of figures all follow from `AXES`, and from the axes that a run adds to them.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from spkit.errors import Unsupported
from spkit.lab.documents import Documents
from spkit.layout.chips import DTYPE_BYTES, Chip
from spkit.layout.cost import STRATEGIES
from spkit.layout.mask import Mask
from spkit.layout.padding import Layout, find_layout
from spkit.layout.problem import Problem
from spkit.models import Geometry

if TYPE_CHECKING:  # it brings torch, which the planner does without
    from spkit.oracle.harness import Trial
    from spkit.ranks.ranks import Ranks

Row = dict[str, Any]


@dataclass(frozen=True)
class Axis:
    name: str  # of the point's field, and of the column
    kind: type  # of the column
    default: Any
    label: str  # along a figure's axis
    text: Callable[[Any], str]  # a stored value, in a title or a legend
    parameter: str = ""  # where it is not the name
    optional: bool = False  # a method must say that it applies this, to run at any value but the default

    @property
    def setting(self) -> str:
        return self.parameter or self.name


AXES = (  # the last varies fastest
    Axis("model", str, "qwen2.5-0.5b", "model", str),
    Axis("world_size", int, 4, "ranks P", "P = {}".format),
    Axis("dtype", str, "float32", "dtype", str),
    Axis("causal", bool, False, "causal", lambda causal: "causal" if causal else "non-causal"),
    Axis("order", str, "contiguous", "order", str),
    Axis("batch", int, 1, "batch B", "B = {}".format, optional=True),
    Axis("window", int, None, "window (tokens)", "window {:,}".format, optional=True),
    Axis("documents", str, None, "documents", "packs of {}".format, optional=True),
    Axis("seq_len", int, 128, "sequence length S", "S = {:,}".format, parameter="seq_lens"),
)
OPTIONAL_AXES = tuple(axis.name for axis in AXES if axis.optional)

STUDIED = (*STRATEGIES, "tiles")  # a sweep's name for "hybrid" with the keys split


@dataclass(frozen=True)
class Point:
    """One combination of a sweep's settings. `axes` holds the values of the run's own axes, by name."""

    model: Geometry
    world_size: int
    seq_len: int
    dtype: str
    causal: bool
    order: str
    chip: Chip | None
    seed: int
    batch: int = 1
    window: int | None = None
    documents: Documents | None = None
    axes: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @cached_property
    def padding(self) -> Layout:
        mask = Mask.of(self.seq_len, self.causal, self.cu_seqlens)
        return find_layout(self.order, self.seq_len, self.world_size, mask)

    @property
    def element_bytes(self) -> int:
        return DTYPE_BYTES[self.dtype]

    @property
    def cu_seqlens(self) -> list[int] | None:
        """The bounds of this length's pack of documents."""
        return self.documents.pack(self.seq_len, self.seed) if self.documents else None

    @cached_property
    def problem(self) -> Problem:
        return Problem.of(
            self.model,
            self.seq_len,
            self.world_size,
            dtype=self.dtype,
            batch=self.batch,
            causal=self.causal,
            cu_seqlens=self.cu_seqlens,
            window=self.window,
            order=self.padding,
            chip=self.chip,
        )

    def row(self, method: str, device: str, source: str, control: bool = False) -> Row:
        """The columns that say what a result is of."""
        return {
            "method": method,
            "control": control,
            **{axis.name: getattr(self, axis.name) for axis in AXES},
            "model": self.model.name,
            "documents": str(self.documents or ""),
            "device": device,
            "chip": self.chip.name if self.chip else "",
            "source": source,
            "axes": " ".join(self.axes),
            **self.axes,
        }


class Memory(NamedTuple):
    """The least that one rank needs at a point. On a CPU rank, the host has to hold both."""

    host_bytes: int = 0
    device_bytes: int = 0


@dataclass(frozen=True)
class Method:
    """One way of doing what a study is about."""

    name: str
    prepare: "Callable[[Point, Any], Trial]"  # on each rank, with the process group
    predict: Callable[[Point], Row] = lambda point: {}  # in the kernel: bytes_predicted, and columns of your own
    control: bool = False  # wrong on purpose, to show that the check can fail
    fixed: Mapping[str, Any] = field(default_factory=dict)  # what it sets of a point, whatever the sweep says
    members: Callable[[int], range] = range  # which ranks take part, by the world size
    refusals: tuple[type[Exception], ...] = (Unsupported,)  # raised before any communication, these mean "unsupported"
    editable: bool | None = None  # its stored rows may be of other code. By default, unless spkit defines `prepare`.
    applies: Collection[str] = ()  # which of batch, window and documents it takes from the point
    family: str = ""  # methods of different families are not compared in one panel
    memory: Callable[[Point], Memory] | None = None  # by default, its shard of the model's width in float32
    # In the kernel, around each point. It yields a list, to which it may add in words what was not judged.
    around: "Callable[[Ranks, Point], AbstractContextManager[list[str]]]" = lambda ranks, point: nullcontext([])

    def at(self, point: Point) -> Point:
        """The point as this method runs it."""
        own = {name: value for name, value in self.fixed.items() if name in point.axes}
        others = {name: value for name, value in self.fixed.items() if name not in own}
        return replace(point, **others, axes={**point.axes, **own})

    def ignores(self, point: Point) -> list[str]:
        """The optional axes that are set at the point, and that it does not apply."""
        is_set = (axis.name for axis in AXES if axis.optional and getattr(point, axis.name) != axis.default)
        return [name for name in is_set if name not in self.applies]

    @property
    def is_editable(self) -> bool:
        if self.editable is not None:
            return self.editable
        function = getattr(self.prepare, "func", self.prepare)
        return not str(getattr(function, "__module__", "")).startswith("spkit.")

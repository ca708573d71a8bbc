"""What HCCL can do on each Ascend chip, by its API reference for CANN 9.2. `spkit doctor` can overrule it."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from spkit.errors import UnsupportedCollective, suggestion, whole

DEVICES = ("auto", "cpu", "npu", "cuda")
DTYPE_BYTES = {
    "bool": 1, "uint8": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8,
    "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8,
}  # fmt: skip
MOVES = ("all_gather", "all_gather_uneven", "all_to_all", "broadcast", "gather", "scatter", "send")
REDUCTIONS = ("all_reduce", "reduce_scatter", "reduce")
_AS_INT32 = ("all_reduce", "reduce")  # for which torch_npu casts bool and uint8
REDUCE_OPS = ("sum", "product", "max", "min")

Entry = tuple[str, str, str]  # collective, dtype, reduce operation or ""
DOCTOR_FORMAT = 2  # format 1 had no timings, and always a chip
DOCTOR_ADVICE = "Run `spkit doctor --device npu --save mine.json` on it, and pass that file as the chip."


class Lack(NamedTuple):
    reason: str
    way_out: str


@dataclass(frozen=True)
class Chip:
    name: str
    allowed: frozenset[Entry]
    max_ranks: tuple[tuple[str, int], ...] = ()
    all_to_all_cluster: int = 1  # an all-to-all of more than two ranks needs a multiple of this many
    one_server: bool = False
    fused_attention: bool = False
    shares_cards: bool = False  # whether two processes on one card can each have a communicator
    # What a probe saw on `probed_ranks` ranks. A success speaks for smaller groups too, a failure for larger ones.
    probed_ranks: int = 0
    worked: frozenset[Entry] = frozenset()
    failed: frozenset[Entry] = frozenset()
    mesh: bool = False  # whether each pair of a server's cards has a link of its own, with no switch

    @property
    def title(self) -> str:
        return self.name.upper() if self.name in CHIPS else "unknown chip"

    def refusal(self, collective: str, dtype: object, world_size: int, op: str = "") -> str | None:
        """Why this chip cannot run the call, and the way out. None where it can."""
        lack = self.lack(collective, dtype, world_size, op)
        return " ".join(lack) if lack else None

    def lack(self, collective: str, dtype: object, world_size: int, op: str = "") -> Lack | None:
        dtype = dtype_name(dtype)
        op = "sum" if op == "avg" else op  # torch_npu builds AVG from SUM
        entry, chip = (collective, dtype, op), f"The {self.title}"
        call = f"{dtype} {collective}" + (f" ({op})" if op else "")
        if entry in self.worked and world_size <= self.probed_ranks:
            return None
        if entry in self.failed and world_size >= self.probed_ranks:
            return Lack(f"{chip} failed {call} when it was probed on {self.probed_ranks} ranks.", _way_out(entry))
        if entry not in self.allowed:
            if collective != "broadcast" and all(collective != known for known, _, _ in self.allowed):
                return Lack(f"{chip} has no {collective}.", "Use all_gather and select locally.")
            return Lack(f"{chip} has no {call}.", _way_out(entry))
        limit = dict(self.max_ranks).get(collective, world_size)
        if world_size > limit:
            way_out = "Use fewer ranks." if collective == "all_gather" else "Use all_gather, or fewer ranks."
            return Lack(f"{chip} has {collective} on at most {limit} ranks, not {world_size}.", way_out)
        if collective == "all_to_all" and world_size > 2 and world_size % self.all_to_all_cluster:
            rule = f"{chip} has all_to_all on 2 ranks or a multiple of {self.all_to_all_cluster}, not {world_size}."
            return Lack(rule, "Use all_gather, or such a group.")
        return None

    def lack_of_servers(self, servers: int) -> Lack | None:
        if not self.one_server or servers == 1:
            return None
        reason = f"The {self.title} communicates within one server, but these ranks are on {servers}."
        return Lack(reason, "Use no more ranks than one server has.")

    def require_servers(self, servers: int) -> None:
        if lack := self.lack_of_servers(servers):
            raise UnsupportedCollective(" ".join(lack))

    @property
    def findings(self) -> dict[str, object]:
        """Its part of the doctor's file, which `find_chip` reads."""
        probed = {"ranks": self.probed_ranks, "worked": sorted(self.worked), "failed": sorted(self.failed)}
        return {"format_version": DOCTOR_FORMAT, "chip": self.name, "timings": None, **probed}

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(self.findings) + "\n")


def has_shim(collective: str, dtype: str, op: str) -> bool:
    return collective == "broadcast" or (collective == "all_reduce" and dtype == "int64" and op in REDUCE_OPS)


def _way_out(entry: Entry) -> str:
    if has_shim(*entry):
        return "spkit.ascend.shims() stands in for broadcast and int64 all_reduce."
    if entry[1] in ("bfloat16", "float64"):
        return "Use float16 or float32."
    return "Use all_gather and do the rest locally, or another dtype."


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def can(chip: Chip | None, collective: str, dtype: object, world_size: int, op: str = "") -> bool:
    return chip is None or chip.refusal(collective, dtype, world_size, op) is None


def first_supported(chip: Chip | None, collectives: Iterable[str], dtype: object, world_size: int) -> str:
    """The first of `collectives` that the chip can run, reductions being sums. Failing all, the last one's refusal."""
    for collective in collectives:
        refusal = chip and chip.refusal(collective, dtype, world_size, "sum" if collective in REDUCTIONS else "")
        if not refusal:
            return collective
    raise UnsupportedCollective(refusal)


def _entries(collectives: Iterable[str], reduced: str, bf16: bool = False) -> frozenset[Entry]:
    moved = [dtype for dtype in (*DTYPE_BYTES, "uint16", "uint32", "uint64") if bf16 or dtype != "bfloat16"]
    entries = {(collective, dtype, "") for collective in MOVES for dtype in moved}
    entries |= {(collective, dtype, op) for collective in REDUCTIONS for dtype in reduced.split() for op in REDUCE_OPS}
    entries |= {(collective, dtype, op) for collective in _AS_INT32 for dtype in ("bool", "uint8") for op in REDUCE_OPS}
    entries -= {(collective, dtype, "product") for collective in REDUCTIONS for dtype in ("int16", "bfloat16")}
    return frozenset(entry for entry in entries if entry[0] in collectives)


_A2 = _entries(MOVES + REDUCTIONS, "int8 int16 int32 int64 float16 float32 bfloat16", bf16=True)
CHIPS = {
    "310p": Chip(
        "310p",
        _entries((*MOVES[:3], *REDUCTIONS[:2]), "int8 int16 int32 float16 float32")
        - {(collective, "int16", op) for collective in REDUCTIONS for op in ("max", "min")},
        max_ranks=(("all_gather", 32), ("all_gather_uneven", 4), ("all_to_all", 4)),
        one_server=True,
    ),
    "910a": Chip(
        "910a",
        _entries(MOVES + REDUCTIONS, "int8 int32 int64 float16 float32"),  # an uneven all-gather goes by broadcasts
        all_to_all_cluster=4,
    ),
    "a2": Chip("a2", _A2, fused_attention=True, shares_cards=True, mesh=True),
    "a3": Chip("a3", _A2, fused_attention=True, shares_cards=True),
}
UNKNOWN = Chip("unknown", _A2)  # an NPU with no table. What the doctor did not probe is taken to be as on the newest.
_SOC_VERSIONS = {"910a": range(100, 105), "310p": range(200, 206), "a2": range(220, 226), "a3": range(250, 257)}
_PART_NAMES = {"310p": r"310p\d\w*", "a2": r"910b\d[\w-]*", "a3": r"910c|910_93\d*"}


def from_soc_version(version: int) -> Chip | None:
    """The chip behind `torch_npu.npu.get_soc_version()`. Device names mislead: a bare "Ascend910B" is a 910A."""
    return next((CHIPS[name] for name, versions in _SOC_VERSIONS.items() if version in versions), None)


def find_chip(chip: "str | Path | Chip") -> Chip:
    """A chip by its name, or as `spkit doctor --save` found it."""
    if isinstance(chip, Chip):
        return chip
    path = Path(str(chip).strip()).expanduser()
    if path.suffix != ".json" and not path.is_file():
        name = str(chip).lower().replace("ascend", "").strip(" _-")
        if name == "910b":
            raise ValueError(
                'chip: "910b" names two chips. Pass a2 for a 910B1 to 910B4, or 910a for the older card that reports '
                'itself as a bare "Ascend910B".'
            )
        name = next((family for family, parts in _PART_NAMES.items() if re.fullmatch(parts, name)), name)
        if name not in CHIPS:
            raise ValueError(
                f"chip must be one of {', '.join(CHIPS)}, and {str(chip)!r} is unknown to spkit."
                f"{suggestion(name, CHIPS)} For another chip: {DOCTOR_ADVICE}"
            )
        return CHIPS[name]
    try:
        saved = json.loads(path.read_bytes())
        if saved["chip"] is not None:
            table = UNKNOWN if saved["chip"] == UNKNOWN.name else CHIPS[saved["chip"]]
            worked, failed = (frozenset((a, b, c) for a, b, c in saved[key]) for key in ("worked", "failed"))
            return replace(table, probed_ranks=whole("ranks", int(saved["ranks"]), 0), worked=worked, failed=failed)
    except (OSError, ValueError, KeyError, TypeError, OverflowError) as error:
        raise ValueError(f"chip: {path} is not a file from `spkit doctor --save` ({error!r}).") from None
    raise ValueError(f"chip: {path} holds only timings, since the doctor's ranks were not on an NPU.")

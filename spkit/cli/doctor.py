"""`spkit doctor`"""

import warnings
from collections import Counter, defaultdict
from pathlib import Path

from tqdm.auto import tqdm

from spkit.doctor.findings import Timings, save_findings
from spkit.doctor.probes import ENTRIES, ESSENTIAL, Probe, as_found, survey
from spkit.doctor.timing import time_ranks
from spkit.lab import parameters
from spkit.lab.provenance import installed_versions
from spkit.layout.chips import CHIPS, DOCTOR_ADVICE, DTYPE_BYTES, UNKNOWN, Chip
from spkit.oracle.harness import is_emulated
from spkit.ranks.ranks import Ranks
from spkit.text.display import bytes_text, text_table
from spkit.text.values import integer

_TIMING_DEADLINE_S = 600  # for all sizes of one collective, on links as slow as they may be


def doctor(world_size: str, save: Path | None, only: str | None, **rest: str) -> int:
    settings, size = parameters.parse(rest), integer("--world-size", world_size)
    if save and not save.parent.is_dir():
        raise ValueError(f"--save: there is no folder {save.parent}.")
    print("Versions:", ", ".join(f"{name} {version}" for name, version in installed_versions().items()))
    warnings.filterwarnings("ignore", f".*{DOCTOR_ADVICE}")  # which is being followed
    with Ranks(size, settings["device"], timeout=settings["timeout"]) as ranks:
        chip = settings["chip"] or CHIPS.get(ranks.chip) or (UNKNOWN if ranks.chip else None)
        emulated = is_emulated(chip, ranks)
        _print_hardware(ranks, chip, emulated)
        if emulated and (save or only == "timings"):
            raise ValueError("An emulated chip has no times, and nothing to save. Leave --chip out.")
        if save and only == "probes" and not chip:
            raise ValueError("--save keeps only timings where the ranks are not on an NPU. Leave --only out.")
        if chip:
            chip.require_servers(len(ranks.servers))

        probes, timings = [], None
        if only != "timings":
            probes = list(tqdm(survey(ranks, chip), total=len(ENTRIES), unit="probe", leave=False, disable=None))
            _print_probes(probes, chip, ranks.device)
        found = as_found(chip, probes, size) if chip else None
        if only != "probes" and not emulated:
            with ranks.deadline(_TIMING_DEADLINE_S):
                timings = time_ranks(ranks, found)
            _print_timings(timings)

    if save:
        save_findings(save, found, timings)
        print(f"\nSaved {save}." + (f" Use it in place of the table with `-p chip {save}`." if found else ""))
    # A table speaks only for its own chip. Of any other device, spkit asks just what it cannot do without.
    has_table = ranks.chip in CHIPS and not emulated
    broken = [p for p in probes if p.expected and p.fault and (has_table or p.entry in ESSENTIAL)]
    if broken:
        print(f"\n{len(broken)} of the calls that should work did not.")
    return int(bool(broken))


def _print_hardware(ranks: Ranks, chip: Chip | None, emulated: bool) -> None:
    kinds = Counter((rank["host"], rank["device"], rank["device_name"]) for rank in ranks.hardware)
    for (host, device, name), count in kinds.items():
        print(f"Devices: {count} {device} ranks on {host} ({name})")
    if not chip:
        print("Chip: none that spkit has a table for")
    elif chip == UNKNOWN:
        print("Chip: unknown to spkit, so it is set beside the A3's table. --save keeps what is found.")
    else:
        print(f"Chip: {chip.title}" + (", emulated" if emulated else ""))


def _print_probes(probes: list[Probe], chip: Chip | None, device: str) -> None:
    cells: dict[str, dict[str, str]] = defaultdict(lambda: dict.fromkeys(DTYPE_BYTES, ""))
    differences = defaultdict(list)
    for probe in probes:
        collective, dtype, op = probe.entry
        call = f"{collective} {op}".strip()
        outcome = "-" if not probe.tried else "no" if probe.fault else "ok"
        cells[call][dtype] = outcome + ("!" if probe.differs else "")
        if probe.differs and probe.tried:
            differences[dtype, probe.fault or "worked, although the table says no"].append(call)
    print("\n" + text_table(["", *DTYPE_BYTES], ([call, *row.values()] for call, row in cells.items())))
    print("- not tried, since float32 or the sum had failed. ! not as expected.\n")

    if chip:
        print("Where the ranks differ from the table:" if differences else "The ranks agree with the table.")
    else:
        print("What failed:" if differences else "Everything worked.")
    for (dtype, fault), calls in differences.items():
        print(f"- {dtype} {', '.join(calls)}\n    {fault}")
    if device == "cpu":
        print("These are CPU ranks, and gloo itself has no int16 and no uneven all-gather.")


def _print_timings(timings: Timings) -> None:
    header = ("measured", "ranks", "latency", "GB/s a rank", "when it sends")
    rows = [
        (
            f"{curve.collective} {'within a server' if curve.link == 'within' else 'between servers'}",
            curve.ranks,
            f"{1e6 * curve.latency_s:,.0f} us",
            f"{curve.bandwidth_gb_s:.3g}",
            bytes_text(curve.bytes_sent[-1]),
        )
        for curve in timings.curves
    ]
    print("\n" + (text_table(header, rows) if rows else "No collective was timed."))
    for name, by_dtype in (("Matmul", timings.matmul_tflops), ("Attention", timings.attention_tflops)):
        speeds = ", ".join(f"{tflops:.3g} in {dtype}" for dtype, tflops in by_dtype.items())
        print(f"{name}, in TFLOP/s a rank: {speeds or 'not timed'}")

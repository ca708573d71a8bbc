"""`spkit doctor`"""

from collections import Counter, defaultdict
from pathlib import Path

from tqdm.auto import tqdm

from spkit.checks.doctor import ENTRIES, Probe, as_found, survey
from spkit.lab import parameters
from spkit.lab.harness import is_emulated
from spkit.lab.provenance import installed_versions
from spkit.layout.chips import CHIPS, DTYPE_BYTES
from spkit.layout.display import text_table
from spkit.ranks.ranks import Ranks


def doctor(world_size: str, save: Path | None, **rest: str) -> int:
    settings, size = parameters.parse(rest), parameters.integer("--world-size", world_size)
    if save and not save.parent.is_dir():
        raise ValueError(f"--save: there is no folder {save.parent}.")
    print("Versions:", ", ".join(f"{name} {version}" for name, version in installed_versions().items()))
    with Ranks(size, settings["device"], timeout=settings["timeout"]) as ranks:
        for (host, device, name), count in Counter(
            (r["host"], r["device"], r["device_name"]) for r in ranks.hardware
        ).items():
            print(f"Devices: {count} {device} ranks on {host} ({name})")
        chip = settings["chip"] or CHIPS.get(ranks.chip)
        emulated = is_emulated(chip, ranks)
        print(
            "Chip:",
            chip.name.upper() + (", emulated" if emulated else "") if chip else "none that spkit has a table for",
        )
        if save and (not chip or emulated):
            raise ValueError(
                "--save records what a real Ascend chip did, and these ranks are not on one that spkit knows."
            )
        probes = list(tqdm(survey(ranks, chip), total=len(ENTRIES), unit="probe", leave=False, disable=None))

    print("\n" + _matrix(probes) + "\n")
    differences = defaultdict(list)
    for probe in filter(lambda probe: probe.differs, probes):
        collective, dtype, op = probe.entry
        differences[dtype, probe.fault or "worked, although the table says no"].append(f"{collective} {op}".strip())
    if chip:
        print("Where the ranks differ from the table:" if differences else "The ranks agree with the table.")
    else:
        print("What failed:" if differences else "Everything worked.")
    for (dtype, fault), calls in differences.items():
        print(f"- {dtype} {', '.join(calls)}\n    {fault}")
    if ranks.device == "cpu":
        print("These are CPU ranks, and gloo itself has no int16 and no uneven all-gather.")
    if save and chip:
        as_found(chip, probes, size).save(save)
        print(f"\nSaved. Use it in place of the table with `-p chip {save}`, or `spkit.ascend.assume`.")
    return int(bool(ranks.chip and differences))


def _matrix(probes: list[Probe]) -> str:
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for probe in probes:
        collective, dtype, op = probe.entry
        cells[f"{collective} {op}"][dtype] = ("no" if probe.fault else "ok") + ("!" if probe.differs else "")
    return text_table(["", *DTYPE_BYTES], ([call, *row.values()] for call, row in cells.items()))

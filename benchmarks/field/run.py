"""The field record: spkit's verdicts on pinned releases of other people's code. See docs/evidence.md."""

import argparse
import ast
import csv
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

import torch
from rows import MINDSPEED, ROWS, Row

import spkit

HERE = Path(__file__).resolve().parent
INSTALLS = HERE.parents[1] / ".field"
MOST_LINES = 15
FEWEST_CASES = 30  # for an attention function
COLUMNS = [
    "name", "release", "adapter", "adapter_lines", "ranks", "expected", "found", "as_expected",
    "cases_ran", "cases_ok", "packed_ran", "longest", "summary",
]  # fmt: skip


def install(release: str) -> Path:
    target = INSTALLS / release.replace("==", "-")
    if not target.exists():
        unfinished = INSTALLS / "unfinished"  # so that an interrupted install is not taken for a whole one
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target"]
        subprocess.run([*pip, unfinished, release], check=True)
        unfinished.rename(target)
    return target


def adapter_lines(adapter: str) -> int:
    """Those that are not blank, the docstring or an import."""
    source = (HERE / "adapters" / f"{adapter}.py").read_text()
    tree = ast.parse(source)
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    free = {number for node in (tree.body[0], *imports) for number in range(node.lineno, node.end_lineno + 1)}
    return sum(bool(line.strip()) and number not in free for number, line in enumerate(source.splitlines(), 1))


def outcome(verdict) -> str:
    """'passes', or each way in which it fails: 'wrong gradient', 'crashed in backward', 'wrong output at a.b'."""
    if verdict.ok:
        return "passes"
    ways = set()
    for failure in verdict.failures:
        ways.add(f"{failure.status} in {failure.site.phase}" if failure.site else f"{failure.status} {failure.part}")
    place = getattr(verdict, "first_divergence", None)
    return ", ".join(sorted(way.strip() for way in ways)) + (f" at {place}" if place else "")


def measure(row: Row, folders: list[Path]) -> dict[str, object]:
    sys.path[:0] = map(str, folders)
    torch.manual_seed(0)  # for the models' weights
    adapter = import_module(f"adapters.{row.adapter}")
    with spkit.Ranks(row.ranks, cpu_kernels=True) as ranks:
        verdict = adapter.check(ranks, **row.settings)
    print(verdict, flush=True)
    ran = verdict.cases[verdict.cases.status != "unsupported"]
    too_few = "case" in verdict.cases and len(ran) < FEWEST_CASES  # a module has lengths, and no named cases
    return {
        "found": outcome(verdict) + (f", in only {len(ran)} cases" if too_few else ""),
        "cases_ran": len(ran),
        "cases_ok": (ran.status == "ok").sum(),
        "packed_ran": ran.input.str.contains("cu_seqlens").sum(),
        "longest": verdict.longest,
        "summary": verdict.summary.replace(f"{folders[0]}/", ""),
    }


def run(row: Row, mindspeed: Path | None) -> dict[str, object]:
    lines = adapter_lines(row.adapter)
    print(f"\n== {row.name}: {row.release}, adapters/{row.adapter}.py ({lines} lines)", flush=True)
    record = {"adapter_lines": lines} | {name: getattr(row, name) for name in COLUMNS if hasattr(row, name)}
    if row.release == MINDSPEED and not mindspeed:
        print("Skipped. Name a checkout of Ascend/MindSpeed: make field MINDSPEED=path")
        return record | {"found": "skipped"}
    if row.release == MINDSPEED:
        commit = subprocess.check_output(["git", "-C", mindspeed, "rev-parse", "HEAD"], text=True)
        record["release"] = f"MindSpeed@{commit[:8]}"
    folders = [mindspeed.resolve() if row.release == MINDSPEED else install(row.release), *map(install, row.needs)]
    # A process can import only one release of a library, so each row has a driver of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as driver:
        record |= driver.submit(measure, row, folders).result()
    if lines > MOST_LINES:
        record["found"] += f", with an adapter of {lines} lines"
    record["as_expected"] = record["found"] == row.expected
    print("As expected." if record["as_expected"] else f"NOT AS EXPECTED: {record['found']}. Expected: {row.expected}.")
    return record


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the rows whose names start with one of these")
    parser.add_argument("--mindspeed", type=Path, help="a git checkout of Ascend/MindSpeed")
    parser.add_argument("--out", type=Path, default=Path("runs/field.csv"))
    args = parser.parse_args()
    for name in args.names:
        if not any(row.name.startswith(name) for row in ROWS):
            parser.error(f"No row's name starts with {name}. They are {', '.join(row.name for row in ROWS)}.")
    if args.mindspeed and not (args.mindspeed / "mindspeed").is_dir():
        parser.error(f"{args.mindspeed} has no folder called mindspeed. Name the root of the checkout.")

    # The libraries' warnings, from every rank, would bury the verdicts.
    os.environ.setdefault("PYTHONWARNINGS", "ignore")
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    records = [run(row, args.mindspeed) for row in ROWS if row.name.startswith(tuple(args.names) or "")]
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(records)
    unexpected = [record["name"] for record in records if record.get("as_expected") is False]
    skipped = sum(record["found"] == "skipped" for record in records)
    print(f"\nWrote {args.out}. Rows run: {len(records) - skipped}. Skipped: {skipped}.")
    print(f"Not as expected: {', '.join(unexpected) or 'none'}.")
    return 1 if unexpected else 0


if __name__ == "__main__":
    sys.exit(main())

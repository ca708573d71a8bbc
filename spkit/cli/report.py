"""`spkit report`: notebooks through papermill, and one page of what they found."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import nbformat
import papermill

from spkit.cli import notebooks as shipped_notebooks
from spkit.cli.kernel import Kernel, own_kernel
from spkit.cli.page import Section, render
from spkit.cli.values import checked, read_file, read_pairs, take_parts
from spkit.lab import parameters
from spkit.lab.parameters import names_assigned, require_declared
from spkit.lab.results import read_description
from spkit.lab.store import lock, new_folder, unlock, writing


def report(notebooks: list[str], out: Path | None, pairs: list[tuple[str, str]], files: list[Path]) -> int:
    usual = [
        path for path in shipped_notebooks.shipped() if not _read(path).metadata.get("spkit", {}).get("needs_download")
    ]
    paths = list(dict.fromkeys(map(shipped_notebooks.find, notebooks))) or usual
    given = _parameters(paths, files, pairs)
    if len({path.name for path in paths}) < len(paths):
        raise ValueError("Two of these notebooks have the same file name, so one's results would replace the other's.")
    asked_for = (parameters.parse(values).get("out_dir") for values in given.values())
    folder = (out and out.expanduser()) or next(filter(None, asked_for), None) or new_folder("report")
    if any((folder / path.name).resolve() == path.resolve() for path in paths):
        raise ValueError(f"The executed notebooks would replace their sources in {folder}. Choose another --out.")
    lock(folder / ".report.lock")

    # To load torch and start ranks takes longer than a short sweep, so spkit's own notebooks share a kernel.
    sections, is_shareable = [], False
    with own_kernel() as kernel:
        for path, values in given.items():
            if not (is_shareable and path in usual):
                kernel.stop()
            sections.append(_run(path, folder, values, kernel))
            is_shareable = path in usual and not sections[-1].error

    page = folder / "report.html"
    if page.exists() and any(section.refused for section in sections):  # which leaves the earlier run as it was
        page = folder / "report.unfinished.html"
    with writing(folder):
        page.write_text(render(sections, folder), encoding="utf-8")
    unlock(folder / ".report.lock")
    for section in sections:
        print(*console_lines(section), sep="\n")
    print(f"Report: {page}")
    return int(not all(section.ok for section in sections))


def console_lines(section: Section) -> Iterator[str]:
    if not section.ok:
        yield f"FAILED {section.name}"
    elif section.caveats:
        yield f"ok     {section.name}, but: {section.caveats[0]}"
    else:
        yield f"ok     {section.name}"
    for line in section.error.splitlines() or [*section.caveats[1:], *section.counts]:
        yield f"       {line}"


def _parameters(paths: list[Path], files: list[Path], pairs: list[tuple[str, str]]) -> dict[Path, dict[str, Any]]:
    """For each notebook, the values of those that it declares. A pair overrules a file."""
    declared = {path: _declared(path) for path in paths}
    in_any = list(dict.fromkeys(name for names in declared.values() for name in names))
    in_files = {name: value for file in files for name, value in read_file(file).items()}
    parts = take_parts(in_files, {path.stem for path in (*paths, *shipped_notebooks.shipped())} - set(in_any))
    require_declared(in_files | read_pairs(pairs), in_any)

    given = {}
    for path, names in declared.items():
        own = parts.get(path.stem, {})
        require_declared(own, names)
        values = checked(in_files | own | read_pairs(pairs))
        given[path] = {name: values[name] for name in names if name in values}
    return given


def _read(path: Path) -> Any:
    try:
        return nbformat.read(path, as_version=4)
    except Exception as error:  # nbformat raises all sorts on a file that is no notebook
        raise ValueError(f"{path} cannot be read as a notebook: {error}") from None


def _opening(path: Path) -> tuple[str, str]:
    """The notebook's title and the paragraph after it, as plain text."""
    for cell in _read(path).cells:
        if cell.cell_type == "markdown" and cell.source.startswith("# "):
            title, _, rest = cell.source.replace("`", "").replace("**", "").partition("\n")
            return title.removeprefix("# "), rest.strip().partition("\n\n")[0]
    return path.stem, ""


def _declared(path: Path) -> list[str]:
    """Read as Python, since papermill's own reader drops a line whose comment has an equals sign."""
    cells = [cell.source for cell in _read(path).cells if "parameters" in cell.metadata.get("tags", ())]
    try:
        return names_assigned(cells[0]) if cells else []
    except SyntaxError as error:
        raise ValueError(f"The parameters cell of {path} is not Python: {error}") from None


def _run(path: Path, folder: Path, values: dict[str, Any], kernel: Kernel) -> Section:
    before, start, error = _stamps(folder), time.monotonic(), ""
    if "out_dir" in _declared(path):
        values = values | {"out_dir": str(folder)}
    running = folder / f"{path.stem}.unfinished.ipynb"
    try:
        kernel.execute(path, running, values)
    except papermill.PapermillExecutionError as failure:
        error = f"{failure.ename}: {failure.evalue}"
    except (RuntimeError, OSError) as failure:  # the kernel died, or the notebook could not be saved
        error = f"{type(failure).__name__}: {failure}"
    # An edited notebook may have any name, so its results are those that it has just written.
    written = [file for file, stamp in _stamps(folder).items() if before.get(file) != stamp]
    runs = [read_description(file) for file in written]
    section = Section(path.stem, error, time.monotonic() - start, runs, "", *_opening(path))
    with suppress(OSError, ValueError):
        executed = json.loads(running.read_bytes())
        # The kernel was a temporary one, and the notebook should open in any Jupyter.
        executed["metadata"]["kernelspec"] = {"name": "python3", "display_name": "Python 3", "language": "python"}
        running.write_text(json.dumps(executed, indent=1))
        if not (section.refused and (folder / path.name).exists()):
            running = running.replace(folder / path.name)
    return section._replace(notebook=running.name)


def _stamps(folder: Path) -> dict[Path, int]:
    """Of spkit's results. A notebook may write a CSV and a JSON file of its own there too."""
    stamps = {}
    for file in folder.glob("*.json"):
        with suppress(ValueError, OSError):
            if file.with_suffix(".csv").exists() and {"notebook", "settings"} <= read_description(file).keys():
                stamps[file] = file.stat().st_mtime_ns
    return stamps

"""`spkit report`: notebooks through papermill, and one page of what they found."""

import base64
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import nbformat
import papermill
from PIL import Image

from spkit.cli import notebooks as shipped_notebooks
from spkit.cli.kernel import Kernel, own_kernel
from spkit.cli.values import checked, read_file, read_pairs, take_parts
from spkit.lab import parameters
from spkit.lab.parameters import names_assigned, require_declared
from spkit.lab.results import read_description
from spkit.lab.store import lock, new_folder, unlock, writing

_LEAST_PIXELS_AN_INCH = 80  # on the screen. Narrower than that, a figure scrolls, so that its text can still be read.


class Section(NamedTuple):
    name: str
    error: str
    seconds: float
    runs: list[dict[str, Any]]  # the descriptions of the results that the notebook wrote
    notebook: str = ""  # the executed copy's file

    @property
    def refused(self) -> bool:
        """It stopped before it touched any results, as when the folder holds another run's."""
        return bool(self.error) and not self.runs

    @property
    def counts(self) -> list[str]:
        return [line for run in self.runs if run["verdict"] for line in run["verdict"].get("counts", [])]

    @property
    def caveats(self) -> list[str]:
        return [line for run in self.runs if run["verdict"] for line in run["verdict"].get("caveats", [])]

    @property
    def ok(self) -> bool:
        return not self.error and all(run["verdict"]["ok"] for run in self.runs if run["verdict"])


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
    section = Section(path.stem, error, time.monotonic() - start, [read_description(file) for file in written])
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


def render(sections: list[Section], folder: Path) -> str:
    """The report as one self-contained page."""

    def embedded(name: str) -> str:
        return base64.b64encode((folder / name).read_bytes()).decode() if (folder / name).exists() else ""

    def least_width(name: str) -> int:
        if not (folder / name).exists():
            return 0
        with Image.open(folder / name) as image:
            return round(image.width / image.info["dpi"][0] * _LEAST_PIXELS_AN_INCH)

    template = jinja2.Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"), autoescape=True)
    now = f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}"
    return template.render(sections=sections, embedded=embedded, least_width=least_width, now=now)

"""The report as one self-contained page, which opens with what was found."""

import base64
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from spkit.lab.results import FIGURE_DATA

_PIXELS_AN_INCH = 92  # on the screen, where there is room


class Section(NamedTuple):
    """What one notebook gave."""

    name: str
    error: str
    seconds: float
    runs: list[dict[str, Any]]  # the descriptions of the results that the notebook wrote
    notebook: str = ""  # the executed copy's file
    question: str = ""
    introduction: str = ""

    @property
    def refused(self) -> bool:
        """It stopped before it touched any results, as when the folder holds another run's."""
        return bool(self.error) and not self.runs

    @property
    def _verdicts(self) -> list[dict[str, Any]]:
        return [run["verdict"] for run in self.runs if run["verdict"]]

    def _of_verdicts(self, key: str) -> list[str]:
        return [line for verdict in self._verdicts for line in verdict.get(key, [])]

    @property
    def counts(self) -> list[str]:
        return self._of_verdicts("counts")

    @property
    def caveats(self) -> list[str]:
        return self._of_verdicts("caveats")

    @property
    def findings(self) -> list[str]:
        return self._of_verdicts("findings")

    @property
    def tallies(self) -> list[str]:
        return [line for line in self._of_verdicts("lines") if line not in (*self.findings, *self.caveats)]

    @property
    def crash(self) -> str:
        """An error that is not just the failing of a verdict."""
        return self.error if all(verdict["ok"] for verdict in self._verdicts) else ""

    @property
    def ok(self) -> bool:
        return not self.error and all(verdict["ok"] for verdict in self._verdicts)


def _hardware(sections: list[Section]) -> list[str]:
    """Each kind, with the most ranks that a notebook had of it."""
    most: dict[tuple[str, str], int] = {}
    for run in (run for section in sections for run in section.runs):
        for kind in run["hardware"]:
            key = kind["device"].upper(), kind["device_name"]
            count = sum(other["ranks"] for other in run["hardware"] if other["device_name"] == kind["device_name"])
            most[key] = max(most.get(key, 0), count)
    return [f"up to {count} {device} ranks ({name})" for (device, name), count in most.items()]


def render(sections: list[Section], folder: Path) -> str:
    def embedded(name: str) -> str:
        return base64.b64encode((folder / name).read_bytes()).decode() if (folder / name).exists() else ""

    def width(name: str) -> int:
        if not (folder / name).exists():
            return 0
        with Image.open(folder / name) as image:
            return round(image.width / image.info["dpi"][0] * _PIXELS_AN_INCH)

    runs = [run for section in sections for run in section.runs]
    overviews = [(run, stem) for run in runs for stem in run["figures"] if stem.endswith("_overview")]
    template = jinja2.Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"), autoescape=True)
    return template.render(
        sections=sections,
        hardware=_hardware(sections),
        only_cpu=all(kind["device"] == "cpu" for run in runs for kind in run["hardware"]),
        overview=overviews[0] if overviews else (None, ""),
        embedded=embedded,
        width=width,
        data_suffix=FIGURE_DATA,
        now=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
    )

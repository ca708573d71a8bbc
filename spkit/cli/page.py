"""The report as one self-contained page."""

import base64
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from PIL import Image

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
    def ok(self) -> bool:
        return not self.error and all(run["verdict"]["ok"] for run in self.runs if run["verdict"])


def render(sections: list[Section], folder: Path) -> str:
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

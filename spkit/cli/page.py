"""The report as one self-contained page."""

import base64
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import jinja2


class Section(NamedTuple):
    name: str
    error: str
    seconds: float
    runs: list[dict[str, Any]]  # the descriptions of the results that the notebook wrote

    @property
    def refused(self) -> bool:
        """It stopped before it touched any results, as when the folder holds another run's."""
        return bool(self.error) and not self.runs

    @property
    def counts(self) -> list[str]:
        """The verdicts' first lines, which count the points by status."""
        lines = (line for run in self.runs if run["verdict"] for line in run["verdict"]["lines"])
        return [line for line in lines if re.match(r"\d+ \w+ points?:", line)]

    @property
    def ok(self) -> bool:
        return not self.error and all(run["verdict"]["ok"] for run in self.runs if run["verdict"])


def render(sections: list[Section], folder: Path) -> str:
    def image(stem: str) -> str:
        path = folder / f"{stem}.png"
        return base64.b64encode(path.read_bytes()).decode() if path.exists() else ""

    template = jinja2.Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"), autoescape=True)
    return template.render(sections=sections, image=image, now=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}")

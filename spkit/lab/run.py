"""A notebook's run: its parameters, its warm ranks, its sweeps, and its folder of results and figures."""

import math
import platform
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from importlib import metadata
from itertools import product
from typing import Any

import pandas as pd
import psutil
from tqdm.auto import tqdm

import spkit
from spkit.lab import parameters
from spkit.lab.harness import is_emulated
from spkit.lab.measure import Method, Point, measure
from spkit.lab.results import Row, to_table
from spkit.lab.store import Store, key_of, new_folder, writing
from spkit.lab.verdict import Verdict
from spkit.layout.chips import CHIPS
from spkit.layout.display import bytes_text, html_table
from spkit.layout.limits import MAX_POINTS
from spkit.ranks.hosts import on_cluster, require_local_limit
from spkit.ranks.ranks import Ranks

_DEFAULTS = {
    "seq_lens": [128], "world_size": 4, "model": "qwen2.5-0.5b", "dtype": "float32", "causal": False,
    "order": "contiguous", "device": "cpu", "chip": None, "seed": 0, "repeats": 3, "timeout": 600,
    "out_dir": None, "overwrite": False,
}  # fmt: skip
_AXES = ("model", "world_size", "dtype", "causal", "order", "seq_lens")
_NOT_SETTINGS = ("out_dir", "overwrite", "timeout")  # these change no result

_warm: dict[tuple[int, str], Ranks] = {}


def warm_ranks(world_size: int, device: str) -> Ranks:
    """The kernel's one set of ranks, so that rerunning a cell does not start new ones."""
    if (world_size, device) not in _warm or _warm[world_size, device].closed:
        while _warm:
            _warm.popitem()[1].close(keep_workers=True)
        _warm[world_size, device] = Ranks(world_size, device)
    return _warm[world_size, device]


def installed_versions() -> dict[str, str]:
    versions = {"spkit": spkit.__version__, "python": platform.python_version()}
    for package in ("torch", "torch-npu", "transformers", "papermill"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


class Run:
    """Checks the parameters, before any rank starts, and opens `<out_dir>/<name>.csv`.

    Given the same `out_dir` and settings again, it measures only the points that are missing. `token_bytes` is the
    least memory that a rank needs for each token, for a study that does not work at the model's width.
    """

    def __init__(self, name: str, *, token_bytes: int | None = None, **given: Any) -> None:
        parameters.require_declared(parameters.names_set_in_notebook(), given)
        self.name, self.settings = name, parameters.parse(_DEFAULTS | given)
        self._require_fit(token_bytes)
        self.folder = self.settings["out_dir"] or new_folder(name)
        description = {
            "notebook": name,
            "started": datetime.now().astimezone().isoformat(timespec="seconds"),
            "settings": {k: parameters.plain(v) for k, v in self.settings.items() if k not in _NOT_SETTINGS},
            "seed": self.settings["seed"],
            "versions": installed_versions(),
            "hardware": [],
            "figures": {},
            "verdict": None,
        }
        self._store = Store(self.folder, name, description, self.settings["overwrite"])

    def _require_fit(self, token_bytes: int | None) -> None:
        settings = self.settings
        points = math.prod(len(settings[axis]) for axis in _AXES)
        if points > MAX_POINTS:
            raise ValueError(f"These parameters make {points:,} points a method, past the limit of {MAX_POINTS:,}.")
        if on_cluster():
            return
        ranks, seq_len = max(settings["world_size"]), max(settings["seq_lens"])
        require_local_limit(ranks)
        # Each rank draws the whole input in float32, and holds it again in float64 for the reference.
        width = max(min(m.hidden_size, sum(heads * dim for heads, dim in m.shapes)) for m in settings["model"])
        needed, memory = ranks * seq_len * (token_bytes or width * (4 + 8)), psutil.virtual_memory().total
        if needed > memory:
            raise ValueError(
                f"seq_lens: {seq_len:,} tokens on {ranks} local ranks need at least {bytes_text(needed)}, and this "
                f"machine has {bytes_text(memory)}. Use shorter lengths, or `spkit plan`, which needs no memory."
            )

    @property
    def ranks(self) -> Ranks:
        """As many as the largest world size. Smaller ones run on subgroups."""
        ranks = warm_ranks(max(self.settings["world_size"]), self.settings["device"])
        ranks.timeout = self.settings["timeout"]
        return ranks

    @property
    def table(self) -> pd.DataFrame:
        return to_table(self._store.rows.values())

    def points(self, **changes: Any) -> list[Point]:
        """Every combination of the settings, with `changes` to them."""
        settings = self.settings | parameters.parse(changes)
        return [
            Point(model, world_size, seq_len, dtype, causal, order, settings["chip"], settings["seed"])
            for model, world_size, dtype, causal, order, seq_len in product(*(settings[axis] for axis in _AXES))
        ]

    def sweep(self, methods: Sequence[Method], **changes: Any) -> pd.DataFrame:
        """Measure each method at each point, saving rows as they come, and return those rows."""
        if strays := [method for method in methods if not isinstance(method, Method)]:
            raise ValueError(
                f"sweep takes methods, not {strays[0]!r}. Make them with studies.attention.methods([strategy, ...]) "
                "or studies.attention.method(fn)."
            )
        named = [(method.name, method.fixed.get("chip", "")) for method in methods]
        if repeated := [name for name, chip in named if named.count((name, chip)) > 1]:
            raise ValueError(f"Two methods are named {repeated[0]!r}. Give each a name of its own.")
        points = self.points(**changes)
        if max(point.world_size for point in points) > max(self.settings["world_size"]):
            raise ValueError(f"A sweep's world_size cannot pass the run's, {self.settings['world_size']}.")
        ranks, jobs = self.ranks, []
        real_chip = CHIPS.get(ranks.chip) if is_emulated(self.settings["chip"], ranks) else self.settings["chip"]
        for point, method in product(points, methods):
            point = replace(point, **method.fixed)
            point = replace(point, chip=point.chip or real_chip or CHIPS.get(ranks.chip))
            source = "emulated" if is_emulated(point.chip, ranks) else "measured"
            row = point.row(method.name, ranks.device, source, method.control)
            jobs.append((row, lambda m=method, p=point: measure(ranks, m, p, self.settings["repeats"])))
        edited = {method.name for method in methods if method.editable}
        stale = {key_of(row) for row, _ in jobs if row["method"] in edited}
        self._store.forget(lambda row: key_of(row) in stale)
        known = self._store.description["hardware"]
        self._store.describe(hardware=known + [rank for rank in _distinct(ranks.hardware) if rank not in known])
        return self.record(jobs)

    def record(self, jobs: Iterable[tuple[Row, Callable[[], Row]]]) -> pd.DataFrame:
        """For each job whose row is not stored yet, work out the rest of the row and store it."""
        self._store.forget(lambda row: False)
        by_key = {key_of(row): (row, finish) for row, finish in jobs}
        missing = [job for key, job in by_key.items() if key not in self._store.rows]
        for row, finish in tqdm(missing, self.name, len(by_key), initial=len(by_key) - len(missing), unit="point"):
            self._store.append(row | finish())
        return to_table(self._store.rows[key] for key in by_key)

    def figure(self, name: str, figure: Any, caption: str) -> Any:
        """Save a figure as PNG and PDF, and return it for display."""
        from IPython.display import Image

        stem = f"{self.name}_{name}"
        with writing(self.folder):
            figure.savefig(self.folder / f"{stem}.png", dpi=150)
            figure.savefig(self.folder / f"{stem}.pdf")
        self._store.describe(figures={**self._store.description["figures"], stem: caption})
        return Image(filename=self.folder / f"{stem}.png", width=round(figure.get_figwidth() * 90), alt=caption)

    def finish(self, *findings: str, ok: bool = True) -> Verdict:
        """Save and return the verdict on all rows, with the notebook's own findings.

        This raises, and so fails the notebook, where `ok` is false or a method that is no control was wrong or failed.
        """
        verdict = Verdict.of(self.table, findings, ok)
        self._store.describe(verdict=verdict._asdict())
        self._store.release()
        if not verdict.ok:
            raise AssertionError(f"{verdict}\nThe table and figures are saved in {self.folder}.")
        return verdict

    def _repr_html_(self) -> str:
        settings = self._store.description["settings"].items()
        rows = ((name, ", ".join(map(str, value)) if isinstance(value, list) else value) for name, value in settings)
        return html_table(f"Results go to {self._store.csv}", ("setting", "value"), rows)


def _distinct(hardware: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The kinds of rank, with how many there are of each. Host names stay out of files that get shared."""
    kinds = [{name: value for name, value in rank.items() if name != "host"} for rank in hardware]
    return [{**kind, "ranks": kinds.count(kind)} for i, kind in enumerate(kinds) if kind not in kinds[:i]]

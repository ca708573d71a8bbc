"""A notebook's run: its parameters, its warm ranks, its sweeps, and its folder of results and figures."""

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import product
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from spkit.errors import one_of, suggestion
from spkit.lab import memory, parameters, provenance, sweep
from spkit.lab.columns import joined, plain_cell, to_table
from spkit.lab.results import FIGURE_DATA, write_figure_data
from spkit.lab.store import Key, Store, new_folder, stored_key, writing
from spkit.lab.study import AXES, Method, Point, Row
from spkit.lab.verdict import Formula, Ledger, Verdict
from spkit.layout.chips import CHIPS
from spkit.oracle.harness import is_emulated
from spkit.ranks.hosts import on_cluster, require_local_limit
from spkit.ranks.ranks import Ranks
from spkit.text.display import html_table

_DEFAULTS = {axis.setting: axis.default for axis in AXES} | {
    "device": "cpu",
    "chip": None,
    "seed": 0,
    "repeats": 3,
    "timeout": 600,
    "out_dir": None,
    "overwrite": False,
}
_NOT_SETTINGS = ("out_dir", "overwrite", "timeout")  # these change no result

_warm: dict[tuple[int, str], Ranks] = {}


def warm_ranks(world_size: int, device: str) -> Ranks:
    """The kernel's one set of ranks, so that rerunning a cell does not start new ones."""
    if (world_size, device) not in _warm or _warm[world_size, device].closed:
        while _warm:
            _warm.popitem()[1].close(keep_workers=True)
        _warm[world_size, device] = Ranks(world_size, device)
    return _warm[world_size, device]


class Run:
    """Checks the parameters, before any rank starts, and opens `<out_dir>/<name>.csv`.

    Given the same `out_dir`, settings and spkit source again, it measures only the points that are missing.

    Args:
        axes: Your own, as `{"block": [64, 128]}`. Each becomes a column, and methods find it in `point.axes`.
        token_bytes: The least memory that a rank needs for each token, where that is not the model's width.
    """

    def __init__(
        self, name: str, *, axes: Mapping[str, Any] | None = None, token_bytes: int | None = None, **given: Any
    ) -> None:
        self.name, self.axes = name, sweep.parse_own_axes({} if axes is None else axes)
        parameters.require_declared(parameters.names_set_in_notebook(), [*given, *self.axes, "axes", "token_bytes"])
        sweep.require_applied(given)
        self.settings = parameters.parse(_DEFAULTS | {k: v for k, v in given.items() if k not in self.axes})
        points, self._token_bytes = self.points(), token_bytes
        if not on_cluster():  # whose memory is known only once its ranks have joined
            require_local_limit(world_size := max(self.settings["world_size"]))
            memory.require_fit([(None, point) for point in points], memory.this_machine(world_size), token_bytes)
        self.folder = self.settings["out_dir"] or new_folder(name)
        stored = {k: v for k, v in (self.settings | self.axes).items() if k not in _NOT_SETTINGS}
        description = {
            "notebook": name,
            "started": datetime.now().astimezone().isoformat(timespec="seconds"),
            "settings": {k: parameters.plain(v) for k, v in stored.items()},
            "seed": self.settings["seed"],
            "code": provenance.code(),
            "versions": provenance.installed_versions(),
            "hardware": [],
            "methods": [],  # in the order in which they first came, which gives them their colours
            "figures": {},
            "unfinished": False,
            "verdict": None,
        }
        self._store = Store(self.folder, name, description, self.settings["overwrite"])
        self._id = secrets.token_hex(8)  # marks this run's tables, and so the figures that are drawn from them
        self._ledger = Ledger(self._store)

    @property
    def ranks(self) -> Ranks:
        """As many as the largest world size. Smaller ones run on subgroups."""
        ranks = warm_ranks(max(self.settings["world_size"]), self.settings["device"])
        ranks.timeout = self.settings["timeout"]
        return ranks

    @property
    def table(self) -> pd.DataFrame:
        return self._table(self._store.rows)

    def _table(self, keys: Iterable[Key]) -> pd.DataFrame:
        table = to_table(self._store.rows[key] for key in keys)
        table.attrs |= {"run": self._id, "methods": self._store.description["methods"]}
        return table

    def points(self, **changes: Any) -> list[Point]:
        """Every combination of the settings, with `changes` to them."""
        return sweep.points(self.settings, self.axes, changes)

    def sweep(self, methods: Sequence[Method], *, repeats: int | None = None, **changes: Any) -> pd.DataFrame:
        """Measure each method at each point, saving rows as they come, and return those rows.

        `changes` are to the run's axes, chip or seed. With `repeats` of its own, a sweep times every point again.
        """
        methods, points = list(methods), self.points(**changes)
        sweep.require_methods(methods, points)
        laps = self.settings["repeats"] if repeats is None else parameters.parse({"repeats": repeats})["repeats"]
        if max(point.world_size for point in points) > max(self.settings["world_size"]):
            raise ValueError(f"A sweep's world_size cannot pass the run's, {self.settings['world_size']}.")
        ranks, jobs, stale = self.ranks, [], []
        real_chip = CHIPS.get(ranks.chip) if is_emulated(self.settings["chip"], ranks) else self.settings["chip"]
        for_controls = sweep.lengths_for_controls(points, self.settings.get("control_lengths"))
        to_measure = []
        for point, method in product(points, methods):
            if not method.control or point.seq_len in for_controls:
                point = method.at(point)
                to_measure.append((method, replace(point, chip=point.chip or real_chip or CHIPS.get(ranks.chip))))
        memory.require_fit(to_measure, memory.hosts_of(ranks), self._token_bytes)
        for method, point in to_measure:
            source = "emulated" if is_emulated(point.chip, ranks) else "measured"
            row = point.row(method.name, ranks.device, source, method.control) | {"family": method.family}
            jobs.append((row, partial(sweep.measure, ranks, method, point, laps)))
            self._ledger.points[stored_key(row)] = point
            if method.is_editable or laps != self.settings["repeats"]:
                stale.append(stored_key(row))
        self._ledger.editable.update(method.name for method in methods if method.is_editable)
        self._store.drop(stale)
        known = self._store.description["hardware"]
        new = [kind for kind in provenance.kinds_of_rank(ranks.hardware) if kind not in known]
        self._store.describe(hardware=known + new)
        return self.record(jobs)

    def record(self, jobs: Iterable[tuple[Row, Callable[[], Row]]]) -> pd.DataFrame:
        """For each job whose row is not stored yet, work out the rest of the row and store it."""
        self._store.reopen()
        by_key = {stored_key(row): (row, finish) for row, finish in jobs}
        self._ledger.asked |= {key: row["method"] for key, (row, _) in by_key.items()}
        missing = [key for key in by_key if key not in self._store.rows]
        if missing:
            methods = [*self._store.description["methods"], *(plain_cell(by_key[key][0]["method"]) for key in missing)]
            self._store.describe(unfinished=True, verdict=None, methods=list(dict.fromkeys(methods)))
        for key in tqdm(missing, self.name, len(by_key), initial=len(by_key) - len(missing), unit="point"):
            row, finish = by_key[key]
            self._store.append(joined(row, finish()))
            self._ledger.measured.add(key)
        self._store.describe(unfinished=bool(self._ledger.missing))
        return self._table(by_key)

    def forget(self, *methods: str) -> None:
        """Delete the rows of the methods with these names, such as a function that has since been renamed."""
        self._store.reopen()
        ledger = self._ledger
        known = ledger.asked | {key: row["method"] for key, row in self._store.rows.items()}
        for name in methods:
            one_of("The method to forget", name, sorted(set(known.values())))
            ledger.formulas.pop(name, None)
        self._store.drop(key for key, name in known.items() if name in methods)
        ledger.asked = {key: name for key, name in ledger.asked.items() if name not in methods}
        self._store.describe(unfinished=bool(ledger.missing))

    def check_formula(self, method: str, formula: Formula) -> pd.DataFrame:
        """Set your own formula for a method's forward bytes beside the meter, at each point where it gives a number.

        The verdict says how that went, and fails where they differ.
        """
        swept = set(self._ledger.asked.values())
        if method not in swept and (hint := suggestion(method, swept, cutoff=0.8)):
            raise ValueError(f"No sweep had a method {method!r}.{hint}")
        self._ledger.formulas[method] = formula
        return self._ledger.formula_beside_meter(method)

    def figure(self, name: str, figure: Any, caption: str) -> Any:
        """Save a figure as PNG and PDF, with any numbers that are not in the table, and return it for display."""
        from spkit.lab.showing import Captioned

        if self._ledger.incomplete:
            if getattr(figure, "drawn_from", None) not in (None, self._id):
                raise ValueError(
                    f"{self._ledger.incomplete} This figure is of an earlier run's table, and run.table is this one's."
                )
            caption = f"Incomplete: the sweep had not finished. {caption}"
        stem = f"{self.name}_{name}"
        with writing(self.folder):
            figure.savefig(self.folder / f"{stem}.png", dpi=150)
            layout = figure.get_layout_engine()
            figure.set_layout_engine("none")  # it has just been laid out, which takes longer than to draw it
            try:
                figure.savefig(self.folder / f"{stem}.pdf")
            finally:
                figure.set_layout_engine(layout)
            if (numbers := getattr(figure, "numbers", None)) is not None:
                write_figure_data(self.folder / f"{stem}{FIGURE_DATA}", numbers)
        self._store.describe(figures={**self._store.description["figures"], stem: caption})
        return Captioned(filename=self.folder / f"{stem}.png", width=round(figure.get_figwidth() * 90), alt=caption)

    def finish(self, *findings: str, ok: bool = True, checks: Mapping[str, Any] | None = None) -> Verdict:
        """Save and return the verdict on the rows that this run asked for, with the notebook's own findings.

        `checks` are verdicts of `spkit.check` or `check_module` by name, and come first. This raises, and so fails the
        notebook, where `ok` is false, a check failed, a sweep is unfinished, a formula did not hold, or a method that
        is no control was wrong or failed.
        """
        self._store.reopen()
        verdict, tally = self._ledger.verdict(findings, self._model_notes, ok, checks or {})
        self._store.describe(verdict=verdict._asdict() | {"counts": tally})
        self._store.release()
        if not verdict.ok:
            from spkit.lab.showing import failure

            raise failure(verdict, f"The table and figures are saved in {self.folder}.")
        return verdict

    @property
    def _model_notes(self) -> list[str]:
        """Which of a model's layers have the geometry that is run."""
        return [model.note for model in self.settings["model"] if model.note]

    def _repr_html_(self) -> str:
        settings = self._store.description["settings"].items()
        rows = ((name, ", ".join(map(str, value)) if isinstance(value, list) else value) for name, value in settings)
        read = [documents.summary for documents in self.settings["documents"] if documents]
        caption = " ".join([*self._model_notes, *read, f"Results go to {self._store.csv}"])
        return html_table(caption, ("setting", "value"), rows)

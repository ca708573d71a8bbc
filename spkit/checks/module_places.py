"""Which submodule a module's failure is in, from running it again with hooks on them all."""

from math import inf, isfinite
from typing import Any

from spkit.checks.divergence import Depths, follow, follow_backward
from spkit.checks.module_runs import ModuleRuns
from spkit.checks.sharded import Setting, Sharded
from spkit.layout.chips import Chip
from spkit.meter.emulation import on_chip
from spkit.oracle import conventions
from spkit.oracle.comparison import Comparison
from spkit.oracle.crash import Site
from spkit.oracle.harness import is_emulated, keeping_autocast
from spkit.ranks.blame import RankError
from spkit.ranks.parcel import Parcel

HIDDEN = (
    "It was right when run again, uncompiled and with hooks on its submodules, so spkit gives no place. Look for a "
    "race, or a path that hooks turn off, such as nn.TransformerEncoderLayer's fused one in eval mode."
)


class Places:
    """`depths` has every length's submodules. `hidden` are the lengths whose fault does not show under hooks."""

    def __init__(self, runs: ModuleRuns) -> None:
        self.runs = runs
        self.depths = {length: self._follow(length) for length in runs.results}
        self.hidden = set(filter(self._hooks_hide_it, runs.results))
        self.depths |= dict.fromkeys(self.hidden, _not_lined_up(HIDDEN))
        self._crashed_in: dict[Site, str | None] = {}

    def of(self, length: int, bad: Comparison) -> str | None:
        """As `ModuleFailure.first_divergence` has it."""
        if length in self.hidden:
            return None
        if bad.part.kind == "buffer":
            return bad.part.name
        if bad.part.kind == "output":
            return self._in_forward(length)
        if self.hides_a_wrong_output(length):
            return self._follow(length, dtype="float32").first_divergence or ""
        if not isfinite(bad.error) and self.depths[length].first_nan:
            return self.depths[length].first_nan
        return self._in_backward(length, bad)

    def hides_a_wrong_output(self, length: int) -> bool:
        """In half precision, a fault in forward may show only in the gradients."""
        wider = self.runs.results[length].when_wider
        sharper = wider.first_bad if wider else None
        return self.runs.dtype.itemsize == 2 and sharper is not None and sharper.part.kind == "output"

    def of_a_crash(self, site: Site, length: int) -> str | None:
        """By crashing again, with taps."""
        if site not in self._crashed_in and site.phase in ("forward", "backward"):
            self._crashed_in[site] = None
            try:
                self._on_ranks(follow if site.phase == "forward" else follow_backward, self.runs.setting(length))
            except RankError as error:
                if error.kind == "raised" and error.raised[error.rank].type == site.exception:
                    self._crashed_in[site] = error.raised[error.rank].details
            if self.runs.results[length].broke_the_ranks:  # and so has this
                self.runs.runner.ranks.restart()
        return self._crashed_in.get(site)

    def _in_forward(self, length: int) -> str:
        """In half precision a fault may seem to be gone further on, only since the tolerance there is wide."""
        depths = self.depths[length]
        if depths.faded and self.runs.dtype.itemsize == 2 and not self.runs.results[length].is_right_when_wider:
            sharper = self._follow(length, dtype="float32")
            depths = depths if sharper.first_divergence is None else sharper
        return depths.first_divergence or ""

    def _in_backward(self, length: int, bad: Comparison) -> str:
        """The submodule whose backward first goes wrong, or else the wrong gradient that backward reaches first."""
        comparisons = self.runs.results[length].errors.comparisons
        is_parameter = bad.part.name in self.runs.parameter_names
        if not bad.flaw:
            gradients = [each for each in comparisons if each.part.kind == "gradient"]
            of_inputs = [each.ok for each in gradients if each.part.name not in self.runs.parameter_names]
            readings = [conventions.READINGS[each.reading] for each in comparisons if each.reading and each.ok]
            setting = self.runs.setting(length)._replace(averages=any(reading.times_p for reading in readings))
            inputs_agree = all(of_inputs) if of_inputs else None
            needs_pad_rows = all(self.runs.layout(other).pad_len for other in self.runs.failing)
            owner = bad.part.name.rpartition(".")[0] if needs_pad_rows and is_parameter else None
            try:
                place = self._on_ranks(follow_backward, setting, inputs_agree, owner)
            except RankError:
                place = None
            if place is not None:
                return place
        return bad.part.name if is_parameter and bad.flaw != "no gradient" else ""

    def _hooks_hide_it(self, length: int) -> bool:
        """The tapped run has right shards where the judged one had wrong ones, so it took another path."""
        bad = self.runs.results[length].first_bad
        if not bad or bad.flaw or bad.part.kind != "output":
            return False
        return 10 * self.depths[length].right_shards.get(bad.part.name, inf) < bad.row_error

    def _follow(self, length: int, **changes: Any) -> Depths:
        """The verdict is in by now. If the module cannot be tapped, it is only the fault's place that is lost."""
        if not self.runs.results[length].samples:
            return Depths([], None)
        try:
            return self._on_ranks(follow, self.runs.setting(length)._replace(**changes))
        except RankError as error:
            return _not_lined_up(f"With hooks on its submodules, rank {error.rank} {error.summary}")

    def _on_ranks(self, function: Any, setting: Setting, *more: Any) -> Any:
        runner, under_test = self.runs.runner, self.runs.under_test
        emulated = is_emulated(runner.chip, runner.ranks)
        self.runs.leftovers.next_length = setting.layout.seq_len
        self.runs.leftovers.clear()
        with runner.ranks.deadline(runner.timeout, extensions=100):
            return runner.ranks.run(_with_taps, function, Parcel(under_test), setting, runner.chip, emulated, *more)[0]


def _not_lined_up(note: str) -> Depths:
    return Depths([{"name": "", "kind": "submodule", "status": "not lined up", "note": note}], None)


def _with_taps(
    function: Any, under_test: Parcel, setting: Setting, chip: Chip | None, emulated: bool, *more: Any
) -> Any:
    with keeping_autocast():
        return function(Sharded(under_test.open().value, setting, None), on_chip(chip, emulated), *more)

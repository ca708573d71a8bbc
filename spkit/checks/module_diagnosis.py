"""A module's failure at one length, with its place and its cause."""

from dataclasses import replace

from spkit.checks.module_causes import Causes
from spkit.checks.module_places import Places
from spkit.checks.module_runs import ModuleRuns
from spkit.checks.module_verdict import ModuleFailure
from spkit.checks.reruns import Reruns
from spkit.text.display import some_text


class Diagnosis:
    def __init__(self, runs: ModuleRuns, reruns: Reruns) -> None:
        self.runs, self.reruns = runs, reruns
        self.places = Places(runs)
        self.causes = Causes(runs, self.places)

    def failures(self) -> list[ModuleFailure]:
        """Where a shard is as long as the whole, as at S = 1, one layout looks like another. So a place that only
        such a length gives is left out, if other lengths have one.
        """
        failures = [self._failure(length) for length in self.runs.failing]
        telling = [each for each in failures if self.runs.layout(each.seq_len).shard_len != each.seq_len]
        places = {each.first_divergence for each in telling} - {None}
        if not places:
            return failures
        return [each if each.first_divergence in places else replace(each, first_divergence=None) for each in failures]

    def _failure(self, length: int) -> ModuleFailure:
        if length in self.reruns.right_afresh:
            return self._spoilt_by_earlier_runs(length)
        found, causes = self.runs.results[length], self.causes.of(length)
        if not (bad := found.first_bad):
            return self._without_a_result(length, " ".join(causes))
        place = self.places.of(length, bad)
        if place and bad.part.kind == "gradient":
            causes += self.causes.by_a_later_layer(length, bad, place)
        cause = " ".join(causes)
        return ModuleFailure(length, "wrong", found.reason, place, cause, bad.part.kind, bad.row, bad.rank, bad.factor)

    def _without_a_result(self, length: int, cause: str) -> ModuleFailure:
        """A crash, a hang or a refusal."""
        found = self.runs.results[length]
        site = found.crash.site if found.crash else None
        inside = self.places.of_a_crash(site, length) if site and found.status == "crashed" else None
        message = f"{found.reason} It is inside {inside}." if inside else found.reason
        if site and site.phase == "preparing":
            message += " That is before parallelize, where spkit runs the unsharded module for the right answers."
        if self.runs.under_test.sync and not inside and found.phase == "backward":
            message += " Your sync counts as part of backward."
        return ModuleFailure(length, found.status, message, None, cause, rank=found.rank, site=site, inside=inside)

    def _spoilt_by_earlier_runs(self, length: int) -> ModuleFailure:
        found, changed = self.runs.results[length], self.reruns.changed_settings
        and_changed = f", and earlier runs had changed {some_text(changed)}" if changed else ""
        cause = (
            f"It passes as the first run of new ranks{and_changed}. spkit calls parallelize for each run. See whether "
            "that wraps or sets up something again, or a cache or a workspace keeps what fits an earlier length."
        )
        site = found.crash.site if found.crash else None
        return ModuleFailure(length, found.status, found.reason, None, cause, site=site)

"""Keeps a generated step out of a model, by what the step exports to."""

from __future__ import annotations

import dataclasses
import warnings

from conformance.generator import Case, Recipe, rebuild
from conformance.harness.work import Context
from exporter.artifact.contents import Artifact
from exporter.errors import UnsupportedError
from exporter.modules import can_cut, operations
from exporter.targets import get_target
from exporter.targets.profiles.restricted import Restricted

from .judging import prepare


class TargetLimits:
    """A profile, and the expectations that name the target's operators. Without either, all is admitted."""

    def __init__(self, context: Context) -> None:
        self._job = job = context.job
        self._scope = {"suite": job.suite, "target": job.format, "runtime": context.runtime_name}
        listed = job.expectations.about_target_operators if can_cut(job.format) else []
        self._entries = [entry for entry in listed if entry.is_about(self._scope)]
        self._has_profile = isinstance(get_target(job.target), Restricted)

    def admits_step(self, recipe: Recipe) -> bool:
        if not self._entries and not self._has_profile:
            return True
        *earlier, move = recipe.moves
        needs_maker = any("after" in entry.when for entry in self._entries)
        moves = (*(each for each in earlier if needs_maker and each.label == move.maker), move)
        # The optimizer's operators are the same whichever steps the model has.
        mode = "gradients" if recipe.mode == "train" else recipe.mode
        case = rebuild(dataclasses.replace(recipe, moves=moves, mode=mode))
        try:
            artifact = case and self._export(case)
        except UnsupportedError:
            return not self._has_profile
        return not (case and artifact and self._has_known_fault(case, artifact))

    def admits_model(self, case: Case) -> bool:
        try:
            if self._has_profile:
                self._export(case)
        except UnsupportedError:
            return False
        return True

    def _export(self, case: Case) -> Artifact | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                return prepare(case).program_for(self._job.export_options).artifact
        except UnsupportedError:
            raise
        except Exception:  # A fault of the exporter must show in the run, so the step stays.
            return None

    def _has_known_fault(self, case: Case, artifact: Artifact) -> bool:
        module, facts = artifact.manifest.module, {**self._scope, **case.recipe.facts}
        entries = [entry for entry in self._entries if entry.names_any(case.operators)]
        listed = operations(module, artifact.read(module)) if entries else []
        return any(entry.covers(facts | each.facts) for entry in entries for each in listed)

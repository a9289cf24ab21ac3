"""Keeps a generated step out of a model, by what the step exports to."""

from __future__ import annotations

import dataclasses
import warnings

from conformance.generator import Admits, Recipe, rebuild
from conformance.harness.work import Context
from exporter.errors import UnsupportedError
from exporter.modules import can_cut, operations
from exporter.targets import get_target
from exporter.targets.profiles.restricted import Restricted

from .judging import prepare


def admits_of(context: Context) -> Admits | None:
    """None if there is neither a profile nor an expectation that names the target's operators."""
    job = context.job
    scope = {"suite": job.suite, "target": job.format, "runtime": context.runtime_name}
    entries = [entry for entry in job.expectations.about_target_operators if entry.is_about(scope)]
    has_profile = isinstance(get_target(job.target), Restricted)
    if not entries and not has_profile:
        return None
    needs_maker = any("after" in entry.when for entry in entries)

    def admits(recipe: Recipe) -> bool:
        *earlier, move = recipe.moves
        moves = (*(each for each in earlier if needs_maker and each.label == move.maker), move)
        # The optimizer's operators are the same whichever steps the model has.
        mode = "gradients" if recipe.mode == "train" else recipe.mode
        if (case := rebuild(dataclasses.replace(recipe, moves=moves, mode=mode))) is None:
            return True
        try:
            with warnings.catch_warnings(action="ignore"):
                artifact = prepare(case).program_for(job.export_options).artifact
        except UnsupportedError:
            return not has_profile
        except Exception:  # A fault of the exporter must show in the run.
            return True
        module, facts = artifact.manifest.module, {**scope, **recipe.facts}
        listed = operations(module, artifact.read(module)) if entries and can_cut(job.format) else []
        relevant = [entry for entry in entries if entry.names_any(case.operators)]
        return not any(entry.covers(facts | each.facts) for entry in relevant for each in listed)

    return admits

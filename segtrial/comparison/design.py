"""The runs that a comparison is made of, and its summary once they are done."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from segtrial.comparison.results import Failure
from segtrial.comparison.summary import ComparisonSummary, Picture
from segtrial.data.survey import Survey
from segtrial.errors import InputError
from segtrial.models.saved import SavedModel
from segtrial.planning.budget import Budget
from segtrial.planning.plan import Plan
from segtrial.plugins.loading import require_sendable
from segtrial.runs.folder import RunFolder
from segtrial.runs.identity import code_digest
from segtrial.runs.results import Arm, run_name
from segtrial.settings import BASELINE, Comparison, Reading, Settings, SettingsFile
from segtrial.settings.files import merge_settings, to_yaml, validated
from segtrial.settings.types import Frozen
from segtrial.storage.records import digest
from segtrial.storage.workspace import Workspace
from segtrial.training.methods import find_method
from segtrial.training.plugins_used import plugins_used
from segtrial.training.recipe import resolve
from segtrial.training.records import Recipe

MAX_RUNS = 10_000
_NOT_SET_BY_VARIANTS = (
    "method",
    "fold",
    "seed",
    "labelled",
    "labels",
    *Reading.model_fields,
    "experiment",
    "plugins",
    "start_from",
)
_FINE_TUNING_VARIANTS: dict[str, Any] = {
    "from scratch": {"start_with": "plan"},
    "from the model": {"start_with": "weights"},
}
"""The variants that tell whether the model of `start_from` helps."""


class RunSpec(Frozen):
    """What was asked of one of a comparison's runs."""

    settings: Settings
    variant: str = ""
    plan: Plan | None = None
    budget: Budget | None = None
    """These are decided once for all methods, so that workers of any speed train the same network for as long."""
    ancestor: Path | None = None
    """A copy, in the workspace, of the model that `start_from` names."""
    shared: Recipe | None = None
    """In a cross-validation, the first fold's recipe. The others take its locator and its kind of normalisation."""

    def recipe(self, survey: Survey, workspace: Workspace) -> Recipe:
        own = resolve(self.settings, survey, workspace, ancestor=self.read_ancestor(), plan=self.plan)
        own = own.model_copy(update={"budget": self.budget or own.budget})
        if not (first := self.shared):
            return own
        # With the plans among its inputs, it is never mistaken for a run that planned this fold by itself.
        inputs = digest(own.inputs, first.plan, first.locator, first.ct)
        return own.model_copy(update={"locator": first.locator, "ct": first.ct, "inputs": inputs})

    def read_ancestor(self) -> SavedModel | None:
        return SavedModel.read(self.ancestor) if self.ancestor else None

    @property
    def arm(self) -> Arm:
        return Arm(self.variant, self.settings.labelled, self.settings.method)

    @property
    def name(self) -> str:
        return run_name(self.arm, self.settings.fold, self.settings.seed)


def expand_runs(settings: Settings, compare: Comparison, ancestor: Path | None = None) -> list[RunSpec]:
    """List a comparison's runs. Methods vary fastest and seeds slowest, so that an early stop leaves whole sets."""
    if settings.fold == "all" and not compare.folds:
        raise InputError("A comparison needs held-out cases, and --fold all leaves none. Give --folds.")
    named = compare.variants or (_FINE_TUNING_VARIANTS if settings.start_from else {})
    variants = {name: _variant_settings(settings, name, changes or {}) for name, changes in named.items()}
    crossed = itertools.product(compare.labelled or [settings.labelled], compare.methods)
    ceiling = [(None, BASELINE)] if compare.ceiling else []
    arms = list(dict.fromkeys([*crossed, *ceiling]))
    seeds, folds = range(settings.seed, settings.seed + compare.seeds), dict.fromkeys(compare.folds or [settings.fold])
    if (count := len(seeds) * len(folds) * max(1, len(variants)) * len(arms)) > MAX_RUNS:
        raise InputError(
            f"This comparison has {count:,} runs; the limit is {MAX_RUNS:,}. Give fewer seeds, folds or variants."
        )
    if len({bool(each.steps) for each in variants.values()}) > 1:
        raise InputError("Some variants have a budget of steps and some of minutes. Give all the same kind.")
    specs = []
    for seed, fold, (name, base), (labelled, method) in itertools.product(
        seeds, folds, (variants or {"": settings}).items(), arms
    ):
        values = dict(base) | {"seed": seed, "fold": fold, "labelled": labelled, "method": method}
        specs.append(RunSpec(settings=validated(Settings, values, "the comparison"), variant=name, ancestor=ancestor))
    for spec in specs:
        require_sendable(plugins_used(spec.settings))
    return specs


def matched_by(specs: Sequence[RunSpec]) -> Literal["steps", "wall time"]:
    return "steps" if specs[0].settings.steps else "wall time"


def comparison_identity(
    requested: SettingsFile, specs: Sequence[RunSpec], survey: Survey, splits: Sequence[str]
) -> str:
    """Hash a comparison. Equal ones share a folder, a report and an MLflow run. `splits` are the splits' digests."""
    values = requested.model_dump(mode="json", exclude={"plugins"})
    ancestor = specs[0].ancestor and specs[0].ancestor.name
    return digest(values, survey.digest(), splits, sorted({code_digest(spec.settings) for spec in specs}), ancestor)


def comparison_title(survey: Survey) -> str:
    return f"Comparison on {survey.dataset.source.name}"


def summarise_comparison(
    requested: SettingsFile,
    survey: Survey,
    specs: Sequence[RunSpec],
    folders: Mapping[str, Path],
    failures: Sequence[Failure],
    pictures: Sequence[Picture],
    command: str,
) -> ComparisonSummary:
    """Collect what the report shows. `folders` maps the name of each finished run to its folder."""
    done = [spec for spec in specs if spec.name in folders]
    # A default budget depends on the machine, so the settings that repeat the comparison must state it.
    by_default = [spec for spec in done if not (spec.settings.steps or spec.settings.minutes)]
    if by_default and (stored := RunFolder(folders[by_default[0].name]).stored_recipe()):
        requested = requested.model_copy(update={"minutes": stored.recipe.budget.minutes})
    return ComparisonSummary(
        title=comparison_title(survey),
        command=command,
        settings=to_yaml(
            requested.model_dump(mode="json", exclude={"cluster", "retrain", "tune", "registration", "method", "codes"})
        ),
        matched_by=matched_by(specs),
        variants=tuple(dict.fromkeys(spec.variant for spec in specs)),
        caveats=tuple(caveats(specs)),
        baseline=BASELINE,
        titles={spec.settings.method: find_method(spec.settings.method).title for spec in specs},
        runs=tuple(RunFolder(folders[spec.name]).summary().in_variant(spec.variant) for spec in done),
        failures=tuple(failures),
        pictures=tuple(pictures),
    )


def caveats(specs: Sequence[RunSpec]) -> Iterator[str]:
    """Yield a warning for each variant whose budget or scan windows differ from the first's."""
    first = specs[0].settings
    for name, own in {spec.variant: spec.settings for spec in specs}.items():
        if (own.steps, own.minutes) != (first.steps, first.minutes):
            yield f"The variant '{name}' has a budget of its own, so only the methods within it are matched."
        if own.window != first.window:
            yield f"The variant '{name}' has scan windows of its own, which change the score and not the model."


def _variant_settings(settings: Settings, name: str, changes: dict[str, Any]) -> Settings:
    if crossed := [key for key in _NOT_SET_BY_VARIANTS if key in changes]:
        raise InputError(
            f"The variant '{name}' sets {crossed[0]}, which must be the same for all. Set it outside `variants`."
        )
    return validated(Settings, merge_settings(settings.model_dump(mode="json"), changes), f"the variant '{name}'")

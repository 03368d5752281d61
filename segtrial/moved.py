"""Old names. Whatever has moved or been renamed since a release still imports from its old place."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# `old module: new module`, or `old module:name: new module:name`. A name's own line comes before its module's.
MOVED = {
    "config:Experiment": "config:SettingsFile",
    "config:Side": "setting_types:Side",
    "config:Share": "config:Fraction",
    "data.architecture": "planning.architecture",
    "data.architecture:require_divisible": "moved:_require_divisible",
    "data.arrays:in_order": "moved:_in_order",
    "data.cache:Prepared": "data.cache:PreparedCase",
    "data.case_list": "data.layouts.case_list",
    "data.cases:foreign_scans": "moved:_foreign_scans",
    "data.cases:group_channels": "data.layouts.walk:group_channels",
    "data.cases:list_scans": "moved:_list_scans",
    "data.components:main_cluster": "data.components:largest_cluster",
    "data.components:main_cluster_share": "data.components:largest_cluster_fraction",
    "data.folders:find_cases": "data.layouts:find_cases",
    "data.index": "data.layouts.index",
    "data.labels:Labels": "data.labels:LabelEncoding",
    "data.labels:to_classes": "moved:_to_classes",
    "data.labels:to_values": "moved:_to_values",
    "data.listed": "data.layouts.listed",
    "data.nifti": "data.formats.nifti",
    "data.nifti:MAX_CHANNELS": "data.formats.volume:MAX_CHANNELS",
    "data.nifti:MAX_SIDE": "data.formats.volume:MAX_SIDE",
    "data.nifti:MAX_VOXELS": "data.formats.volume:MAX_VOXELS",
    "data.nifti:Nifti": "data.formats.volume:Volume",
    "data.plan": "planning.plan",
    "data.plan:CONTEXT_SHARE": "planning.plan:CONTEXT_FRACTION",
    "data.scans:GRID_TOLERANCE_VOXELS": "data.canvas:GRID_TOLERANCE_VOXELS",
    "data.splits:StoredFolds": "data.folds:StoredFolds",
    "data.splits:first_folds": "data.folds:first_folds",
    "evaluation.gate": "experiments.gate",
    "evaluation.gate:Verdict": "experiments.gate:Decision",
    "evaluation.plots": "reporting.plots",
    "evaluation.plots:case_dice": "experiments.summary:case_dice",
    "evaluation.report": "reporting.report",
    "evaluation.report:STUDY_FILE": "experiments.summary:SUMMARY_FILE",
    "evaluation.results": "experiments.results",
    "evaluation.results:LabelResult": "evaluation.scores:LabelResult",
    "evaluation.results:ScoreResult": "evaluation.scores:ScoreResult",
    "evaluation.results:score_fields": "evaluation.scores:score_fields",
    "evaluation.statistics": "experiments.statistics",
    "evaluation.study": "experiments.summary",
    "evaluation.study:BASELINE": "config:BASELINE",
    "evaluation.study:Entry": "experiments.summary:RunSummary",
    "evaluation.study:Study": "experiments.summary:ComparisonSummary",
    "evaluation.study:method_title": "moved:_method_title",
    "evaluation.suspicions:doubt_guesses": "evaluation.suspicions:doubt_pseudo_labels",
    "evaluation.sweep": "experiments.candidates",
    "evaluation.sweep:TuneResult": "experiments.results:TuneResult",
    "evaluation.sweep:plot_sweep": "reporting.plots:plot_sweep",
    "evaluation.tables": "reporting.tables",
    "evaluation.tables:to_csv": "tabular:to_csv",
    "evaluation.tables:study_tables": "reporting.tables:comparison_tables",
    "flows.fan_out": "orchestration.fan_out",
    "flows.fan_out:shares": "orchestration.fan_out:scan_parts",
    "flows.held_out": "experiments.leakage",
    "flows.isolation:ProcessDied": "processes:ProcessDied",
    "flows.isolation:in_own_process": "orchestration.isolation:in_flow_process",
    "flows.presence": "orchestration.presence",
    "flows.trial:child_trial": "tasks.comparison_run:comparison_run",
    "flows.trial:run_trial": "flows.train:train_run",
    "inference.runtimes:Network": "inference.runtimes:Runtime",
    "inference.runtimes:open_network": "inference.runtimes:open_runtime",
    "services.cleaning": "cleaning",
    "tasks.artifacts": "orchestration.artifacts",
    "tasks.check:keep_survey": "data.survey:keep_survey",
    "tasks.register:model_name": "tracking.registry:model_name",
    "tasks.register:register": "tasks.log_model:log_model",
    "tasks.stage": "orchestration.stage",
    "tasks.stage:stage": "orchestration.stage:TaskTimer",
    "tasks.validate:score_and_log": "moved:_score_and_log",
    "tracking.provenance:PACKAGE": "experiments.identity:PACKAGE",
    "tracking.provenance:run_identity": "experiments.identity:run_identity",
    "tracking.provenance:source_digest": "experiments.identity:source_digest",
    "tracking.registry:register_model": "tracking.registry:add_version",
    "tracking.scores:as_params": "tracking.params:as_params",
    "tracking.studies": "tracking.comparisons",
    "tracking.studies:fetch_study": "tracking.comparisons:fetch_summary",
    "training.augment": "training.patches.augment",
    "training.breakdown": "experiments.breakdown",
    "training.budget": "planning.budget",
    "training.checkpoint:Epoch": "training.records:Epoch",
    "training.clean_up:choose_clean_up": "training.post_processing:choose_post_processing",
    "training.design": "experiments.comparison",
    "training.design:Trial": "experiments.runs:RunSpec",
    "training.explain": "planning.explain",
    "training.guesses": "training.pseudo_labels",
    "training.guesses:guess_metrics": "training.pseudo_labels:pseudo_label_metrics",
    "training.learner:AVERAGE_DECAY": "training.averaging:AVERAGE_DECAY",
    "training.lineage": "experiments.lineage",
    "training.lineage:descended_from": "training.ancestry:descended_from",
    "training.lineage:with_plan_of": "training.ancestry:with_plan_of",
    "training.losses:guess_from": "training.losses:pseudo_labels_from",
    "training.methods:Method": "plugins.catalogue:Method",
    "training.methods:load_method": "plugins.catalogue:find_method",
    "training.methods.copy_paste:CAUTION": "moved:_COPY_PASTE_CAUTION",
    "training.methods.copy_paste:RAMP": "training.methods.self_training:RAMP",
    "training.methods.copy_paste:WEIGHT": "training.methods.self_training:WEIGHT",
    "training.organ": "training.patches.organ",
    "training.patches:Sightings": "training.records:Sightings",
    "training.recipe:ct_channels": "planning.normalisation:ct_channels",
    "training.recipe:fingerprints": "data.splits:case_hashes",
    "training.recipe:unseen_cases": "experiments.leakage:unseen_cases",
    "training.run": "experiments.runs",
    "training.run:Run": "experiments.runs:RunFolder",
    "training.sampling": "training.patches.sampling",
    "training.scouting": "training.patches.scouting",
    "training.time_limit": "time_limit",
    "training.validation": "inference.validation",
    "training.validation:PeriodicValidation": "training.learning_curve:LearningCurve",
    "training.window_trial": "experiments.tuning",
    "workspace:Stored": "storage:Stored",
    "workspace:atomic_write": "storage:atomic_write",
    "workspace:digest": "storage:digest",
}
_OLD_MODULES = {f"segtrial.{place.partition(':')[0]}" for place in MOVED}


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _OLD_MODULES:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader = _Loader(spec.loader)
        return spec


class _Loader(Loader):
    """Loads a module if it still exists, and has it look up the names that it lacks in the table."""

    def __init__(self, source: Loader | None) -> None:
        self.source = source

    def __getattr__(self, name: str) -> Any:
        return getattr(self.source, name)

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix("segtrial.")
        vars(module)["__getattr__"] = lambda name: _look_up(old, name)
        if self.source:
            self.source.exec_module(module)
        else:
            # For `from ... import *`.
            renamed = [place.partition(":")[2] for place in MOVED if place.startswith(f"{old}:")]
            kept = [name for name in dir(_module(MOVED[old])) if not name.startswith("_")] if old in MOVED else []
            vars(module)["__all__"] = renamed + kept


def _look_up(old: str, name: str) -> Any:
    if place := MOVED.get(f"{old}:{name}"):
        module, _, name = place.partition(":")
        return getattr(_module(module), name)
    if old in MOVED and not name.startswith("__"):
        return getattr(_module(MOVED[old]), name)
    raise AttributeError(f"module 'segtrial.{old}' has no attribute '{name}'")


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"segtrial.{name}")


_COPY_PASTE_CAUTION = 0.0
"""Copy-paste no longer adds anything to the teacher's background logit."""

# Functions whose successors take other arguments.


def _foreign_scans(paths: Any, converted: Any = ()) -> list[Any]:
    """The formats that it refused are all read now."""
    return []


def _list_scans(folder: Any) -> tuple[dict[str, Any], list[Any]]:
    listing = _module("data.layouts.walk").walk(folder)
    return {item.stem: item.path for item in listing.items if not item.folders}, listing.errors


def _in_order(arrays: Mapping[str, Any]) -> list[Any]:
    return [arrays[f"arr_{index}"] for index in range(len(arrays))]


def _method_title(method: str) -> str:
    return _module("plugins.catalogue").find_method(method).title


def _require_divisible(what: str, size: Sequence[int], levels: Sequence[Any]) -> None:
    architecture = _module("planning.architecture")
    architecture.require_multiple(what, size, architecture.total_stride(levels))


def _score_and_log(segmenter: Any, cases: Sequence[Any], tolerance_mm: float, log: Any) -> Any:
    validator = _module("inference.validation").Validator(segmenter, log.workspace)
    scores = validator.score(cases, tolerance_mm, pictures=True)
    _module("orchestration.artifacts").show_scores(log, scores)
    return scores


def _to_classes(mask: Any, labels: Sequence[Any]) -> Any:
    return _module("data.labels").LabelEncoding(tuple(labels)).to_classes(mask)


def _to_values(classes: Any, labels: Sequence[Any]) -> Any:
    return _module("data.labels").LabelEncoding(tuple(labels)).to_values(classes)

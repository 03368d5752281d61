"""What the commands do, for scripts and notebooks.

    from segtrial import api
    result = api.train("Task04_Hippocampus", api.Settings(minutes=2))
    api.predict(result.model_uri, "new_scans", "masks")

`workspace` defaults as on the command line. Bad input raises `InputError`; building `Settings` from bad values raises
pydantic's `ValidationError`. Heavy libraries are imported inside each function, once their workspace is set.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from segtrial.browsing import models, runs
from segtrial.checks import check, score
from segtrial.config import (
    Cluster,
    Comparison,
    MaskFormat,
    Reading,
    Registration,
    Retraining,
    Settings,
    Sweep,
    WindowChange,
)
from segtrial.errors import FileError, InputError, SegtrialError
from segtrial.inputs import survey_of, with_plugins_loaded, workspace_for
from segtrial.plugins.catalogue import require_known
from segtrial.plugins.loading import load
from segtrial.registering import registration_apply, registration_train, registration_validate
from segtrial.storage import atomic_write
from segtrial.text import is_model_uri
from segtrial.workspace import Workspace

if TYPE_CHECKING:
    from segtrial.experiments.results import (
        Champion,
        CompareResult,
        RetrainResult,
        TrainResult,
        TuneResult,
        ValidateResult,
    )
    from segtrial.inference.predictions import Predictions

__all__ = [
    "Cluster", "Comparison", "InputError", "Reading", "Registration", "Retraining", "SegtrialError", "Settings",
    "Sweep", "WindowChange",
    "check", "clean", "compare", "demo", "download", "export", "init", "models", "predict", "registration_apply",
    "registration_train", "registration_validate", "report", "resume", "retrain", "rollback", "runs", "score", "train",
    "tune", "validate",
]  # fmt: skip

Place = Path | str
DEMO_SETTINGS = {
    "labelled": 2,
    "steps": 250,
    "epoch_steps": 25,  # Short, so that the learning curves have several points.
    "batch": 2,
    "learning_rate": 0.008,
    "spacing": [2, 2, 2],
    "patch": [32, 32, 32],
    "network": {"levels": [{"channels": 16}, {"channels": 32}, {"channels": 48}]},
    "experiment": "demo",
}
_DEMO_LABELLED, _DEMO_UNLABELLED = 30, 20


def download(task: str, folder: Place) -> Path:
    """Fetch a Decathlon task into `folder`, and return the task's own folder."""
    from segtrial.data.download import download_task
    from segtrial.progress import show_progress

    with show_progress("Downloading") as update:
        return download_task(task, Path(_absolute(folder)), update)


def init(
    data: Place, settings: Settings = Settings(), out: Place | None = None, *, workspace: Place | None = None
) -> Path:
    """Write the plan as a commented settings file. A file with other content is never replaced."""
    from segtrial.data.splits import split_cases

    if settings.start_from:
        raise InputError("A run that starts from a model has that model's plan. Leave --from out here.")
    settings = with_plugins_loaded(settings)
    survey = survey_of(data, space := workspace_for(data, workspace), settings)
    survey.raise_errors()
    source, split = survey.dataset.source, split_cases(survey, settings, space)

    from segtrial.planning.budget import plan_run, with_budget
    from segtrial.planning.explain import explain_plan
    from segtrial.planning.stages import choose_stages
    from segtrial.training.recipe import checked_labels

    settings = with_budget(settings)
    stages = choose_stages(split, checked_labels(survey, settings), settings, space)
    plan = plan_run(split, settings, space, stages.box_mm)
    text = explain_plan(plan, split, settings, survey.dataset.modalities, stages.reason).encode()
    path = Path(_absolute(out or f"{source.name}.yaml"))
    if path.is_dir() or (path.exists() and path.read_bytes() != text):
        raise FileError(path, "exists. Remove it, or give another --out.")
    with atomic_write(path) as file:
        file.write(text)
    return path


def train(data: Place, settings: Settings = Settings(), *, workspace: Place | None = None) -> TrainResult:
    """Check the data, then prepare, train, validate and log one model. The same call again resumes or reuses it."""
    from segtrial.services.session import flow_session

    settings = with_plugins_loaded(settings)
    with flow_session(workspace_for(data, workspace)):
        from segtrial.flows.train import train_flow

        return train_flow(_absolute(data), settings)


def resume(
    run_id: str, data: Place | None = None, *, plugins: Sequence[Place] = (), workspace: Place | None = None
) -> TrainResult:
    """Continue a run that this or an earlier version began. Give `data` or `plugins` only if their files have moved."""
    from segtrial.services.session import flow_session

    with flow_session(space := Workspace.open(workspace)):
        from segtrial.experiments.runs import RunFolder
        from segtrial.flows.train import train_flow

        record = RunFolder.find(space, run_id).read()
        load(*(plugins or record.requested.plugins))
        return train_flow(_absolute(data or record.data), resume=run_id)


def compare(
    data: Place,
    settings: Settings = Settings(),
    comparison: Comparison = Comparison(),
    cluster: Cluster = Cluster(),
    *,
    workspace: Place | None = None,
) -> CompareResult:
    """Train every combination that `comparison` names, on the same splits, labelled scans, network and budget.

    If some runs fail, the `SegtrialError` that follows the report has the rest as its `result`.
    """
    from segtrial.services.cluster import cluster_session

    settings = with_plugins_loaded(settings)
    for method in comparison.methods:
        require_known("method", method)
    with cluster_session(workspace_for(data, workspace), cluster, [data]) as on_workers:
        from segtrial.flows.compare import compare_flow

        return on_workers(compare_flow)(_absolute(data), settings, comparison)


def demo(
    settings: Settings | None = None,
    comparison: Comparison = Comparison(),
    cluster: Cluster = Cluster(),
    *,
    workspace: Place | None = None,
) -> CompareResult:
    """`compare` on phantoms that are generated in the workspace."""
    from segtrial.data.phantoms import write_phantoms

    data = write_phantoms(
        Workspace.open(workspace).root / "varied-phantoms", _DEMO_LABELLED, _DEMO_UNLABELLED, varied=True
    )
    return compare(data, settings or Settings.model_validate(DEMO_SETTINGS), comparison, cluster, workspace=workspace)


def report(run_id: str, out: Place | None = None, *, workspace: Place | None = None) -> CompareResult:
    """Rebuild a comparison's report, and its tables, from MLflow alone."""
    from segtrial.services.session import open_store, tracking_session

    with tracking_session(space := Workspace.open(workspace)):
        from segtrial.reporting.report import report_files, write_report
        from segtrial.tracking.comparisons import fetch_summary

        summary = fetch_summary(store := open_store(space), run_id)
        folder = Path(_absolute(out)) if out else space.root / "reports" / run_id
        if (own := folder / "settings.yaml").exists() and own.read_bytes() != summary.settings.encode():
            raise FileError(own, "would be overwritten by the report's own. Give another --out.")
        return summary.result(run_id, store.run_url(run_id), write_report(report_files(summary), folder))


def validate(
    model: Place,
    data: Place,
    window: WindowChange = WindowChange(),
    *,
    tolerance_mm: float = 2.0,
    keep_largest: Sequence[int] | None = None,
    reading: Reading = Reading(),
    experiment: str = "segtrial",
    workspace: Place | None = None,
) -> ValidateResult:
    """Score a model on the labelled cases that it never learned from. `keep_largest` replaces its own."""
    from segtrial.services.session import flow_session

    with flow_session(workspace_for(data, workspace)):
        from segtrial.flows.validate import validate_flow

        kept = None if keep_largest is None else tuple(keep_largest)
        return validate_flow(_absolute(data), str(model), window, tolerance_mm, experiment, kept, reading)


def tune(
    model: Place,
    data: Place,
    sweep: Sweep = Sweep(),
    window: WindowChange = WindowChange(),
    *,
    reading: Reading = Reading(),
    experiment: str = "segtrial",
    workspace: Place | None = None,
) -> TuneResult:
    """Find the fastest scan windows that keep a model's Dice on held-out cases."""
    from segtrial.services.session import flow_session

    with flow_session(workspace_for(data, workspace)):
        from segtrial.flows.tune import tune_flow

        return tune_flow(_absolute(data), str(model), sweep, window, experiment, reading)


def predict(
    model: Place | Sequence[Place],
    scans: Place,
    out: Place,
    window: WindowChange = WindowChange(),
    *,
    probabilities: bool = False,
    keep_largest: Sequence[int] | None = None,
    format: MaskFormat = "same",
    cluster: Cluster = Cluster(),
    workspace: Place | None = None,
) -> Predictions:
    """Write masks, summary.csv and review.html. Several models are averaged. Bad scans are listed in `errors`."""
    from segtrial.progress import show_messages, show_progress

    scans, out = Path(scans).expanduser(), Path(out).expanduser().absolute()
    if not scans.exists():
        raise FileError(scans, "does not exist. Give a scan or a folder of scans.")
    models = [str(each) for each in ([model] if isinstance(model, Place) else model)]
    if cluster.remote or cluster.workers > 1:
        from segtrial.data.cases import case_name
        from segtrial.services.cluster import cluster_session

        first, *others = [each if is_model_uri(each) else _absolute(each) for each in models]
        # Made here, so that a worker with a folder of its own at that path is found out.
        (folder := out.parent if case_name(out) else out).mkdir(parents=True, exist_ok=True)
        with cluster_session(Workspace.open(workspace), cluster, [scans, folder]) as on_workers:
            from segtrial.flows.predict import predict_flow

            flow = on_workers(predict_flow)
            options = (window, probabilities, others, True, keep_largest, format)
            return flow(_absolute(scans), first, _absolute(out), *options)
    from segtrial.inference.loading import load_segmenter
    from segtrial.inference.predict import predict_files
    from segtrial.reporting.review import with_review

    show_messages()
    space = Workspace.locate(workspace)
    if any(map(is_model_uri, models)):
        from segtrial.services.session import tracking_session

        with tracking_session(space):
            from segtrial.tracking.models import load_segmenters

            segmenters = load_segmenters(models, window, space, keep_largest)
    else:
        segmenters = [load_segmenter(Path(each).expanduser(), window, keep_largest) for each in models]
    with show_progress("Predicting") as update:
        return with_review(predict_files(segmenters, scans, out, probabilities, update, format=format), out, space)


def retrain(
    data: Place, settings: Settings = Settings(), rules: Retraining = Retraining(), *, workspace: Place | None = None
) -> RetrainResult:
    """Train a challenger for the model `settings.name`, and make it the champion only if it is better."""
    from segtrial.data.survey import refuse_workspace_inside
    from segtrial.services.session import flow_session

    settings = with_plugins_loaded(settings)
    # A missing folder is left to the flow, which can post the failure.
    refuse_workspace_inside(Path(data), Workspace.locate(workspace))
    with flow_session(Workspace.open(workspace)):
        from segtrial.flows.retrain import retrain_flow

        return retrain_flow(_absolute(data), settings, rules)


def rollback(name: str, *, workspace: Place | None = None) -> Champion:
    """Restore a registered model's previous champion."""
    from segtrial.services.session import open_store, tracking_session

    with tracking_session(space := Workspace.open(workspace)):
        from segtrial.tracking.champion import roll_back

        return roll_back(open_store(space), name)


def export(model: Place, folder: Place, *, workspace: Place | None = None) -> Path:
    """Write a model folder that `mlflow.pyfunc.load_model` loads anywhere, or one file if the name ends in .onnx."""
    from segtrial.services.session import tracking_session

    with tracking_session(space := Workspace.locate(workspace)):
        from segtrial.tracking.models import export_model

        return export_model(str(model), Path(folder).expanduser(), space)


def clean(*, dry_run: bool = False, unfinished: bool = False, workspace: Place | None = None) -> int:
    """Free the cache and checkpoints, and return the bytes. With `unfinished`, stopped runs go too."""
    from segtrial.cleaning import clean_workspace

    # Only in a real workspace is a folder named `cache` known to be segtrial's.
    if not Workspace.locate(workspace).marker.exists():
        return 0
    return clean_workspace(Workspace.open(workspace), dry_run, unfinished)


def _absolute(path: Place) -> str:
    return str(Path(path).expanduser().resolve())

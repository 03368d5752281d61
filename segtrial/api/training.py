"""The commands that train."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from segtrial.api.paths import PathOrText, absolute
from segtrial.api.records import runs
from segtrial.errors import FileError
from segtrial.plugins.catalogue import require_known
from segtrial.plugins.loading import load
from segtrial.runs.inputs import with_plugins_loaded, workspace_for
from segtrial.settings import Cluster, Comparison, Retraining, Settings
from segtrial.storage.workspace import Workspace

if TYPE_CHECKING:
    from segtrial.comparison.folds import CrossvalResult
    from segtrial.comparison.results import CompareResult
    from segtrial.retraining.results import RetrainResult
    from segtrial.runs.results import TrainResult

DEMO_SETTINGS = {
    "labelled": 2,
    "organs": [1],
    "steps": 250,
    "epoch_steps": 25,  # Short, so that the learning curves have several points.
    "batch": 2,
    "learning_rate": 0.008,
    "spacing": [2, 2, 2],
    "patch": [32, 32, 32],
    "network": {"levels": [{"channels": 16}, {"channels": 32}, {"channels": 48}]},
    "experiment": "demo",
}


def train(data: PathOrText, settings: Settings = Settings(), *, workspace: PathOrText | None = None) -> TrainResult:
    """Check the data, then prepare, train, validate and log one model. The same call again resumes or reuses it."""
    from segtrial.services.session import flow_session

    settings = with_plugins_loaded(settings)
    with flow_session(workspace_for(data, workspace)):
        from segtrial.flows.train import train_flow

        return train_flow(absolute(data), settings)


def resume(
    run_id: str,
    data: PathOrText | None = None,
    *,
    plugins: Sequence[PathOrText] = (),
    workspace: PathOrText | None = None,
) -> TrainResult:
    """Continue a run that this or an earlier version began. Give `data` or `plugins` only if their files have moved."""
    from segtrial.services.session import flow_session

    with flow_session(space := Workspace.open(workspace)):
        from segtrial.flows.train import train_flow
        from segtrial.runs.folder import RunFolder

        record = RunFolder.find(space, run_id).read()
        load(*(plugins or record.requested.plugins))
        return train_flow(absolute(data or record.data), resume=run_id)


def compare(
    data: PathOrText,
    settings: Settings = Settings(),
    comparison: Comparison = Comparison(),
    cluster: Cluster = Cluster(),
    *,
    workspace: PathOrText | None = None,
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

        return on_workers(compare_flow)(absolute(data), settings, comparison)


def crossval(
    data: PathOrText,
    settings: Settings = Settings(),
    cluster: Cluster = Cluster(),
    *,
    workspace: PathOrText | None = None,
) -> CrossvalResult:
    """Train every fold with one plan, score each case out of its fold, and join the folds into one model.

    The budget is that of one fold. The same call again resumes or reuses it.
    """
    from segtrial.services.cluster import cluster_session

    settings = with_plugins_loaded(settings)
    with cluster_session(workspace_for(data, workspace), cluster, [data]) as on_workers:
        from segtrial.flows.crossval import crossval_flow

        return on_workers(crossval_flow)(absolute(data), settings)


def request_of(run_id: str, *, workspace: PathOrText | None = None) -> tuple[Path, Settings]:
    """The data and the settings that a training was given. The start of its id is enough."""
    from segtrial.runs.folder import RunFolder

    [run] = runs(run_id, workspace=workspace).runs
    record = RunFolder.find(Workspace.locate(workspace), str(run.run_id)).read()
    return record.data, record.requested


def demo(
    settings: Settings | None = None,
    comparison: Comparison = Comparison(),
    cluster: Cluster = Cluster(),
    *,
    workspace: PathOrText | None = None,
) -> CompareResult:
    """`compare` on phantoms that are generated in the workspace."""
    from segtrial.data.phantoms import write_demo_phantoms

    data = write_demo_phantoms(Workspace.open(workspace).root / "demo-phantoms")
    return compare(data, settings or Settings.model_validate(DEMO_SETTINGS), comparison, cluster, workspace=workspace)


def report(run_id: str, out: PathOrText | None = None, *, workspace: PathOrText | None = None) -> CompareResult:
    """Rebuild a comparison's report, and its tables, from MLflow alone."""
    from segtrial.services.session import open_store, tracking_session

    with tracking_session(space := Workspace.open(workspace)):
        from segtrial.reporting.files import write_report
        from segtrial.reporting.report import report_files
        from segtrial.tracking.comparisons import fetch_summary

        summary = fetch_summary(store := open_store(space), run_id)
        folder = Path(absolute(out)) if out else space.reports / run_id
        if (own := folder / "settings.yaml").exists() and own.read_bytes() != summary.settings.encode():
            raise FileError(own, "would be overwritten by the report's own. Give another --out.")
        return summary.result(run_id, store.run_url(run_id), write_report(report_files(summary), folder))


def retrain(
    data: PathOrText,
    settings: Settings = Settings(),
    rules: Retraining = Retraining(),
    *,
    workspace: PathOrText | None = None,
) -> RetrainResult:
    """Train a challenger for the model `settings.name`, and make it the champion only if it is better."""
    from segtrial.data.survey import refuse_workspace_inside
    from segtrial.services.session import flow_session

    settings = with_plugins_loaded(settings)
    # A missing folder is left to the flow, which can post the failure.
    refuse_workspace_inside(Path(data), Workspace.locate(workspace))
    with flow_session(Workspace.open(workspace)):
        from segtrial.flows.retrain import retrain_flow

        return retrain_flow(absolute(data), settings, rules)

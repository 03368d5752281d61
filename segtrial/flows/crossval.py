"""The `crossval` flow."""

from collections.abc import Sequence
from pathlib import Path

from segtrial.comparison.folds import CROSSVAL_FILE, CrossvalResult, CrossvalSummary, crossval_folder, fold_runs
from segtrial.comparison.shared_plans import PlannedComparison
from segtrial.data.survey import Survey
from segtrial.errors import SegtrialError
from segtrial.evaluation.pooling import pooled_over_folds
from segtrial.evaluation.scores import score_fields
from segtrial.flows.compare import train_planned
from segtrial.orchestration.artifacts import describe_run, show_scores, show_summary
from segtrial.orchestration.comparisons import OpenComparison, log_time_estimate, open_crossval
from segtrial.orchestration.fan_out import gather, scan_parts
from segtrial.orchestration.flow_states import flow_workspace
from segtrial.orchestration.forms import flow_with_form
from segtrial.plugins.loading import require_loaded
from segtrial.reporting.score_reports import crossval_report
from segtrial.runs.folder import RunFolder
from segtrial.settings import Settings
from segtrial.tasks.check import check
from segtrial.tasks.compare import prepare_all
from segtrial.tasks.crossval import log_ensemble, out_of_fold, plan
from segtrial.tasks.validate import report
from segtrial.tracking.models import current_uri, fetch_ancestor
from segtrial.tracking.pages import crossval_page
from segtrial.tracking.registry import model_name
from segtrial.tracking.resources import Meter
from segtrial.tracking.store import Store
from segtrial.training.ancestry import keep_ancestor
from segtrial.training.methods import find_method
from segtrial.training.records import MODEL_FOLDER

_MASKS, _REPORT = "out-of-fold", "report"


@flow_with_form("crossval")
def crossval_flow(data: str, settings: Settings = Settings()) -> CrossvalResult:
    """Train every fold with one plan, score each case out of its fold, and join the folds into one model.

    Args:
        data: A data folder or a CSV case list, as this machine sees it.
        settings: How to train each fold. The budget is that of one fold.
    """
    require_loaded(settings.plugins)
    with flow_workspace() as workspace, Meter() as meter:
        settings, ancestor = fetch_ancestor(settings, workspace)
        store, root = Store.open(workspace), workspace.root
        channels = ancestor.card.channel_names if ancestor else ()
        survey_path = check(Path(data), root, settings.reading, settings.labels, channels=channels)
        survey = Survey.read(survey_path)
        specs = fold_runs(settings, survey, workspace, keep_ancestor(ancestor, workspace) if ancestor else None)
        folder = crossval_folder(specs, survey, workspace)

        # On a worker, whose devices the plan must suit.
        [planned] = gather(plan, {"plan": (survey_path, specs, folder, root)})
        log_time_estimate(planned)
        with open_crossval(store, survey, folder, planned, meter) as parent:
            name, result = model_name(settings, survey.dataset.source), _finished(parent, planned)
            if result:
                uri = current_uri(store, parent.log, result.model_uri, name, folder / MODEL_FOLDER)
                places = {"out_of_fold": folder / _MASKS, "report": folder / _REPORT / result.report.name}
                result = result.model_copy(update=places | {"model_uri": uri, "run_url": parent.url})
            else:
                folds = _train_folds(store, survey_path, len(survey.cases), planned, parent)
                result = _join_folds(survey_path, settings, folds, name, parent)
                CrossvalSummary(result=result).write(folder / CROSSVAL_FILE)
            describe_run(parent.log, page := crossval_page(store, result, survey.dataset.source.name))
            show_summary(page, parent.url)
    return result


def _finished(parent: OpenComparison, planned: PlannedComparison) -> CrossvalResult | None:
    """The earlier result, if MLflow still has all its runs and its folder all its files."""
    if planned.seconds or not all(
        (parent.folder / name).exists() for name in (CROSSVAL_FILE, _MASKS, _REPORT, MODEL_FOLDER)
    ):
        return None
    result = CrossvalSummary.read(parent.folder / CROSSVAL_FILE).result
    return result if result.run_id == parent.log.run_id else None


def _train_folds(
    store: Store, survey: Path, cases: int, planned: PlannedComparison, parent: OpenComparison
) -> list[Path]:
    """Returns the runs' folders in the order of the folds."""
    parts = scan_parts("prepare", cases)
    gather(prepare_all, {name: (survey, planned.specs, store.workspace.root, part) for name, part in parts.items()})
    folders, failures = train_planned(store, survey, planned, parent.log)
    if failures:
        lines = [f"{failure.run}: {failure.error}" for failure in failures]
        raise SegtrialError("\n  ".join([f"{len(lines)} fold(s) failed; the same command tries them again.", *lines]))
    return [folders[spec.name] for spec in planned.specs]


def _join_folds(
    survey: Path, settings: Settings, folds: Sequence[Path], name: str, parent: OpenComparison
) -> CrossvalResult:
    folder, log, runs = parent.folder, parent.log, [RunFolder(fold) for fold in folds]
    results = [run.summary().result for run in runs]
    calls = {
        f"score fold {each.fold}": (survey, fold, folder / _MASKS) for each, fold in zip(results, folds, strict=True)
    }
    scores = pooled_over_folds(gather(out_of_fold, calls), {each.fold: each.warnings for each in results})
    show_scores(log, scores)
    log.metrics(
        {"steps": sum(each.steps for each in results), "train_seconds": sum(each.train_seconds for each in results)}
    )
    uri = log_ensemble(folds, folder / MODEL_FOLDER, name, log)
    page = report(
        crossval_report(
            scores, Survey.read(survey).dataset.source, settings, runs, find_method(results[0].method).title, uri
        ),
        folder / _REPORT,
        log,
    )
    return CrossvalResult(
        **score_fields(scores),
        run_id=log.run_id,
        run_url=parent.url,
        model_uri=uri,
        out_of_fold=folder / _MASKS,
        report=page,
        folds=tuple(results),
    )

"""The `compare` flow."""

import itertools
import logging
import time
from pathlib import Path

from prefect import flow

from segtrial.config import Comparison, Experiment, Settings
from segtrial.config_file import to_yaml, validated
from segtrial.data.survey import Survey
from segtrial.errors import InputError
from segtrial.evaluation.report import method_rows, render_report, run_rows
from segtrial.evaluation.results import CompareResult, TrainResult, summarise_methods
from segtrial.evaluation.scores import to_csv
from segtrial.flows.presence import flow_workspace
from segtrial.flows.trial import run_trial, trial_name
from segtrial.tasks.artifacts import link_runs, show_table
from segtrial.tasks.check import check
from segtrial.tasks.prepare_all import prepare_all
from segtrial.tasks.stage import uncached_task
from segtrial.tracking.live import live_run
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.provenance import source_digest
from segtrial.tracking.resources import Meter
from segtrial.tracking.scores import as_params
from segtrial.tracking.store import Store
from segtrial.workspace import Stored, Workspace, atomic_write, digest

logger = logging.getLogger(__name__)


class ComparisonRecord(Stored):
    """The parent run of a comparison, so that the same command finds it again."""

    run_id: str
    started: float
    attempt: int = 0


@flow(name="compare", persist_result=False)
def compare_flow(data: str, settings: Settings = Settings(), compare: Comparison = Comparison()) -> CompareResult:
    """Train several methods on the same splits, labels, network and budget.

    Args:
        data: A data folder or a CSV case list, as this machine sees it.
        settings: What the trainings share.
        compare: What varies between them.
    """
    trials = expand(settings, compare)
    experiment = Experiment(**dict(settings), compare=compare)
    with flow_workspace() as workspace, Meter() as meter:
        store = Store.open(workspace)
        survey_path = check(Path(data), workspace.root)
        checked = time.time()
        prepare_all(survey_path, trials, workspace.root)
        seconds = {
            "stage/check_seconds": checked - meter.started,
            "stage/prepare_seconds": time.time() - checked,
        }
        survey = Survey.read(survey_path)
        folder = workspace.root / "comparisons" / digest(experiment, survey.digest(), source_digest())
        title = f"compare on {survey.dataset.source.name}"
        parent = _parent_run(store, folder / "comparison.json", settings.experiment, title, meter.started)
        log, url = RunLog(workspace, parent.run_id, parent.attempt), store.run_url(parent.run_id)
        with live_run(store, log, meter, parent.started):
            link_runs(log, url)
            log.params(as_params(experiment) | {"data.digest": survey.digest()})
            log.metrics(seconds)
            runs = []
            for number, each in enumerate(trials, start=1):
                logger.info("Run %d of %d: %s.", number, len(trials), trial_name(each))
                named = trial.with_options(task_run_name=trial_name(each))
                runs.append(named(survey_path, each, workspace.root, parent.run_id))
            methods = summarise_methods(runs, [each.labelled for each in trials])
            page = render_report(title, methods, runs, to_yaml(experiment))
            with atomic_write(folder / "report.html") as file:
                file.write(page.encode())
            rows = [row | {"Run id": run.run_id} for row, run in zip(run_rows(runs), runs, strict=True)]
            log.files({"report.html": page, "runs.csv": to_csv(rows), "settings.yaml": to_yaml(experiment)})
            log.metrics(
                {f"dice/{m.method} {m.labelled or 'all'} labelled": m.metrics["dice"] for m in methods if m.metrics}
            )
            show_table("methods", method_rows(methods))
    return CompareResult(
        run_id=parent.run_id, run_url=url, runs=tuple(runs), methods=methods, report=folder / "report.html"
    )


@uncached_task
def trial(survey: Path, settings: Settings, workspace: Path, parent_run_id: str) -> TrainResult:
    with Meter() as meter:
        store = Store.open(Workspace(workspace))
        return run_trial(store, Survey.read(survey), settings, meter, parent_run_id=parent_run_id)


def expand(settings: Settings, compare: Comparison) -> list[Settings]:
    """Every training of a comparison. Methods vary fastest, so that an early stop leaves whole sets."""
    if settings.fold == "all" and not compare.folds:
        raise InputError("A comparison needs held-out cases, and --fold all leaves none. Give --folds.")
    axes = {
        "fold": compare.folds or [settings.fold],
        "labelled": compare.labelled or [settings.labelled],
        "seed": range(settings.seed, settings.seed + compare.seeds),
        "method": compare.methods,
    }
    return [
        validated(Settings, dict(settings) | dict(zip(axes, values, strict=True)), "the comparison")
        for values in itertools.product(*map(dict.fromkeys, axes.values()))
    ]


def _parent_run(store: Store, path: Path, experiment: str, title: str, started: float) -> ComparisonRecord:
    known = ComparisonRecord.read(path) if path.exists() else None
    if known and store.has_run(known.run_id):
        record = known.model_copy(update={"attempt": known.attempt + 1})
    else:
        record = ComparisonRecord(run_id=store.create_run(experiment, title, started), started=started)
    record.write(path)
    return record

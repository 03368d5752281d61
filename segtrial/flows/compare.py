"""The `compare` flow."""

import logging
import shlex
import time
from collections import defaultdict
from datetime import timedelta
from pathlib import Path
from typing import Literal

from prefect import flow

from segtrial.config import Comparison, Experiment, Settings
from segtrial.config_file import to_yaml
from segtrial.data.survey import Survey
from segtrial.errors import InputError, SegtrialError
from segtrial.evaluation.report import STUDY_FILE
from segtrial.evaluation.results import CompareResult, Failure, RunsFailed
from segtrial.evaluation.study import Entry, Picture, Study
from segtrial.flows.fan_out import fan_out, gather, has_workers, shares
from segtrial.flows.presence import flow_workspace
from segtrial.flows.trial import child_trial
from segtrial.tasks.artifacts import link_runs
from segtrial.tasks.check import check
from segtrial.tasks.illustrate import illustrate
from segtrial.tasks.plan_all import plan_all
from segtrial.tasks.prepare_all import prepare_all
from segtrial.tasks.report import report
from segtrial.text import without_passwords
from segtrial.tracking.live import live_run, reconcile
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.provenance import source_digest
from segtrial.tracking.resources import Meter
from segtrial.tracking.scores import as_params
from segtrial.tracking.store import Store
from segtrial.tracking.studies import parent_run
from segtrial.training.design import Trial, caveats, expand
from segtrial.training.run import Run
from segtrial.workspace import digest

logger = logging.getLogger(__name__)

_MOST_PICTURES = 6


@flow(name="compare", persist_result=False)
def compare_flow(data: str, settings: Settings = Settings(), compare: Comparison = Comparison()) -> CompareResult:
    """Train several methods on the same splits, labels, network and budget.

    Args:
        data: A data folder or a CSV case list, as this machine sees it.
        settings: What the trainings share.
        compare: What varies between them.
    """
    trials, experiment = expand(settings, compare), Experiment(**dict(settings), compare=compare)
    with flow_workspace() as workspace, Meter() as meter:
        store, root = Store.open(workspace), workspace.root
        survey_path = check(Path(data), root)
        survey, checked = Survey.read(survey_path), time.time()
        # On a worker, whose devices the plan must suit.
        [(trials, seconds)] = gather(plan_all, {"plan": (survey_path, trials, root)})
        _announce(trials, seconds)
        parts = shares("prepare", len(survey.cases))
        gather(prepare_all, {name: (survey_path, trials, root, share) for name, share in parts.items()})
        stages = {"stage/check_seconds": checked - meter.started, "stage/prepare_seconds": time.time() - checked}

        folder = root / "comparisons" / digest(experiment, survey.digest(), source_digest())
        title = f"Comparison on {survey.dataset.source.name}"
        parent = parent_run(store, folder, settings.experiment, title, meter.started)
        if workspace.is_locked(f"run-{parent.run_id}"):
            raise InputError(f"This comparison is already running in {root}. Wait for it, or change --seed.")
        log, url = RunLog(workspace, parent.run_id, parent.attempt), store.run_url(parent.run_id)
        with live_run(store, log, meter, parent.started):
            link_runs(log, url)
            log.params(as_params(experiment) | {"data.digest": survey.digest()})
            log.metrics(stages)
            entries, failures = _train_all(trials, survey_path, root, parent.run_id)
            if failures:
                # A process that died has left its run RUNNING.
                reconcile(store)
            study = Study(
                title=title,
                command=shlex.join(["segtrial", "compare", str(survey.dataset.source), "-c", "settings.yaml"]),
                settings=to_yaml(experiment.model_dump(mode="json", exclude={"cluster", "retrain", "tune", "method"})),
                matched_by=_matched_by(trials),
                variants=tuple(dict.fromkeys(trial.variant for trial in trials)),
                caveats=tuple(caveats(trials)),
                entries=tuple(entry for _, entry in entries),
                failures=tuple(failures),
                pictures=tuple(_pictures(entries)),
            )
            study.write(folder / STUDY_FILE)
            result = study.result(parent.run_id, url, report(folder, log))
            if failures:
                raise RunsFailed(result)
    return result


def _matched_by(trials: list[Trial]) -> Literal["steps", "wall time"]:
    return "steps" if trials[0].settings.steps else "wall time"


def _announce(trials: list[Trial], seconds: list[float]) -> None:
    left = f"About {timedelta(seconds=round(sum(seconds)))} of training" if seconds else "Nothing is left to train"
    logger.info(
        "%d run(s), matched by %s; %d finished already. %s%s.",
        *(
            len(trials),
            _matched_by(trials),
            len(trials) - len(seconds),
            left,
            ", shared among the workers" * has_workers(),
        ),
    )


def _train_all(
    trials: list[Trial], survey: Path, workspace: Path, parent_run_id: str
) -> tuple[list[tuple[Path, Entry]], list[Failure]]:
    """Each finished run's folder and entry, in the order of the trials, and the failures."""
    calls = {trial.name: (survey, trial, workspace, parent_run_id) for trial in trials}
    folders, failures = {}, []
    for number, (name, outcome) in enumerate(fan_out(child_trial, calls), start=1):
        if isinstance(outcome, Exception):
            error = str(outcome) if isinstance(outcome, SegtrialError) else f"{type(outcome).__name__}: {outcome}"
            failures.append(Failure(run=name, error=without_passwords(error)))
            logger.warning("Run %d of %d failed (%s). %s", number, len(trials), name, failures[-1].error)
        else:
            folders[name] = outcome
            logger.info("Run %d of %d is done (%s).", number, len(trials), name)
    done = [(folders[trial.name], trial.arm) for trial in trials if trial.name in folders]
    return [(folder, Run(folder).read().entry(arm)) for folder, arm in done], failures


def _pictures(entries: list[tuple[Path, Entry]]) -> list[Picture]:
    """One for each variant and label budget, from its first fold and seed."""
    repeats: dict[str, tuple] = {}
    groups = defaultdict(list)
    for folder, entry in entries:
        setting, repeat = entry.arm.setting(), (entry.result.fold, entry.result.seed)
        if any(row.reference_ml for row in entry.result.cases) and repeats.setdefault(setting, repeat) == repeat:
            groups[setting].append((folder, entry))
    calls = {f"draw {name}": tuple(map(list, zip(*group, strict=True))) for name, group in groups.items()}
    return gather(illustrate, dict(list(calls.items())[:_MOST_PICTURES]))

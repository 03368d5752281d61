"""The `retrain` flow: the chain, with a gate before the champion changes."""

import logging
import time
from contextlib import nullcontext
from pathlib import Path

from prefect import flow

from segtrial.config import Retraining, Settings
from segtrial.data.scans import Finding
from segtrial.data.splits import split_cases
from segtrial.data.survey import Survey
from segtrial.errors import InputError
from segtrial.evaluation.results import RetrainResult
from segtrial.flows.presence import flow_workspace
from segtrial.flows.trial import run_trial
from segtrial.inference.model import SavedModel
from segtrial.tasks.collect import collect
from segtrial.tasks.judge import judge
from segtrial.tasks.notify import load_block, notify
from segtrial.tasks.register import model_name
from segtrial.tracking.champion import current_champion, find_champion, sole_access
from segtrial.tracking.registry import model_folder
from segtrial.tracking.resources import Meter
from segtrial.tracking.store import Store
from segtrial.training.budget import plan_run, with_budget
from segtrial.training.design import Trial
from segtrial.training.lineage import require_comparable, with_plan_of
from segtrial.training.recipe import checked_labels
from segtrial.workspace import Stored, Workspace, digest

logger = logging.getLogger(__name__)


class Attempt(Stored):
    """A model's last retraining that reached a decision."""

    request: str
    """A digest of its data and settings."""
    run_id: str
    decision: str


@flow(name="retrain", persist_result=False)
def retrain_flow(data: str, settings: Settings = Settings(), retrain: Retraining = Retraining()) -> RetrainResult:
    """Train a challenger on the data as it is now, and make it the champion only if it is better.

    Args:
        data: A data folder or a CSV case list, as this machine sees it.
        settings: How to train. What is left empty follows the champion's plan.
        retrain: The gate, and where to post the decision.
    """
    name = model_name(settings, Path(data).expanduser().resolve())
    if retrain.notify:
        load_block(retrain.notify)
    try:
        with flow_workspace() as workspace, sole_access(workspace, name):
            result = _retrain(workspace, Path(data), name, settings, retrain)
    except Exception as error:
        if retrain.notify:
            notify(retrain.notify, f"{name}: failed", f"{name}: failed. {error}")
        raise
    summary = "\n".join([f"{name}: {result.decision}. {result.reason}", *(f"Skipped {s}" for s in result.skipped)])
    logger.info("%s: %s. %s", name, result.decision, result.reason)
    if retrain.notify and (result.decision != "unchanged" or result.skipped):
        notify(retrain.notify, f"{name}: {result.decision}", summary)
    return result


def _retrain(workspace: Workspace, data: Path, name: str, settings: Settings, rules: Retraining) -> RetrainResult:
    if settings.fold == "all":
        raise InputError("The gate needs held-out cases, and --fold all leaves none. Give a fold.")
    store, path = Store.open(workspace), workspace.root / "retraining" / f"{digest(name)}.json"
    champion = find_champion(store, name)
    with Meter() as meter:
        survey_path, skipped = collect(data, rules.settle_seconds, workspace.root)
        survey, checked = Survey.read(survey_path), time.time() - meter.started
        # Without the defaults, a setting that a later version adds does not count as a change.
        chosen = rules.model_dump(exclude_defaults=True, exclude={"notify", "settle_seconds"})
        subjects = [case.case.subject for case in survey.cases]
        request = digest(
            survey.digest(), survey.dataset.folds, subjects, settings.model_dump(exclude_defaults=True), chosen
        )
        last = Attempt.read(path) if path.exists() else None
        if last and last.request == request and store.has_run(last.run_id):
            reason = f"The data and settings are those of the last attempt, which was {last.decision}."
            return _unchanged(store, name, reason, skipped)
        settings = settings.model_copy(update={"name": name})
        with model_folder(f"models:/{name}/{champion.version}", workspace) if champion else nullcontext() as folder:
            reigning = SavedModel.read(folder) if folder else None
            planned = _challenger_settings(reigning, survey, settings, workspace) if reigning else settings
            ancestor = reigning if rules.start == "champion" else None
            run, trained = run_trial(
                store, survey, Trial(settings=planned), meter, ancestor=ancestor, check_seconds=checked
            )
            if champion and champion.run_id == trained.run_id:
                return _unchanged(store, name, "These data and settings give the champion itself.", skipped)
            evidence = judge(run.folder, folder, name, rules)
    Attempt(request=request, run_id=trained.run_id, decision=evidence.decision).write(path)
    return RetrainResult(
        decision=evidence.decision,
        reason=evidence.reason,
        **dict(current_champion(store, name)),
        skipped=tuple(skipped),
        challenger=trained,
        evidence=evidence,
    )


def _challenger_settings(champion: SavedModel, survey: Survey, settings: Settings, workspace: Workspace) -> Settings:
    settings = with_plan_of(champion.card, settings, all(1 in case.image.shape for case in survey.cases))
    plan = plan_run(split_cases(survey, settings, workspace), with_budget(settings), workspace)
    labels = checked_labels(survey, settings)
    require_comparable(champion.card, plan, labels, len(survey.cases[0].image.channels), settings.window)
    return settings


def _unchanged(store: Store, name: str, reason: str, skipped: list[Finding]) -> RetrainResult:
    return RetrainResult(
        decision="unchanged", reason=reason, **dict(current_champion(store, name)), skipped=tuple(skipped)
    )

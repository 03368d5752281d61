"""The `retrain` flow: the chain, with a gate before the champion changes."""

import logging
import time
from contextlib import nullcontext
from pathlib import Path

from prefect import flow

from segtrial.config import Retraining, Settings
from segtrial.data.scans import Finding
from segtrial.data.survey import Survey
from segtrial.errors import InputError
from segtrial.experiments.results import RetrainResult
from segtrial.experiments.retraining import Attempt, attempt_path, challenger_settings, request_digest, why_unchanged
from segtrial.experiments.runs import RunSpec
from segtrial.flows.train import train_run
from segtrial.inference.model import SavedModel
from segtrial.orchestration.presence import flow_workspace
from segtrial.planning.method import with_method
from segtrial.plugins.loading import require_loaded
from segtrial.tasks.collect import collect
from segtrial.tasks.judge import judge
from segtrial.tasks.notify import load_block, notify
from segtrial.tracking.champion import current_champion, find_champion, sole_access
from segtrial.tracking.registry import model_folder, model_name
from segtrial.tracking.resources import Meter
from segtrial.tracking.store import Store
from segtrial.workspace import Workspace

logger = logging.getLogger(__name__)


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
    require_loaded(settings.plugins)
    store, path = Store.open(workspace), attempt_path(workspace, name)
    champion = find_champion(store, name)
    with Meter() as meter:
        survey_path, skipped = collect(data, rules.settle_seconds, workspace.root)
        survey, checked = Survey.read(survey_path), time.time() - meter.started
        settings = with_method(survey, settings, workspace)
        request = request_digest(survey, settings, rules)
        if reason := why_unchanged(path, request, store.has_run):
            return _unchanged(store, name, reason, skipped)
        settings = settings.model_copy(update={"name": name})
        with model_folder(f"models:/{name}/{champion.version}", workspace) if champion else nullcontext() as folder:
            champion_model = SavedModel.read(folder) if folder else None
            spec = RunSpec(
                settings=challenger_settings(champion_model, survey, settings, workspace)
                if champion_model
                else settings
            )
            ancestor = champion_model if rules.start == "champion" else None
            run, trained = train_run(store, survey, spec, meter, ancestor=ancestor, check_seconds=checked)
            if champion and champion.run_id == trained.run_id:
                return _unchanged(store, name, "These data and settings give the champion itself.", skipped)
            evidence = judge(survey_path, run, folder, name, rules)
    Attempt(request=request, run_id=trained.run_id, decision=evidence.decision).write(path)
    return RetrainResult(
        decision=evidence.decision,
        reason=evidence.reason,
        **dict(current_champion(store, name)),
        skipped=tuple(skipped),
        challenger=trained,
        evidence=evidence,
    )


def _unchanged(store: Store, name: str, reason: str, skipped: list[Finding]) -> RetrainResult:
    return RetrainResult(
        decision="unchanged", reason=reason, **dict(current_champion(store, name)), skipped=tuple(skipped)
    )

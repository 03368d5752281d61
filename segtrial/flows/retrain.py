"""The `retrain` flow: the chain, with a gate before the champion changes."""

import logging
import time
from contextlib import suppress
from pathlib import Path

from segtrial.data.splits import split_cases
from segtrial.data.survey import Survey
from segtrial.errors import InputError, SegtrialError
from segtrial.flows.train import train_run
from segtrial.models.saved import SavedModel
from segtrial.orchestration.artifacts import show_summary
from segtrial.orchestration.flow_states import flow_workspace
from segtrial.orchestration.forms import Skipped, flow_with_form, is_scheduled
from segtrial.plugins.loading import require_loaded
from segtrial.prediction.results import Predictions
from segtrial.retraining.challenger import challenger_recipe, request_digest
from segtrial.retraining.history import Attempt, History
from segtrial.retraining.incoming import IncomingFolders, review_url
from segtrial.retraining.results import RetrainResult
from segtrial.retraining.reviewed import fates
from segtrial.runs.starting import StartOptions
from segtrial.settings import Retraining, Settings
from segtrial.storage.workspace import Workspace
from segtrial.tasks.retrain import collect, judge, load_block, notify, segment_incoming
from segtrial.tracking.champion import BeingRetrained, current_champion, read_version, sole_access
from segtrial.tracking.models import fetch_ancestor
from segtrial.tracking.pages import Page, prediction_lists, retraining_page
from segtrial.tracking.registry import model_name
from segtrial.tracking.resources import Meter
from segtrial.tracking.store import Store

logger = logging.getLogger(__name__)


@flow_with_form("retrain")
def retrain_flow(data: str, settings: Settings = Settings(), retrain: Retraining = Retraining()) -> RetrainResult:
    """Train a challenger on the data as it is now, and make it the champion only if it is better.

    Args:
        data: A data folder or a CSV case list, as this machine sees it.
        settings: How to train. What is left empty follows the champion's plan.
        retrain: The gate, where to post the decision, and a folder of scans for the champion to segment.
    """
    name = model_name(settings, Path(data).expanduser().resolve())
    if retrain.notify:
        load_block(retrain.notify)
    try:
        with flow_workspace() as workspace, sole_access(workspace, name):
            incoming = IncomingFolders.of(retrain, name, Path(data), workspace)
            try:
                result = _retrain(workspace, Path(data), name, settings, retrain, incoming)
            except Exception:
                # The champion is still good, and people are waiting for its masks. The first error is the one to show.
                with suppress(SegtrialError):
                    _segment(workspace, Path(data), name, settings, retrain, incoming)
                raise
            if incoming:
                incoming.note_retraining(result.decision, result.reviewed)
            _announce(name, result, retrain)
            masks = _segment(workspace, Path(data), name, settings, retrain, incoming)
            result = result.model_copy(update={"incoming": masks})
            show_summary(retraining_page(Store.open(workspace), name, result, review_url(name)))
    except Exception as error:
        if isinstance(error, BeingRetrained) and is_scheduled():
            raise Skipped(f"The last retraining of '{name}' is still at work.") from None
        if retrain.notify:
            notify(retrain.notify, f"{name}: failed", f"{name}: failed. {error}")
        raise
    return result


def _announce(name: str, result: RetrainResult, rules: Retraining) -> None:
    lines = [f"{name}: {result.decision}. {result.reason}"]
    logger.info("%s", lines[0])
    lines += [f"Skipped {finding}" for finding in result.skipped]
    for fate in result.reviewed:
        logger.info("Reviewed case %s: %s. %s", fate.case, fate.use, fate.reason)
    if not result.champion_uri:
        lines.append("There is no champion.")
    if rules.notify and (result.decision != "unchanged" or len(lines) > 1):
        notify(rules.notify, f"{name}: {result.decision}", "\n".join(lines))


def _segment(
    workspace: Workspace, data: Path, name: str, settings: Settings, rules: Retraining, incoming: IncomingFolders | None
) -> Predictions | None:
    masks = segment_incoming(incoming, data, name, settings, rules, workspace.root) if incoming else None
    if masks and rules.notify:
        page = Page(
            f"{name}: {masks.headline()}",
            {"Review page": masks.review, "Review app": review_url(name)},
            lists=prediction_lists(masks),
        )
        notify(rules.notify, f"{name}: new masks", page.text({}))
    return masks


def _retrain(
    workspace: Workspace, data: Path, name: str, settings: Settings, rules: Retraining, incoming: IncomingFolders | None
) -> RetrainResult:
    if settings.fold == "all":
        raise InputError("The gate needs held-out cases, and --fold all leaves none. Give a fold.")
    require_loaded(settings.plugins)
    if settings.start_from and rules.start == "champion":
        raise InputError("Give --from or retrain.start=champion, not both.")
    store, history = Store.open(workspace), History(workspace, name)
    settings, given = fetch_ancestor(settings, workspace)
    version = current_champion(store, name).champion_version
    champion = read_version(store, name, version) if version else None
    content, last = champion.content() if champion else None, history.last_attempt()

    def ended(decision: str, reason: str, **outcome: object) -> RetrainResult:
        values = dict(current_champion(store, name)) | outcome | {"reviewed": reviewed}
        return RetrainResult.model_validate(values | {"decision": decision, "reason": reason, "skipped": skipped})

    with Meter() as meter:
        channels = known.card.channel_names if (known := champion or given) else ()
        survey_path, skipped, candidates = collect(
            data, rules.settle_seconds, workspace.root, settings, incoming, channels
        )
        survey, checked = Survey.read(survey_path), time.time() - meter.started
        cases = split_cases(survey, settings, workspace)
        request, split = request_digest(survey, settings, rules, champion), cases.digest()
        reviewed = tuple(fates(candidates, survey, cases, settings, workspace))
        if reason := history.why_unchanged(request, split, content, store.has_run):
            return ended("unchanged", reason)
        if rules.start == "champion" and not champion:
            logger.warning("'%s' has no champion to start from, so this run starts from random weights.", name)
        ancestor, named = champion if rules.start == "champion" else given, settings.model_copy(update={"name": name})
        recipe = challenger_recipe(named, survey, workspace, ancestor, champion)
        run, trained = train_run(store, survey, recipe, StartOptions(ancestor), meter, checked)
        challenger = SavedModel.read(run.model).content()
        if challenger == content:
            moved = last is not None and last.champion != content
            result = ended("rejected" if moved else "unchanged", "These data and settings give the champion itself.")
        else:
            evidence = judge(survey_path, run, version, name, rules)
            lost = "The earlier champion was removed in MLflow. " if last and last.champion and not champion else ""
            result = ended(evidence.decision, lost + evidence.reason, challenger=trained, evidence=evidence)
    history.record(
        Attempt(
            request=request,
            split=split,
            run_id=trained.run_id,
            decision=result.decision,
            challenger=challenger,
            champion=challenger if result.decision == "promoted" else content,
        )
    )
    return result

"""The tasks of a retraining: collect the usable scans, judge the challenger, segment new scans, and notify."""

import logging
from pathlib import Path

from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.core import Block
from prefect.blocks.notifications import AppriseNotificationBlock, CustomWebhookNotificationBlock  # noqa: F401

from segtrial.data.arrivals import survey_usable
from segtrial.data.checking import with_data_warnings
from segtrial.data.findings import Finding
from segtrial.data.layouts import find_cases
from segtrial.data.survey import Survey, keep_survey
from segtrial.errors import InputError, SegtrialError
from segtrial.inference.segmenter import Segmenter
from segtrial.orchestration.artifacts import show_least_trusted, show_table
from segtrial.orchestration.task_support import progress, uncached_task
from segtrial.prediction.results import Predictions
from segtrial.retraining.challenger import gather_evidence
from segtrial.retraining.incoming import IncomingFolders
from segtrial.retraining.results import Evidence
from segtrial.retraining.reviewed import Candidate, problems, with_reviewed
from segtrial.runs.folder import RunFolder
from segtrial.settings import Retraining, Settings
from segtrial.storage.workspace import Workspace
from segtrial.text import without_passwords
from segtrial.tracking.champion import apply_decision, current_champion, read_version
from segtrial.tracking.registry import find_version
from segtrial.tracking.store import Store

logger = logging.getLogger(__name__)


@uncached_task
def collect(
    data: Path,
    settle_seconds: float,
    workspace: Path,
    settings: Settings = Settings(),
    incoming: IncomingFolders | None = None,
    channels: tuple[str, ...] = (),
) -> tuple[Path, list[Finding], list[Candidate]]:
    """Survey the usable cases, with the reviewed ones. Return the survey's path, what was skipped, and the reviewed.

    `channels` are the names of the champion's channels, in whose order the cases are read.
    """
    dataset = find_cases(data, settings.reading, labels=settings.labels, channels=channels)
    with progress("Checking") as update:
        survey, skipped = survey_usable(dataset, settle_seconds, Workspace(workspace), update)
    candidates: list[Candidate] = []
    if incoming:
        records = incoming.records()
        survey, candidates = with_reviewed(survey, incoming, records, settings, Workspace(workspace))
        skipped = [*dict.fromkeys([*skipped, *survey.errors]), *problems(candidates, incoming.masks)]
        skipped += incoming.strays(records)
    for finding in skipped:
        logger.warning("Skipped %s", finding)
    path = keep_survey(with_data_warnings(survey, settings.labels, Workspace(workspace)), Workspace(workspace))
    return path, skipped, candidates


@uncached_task
def judge(survey: Path, challenger: RunFolder, champion: str | None, name: str, rules: Retraining) -> Evidence:
    """Score the challenger against the champion, whose version is `champion`, and promote or reject it."""
    store, run_id = Store.open(challenger.workspace), challenger.read().run_id
    if (version := find_version(store, name, run_id)) is None:
        raise SegtrialError(
            f"The model of run {run_id} is not in the registry. Run this again once MLflow takes its files."
        )
    # If the gate dies, its challenger must not look like a model that someone trained for use.
    store.client.set_model_version_tag(name, version, "segtrial.decision", "undecided")
    rival = read_version(store, name, champion) if champion else None
    evidence = gather_evidence(Survey.read(survey), challenger, rival, version, rules)
    evidence = apply_decision(store, name, run_id, evidence, champion)
    show_table("decision", [{"Version": version, "Decision": evidence.decision, "Reason": evidence.reason}])
    return evidence


@uncached_task
def segment_incoming(
    incoming: IncomingFolders, data: Path, name: str, settings: Settings, rules: Retraining, workspace: Path
) -> Predictions | None:
    """Have the champion draw the masks that are due. Return None if there is no champion, or none is due."""
    store = Store.open(Workspace(workspace))
    if not (version := current_champion(store, name).champion_version):
        logger.warning("'%s' has no champion yet, so the scans in %s wait.", name, incoming.scans)
        return None
    champion = Segmenter.load(read_version(store, name, version))
    champion.name = f"models:/{name}/{version}"
    labelled = {path for case in find_cases(data, settings.reading).cases if case.label for path in case.images}
    with progress("Predicting") as update:
        result = incoming.segment(champion, rules.settle_seconds, labelled, store.workspace, update)
    if result:
        show_least_trusted(result)
    return result


def load_block(slug: str) -> NotificationBlock:
    """Load a notification block. Prefect finds only the kinds whose module was imported, hence the import above."""
    try:
        block = Block.load(slug)
    except (ValueError, KeyError) as error:
        raise InputError(
            f"retrain.notify names '{slug}', which is not a Prefect block. Create one under Blocks in the "
            "Prefect UI, and name it as TYPE/NAME, such as slack-webhook/lab."
        ) from error
    if not isinstance(block, NotificationBlock):
        raise InputError(f"retrain.notify names '{slug}', which is not a notification block. Name a webhook's.")
    return block


@uncached_task
def notify(slug: str, subject: str, body: str) -> None:
    """Post a message through a notification block. A failure is only a warning, as it changes no decision."""
    try:
        block = load_block(slug)
        with block.raise_on_failure():
            # Declared async, but it runs to its end when called from plain code.
            block.notify(without_passwords(body), subject)  # type: ignore[unused-coroutine]
    except Exception as error:  # The error's text may hold the webhook's address, which is a secret.
        logger.warning("The notification through %s failed (%s). Check that block.", slug, type(error).__name__)

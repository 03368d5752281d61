"""What a run shows in the Prefect UI, and the links between Prefect and MLflow."""

import base64
import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

import httpx
from prefect.artifacts import create_image_artifact, create_link_artifact, create_markdown_artifact
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import LogCreate
from prefect.runtime import flow_run
from prefect.settings import get_current_settings

from segtrial.evaluation.scores import ScoreResult, Scores, score_fields
from segtrial.orchestration.flow_states import prefect_answers, prefect_ui
from segtrial.orchestration.task_support import comparison_run_name
from segtrial.prediction.folder import MaskFolder
from segtrial.prediction.results import Predictions
from segtrial.reporting.tables import Row, label_rows, lesion_rows, size_rows
from segtrial.storage.records import digest
from segtrial.text import is_loopback, markdown_text
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.pages import Page
from segtrial.tracking.scores import log_scores, log_warnings

logger = logging.getLogger(__name__)

PICTURES_SETTING = "SEGTRIAL_PREFECT_PICTURES"
_WORST = 3
_MEDIAN_CASE = "median-case", "The prediction in colour, and the reference in white"
_MEDIAN_PAIR = "median-pair", "The fixed, moving and warped scans, and the deformed grid"
_IN_MLFLOW, _IN_PREFECT = "Open this run in MLflow", "Open this run in Prefect"
_HOW_TO_OPEN = (
    "No server was running when this page was written, so its links name the default ports. Start segtrial up, and "
    "change the port in the address if you gave it another."
)


def link_runs(log: RunLog, run_url: str) -> None:
    """Point the current flow run and an MLflow run at each other."""
    log.tags({"prefect.flow_run_id": flow_run.id, "prefect.flow_run_url": _flow_url()})
    describe_run(log, Page(""))
    if not comparison_run_name():
        _show(create_link_artifact, run_url, "mlflow-run", link_text=_IN_MLFLOW, description="Metrics and resource use")


def describe_run(log: RunLog, page: Page) -> None:
    """Set the description of a run in MLflow."""
    log.tags({"mlflow.note.content": _with_advice(page).markdown({_IN_PREFECT: _flow_url()})})


def show_summary(page: Page, run_url: str | None = None) -> None:
    """Show a run's summary in Prefect. `run_url` is the run's page in MLflow."""
    page, links = _with_advice(page), {_IN_MLFLOW: run_url} if run_url else {}
    _show(create_markdown_artifact, page.markdown(links), "summary", description=markdown_text(page.headline))
    _lead_log_with(page.text(links))


def show_scores(log: RunLog, scores: Scores) -> None:
    """Log the scores and their warnings to MLflow, and show the scores in Prefect."""
    if scores.scored_cases:
        log_scores(log, scores, scores.pictures)
        result = ScoreResult(**score_fields(scores))
        show_table("scores", label_rows(result))
        show_table("lesions", lesion_rows(result.lesions()))
        show_table("lesion-sizes", size_rows(result.lesions()))
    show_median(scores.pictures.get("median"))
    log_warnings(log, scores.warnings)


def show_median(png: bytes | None, of_pairs: bool = False) -> None:
    """Show the picture of the case, or of the registered pair, that has the median score."""
    if png is None:
        return
    if not may_show_scans():
        logger.info("Pictures of scans are not sent to Prefect on another machine. %s=1 sends them.", PICTURES_SETTING)
        return
    key, description = _MEDIAN_PAIR if of_pairs else _MEDIAN_CASE
    show_picture(key, png, description)


def show_picture(key: str, png: bytes, description: str) -> None:
    _show(create_image_artifact, f"data:image/png;base64,{base64.b64encode(png).decode()}", key, description)


def may_show_scans() -> bool:
    """Whether pictures of scans may go to Prefect. By default they go only to a server on this machine."""
    if chosen := os.environ.get(PICTURES_SETTING):
        return chosen.lower() in ("1", "true", "yes")
    return is_loopback(urlsplit(get_current_settings().api.url or "").hostname or "")


def show_table(key: str, rows: Sequence[Row]) -> None:
    if rows:
        lines = [list(rows[0]), ["---"] * len(rows[0]), *(map(markdown_text, row.values()) for row in rows)]
        table = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
        _show(create_markdown_artifact, table, key, description="Results")


def show_least_trusted(result: Predictions) -> None:
    show_table("least-trusted", result.least_trusted()[:_WORST])
    if may_show_scans():
        records = (MaskFolder(mask.parent).of_mask(mask.name) for mask in result.outputs)
        waiting = {each.case: each.assessment for each in records if each and each.is_untouched}
        worst = sorted(waiting.items(), key=lambda item: item[1].confidence)[:_WORST]
        for rank, (case, review) in enumerate(worst, start=1):
            caption = markdown_text(f"{case}, confidence {review.confidence:.2f}")
            _show(create_image_artifact, f"data:image/webp;base64,{review.picture}", f"least-trusted-{rank}", caption)


def _lead_log_with(text: str) -> None:
    """Put text at the top of the flow run's log, by dating it at the run's start.

    The run's page opens on its log, oldest line first, and shows artifacts in no fixed order.
    """
    entry = LogCreate(
        name="summary",
        level=logging.INFO,
        message=text,
        timestamp=flow_run.scheduled_start_time,
        flow_run_id=flow_run.id,
    )
    # If Prefect is away, the warning about the summary's artifact has said so.
    with suppress(httpx.HTTPError):
        if prefect_answers():
            with get_client(sync_client=True) as client:
                client.create_logs([entry])


def _flow_url() -> str:
    return f"{prefect_ui()}/runs/flow-run/{flow_run.id}"


def _with_advice(page: Page) -> Page:
    if os.environ.get("SEGTRIAL_PREFECT_EMBEDDED") or not os.environ.get("MLFLOW_TRACKING_URI", "").startswith("http"):
        return replace(page, lists={**page.lists, "If a link does not open": [_HOW_TO_OPEN]})
    return page


def _show(create: Callable[..., object], content: str, key: str, description: str, **texts: str) -> None:
    """Create an artifact in Prefect. If Prefect is down, only warn, so that a finished training is not lost."""
    if member := comparison_run_name():
        # Prefect allows only these characters in a key. The digest keeps apart the names that lose others.
        words = re.sub(r"[^a-z0-9]+", "-", member.lower()).strip("-")
        key, description = f"{key}-{words}-{digest(member)[:4]}", markdown_text(member)
    with suppress(httpx.HTTPError):
        if prefect_answers():
            create(content, key=key, description=description, **texts)
            return
    logger.warning("Prefect did not take the artifact '%s', so its UI lacks it.", key)

"""What a run shows in the Prefect UI, and the links between Prefect and MLflow."""

import base64
import html
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence

import httpx
from prefect.artifacts import create_image_artifact, create_link_artifact, create_markdown_artifact
from prefect.runtime import flow_run
from prefect.settings import get_current_settings

from segtrial.evaluation.scores import ScoreResult, Scores, score_fields
from segtrial.reporting.tables import Row, label_rows
from segtrial.text import without_credentials
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.provenance import provenance
from segtrial.tracking.scores import log_scores, log_warnings

logger = logging.getLogger(__name__)


def link_runs(log: RunLog, run_url: str) -> None:
    """Point the current flow run and an MLflow run at each other, and say which code and hardware ran."""
    # On segtrial's own servers, a link without /v2 opens the old UI and its notice of removal.
    own = os.environ.get("SEGTRIAL_PREFECT_UI_URL")
    address = f"{without_credentials(own)}/v2" if own else without_credentials(get_current_settings().ui_url or "")
    flow_url = f"{address}/runs/flow-run/{flow_run.id}"
    links = {
        "prefect.flow_run_id": flow_run.id,
        "prefect.flow_run_url": flow_url,
        "mlflow.note.content": f"[Open this run in Prefect]({flow_url})",
    }
    log.tags(provenance() | links)
    link = {"link_text": "Open this run in MLflow", "description": "Metrics, resource use and the model"}
    _show(create_link_artifact, run_url, "mlflow-run", **link)


def show_scores(log: RunLog, scores: Scores) -> None:
    """In MLflow and in Prefect, with the warnings."""
    if scores.cases:
        log_scores(log, scores, scores.pictures)
        show_table("scores", label_rows(ScoreResult(**score_fields(scores))))
        show_picture("median-case", scores.pictures["median"], "The reference and predicted outlines")
    log_warnings(log, scores.warnings)


def show_table(key: str, rows: Sequence[Row]) -> None:
    if rows:
        lines = [
            list(rows[0]),
            ["---"] * len(rows[0]),
            *([_as_text(cell) for cell in row.values()] for row in rows),
        ]
        table = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
        _show(create_markdown_artifact, table, key, description="Results")


def show_lists(key: str, lists: Mapping[str, Sequence[str]]) -> None:
    """Lines under their headings."""
    blocks = [
        "\n".join([f"**{_as_text(heading)}**\n", *(f"- {_as_text(line)}" for line in lines)])
        for heading, lines in lists.items()
        if lines
    ]
    if blocks:
        _show(create_markdown_artifact, "\n\n".join(blocks), key, description="Summary")


def show_picture(key: str, png: bytes, description: str) -> None:
    _show(
        create_image_artifact, f"data:image/png;base64,{base64.b64encode(png).decode()}", key, description=description
    )


def _show(create: Callable[..., object], content: str, key: str, **texts: str) -> None:
    """A finished training must not fail for want of a picture."""
    try:
        create(content, key=key, **texts)
    except httpx.HTTPError as error:
        logger.warning("Prefect did not take the artifact '%s' (%s), so its UI lacks it.", key, type(error).__name__)


def _as_text(cell: str) -> str:
    """Entities, so that no name can act as Markdown or HTML."""
    return re.sub(r"[\\`*_\[\]|!~\n:]|^[-+]", lambda found: f"&#{ord(found[0])};", html.escape(cell))

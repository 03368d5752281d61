"""Log scores and warnings in the form in which MLflow shows them."""

import logging
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from segtrial.evaluation.scores import Scores, size_records
from segtrial.storage.tables import to_csv
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.store import Store, safe_key

logger = logging.getLogger(__name__)


def log_scores(log: RunLog, scores: Scores, pictures: Mapping[str, bytes]) -> None:
    means, detections = scores.by_label(), scores.detections()
    by_label = {
        f"{metric}/{value} {safe_key(scores.label_names[value])}": figure
        for value, counts in detections.items()
        for metric, figure in {**means.get(value, {}), **counts.metrics()}.items()
    }
    log.metrics({key: figure for key, figure in (scores.summary() | by_label).items() if figure is not None})
    if sizes := size_records({scores.label_names[value]: detections[value] for value in scores.lesion_labels}):
        log.files({"lesion-sizes.csv": to_csv(sizes)})
    if held := [box.reference_in_box for box in scores.boxes if box.reference_in_box is not None]:
        log.metrics({"box/mean_reference_inside": statistics.mean(held), "box/least_reference_inside": min(held)})
        log.files({"boxes.csv": to_csv([box.model_dump() for box in scores.boxes])})
    log.files(
        {
            "cases.csv": to_csv(scores.rows()),
            **{f"pictures/{rank}.png": png for rank, png in pictures.items()},
        }
    )


def logged_median(store: Store, run_id: str) -> bytes | None:
    """The picture of a finished run's median case, if MLflow has one."""
    if (name := "pictures/median.png") not in [each.path for each in store.client.list_artifacts(run_id, "pictures")]:
        return None
    with tempfile.TemporaryDirectory() as folder:
        return Path(store.client.download_artifacts(run_id, name, folder)).read_bytes()


def log_warnings(log: RunLog, warnings: Sequence[str]) -> None:
    """Show the warnings in the terminal, and log their count as a metric and their text as a tag."""
    for warning in warnings:
        logger.warning("%s", warning)
    log.metrics({"warnings": len(warnings)})
    log.tags({"segtrial.warnings": "\n".join(warnings) or "none"})

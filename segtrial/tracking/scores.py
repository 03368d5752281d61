"""Scores and settings in the form in which MLflow shows them."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from segtrial.config import Frozen
from segtrial.config_file import to_yaml
from segtrial.evaluation.scores import Scores
from segtrial.experiments.summary import SUMMARY_FILE, Arm, ComparisonSummary
from segtrial.reporting.report import by_heading
from segtrial.reporting.tables import to_csv
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.store import safe_key
from segtrial.training.plugins_used import plugin_digest, plugin_sources
from segtrial.training.recipe import case_counts, resolve
from segtrial.training.records import PreparedRun

logger = logging.getLogger(__name__)


def log_scores(log: RunLog, scores: Scores, pictures: Mapping[str, bytes]) -> None:
    by_label = {
        f"{metric}/{value} {safe_key(scores.label_names[value])}": mean
        for value, means in scores.by_label().items()
        for metric, mean in means.items()
    }
    log.metrics(scores.summary() | by_label)
    log.files(
        {
            "cases.csv": to_csv(scores.rows()),
            **{f"pictures/{rank}.png": png for rank, png in pictures.items()},
        }
    )


def log_preparation(log: RunLog, prepared: PreparedRun) -> None:
    """The resolved settings, the split, and the source of the plug-ins."""
    settings, split = resolve(prepared.recipe.settings, prepared.recipe.card), prepared.data.split
    digests = {"data.digest": prepared.data.digest, "split.digest": split.digest()}
    counts = {f"cases.{part}": count for part, count in case_counts(split, settings).items()}
    log.params(as_params(settings) | digests | counts)
    log.files({"settings.yaml": to_yaml(settings), "split.json": json.dumps(split.names(), indent=1)})
    if sources := plugin_sources(settings):
        log.files({f"plugins/{name}": text for name, text in sources.items()})
        log.tags({"version.plugin_digest": plugin_digest(settings)})


def log_comparison(log: RunLog, summary: ComparisonSummary, files: Mapping[str, str]) -> None:
    """The report's files, each method's Dice, and the verdicts."""
    log.files({**files, SUMMARY_FILE: summary.dumps()})
    for each in summary.methods():
        key = f"{each.method} {Arm(each.variant, each.labelled, each.method).setting()}".replace(",", "")
        log.metrics({f"dice/{safe_key(key)}": each.metrics["dice"]} if each.metrics else {})
    lines = [f"{heading}. {each.text}" for heading, group in by_heading(summary.contrasts()).items() for each in group]
    log.tags({"segtrial.verdict": "\n".join(lines) or "none", "segtrial.matched_by": summary.matched_by})
    log_warnings(log, summary.warnings())


def log_warnings(log: RunLog, warnings: Sequence[str]) -> None:
    """In the terminal, and as a count that MLflow's table of runs can show beside the text in a tag."""
    for warning in warnings:
        logger.warning("%s", warning)
    log.metrics({"warnings": len(warnings)})
    log.tags({"segtrial.warnings": "\n".join(warnings) or "none"})


def as_params(settings: Frozen, prefix: str = "") -> dict[str, str]:
    """Settings under the dotted names that the command line takes."""
    return dict(_flattened(settings, prefix))


def _flattened(settings: Frozen, prefix: str) -> Iterator[tuple[str, str]]:
    plain: dict[str, Any] = settings.model_dump(mode="json")
    for name, value in settings:
        if isinstance(value, Frozen):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield (
                prefix + name,
                value if isinstance(value, str) else json.dumps(plain[name], ensure_ascii=False),
            )

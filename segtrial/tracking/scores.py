"""Scores and settings in the form in which MLflow shows them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from segtrial.config import Frozen
from segtrial.evaluation.scores import Scores, to_csv
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.store import safe_key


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

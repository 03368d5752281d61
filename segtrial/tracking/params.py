"""What a run was given, as MLflow's parameters and files."""

import json
from collections.abc import Iterator
from typing import Any

from segtrial.evaluation.metrics import tolerance_for
from segtrial.settings.files import to_yaml
from segtrial.settings.types import Frozen
from segtrial.text import format_size
from segtrial.tracking.outbox import RunLog
from segtrial.training.cases import case_counts
from segtrial.training.plugins_used import plugin_digest, plugin_sources
from segtrial.training.records import PreparedRun


def log_preparation(log: RunLog, prepared: PreparedRun) -> None:
    """The resolved settings, the split, and the source of the plug-ins."""
    recipe, card, split = prepared.recipe, prepared.card, prepared.data.split
    tolerance_mm = tolerance_for(recipe.request.tolerance_mm, card.usual_spacing)
    settings = recipe.as_settings().model_copy(update={"tolerance_mm": tolerance_mm})
    # What tuning cases or predictions will settle stays empty.
    if not (settings.tuning_cases or any(each.undecided for each in recipe.kinds)):
        settings = settings.model_copy(update={"keep_largest": card.keep_largest, "organs": card.organs})
    digests = {"data.digest": prepared.data.digest, "split.digest": split.digest()}
    counts = {f"cases.{part}": count for part, count in case_counts(split, recipe.method).items()}
    log.params(as_params(settings) | digests | counts)
    log.files({"settings.yaml": to_yaml(settings), "split.json": json.dumps(split.names(), indent=1)})
    if locator := card.locator:
        log.params(
            {
                "box_mm": format_size(card.plan.box_mm or ()),
                "locator.spacing": format_size(locator.plan.resampling.spacing),
            }
        )
    if pretrained := card.plan.network.pretrained:
        log.params(as_params(pretrained, "pretrained."))
    if sources := plugin_sources(settings):
        log.files({f"plugins/{name}": text for name, text in sources.items()})
        log.tags({"version.plugin_digest": plugin_digest(settings)})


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

"""Prepare a run: resample its scans, and describe the model that it will give."""

import logging
from pathlib import Path

from segtrial.data.cache import Cache
from segtrial.data.learned import without_ids
from segtrial.models.card import ModelCard
from segtrial.models.saved import SavedModel
from segtrial.storage.workspace import Workspace
from segtrial.system.machine import Progress
from segtrial.training.ancestry import ancestry_warnings, card_after_ancestor, without_seen_cases
from segtrial.training.card import make_card
from segtrial.training.cases import cases_to_prepare
from segtrial.training.plugins_used import plugin_digest
from segtrial.training.records import PreparedRun, Recipe, RunData

logger = logging.getLogger(__name__)


def prepare_run(
    recipe: Recipe,
    data: RunData,
    workspace: Workspace,
    *,
    ancestor: Path | None = None,
    card: ModelCard | None = None,
    progress: Progress | None = None,
) -> PreparedRun:
    """Resample what the cache lacks, and make the model's card.

    Args:
        ancestor: The folder of a model that the run starts from. Its cases are left out of those to score.
        card: That of a run that is resumed. It is kept as it is.
    """
    cache = Cache(workspace, recipe.plan.resampling, data.labels)
    cache.prepare(cases_to_prepare(data.split, recipe.method), progress)
    old = without_ids(SavedModel.read(ancestor), workspace).members()[0].card if ancestor else None
    if card is None:
        card = make_card(recipe, data, cache)
        if old:
            card = card_after_ancestor(old, card, takes_weights=recipe.request.start_with == "weights")
    if recipe.locator:
        Cache(workspace, recipe.locator.resampling, data.labels).prepare(data.split.labelled, progress)
    warnings = tuple(ancestry_warnings(data, old, card, workspace)) if old else ()
    for warning in warnings:
        logger.warning("%s", warning)
    data = without_seen_cases(data, old, workspace) if old else data
    return PreparedRun(recipe, card, data, workspace, plugin_digest(recipe.as_settings()), ancestor, warnings)

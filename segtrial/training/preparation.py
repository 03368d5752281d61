"""Prepare a run: choose its cases, plan it, and resample its scans."""

import logging
from pathlib import Path

from segtrial.data.cache import Cache
from segtrial.data.splits import split_cases
from segtrial.data.survey import Survey
from segtrial.errors import InputError
from segtrial.inference.segmenter import require_flips
from segtrial.models.saved import SavedModel
from segtrial.networks.builders import with_layers
from segtrial.networks.devices import training_devices
from segtrial.networks.precision import training_precision
from segtrial.planning.budget import plan_locator, plan_run, with_budget
from segtrial.planning.normalisation import ct_channels
from segtrial.planning.plan import Plan
from segtrial.planning.stages import choose_stages, foreground_ml
from segtrial.plugins.catalogue import find_method
from segtrial.settings import Settings
from segtrial.storage.records import digest
from segtrial.storage.workspace import Workspace
from segtrial.system.machine import Progress
from segtrial.training.ancestry import ancestry_warnings, descended_from, without_seen_cases
from segtrial.training.plugins_used import plugin_digest, require_names
from segtrial.training.recipe import cases_to_prepare, checked_labels, make_card, pseudo_labelled, with_locator
from segtrial.training.records import PreparedRun, Recipe, RunData

logger = logging.getLogger(__name__)


def select_data(survey: Survey, settings: Settings, workspace: Workspace) -> RunData:
    """Settings that cannot work are refused here, before they leave a failed run behind."""
    require_names(settings)
    split, source = split_cases(survey, settings, workspace), survey.dataset.source
    if find_method(settings.method).unlabelled and not pseudo_labelled(split, settings):
        raise InputError(
            f"{settings.method} needs unlabelled scans, and {source} has none to train on. "
            "Add images without masks, or hide some masks with --labelled N."
        )
    if settings.window.flip_average:
        require_flips(settings.augment.flips)
    return RunData(source, survey.digest(), split, checked_labels(survey, settings), survey.dataset.modalities)


def plan_for(data: RunData, settings: Settings, workspace: Workspace) -> Plan:
    """The run's plan. A plug-in's network is tried on the planned patch, and refused if it cannot take that."""
    box_mm = choose_stages(data.split, data.labels, settings, workspace).box_mm
    plan = plan_run(data.split, settings, workspace, box_mm)
    shape = (*plan.patch, len(data.split.labelled[0].image.channels))
    plan = plan.model_copy(update={"network": with_layers(plan.network, shape, data.labels.classes)})
    return plan.keeping_negative(not all(ct_channels(data.split.labelled, settings, data.modalities, warn=False)))


def prepare_run(
    data: RunData,
    settings: Settings,
    plan: Plan,
    workspace: Workspace,
    *,
    ancestor: Path | None = None,
    earlier: Recipe | None = None,
    progress: Progress | None = None,
) -> PreparedRun:
    """Resample what the cache lacks, and decide all that training needs to know.

    Args:
        ancestor: The folder of a model that the run starts from. Its cases are left out of those to score.
        earlier: The recipe of a run that is resumed. It is kept as it is.
    """
    cache = Cache(workspace, plan.resampling, data.labels)
    cache.prepare(cases_to_prepare(data.split, settings), progress)
    old = SavedModel.read(ancestor) if ancestor else None
    recipe = earlier or _recipe(data, settings, plan, cache, old)
    if locator := recipe.card.locator:
        Cache(workspace, locator.plan.resampling, data.labels).prepare(data.split.labelled, progress)
    if old is None:
        return PreparedRun(recipe, data, workspace, plugin_digest(settings))
    warnings = tuple(ancestry_warnings(data, old.card, recipe.card))
    for warning in warnings:
        logger.warning("%s", warning)
    return PreparedRun(
        recipe, without_seen_cases(data, old.card), workspace, plugin_digest(settings), ancestor, warnings
    )


def _recipe(data: RunData, settings: Settings, plan: Plan, cache: Cache, ancestor: SavedModel | None) -> Recipe:
    card = make_card(data.split, plan, cache, settings, data.modalities)
    if plan.box_mm:
        coarse = plan_locator(data.split, plan.resampling.slices_last, foreground_ml(data.split.labelled, data.labels))
        card = with_locator(card, coarse.keeping_negative(plan.resampling.keep_negative))
    requested = settings.model_dump(mode="json", exclude_defaults=True, exclude={"plugins", "start_from"})
    inputs = [data.digest, data.split.digest(), requested, plugin_digest(settings)]
    if ancestor:
        descendant = descended_from(ancestor.card, card)
        card = descendant if settings.start_with == "weights" else card.model_copy(update={"stages": descendant.stages})
        inputs.append(ancestor.content())
    for_this_machine = {"groups": settings.groups or len(training_devices()), "precision": training_precision(settings)}
    return Recipe(settings=with_budget(settings).model_copy(update=for_this_machine), card=card, inputs=digest(*inputs))

"""Turn the settings and the data into a run's recipe. `resolve` is the only function that decides it."""

import logging

from segtrial.data.channels import require_same_channels
from segtrial.data.labels import LabelEncoding, choose_labels
from segtrial.data.organs import label_kinds
from segtrial.data.overlaps import with_overlaps
from segtrial.data.splits import Split, split_cases
from segtrial.data.survey import Survey
from segtrial.errors import InputError
from segtrial.inference.blender import require_flips
from segtrial.models.card import ModelCard
from segtrial.models.saved import SavedModel
from segtrial.networks.builders import with_layer_description
from segtrial.networks.devices import training_devices
from segtrial.networks.precision import training_precision
from segtrial.networks.pretrained import find_pretrained
from segtrial.networks.spec import Pretrained, abilities_of
from segtrial.planning.method import recommended_method
from segtrial.planning.network import choose_network
from segtrial.planning.normalisation import ct_channels
from segtrial.planning.plan import Plan
from segtrial.planning.sizing import choose_budget, plan_locator, plan_run
from segtrial.planning.stages import choose_stages, foreground_ml
from segtrial.settings import AUTO, RESNET, UNET, Settings
from segtrial.storage.records import digest
from segtrial.storage.workspace import Workspace
from segtrial.training.ancestry import kinds_after, require_unseen_cases, settings_from_ancestor, with_plan_of
from segtrial.training.cases import cases_to_pseudo_label
from segtrial.training.memory import plan_that_fits
from segtrial.training.methods import find_method
from segtrial.training.plugins_used import plugin_digest, require_names
from segtrial.training.records import Optimisation, Recipe, RunData

logger = logging.getLogger(__name__)


def resolve(
    request: Settings,
    survey: Survey,
    workspace: Workspace,
    *,
    ancestor: SavedModel | None = None,
    champion: ModelCard | None = None,
    plan: Plan | None = None,
) -> Recipe:
    """Decide what the request leaves open. One that cannot work is refused here, before it leaves a failed run behind.

    Args:
        ancestor: The model that the run starts from. If `start_from` names it, the run has its plan too.
        champion: A model whose plan the run follows wherever the request is silent.
        plan: The plan that a comparison gives all its runs, so that workers of any speed train the same network.
    """
    if ancestor and request.start_from:
        require_same_channels(ancestor.card.channel_names, survey.dataset.channel_names, request.start_from)
    if champion:
        require_same_channels(champion.channel_names, survey.dataset.channel_names, "the champion")
    fixed = _fixed_settings(request, survey, ancestor, champion)
    require_names(fixed)
    data = select_data(survey, request, workspace)
    ct = ct_channels(data.split.labelled, fixed.normalisation, data.modalities)
    name, reason = (plan.network.name, None) if plan else choose_network(data.split, fixed, ct)
    if reason:
        logger.info("The network is %s, because %s.", name, reason)
    fixed = fixed.with_network(name)
    if request.network.weights and not abilities_of(name).pretrained:
        raise InputError(f"network.weights is for {RESNET}. Set network.name={RESNET}, or leave it out.")
    optimisation = optimisation_for(request, fixed.network.name, workspace)
    split, budget = data.split, optimisation.budget
    if ancestor and request.start_from:
        require_unseen_cases(data, ancestor.card, request, workspace)
    if request.window.flip_average:
        require_flips(request.augment.flips)
    kinds = label_kinds(split.labelled, data.labels, workspace, request.organs)
    if earlier := (ancestor.card if ancestor else champion):
        kinds = kinds_after(earlier, kinds, data.labels)
    box_mm = plan.box_mm if plan else choose_stages(split, data.labels, kinds, fixed, budget, workspace).box_mm
    is_pretrained = abilities_of(name).pretrained
    recommended = recommended_method(split, budget, kinds, two_stages=bool(box_mm), pretrained=is_pretrained)
    method = _method(request, data, recommended, test_scans=len(survey.dataset.test_scans))

    def plan_within(memory_bytes: float) -> Plan:
        return plan_run(split, fixed, budget, workspace, box_mm, memory_bytes).with_keep_negative(not all(ct))

    if plan is None:
        plan = plan_that_fits(plan_within, optimisation, method, data.labels, survey.channels)
        # A plug-in's network is tried on the planned patch, and refused if it cannot take that.
        network = with_layer_description(plan.network, (*plan.patch, survey.channels), data.labels.classes)
        if network.abilities.pretrained:
            network = network.model_copy(update={"pretrained": _pretrained(request, ancestor)})
        plan = plan.model_copy(update={"network": network})
    return Recipe(
        **dict(optimisation),
        method=method,
        loss=request.loss,
        plan=plan,
        locator=_locator(plan, data, ancestor) if box_mm else None,
        ct=tuple(ct),
        kinds=kinds,
        inputs=_inputs_digest(fixed.model_copy(update={"method": method}), data, ancestor, plan),
    )


def optimisation_for(request: Settings, network_name: str, workspace: Workspace) -> Optimisation:
    """The decisions that depend on this machine alone."""
    return Optimisation(
        request=request,
        budget=choose_budget(request, workspace),
        groups=request.groups or len(training_devices()),
        precision=training_precision(request.precision, abilities_of(network_name)),
    )


def select_data(survey: Survey, request: Settings, workspace: Workspace) -> RunData:
    split, labels = split_cases(survey, request, workspace), checked_labels(survey, request)
    dataset = survey.dataset
    return RunData(
        dataset.source,
        survey.digest(),
        split,
        labels,
        dataset.modalities,
        dataset.channel_names,
        survey.cases,
        dataset.label_names or {},
    )


def checked_labels(survey: Survey, settings: Settings) -> LabelEncoding:
    """The labels to learn. Settings that do not fit them are refused."""
    labels = choose_labels(survey.label_names(), settings.labels)
    if not settings.labels:
        labels = labels.with_regions(survey.dataset.regions)
    values = [label.value for label in labels]
    if unknown := sorted(set(settings.keep_largest or ()) - set(values)):
        raise InputError(f"keep_largest names {unknown}, but the labels' values are {values}.")
    return with_overlaps(labels, survey.cases)


def point_out_unused_scans(recipe: Recipe, split: Split) -> None:
    is_pretrained = recipe.plan.network.abilities.pretrained
    name, _ = recommended_method(split, recipe.budget, recipe.kinds, bool(recipe.locator), is_pretrained)
    if find_method(name).unlabelled and not find_method(recipe.method).unlabelled:
        logger.info(
            "This run leaves %d unlabelled scans unused. `--method auto` would learn from them, with %s.",
            len(split.unlabelled),
            name,
        )


def _fixed_settings(
    request: Settings, survey: Survey, ancestor: SavedModel | None, champion: ModelCard | None
) -> Settings:
    """What the planner may not choose: the user's own values, and those of a model whose plan the run follows."""
    fixed = (
        settings_from_ancestor(ancestor.card, request, survey.channels) if ancestor and request.start_from else request
    )
    if champion:
        fixed = with_plan_of(champion, fixed, single_slices=all(1 in case.image.shape for case in survey.cases))
    return fixed


def _method(request: Settings, data: RunData, recommended: tuple[str, str], test_scans: int) -> str:
    if request.method == AUTO:
        name, reason = recommended
        logger.info("The method is %s, because %s.", name, reason)
        return name
    if find_method(request.method).unlabelled and not cases_to_pseudo_label(data.split, request.method):
        remedy = "Add images without masks, or hide some masks with --labelled N."
        if test_scans and not request.use_test_scans:
            remedy += f" To learn from its {test_scans} test scan(s), set use_test_scans=true."
        raise InputError(f"{request.method} needs unlabelled scans, and {data.source} has none to train on. {remedy}")
    return request.method


def _pretrained(request: Settings, ancestor: SavedModel | None) -> Pretrained | None:
    """A run that takes another model's weights downloads nothing."""
    if ancestor and request.start_with == "weights":
        return ancestor.card.plan.network.pretrained
    return find_pretrained(request.network.weights)


def _locator(plan: Plan, data: RunData, ancestor: SavedModel | None) -> Plan:
    if ancestor and ancestor.card.locator:
        coarse = ancestor.card.locator.plan
    else:
        coarse = plan_locator(data.split, plan.resampling.slices_last, foreground_ml(data.split.labelled, data.labels))
    return coarse.with_keep_negative(plan.resampling.keep_negative)


def _inputs_digest(fixed: Settings, data: RunData, ancestor: SavedModel | None, plan: Plan) -> str:
    """Hash a run's data, split, settings, plug-ins and starting weights.

    Settings at their defaults are left out, so that adding a setting to segtrial changes no digest. So is the
    U-Net's name, whether it was planned or asked for.
    """
    fixed = fixed.with_network(AUTO) if fixed.network.name == UNET else fixed
    values = fixed.model_dump(mode="json", exclude_defaults=True, exclude={"plugins", "start_from"})
    weights = [ancestor.content()] if ancestor else []
    weights += [plan.network.pretrained.sha256] if plan.network.pretrained else []
    return digest(data.digest, data.split.digest(), values, plugin_digest(fixed), *weights)

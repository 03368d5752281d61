"""Retraining: what was asked, how the challenger is set up, and the evidence for the gate."""

from collections.abc import Sequence

from segtrial.data.labels import LabelEncoding
from segtrial.data.learned import leakage_doubts, shares_content, unseen
from segtrial.data.predicted import drawn_independently
from segtrial.data.splits import split_cases
from segtrial.data.survey import Survey
from segtrial.errors import InputError
from segtrial.evaluation.metrics import tolerance_for
from segtrial.evaluation.suspicions import partial_references
from segtrial.inference.blender import require_flips
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.validation import Validator, prepare_cases
from segtrial.models.card import ModelCard
from segtrial.models.saved import SavedModel
from segtrial.planning.architecture import require_multiple
from segtrial.planning.plan import Plan
from segtrial.retraining.gate import Detections, decide
from segtrial.retraining.results import Evidence
from segtrial.runs.folder import RunFolder
from segtrial.settings import AUTO, RESNET, UNET, Retraining, Settings, Window
from segtrial.storage.records import digest
from segtrial.storage.workspace import Workspace
from segtrial.text import first_few
from segtrial.training.plugins_used import plugin_digest
from segtrial.training.recipe import checked_labels, resolve
from segtrial.training.records import Recipe


def request_digest(survey: Survey, settings: Settings, rules: Retraining, champion: SavedModel | None) -> str:
    """Hash a retraining's data and settings. Defaults and unused plug-ins are left out, so upgrades change nothing."""
    if settings.network.name == UNET and not (champion and champion.card.plan.network.name == RESNET):
        # The challenger would be a U-Net without being asked to.
        settings = settings.with_network(AUTO)
    if settings.tolerance_mm == tolerance_for(None, (1, 1, 1)):
        # Settings files of earlier versions state this default.
        settings = settings.model_copy(update={"tolerance_mm": None})
    parts = [
        survey.digest(),
        survey.dataset.folds,
        [case.case.subject for case in survey.cases],
        settings.model_dump(exclude_defaults=True, exclude={"plugins"}),
        rules.model_dump(exclude_defaults=True, exclude={"notify", "settle_seconds", "incoming", "outgoing"}),
    ]
    if plugins := plugin_digest(settings):
        parts.append(plugins)
    return digest(*parts)


def challenger_recipe(
    request: Settings, survey: Survey, workspace: Workspace, ancestor: SavedModel | None, champion: SavedModel | None
) -> Recipe:
    """Make the challenger's recipe from the champion's plan, and refuse one that could not be compared with it."""
    recipe = resolve(request, survey, workspace, ancestor=ancestor, champion=champion.card if champion else None)
    if champion:
        labels, plan, window = checked_labels(survey, request), recipe.plan, request.window
        require_same_task(champion.card, survey, labels, None if request.normalisation else recipe.ct, workspace)
        require_comparable(champion.card, plan, labels, survey.channels, window)
        if not champion.card.plan.network.abilities.any_window:
            # A plug-in's network may need its plug-in, or take one size only. That must show before the training.
            Segmenter.load(champion, window.model_copy(update={"roi": window.roi or plan.patch}))
    return recipe


def gather_evidence(
    survey: Survey, challenger: RunFolder, champion: SavedModel | None, version: str, rules: Retraining
) -> Evidence:
    """Score both models with the challenger's windows, on the held-out cases that neither learned from."""
    models = [SavedModel.read(challenger.model)] + ([champion] if champion else [])
    card, held_out = models[0].card, split_cases(survey, challenger.read().requested, challenger.workspace).validation
    window = card.window.model_copy(update={"roi": card.window.roi or card.plan.patch})
    trained_on, workspace = [mark for model in models for mark in model.card.trained_on], challenger.workspace
    # A reviewed scan may have been learned from before its subject had a case in the data.
    reviewed = [case for case in survey.cases if case.case.is_reviewed]
    new = {case.name for case in unseen(reviewed, trained_on, workspace, survey.cases)}
    met = {name for case in reviewed if case.name not in new for name in case.case.related}
    fresh = [case for case in unseen(held_out, trained_on, workspace, survey.cases) if case.name not in met]
    cases = drawn_independently(fresh, workspace) if champion else fresh
    notes = [*partial_references(cases), *(leakage_doubts(champion.card.trained_on, workspace) if champion else ())]
    if edited := len(fresh) - len(cases):
        notes = [
            *notes,
            f"{edited} held-out mask(s) began as predictions, and are not judged on. Draw some without one.",
        ]
    scores = []
    for model in models:
        segmenter = Segmenter.load(model, window)
        prepared = prepare_cases(segmenter, cases, challenger.workspace)
        scores.append(Validator(segmenter, challenger.workspace, card.labels.regions).overlap_scores(prepared))
    dice = [{label: means["dice"] for label, means in each.by_label().items()} for each in scores]
    champion_dice = dice[1] if champion else None
    # If the models disagree on a label, the doubt counts for a lesion.
    lesions = tuple(sorted({label for each in scores for label in each.lesion_labels}))
    ours, theirs = scores[0].detections(), scores[1].detections() if champion else None
    decision = decide(dice[0], champion_dice, rules, Detections(ours, theirs or {}, lesions))
    return Evidence(
        decision="promoted" if decision.promote else "rejected",
        reason=" ".join([decision.reason, *notes]),
        version=version,
        cases=tuple(case.name for case in cases),
        left_out=len(held_out) - len(fresh),
        from_predictions=edited,
        window=window,
        challenger_dice=dice[0],
        champion_dice=champion_dice,
        lesion_labels=lesions,
        challenger_detection=ours,
        champion_detection=theirs,
        rules=rules,
    )


def require_same_task(
    champion: ModelCard, survey: Survey, labels: LabelEncoding, ct: Sequence[bool] | None, workspace: Workspace
) -> None:
    """Refuse data that has nothing to do with the champion. `ct` tells which channels are CT, if that is known."""
    remedy = "Give another --name, or remove the champion alias in MLflow to start anew."
    names = {label.values: label.name for label in labels}
    for label in champion.labels:
        # Earlier versions called a part of a region by the region's name alone.
        part = f" (value {label.value})"
        both = label.name.removesuffix(part), names.get(label.values, label.name).removesuffix(part)
        # A label that was never named is called after its value.
        if f"label {label.value}" not in both and both[0].casefold() != both[1].casefold():
            raise InputError(f"The champion's label {label.value} is '{both[0]}', but here it is '{both[1]}'. {remedy}")
    if ct and any(window and not is_ct for window, is_ct in zip(champion.normalisation, ct, strict=False)):
        raise InputError(f"The champion learned from CT, which {survey.dataset.source} is not. {remedy}")
    if not shares_content(survey.cases, champion.trained_on, workspace):
        raise InputError(
            f"{survey.dataset.source} holds no scan or mask that the champion learned from, so it is another data "
            f"set. {remedy}"
        )


def require_comparable(champion: ModelCard, plan: Plan, labels: LabelEncoding, channels: int, window: Window) -> None:
    """Refuse, before it is trained, a challenger that the gate could not score like the champion."""
    remedy = "Change that back, or train under another --name."
    if lost := [label.name for label in champion.labels if label.values not in [own.values for own in labels]]:
        raise InputError(f"The champion's {first_few(lost)} would be missing or defined otherwise. {remedy}")
    if channels != champion.channels:
        raise InputError(f"The scans have {channels} channel(s), the champion {champion.channels}. {remedy}")
    try:
        require_multiple("window", window.roi or plan.patch, champion.plan.network.multiple)
        if window.flip_average:
            require_flips(champion.flips)
    except InputError as error:
        raise InputError(f"The champion must be scored with the challenger's window. {error}") from error

"""Retraining: what was asked, how the challenger is set up, and the evidence for the gate."""

from segtrial.data.splits import split_cases
from segtrial.data.survey import Survey
from segtrial.evaluation.suspicions import partial_references
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.validation import Validator, prepare_cases
from segtrial.models.saved import SavedModel
from segtrial.planning.budget import plan_run
from segtrial.planning.method import with_method
from segtrial.planning.normalisation import ct_channels
from segtrial.planning.stages import choose_stages
from segtrial.retraining.gate import decide
from segtrial.retraining.lineage import require_comparable, require_same_task
from segtrial.retraining.results import Evidence
from segtrial.runs.folder import RunFolder
from segtrial.runs.leakage import unseen_cases
from segtrial.settings import UNET, Retraining, Settings
from segtrial.storage.records import digest
from segtrial.storage.workspace import Workspace
from segtrial.training.ancestry import with_plan_of
from segtrial.training.plugins_used import plugin_digest
from segtrial.training.preparation import select_data


def request_digest(survey: Survey, settings: Settings, rules: Retraining) -> str:
    """It leaves out defaults and unused plug-ins, so that what a later version adds does not count as a change."""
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


def challenger_settings(
    champion: SavedModel | None, survey: Survey, settings: Settings, workspace: Workspace
) -> Settings:
    """The settings with the champion's plan and a method. A challenger that could not be compared is refused."""
    if champion is None:
        return with_method(survey, settings, workspace)
    settings = with_plan_of(champion.card, settings, all(1 in case.image.shape for case in survey.cases))
    settings = with_method(survey, settings, workspace)
    data = select_data(survey, settings, workspace)
    ct = None if settings.normalisation else ct_channels(data.split.labelled, settings, data.modalities)
    require_same_task(champion.card, survey, data.labels, ct)
    plan = plan_run(data.split, settings, workspace, choose_stages(data.split, data.labels, settings, workspace).box_mm)
    require_comparable(champion.card, plan, data.labels, survey.channels, settings.window)
    if champion.card.plan.network.name != UNET:
        # A plug-in's network may need its plug-in, or take one size only. That must show before the training.
        Segmenter.load(champion, settings.window.model_copy(update={"roi": settings.window.roi or plan.patch}))
    return settings


def gather_evidence(
    survey: Survey, challenger: RunFolder, champion: SavedModel | None, version: str, rules: Retraining
) -> Evidence:
    """Score both models with the challenger's windows, on the held-out cases that neither learned from."""
    models = [SavedModel.read(challenger.model)] + ([champion] if champion else [])
    card, held_out = models[0].card, split_cases(survey, challenger.read().requested, challenger.workspace).validation
    window = card.window.model_copy(update={"roi": card.window.roi or card.plan.patch})
    cases = unseen_cases(held_out, [model.card for model in models])
    dice = []
    for model in models:
        segmenter = Segmenter.load(model, window)
        prepared = prepare_cases(segmenter, cases, challenger.workspace)
        dice.append(Validator(segmenter, challenger.workspace, card.labels.regions).dice_by_label(prepared))
    champion_dice = dice[1] if champion else None
    decision = decide(dice[0], champion_dice, rules)
    return Evidence(
        decision="promoted" if decision.promote else "rejected",
        reason=" ".join([decision.reason, *partial_references(cases)]),
        version=version,
        cases=tuple(case.name for case in cases),
        left_out=len(held_out) - len(cases),
        window=window,
        challenger_dice=dice[0],
        champion_dice=champion_dice,
        rules=rules,
    )

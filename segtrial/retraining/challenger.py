"""Retraining: what was asked, how the challenger is set up, and the evidence for the gate."""

from segtrial.data.splits import split_cases
from segtrial.data.survey import Survey
from segtrial.evaluation.suspicions import partial_references
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.validation import Validator, prepare_cases
from segtrial.models.saved import SavedModel
from segtrial.retraining.gate import decide
from segtrial.retraining.lineage import require_comparable, require_same_task
from segtrial.retraining.results import Evidence
from segtrial.runs.folder import RunFolder
from segtrial.runs.leakage import unseen_cases
from segtrial.settings import Retraining, Settings
from segtrial.storage.records import digest
from segtrial.storage.workspace import Workspace
from segtrial.training.plugins_used import plugin_digest
from segtrial.training.recipe import checked_labels, resolve
from segtrial.training.records import Recipe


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


def challenger_recipe(
    request: Settings, survey: Survey, workspace: Workspace, ancestor: SavedModel | None, champion: SavedModel | None
) -> Recipe:
    """It follows the champion's plan. A challenger that could not be compared with the champion is refused."""
    recipe = resolve(request, survey, workspace, ancestor=ancestor, champion=champion.card if champion else None)
    if champion:
        labels, plan, window = checked_labels(survey, request), recipe.plan, request.window
        require_same_task(champion.card, survey, labels, None if request.normalisation else recipe.ct)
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

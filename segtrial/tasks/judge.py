"""Score challenger and champion alike, record the evidence, and move the alias if the gate allows."""

from pathlib import Path

from segtrial.config import Retraining
from segtrial.data.cache import Cache
from segtrial.errors import SegtrialError
from segtrial.evaluation.gate import Verdict, decide
from segtrial.evaluation.results import Evidence
from segtrial.inference.model import SavedModel
from segtrial.inference.segmenter import Segmenter
from segtrial.tasks.artifacts import show_table
from segtrial.tasks.stage import uncached_task
from segtrial.tracking.champion import ROLLED_BACK, promote
from segtrial.tracking.registry import find_version
from segtrial.tracking.store import Store
from segtrial.training.recipe import unseen_cases
from segtrial.training.run import Run
from segtrial.training.validation import Validator


@uncached_task
def judge(folder: Path, champion: Path | None, name: str, rules: Retraining) -> Evidence:
    run = Run(folder)
    record, store = run.read(), Store.open(run.workspace)
    assert record.settings is not None
    window = record.settings.window
    models = [SavedModel.read(model) for model in (run.model, champion) if model]
    cases = unseen_cases(record.split.validation, [model.card for model in models])
    dice = []
    for model in models:
        segmenter = Segmenter.load(model, window)
        for case in cases:
            segmenter.require_channels(case.image, str(case.case.images[0]))
        prepared = Cache(run.workspace, model.card.plan.resampling, model.card.labels).prepare(cases)
        dice.append(Validator(segmenter, run.workspace).dice_by_label(prepared))
    if (version := find_version(store, name, record.run_id)) is None:
        raise SegtrialError(f"The model of run {record.run_id} is not in the registry. Restore it, or change --seed.")
    verdict = decide(dice[0], dice[1] if champion else None, rules)
    if store.client.get_model_version(name, version).tags.get(ROLLED_BACK):
        verdict = Verdict(
            promote=False, reason=f"These data and settings give version {version}, which was rolled back."
        )
    evidence = Evidence(
        decision="promoted" if verdict.promote else "rejected",
        reason=verdict.reason,
        version=version,
        cases=tuple(case.name for case in cases),
        left_out=len(record.split.validation) - len(cases),
        window=window,
        challenger_dice=dice[0],
        champion_dice=dice[1] if champion else None,
        rules=rules,
    )
    # The evidence first, so that no champion is ever without it.
    store.client.log_text(record.run_id, evidence.model_dump_json(indent=1), "gate.json")
    for key in ("decision", "reason", "left_out", "challenger_dice", "champion_dice"):
        store.client.set_model_version_tag(name, version, f"segtrial.{key}", str(getattr(evidence, key)))
    if verdict.promote:
        promote(store, name, version)
    show_table("decision", [{"Version": version, "Decision": evidence.decision, "Reason": evidence.reason}])
    return evidence

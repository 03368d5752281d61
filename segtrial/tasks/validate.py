"""Score a run's model on its held-out cases."""

from collections.abc import Sequence
from pathlib import Path

from segtrial.data.cache import Prepared
from segtrial.evaluation.results import ScoreResult, score_fields
from segtrial.evaluation.scores import Scores
from segtrial.evaluation.suspicions import doubt_guesses
from segtrial.evaluation.tables import label_rows
from segtrial.inference.model import SavedModel
from segtrial.inference.segmenter import Segmenter
from segtrial.tasks.artifacts import show_picture, show_table
from segtrial.tasks.stage import progress, stage, uncached_task
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.scores import log_scores, log_warnings
from segtrial.training.run import Run
from segtrial.training.validation import Validator


@uncached_task
def validate(folder: Path) -> None:
    run = Run(folder)
    with stage(run, "validate") as (record, log):
        model = SavedModel.read(run.model)
        cases = run.prepared(model.card, record.split.validation)
        scores = score_and_log(Segmenter.load(model), cases, record.requested.tolerance_mm, log)
        taught = {value for case in record.split.labelled if case.mask for value in case.mask.counts}
        untaught = [label.name for label in model.card.labels if taught.isdisjoint(label.values)]
        # A timed run's last epoch may be a single step.
        whole = [epoch for epoch in record.epochs if epoch.step % record.requested.epoch_steps == 0] or record.epochs
        warnings = (
            *(f"No labelled training case holds '{name}', so the model could not learn it." for name in untaught),
            *scores.warnings,
            *doubt_guesses(whole[-1].metrics),
        )
        log_warnings(log, warnings)
        run.update(scores=scores.model_copy(update={"warnings": warnings}))


def score_and_log(segmenter: Segmenter, cases: Sequence[Prepared], tolerance_mm: float, log: RunLog) -> Scores:
    validator = Validator(segmenter, log.workspace)
    with progress("Validating") as update:
        scores = validator.score(cases, tolerance_mm, update)
    if scores.cases:
        pictures = validator.pictures(cases, scores)
        log_scores(log, scores, pictures)
        show_table("scores", label_rows(ScoreResult(**score_fields(scores))))
        show_picture("median-case", pictures["median"], "Both outlines")
    return scores

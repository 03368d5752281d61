"""Score a trained run's model on the held-out cases."""

from segtrial.evaluation.metrics import tolerance_for
from segtrial.evaluation.scores import Scores
from segtrial.evaluation.suspicions import collapse_warnings_by_label, pseudo_label_warnings
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.validation import Validator
from segtrial.models.saved import SavedModel
from segtrial.system.machine import Progress
from segtrial.text import quoted
from segtrial.training.records import TrainedRun


def score_run(trained: TrainedRun, progress: Progress | None = None, *, pictures: bool = False) -> Scores:
    """Scores of the saved model, on whole volumes and their original grids, with all warnings about the run."""
    prepared = trained.prepared
    settings, split = prepared.recipe.request, prepared.data.split
    validator = Validator(Segmenter.load(SavedModel.read(trained.model)), prepared.workspace)
    tolerance_mm = tolerance_for(settings.tolerance_mm, prepared.card.usual_spacing)
    scores = validator.score(prepared.cached(split.validation), tolerance_mm, progress, pictures=pictures)
    taught = {value for case in split.labelled if case.mask for value in case.mask.counts}
    untaught = [label.name for label in prepared.data.labels if taught.isdisjoint(label.values)]
    unlearned = []
    if untaught:
        unlearned.append(f"No labelled training case holds {quoted(untaught)}, which the model could not learn.")
    # A timed run's last epoch may be a single step.
    whole = [epoch for epoch in trained.epochs if epoch.step % settings.epoch_steps == 0] or trained.epochs
    collapsed = collapse_warnings_by_label(whole[-1].metrics, prepared.data.labels.names).values()
    warnings = (
        *prepared.warnings,
        *unlearned,
        *scores.warnings,
        *(collapsed or pseudo_label_warnings(whole[-1].metrics)),
    )
    return scores.model_copy(update={"warnings": warnings})

"""Score a run's model on its held-out cases."""

from segtrial.evaluation.scores import Scores
from segtrial.orchestration.artifacts import show_scores
from segtrial.orchestration.stage import progress, uncached_task
from segtrial.tracking.outbox import RunLog
from segtrial.training.records import TrainedRun
from segtrial.training.scoring import score_run


@uncached_task
def validate(trained: TrainedRun, log: RunLog) -> Scores:
    with progress("Validating") as update:
        scores = score_run(trained, update, pictures=True)
    show_scores(log, scores)
    return scores

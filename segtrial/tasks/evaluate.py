"""Score any model on chosen cases of a surveyed data set."""

from pathlib import Path

from segtrial.config import Window
from segtrial.data.cache import Cache
from segtrial.data.survey import Survey
from segtrial.evaluation.scores import Scores
from segtrial.inference.loading import read_model
from segtrial.inference.segmenter import Segmenter
from segtrial.tasks.stage import progress, timed, uncached_task
from segtrial.tasks.validate import score_and_log
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.scores import as_params, log_warnings
from segtrial.workspace import Workspace


@uncached_task
def evaluate(
    model: Path,
    survey: Path,
    names: list[str],
    window: Window,
    tolerance_mm: float,
    workspace: Path,
    run_id: str,
) -> Scores:
    log = RunLog(Workspace(workspace), run_id)
    segmenter = Segmenter.load(read_model(model), window)
    card, chosen = segmenter.card, set(names)
    cases = [case for case in Survey.read(survey).labelled if case.name in chosen]
    notes = card.caveats()
    for case in cases:
        segmenter.require_channels(case.image, str(case.case.images[0]))
        notes += [f"{case.case.images[0]}: {message}" for message in segmenter.unfamiliar(case.image)]
    known = {value for label in card.labels for value in label.values}
    if unknown := sorted({value for case in cases if case.mask for value in case.mask.counts} - known):
        notes.append(f"The masks hold values that the model does not predict, scored as background: {unknown}.")
    log.params(as_params(window.model_copy(update={"roi": segmenter.roi}), "window.") | {"tolerance_mm": tolerance_mm})
    with timed(log, "prepare"), progress("Preparing") as update:
        prepared = Cache(log.workspace, card.plan.resampling, card.labels).prepare(cases, update)
    with timed(log, "validate"):
        scores = score_and_log(segmenter, prepared, tolerance_mm, log)
    log_warnings(log, warnings := (*notes, *scores.warnings))
    return scores.model_copy(update={"warnings": warnings})

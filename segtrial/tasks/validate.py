"""Score any model on chosen cases of a surveyed data set, and report the scores."""

from dataclasses import replace
from pathlib import Path

from segtrial.data.survey import Survey
from segtrial.evaluation.scores import Scores
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.validation import prepare_cases, validate_model
from segtrial.models.loading import read_model
from segtrial.orchestration.artifacts import show_scores
from segtrial.orchestration.task_support import progress, timed, uncached_task
from segtrial.reporting.files import write_report
from segtrial.reporting.score_reports import ScoreReport
from segtrial.settings import Window
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.params import as_params


@uncached_task
def evaluate(
    model: Path,
    survey: Path,
    names: list[str],
    window: Window,
    tolerance_mm: float,
    log: RunLog,
    keep_largest: tuple[int, ...] | None = None,
) -> Scores:
    loaded, data = read_model(model), Survey.read(survey)
    if (organs := data.dataset.organs) is not None:
        loaded = replace(loaded, card=loaded.card.model_copy(update={"organs": organs}))
    segmenter = Segmenter.load(loaded, window, keep_largest)
    log.params(as_params(window.model_copy(update={"roi": segmenter.roi}), "window.") | {"tolerance_mm": tolerance_mm})
    with timed(log, "prepare"), progress("Preparing") as update:
        cases = prepare_cases(segmenter, data.named(names), log.workspace, update)
    with timed(log, "validate"), progress("Validating") as update:
        scores = validate_model(segmenter, cases, tolerance_mm, log.workspace, update, data.dataset.regions)
    show_scores(log, scores)
    return scores


@uncached_task
def report(contents: ScoreReport, folder: Path, log: RunLog) -> Path:
    """Write and log a report, and return its page's path."""
    log.files(files := contents.files())
    return write_report(files, folder)

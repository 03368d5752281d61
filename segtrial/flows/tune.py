"""The `tune` flow."""

from contextlib import ExitStack
from pathlib import Path

from segtrial.data.learned import leakage_doubts
from segtrial.data.survey import Survey
from segtrial.evaluation.suspicions import partial_references
from segtrial.inference.segmenter import Segmenter
from segtrial.models.loading import read_model
from segtrial.orchestration.artifacts import describe_run, show_summary
from segtrial.orchestration.flow_states import flow_workspace
from segtrial.orchestration.forms import flow_with_form
from segtrial.orchestration.runs import model_run
from segtrial.settings import Reading, Sweep, WindowChange
from segtrial.settings.types import ExperimentName
from segtrial.tasks.check import check
from segtrial.tasks.tune import sweep
from segtrial.tracking.models import named_or_default
from segtrial.tracking.pages import tuning_page
from segtrial.tracking.params import as_params
from segtrial.tracking.registry import model_folder
from segtrial.tracking.resources import Meter
from segtrial.tracking.scores import log_warnings
from segtrial.tracking.store import Store
from segtrial.tuning.candidates import TuneResult
from segtrial.tuning.search import cases_for_sweep


@flow_with_form("tune")
def tune_flow(
    data: str,
    model: str = "",
    tune: Sweep = Sweep(),
    window: WindowChange = WindowChange(),
    experiment: ExperimentName = "segtrial",
    reading: Reading = Reading(),
) -> TuneResult:
    """Find the fastest scan windows that keep a model's Dice. The model is not changed.

    Args:
        data: A data folder or a CSV case list, as this machine sees it.
        model: An MLflow URI, an exported folder or a file. If empty, the champion or the newest model.
        tune: The windows to try.
        window: Changes to the model's own scan windows and shortcuts, which the search starts from.
        experiment: The MLflow experiment.
        reading: How to tell the subjects, and which of the masks' segments to read.
    """
    with flow_workspace() as workspace, Meter() as meter, ExitStack() as files:
        store = Store.open(workspace)
        model, note = named_or_default(store, model)
        folder = files.enter_context(model_folder(model, workspace)).absolute()
        loaded = read_model(folder)
        segmenter = Segmenter.load(loaded, window.on(loaded.card.window))
        labels, channels = loaded.card.labels, loaded.card.channel_names
        survey_path = check(
            Path(data), workspace.root, reading, labels.setting, labels.segment_names, channels=channels
        )
        survey = Survey.read(survey_path)
        cases, left_out = cases_for_sweep(survey, segmenter, tune, workspace)
        names = [case.name for case in cases]
        with model_run(store, experiment, "tune", model, survey, left_out, meter) as (log, url):
            log.params(as_params(tune, "tune.") | as_params(segmenter.window, "window."))
            log_warnings(
                log, warnings := [*leakage_doubts(loaded.card.trained_on, workspace), *partial_references(cases)]
            )
            candidates, best, path = sweep(folder, survey_path, names, segmenter.window, tune, log)
            result = TuneResult(
                run_id=log.run_id,
                run_url=url,
                validation_cases=tuple(names),
                left_out=left_out,
                candidates=tuple(candidates),
                recommended=best,
                settings=path,
                warnings=tuple(warnings),
            )
            describe_run(log, page := tuning_page(result, model).with_note(note))
        show_summary(page, url)
    return result

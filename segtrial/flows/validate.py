"""The `validate` flow."""

from contextlib import ExitStack
from pathlib import Path

from segtrial.data.survey import Survey
from segtrial.evaluation.metrics import tolerance_for
from segtrial.evaluation.scores import score_fields
from segtrial.models.loading import read_model
from segtrial.orchestration.artifacts import describe_run, show_summary
from segtrial.orchestration.flow_states import flow_workspace
from segtrial.orchestration.forms import flow_with_form
from segtrial.orchestration.runs import model_run
from segtrial.planning.architecture import require_multiple
from segtrial.reporting.score_reports import validation_report
from segtrial.runs.leakage import scorable_cases
from segtrial.runs.results import ValidateResult
from segtrial.settings import Reading, WindowChange
from segtrial.settings.types import ExperimentName, Positive
from segtrial.tasks.check import check
from segtrial.tasks.validate import evaluate, report
from segtrial.text import is_model_uri
from segtrial.tracking.models import named_or_default
from segtrial.tracking.pages import validation_page
from segtrial.tracking.registry import model_folder
from segtrial.tracking.resources import Meter
from segtrial.tracking.store import Store


@flow_with_form("validate")
def validate_flow(
    data: str,
    model: str = "",
    window: WindowChange = WindowChange(),
    tolerance_mm: Positive | None = None,
    experiment: ExperimentName = "segtrial",
    keep_largest: tuple[int, ...] | None = None,
    reading: Reading = Reading(),
) -> ValidateResult:
    """Score a model on the labelled cases that it never learned from.

    Args:
        model: A URI such as models:/NAME/1, or an exported folder. If empty, the champion or the newest model.
        data: A data folder or a CSV case list, as this machine sees it.
        window: Changes to the model's own scan windows.
        tolerance_mm: Distance within which two borders agree, for NSD. If empty, 2 mm, or less for a small specimen.
        experiment: The MLflow experiment.
        keep_largest: Mask values for which only the largest cluster is kept. The model's own if empty.
        reading: How to tell the subjects, and which of the masks' segments to read.
    """
    with flow_workspace() as workspace, Meter() as meter, ExitStack() as files:
        store = Store.open(workspace)
        model, note = named_or_default(store, model)
        folder = files.enter_context(model_folder(model, workspace))
        card = read_model(folder).card
        if keep_largest is not None:
            card = card.post_processing(keep_largest)
        require_multiple("window", window.roi or card.plan.patch, card.plan.network.multiple)
        survey_path = check(
            Path(data),
            workspace.root,
            reading,
            card.labels.setting,
            card.labels.segment_names,
            channels=card.channel_names,
        )
        survey = Survey.read(survey_path)
        cases, left_out = scorable_cases(survey, card, workspace, testing=True)
        tolerance_mm = tolerance_for(tolerance_mm, card.usual_spacing or cases[0].image.spacing)
        names = [case.name for case in cases]
        with model_run(store, experiment, "validate", model, survey, left_out, meter) as (log, url):
            log.params({"keep_largest": list(card.keep_largest), "cases.validation": len(names)})
            scores = evaluate(folder, survey_path, names, window.on(card.window), tolerance_mm, log, card.keep_largest)
            used, source = card.with_stage(window=window.on(card.window)), survey.dataset.source
            named = model if is_model_uri(model) else str(folder.absolute())
            contents = validation_report(scores, named, used, source, left_out, tolerance_mm, reading, workspace)
            path = report(contents, workspace.reports / log.run_id, log)
            result = ValidateResult(
                **score_fields(scores), run_id=log.run_id, run_url=url, left_out=left_out, report=path
            )
            describe_run(log, page := validation_page(store, result, model, source.name).with_note(note))
        show_summary(page, url)
    return result

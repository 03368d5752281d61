"""The `validate` flow."""

from contextlib import ExitStack
from pathlib import Path

from prefect import flow

from segtrial.config import Name, Positive, WindowChange
from segtrial.data.survey import Survey
from segtrial.evaluation.scores import score_fields
from segtrial.experiments.leakage import held_out
from segtrial.experiments.results import ValidateResult
from segtrial.inference.loading import read_model
from segtrial.orchestration.presence import flow_workspace
from segtrial.orchestration.runs import tracked
from segtrial.planning.architecture import require_multiple
from segtrial.tasks.check import check
from segtrial.tasks.evaluate import evaluate
from segtrial.tracking.models import newest_model
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.registry import model_folder
from segtrial.tracking.resources import Meter
from segtrial.tracking.store import Store


@flow(name="validate", persist_result=False)
def validate_flow(
    data: str,
    model: str = "",
    window: WindowChange = WindowChange(),
    tolerance_mm: Positive = 2.0,
    experiment: Name = "segtrial",
) -> ValidateResult:
    """Score a model on the labelled cases that it never learned from.

    Args:
        model: An MLflow URI such as models:/NAME@champion, or an exported folder. The newest model if empty.
        data: A data folder or a CSV case list, as this machine sees it.
        window: Changes to the model's own scan windows.
        tolerance_mm: Distance within which two borders agree, for NSD.
        experiment: The MLflow experiment.
    """
    with flow_workspace() as workspace, Meter() as meter, ExitStack() as files:
        store = Store.open(workspace)
        model = model or newest_model(store)
        folder = files.enter_context(model_folder(model, workspace))
        card = read_model(folder).card
        require_multiple("window", window.roi or card.plan.patch, card.plan.network.multiple)
        survey_path = check(Path(data), workspace.root)
        survey = Survey.read(survey_path)
        cases, left_out = held_out(survey, card, testing=True)
        names = [case.name for case in cases]
        run_id = store.create_run(experiment, f"validate on {survey.dataset.source.name}", meter.started)
        log, url = RunLog(workspace, run_id), store.run_url(run_id)
        with tracked(store, log, meter, meter.started, url):
            counts = {"cases.validation": len(names), "cases.left_out": left_out}
            log.params({"model": model, "data.digest": survey.digest(), **counts})
            scores = evaluate(folder, survey_path, names, window.on(card.window), tolerance_mm, log)
    return ValidateResult(**score_fields(scores), run_id=run_id, run_url=url, left_out=left_out)

"""The flows of registration: train, validate and apply."""

import time
from contextlib import ExitStack
from pathlib import Path

from prefect.runtime import flow_run

from segtrial.data.survey import Survey
from segtrial.orchestration.artifacts import describe_run, show_summary, show_table
from segtrial.orchestration.flow_states import flow_workspace
from segtrial.orchestration.forms import flow_with_form
from segtrial.orchestration.runs import model_run, reuse_finished_run, tracked_run
from segtrial.orchestration.task_support import TaskTimer
from segtrial.registration.model import RegistrationModel
from segtrial.registration.pairs import pair_for_training, pair_for_validation
from segtrial.registration.results import Registered
from segtrial.registration.training import require_supported
from segtrial.runs.results import RegistrationSummary, RegistrationTrainResult, RegistrationValidateResult
from segtrial.runs.starting import start_registration
from segtrial.settings import Reading, Registration, Settings
from segtrial.settings.types import ExperimentName, LabelValues, Name
from segtrial.tasks import registration as tasks
from segtrial.tasks.check import check
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.pages import Page, registration_page
from segtrial.tracking.registry import model_folder, model_name, pinned
from segtrial.tracking.resources import Meter
from segtrial.tracking.store import Store


@flow_with_form("registration-train")
def registration_train_flow(
    data: str, settings: Settings = Settings(), registration: Registration = Registration(), resume: str = ""
) -> RegistrationTrainResult:
    """Train a model that aligns pairs of scans, score it on held-out pairs, and log it.

    Args:
        data: A data folder or a CSV case list, as this machine sees it. Masks are optional.
        settings: The budget, the split and the optimiser.
        registration: How scans are paired and aligned, and the losses.
        resume: The MLflow run id of a stopped training with these settings, if another version of segtrial began it.
    """
    with flow_workspace() as workspace, Meter() as meter:
        survey_path = check(Path(data), workspace.root, settings.reading, settings.labels, needs_masks=False)
        store, survey, checked = Store.open(workspace), Survey.read(survey_path), time.time() - meter.started
        pairs = pair_for_training(survey, settings, registration, workspace)
        require_supported(settings, registration, pairs)
        source = survey.dataset.source
        name = settings.name or f"{model_name(settings, source)}-registration"
        with start_registration(store, survey, pairs, settings, registration, resume, meter.started) as (
            folder,
            record,
        ):
            log, url = RunLog(workspace, record.run_id, record.attempt), store.run_url(record.run_id)
            if folder.finished:
                result = reuse_finished_run(
                    store, log, folder, RegistrationSummary.read(folder.summary_path), name
                ).result
                show_table("scores", result.rows())
            else:
                with tracked_run(store, log, survey, meter, record.started, url):
                    timer, batch = TaskTimer(log, checked), registration.validation_batch
                    prepared = timer.run(tasks.prepare, survey_path, pairs, settings, registration, folder.path, log)
                    done = timer.run(tasks.train, prepared, log)
                    scores = timer.run(
                        tasks.validate, folder.model, survey_path, pairs.validation, settings, batch, log
                    )
                    result = RegistrationTrainResult(
                        **dict(scores),
                        run_id=record.run_id,
                        run_url=url,
                        model_uri=timer.run(tasks.log_model, folder.model, name, log),
                        fold=settings.fold,
                        seed=settings.seed,
                        scans=len(pairs.training),
                        steps=done.step,
                        train_seconds=done.train_seconds,
                    )
                    describe_run(log, registration_page(result, result.model_uri, source.name))
                RegistrationSummary(result=result).write(folder.summary_path)
        show_summary(registration_page(result, result.model_uri, source.name), url)
    return result


@flow_with_form("registration-validate")
def registration_validate_flow(
    data: str,
    model: str,
    registration: Registration = Registration(),
    experiment: ExperimentName = "segtrial",
    reading: Reading = Reading(),
    labels: dict[Name, LabelValues] | None = None,
) -> RegistrationValidateResult:
    """Score a registration model on pairs of scans that it never learned from.

    Args:
        data: A data folder or a CSV case list, as this machine sees it.
        model: An MLflow URI such as models:/NAME/1, or an exported folder.
        registration: Its atlas, pairs and validation batch apply here.
        experiment: The MLflow experiment.
        reading: How to tell the subjects, and how to read the masks.
        labels: The labels to score, each with its mask values. All if empty.
    """
    with flow_workspace() as workspace, Meter() as meter, ExitStack() as files:
        store = Store.open(workspace)
        folder = files.enter_context(model_folder(model := pinned(store, model), workspace))
        card = RegistrationModel.read(folder).card
        survey = Survey.read(survey_path := check(Path(data), workspace.root, reading, labels, needs_masks=False))
        pairs, left_out = pair_for_validation(survey, card.trained_on, registration, workspace)
        with model_run(store, experiment, "validate", model, survey, left_out, meter) as (log, url):
            scores = TaskTimer(log, None).run(
                tasks.validate, folder, survey_path, pairs, Settings(labels=labels), registration.validation_batch, log
            )
            result = RegistrationValidateResult(**dict(scores), run_id=log.run_id, run_url=url, left_out=left_out)
            describe_run(log, page := registration_page(result, model, survey.dataset.source.name))
        show_summary(page, url)
    return result


@flow_with_form("registration-apply")
def registration_apply_flow(
    model: str, moving: str, fixed: str, out: str = "", mask: str = "", inverse: bool = False
) -> Registered:
    """Register one scan onto another, and write the warped scan and the displacement field.

    Args:
        model: An MLflow URI such as models:/NAME/1, or an exported folder.
        moving: The scan that is warped, as this machine sees it.
        fixed: The scan on whose grid the results are written.
        out: The folder for the results. If empty, a new one in the service's folder of predictions.
        mask: A mask of the moving scan, which is warped too.
        inverse: Also write the inverse field, on the moving scan's grid.
    """
    with (
        flow_workspace() as workspace,
        model_folder(model := pinned(Store.open(workspace), model), workspace) as folder,
    ):
        target = Path(out).expanduser().absolute() if out else workspace.predictions / str(flow_run.id)
        scans = [Path(path).expanduser() for path in (moving, fixed)]
        result = tasks.apply(folder, scans[0], scans[1], target, Path(mask).expanduser() if mask else None, inverse)
        facts = {"Model": model, "Scan": result.image, "Mask": result.mask, "Field": result.field}
        show_summary(
            Page(f"Registered; {result.folding:.3%} of voxels fold", facts, lists={"Warnings": result.warnings})
        )
    return result

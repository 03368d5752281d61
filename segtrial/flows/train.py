"""The `train` flow."""

import time
from pathlib import Path

from prefect import flow

from segtrial.config import Settings
from segtrial.data.survey import Survey
from segtrial.evaluation.results import TrainResult
from segtrial.flows.presence import flow_workspace
from segtrial.flows.trial import run_trial
from segtrial.tasks.check import check
from segtrial.tracking.resources import Meter
from segtrial.tracking.store import Store
from segtrial.training.design import Trial
from segtrial.training.run import Run


@flow(name="train", persist_result=False)
def train_flow(data: str, settings: Settings = Settings(), resume: str = "") -> TrainResult:
    """Check, prepare, train, validate and register one model.

    Args:
        data: A data folder or a CSV case list, as this machine sees it.
        settings: How to train. What is left empty is planned from the data.
        resume: The MLflow run id of a training to continue, with its own settings.
    """
    with flow_workspace() as workspace, Meter() as meter:
        earlier = Run.find(workspace, resume) if resume else None
        survey = Survey.read(check(Path(data), workspace.root))
        trial, checked = Trial(settings=earlier.read().requested if earlier else settings), time.time() - meter.started
        return run_trial(Store.open(workspace), survey, trial, meter, resume=earlier, check_seconds=checked)[1]

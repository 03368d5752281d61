"""Log a run's model to MLflow, as a new version in its registry."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from segtrial.tracking.models import log_model_folder
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.registry import model_name
from segtrial.training.records import TrainedRun


# The task keeps its released name, which is also in the MLflow key `stage/register_seconds`.
@task(name="register", cache_policy=NO_CACHE, persist_result=False)
def log_model(trained: TrainedRun, log: RunLog) -> str:
    """Returns the model's URI."""
    name = model_name(trained.prepared.recipe.settings, trained.prepared.data.source)
    return log_model_folder(trained.model, name, log)

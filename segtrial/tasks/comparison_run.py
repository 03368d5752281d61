"""One run of a comparison, in a process of its own."""

import logging
from collections.abc import Callable
from pathlib import Path

from segtrial.data.survey import Survey
from segtrial.errors import SegtrialError
from segtrial.experiments.identity import code_digest
from segtrial.experiments.runs import RunSpec
from segtrial.orchestration.isolation import in_flow_process
from segtrial.orchestration.stage import uncached_task
from segtrial.processes import ProcessDied
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.resources import Meter
from segtrial.tracking.store import Store

logger = logging.getLogger(__name__)


@uncached_task
def comparison_run(chain: Callable, survey: Path, spec: RunSpec, code: str, parent: RunLog, finished: bool) -> Path:
    """Returns the run's folder. `chain` is the flow's `train_run`, and `code` the flow's own `code_digest`."""
    arguments = chain, survey, spec, code, parent
    if finished:
        return _run(*arguments)
    try:
        return in_flow_process(_run, *arguments)
    except ProcessDied:
        logger.warning("The process of a run died (%s), so it is started once more.", spec.name)
    try:
        return in_flow_process(_run, *arguments)
    except ProcessDied as error:
        raise ProcessDied(f"{error} If memory ran out, lower batch or patch.") from None


def _run(chain: Callable, survey: Path, spec: RunSpec, code: str, parent: RunLog) -> Path:
    if code != code_digest(spec.settings):
        raise SegtrialError(
            "segtrial's or a plug-in's source changed during the comparison, so this run would not match the others. "
            "Restore it to keep the finished runs, and run the command again."
        )
    store = Store.open(parent.workspace)
    store.wait_until_back()
    with Meter() as meter:
        folder, _ = chain(store, Survey.read(survey), spec, meter, parent_run_id=parent.run_id)
    return folder.path

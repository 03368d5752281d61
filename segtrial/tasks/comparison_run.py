"""One run of a comparison, in a process of its own."""

from collections.abc import Callable
from pathlib import Path

from segtrial.data.survey import Survey
from segtrial.experiments.identity import require_same_code
from segtrial.experiments.runs import RunSpec
from segtrial.orchestration.isolation import in_process_with_retry
from segtrial.orchestration.stage import as_member, uncached_task
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.resources import Meter
from segtrial.tracking.store import Store


@uncached_task
def comparison_run(chain: Callable, survey: Path, spec: RunSpec, code: str, parent: RunLog, finished: bool) -> Path:
    """Returns the run's folder. `chain` is the flow's `train_run`, and `code` the flow's own `code_digest`."""
    arguments = chain, survey, spec, code, parent
    return _run(*arguments) if finished else in_process_with_retry(spec.name, _run, *arguments)


def _run(chain: Callable, survey: Path, spec: RunSpec, code: str, parent: RunLog) -> Path:
    require_same_code(spec.settings, code)
    store = Store.open(parent.workspace)
    store.wait_until_back()
    with Meter() as meter, as_member(spec.name):
        folder, _ = chain(store, Survey.read(survey), spec, meter, parent_run_id=parent.run_id)
    return folder.path

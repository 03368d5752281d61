"""Survey a data folder into which scans are still being copied."""

import time

from segtrial.data.cases import Dataset
from segtrial.data.facts import file_states
from segtrial.data.findings import Finding
from segtrial.data.survey import Survey, survey_data
from segtrial.storage.workspace import Workspace
from segtrial.system.machine import Progress


def settled(dataset: Dataset, seconds: float) -> tuple[Dataset, list[Finding]]:
    """Set aside the cases whose files change while they are watched. Only recent changes cause a wait."""
    before = {case.name: file_states(case) for case in dataset.cases}
    newest = max((modified for states in before.values() for _, modified in states), default=0)
    if time.time() - newest / 1e9 < seconds:
        time.sleep(seconds)
    changing = [case for case in dataset.cases if file_states(case) != before[case.name]]
    message = "is still being written, and is left for next time."
    still = tuple(case for case in dataset.cases if case not in changing)
    return dataset.model_copy(update={"cases": still}), [
        Finding(file=str(c.images[0]), message=message) for c in changing
    ]


def survey_usable(
    dataset: Dataset, settle_seconds: float, workspace: Workspace, progress: Progress
) -> tuple[Survey, list[Finding]]:
    """Survey the cases that are valid and fully copied, and say why each other was skipped. One must have a mask."""
    dataset, arriving = settled(dataset, settle_seconds)
    survey = survey_data(dataset, workspace, progress)
    if not any(case.mask and case.mask.counts for case in survey.cases):
        survey.raise_errors()
    return survey, [*arriving, *survey.errors]

"""The check of a scheduled run: it goes on without the scans that are bad or still arriving."""

import logging
from pathlib import Path

from segtrial.data.arrivals import settled
from segtrial.data.layouts import find_cases
from segtrial.data.scans import Finding
from segtrial.data.survey import survey_data
from segtrial.orchestration.stage import progress, uncached_task
from segtrial.tasks.check import keep_survey
from segtrial.workspace import Workspace

logger = logging.getLogger(__name__)


@uncached_task
def collect(data: Path, settle_seconds: float, workspace: Path) -> tuple[Path, list[Finding]]:
    """Returns the path of the survey, and what was skipped."""
    dataset, arriving = settled(find_cases(data), settle_seconds)
    with progress("Checking") as update:
        survey = survey_data(dataset, Workspace(workspace), update)
    if not any(case.mask and case.mask.counts for case in survey.cases):
        survey.raise_errors()
    skipped = [*arriving, *survey.errors]
    for finding in skipped:
        logger.warning("Skipped %s", finding)
    return keep_survey(survey, Workspace(workspace)), skipped

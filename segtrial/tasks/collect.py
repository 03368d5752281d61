"""The check of a scheduled run: it goes on without the scans that are bad or still arriving."""

import logging
from pathlib import Path

from segtrial.config import Settings
from segtrial.data.arrivals import survey_usable
from segtrial.data.checking import with_doubts
from segtrial.data.findings import Finding
from segtrial.data.layouts import find_cases
from segtrial.data.survey import keep_survey
from segtrial.experiments.incoming import Incoming
from segtrial.orchestration.stage import progress, uncached_task
from segtrial.workspace import Workspace

logger = logging.getLogger(__name__)


@uncached_task
def collect(
    data: Path,
    settle_seconds: float,
    workspace: Path,
    settings: Settings = Settings(),
    incoming: Incoming | None = None,
) -> tuple[Path, list[Finding]]:
    """Returns the path of the survey, and what was skipped."""
    corrected, unusable = incoming.corrections() if incoming else ([], [])
    dataset = find_cases(data, settings.reading, labels=settings.labels, corrected=corrected)
    with progress("Checking") as update:
        survey, skipped = survey_usable(dataset, settle_seconds, Workspace(workspace), update)
    skipped += unusable
    for finding in skipped:
        logger.warning("Skipped %s", finding)
    return keep_survey(with_doubts(survey, settings.labels, Workspace(workspace)), Workspace(workspace)), skipped

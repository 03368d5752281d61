"""Read every file, and stop before any training if one is bad."""

import logging
from pathlib import Path

from segtrial.data.layouts import find_cases
from segtrial.data.survey import Survey, survey_data
from segtrial.orchestration.stage import progress, uncached_task
from segtrial.storage import digest
from segtrial.workspace import Workspace

logger = logging.getLogger(__name__)


@uncached_task
def check(data: Path, workspace: Path) -> Path:
    """Returns the path of the survey."""
    dataset = find_cases(data)
    with progress("Checking") as update:
        survey = survey_data(dataset, Workspace(workspace), update)
    survey.raise_errors()
    return keep_survey(survey, Workspace(workspace))


def keep_survey(survey: Survey, workspace: Workspace) -> Path:
    survey.log_warnings()
    labelled = len(survey.labelled)
    logger.info("Found %d labelled and %d unlabelled scans.", labelled, len(survey.cases) - labelled)
    path = workspace.cache / "surveys" / f"{digest(survey)}.json"
    survey.write(path)
    return path

"""Read every file, and stop before any training if one is bad."""

import logging
from pathlib import Path

from segtrial.data.folders import find_cases
from segtrial.data.survey import Survey, survey_data
from segtrial.tasks.stage import progress, uncached_task
from segtrial.workspace import Workspace, digest

logger = logging.getLogger(__name__)
_MOST_WARNINGS = 10


@uncached_task
def check(data: Path, workspace: Path) -> Path:
    """Returns the path of the survey."""
    dataset = find_cases(data)
    with progress("Checking") as update:
        survey = survey_data(dataset, Workspace(workspace), update)
    survey.raise_errors()
    return keep_survey(survey, Workspace(workspace))


def keep_survey(survey: Survey, workspace: Workspace) -> Path:
    for warning in survey.warnings[:_MOST_WARNINGS]:
        logger.warning("%s", warning)
    if more := survey.warnings[_MOST_WARNINGS:]:
        logger.warning("There are %d more warnings, which `segtrial check` lists.", len(more))
    labelled = len(survey.labelled)
    logger.info("Found %d labelled and %d unlabelled scans.", labelled, len(survey.cases) - labelled)
    path = workspace.cache / "surveys" / f"{digest(survey)}.json"
    survey.write(path)
    return path

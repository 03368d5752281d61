"""Read every file, and stop before any training if one is bad."""

from pathlib import Path

from segtrial.data.layouts import find_cases
from segtrial.data.survey import keep_survey, survey_data
from segtrial.orchestration.stage import progress, uncached_task
from segtrial.workspace import Workspace


@uncached_task
def check(data: Path, workspace: Path) -> Path:
    """Returns the path of the survey."""
    dataset = find_cases(data)
    with progress("Checking") as update:
        survey = survey_data(dataset, Workspace(workspace), update)
    survey.raise_errors()
    return keep_survey(survey, Workspace(workspace))

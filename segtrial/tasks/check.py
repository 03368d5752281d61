"""Read every file, and stop before any training if one is bad."""

from collections.abc import Mapping
from pathlib import Path

from segtrial.data.checking import Labels, with_data_warnings
from segtrial.data.layouts import find_cases
from segtrial.data.survey import keep_survey, survey_data
from segtrial.orchestration.task_support import progress, uncached_task
from segtrial.settings import Reading
from segtrial.storage.workspace import Workspace


@uncached_task
def check(
    data: Path,
    workspace: Path,
    reading: Reading = Reading(),
    labels: Labels | None = None,
    known: Mapping[int, str] | None = None,
    needs_masks: bool = True,
    channels: tuple[str, ...] = (),
) -> Path:
    """Check the data and return the survey's path.

    `labels` is the setting. `known` are a model's label names, and `channels` the names of its channels.
    """
    dataset = find_cases(data, reading, known, labels, channels=channels)
    with progress("Checking") as update:
        survey = survey_data(dataset, Workspace(workspace), update, needs_masks)
    survey.raise_errors()
    return keep_survey(with_data_warnings(survey, labels, Workspace(workspace)), Workspace(workspace))

"""What `api` and `library` first do with a caller's data and settings. Heavy libraries are imported late."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from segtrial.plugins.loading import load
from segtrial.settings import Settings
from segtrial.storage.workspace import Workspace
from segtrial.training.plugins_used import require_names

if TYPE_CHECKING:
    from segtrial.data.survey import Survey


def with_plugins_loaded(settings: Settings) -> Settings:
    """Load the plug-ins, check the names that the settings use, and give the plug-ins their full paths."""
    loaded = load(*settings.plugins)
    require_names(settings)
    return settings.model_copy(update={"plugins": loaded})


def workspace_for(data: Path | str, workspace: Path | str | None) -> Workspace:
    """Open the workspace, after the checks that need no server and so can fail at once."""
    from segtrial.data.layouts import data_source
    from segtrial.data.survey import refuse_workspace_inside

    refuse_workspace_inside(data_source(Path(data)), Workspace.locate(workspace))
    return Workspace.open(workspace)


def survey_of(data: Path | str, workspace: Workspace, settings: Settings, channels: tuple[str, ...] = ()) -> Survey:
    """Read and check the data. `channels` are the names of a model's channels, in whose order it is read."""
    from segtrial.data.checking import with_data_warnings
    from segtrial.data.layouts import find_cases
    from segtrial.data.survey import survey_data
    from segtrial.system.progress import show_progress

    with show_progress("Checking") as update:
        survey = survey_data(
            find_cases(Path(data), settings.reading, labels=settings.labels, channels=channels), workspace, update
        )
    return with_data_warnings(survey, settings.labels, workspace)

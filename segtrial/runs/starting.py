"""Whether a request starts a new run, or goes on with one that the workspace holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from segtrial.data.learned import is_record_of
from segtrial.data.survey import Survey
from segtrial.errors import InputError
from segtrial.models.saved import REGISTRATION_CARD, SavedModel
from segtrial.registration.model import RegistrationCard
from segtrial.registration.pairs import PairSplit
from segtrial.runs.folder import RunFolder, RunRecord
from segtrial.runs.identity import registration_identity, run_identity
from segtrial.runs.results import Arm, run_name
from segtrial.settings import Registration, Settings
from segtrial.storage.workspace import Workspace
from segtrial.system.machine import Progress
from segtrial.training.plugins_used import plugin_digest, require_names
from segtrial.training.preparation import prepare_run
from segtrial.training.recipe import resolve, select_data
from segtrial.training.records import PreparedRun, Recipe, RecipeFile, RunData

_MOST_TITLE = 240
_HANDOVER_SECONDS = 120
"""Dask hands a closing worker's task to another while the first still holds the lock."""


class Tracker(Protocol):
    """What this module needs of MLflow."""

    @property
    def workspace(self) -> Workspace: ...
    def has_run(self, run_id: str) -> bool: ...
    def create_run(self, experiment: str, name: str, started: float) -> str: ...


@dataclass(frozen=True)
class StartedRun:
    """A run whose folder this process holds."""

    recipe: Recipe
    """That of the run's first start."""
    variant: str
    data: RunData
    folder: RunFolder
    record: RunRecord

    def prepare(self, progress: Progress) -> PreparedRun:
        """Prepare the run and store its recipe, since MLflow's parameters must not change when it resumes."""
        folder, stored = self.folder, self.folder.stored_recipe()
        prepared = prepare_run(
            self.recipe,
            self.data,
            folder.workspace,
            ancestor=folder.ancestor if folder.ancestor.exists() else None,
            card=stored.card if stored else None,
            progress=progress,
        )
        if not (stored and stored.card):
            RecipeFile(recipe=self.recipe, card=prepared.card).write(folder.recipe_path)
        return prepared


@dataclass(frozen=True)
class StartOptions:
    """How a run begins, besides its recipe."""

    ancestor: SavedModel | None = None
    resume: RunFolder | None = None
    """The run to go on with, whichever version of segtrial began it."""
    parent_run_id: str | None = None
    variant: str = ""
    """`parent_run_id` and `variant` are set only for a run of a comparison."""
    registers: bool = True
    """Whether its model gets a version in the registry. Of a cross-validation, only the ensemble does."""


def recipe_to_resume(folder: RunFolder, survey: Survey) -> Recipe:
    with folder.claimed(folder.read().run_id):
        if stored := folder.stored_recipe():
            require_names(stored.recipe.as_settings())
            return stored.recipe
    # A run of release 1014cda has no recipe until its scans are prepared.
    ancestor = SavedModel.read(folder.ancestor) if folder.ancestor.exists() else None
    return resolve(folder.read().requested, survey, folder.workspace, ancestor=ancestor)


@contextmanager
def start_run(
    tracker: Tracker, survey: Survey, recipe: Recipe, start: StartOptions, started: float
) -> Iterator[StartedRun]:
    """Find the run with this recipe's inputs and today's code, or create it."""
    workspace, request = tracker.workspace, recipe.request
    data, folder = (
        select_data(survey, request, workspace),
        start.resume or RunFolder(workspace.runs / run_identity(recipe)),
    )
    name = run_name(Arm(start.variant, request.labelled, recipe.method), request.fold, request.seed)
    with folder.claimed(name, _HANDOVER_SECONDS if start.parent_run_id else 0):
        known = folder.read() if folder.record_path.exists() else None
        if known:
            known.require_same(data, recipe.as_settings())
        if start.resume and not (known and tracker.has_run(known.run_id)):
            raise InputError("That run is not in MLflow. Restore it, or name the store that holds it.")
        if start.ancestor and not known:
            start.ancestor.write(folder.ancestor)
        # Its name in MLflow, where it stands among runs on other data and with other settings.
        title = f"{recipe.method} on {data.source.name}{name.removeprefix(recipe.method)}"
        if request.steps or request.minutes:
            title += f", {request.steps} steps" if request.steps else f", {request.minutes:g} minutes"
        inputs = _Inputs(data.source, data.digest, data.split.digest(), plugin_digest(recipe.as_settings()))
        record = _record_start(tracker, folder, title, request, inputs, started)
        if not (stored := folder.stored_recipe()):
            (stored := RecipeFile(recipe=recipe)).write(folder.recipe_path)
        yield StartedRun(stored.recipe, start.variant, data, folder, record)


@contextmanager
def start_registration(
    tracker: Tracker,
    survey: Survey,
    pairs: PairSplit,
    settings: Settings,
    options: Registration,
    resume: str,
    started: float,
) -> Iterator[tuple[RunFolder, RunRecord]]:
    """Find the registration run with these settings, pairs and code, or create it.

    `resume` may give the MLflow id of a stopped one, which another version of segtrial may have begun.
    """
    workspace, source = tracker.workspace, survey.dataset.source
    folder = RunFolder(workspace.registrations / registration_identity(settings, options, survey, pairs))
    if resume:
        folder = _stopped_registration(workspace, resume, pairs, settings)
    name = f"registration on {source.name}, fold {settings.fold}, seed {settings.seed}"
    with folder.claimed(name):
        inputs = _Inputs(source, survey.digest(), pairs.digest(), "")
        yield folder, _record_start(tracker, folder, name, settings, inputs, started)


def _stopped_registration(workspace: Workspace, run_id: str, pairs: PairSplit, settings: Settings) -> RunFolder:
    folder = RunFolder.find(workspace, run_id, registration=True)
    if folder.finished:
        raise InputError(f"Run {run_id} has finished. `segtrial runs {run_id}` shows its model.")
    if folder.record_path.exists() and folder.read().requested != settings:
        raise InputError(f"Run {run_id} began with other settings. `segtrial runs {run_id}` shows them.")
    card = folder.path / REGISTRATION_CARD
    if card.exists() and not is_record_of(pairs.training, RegistrationCard.read(card).trained_on, workspace):
        raise InputError(f"Run {run_id} began with other scans. Give the data and the fold that it had, or train anew.")
    return folder


class _Inputs(NamedTuple):
    """The fields of a `RunRecord` that identify a run's data and plug-ins."""

    data: Path
    data_digest: str
    split_digest: str
    plugin_digest: str


def _record_start(
    tracker: Tracker, folder: RunFolder, title: str, settings: Settings, inputs: _Inputs, started: float
) -> RunRecord:
    """Count another attempt at the folder's run in MLflow, or create that run if MLflow lacks it."""
    known = folder.read() if folder.record_path.exists() else None
    if known and tracker.has_run(known.run_id):
        # The files may have moved.
        record = known.model_copy(update={"data": inputs.data, "attempt": known.attempt + 1})
    else:
        # A run that this store lacks goes on from its checkpoint, whose epochs are logged again.
        folder.summary_path.unlink(missing_ok=True)
        record = RunRecord(
            **inputs._asdict(),
            requested=settings,
            run_id=tracker.create_run(settings.experiment, f"{title[:_MOST_TITLE]} ({folder.path.name[:4]})", started),
            started=started,
            attempt=0,
        )
    record.write(folder.record_path)
    return record

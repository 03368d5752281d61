"""Whether a request starts a new run, or goes on with one that the workspace holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from segtrial.data.survey import Survey
from segtrial.errors import InputError
from segtrial.models.saved import SavedModel
from segtrial.planning.plan import Plan
from segtrial.registration.pairs import PairSplit
from segtrial.runs.folder import RunFolder, RunRecord, RunSpec
from segtrial.runs.identity import registration_identity, run_identity
from segtrial.settings import BASELINE, Registration, Settings
from segtrial.storage.workspace import Workspace
from segtrial.system.machine import Progress
from segtrial.training.ancestry import require_unseen_cases, starting_from
from segtrial.training.plugins_used import plugin_digest
from segtrial.training.preparation import plan_for, prepare_run, select_data
from segtrial.training.records import PreparedRun, RunData


class Tracker(Protocol):
    """What this module needs of MLflow."""

    @property
    def workspace(self) -> Workspace: ...
    def has_run(self, run_id: str) -> bool: ...
    def create_run(self, experiment: str, name: str, started: float) -> str: ...


@dataclass(frozen=True)
class StartedRun:
    """A run whose folder this process holds."""

    spec: RunSpec
    data: RunData
    plan: Plan
    """The plan that the run first started with. A new run takes its comparison's, or else makes its own."""
    folder: RunFolder
    record: RunRecord

    def prepare(self, progress: Progress) -> PreparedRun:
        """The recipe is stored at once, since the parameters that MLflow is given cannot change when a run resumes."""
        folder = self.folder
        prepared = prepare_run(
            self.data,
            self.spec.settings,
            self.plan,
            folder.workspace,
            ancestor=folder.ancestor if folder.ancestor.exists() else None,
            earlier=folder.recipe(),
            progress=progress,
        )
        prepared.recipe.write(folder.recipe_path)
        return prepared


def with_ancestor(spec: RunSpec, model: SavedModel, survey: Survey, workspace: Workspace) -> RunSpec:
    """The run, set to start from the model that its `start_from` names. One that could not is refused."""
    settings = starting_from(model.card, spec.settings, survey.channels)
    data = select_data(survey, settings.model_copy(update={"method": BASELINE}), workspace)
    require_unseen_cases(data, model.card, settings)
    if not (copy := workspace.cache / "ancestors" / model.digest() / "model.json").exists():
        model.write(copy.parent)
    return spec.model_copy(update={"settings": settings, "ancestor": copy.parent})


@contextmanager
def start_run(
    tracker: Tracker,
    survey: Survey,
    spec: RunSpec,
    started: float,
    resume: RunFolder | None,
    ancestor: SavedModel | None,
    wait_seconds: float,
) -> Iterator[StartedRun]:
    """Find the run with these settings, data and code, or create it. A bad request is refused before that."""
    workspace, settings = tracker.workspace, spec.settings
    data, ancestor = select_data(survey, settings, workspace), ancestor or spec.read_ancestor()
    folder = resume or RunFolder(workspace.runs / run_identity(settings, data.digest, data.split, ancestor))
    with folder.claimed(spec.name, wait_seconds):
        known = folder.read() if folder.record_path.exists() else None
        if known:
            known.require_same(data, settings)
        recipe = folder.recipe()
        plan = recipe.card.plan if recipe else spec.plan or plan_for(data, settings, workspace)
        if resume and not (known and tracker.has_run(known.run_id)):
            raise InputError("That run is not in MLflow. Restore it, or name the store that holds it.")
        if ancestor and not known:
            ancestor.write(folder.ancestor)
        title = spec.title(data.source.name, folder.path.name)
        record = _record_start(tracker, folder, title, settings, data.source, data.digest, data.split.digest(), started)
        yield StartedRun(spec, data, plan, folder, record)


@contextmanager
def start_registration(
    tracker: Tracker, survey: Survey, pairs: PairSplit, settings: Settings, options: Registration, started: float
) -> Iterator[tuple[RunFolder, RunRecord]]:
    """Find the registration run with these settings, pairs and code, or create it."""
    folder = RunFolder(tracker.workspace.registrations / registration_identity(settings, options, survey, pairs))
    source = survey.dataset.source
    name = f"registration on {source.name}, fold {settings.fold}, seed {settings.seed}"
    with folder.claimed(name):
        title = f"{name} ({folder.path.name[:4]})"
        yield folder, _record_start(tracker, folder, title, settings, source, survey.digest(), pairs.digest(), started)


def _record_start(
    tracker: Tracker,
    folder: RunFolder,
    title: str,
    settings: Settings,
    data: Path,
    data_digest: str,
    split_digest: str,
    started: float,
) -> RunRecord:
    """Count another attempt at the folder's run in MLflow, or create that run if MLflow lacks it."""
    known = folder.read() if folder.record_path.exists() else None
    if known and tracker.has_run(known.run_id):
        # The files may have moved.
        record = known.model_copy(update={"data": data, "attempt": known.attempt + 1})
    else:
        # A run that this store lacks goes on from its checkpoint, whose epochs are logged again.
        folder.summary_path.unlink(missing_ok=True)
        record = RunRecord(
            data=data,
            data_digest=data_digest,
            split_digest=split_digest,
            plugin_digest=plugin_digest(settings),
            requested=settings,
            run_id=tracker.create_run(settings.experiment, title, started),
            started=started,
            attempt=0,
        )
    record.write(folder.record_path)
    return record

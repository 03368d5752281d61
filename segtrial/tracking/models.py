"""Log models to MLflow, and load them from it for prediction or export."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from segtrial.data.learned import without_ids
from segtrial.errors import FileError, InputError
from segtrial.inference.segmenter import Segmenter, load_segmenter
from segtrial.models.saved import REGISTRATION_CARD, SavedModel, inner_folder
from segtrial.registration.model import RegistrationModel
from segtrial.settings import Settings, WindowChange
from segtrial.storage.workspace import Workspace
from segtrial.text import is_model_uri
from segtrial.tracking.champion import ALIAS, is_being_retrained
from segtrial.tracking.outbox import RunLog, deliver
from segtrial.tracking.pyfunc import save_pyfunc
from segtrial.tracking.reading import read_records
from segtrial.tracking.registry import find_version, model_folder, pinned
from segtrial.tracking.store import Store
from segtrial.training.ancestry import read_ancestor

logger = logging.getLogger(__name__)


def load_segmenters(
    models: Sequence[str], window: WindowChange, workspace: Workspace, keep_largest: Sequence[int] | None = None
) -> list[Segmenter]:
    """Load models that are given as MLflow URIs or as paths."""
    segmenters = []
    for model in models:
        with model_folder(model, workspace) as folder:
            segmenters.append(load_segmenter(folder, window, keep_largest))
        if is_model_uri(model):
            segmenters[-1].name = model
    return segmenters


def fetch_ancestor(settings: Settings, workspace: Workspace) -> tuple[Settings, SavedModel | None]:
    """The model that `start_from` names, and the settings with its version or full path in that place."""
    if not (model := settings.start_from):
        return settings, None
    model = pinned(Store.open(workspace), model) if is_model_uri(model) else str(Path(model).expanduser().resolve())
    with model_folder(model, workspace) as folder:
        return settings.model_copy(update={"start_from": model}), read_ancestor(folder)


def log_model_folder(folder: Path, name: str | None, log: RunLog) -> str:
    """Log a model folder as a new version of `name`, and return its URI.

    Without a name, and while MLflow is unreachable, the model has no version, so the URI names the run. If MLflow
    refuses it, its folder stands in for the URI.
    """
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        save_pyfunc(folder, Path(scratch) / "model")
        log.model(Path(scratch) / "model", name)
    store = Store.open(log.workspace)
    if deliver(store, log.run_id) or not name:
        return f"runs:/{log.run_id}/model"
    if version := find_version(store, name, log.run_id):
        return f"models:/{name}/{version}"
    logger.warning("MLflow refused the model, so use it from %s. The same command tries again.", folder)
    return str(folder)


def current_uri(store: Store, log: RunLog, earlier: str, name: str, folder: Path) -> str:
    """A finished run's model as the registry has it now. Its `earlier` URI may have gone to another model since."""
    if earlier.startswith("models:/"):
        name = earlier.split("/")[1]
    if version := find_version(store, name, log.run_id):
        return f"models:/{name}/{version}"
    logger.info("The model of run %s is not in the registry, so it is logged again.", log.run_id)
    return log_model_folder(folder, name, log)


def export_model(model: str, target: Path, workspace: Workspace) -> Path:
    """Write one ONNX file, if that is the target's ending, or else a folder that `mlflow.pyfunc` loads anywhere."""
    with model_folder(model, workspace) as folder:
        if folder.is_file():
            raise FileError(folder, "is a file. To export a model, give its URI or its folder.")
        is_registration = (inner_folder(folder) / REGISTRATION_CARD).exists()
        saved = RegistrationModel.read(folder) if is_registration else SavedModel.read(folder)
    saved = without_ids(saved, workspace)
    # The name that was given decides, even if it is a link to a name with another ending.
    as_folder, target = target.suffix.lower() != ".onnx" or target.is_dir(), target.resolve()
    try:
        if as_folder:
            _export_folder(saved, target)
        elif isinstance(saved, SavedModel):
            from segtrial.models.onnx_export import write_onnx

            write_onnx(saved, target)
        else:
            raise InputError(f"{model} is a registration model, which exports as a folder only. Leave .onnx out.")
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise FileError(target, f"cannot be written ({error.strerror}). Give another path.") from error
    return target


def _export_folder(saved: SavedModel | RegistrationModel, target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileError(target, "exists and is not an empty folder. Give a new one.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
        saved.write(Path(scratch) / "model")
        save_pyfunc(Path(scratch) / "model", Path(scratch) / "export")
        (Path(scratch) / "export").replace(target)


def named_or_default(store: Store, model: str) -> tuple[str, str]:
    """The model with its alias resolved and, if none was named, a sentence that says which was taken."""
    if model:
        return pinned(store, model), ""
    versions = [each for each in read_records(store.workspace)[1] if each.method != "registration"]
    champions = [each for each in versions if ALIAS in each.aliases]
    # A challenger has no decision while its gate is at work.
    usable = [
        each
        for each in versions
        if each.decision == "promoted" or not (each.decision or is_being_retrained(store.workspace, each.name))
    ]
    if not (chosen := max(champions or usable, key=lambda each: each.created, default=None)):
        raise InputError("There is no champion, nor any other segmentation model in use. Train one, or name a model.")
    kind = f"the champion of '{chosen.name}'" if champions else "the newest segmentation model, as none is a champion"
    logger.info("%s", note := f"No model was named, so this run uses {chosen.model_uri}, {kind}.")
    return chosen.model_uri, note

"""Delete a run or a model with its files, unless something still needs it."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from segtrial.comparison.folds import CROSSVAL_FILE
from segtrial.comparison.summary import SUMMARY_FILE
from segtrial.errors import InputError
from segtrial.runs.folder import RunFolder
from segtrial.runs.listing import Deletion
from segtrial.tracking.champion import earlier_champions, rolled_back, sole_access
from segtrial.tracking.comparisons import PARENT_TAG, RECORD_FILE, ComparisonRecord
from segtrial.tracking.registry import find_model_version, live_logged_models
from segtrial.tracking.store import Store
from segtrial.training.records import MODEL_FOLDER


def delete_run(store: Store, run_id: str, dry_run: bool) -> Deletion:
    """Delete a run with its models. A comparison or cross-validation takes its runs, unless they are needed."""
    run = store.client.get_run(run_id)
    if reason := _need_of(store, run, _versions(store, run_id)):
        raise InputError(f"Run {run_id} was not deleted, since {reason}")
    needs = {each: _need_of(store, each, _versions(store, each.info.run_id), run_id) for each in _children(store, run)}
    runs = [*(each for each, reason in needs.items() if not reason), run]
    run_ids = tuple(each.info.run_id for each in runs)
    versions, folders = [version for each in run_ids for version in _versions(store, each)], _folders(store, run_ids)
    if not dry_run:
        _remove(store, versions, runs, folders, whole=True)
    kept = tuple(f"Run {each.info.run_id} stays, since {reason}" for each, reason in needs.items() if reason)
    return Deletion(runs=run_ids, models=tuple(map(_uri, versions)), folders=folders, kept=kept)


def delete_model(store: Store, uri: str, dry_run: bool) -> Deletion:
    """Delete a version, and its weights unless another version shares them. Its run keeps its scores."""
    version = find_model_version(store, uri)
    siblings = _versions(store, run_id) if (run_id := version.run_id or "") else []
    runs = [store.client.get_run(run_id)] if len(siblings) == 1 and store.has_run(run_id) else []
    if reason := _need_of(store, runs[0], [version]) if runs else _need_of_version(store, version):
        raise InputError(f"{_uri(version)} was not deleted, since {reason}")
    folders = _folders(store, [run.info.run_id for run in runs], whole=False)
    if not dry_run:
        _remove(store, [version], runs, folders, whole=False)
    kept = [f"Its files stay, since {_uri(each)} has the same." for each in siblings if _uri(each) != _uri(version)]
    return Deletion(runs=(), models=(_uri(version),), folders=folders, kept=tuple(kept))


def _need_of(store: Store, run: Run, versions: Sequence[ModelVersion], leaving: str = "") -> str | None:
    """Why a run must stay, with the remedy. `leaving` is the id of a comparison that is deleted with it."""
    run_id = run.info.run_id
    if run.info.status == "RUNNING" or any((store.workspace.outbox / run_id).glob("*")):
        return "it is still running or being logged. Stop it, or wait for it."
    for version in versions:
        if reason := _need_of_version(store, version):
            return reason
    for other in sorted({run.data.tags.get(PARENT_TAG, ""), *_comparisons_with(store, run_id)} - {"", leaving}):
        if store.has_run(other):
            return (
                f"the comparison or cross-validation {other} needs it, or is at work and may. Delete that one, or wait."
            )
    return None


def _need_of_version(store: Store, version: ModelVersion) -> str | None:
    # A search does not give the aliases.
    if aliases := store.client.get_model_version(version.name, version.version).aliases:
        return f"{_uri(version)} has the alias '{aliases[0]}'. Give that to another version first."
    if str(version.version) in earlier_champions(store, version.name):
        return f"{_uri(version)} was a champion, and `segtrial rollback` needs it."
    return None


def _comparisons_with(store: Store, run_id: str) -> Iterator[str]:
    """The other comparisons and cross-validations that list this run, or are at work and may be reusing it."""
    workspace = store.workspace
    for folder, summary in ((workspace.comparisons, SUMMARY_FILE), (workspace.crossvals, CROSSVAL_FILE)):
        for path in folder.glob(f"*/{RECORD_FILE}"):
            parent, listing = ComparisonRecord.read(path).run_id, path.with_name(summary)
            is_listed = listing.exists() and run_id.encode() in listing.read_bytes()
            if parent != run_id and (is_listed or workspace.is_locked(f"run-{parent}")):
                yield parent


def _remove(
    store: Store, versions: Sequence[ModelVersion], runs: Sequence[Run], folders: Sequence[Path], whole: bool
) -> None:
    """The records go last, so that the same command finishes a deletion that was stopped."""
    client = store.client
    with ExitStack() as held:
        for name in sorted({version.name for version in versions}):
            held.enter_context(sole_access(store.workspace, name))
            # This records which weights were rolled back, while they can still be read.
            rolled_back(store, name)
        for folder in (folder for folder in folders if folder.parent == store.workspace.runs):
            held.enter_context(RunFolder(folder).claimed(folder.name))
        for folder in folders:
            shutil.rmtree(folder)
        for run in runs:
            for model in live_logged_models(store, run):
                _delete_files(store, model.artifact_location)
                client.delete_logged_model(model.model_id)
            _delete_files(store, run.info.artifact_uri, None if whole else "model")
        for version in versions:
            client.delete_model_version(version.name, version.version)
        for run in runs if whole else ():
            client.delete_run(run.info.run_id)


def _delete_files(store: Store, location: str, part: str | None = None) -> None:
    get_artifact_repository(location, tracking_uri=store.uri).delete_artifacts(part)


def _folders(store: Store, run_ids: Sequence[str], whole: bool = True) -> tuple[Path, ...]:
    """The workspace's folders that belong to these runs. Unless `whole`, a cross-validation loses only its model."""
    workspace, marks = store.workspace, [f'"run_id": "{run_id}"'.encode() for run_id in run_ids]
    records = [*workspace.runs.glob("*/run.json"), *workspace.registrations.glob("*/run.json")]
    for parent in (workspace.comparisons, workspace.crossvals, workspace.registrations):
        records += parent.glob(f"*/{RECORD_FILE}")
    found = [path.parent for path in records if any(mark in path.read_bytes() for mark in marks)]
    if whole:
        found += [workspace.reports / run_id for run_id in run_ids]
    else:
        found = [folder / MODEL_FOLDER if folder.parent == workspace.crossvals else folder for folder in found]
    return tuple(folder for folder in found if folder.exists())


def _children(store: Store, run: Run) -> list[Run]:
    """The runs that it trained. An earlier run that it reused is listed under it too, but is not its own."""
    query = f"tags.`{PARENT_TAG}` = '{run.info.run_id}' AND attributes.start_time >= {run.info.start_time}"
    return list(store.client.search_runs([run.info.experiment_id], query, max_results=10_000))


def _versions(store: Store, run_id: str) -> list[ModelVersion]:
    return list(store.client.search_model_versions(f"run_id = '{run_id}'"))


def _uri(version: ModelVersion) -> str:
    return f"models:/{version.name}/{version.version}"

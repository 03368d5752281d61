"""The folds of a data set that brings none of its own. They are stored in the workspace, and only grow."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from segtrial.data.facts import CaseFacts
from segtrial.data.pseudonyms import Pseudonyms
from segtrial.data.survey import Survey
from segtrial.errors import FileError
from segtrial.settings import FOLDS
from segtrial.storage.records import Stored, digest, same_values
from segtrial.storage.workspace import Workspace

_NNUNET_SEED = 12345


class StoredFolds(Stored):
    """The fold of every labelled case ever seen in a data set, by name, by voxels and by subject."""

    VERSION = 2
    MIGRATIONS = {1: same_values}
    """Format 1 had subjects in place of their pseudonyms. Those need the workspace, so they are made on reading."""

    source: Path
    folds: dict[str, int]


def subject_groups(cases: Sequence[CaseFacts]) -> dict[str, str]:
    """Map each case's name to its group, which is named after the first case with the same subject or voxels."""
    joined = DisjointSet()
    for case in cases:
        first, *others = _keys(case)
        joined.add(first)
        for key in others:
            joined.add(key)
            joined.merge(first, key)
    firsts: dict[str, str] = {}
    ordered = sorted(cases, key=lambda case: (not case.mask, case.name))
    return {case.name: firsts.setdefault(joined[_keys(case)[0]], case.name) for case in ordered}


def first_folds(names: Sequence[str]) -> dict[str, int]:
    """nnU-Net's five folds: sorted names, shuffled with its seed and cut into consecutive blocks.

    With fewer than five names, each is a fold.
    """
    ordered = sorted(names)
    blocks = np.array_split(np.random.RandomState(_NNUNET_SEED).permutation(len(ordered)), FOLDS)
    return {ordered[index]: fold for fold, block in enumerate(blocks) for index in block}


def stored_folds(survey: Survey, workspace: Workspace, keep: bool = True) -> dict[str, int]:
    """The fold of each case that is or was labelled. Without `keep`, new cases are placed but not stored."""
    with workspace.lock("splits"):
        path = _path(survey, workspace)
        known = StoredFolds.read(path).folds if path.exists() else _inherited(survey, workspace)
        folds, grown = _placed(survey, _with_pseudonyms(known, workspace))
        if keep and (grown != known or not path.exists()):
            StoredFolds(source=survey.dataset.source, folds=grown).write(path)
    once_labelled = {c.name: grown[key] for c in survey.cases if not c.mask for key in _keys(c) if key in grown}
    return folds | once_labelled


def split_anew(survey: Survey, workspace: Workspace) -> Path | None:
    """Replace the stored folds. Returns the file in which the old ones are kept, if there were any."""
    record = StoredFolds(source=survey.dataset.source, folds=_placed(survey, {})[1])
    with workspace.lock("splits"):
        path = _path(survey, workspace)
        old = path.rename(path.with_suffix(f".{time.time_ns()}.old")) if path.exists() else None
        record.write(path)
    return old


def _path(survey: Survey, workspace: Workspace) -> Path:
    return workspace.splits / f"{digest(survey.dataset.source)}.json"


def _with_pseudonyms(folds: dict[str, int], workspace: Workspace) -> dict[str, int]:
    pseudonyms, renamed = Pseudonyms.of(workspace), {}
    for key, fold in folds.items():
        kind, _, value = key.partition(":")
        renamed[f"subject:{pseudonyms.of_subject(value)}" if kind == "subject" else key] = fold
    return renamed


def _placed(survey: Survey, known: dict[str, int]) -> tuple[dict[str, int], dict[str, int]]:
    """Give each labelled case a fold. Return the folds by case name, and `known` with the new cases added."""
    groups = subject_groups(survey.cases)
    placed = {groups[c.name]: known[key] for c in _to_split(survey) for key in _keys(c) if key in known}
    if not placed:
        subjects = {groups[case.name] for case in _to_split(survey)}
        if len(subjects) < 2:
            raise FileError(
                survey.dataset.source,
                f"has {len(subjects)} labelled subject(s), too few to split. "
                "Label more, or give --fold all to train without validation.",
            )
        placed = first_folds(list(subjects))
    folds, grown = {}, dict(known)
    for case in _to_split(survey):
        group = groups[case.name]
        own = [known[key] for key in _keys(case) if key in known]
        folds[case.name] = own[0] if own else placed.get(group, int(digest(group), 16) % FOLDS)
        for key in _keys(case):
            grown.setdefault(key, folds[case.name])
    return folds, grown


def _inherited(survey: Survey, workspace: Workspace) -> dict[str, int]:
    """Find the folds that were stored for this data before it was moved or copied. It is recognised by its scans."""
    scans = {_keys(case)[0] for case in _to_split(survey)}
    for path in sorted(workspace.splits.glob("*.json")):
        record = StoredFolds.read(path)
        stored = {key for key in record.folds if key.startswith("voxels:")}
        # If a subset of the data was tried first and its folder still exists, its folds must not be used for the whole.
        shared = len(stored & scans)
        if shared > 0.8 * len(stored) and (shared > 0.8 * len(scans) or not record.source.exists()):
            return record.folds
    return {}


def _to_split(survey: Survey) -> Sequence[CaseFacts]:
    """Return the labelled cases, or all cases if none is labelled, as may happen in registration.

    No model is scored on a reviewed prediction, so that gets no fold.
    """
    return [case for case in survey.labelled if not case.case.is_reviewed] or survey.cases


def _keys(case: CaseFacts) -> list[str]:
    subject = [f"subject:{case.case.subject}"] if case.case.subject else []
    return [f"voxels:{case.image.voxels}", f"name:{case.name}", *subject]

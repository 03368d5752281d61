"""Split the cases into folds by subject, and choose those that one run may use. A subject never changes fold."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from segtrial.config import FOLDS, Frozen, Settings
from segtrial.data.facts import CaseFacts
from segtrial.data.survey import Survey
from segtrial.errors import FileError, InputError
from segtrial.storage import Stored, digest
from segtrial.text import some
from segtrial.workspace import Workspace

_NNUNET_SEED = 12345


class StoredFolds(Stored):
    """The fold of every labelled case ever seen in a data set, by name, by voxels and by subject."""

    VERSION = 1

    source: Path
    folds: dict[str, int]


class Split(Frozen):
    """The cases of one run. Those in `unlabelled` have had their masks taken away."""

    labelled: tuple[CaseFacts, ...]
    unlabelled: tuple[CaseFacts, ...]
    tuning: tuple[CaseFacts, ...]
    validation: tuple[CaseFacts, ...]

    def names(self) -> dict[str, list[str]]:
        return {part: [case.name for case in cases] for part, cases in self}

    def digest(self) -> str:
        return digest(self.names())


def split_cases(survey: Survey, settings: Settings, workspace: Workspace) -> Split:
    """Hold out the fold, and draw the labelled subset and the tuning cases with the seed."""
    groups = subject_groups(survey.cases)
    held_out = _held_out(survey, groups, settings, workspace)
    # A held-out scan whose file is bad or whose mask has gone still keeps its subject out of training.
    names = {*held_out, *survey.dataset.reserved}
    subjects = {case.subject for case in survey.dataset.cases if case.name in names and case.subject}
    barred = {groups[case.name] for case in survey.cases if case.name in names or case.case.subject in subjects}
    pool = [case for case in survey.cases if groups[case.name] not in barred]
    if survey.dataset.folds and settings.fold != "all":
        listed = set(survey.dataset.folds[settings.fold].train)
        pool = [case for case in pool if case.name in listed or not case.mask]
    # Sorting by a hash makes each smaller labelled subset part of the larger ones, and keeps the order stable as scans
    # are added. The hash includes the fold, because folds that all trained on the same few cases would be poor repeats.
    drawn = sorted(
        (case for case in pool if case.mask),
        key=lambda case: digest(settings.seed, settings.fold, groups[case.name], case.name),
    )
    if settings.labelled and settings.labelled > len(drawn):
        raise InputError(
            f"--labelled {settings.labelled} is more than the {len(drawn)} labelled training cases of fold "
            f"{settings.fold} in {survey.dataset.source}. Ask for {len(drawn)} or fewer."
        )
    kept = drawn[: settings.labelled]
    tuning_groups = {groups[case.name] for case in kept[::-1][: settings.tuning_cases]}
    labelled = {case.name for case in kept if groups[case.name] not in tuning_groups}
    if not labelled:
        raise FileError(survey.dataset.source, "has no labelled case left to train on. Hold out fewer cases.")
    split = Split(
        labelled=tuple(case for case in pool if case.name in labelled),
        unlabelled=tuple(
            case.without_mask() for case in pool if case.name not in labelled and groups[case.name] not in tuning_groups
        ),
        tuning=tuple(case for case in kept if groups[case.name] in tuning_groups),
        validation=tuple(case for case in survey.labelled if case.name in held_out),
    )
    return split


def case_hashes(case: CaseFacts) -> set[str]:
    """The hashes by which a model recognises a training case later, even if its image was edited."""
    hashes = content_hashes(case) | {digest("place", case.name, case.image.shape, case.image.spacing)}
    if case.case.subject:
        hashes.add(digest("subject", case.case.subject))
    return hashes


def content_hashes(case: CaseFacts) -> set[str]:
    """Those of the image and of the mask. Empty masks are all alike, and have none."""
    if case.mask and case.mask.counts:
        return {case.image.voxels, digest("mask", case.mask.digest)}
    return {case.image.voxels}


def training_hashes(cases: Sequence[CaseFacts]) -> tuple[str, ...]:
    """What a model stores of its training cases. A mask that different scans share, as a template, marks none."""
    scans = Counter(mask for mask, _ in {(case.mask.digest, case.image.voxels) for case in cases if case.mask})
    shared = {digest("mask", mask) for mask, count in scans.items() if count > 1}
    return tuple(sorted({mark for case in cases for mark in case_hashes(case)} - shared))


def subject_groups(cases: Sequence[CaseFacts]) -> dict[str, str]:
    """For each case, the first name among the cases that share its subject or its voxels."""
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
    """nnU-Net's five folds: sorted names, shuffled with its seed and cut into consecutive blocks."""
    ordered = sorted(names)
    blocks = np.array_split(np.random.RandomState(_NNUNET_SEED).permutation(len(ordered)), FOLDS)
    return {ordered[index]: fold for fold, block in enumerate(blocks) for index in block}


def _held_out(survey: Survey, groups: dict[str, str], settings: Settings, workspace: Workspace) -> set[str]:
    if settings.fold == "all":
        return set()
    given = survey.dataset.folds
    if settings.fold not in (numbers := given or range(FOLDS)):
        raise InputError(f"There is no fold {settings.fold}. Give --fold {some([*map(str, numbers)], 10)} or all.")
    if given:
        names = set(given[settings.fold].val)
    else:
        names = {name for name, fold in _stored_folds(survey, groups, workspace).items() if fold == settings.fold}
    if not any(case.name in names for case in survey.labelled):
        raise FileError(survey.dataset.source, f"has no case in fold {settings.fold}. Give another --fold, or all.")
    return names


def _stored_folds(survey: Survey, groups: dict[str, str], workspace: Workspace) -> dict[str, int]:
    path = workspace.splits / f"{digest(survey.dataset.source)}.json"
    with workspace.lock("splits"):
        known = StoredFolds.read(path).folds if path.exists() else _inherited(survey, workspace)
        placed = {groups[c.name]: known[key] for c in survey.labelled for key in _keys(c) if key in known}
        if not placed:
            subjects = {groups[case.name] for case in survey.labelled}
            if len(subjects) < FOLDS:
                raise FileError(
                    survey.dataset.source,
                    f"has {len(subjects)} labelled subject(s), too few to split into {FOLDS} folds. "
                    "Label more, or give --fold all to train without validation.",
                )
            placed = first_folds(list(subjects))
        folds, grown = {}, dict(known)
        for case in survey.labelled:
            group = groups[case.name]
            own = [known[key] for key in _keys(case) if key in known]
            folds[case.name] = own[0] if own else placed.get(group, int(digest(group), 16) % FOLDS)
            for key in _keys(case):
                grown.setdefault(key, folds[case.name])
        if grown != known or not path.exists():
            StoredFolds(source=survey.dataset.source, folds=grown).write(path)
    once_labelled = {c.name: grown[key] for c in survey.cases if not c.mask for key in _keys(c) if key in grown}
    return folds | once_labelled


def _inherited(survey: Survey, workspace: Workspace) -> dict[str, int]:
    """The folds that were stored for this data before it was moved or copied. It is recognised by its scans."""
    scans = {_keys(case)[0] for case in survey.labelled}
    for path in sorted(workspace.splits.glob("*.json")):
        record = StoredFolds.read(path)
        stored = {key for key in record.folds if key.startswith("voxels:")}
        # If a subset of the data was tried first and its folder still exists, its folds must not be used for the whole.
        shared = len(stored & scans)
        if shared > 0.8 * len(stored) and (shared > 0.8 * len(scans) or not record.source.exists()):
            return record.folds
    return {}


def _keys(case: CaseFacts) -> list[str]:
    subject = [f"subject:{case.case.subject}"] if case.case.subject else []
    return [f"voxels:{case.image.voxels}", f"name:{case.name}", *subject]

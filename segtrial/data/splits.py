"""Hold out a fold, and choose the cases that one run may use."""

from collections import defaultdict
from collections.abc import Iterator

from pydantic import PrivateAttr

from segtrial.data.facts import CaseFacts
from segtrial.data.findings import Finding
from segtrial.data.folds import stored_folds, subject_groups
from segtrial.data.outliers import not_in_hounsfield_units
from segtrial.data.survey import Survey
from segtrial.errors import FileError, InputError
from segtrial.settings import FOLDS, Settings
from segtrial.settings.types import Frozen
from segtrial.storage.records import digest
from segtrial.storage.workspace import Workspace
from segtrial.text import first_few


class Split(Frozen):
    """The cases of one run. Those in `unlabelled` have had their masks taken away."""

    labelled: tuple[CaseFacts, ...]
    unlabelled: tuple[CaseFacts, ...]
    tuning: tuple[CaseFacts, ...]
    validation: tuple[CaseFacts, ...]
    _unused_test_scans: tuple[str, ...] = PrivateAttr(default=())

    def names(self) -> dict[str, list[str]]:
        return {part: [case.name for case in cases] for part, cases in self}

    def digest(self) -> str:
        """A hash of the division. Whether the test scans are used is a setting, and so is not part of it."""
        names = self.names()
        if self._unused_test_scans:
            names["unlabelled"] = sorted([*names["unlabelled"], *self._unused_test_scans])
        return digest(names)


def split_cases(survey: Survey, settings: Settings, workspace: Workspace) -> Split:
    """Hold out the fold, and draw the labelled subset and the tuning cases with the seed."""
    groups = subject_groups(survey.cases)
    held_out = _held_out(survey, settings, workspace)
    usable, barred = _in_usual_units(survey, settings), _with_their_subjects(survey, held_out)
    pool = [case for case in usable if case.name not in barred]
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
    tuning_groups = {
        groups[case.name] for case in [each for each in kept[::-1] if each.is_reference][: settings.tuning_cases]
    }
    labelled = {case.name for case in kept if groups[case.name] not in tuning_groups}
    if not labelled:
        raise FileError(
            survey.dataset.source,
            "has no labelled case left to train on. Hold out fewer cases, or tell the subjects with subject_pattern.",
        )
    others = [case for case in pool if case.name not in labelled and groups[case.name] not in tuning_groups]
    tests = set() if settings.use_test_scans else set(survey.dataset.test_scans)
    unused = {case.name for case in others if case.name in tests and not case.mask}
    split = Split(
        labelled=tuple(case for case in pool if case.name in labelled),
        unlabelled=tuple(case.without_mask() for case in others if case.name not in unused),
        tuning=tuple(case for case in kept if groups[case.name] in tuning_groups and case.is_reference),
        validation=tuple(case for case in usable if case.name in held_out and case.is_reference),
    )
    split._unused_test_scans = tuple(sorted(unused))
    if held_out and not split.validation:
        raise FileError(
            survey.dataset.source,
            f"has only uncorrected predictions in fold {settings.fold}, or scans that are not in Hounsfield units, and "
            "no model is scored on those. Correct some of them, or give another --fold.",
        )
    return split


def barred_cases(survey: Survey, settings: Settings, workspace: Workspace) -> set[str]:
    """The names of the cases that no training may see: those of the held-out fold's and the test set's subjects."""
    return _with_their_subjects(survey, _held_out(survey, settings, workspace))


def _with_their_subjects(survey: Survey, held_out: set[str]) -> set[str]:
    # A held-out scan whose file is bad or whose mask has gone still keeps its subject out of training.
    names, groups = {*held_out, *survey.dataset.reserved}, subject_groups(survey.cases)
    subjects = {case.subject for case in survey.dataset.cases if case.name in names and case.subject}
    barred = {groups[case.name] for case in survey.cases if case.name in names or case.case.subject in subjects}
    names |= {case.name for case in survey.cases if groups[case.name] in barred}
    return names | {case.name for case in survey.cases if names.intersection(case.case.related)}


def _held_out(survey: Survey, settings: Settings, workspace: Workspace) -> set[str]:
    if settings.fold == "all":
        return set()
    given = survey.dataset.folds
    if settings.fold not in (numbers := given or range(FOLDS)):
        raise InputError(f"There is no fold {settings.fold}. Give --fold {first_few([*map(str, numbers)], 10)} or all.")
    if given:
        names = set(given[settings.fold].val)
    else:
        names = {name for name, fold in stored_folds(survey, workspace).items() if fold == settings.fold}
    if not any(case.name in names for case in survey.labelled):
        raise FileError(survey.dataset.source, f"has no case in fold {settings.fold}. Give another --fold, or all.")
    return names


def _in_usual_units(survey: Survey, settings: Settings) -> list[CaseFacts]:
    """The cases without those that a CT window would ruin. The survey's warnings name them."""
    odd = {} if settings.normalisation == "zscore" else not_in_hounsfield_units(survey.cases, survey.dataset.modalities)
    names = {case.name for cases in odd.values() for case in cases}
    return [case for case in survey.cases if case.name not in names]


def folds_of(survey: Survey, workspace: Workspace) -> dict[str, list[str]]:
    """The labelled cases in each fold and in the test set, as the next training would have them. Stores nothing."""
    labelled, folds = {case.name for case in survey.labelled}, defaultdict[str, list[str]](list)
    if given := survey.dataset.folds:
        folds |= {str(number): list(fold.val) for number, fold in given.items()}
    elif len(set(subject_groups(survey.labelled).values())) > 1:
        for name, number in sorted(stored_folds(survey, workspace, keep=False).items(), key=lambda item: item[1]):
            folds[str(number)].append(name)
    folds["test"] = list(survey.dataset.reserved)
    return {fold: own for fold, names in folds.items() if (own := sorted(labelled.intersection(names)))}


def parted_subjects(survey: Survey, workspace: Workspace) -> Iterator[Finding]:
    """Warn if a subject has labelled scans both in a fold and outside it."""
    groups, members = subject_groups(survey.cases), defaultdict(set)
    for case in survey.labelled:
        if not case.case.is_reviewed:
            members[groups[case.name]].add(case.name)
    if all(len(names) == 1 for names in members.values()):
        return
    folds = {fold: set(names) for fold, names in folds_of(survey, workspace).items()}
    parted = {fold: {groups[name] for name in own if not members[groups[name]] <= own} for fold, own in folds.items()}
    source = str(survey.dataset.source)
    if tested := parted.pop("test", set()):
        left = sorted(name for group in tested for name in members[group] - folds["test"])
        yield Finding(
            file=source, message=f"has subjects in its test set too, so {first_few(left)} are not trained on."
        )
    if split := sorted(set().union(*parted.values()) - tested):
        found = f"parts {len(split)} subject(s), such as the one with {first_few(sorted(members[split[0]]))}"
        handled = "A run that holds out one of a subject's scans does not train on the others."
        if survey.dataset.folds:
            message = f"has a split of its own that {found}. {handled} Correct that split, or set subject_pattern."
        else:
            message = (
                f"has a stored split that conflicts with its subjects: it {found}. {handled} "
                "To make a new split, run `segtrial check DATA --new-split`."
            )
        yield Finding(file=source, message=message)

"""Decide which scans are of one subject: by the user's pattern or list, or else by DICOM tags, names and folders.

A subject on both sides of a split inflates the score, while two people who are taken for one do little harm. So where
the signs disagree, the rule that gives the fewest subjects wins.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from segtrial.data.cases import Case, Dataset
from segtrial.data.findings import Finding
from segtrial.data.formats import series_summary
from segtrial.data.layouts.words import SEQUENCE, SIDES, SPLITS, folder_role, folder_split, words
from segtrial.errors import InputError
from segtrial.text import first_few

_PERSON = "patient|pat|pt|p|subject|subj|sub|participant|person|volunteer|case|mrn|id|mouse|rat|animal"
_PERSON_NUMBER = re.compile(rf"(?<![^\W\d_])({_PERSON})[-_ ]?(\d+)", re.IGNORECASE)
_COHORT = frozenset(
    "site center centre hospital clinic institution batch scanner vendor "
    "cohort dataset task fold subset part group year".split()
)
_PHASE = frozenset("ed es pre post preop postop baseline followup systole diastole insp exp".split())
_SIDE_OR_PHASE = SEQUENCE | SIDES | _PHASE
_VISIT = frozenset("ses session visit frame time timepoint t tp day week month run phase echo acq fu".split())
_OCCASION = re.compile(r"\d{6}|\d{4}-\d\d-\d\d|^[\W_]+[a-z]|^$")
_PART = re.compile(r"[\W_]*[^\W_]+?(?=[\W_]|$|(?<=\d)[a-z]$)")
"""What lies between separators. The last letter of `12a` is a part too."""


class Guess(NamedTuple):
    subjects: Sequence[str | None]
    """The subject of each case."""
    how: str


def with_subjects(dataset: Dataset, pattern: str | None) -> Dataset:
    cases = dataset.cases
    if not pattern and any(case.subject for case in cases):
        return dataset
    if not cases or not (guess := _by_own_pattern(cases, pattern) if pattern else _detected(cases)):
        return dataset
    largest, size = Counter(filter(None, guess.subjects)).most_common(1)[0]
    together = [case.name for case, subject in zip(cases, guess.subjects, strict=True) if subject == largest]
    example = f"; {first_few(together, 3)} are one subject" if size > 1 else ""
    note = f"Subjects are told {guess.how}{example}." + ("" if pattern else " Set subject_pattern if that is wrong.")
    cases = tuple(case.model_copy(update={"subject": own}) for case, own in zip(cases, guess.subjects, strict=True))
    return dataset.model_copy(update={"cases": cases, "notes": (*dataset.notes, note)})


class Relation(NamedTuple):
    subject: str | None
    """What a newcomer's own name or tags give."""
    cases: list[Case]
    """The data's cases that may be of the same subject."""


def relations(dataset: Dataset, newcomers: Sequence[tuple[Case, Sequence[str]]]) -> list[Relation]:
    """Relate cases from another folder to the data's, whose own subjects stay as they are.

    Each newcomer comes with the names that lead to its scan from that folder, the scan's own last.
    """
    renamed = [case.model_copy(update={"name": path[-1]}) for case, path in newcomers]
    everyone = [case.model_copy(update={"subject": None}) for case in (*dataset.cases, *renamed)]
    detected = guess.subjects if (guess := _detected(everyone)) else [None] * len(everyone)
    count, by_subject = len(dataset.cases), defaultdict(list)
    for index, subject in enumerate(detected[:count]):
        by_subject[subject].append(index)
    texts = [_spaced(*case.images[0].parent.parts, case.name) for case in dataset.cases]

    @functools.cache
    def naming(name: str) -> list[int]:
        """The cases that have these words in their paths. What most have, such as `ct`, is no person."""
        wanted = _spaced(name)
        found = [index for index, text in enumerate(texts) if wanted in text]
        return found if 2 * len(found) <= count else []

    related = []
    for (case, path), subject in zip(newcomers, detected[count:], strict=True):
        people = [match[0] for part in path for match in _PERSON_NUMBER.finditer(part)]
        found = {index for name in (*filter(_may_be_a_person, path), *people) for index in naming(name)}
        found.update(by_subject[subject] if subject else ())
        own = _dicom_subject(case.images[0]) or (" ".join(words(people[0])) if people else None)
        related.append(Relation(own, [dataset.cases[index] for index in sorted(found)]))
    return related


def _spaced(*names: str) -> str:
    """The names' words, with a space at each end so that a search matches whole words only."""
    return f" {' '.join(word for name in names for word in words(name))} "


def _by_own_pattern(cases: Sequence[Case], pattern: str) -> Guess:
    matches = [re.search(pattern, case.name) for case in cases]
    found = [match and match[min(1, match.re.groups)] for match in matches]
    if missed := [case.name for case, subject in zip(cases, found, strict=True) if not subject]:
        raise InputError(
            f"subject_pattern '{pattern}' finds no subject in {first_few(missed)}. It must match every name."
        )
    return Guess([subject and subject.casefold() for subject in found], f"by subject_pattern, {pattern}")


def _detected(cases: Sequence[Case]) -> Guess | None:
    tags, named = _by_dicom(cases), _by_person(cases)
    if not tags or None in tags.subjects:
        guesses = filter(None, (named, _by_start(cases), _by_side_or_visit(cases), _by_folder(cases)))
        named = min(guesses, key=lambda guess: len(set(guess.subjects)), default=None)
    if not (tags and named):
        return tags or named
    # An anonymiser may give each of a person's studies another id.
    joined = DisjointSet([*filter(None, tags.subjects), *named.subjects])
    for tag, name in zip(tags.subjects, named.subjects, strict=True):
        joined.merge(tag or name, name)
    return Guess([min(joined.subset(name)) for name in named.subjects], f"{tags.how} and {named.how}")


def _by_dicom(cases: Sequence[Case]) -> Guess | None:
    subjects = [_dicom_subject(case.images[0]) for case in cases]
    # An anonymiser may give everyone the same id.
    if len(set(subjects) - {None}) < min(2, len(cases)):
        return None
    return Guess(subjects, "by a hash of the patient's id in DICOM")


def _dicom_subject(path: Path) -> str | None:
    return found.subject if (found := series_summary(path)) else None


def ids_in_paths(dataset: Dataset) -> Iterator[Finding]:
    """Warn if paths hold the ids that segtrial otherwise keeps to itself."""
    found = [series_summary(case.images[0]) for case in dataset.cases]
    if count := sum(each.is_named_after_patient for each in found if each):
        message = (
            f"has {count} series whose paths hold the patient's id. Paths and the cases' names are shown in MLflow and "
            "in reports, so rename those folders if the ids are real."
        )
        yield Finding(file=str(dataset.source), message=message)


def _by_person(cases: Sequence[Case]) -> Guess | None:
    """Group names by a word for a person and its number, as in `patient001_frame12` and `scan2_pat7`."""
    subjects, counted_on, word = [], True, ""
    for case in cases:
        if not (found := _PERSON_NUMBER.search(case.name)):
            subjects.append(case.name)
            continue
        before, word = words(case.name[: found.start()]), found[1]
        site = before if set(before) & _COHORT else ()
        subjects.append(" ".join([*site, *words(found[0])]))
        counted_on = counted_on and re.fullmatch(r"[\W_]*\d{1,4}", case.name[found.end() :]) is not None
    sizes = Counter(subjects)
    # `P1-001` to `P2-010` are two series of cases.
    if not 1 < len(sizes) < len(cases) or (counted_on and max(sizes.values()) > max(len(sizes), 8)):
        return None
    return Guess(subjects, rf"by the pattern {word}\d+ in their names")


def _by_start(cases: Sequence[Case]) -> Guess | None:
    """Group names by their start, as in `anna_2` and `10000_1000001`, if that gives many groups of a few scans."""
    parts = [_PART.findall(case.name.casefold()) for case in cases]
    for count in range(1, max(map(len, parts))):
        starts = ["".join(own[:count]) for own in parts]
        sizes = Counter(starts)
        shared = [start for start, size in sizes.items() if size > 1]
        if not shared or any(map(_names_a_source, shared)) or not _are_many_small_groups(starts):
            continue
        # A person's scans count from 1 again, or have a date or a study's number. The cases of a source count on.
        endings = ["".join(own[count:]) for own, start in zip(parts, starts, strict=True) if sizes[start] > 1]
        if len(set(endings)) <= max(2, len(endings) / 2) or all(map(_OCCASION.search, endings)):
            return Guess(starts, f"by the start of their names, such as {shared[0]}")
    return None


def _names_a_source(start: str) -> bool:
    own = words(start)
    return bool(_COHORT.intersection(own[-2:])) or (not any(map(str.isdecimal, own)) and any(w in SPLITS for w in own))


def _by_side_or_visit(cases: Sequence[Case]) -> Guess | None:
    """Group names that differ only in the side, sequence or visit, as in `anna_left` and `visit2_ben`."""
    subjects = []
    for case in cases:
        own = words(case.name)
        kept = [
            word
            for before, word in zip(("", *own), own, strict=False)
            if word not in _VISIT | _SIDE_OR_PHASE and not (before in _VISIT and word.isdecimal())
        ]
        subjects.append(" ".join(kept) or case.name)
    sizes = Counter(subjects)
    if not 1 < len(sizes) < len({words(case.name) for case in cases}) or max(sizes.values()) > max(len(sizes), 4):
        return None
    return Guess(subjects, "by their names without the side, sequence or visit")


def _by_folder(cases: Sequence[Case]) -> Guess | None:
    """Group scans by the first level of folders at which there are many folders, each with a few scans."""
    paths = [[name for name in case.images[0].parent.parts if _may_be_a_person(name)] for case in cases]
    for level in range(max(map(len, paths))):
        folders = [
            path[level].casefold() if path[level:] else case.name for path, case in zip(paths, cases, strict=True)
        ]
        if len(set(folders)) == len(cases):
            break
        if _are_many_small_groups(folders) or (len(set(folders)) > 1 and all(map(_PERSON_NUMBER.fullmatch, folders))):
            return Guess(folders, "by their folders")
    return None


def _may_be_a_person(folder: str) -> bool:
    return not (folder_role(folder) or folder_split(folder) or set(words(folder)) & _COHORT)


def _are_many_small_groups(subjects: Sequence[str]) -> bool:
    """Whether there are many groups of a few scans, as with subjects. Sites and sources give a few large groups."""
    sizes = Counter(subjects)
    return (
        len(sizes) >= 3
        and len(subjects) / len(sizes) <= max(len(sizes), 4)
        and max(sizes.values()) <= len(subjects) / 2
    )

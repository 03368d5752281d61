"""Which scans are of one person: by the user's pattern or list, or else by DICOM, names and folders.

A split that parts a person flatters the score, and one that joins two people does little harm. So doubt joins.
"""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from segtrial.data.cases import Case, Dataset
from segtrial.data.formats import could_be_dicom, files_of
from segtrial.data.layouts.words import SEQUENCE, folder_role, folder_split, words
from segtrial.errors import FileError, InputError
from segtrial.text import some

Guess = tuple[list[str | None], str]
"""A subject for each case, and how they were found."""

_PERSON = frozenset("p pt pat patient sub subj subject participant person volunteer case".split())
_COHORT = frozenset(
    "site center centre hospital clinic institution batch scanner vendor cohort dataset task fold group year".split()
)
_SIDE_OR_PHASE = SEQUENCE | set("l r lt rt lh rh left right ed es pre post baseline followup insp exp".split())
_VISIT = frozenset("ses session visit frame time timepoint tp day week month run phase echo acq fu".split())
_REMEDY = "Set subject_pattern if that is wrong."


def with_subjects(dataset: Dataset, pattern: str | None) -> Dataset:
    cases = dataset.cases
    if pattern:
        guess: Guess | None = _by_own_pattern(cases, pattern), f"by subject_pattern, {pattern}"
    elif any(case.subject for case in cases):
        return dataset
    else:
        guesses = (_by_first_numbers(cases), _by_side_or_visit(cases), _by_folder(cases))
        guess = _by_dicom(cases) or min(filter(None, guesses), key=lambda each: len(set(each[0])), default=None)
    if not guess:
        return dataset
    subjects, how = guess
    largest, size = Counter(subject for subject in subjects if subject).most_common(1)[0]
    together = [case.name for case, subject in zip(cases, subjects, strict=True) if subject == largest]
    example = f"; {some(together, 3)} are one subject" if size > 1 else ""
    note = f"Subjects are told {how}{example}. {'' if pattern else _REMEDY}".strip()
    cases = tuple(case.model_copy(update={"subject": own}) for case, own in zip(cases, subjects, strict=True))
    return dataset.model_copy(update={"cases": cases, "notes": (*dataset.notes, note)})


def _by_own_pattern(cases: Sequence[Case], pattern: str) -> list[str | None]:
    matches = [re.search(pattern, case.name) for case in cases]
    found = [match and match[min(1, match.re.groups)] for match in matches]
    if missed := [case.name for case, subject in zip(cases, found, strict=True) if not subject]:
        raise InputError(f"subject_pattern '{pattern}' finds no subject in {some(missed)}. It must match every name.")
    return [subject and subject.casefold() for subject in found]


def _by_dicom(cases: Sequence[Case]) -> Guess | None:
    subjects = [_dicom_subject(case.images[0]) for case in cases]
    # An anonymiser may give everyone the same id.
    if len(set(subjects) - {None}) < (2 if len(cases) > 1 else 1):
        return None
    return subjects, "by a hash of the patient's id in DICOM"


def _dicom_subject(path: Path) -> str | None:
    if not path.is_dir() and not could_be_dicom(path):
        return None
    from segtrial.data.formats.dicom_index import summary

    try:
        return summary(files_of(path)[0]).subject
    except FileError:
        # The check of that case reports it.
        return None


def _by_first_numbers(cases: Sequence[Case]) -> Guess | None:
    """The name up to its first, second or third number, as in `patient001_frame12`."""
    for count in (1, 2, 3):
        pattern = "^" + r"\D*\d+" * count
        matches = [re.match("^" + r"\D*\d+(?!\d)" * count, case.name) for case in cases]
        heads = [match[0].casefold() if match else case.name for case, match in zip(cases, matches, strict=True)]
        sizes = Counter(heads)
        shared = [(head, case.name[len(head) :]) for case, head in zip(cases, heads, strict=True) if sizes[head] > 1]
        if len(sizes) < 2 or not shared:
            continue
        kinds, rests = {word for head, _ in shared for word in words(head)[-2:-1]}, [words(rest) for _, rest in shared]
        # Ten scans under one prefix count on, where the visits of many people count from 1 again.
        repeats = len(set(rests)) <= max(len(cases), 4) / 2 and _many_small(sizes)
        if not kinds & _COHORT and (repeats or (kinds and kinds <= _PERSON) or all(map(_is_an_occasion, rests))):
            return list(heads), f"by the start of their names, {pattern}"
    return None


def _is_an_occasion(rest: tuple[str, ...]) -> bool:
    dated = re.match(r"(19|20)\d\d( \d\d? \d\d?\b|[01]\d[0-3]\d)", " ".join(rest))
    if not rest or dated or rest[0] in _VISIT:
        return True
    return rest[0] in _SIDE_OR_PHASE and not any(word.isdecimal() for word in rest)


def _by_side_or_visit(cases: Sequence[Case]) -> Guess | None:
    """The name without such words, as in `anna_left` and `visit2_ben`."""
    subjects = []
    for case in cases:
        own = words(case.name)
        before = zip(("", *own), own, strict=False)
        kept = [w for last, w in before if w not in _VISIT | _SIDE_OR_PHASE and not (last in _VISIT and w.isdecimal())]
        subjects.append(" ".join(kept) or case.name)
    sizes = Counter(subjects)
    if not 1 < len(sizes) < len({words(case.name) for case in cases}) or max(sizes.values()) > max(len(sizes), 4):
        return None
    return list(subjects), "by their names without the side, sequence or visit"


def _by_folder(cases: Sequence[Case]) -> Guess | None:
    """The first level of folders at which there are many, each with a few scans."""
    paths = [[name for name in case.images[0].parent.parts if _may_be_a_person(name)] for case in cases]
    for level in range(min(map(len, paths), default=0)):
        sizes = Counter(folders := [path[level].casefold() for path in paths])
        if len(sizes) == len(cases):
            break
        people = len(sizes) > 1 and all(set(words(name)[:1]) <= _PERSON for name in sizes)
        if people or _many_small(sizes):
            return list(folders), "by their folders"
    return None


def _may_be_a_person(folder: str) -> bool:
    return not (folder_role(folder) or folder_split(folder) or set(words(folder)) & _COHORT)


def _many_small(sizes: Counter) -> bool:
    return len(sizes) >= max(3, *sizes.values())

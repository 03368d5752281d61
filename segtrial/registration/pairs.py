"""Which scans are registered onto which: between subjects, onto one atlas, or as a CSV file lists them."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from segtrial.data.cases import case_name
from segtrial.data.facts import CaseFacts
from segtrial.data.folds import stored_folds, subject_groups
from segtrial.data.layouts.csv_table import FILE_ENDINGS, is_spelling, read_table
from segtrial.data.learned import leakage_doubts, unseen
from segtrial.data.splits import split_cases
from segtrial.data.survey import Survey
from segtrial.errors import FileError, InputError
from segtrial.settings import FOLDS, Registration, Settings
from segtrial.storage.records import digest
from segtrial.storage.workspace import Workspace
from segtrial.text import first_few

logger = logging.getLogger(__name__)


class Pair(NamedTuple):
    moving: str
    fixed: str


@dataclass(frozen=True)
class PairSplit:
    """The scans and pairs that a registration learns from, and the held-out pairs that it is scored on."""

    training: tuple[CaseFacts, ...]
    listed: tuple[Pair, ...]
    """The training pairs. If there are none, any scan is paired with any of another subject."""
    validation: tuple[Pair, ...]

    def digest(self) -> str:
        """A hash of the pairs, and of where each training scan lies in the world, which its content leaves out."""
        return digest([(case.name, case.image.affine) for case in self.training], self.listed, self.validation)


def pair_for_training(survey: Survey, settings: Settings, options: Registration, workspace: Workspace) -> PairSplit:
    training, held_out = _split(survey, settings, workspace)
    if options.atlas:
        atlas, groups = find_case(survey, options.atlas, "registration.atlas"), subject_groups(survey.cases)
        held_out = [case for case in held_out if groups[case.name] != groups[atlas.name]]
        training = [atlas, *(case for case in training if case.name != atlas.name)]
        listed = [Pair(case.name, atlas.name) for case in training[1:]]
    elif options.pairs:
        pairs = read_pairs(Path(options.pairs), survey)
        if not survey.dataset.folds:
            training, held_out = _keep_pairs_together(pairs, training, held_out)
        names = {case.name for case in training}
        listed = [pair for pair in pairs if names.issuperset(pair)]
        used = {name for pair in listed for name in pair}
        training = [case for case in training if case.name in used]
    else:
        listed = []
    if not listed and (options.atlas or options.pairs or len(set(subject_groups(training).values())) < 2):
        raise FileError(survey.dataset.source, "leaves no pair of scans to train on. Add scans, or give --fold all.")
    validation = pairs_among(held_out, survey, options)
    if options.pairs and (unused := len(pairs) - len(listed) - len(validation)):
        logger.warning("%d listed pair(s) have a scan on each side of the split, and are not used.", unused)
    if not validation and settings.fold != "all":
        logger.warning("No pair is held out, so this model will not be scored. Try another --fold, or add scans.")
    return PairSplit(tuple(training), tuple(listed), validation)


def pair_for_validation(
    survey: Survey, trained_on: Sequence[str], options: Registration, workspace: Workspace
) -> tuple[tuple[Pair, ...], int]:
    """Pairs of the scans that a model never learned from, and how many scans it did learn from."""
    cases = unseen(survey.cases, trained_on, workspace, survey.cases)
    for warning in leakage_doubts(trained_on, workspace):
        logger.warning("%s", warning)
    left_out, reserved = len(survey.cases) - len(cases), set(survey.dataset.reserved)
    if any(case.name in reserved and case.mask for case in cases):
        cases = [case for case in cases if case.name in reserved]
    if not (pairs := pairs_among(cases, survey, options)):
        raise FileError(
            options.pairs or survey.dataset.source,
            f"has no pair of scans that the model never learned from; it learned from {left_out}. Give unseen ones.",
        )
    return pairs, left_out


def pairs_among(cases: Sequence[CaseFacts], survey: Survey, options: Registration) -> tuple[Pair, ...]:
    """The fixed pairs on which a model is scored. By default, each case goes onto the next subject's by name."""
    names = {case.name for case in cases}
    if options.pairs:
        return tuple(pair for pair in read_pairs(Path(options.pairs), survey) if names.issuperset(pair))
    labelled = [case for case in cases if case.is_reference]
    if options.atlas:
        atlas = find_case(survey, options.atlas, "registration.atlas").name
        return tuple(Pair(case.name, atlas) for case in labelled or cases if case.name != atlas)
    groups = subject_groups(survey.cases)
    ordered = sorted(case.name for case in (labelled if len({groups[c.name] for c in labelled}) > 1 else cases))
    pairs = []
    for index, name in enumerate(ordered):
        following = (ordered[(index + step) % len(ordered)] for step in range(1, len(ordered)))
        if other := next((other for other in following if groups[other] != groups[name]), None):
            pairs.append(Pair(name, other))
    return tuple(pairs)


def read_pairs(path: Path, survey: Survey) -> list[Pair]:
    """Read a CSV file whose columns `moving` and `fixed` hold the names of cases or of their files."""
    table = read_table(path.expanduser(), _pair_columns, required=Pair._fields, example="moving,fixed")
    names = _case_names(survey)
    return [Pair(*(_case_named(names, row[column], str(path)) for column in Pair._fields)) for _, row in table.rows]


def _pair_columns(headings: list[str]) -> list[str | None]:
    # With `moving` beside `moving_path`, the plain heading is the one that is meant.
    plain = [next((name for name in Pair._fields if is_spelling(each, [name], "")), None) for each in headings]
    if set(Pair._fields) <= set(plain):
        return plain
    endings = f"(image|img|scan|volume)?({FILE_ENDINGS})?"
    return [next((name for name in Pair._fields if is_spelling(each, [name], endings)), None) for each in headings]


def find_case(survey: Survey, text: str, source: str) -> CaseFacts:
    return survey.named([_case_named(_case_names(survey), text, source)])[0]


def _case_names(survey: Survey) -> dict[str, str]:
    """Each case's name, under that name and under the path of its scan."""
    return {text: case.name for case in survey.cases for text in (str(case.case.images[0]), case.name)}


def _case_named(names: dict[str, str], text: str, source: str) -> str:
    """The name of the case that `text` means. `source` is the file or the setting in which the user wrote it."""
    path = Path(text.replace("\\", "/")).expanduser()
    for form in (text, str(path.resolve()), str((Path(source).parent / path).resolve()), case_name(path)):
        if form in names:
            return names[form]
    examples = first_few(list(dict.fromkeys(names.values())), 3)
    raise InputError(f"{source} names '{text}', which is not a scan of the data. Add it, or give one of {examples}.")


def _keep_pairs_together(
    pairs: Sequence[Pair], training: Sequence[CaseFacts], held_out: Sequence[CaseFacts]
) -> tuple[list[CaseFacts], list[CaseFacts]]:
    """Move subjects between the training and the held-out scans, so that no listed pair has a scan on each side.

    Subjects that pairs connect form a group, which goes to the side of its first case by name. A group with over half
    of the pairs is not moved, since one side would be left with too little.
    """
    cases = {case.name: case for case in (*training, *held_out)}
    subjects, is_held = subject_groups(list(cases.values())), {case.name for case in held_out}
    linked = DisjointSet(subjects.values())
    usable = [pair for pair in pairs if cases.keys() >= set(pair)]
    for moving, fixed in usable:
        linked.merge(subjects[moving], subjects[fixed])
    counts = Counter(linked[subjects[pair.moving]] for pair in usable)
    firsts: dict[object, str] = {}
    sides: tuple[list[CaseFacts], list[CaseFacts]] = [], []
    for name, case in sorted(cases.items()):
        first = firsts.setdefault(group := linked[subjects[name]], name)
        sides[(name if counts[group] > len(usable) / 2 else first) in is_held].append(case)
    return sides


def _split(survey: Survey, settings: Settings, workspace: Workspace) -> tuple[list[CaseFacts], list[CaseFacts]]:
    """The training scans and the held-out ones. With masks, the folds are those of segmentation."""
    groups = subject_groups(survey.cases)
    if len({groups[case.name] for case in survey.labelled}) > 1:
        split = split_cases(survey, settings, workspace)
        training = [*split.labelled, *split.unlabelled]
        subjects = {groups[case.name] for case in split.validation} - {groups[case.name] for case in training}
        others = [case for case in survey.cases if not case.mask and groups[case.name] in subjects]
        return training, [*split.validation, *others]
    unused = {*survey.dataset.reserved, *(() if settings.use_test_scans else survey.dataset.test_scans)}
    cases = [case for case in survey.cases if case.name not in unused]
    if settings.fold == "all":
        return cases, []
    if settings.fold >= FOLDS:
        raise InputError(f"There is no fold {settings.fold}. Give --fold 0 to {FOLDS - 1}, or all.")
    # Stored apart, so that the first masks that arrive later still get even folds for segmentation.
    apart = survey.dataset.model_copy(update={"source": survey.dataset.source / "registration"})
    folds = stored_folds(
        survey.model_copy(update={"dataset": apart, "cases": tuple(c.without_mask() for c in cases)}), workspace
    )
    barred = {groups[name] for name, fold in folds.items() if fold == settings.fold}
    return [c for c in cases if groups[c.name] not in barred], [c for c in cases if groups[c.name] in barred]

"""Add the accepted and corrected masks to a retraining's data, and say what became of each reviewed case."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from segtrial.data.cases import Case, Dataset, case_name, name_key
from segtrial.data.facts import CaseFacts, case_facts
from segtrial.data.findings import Finding
from segtrial.data.layouts.channel_files import in_order
from segtrial.data.layouts.subjects import relations
from segtrial.data.partial import IGNORE
from segtrial.data.pseudonyms import Pseudonyms
from segtrial.data.segments import segments_by_name
from segtrial.data.splits import Split, barred_cases
from segtrial.data.survey import Survey, survey_data
from segtrial.data.undrawn import labels_of
from segtrial.errors import FileError, InputError
from segtrial.prediction.folder import MaskFolder
from segtrial.prediction.records import CaseReview, Fate
from segtrial.retraining.incoming import IncomingFolders
from segtrial.settings import Settings
from segtrial.settings.types import Frozen
from segtrial.storage.workspace import Workspace
from segtrial.text import quoted

_SCAN_GONE = "Its scan has gone or was replaced. Put that scan back, or move the mask into the data with it."


class Candidate(Frozen):
    """A reviewed case, before the data is split."""

    fate: Fate
    """Why it is unused, if `name` is None."""
    name: str | None
    """Its name among the survey's cases."""
    is_fault: bool = True
    """If it is unused, someone should do something about that."""


class _Unusable(InputError):
    """Says why a reviewed mask cannot be learned from."""


def with_reviewed(
    survey: Survey, incoming: IncomingFolders, records: Sequence[CaseReview], settings: Settings, workspace: Workspace
) -> tuple[Survey, list[Candidate]]:
    """Add the usable masks to a survey of the data alone. A bad one changes nothing in how the data is read."""
    screen = _Screen(survey, incoming, settings, workspace)
    # Of two masks of one scan, the later one counts.
    reviewed = [each for each in records if not each.is_untouched or each.latest.action == "saved"]
    reviewed.sort(key=lambda each: (each.latest.at, each.mask), reverse=True)
    cases, reasons = {}, {}
    for record in reviewed:
        try:
            cases[record.mask] = screen.case_of(record)
        except _Unusable as error:
            reasons[record.mask] = str(error)
        except FileError as error:
            reasons[record.mask] = f"The {'scan' if Path(error.file) in record.scans else 'mask'} {error.message}"
    if cases:
        survey = survey_data(screen.joined(list(cases.values())), workspace)
    valid, candidates = {case.name for case in survey.labelled}, []
    for record in sorted(reviewed, key=lambda each: each.case):
        case = cases.get(record.mask)
        if case and not record.is_of(record.scans):
            raise FileError(record.scans[0], "changed while it was checked. Run the command again.")
        if case and case.name not in valid:
            files = {str(path) for path in (*case.images, case.label)}
            found = [f"It {each.message}" for each in (*survey.errors, *survey.warnings) if each.file in files]
            reasons[record.mask] = found[0] if found else "It has the fault that is named among the skipped files."
        reason = reasons.get(record.mask, "")
        fate = Fate(case=record.case, use="unused", reason=reason, mask=record.mask, events=len(record.history))
        is_fault = record.state != "rejected" and not (record.is_removed or record.is_untouched)
        candidates.append(Candidate(fate=fate, name=case.name if case and not reason else None, is_fault=is_fault))
    return survey, candidates


def fates(
    candidates: Sequence[Candidate], survey: Survey, split: Split, settings: Settings, workspace: Workspace
) -> Iterator[Fate]:
    trained, barred = {case.name for case in split.labelled}, barred_cases(survey, settings, workspace)
    hidden = {case.name for case in split.unlabelled}
    for each in candidates:
        if each.name is None:
            yield each.fate
            continue
        if each.name in trained:
            use, reason = "training", "Its mask is learned from."
        elif each.name in barred:
            use = "held out"
            reason = (
                "Its subject is held out, so it is not learned from. Nor is it scored, since a model drew its mask."
            )
        elif each.name in hidden:
            use, reason = "unused", f"With labelled={settings.labelled}, its mask is among those that are hidden."
        else:
            use, reason = "unused", "Its scan is not in Hounsfield units like the others, or its subject is for tuning."
        yield each.fate.model_copy(update={"use": use, "reason": reason})


def problems(candidates: Sequence[Candidate], masks: Path) -> list[Finding]:
    faulty = [each.fate for each in candidates if each.name is None and each.is_fault]
    return [Finding(file=str(masks / fate.mask), message=f"is not used. {fate.reason}") for fate in faulty]


@dataclass
class _Screen:
    """Makes a case of each reviewed mask that fits the data."""

    survey: Survey
    incoming: IncomingFolders
    settings: Settings
    workspace: Workspace

    def __post_init__(self) -> None:
        self.dataset = dataset = self.survey.dataset
        self.by_files = {_real(case): case for case in dataset.cases}
        self.names = {case.name for case in dataset.cases}
        self.masked = {case.image.voxels: f"the data's case '{case.name}'" for case in self.survey.labelled}
        """For each scan that has a mask, whose that is."""
        self.labels = {label.value: label.name for label in labels_of(self.survey.cases, dataset)}
        self.ignored = dataset.cases[0].ignored

    def case_of(self, record: CaseReview) -> Case:
        if record.is_removed:
            raise _Unusable("Its mask is no longer in the folder.")
        if record.state == "rejected":
            raise _Unusable("It was rejected.")
        if record.state == "waiting":
            raise _Unusable(record.latest.note or "It still waits for a decision.")
        if not record.is_of(record.scans):
            raise _Unusable(_SCAN_GONE)
        names = self._label_names(record.assessment.legend)
        mask = MaskFolder(self.incoming.masks).version_file(record, record.latest.version)
        case = Case(
            name=record.case,
            images=record.scans,
            channels=record.channels if len(record.channels) == len(record.scans) > 1 else (),
            label=mask,
            segments=segments_by_name(mask, names, record.assessment.regions),
            ignored=self.ignored,
            # A prediction covers its whole scan, so its empty slices are background whatever the settings say.
            drawn_as_listed="all",
            predicted_labels=record.latest.known,
        )
        if len(self.dataset.channel_names) > 1:
            case = in_order(case, self.dataset.channel_names, (), listed=True)
        if not isinstance(facts := case_facts(case, self.workspace), CaseFacts):
            raise FileError(facts[0].file, facts[0].message)
        assert facts.mask is not None
        if strange := sorted(set(facts.mask.counts) - set(names)):
            spelled = {each.value: each.name for each in case.segments or ()}
            listed = quoted(spelled.get(value, f"value {value}") for value in strange)
            raise _Unusable(f"The mask holds {listed}, which is no label of the data. Correct that, or add the label.")
        if other := self.masked.get(facts.image.voxels):
            raise _Unusable(f"Its scan already has the mask of {other}.")
        case = self._placed(case)
        self.masked[facts.image.voxels] = f"the reviewed case '{record.case}'"
        # An empty segment of another name says nothing.
        segments = case.segments and tuple(each for each in case.segments if each.value in names)
        return case.model_copy(update={"segments": segments})

    def joined(self, added: Sequence[Case]) -> Dataset:
        """The data with these cases, each of which knows the data's cases that may be of its subject."""
        cases, by_subject = {case.name: case for case in self.dataset.cases}, defaultdict(list)
        for case in self.dataset.cases:
            by_subject[case.subject].append(case)
        pseudonyms = Pseudonyms.of(self.workspace)
        found = relations(self.dataset, [(case, self._path(case)) for case in added])
        for case, (own, related) in zip(added, found, strict=True):
            matched = list(map(pseudonyms.of_subject, self._by_pattern(case)))
            related += [each for subject in matched for each in by_subject[subject]]
            subjects = {each.subject for each in related} - {None}
            subject = case.subject or (subjects.pop() if len(subjects) == 1 else matched[-1] if matched else own)
            names = tuple(sorted({each.name for each in related}))
            cases[case.name] = case.model_copy(update={"subject": subject, "related": names})
        folds = self.dataset.folds and {
            number: fold.model_copy(update={"train": (*fold.train, *(c.name for c in added if c.name not in fold.val))})
            for number, fold in self.dataset.folds.items()
        }
        return self.dataset.model_copy(update={"cases": tuple(cases[name] for name in sorted(cases)), "folds": folds})

    def _label_names(self, legend: Mapping[int, str]) -> dict[int, str]:
        """The name of each value that the mask may hold. Its model's labels must be the data's."""
        values = {_plain(name): value for value, name in self.labels.items()}
        for value, name in legend.items():
            here = _plain(self.labels.get(value, name))
            is_renamed = f"label {value}" not in (here, _plain(name)) and here != _plain(name)
            if is_renamed or values.get(_plain(name), value) != value:
                raise _Unusable(f"Its model had '{name}' as label {value}, and the data has not. Predict it anew.")
        unknown = {self.ignored[0]: IGNORE} if self.ignored else {}
        return self.survey.label_names() | self.labels | dict(legend) | unknown

    def _placed(self, case: Case) -> Case:
        """Give the case the name and subject that its scan has in the data, or else a free name."""
        if (own := self.by_files.get(_real(case))) and not own.label:
            return case.model_copy(update={"name": own.name, "subject": own.subject})
        if self.settings.subject_pattern and not self._by_pattern(case):
            raise _Unusable("subject_pattern finds no subject in its name. Rename its scan, or the scan's folder.")
        names = itertools.chain([case.name], (f"{case.name} ({number})" for number in itertools.count(2)))
        self.names.add(name := next(name for name in names if name not in self.names))
        return case.model_copy(update={"name": name})

    def _by_pattern(self, case: Case) -> list[str]:
        """The subjects that `subject_pattern` finds in the scan's name, with ever more of its folders before it."""
        if not (pattern := self.settings.subject_pattern):
            return []
        path = self._path(case)
        matches = [re.search(pattern, "_".join(path[start:])) for start in reversed(range(len(path)))]
        return [found.casefold() for match in matches if (found := match and match[min(1, match.re.groups)])]

    def _path(self, case: Case) -> tuple[str, ...]:
        """The names that lead to the scan from the folder of incoming ones, and then the scan's own."""
        scan, root = case.images[0], self.incoming.scans
        folders = scan.parent.relative_to(root).parts if root in scan.parents else scan.parent.parts[1:][-3:]
        return (*folders, case_name(scan) or scan.name)


def _plain(name: str) -> str:
    """A label's name without the value that tells it from a region of the same name."""
    return name_key(re.sub(r" \(value \d+\)$", "", name))


def _real(case: Case) -> tuple[Path, ...]:
    return tuple(path.resolve() for path in case.images)

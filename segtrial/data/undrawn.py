"""Decide whether a label that a mask lacks is absent from the scan, or was never drawn."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from segtrial.data.cases import Case, Dataset
from segtrial.data.facts import CaseFacts, case_facts, volume_ml
from segtrial.data.findings import Finding
from segtrial.data.labels import Label, LabelEncoding
from segtrial.data.organs import Occurrence, judge, label_kinds, occurrences, organ_values
from segtrial.errors import FileError
from segtrial.storage.workspace import Workspace
from segtrial.text import quoted

_IF_ABSENT = "If the scan lacks it, write `all` in a case list's column `drawn`, or leave it out of the setting organs."


def with_undrawn_labels(
    cases: Sequence[CaseFacts], dataset: Dataset, workspace: Workspace
) -> tuple[list[CaseFacts], list[Finding]]:
    """Make the labels unknown that a mask's maker seems not to have drawn. Returns the cases, and warnings.

    Those are the organs for which it has no segment, and the labels that were added after it was corrected. An empty
    mask, where nearly all others hold an organ, is no mask at all.
    """
    labels = labels_of(cases, dataset)
    unlisted = [case for case in cases if case.mask and not case.case.drawn_as_listed]
    lacking = {case.name: without_segment(case.case, labels) for case in unlisted}
    expected = _expected({label for own in lacking.values() for label in own}, cases, dataset, workspace)
    empty = {case.name for case in unlisted if _is_blank(case)}
    if empty and not _has_organ(cases, labels, dataset, workspace):
        empty = set()
    decided, warnings = [], list[Finding]()
    for case in cases:
        missing = lacking.get(case.name, [])
        organs, added = [label for label in missing if label in expected], _added_since(case, labels)
        messages = list(segment_messages(missing, expected))
        if case.name in empty:
            messages = [f"is empty where other masks hold an organ, so its scan counts as unlabelled. {_IF_ABSENT}"]
        if added:
            messages.append(f"was corrected before {_names(added)} became a label, so that counts as not drawn in it.")
        warnings += [Finding(file=str(case.case.label), message=message) for message in messages]
        decided.append(case.without_mask() if case.name in empty else _without(case, organs + added, labels, workspace))
    return decided, warnings


def labels_of(cases: Sequence[CaseFacts], dataset: Dataset) -> LabelEncoding:
    """The labels that the settings choose, or else all in the data. Unlike `choose_labels`, it refuses nothing."""
    found = sorted({value for case in cases if case.mask for value in case.mask.counts})
    names = dataset.label_names or {value: f"label {value}" for value in found}
    chosen = dataset.chosen_labels.items() or [(name, (value,)) for value, name in names.items()]
    return LabelEncoding(tuple(Label(name=name, values=values) for name, values in chosen))


def without_segment(case: Case, labels: Iterable[Label]) -> list[Label]:
    if case.segments is None:
        return []
    # A segment that is there but empty says that someone looked.
    own = {segment.value for segment in case.segments}
    return [label for label in labels if own.isdisjoint(label.values)]


def _expected(labels: set[Label], cases: Sequence[CaseFacts], dataset: Dataset, workspace: Workspace) -> set[Label]:
    """Those of the labels that every scan may be expected to hold. Only the masks that have them are evidence."""
    if dataset.organs is not None:
        return {label for label in labels if label.value in dataset.organs}
    found = occurrences(cases, LabelEncoding(tuple(labels)), workspace)
    return {label for label in labels if is_expected(label, found[label.value])}


def is_expected(label: Label, found: Sequence[Occurrence]) -> bool:
    kind = judge(label.value, label.name, found, 0, len(found))
    # To call a label unknown teaches nothing false, whichever kind it is.
    return kind.kind == "organ" or kind.undecided


def segment_messages(missing: Sequence[Label], expected: Collection[Label]) -> Iterator[str]:
    """What becomes of the labels for which a mask has no segment."""
    if organs := [label for label in missing if label in expected]:
        yield f"has no segment {_names(organs)}, which counts as not drawn. {_IF_ABSENT}"
    if lesions := [label for label in missing if label not in expected]:
        yield f"has no segment {_names(lesions)}, which is treated as a lesion and so counts as absent."


def _is_blank(case: CaseFacts) -> bool:
    mask = case.mask
    return bool(mask and not mask.counts and not mask.partial and not mask.predicted)


def _has_organ(cases: Sequence[CaseFacts], labels: LabelEncoding, dataset: Dataset, workspace: Workspace) -> bool:
    return bool(organ_values(label_kinds(cases, labels, workspace)) if dataset.organs is None else dataset.organs)


def _added_since(case: CaseFacts, labels: LabelEncoding) -> list[Label]:
    """The labels that a corrected mask neither holds nor could have held, since its model did not know them."""
    if not case.mask or (known := case.case.predicted_labels) is None:
        return []
    return [label for label in labels if set(known).isdisjoint(label.values) and not volume_ml(case, label.values)]


def _without(case: CaseFacts, undrawn: Sequence[Label], labels: LabelEncoding, workspace: Workspace) -> CaseFacts:
    if not (undrawn and case.mask):
        return case
    drawn = {value for label in labels if label not in undrawn for value in label.values}
    if not drawn:
        return case.without_mask()
    facts = case_facts(case.case.model_copy(update={"drawn": tuple(sorted({*drawn, *case.mask.counts}))}), workspace)
    if not isinstance(facts, CaseFacts) or not facts.mask:
        raise FileError(case.case.images[0], "changed while it was checked. Run the command again.")
    return facts.model_copy(update={"mask": facts.mask.model_copy(update={"predicted": case.mask.predicted})})


def _names(labels: Sequence[Label]) -> str:
    return quoted(label.name for label in labels)

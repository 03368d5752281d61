"""Results that are too good or too bad to be taken as they stand."""

from collections.abc import Iterator, Mapping, Sequence

from segtrial.data.facts import CaseFacts
from segtrial.evaluation.scores import Scores
from segtrial.text import first_few, quoted

_TOO_GOOD = 0.99
_FEW_CASES = 5
_IN_BOX = 0.9
_COLLAPSED, _FLOODED = 0.1, 4.0
"""The pseudo-labels' foreground, as a multiple of the true foreground in the labelled patches."""


def few_cases_warning(count: int) -> list[str]:
    warning = f"Only {count} case(s) were scored, so the figures may be far off. Hold out at least {_FEW_CASES}."
    return [warning] if 0 < count < _FEW_CASES else []


def score_warnings(scores: Scores) -> Iterator[str]:
    count = len(scores.scored_cases)
    yield from few_cases_warning(count)
    yield from _doubt_boxes(scores)
    yield from partial_notes(scores)
    if not count:
        return
    names, means = scores.label_names, scores.by_label()
    present = {row.label for row in scores.cases if row.reference_ml}
    predicted = {row.label for row in scores.cases if row.predicted_ml}
    if absent := [names[value] for value in names if value not in present]:
        yield f"No validation case holds {quoted(absent)}, so nothing shows whether that is found. Try another fold."
    if empty := [names[value] for value in sorted(present - predicted)]:
        yield f"Every prediction of {quoted(empty)} is empty. Train longer, or look at the masks with `segtrial check`."
    if perfect := [value for value in sorted(present) if means[value]["dice"] > _TOO_GOOD]:
        least = min(means[value]["dice"] for value in perfect)
        yield (
            f"Dice of {quoted(names[value] for value in perfect)} is {least:.4f} or more, which is more than two "
            "people agree. Check that no copy of these scans was trained on, and that the images do not show the masks."
        )


def partial_notes(scores: Scores) -> Iterator[str]:
    if cases := {row.case for row in scores.cases if row.partial}:
        yield (
            f"The scores are partial: {len(cases)} of the {len(scores.scored_cases)} references have unknown voxels. "
            "Their Dice and lesions are those of the known voxels, and they give no surface distance or volume error."
        )
    if any(scores.undrawn.values()):
        yield "The scores are partial: a label is left out of each case in which it is not drawn."


def partial_references(cases: Sequence[CaseFacts]) -> Iterator[str]:
    """Like `partial_notes`, where no distance is measured."""
    if count := sum(case.mask is not None and case.mask.partial for case in cases):
        yield f"Dice is partial: {count} of the {len(cases)} references leave voxels or labels unknown."


def pseudo_label_warnings(last_epoch: Mapping[str, float]) -> Iterator[str]:
    """For the foreground as a whole."""
    if doubt := _doubt_fraction(last_epoch, "", "The pseudo-labels"):
        yield doubt


def collapse_warnings_by_label(epoch: Mapping[str, float], label_names: Mapping[int, str]) -> dict[int, str]:
    """The same for each label, by its value."""
    doubts = {
        value: _doubt_fraction(epoch, f"/{value}", f"The pseudo-labels of '{name}'")
        for value, name in label_names.items()
    }
    return {value: doubt for value, doubt in doubts.items() if doubt}


def _doubt_fraction(epoch: Mapping[str, float], suffix: str, subject: str) -> str | None:
    pseudo, true = epoch.get(f"guess/foreground_share{suffix}"), epoch.get(f"guess/labelled_foreground_share{suffix}")
    if pseudo is None or not true or _COLLAPSED <= pseudo / true <= _FLOODED:
        return None
    return (
        f"{subject} collapsed: they fill {pseudo:.2%} of the unlabelled patches, where the masks fill {true:.2%} of "
        "the labelled ones. Train longer, or lower unlabelled_weight."
    )


def _doubt_boxes(scores: Scores) -> Iterator[str]:
    for note in dict.fromkeys(box.note for box in scores.boxes if box.note):
        cases = [box.case for box in scores.boxes if box.note == note]
        yield f"{first_few(cases)}: {'each ' if len(cases) > 1 else 'it '}{note}"
    missed = [box.case for box in scores.boxes if box.reference_in_box is not None and box.reference_in_box < _IN_BOX]
    if missed:
        yield (
            f"In {first_few(missed)}, over {1 - _IN_BOX:.0%} of the reference lay outside the box that the locator "
            "placed. Train longer, or set stages=1."
        )

"""Pair predicted masks with their references, by the rules that pair scans with masks."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from segtrial.data.cases import Case, Dataset, case_name
from segtrial.data.findings import Finding
from segtrial.data.layouts.names import case_names
from segtrial.data.layouts.pairing import Group, Pairing, pair
from segtrial.data.layouts.roles import masks_by_name
from segtrial.data.layouts.walk import READABLE, Item, Listing, walk
from segtrial.data.segments import with_segments
from segtrial.errors import FileError
from segtrial.text import some


def pair_masks(
    predictions: Path, references: Path, declared: Mapping[int, str] | None, order: Sequence[str]
) -> tuple[list[tuple[Case, Case]], Dataset]:
    """(prediction, reference) pairs, and a data set with the findings and the names of the masks' segments."""
    ours, theirs = _listing(predictions), _listing(references)
    # The references may lie beside their scans.
    masks, stems = masks_by_name(theirs.items), {item.stem for item in ours.items}
    beside_scans = masks and (len(masks) > 1 or not stems <= {item.stem for item in theirs.items})
    expected = [item for item in theirs.items if item in masks or not beside_scans]
    predicted = [item for item in ours.items if "probabilities" not in item.folders]
    if predictions.is_file() and references.is_file():
        pairing = Pairing([Group(predicted, expected[0])])
    else:
        pairing = pair(predicted, expected)
    groups = [group for group in pairing.groups if group.masks() and len(group.files()) == 1]
    paired = {group.files()[0] for group in groups}
    message = f"has no reference of that name in {references}. Add or rename it."
    errors = [Finding(file=str(item.path), message=message) for item in predicted if item.path not in paired]
    warnings = ours.unused + theirs.unused
    if unscored := sorted(item.stem for item in pairing.orphans):
        message = f"{len(unscored)} reference(s) have no prediction and are not in the scores: {some(unscored)}."
        warnings.append(Finding(file=str(references), message=message))
    names = case_names([group.masks() if group.mask else group.scans for group in groups])
    cases = [
        case
        for name, group in sorted(zip(names, groups, strict=True), key=lambda named: named[0])
        for case in (Case(name=name, images=(), label=group.files()[0]), group.case(name))
    ]
    renamed = [group for group in groups if group.masks()[0].stem != group.scans[0].stem]
    notes = [f"Masks are paired by their paths, as {own.scans[0]} with {own.masks()[0]}." for own in renamed[:1]]
    dataset = Dataset(
        source=references,
        cases=tuple(cases),
        label_names=dict(declared) if declared else None,
        errors=(*ours.errors, *theirs.errors, *errors),
        warnings=tuple(warnings),
        notes=tuple(notes),
    )
    found = with_segments(dataset, order)
    # A mask whose header is bad has left the cases, and is among the errors.
    whole = found.cases if len(found.cases) == len(cases) else ()
    return list(zip(whole[::2], whole[1::2], strict=True)), found


def _listing(path: Path) -> Listing:
    if path.is_file():
        return Listing([Item((path,), (), case_name(path) or path.stem)])
    listing = walk(path)
    if not listing.items and not listing.errors:
        raise FileError(path, f"holds no mask. {READABLE}")
    return listing

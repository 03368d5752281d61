"""Pair predicted masks with their references, by the rules that pair scans with masks."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from segtrial.data.cases import Case, Dataset, case_name, entries
from segtrial.data.findings import Finding
from segtrial.data.layouts import find_cases
from segtrial.data.layouts.index import Index
from segtrial.data.layouts.names import case_names
from segtrial.data.layouts.pairing import CaseFiles, Matching, pair
from segtrial.data.layouts.roles import masks_by_name
from segtrial.data.layouts.walk import READABLE, Item, Listing, walk
from segtrial.data.layouts.words import folder_role
from segtrial.data.partial import with_unknowns
from segtrial.data.segments import with_segments
from segtrial.errors import FileError
from segtrial.settings import Reading
from segtrial.text import first_few


def pair_masks(
    predictions: Path,
    references: Path,
    index: Index,
    reading: Reading,
    labels: Mapping[str, Sequence[int]] | None = None,
    known: Mapping[int, str] | None = None,
) -> tuple[list[tuple[Case, Case]], Dataset]:
    """(prediction, reference) pairs, and the references as a data set with the findings of both sides."""
    ours, theirs, order = _listing(predictions), _listing(references), reading.segments
    if is_list := references.suffix.lower() in (".csv", ".tsv"):
        data = find_cases(references, reading, known, labels)
    else:
        data = _with_scans(references, theirs, reading, known) or with_unknowns(
            _alone(references, theirs, index, order, known), reading, {}
        )
    cases = {Item((case.label,), (), case.name): case for case in data.cases if case.label}
    predicted, unused = _without_copies(ours.items)
    names = case_names([[item] for item in predicted])
    named = [Item(item.files, (), name) for name, item in zip(names, predicted, strict=True)]
    if predictions.is_file() and references.is_file() and not is_list:
        pairing = Matching([CaseFiles(named, mask) for mask in cases])
    else:
        pairing = pair(named, list(cases))
    found = {group.files()[0]: cases[group.mask] for group in pairing.groups if group.mask and len(group.files()) == 1}
    message = f"has no reference of that name in {references}. Add or rename it."
    errors = [Finding(file=str(item.path), message=message) for item in predicted if item.path not in found]
    warnings = ours.unused + unused + list(data.warnings)
    if unscored := sorted({case.name for case in cases.values()} - {case.name for case in found.values()}):
        message = f"{len(unscored)} reference(s) have no prediction and are not in the scores: {first_few(unscored)}."
        warnings.append(Finding(file=str(references), message=message))
    masks = tuple(Case(name=case.name, images=(), label=path) for path, case in found.items())
    own = with_segments(
        Dataset(source=predictions, cases=masks, label_names=data.label_names, regions=data.regions),
        order,
        strict=False,
    )
    renamed = [(path, case) for path, case in found.items() if case_name(path) != case.name]
    changes = {
        "label_names": own.label_names,
        "errors": (*ours.errors, *data.errors, *own.errors, *errors),
        "warnings": tuple(warnings),
        "notes": tuple(f"Masks are paired by their paths, as {path} with {case.label}." for path, case in renamed[:1]),
    }
    pairs = [(case, found[case.label]) for case in own.cases if case.label]
    return sorted(pairs, key=lambda each: each[1].name), data.model_copy(update=changes)


def _with_scans(
    references: Path, listing: Listing, reading: Reading, known: Mapping[int, str] | None
) -> Dataset | None:
    """Read the references as training would, if they lie in a data folder, so that segments get the same values."""
    references = references.resolve()
    if not references.is_dir():
        return None
    in_labels = folder_role(references.name) == "mask" and "image" in map(folder_role, _names_in(references.parent))
    if not in_labels and not 0 < len(masks_by_name(listing.items)) < len(listing.items):
        return None
    try:
        data = find_cases(references.parent if in_labels else references, reading, known)
    except FileError:
        if in_labels:
            return None  # The rest of that data is not needed here.
        raise
    cases = tuple(case for case in data.cases if case.label and case.label.is_relative_to(references))
    if not cases or (in_labels and all(case.segments is None for case in cases)):
        return None
    errors = tuple(error for error in data.errors if Path(error.file).is_relative_to(references))
    return data.model_copy(update={"cases": cases, "errors": errors, "warnings": ()})


def _alone(
    references: Path, listing: Listing, index: Index, order: Sequence[str], known: Mapping[int, str] | None
) -> Dataset:
    names = case_names([[item] for item in listing.items])
    dataset = Dataset(
        source=references,
        cases=tuple(
            Case(name=name, images=(), label=item.path) for name, item in zip(names, listing.items, strict=True)
        ),
        label_names=index.label_names,
        regions=index.regions,
        errors=tuple(listing.errors),
        warnings=tuple(listing.unused),
    )
    return with_segments(dataset, order, known)


def _without_copies(items: list[Item]) -> tuple[list[Item], list[Finding]]:
    """Leave out files in subfolders that have a prediction's name, such as its probabilities or an old version."""
    on_top = {item.stem for item in items if not item.folders}
    copies = [item for item in items if item.folders and item.stem in on_top]
    message = "was not scored, since a mask of that name lies above it."
    unused = [Finding(file=str(item.path), message=message) for item in copies if "probabilities" not in item.folders]
    return [item for item in items if not (item.folders and item.stem in on_top)], unused


def _names_in(folder: Path) -> list[str]:
    return [path.name for path in entries(folder) if path.is_dir()]


def _listing(path: Path) -> Listing:
    if path.is_file():
        return Listing([Item((path,), (), case_name(path) or path.stem)])
    listing = walk(path)
    if not listing.items and not listing.errors:
        raise FileError(path, f"holds no mask. {READABLE}")
    return listing

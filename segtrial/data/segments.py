"""Masks whose structures have names: a `.seg.nrrd`, a DICOM SEG or RTSTRUCT, or a file for each structure.

Each such file numbers its structures in its own way, so a data set gives each name one value.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from segtrial.data.canvas import Canvas, Piece
from segtrial.data.cases import Case, Dataset, Segment, case_name, entries, name_key
from segtrial.data.findings import Finding
from segtrial.data.formats import DICOM, NRRD, SLICER, format_by_name, format_of, segments_module
from segtrial.data.formats.volume import dicom_text
from segtrial.data.geometry import bounding_box
from segtrial.data.labels import Region, as_segments
from segtrial.data.layers import drawn_over, each_layer, holds, tidied
from segtrial.data.partial import IGNORE
from segtrial.data.scans import read_mask, value_counts
from segtrial.errors import FileError, InputError
from segtrial.settings import MAX_CLASSES
from segtrial.text import first_few, quoted

ALL_OTHERS = "*"
_TOUCHING = 0.2
"""Two lesions that touch may share this fraction of the smaller one."""


def read_segments(case: Case, canvas: Canvas) -> tuple[np.ndarray, tuple[Finding, ...]]:
    """The mask of a case's segments on the canvas, with layers where they overlap, and warnings."""
    assert case.label is not None and case.segments is not None
    values, warnings = {each.value for each in case.segments}, list[Finding]()
    mask = np.zeros(canvas.grid.shape, np.min_scalar_type(max(values, default=0)), "F")
    pieces = list(_pieces(case.segments, canvas, warnings, set(case.ignored) - {1, *values}))
    _require_apart(pieces, canvas)
    for segment, piece in pieces:
        mask = drawn_over(mask, piece.box, piece.inside, segment.value)
    within = {each.value: holds(mask, each.others_within) for each in case.segments if each.others_within}
    for value, others in within.items():
        for layer in each_layer(mask):
            layer[others & (layer == value)] = 0
    mask = tidied(mask) if within else mask
    return tidied(mask, value_counts(mask)) if mask.ndim == 4 else mask, tuple(dict.fromkeys(warnings))


def with_segments(
    dataset: Dataset, order: Sequence[str] = (), known: Mapping[int, str] | None = None, strict: bool = True
) -> Dataset:
    """Give the named segments of all masks their values.

    Args:
        order: The `segments` setting.
        known: A model's label names, which count where the data declares none.
        strict: Refuse an `order` that names a segment which no mask has.
    """
    cases, errors, warnings = [], list(dataset.errors), list(dataset.warnings)
    for case in dataset.cases:
        try:
            cases.append(case.model_copy(update={"segments": _own_segments(case, warnings)}) if case.label else case)
        except FileError as error:
            errors.append(Finding.of(error))
    dataset = dataset.model_copy(update={"warnings": tuple(warnings)})
    if not (own_names := {each.name for case in cases for each in case.segments or ()}):
        if order and strict and not errors:
            raise InputError("`segments` is set, but no mask names its segments. To choose among values, use `labels`.")
        return dataset.model_copy(update={"cases": tuple(cases), "errors": tuple(errors)})
    label_of = {name: _label_of(name, order) for name in own_names}
    found = [each.model_copy(update={"name": label_of[each.name]}) for case in cases for each in case.segments or ()]
    spelled = {name_key(each.name): each.name for each in reversed(found)}
    labels = [name if name == ALL_OTHERS else _label_of(name, order) for name in order]
    unknown = [
        name for name, own in zip(order, labels, strict=True) if own != ALL_OTHERS and name_key(own) not in spelled
    ]
    if strict and unknown:
        raise InputError(
            f"`segments` names {quoted(unknown)}, but the masks have {first_few([*spelled.values()], 30)}."
        )
    keys = _chosen(spelled, labels, dataset.source)
    declared, wholes = as_segments(dataset.label_names or known or {}, dataset.regions)
    values = _numbered(keys, found, declared, bool(order), bool(dataset.label_names))
    if not dataset.label_names and any(each.value != values.get(name_key(each.name)) for each in found):
        message = (
            "has plain numbers, while other masks name their segments and were numbered anew. "
            "Say in a dataset.json which name each number has, or save this mask with names."
        )
        errors += [Finding(file=str(case.label), message=message) for case in cases if case.label and not case.segments]
    for position, case in enumerate(cases):
        if case.segments is not None:
            keyed = [(name_key(label_of[each.name]), each) for each in case.segments]
            own = tuple(_with_value(each, values[key], wholes) for key in keys for its, each in keyed if its == key)
            cases[position] = case.model_copy(update={"segments": own})
    names = dict(sorted(({values[key]: spelled[key] for key in keys} | (dataset.label_names or {})).items()))
    by_value = sorted(keys, key=values.__getitem__)
    note = f"The segments have these values: {first_few([f'{spelled[key]} {values[key]}' for key in by_value], 10)}."
    changes = {"cases": tuple(cases), "errors": tuple(errors), "label_names": names, "notes": (*dataset.notes, note)}
    return dataset.model_copy(update=changes)


def segments_by_name(
    path: Path, names: Mapping[int, str], regions: Sequence[Region] = ()
) -> tuple[Segment, ...] | None:
    """List the segments of an edited prediction, each with the value that its name has in `names`.

    A segment of another name gets the next free value. None if the file has only numbers.
    """
    found, (in_files, wholes) = _named_in(path, None, []), as_segments(names, regions)
    named = [*names.items(), *in_files.items()]
    values = {name_key(dicom_text(name)): value for value, name in named} | {
        name_key(name): value for value, name in named
    }
    # Slicer names the segments of a plain mask after their numbers.
    if all(name_key(each.name) == f"segment {each.value}" and name_key(each.name) not in values for each in found):
        return tuple(found) or None
    free = itertools.count(max(names, default=0) + 1)
    return tuple(_with_value(each, values.get(name_key(each.name)) or next(free), wholes) for each in found)


def _with_value(segment: Segment, value: int, wholes: Mapping[int, Sequence[int]]) -> Segment:
    others = tuple(each for each in wholes.get(value, ()) if each != value)
    return segment.model_copy(update={"value": value, "others_within": others})


def _label_of(name: str, order: Sequence[str]) -> str:
    """A segment's own name, unless only a pattern in `segments` asks for it. All that `GTV*` matches are one GTV."""
    patterns = [each for each in order if "*" in each and name_key(each.replace("*", ""))]
    if name not in patterns and name_key(name) in map(name_key, order):
        return name
    for pattern in [name] if name in patterns else patterns:
        if re.fullmatch(".*".join(map(re.escape, name_key(pattern).split("*"))), name_key(name)):
            return pattern.replace("*", "").strip(" _-")
    return name


def _own_segments(case: Case, warnings: list[Finding]) -> tuple[Segment, ...] | None:
    """List a case's segments, with the values that their files give them. None if the mask has only numbers."""
    assert case.label is not None
    given, scan = case.segments, next(iter(case.images), None)
    if given is None and case.label.is_dir():
        files = [path for path in entries(case.label) if case_name(path) and format_by_name(path) is not DICOM]
        given = tuple(Segment(file=path, name=case_name(path) or "", value=0, whole_file=True) for path in files)
    if not given:
        return tuple(_named_in(case.label, scan, warnings)) or None
    found: list[Segment] = []
    for each in given:
        inner = _named_in(each.file, scan, warnings)
        found += [own for own in inner if name_key(own.name) == name_key(each.name)] or inner or [each]
    # Where a SEG and an RTSTRUCT have the same structure, the SEG's counts.
    kinds = {file: DICOM.module.summary(file).kind for file in {each.file for each in found} if _is_dicom_file(file)}
    in_seg = {name_key(each.name) for each in found if kinds.get(each.file) == "SEG"}
    twice = [each for each in found if kinds.get(each.file) == "RTSTRUCT" and name_key(each.name) in in_seg]
    return tuple(each for each in dict.fromkeys(found) if each not in twice)


def _is_dicom_file(path: Path) -> bool:
    return path.is_file() and format_of(path) is DICOM


def _named_in(path: Path, scan: Path | None, warnings: list[Finding]) -> list[Segment]:
    if not path.is_file() or format_of(path) not in (SLICER, NRRD, DICOM):
        return []
    named = segments_module(path).segments(path, scan)
    warnings += [Finding(file=str(path), message=note) for note in named.notes]
    return [Segment(file=path, name=name, value=value) for name, value in named.values.items()]


def _require_apart(pieces: Sequence[tuple[Segment, Piece]], canvas: Canvas) -> None:
    """Files may each hold one lesion under the same name. If they hold the same one, they are two people's drawings."""
    by_name: dict[str, dict[Path, list[Piece]]] = defaultdict(lambda: defaultdict(list))
    for segment, piece in pieces:
        by_name[name_key(segment.name)][segment.file].append(piece)
    for files in (files for files in by_name.values() if len(files) > 1):
        owners, sizes = np.zeros(canvas.grid.shape, np.min_scalar_type(len(files))), [0]
        for number, (file, own) in enumerate(files.items(), start=1):
            shared = np.bincount(np.concatenate([owners[each.box][each.inside] for each in own]), minlength=number)
            for each in own:
                owners[each.box][each.inside] = number
            sizes.append(int(shared.sum()))
            for other in range(1, number):
                if shared[other] > _TOUCHING * min(sizes[other], sizes[number]):
                    twin = list(files)[other - 1]
                    raise FileError(twin, f"draws '{own[0].name}' in the same place as {file}. Keep one of the masks.")


def _chosen(spelled: dict[str, str], order: Sequence[str], source: Path) -> list[str]:
    """The keys of the segments to read, in the order of their numbers."""
    others = sorted(
        spelled.keys() - set(map(name_key, order)), key=lambda key: re.sub(r"\d+", lambda n: n[0].zfill(9), key)
    )
    keys = [key for name in order or [ALL_OTHERS] for key in (others if name == ALL_OTHERS else [name_key(name)])]
    if IGNORE in spelled:
        keys.append(IGNORE)
    if len(keys) >= MAX_CLASSES:
        raise FileError(
            source, f"has {len(keys)} segments; the limit is {MAX_CLASSES - 1}. Choose some with `segments`."
        )
    return [key for key in dict.fromkeys(keys) if key in spelled]


def _numbered(
    keys: list[str], found: list[Segment], declared: Mapping[int, str], ordered: bool, from_index: bool
) -> dict[str, int]:
    """Give each segment a mask value: the declared one, else that of its files if those agree, else the next free."""
    values = {name_key(name): value for value, name in declared.items() if name_key(name) in keys}
    own = defaultdict(set)
    for each in found:
        own[name_key(each.name)].add(each.value)
    rest = [key for key in keys if key not in values]
    stated = [min(own[key]) for key in rest if len(own[key]) == 1]
    free = {value for value in stated if value > 0} - set(values.values())
    if not ordered and len(free) == len(rest):
        return values | dict(zip(rest, stated, strict=True))
    taken = set(declared) if from_index or values else set()
    return values | dict(zip(rest, (value for value in itertools.count(1) if value not in taken), strict=False))


def _pieces(
    segments: Sequence[Segment], canvas: Canvas, warnings: list[Finding], unknown: set[int]
) -> Iterator[tuple[Segment, Piece]]:
    for file in dict.fromkeys(each.file for each in segments):
        own = {each.name: each for each in segments if each.file == file}
        if not (first := next(iter(own.values()))).whole_file:
            for piece in segments_module(file).pieces(file, canvas, own):
                warnings += [Finding(file=str(file), message=piece.note)] if piece.note else []
                yield own[piece.name], piece
            continue
        mask = read_mask(file, canvas)
        warnings += mask.warnings
        if not unknown.isdisjoint(values := value_counts(mask.voxels)):
            raise FileError(
                file,
                f"is the mask of one structure, and holds the ignore value. Save unknown voxels as a structure named "
                f"'{IGNORE}', or give each scan one mask.",
            )
        if len(values) > 1:
            raise FileError(
                file,
                f"was taken for the mask of one structure, '{first.name}', but holds {len(values)} values. "
                "Give each scan one mask, or a binary mask for each structure. A case list can say which.",
            )
        if box := bounding_box(mask.voxels):
            yield first, Piece(first.name, box, mask.voxels[box] > 0)

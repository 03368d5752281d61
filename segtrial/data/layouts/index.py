"""Read `dataset.json` in the forms of the Decathlon, nnU-Net and MONAI, and nnU-Net's `splits_final.json`."""

import itertools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from segtrial.data.cases import Case, Dataset, GivenFold, entries, name_key
from segtrial.data.findings import Finding
from segtrial.data.formats import split_name
from segtrial.data.labels import Region
from segtrial.data.layouts.listed import listed_file, listed_folds, name_cases
from segtrial.data.layouts.walk import READABLE
from segtrial.data.partial import IGNORE
from segtrial.errors import FileError
from segtrial.text import first_few, read_text

_PARTS = {"training": "train", "validation": "val", "test": "test", "testing": "test"}
_INDEX_NAME = re.compile(r".*(dataset|data_?list).*\.json", re.IGNORECASE)


@dataclass(frozen=True)
class Index:
    """The content of a `dataset.json`."""

    cases: tuple[Case, ...] = ()
    label_names: dict[int, str] | None = None
    modalities: tuple[str, ...] | None = None
    errors: tuple[Finding, ...] = ()
    files: set[Path] = field(default_factory=set)
    """Every listed file that exists."""
    splits: dict[str, str] = field(default_factory=dict)
    """For each listed case: train, val, test or the number of its fold."""
    regions: tuple[Region, ...] = ()


class _Entry(NamedTuple):
    name: str | None
    images: list[str]
    label: str | None
    split: str


def find_indices(folder: Path) -> list[Path]:
    """Find the folder's `dataset.json`, or else the files that have a similar name and content."""
    found = [path for path in entries(folder) if _INDEX_NAME.fullmatch(path.name)]
    usual = [path for path in found if path.name.lower() == "dataset.json"]
    return usual or [path for path in found if re.search(r'"(training|channel_names)"', read_text(path), re.IGNORECASE)]


def read_index_alone(path: Path) -> Dataset:
    """The cases that an index lists, and no others."""
    index = read_index(path)
    if not index.cases and not index.errors:
        raise FileError(path, "lists no cases. Give the data folder.")
    folds, reserved = listed_folds({case.name: index.splits[case.name] for case in index.cases if case.label})
    return Dataset(
        source=path,
        cases=tuple(sorted(index.cases, key=lambda case: case.name)),
        label_names=index.label_names,
        regions=index.regions,
        modalities=index.modalities,
        folds=folds,
        reserved=reserved,
        test_scans=tuple(case.name for case in index.cases if not case.label and index.splits[case.name] == "test"),
        errors=index.errors,
    )


def read_index(path: Path) -> Index:
    content = _read_json(path)
    try:
        content = {key.strip().lower(): value for key, value in content.items()}
        label_names = _label_names(content["labels"]) if content.get("labels") else None
        modalities = _modalities(content.get("channel_names") or content.get("modality"))
        regions = _regions(content["labels"]) if label_names else ()
        listed = [_entry(entry, split) for part, split in _PARTS.items() for entry in content.get(part) or ()]
        if isinstance(content.get("dataset"), dict):
            listed += [_entry(entry, "train", name) for name, entry in content["dataset"].items()]
        if (ending := content.get("file_ending")) and not split_name(f"case.{ending.strip().lstrip('.')}"):
            raise FileError(path, f"says that the scans are {ending} files. {READABLE} Convert them.")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise FileError(
            path,
            f'is not in the Decathlon or nnU-Net form ({error!r}). Write "labels": {{"1": "name"}} and '
            '"training": [{"image": PATH, "label": PATH}], or remove the file to pair scans by name.',
        ) from error
    rows, found, errors, files = [], [], [], set()
    for entry in listed:
        texts, paths = [*entry.images, *filter(None, [entry.label])], []
        for text in texts:
            try:
                paths.append(listed_file(text, path))
            except FileError as error:
                # nnU-Net v1 lists `case_0000.nii.gz` as `case.nii.gz`. The cases are then found from the folders.
                if Path(error.file.replace(".nii", "_0000.nii")).is_file():
                    return Index(label_names=label_names, modalities=modalities, regions=regions)
                errors.append(Finding.of(error))
        files.update(paths)
        if len(paths) == len(texts):
            rows.append((paths[: len(entry.images)], paths[-1] if entry.label else None, None))
            found.append(entry)
    named, clashes = name_cases(rows)
    placed = {
        case.model_copy(update={"name": entry.name or case.name}): entry.split
        for case, entry in zip(named, found, strict=True)
        if case
    }
    splits = {case.name: split for case, split in placed.items()}
    return Index(tuple(placed), label_names, modalities, tuple(errors + clashes), files, splits, regions)


def declared_channels(folder: Path) -> tuple[str, ...]:
    """The channels' names in the folder's `dataset.json`. Empty if it has no such file, or that names none."""
    for path in (path for path in entries(folder) if path.name.lower() == "dataset.json"):
        try:
            content = {key.strip().lower(): value for key, value in _read_json(path).items()}
            return _modalities(content.get("channel_names") or content.get("modality")) or ()
        except (AttributeError, TypeError) as error:
            raise FileError(path, 'does not name channels as {"0": "FLAIR"}. Correct or remove it.') from error
    return ()


def read_given_folds(path: Path, cases: Mapping[str, Case]) -> dict[int, GivenFold]:
    try:
        folds = tuple(GivenFold(train=fold["train"], val=fold["val"]) for fold in _read_json(path))
    except (KeyError, TypeError, ValueError) as error:
        raise FileError(path, 'is not a list of {"train": [...], "val": [...]}. Correct or remove it.') from error
    named = {name for fold in folds for name in fold.train + fold.val}
    if unknown := sorted(name for name in named if name not in cases or not cases[name].label):
        raise FileError(path, f"names {first_few(unknown)}, which are not labelled cases here. Correct or remove it.")
    added = tuple(name for name, case in cases.items() if case.label and name not in named)
    return {number: GivenFold(train=fold.train + added, val=fold.val) for number, fold in enumerate(folds)}


def _read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise FileError(
            path,
            f"is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}. Correct it there.",
        ) from error
    except RecursionError as error:
        raise FileError(path, "is nested too deeply to be an index. Check that it is the right file.") from error


def _entry(entry: Any, split: str, name: str | None = None) -> _Entry:
    if isinstance(entry, str):
        entry = {"image": entry}
    entry = {key.strip().lower(): value for key, value in entry.items()}
    images = entry.get("images") or entry["image"]
    images = [images] if isinstance(images, str) else list(images)
    images += itertools.takewhile(bool, (entry.get(f"image{number}") for number in itertools.count(2)))
    if not images or not all(image.strip() for image in images):
        raise ValueError("an empty image path")
    if split == "train" and entry.get("fold") not in (None, "", "all") and int(entry["fold"]) >= 0:
        split = str(int(entry["fold"]))
    return _Entry(name, images, (entry.get("label") or "").strip() or None, split)


def _regions(labels: Any) -> tuple[Region, ...]:
    """Read nnU-Net's labels as regions, if any has several values. Each is numbered by a value that only it adds."""
    if isinstance(labels, list) or not any(isinstance(each, list) and len(each) > 1 for each in labels.values()):
        return ()
    named = {name: {*map(int, each if isinstance(each, list) else [each])} - {0} for name, each in labels.items()}
    named = {name: values for name, values in named.items() if name_key(name) != IGNORE}
    numbers: dict[str, int] = {}
    for name in sorted(filter(named.__getitem__, named), key=lambda name: len(named[name])):
        free = named[name] - set(numbers.values())
        numbers[name] = min(free, default=max(*numbers.values(), *set().union(*named.values()), 0) + 1)
    return tuple(
        Region(name=name.strip(), values=tuple(sorted(values)), number=numbers[name])
        for name, values in named.items()
        if values
    )


def _label_names(labels: Any) -> dict[int, str]:
    if isinstance(labels, list):
        labels = {str(value): name for value, name in enumerate(labels)}
    if all(key.strip().isdecimal() for key in labels):
        names = {int(value): str(name).strip() for value, name in labels.items()}
    else:
        names = {}
        # nnU-Net's regions list several values; each value is named after the smallest region that has it.
        regions = {name: values if isinstance(values, list) else [values] for name, values in labels.items()}
        for name, values in sorted(regions.items(), key=lambda region: -len(region[1])):
            names.update({int(value): name.strip() for value in values})
    return {value: name for value, name in sorted(names.items()) if value != 0}


def _modalities(channels: Any) -> tuple[str, ...] | None:
    if isinstance(channels, dict):
        channels = [channels[key] for key in sorted(filter(str.isdecimal, channels), key=int)]
    if isinstance(channels, str):
        channels = [channels]
    return tuple((name or "").strip() for name in channels) if channels else None

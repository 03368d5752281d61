"""`dataset.json` in the Decathlon and nnU-Net forms, and nnU-Net's `splits_final.json`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from segtrial.data.cases import Case, GivenFold
from segtrial.data.layouts.listed import listed_file, name_cases
from segtrial.data.scans import Finding
from segtrial.errors import FileError
from segtrial.text import read_text, some

_PARTS = {"training": "train", "validation": "val", "test": "test"}


@dataclass(frozen=True)
class Index:
    cases: tuple[Case, ...] = ()
    label_names: dict[int, str] | None = None
    modalities: tuple[str, ...] | None = None
    errors: tuple[Finding, ...] = ()
    files: set[Path] = field(default_factory=set)
    """Every listed file that exists."""
    splits: dict[str, str] = field(default_factory=dict)
    """For each listed case: train, val or test."""


def read_index(path: Path) -> Index:
    content = _read_json(path)
    try:
        content = {key.strip().lower(): value for key, value in content.items()}
        label_names = _label_names(content["labels"], path) if content.get("labels") else None
        modalities = _modalities(content.get("channel_names") or content.get("modality"))
        listed = [
            (split, _image_and_label(entry)) for part, split in _PARTS.items() for entry in content.get(part) or ()
        ]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise FileError(
            path,
            f'is not in the Decathlon or nnU-Net form ({error!r}). Write "labels": {{"1": "name"}} and '
            '"training": [{"image": PATH, "label": PATH}], or remove the file to pair scans by name.',
        ) from error
    rows, splits, errors, files = [], [], [], set()
    for split, texts in listed:
        paths = []
        for text in filter(None, texts):
            try:
                paths.append(listed_file(text, path))
            except FileError as error:
                # nnU-Net v1 lists `case_0000.nii.gz` as `case.nii.gz`. The cases are then found from the folders.
                if Path(error.file.replace(".nii", "_0000.nii")).is_file():
                    return Index(label_names=label_names, modalities=modalities)
                errors.append(Finding.of(error))
        files.update(paths)
        if len(paths) == len(list(filter(None, texts))):
            rows.append((paths[0], paths[1] if paths[1:] else None, None))
            splits.append(split)
    cases, clashes = name_cases(rows)
    placed = {case.name: split for case, split in zip(cases, splits, strict=True) if case}
    return Index(tuple(filter(None, cases)), label_names, modalities, tuple(errors + clashes), files, placed)


def read_given_folds(path: Path, cases: Mapping[str, Case]) -> dict[int, GivenFold]:
    try:
        folds = tuple(GivenFold(train=fold["train"], val=fold["val"]) for fold in _read_json(path))
    except (KeyError, TypeError, ValueError) as error:
        raise FileError(path, 'is not a list of {"train": [...], "val": [...]}. Correct or remove it.') from error
    named = {name for fold in folds for name in fold.train + fold.val}
    if unknown := sorted(name for name in named if name not in cases or not cases[name].label):
        raise FileError(path, f"names {some(unknown)}, which are not labelled cases here. Correct or remove it.")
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


def _image_and_label(entry: Any) -> tuple[str, str | None]:
    if isinstance(entry, str):
        entry = {"image": entry}
    entry = {key.strip().lower(): value for key, value in entry.items()}
    image, label = entry["image"].strip(), (entry.get("label") or "").strip()
    if not image:
        raise ValueError("an empty image path")
    return image, label or None


def _label_names(labels: Any, path: Path) -> dict[int, str]:
    if isinstance(labels, list):
        labels = {str(value): name for value, name in enumerate(labels)}
    if all(key.strip().isdecimal() for key in labels):
        names = {int(value): str(name).strip() for value, name in labels.items()}
    else:
        if "ignore" in labels:
            raise FileError(path, "declares an ignore label. segtrial needs masks that label whole scans.")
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

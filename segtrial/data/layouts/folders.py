"""Find the cases of a data folder: Decathlon, nnU-Net, or plain folders of images and labels."""

from pathlib import Path

from segtrial.data.cases import Case, Dataset, entries, foreign_scans, group_channels, list_scans
from segtrial.data.layouts.index import Index, read_given_folds, read_index
from segtrial.data.layouts.listed import listed_folds
from segtrial.data.scans import Finding
from segtrial.errors import FileError
from segtrial.text import some

_IMAGES = ("imagestr", "images")
_LABELS = ("labelstr", "labels", "masks", "maskstr")
_UNLABELLED = ("imagests", "unlabelled", "unlabeled")


def read_folder(root: Path) -> Dataset:
    children = {path.name.lower(): path for path in entries(root)}
    index = read_index(children["dataset.json"]) if "dataset.json" in children else Index()
    errors = list(index.errors)
    if not index.cases and not any(name in children for name in _IMAGES):
        return _without_images(root, children, errors)

    def scans(names: tuple[str, ...]) -> list[tuple[str, Path]]:
        found: list[tuple[str, Path]] = []
        for folder in (children[name] for name in names if name in children):
            files, problems = list_scans(folder)
            found += [(name, path) for name, path in files.items() if path not in index.files]
            errors.extend(problems)
        return found

    images = _unique(scans(_IMAGES + _UNLABELLED), errors)
    labels = _unique(scans(_LABELS), errors)
    grouped = group_channels(images, labels)
    cases = {case.name: case for case in index.cases}
    for name, files in grouped.items():
        if name in cases:
            errors.append(_clash(files[0], cases[name].images[0]))
        else:
            cases[name] = Case(name=name, images=files)
    for name, label in labels.items():
        if name not in cases:
            message = "has no image of the same name. Add the image, or rename or remove the label."
            errors.append(Finding(file=str(label), message=message))
        elif (other := cases[name].label) is not None:
            errors.append(_clash(label, other))
        else:
            cases[name] = cases[name].model_copy(update={"label": label})
    warnings = []
    if index.cases and (added := sorted(grouped.keys() | labels.keys())):
        message = f"does not list the files of {some(added)}; they are in the folders and were used."
        warnings.append(Finding(file=str(children["dataset.json"]), message=message))
    splits = {
        name: index.splits.get(name, "test" if case.images[0].parent == children.get("imagests") else "train")
        for name, case in cases.items()
        if case.label
    }
    if tests := sorted(name for name, split in splits.items() if split == "test" and name not in index.splits):
        message = f"holds scans with masks ({some(tests)}), which are held out. To train on them, move them."
        warnings.append(Finding(file=str(children["imagests"]), message=message))
    folds, reserved = listed_folds(splits)
    return Dataset(
        source=root,
        cases=tuple(cases[name] for name in sorted(cases)),
        label_names=index.label_names,
        modalities=index.modalities,
        folds=read_given_folds(children["splits_final.json"], cases) if "splits_final.json" in children else folds,
        reserved=reserved,
        errors=tuple(errors),
        warnings=tuple(warnings),
    )


def _without_images(root: Path, children: dict[str, Path], errors: list[Finding]) -> Dataset:
    if errors := errors or foreign_scans(children.values()):
        return Dataset(source=root, cases=(), errors=tuple(errors))
    lists = [path for name, path in children.items() if name.endswith(".csv")]
    hint = f", or give the case list {lists[0]}" if lists else ""
    raise FileError(
        root,
        f"has no images/ or imagesTr/ folder. Put scans there and their masks in labels/ or labelsTr/{hint}.",
    )


def _unique(scans: list[tuple[str, Path]], errors: list[Finding]) -> dict[str, Path]:
    unique: dict[str, Path] = {}
    for name, path in scans:
        if unique.setdefault(name, path) != path:
            errors.append(_clash(path, unique[name]))
    return unique


def _clash(path: Path, other: Path) -> Finding:
    return Finding(file=str(path), message=f"has the same case name as {other}. Remove or rename one.")

"""The files that `predict` writes. Each says what made it, so that none is lost and none is made twice."""

import tempfile
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from segtrial.data.cases import name_key
from segtrial.data.formats import DICOM, NIFTI, SLICER, format_by_name, is_tilted, origin_of, signature_of, split_name
from segtrial.data.formats.volume import Coding, Output
from segtrial.data.labels import LabelEncoding, Region, as_segments
from segtrial.data.layers import top
from segtrial.data.scans import Scan
from segtrial.errors import FileError, InputError
from segtrial.inference.segmenter import Segmenter
from segtrial.models.card import ModelCard
from segtrial.settings import Code, MaskFormat
from segtrial.storage.records import digest
from segtrial.text import first_few, quoted

_ENDINGS = {"nifti": ".nii.gz", "seg.nrrd": ".seg.nrrd", "dicom-seg": ".seg.dcm", "rtstruct": ".rtstruct.dcm"}


class Edited(FileError):
    """The place of an output holds someone's own work."""

    def __init__(self, file: Path | str, message: str = "") -> None:
        super().__init__(file, "exists and is not an untouched prediction of segtrial's. Give another output folder.")


class OtherModels(FileError):
    """The place of an output holds another model's."""


@dataclass(frozen=True)
class Origin:
    """Hashes of what made an output."""

    models: str
    """Empty if they are unknown. Such outputs are neither reused nor guarded from other models."""
    request: str = ""
    """The start of the scan's hash and, after a hyphen, that of the scan windows and the post-processing."""

    @classmethod
    def of_models(cls, models: Sequence[Segmenter]) -> Self:
        contents = sorted(model.content for model in models)
        return cls(digest(contents) if all(contents) else "")

    @classmethod
    def of_scan(cls, models: Sequence[Segmenter], scan: str, coding: Coding = Coding()) -> Self:
        # The batch of windows changes only the speed.
        choices = [(model.card, model.window.model_dump(exclude={"batch"})) for model in models]
        return cls(cls.of_models(models).models, f"{scan[:12]}-{digest(choices, coding)[:8]}")

    def require_replaces(self, target: Path, earlier: str) -> None:
        """Refuse to replace an untouched output whose origin, `earlier`, names other models."""
        if earlier and not earlier.startswith(self.models):
            raise OtherModels(target, "is another model's prediction. Give another output folder, or empty this one.")

    def __str__(self) -> str:
        return f"{self.models} {self.request}" if self.models else ""


def is_signed_for(path: Path, scan: str) -> bool | None:
    """Whether a mask's header says that it began as a prediction for the scan of this hash. None if it does not say."""
    signature = signature_of(path)
    start, hyphen, _ = (signature.origin if signature else "").rpartition(" ")[2].partition("-")
    return scan.startswith(start) if hyphen else None


def mask_name(case: str, files: Sequence[Path], wanted: MaskFormat, labels: LabelEncoding) -> str:
    """The name of the file for a case's mask."""
    # Programs that are built on ITK ignore the slant in a NIfTI header, and would misplace the mask.
    if wanted != "same" or labels.overlaps or any(map(is_tilted, files)):
        return case + _ENDINGS.get(wanted, ".seg.nrrd")
    stem, ending, kind = split_name(files[0].name) or ("", "", DICOM)
    if kind in (DICOM, SLICER) or (kind is NIFTI and len(files) > 1):
        return f"{case}.nii.gz"
    # The scan's own spelling of its accents is kept.
    return (stem if unicodedata.normalize("NFC", stem) == case else case) + ending


def require_writable(target: Path, scan: Scan) -> None:
    if format_by_name(target) is DICOM and not (scan.canvas.series and scan.canvas.series.uid):
        raise FileError(
            scan.source, "is no DICOM series with a UID, which this format must refer to. Give another --format."
        )
    if format_by_name(target) is DICOM and scan.canvas.series:
        DICOM.module.require_references(scan.source, scan.canvas.series)


def is_done(target: Path, origin: Origin) -> bool:
    return bool(origin.models) and target.exists() and origin_of(target) == str(origin)


def require_replaceable(target: Path, origin: Origin) -> None:
    """Refuse to replace a file that a person made or edited, or that `origin` has no claim to."""
    if not target.exists():
        return
    if (earlier := origin_of(target)) is None:
        raise Edited(target)
    origin.require_replaces(target, earlier)


def prepare_targets(targets: Sequence[Path], inputs: Sequence[Path], check: Callable[[Path], None]) -> None:
    """Refuse what cannot be written before any work is done, and make the folders. `check` may refuse a target."""
    resolved = {path.resolve() for path in inputs}
    for target in targets:
        if target.resolve() in resolved:
            raise FileError(target, "is an input, which segtrial never overwrites. Give another output folder.")
        check(target)
    for folder in {target.parent for target in targets}:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            raise FileError(folder, f"cannot hold the outputs ({error.strerror}). Give a writable folder.") from error


def coding_of(card: ModelCard, codes: Mapping[str, Code]) -> Coding:
    """Match the `codes` setting with a model's labels."""
    named = [*card.labels.names.items(), *as_segments(card.labels.names, card.labels.regions)[0].items()]
    values = {name_key(name): value for value, name in named}
    if unknown := [name for name in codes if name_key(name) not in values]:
        raise InputError(
            f"codes names {quoted(unknown)}, but the model has {first_few([*card.labels.names.values()], 20)}."
        )
    return Coding(codes={values[name_key(name)]: code for name, code in codes.items()}, organs=card.organs)


def mask_output(
    mask: np.ndarray,
    scan: Scan,
    names: Mapping[int, str],
    origin: str,
    coding: Coding = Coding(),
    edited: bool = False,
    regions: Sequence[Region] = (),
) -> Output:
    """Prepare a mask, which may have layers and is in the order of the scan's file, for any format."""
    layers, (names, wholes) = mask if mask.ndim == 4 else None, as_segments(names, regions)
    return Output(top(mask), scan.header, origin, names, scan.canvas.series, edited, layers, coding, wholes)


def write_output(target: Path, output: Output, origin: Origin) -> None:
    """Write a file, whole or not at all.

    The target is checked at the last moment, since a person or another command may have written it meanwhile.
    """
    with drafted(target, output) as draft:
        require_replaceable(target, origin)
        for file in list(draft.parent.iterdir()):
            file.replace(target.with_name(file.name))


@contextmanager
def drafted(target: Path, output: Output) -> Iterator[Path]:
    """Write the file under its name into a hidden folder beside `target`, which lasts as long as the block."""
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
        format_by_name(target).module.write(draft := Path(scratch) / target.name, output)
        yield draft

"""Register one scan onto another, and write the results on the fixed scan's own grid."""

import hashlib
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from segtrial.data.cache import resample_scan
from segtrial.data.cases import Case, Dataset, case_name
from segtrial.data.facts import ImageFacts, image_facts
from segtrial.data.formats import digest_of_files
from segtrial.data.formats.volume import LPS, Output
from segtrial.data.intensity import AIR_HU
from segtrial.data.layers import mapped
from segtrial.data.masks import read_case_mask
from segtrial.data.scans import Scan, read_image
from segtrial.data.segments import with_segments
from segtrial.errors import FileError, InputError
from segtrial.prediction.outputs import Origin, mask_output, prepare_targets, require_replaceable, write_output
from segtrial.registration.feed import PairBatch
from segtrial.registration.mapping import Mapping
from segtrial.registration.model import RegistrationCard, RegistrationModel
from segtrial.registration.network import Registrar
from segtrial.registration.placing import place
from segtrial.registration.results import Registered
from segtrial.storage.records import digest
from segtrial.text import format_size, three_figures

logger = logging.getLogger(__name__)

_MUCH_LARGER, _MUCH_FINER = 1.5, 1.5


class PairOrigin(Origin):
    """What made a result of `apply`. `models` is a hash of the model and both scans, and `request` one of the mask."""

    def require_replaces(self, target: Path, earlier: str) -> None:
        if not earlier.startswith(str(self)):
            raise FileError(
                target,
                "is the result of another model, or of other files of the same name. Give another output folder.",
            )

    def __str__(self) -> str:
        return f"{self.models} {self.request}".strip()


@dataclass(frozen=True)
class Alignment:
    forward: Mapping
    """From the fixed scan's points to the moving scan's."""
    backward: Mapping
    """Its inverse, from the moving scan's points to the fixed scan's."""
    folding: float
    warnings: tuple[str, ...]


def align(model: RegistrationModel, registrar: Registrar, moving: Scan, fixed: Scan) -> Alignment:
    """Place both scans on the model's grid, and register them in both directions."""
    card, placed, warnings = model.card, [], []
    for scan in (moving, fixed):
        facts = image_facts(scan, hashed=False)
        placed.append(
            place(resample_scan(scan, facts, card.plan.resampling), None, facts, card, model.template, scan.source)
        )
        warnings += [*map(str, scan.warnings), *(f"{scan.source}: {text}" for text in _differences(facts, card))]
    on_moving, on_fixed = placed
    images = np.concatenate([on_moving.image, on_fixed.image], axis=-1)
    batch = PairBatch(images[None], on_moving.classes[None], on_fixed.classes[None])
    there, back = registrar.fields(batch), registrar.fields(batch, inverse=True)
    forward = registrar.mapping(on_moving, on_fixed, there.field[0])
    backward = registrar.mapping(on_fixed, on_moving, back.field[0])
    return Alignment(forward, backward, float(there.folding[0]), tuple(warnings))


def warped_image(mapping: Mapping, moving: Scan, fixed: Scan) -> np.ndarray:
    """Warp the moving scan into the axis order of the fixed scan's file. Beyond the scan it is 0, or air for CT."""
    outside = np.array([AIR_HU if channel.ct else 0 for channel in image_facts(moving, hashed=False).channels])
    warped = mapping.linear(moving.voxels, moving.grid, fixed.grid, outside)
    return fixed.as_stored(warped if warped.shape[3] > 1 else warped[..., 0])


def itk_field(mapping: Mapping, fixed: Scan) -> np.ndarray:
    """(i, j, k, 3) millimetres to the left, back and head, in the axis order of the fixed scan's file."""
    field = mapping.displacements(fixed.grid)
    field *= LPS.diagonal()[:3].astype(np.float32)
    return fixed.as_stored(field)


def apply_files(
    model: RegistrationModel, moving: Path, fixed: Path, out: Path, mask: Path | None = None, inverse: bool = False
) -> Registered:
    """Register two scans, and write the warped scan, its warped `mask` and the displacement fields into `out`.

    Only this model's untouched results for these same files are replaced.
    """
    scans = [read_image([path]) for path in (moving, fixed)]
    values, names = _read_mask(mask, scans[0]) if mask else (None, {})
    stem = " onto ".join(case_name(path) or path.name for path in (moving, fixed)).replace(" ", "_")
    # NRRD states the axes of its vectors, about which programs disagree in NIfTI.
    endings = {
        "image": ".nii.gz",
        "mask": "_mask.seg.nrrd" if values is not None and values.ndim == 4 else "_mask.nii.gz",
        "field": "_field.nrrd",
        "inverse_field": "_inverse_field.nrrd",
    }
    paths = {name: out / f"{stem}{ending}" for name, ending in endings.items()}
    pair = digest(model.content(), digest_of_files([moving]), digest_of_files([fixed]))
    origins = dict.fromkeys(paths, PairOrigin(pair))
    if values is not None:
        origins["mask"] = PairOrigin(pair, digest(hashlib.sha256(values.tobytes()).hexdigest()))
    # Also those that were not asked for, which would otherwise seem to belong to the new results.
    for name, path in paths.items():
        prepare_targets(
            [path], [moving, fixed, *([mask] if mask else [])], partial(require_replaceable, origin=origins[name])
        )
    found = align(model, Registrar.of_model(model), *scans)
    for warning in found.warnings:
        logger.warning("%s", warning)
    written: dict[str, Path | None] = dict.fromkeys(paths)

    def write(name: str, voxels: np.ndarray, like: Scan) -> None:
        write_output(paths[name], Output(voxels, like.header, str(origins[name])), origins[name])
        written[name] = paths[name]

    write("image", warped_image(found.forward, *scans), scans[1])
    write("field", itk_field(found.forward, scans[1]), scans[1])
    if values is not None:
        warped = mapped(lambda layer: found.forward.nearest(layer, scans[0].grid, scans[1].grid), values)
        output = mask_output(scans[1].as_stored(warped), scans[1], names, str(origins["mask"]))
        write_output(paths["mask"], output, origins["mask"])
        written["mask"] = paths["mask"]
    if inverse:
        write("inverse_field", itk_field(found.backward, scans[0]), scans[0])
    return Registered.model_validate(written | {"folding": found.folding, "warnings": found.warnings})


def field_file(mapping: Mapping, fixed: Scan) -> bytes:
    """The content of the NRRD file that `apply_files` writes."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "field.nrrd"
        write_output(path, Output(itk_field(mapping, fixed), fixed.header), Origin(""))
        return path.read_bytes()


def _read_mask(path: Path, scan: Scan) -> tuple[np.ndarray, dict[int, str]]:
    """The mask, with layers if its structures overlap, and any names that it gives them."""
    dataset = with_segments(Dataset(source=path, cases=(Case(name="", images=(scan.source,), label=path),)))
    if dataset.errors:
        raise InputError(str(dataset.errors[0]))
    for note in dataset.notes:
        logger.info("%s", note)
    return read_case_mask(dataset.cases[0], scan.canvas)[0].layers, dict(dataset.label_names or {})


def _differences(facts: ImageFacts, card: RegistrationCard) -> Iterator[str]:
    """Warnings about how a scan differs from those that the model learned from."""
    extent, grid = np.multiply(facts.shape, facts.spacing), card.spacing * card.plan.patch
    if (extent > _MUCH_LARGER * grid).any():
        whole, seen = format_size(map(three_figures, extent)), format_size(map(three_figures, grid))
        yield f"spans {whole} mm, of which the model sees the middle {seen}. Crop it."
    if (card.spacing > _MUCH_FINER * np.array(facts.spacing)).any():
        own, coarser = format_size(facts.spacing), format_size(card.spacing)
        yield f"has voxels of {own} mm, and is registered at the model's coarser {coarser} mm."
    if any(window and not channel.ct for window, channel in zip(card.normalisation, facts.channels, strict=True)):
        yield "is not in Hounsfield units, but the model learned from CT. Check the result with care."

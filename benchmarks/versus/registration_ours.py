"""segtrial's side of the registration stage."""

import shutil
import time
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from benchmarks.versus import side
from segtrial.data.cache import resample_scan
from segtrial.data.cases import Case
from segtrial.data.facts import image_facts
from segtrial.data.scans import read_image, read_mask
from segtrial.evaluation.metrics import dice, measure
from segtrial.registration.feed import PairBatch
from segtrial.registration.model import RegistrationModel
from segtrial.registration.network import Registrar
from segtrial.registration.pairs import pair_for_training
from segtrial.registration.placing import place
from segtrial.registration.scoring import PairValidator
from segtrial.registration.training import PreparedRegistration, prepare_registration, train_registration
from segtrial.runs.inputs import survey_of
from segtrial.settings import Registration, Settings
from segtrial.storage.workspace import Workspace
from segtrial.training.loop import Listener


def _prepared(data: str, scratch: str, settings: Settings) -> PreparedRegistration:
    workspace, options = Workspace.open(Path(scratch) / "workspace"), Registration()
    survey = survey_of(data, workspace, settings)
    pairing = pair_for_training(survey, settings, options, workspace)
    return prepare_registration(survey, pairing, settings, options, workspace, Path(scratch) / "registration")


def _validator(prepared: PreparedRegistration) -> PairValidator:
    model = RegistrationModel.read(prepared.folder / "model")
    registrar = Registrar.of_model(model)
    return PairValidator(registrar, prepared.volumes, prepared.workspace, prepared.options.validation_batch)


def train(data: str, scratch: str, minutes: float) -> dict:
    shutil.rmtree(Path(scratch) / "registration", ignore_errors=True)
    prepared = _prepared(data, scratch, Settings(minutes=minutes))
    done = train_registration(prepared, Listener())
    scores = _validator(prepared).score(prepared.pairing.validation)
    return {"dice": scores.metrics["dice"], "seconds": done.train_seconds, "steps": done.step}


def validation(data: str, scratch: str) -> dict:
    """The model that `train` left, through the validator and through a plain loop with the same compiled network."""
    prepared = _prepared(data, scratch, Settings(minutes=1))
    validator, pairs, found = _validator(prepared), prepared.pairing.validation, {}

    def batched(chosen: tuple) -> list[float]:
        metrics = validator.score(chosen).metrics
        return [metrics[name] for name in ("dice_before", "dice", "hd95_mm")]

    def plain(chosen: tuple) -> list[float]:
        rows = [_one_pair(validator.registrar, *(prepared.volumes.cases[n].case for n in pair)) for pair in chosen]
        return np.mean(rows, axis=(0, 1)).tolist()

    for name, run in {"batched": batched, "plain": plain}.items():
        run(pairs[:4])
        started = time.perf_counter()
        found[name] = {"scores": run(pairs), "seconds": (time.perf_counter() - started) / len(pairs)}
    return found


def _one_pair(registrar: Registrar, *cases: Case) -> list[list[float]]:
    """Read, normalise, place, register, warp and score, with SciPy. Returns a row for each label."""
    card, scans = registrar.card, [read_image(case.images) for case in cases]
    moving_mask, fixed_mask = (read_mask(case.label, scan).voxels for case, scan in zip(cases, scans, strict=True))
    placed = []
    for scan in scans:
        facts = image_facts(scan, hashed=False)
        placed.append(place(resample_scan(scan, facts, card.plan.resampling), None, facts, card, None, scan.source))
    images = np.concatenate([each.image for each in placed], axis=-1)
    field = registrar.fields(PairBatch(images[None], *(each.classes[None] for each in placed))).field[0]
    mapping = registrar.mapping(*placed, field)
    voxels = np.moveaxis(np.indices(fixed_mask.shape), 0, -1)
    points = nib.affines.apply_affine(np.linalg.solve(mapping.fixed_to_world, scans[1].grid.affine), voxels)
    moves = [
        ndimage.map_coordinates(field[..., axis], np.moveaxis(points, -1, 0), order=1, mode="nearest")
        for axis in range(3)
    ]
    warped = []
    for at in (points, points + np.stack(moves, axis=-1)):
        at = nib.affines.apply_affine(np.linalg.solve(scans[0].grid.affine, mapping.moving_to_world), at)
        warped.append(ndimage.map_coordinates(moving_mask, np.moveaxis(at, -1, 0), order=0, mode="grid-constant"))
    rows = []
    for value in np.unique(fixed_mask)[1:]:
        after = measure(warped[1] == value, fixed_mask == value, scans[1].grid.spacing, 0)
        rows.append([dice(warped[0] == value, fixed_mask == value), after.dice, after.hd95_mm])
    return rows


if __name__ == "__main__":
    side.serve(globals())

"""Compare the masks that this machine's device predicts with those of ONNX Runtime on the CPU."""

from pathlib import Path

import nibabel as nib
import numpy as np

from segtrial import library
from segtrial.data.phantoms import write_phantoms
from segtrial.doctor.reference import predict_on_cpu
from segtrial.doctor.results import Check, DoctorResult, describe_error
from segtrial.doctor.training import TIMED_FOLDER
from segtrial.models.runtimes import onnx_session
from segtrial.networks.runtime import has_gpu
from segtrial.system.processes import in_own_process
from segtrial.training.records import MODEL_FOLDER

_LEAST_AGREEMENT = 0.98
"""Rounding to 16 bits may move a few voxels at a border."""


def try_prediction(folder: Path) -> DoctorResult:
    """It takes the model that the timed training has left in `folder`."""
    if not (model := folder / TIMED_FOLDER / MODEL_FOLDER).exists():
        detail = "The check of learning gave no model to predict with."
        return DoctorResult(checks=(Check(name="prediction", ok=False, detail=detail),))
    scans = write_phantoms(folder / "new", labelled=0, unlabelled=2, seed=1) / "images"
    onnx_file, reference, workspace = folder / "model.onnx", folder / "reference", folder / "workspace"
    in_own_process(predict_on_cpu, model, onnx_file, scans, reference, workspace)

    def compared(name: str, model: Path, what: str) -> Check:
        try:
            predicted = library.predict(model, scans, folder / name, workspace=workspace)
            if predicted.errors:
                raise library.SegtrialError(predicted.errors[0])
            expected = [reference / path.name for path in predicted.outputs]
            return compare_masks(name, what, _voxels(list(predicted.outputs)), _voxels(expected))
        except Exception as error:
            return Check(name=name, ok=False, detail=describe_error(error))

    checks = [compared("prediction", model, f"TensorFlow on the {'GPU' if has_gpu() else 'CPU'}")]
    if has_gpu():
        if obstacle := onnx_session(onnx_file)[1]:
            checks.append(Check(name="onnx", ok=False, detail=describe_error(library.SegtrialError(obstacle))))
        else:
            checks.append(compared("onnx", onnx_file, "ONNX Runtime on the GPU"))
    return DoctorResult(checks=tuple(checks))


def compare_masks(name: str, what: str, masks: np.ndarray, reference: np.ndarray) -> Check:
    """Agreement is over the voxels that either marks as foreground, since background would hide any difference."""
    if not (foreground := (masks > 0) | (reference > 0)).any():
        return Check(name=name, ok=False, detail="The trained model finds nothing, so no masks can be compared.")
    agreement = float(np.mean(masks[foreground] == reference[foreground]))
    detail = f"{what} and ONNX Runtime on the CPU agree in {agreement:.1%} of {foreground.sum()} foreground voxels."
    if agreement < _LEAST_AGREEMENT:
        return Check(name=name, ok=False, detail=f"{detail} Rounding alone leaves {_LEAST_AGREEMENT:.0%} or more.")
    return Check(name=name, ok=True, detail=detail)


def _voxels(paths: list[Path]) -> np.ndarray:
    return np.concatenate([np.asarray(nib.Nifti1Image.from_filename(path).dataobj).ravel() for path in paths])

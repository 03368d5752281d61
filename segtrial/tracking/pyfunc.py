"""A model as an MLflow pyfunc that carries its own code, preprocessing and scan windows."""

import base64
import binascii
import platform
import shutil
import tempfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import nibabel as nib
import numpy as np
from mlflow.exceptions import MlflowException

from segtrial.data.formats.nifti import encode_nifti, read_nifti
from segtrial.data.scans import as_image
from segtrial.errors import InputError
from segtrial.inference.segmenter import Segmenter
from segtrial.models.saved import REGISTRATION_CARD, SavedModel
from segtrial.prediction.one_scan import load_scan, predict_scan
from segtrial.registration.applying import align, field_file, warped_image
from segtrial.registration.model import RegistrationModel
from segtrial.registration.network import Registrar

_PACKAGE = Path(__file__).resolve().parents[1]
# segtrial is not listed here. Its code is copied into the model, because it may not be installable by name.
_REQUIREMENTS = (
    *("mlflow", "tensorflow", "keras", "numpy", "scipy", "nibabel"),
    *("isal", "pydantic", "filelock", "threadpoolctl", "omegaconf", "pyyaml"),
    *("charset-normalizer", "cloudpickle"),
)
_FORMS = 'a NIfTI file as bytes or base64 text under "nifti", an array, or {"image": array, "affine": 4x4}'


class SegmentationModel:
    def __init__(self, folder: Path) -> None:
        self.segmenter = Segmenter.load(SavedModel.read(folder))

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> Any:
        """Return a mask in the same form as the input. Text is always read as a file's content, never as a path.

        - NIfTI bytes give the bytes of a gzipped NIfTI mask.
        - A table or dictionary with base64 files under `nifti` gives a list of `{"nifti": base64}`.
        - `{"image": array, "affine": 4x4}` gives an array of the image's first three axes.
        - A bare (x, y, z) or (x, y, z, channels) array is taken to be in RAS order at the training spacing.
        """
        try:
            if isinstance(model_input, bytes):
                return self._from_file(model_input)
            if isinstance(model_input, np.ndarray):
                return self._from_array(model_input, np.diag([*self.segmenter.card.usual_spacing, 1]))
            keys = set(model_input.keys()) if hasattr(model_input, "keys") else set()
            if "nifti" in keys:
                masks = [self._from_file(_decoded(text)) for text in np.ravel(np.array(model_input["nifti"], object))]
                return [{"nifti": base64.b64encode(mask).decode()} for mask in masks]
            if {"image", "affine"} <= keys:
                return self._from_array(np.asarray(model_input["image"]), np.asarray(model_input["affine"]))
            raise InputError(f"Expected {_FORMS}.")
        except InputError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from error

    def _from_file(self, content: bytes) -> bytes:
        mask, header = self._mask(content)
        return encode_nifti(mask, header)

    def _from_array(self, image: np.ndarray, affine: np.ndarray) -> np.ndarray:
        if image.dtype.kind not in "iuf" or image.ndim not in (2, 3, 4) or affine.shape != (4, 4):
            raise InputError(f"Expected {_FORMS}; received a {image.dtype} array of shape {image.shape}.")
        mask, _ = self._mask(nib.Nifti1Image(image.astype(np.float32), affine).to_bytes())
        return mask.reshape(image.shape[:3])

    def _mask(self, content: bytes) -> tuple[np.ndarray, nib.Nifti1Header]:
        scan = as_image([read_nifti(Path("the input"), content)])
        return predict_scan([self.segmenter], load_scan([self.segmenter], scan)).mask, scan.header


class AligningModel:
    """A registration model."""

    def __init__(self, folder: Path) -> None:
        self.model = RegistrationModel.read(folder)
        self.registrar = Registrar.of_model(self.model)

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> list[dict[str, str]]:
        """From a table or dictionary of NIfTI files under `moving` and `fixed`, as bytes or base64 text.

        Each pair gives `{"image": base64, "field": base64}`: a NIfTI and an NRRD file, as `apply` writes them.
        """
        try:
            if not {"moving", "fixed"} <= (set(model_input.keys()) if hasattr(model_input, "keys") else set()):
                raise InputError('Expected NIfTI files as bytes or base64 text under "moving" and "fixed".')
            columns = [np.ravel(np.array(model_input[name], object)) for name in ("moving", "fixed")]
            return [self._register(*pair) for pair in zip(*columns, strict=True)]
        except InputError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from error

    def _register(self, *files: Any) -> dict[str, str]:
        moving, fixed = (as_image([read_nifti(Path("the input"), _decoded(file))]) for file in files)
        mapping = align(self.model, self.registrar, moving, fixed).forward
        results = {
            "image": encode_nifti(warped_image(mapping, moving, fixed), fixed.header),
            "field": field_file(mapping, fixed),
        }
        return {name: base64.b64encode(content).decode() for name, content in results.items()}


def save_pyfunc(model_folder: Path, target: Path) -> None:
    """Wrap a model folder, which must be named `model`, as an MLflow model in the new folder `target`."""
    names = (*_REQUIREMENTS, "simpleitk") if (model_folder / REGISTRATION_CARD).exists() else _REQUIREMENTS
    requirements = [f"{name}=={metadata.version(name)}" for name in names]
    with tempfile.TemporaryDirectory() as scratch:
        code = Path(scratch) / _PACKAGE.name
        shutil.copytree(_PACKAGE, code, ignore=shutil.ignore_patterns("__pycache__"))
        mlflow.pyfunc.save_model(
            str(target),
            loader_module=__name__,
            data_path=str(model_folder),
            code_paths=[str(code)],
            # The whole environment is given, so that MLflow neither loads the model to infer it nor looks for pip.
            conda_env={
                "name": "segtrial",
                "channels": ["conda-forge"],
                "dependencies": [f"python={platform.python_version()}", "pip", {"pip": requirements}],
            },
        )


def _load_pyfunc(data_path: str) -> SegmentationModel | AligningModel:
    """MLflow calls this by name."""
    folder = Path(data_path)
    return AligningModel(folder) if (folder / REGISTRATION_CARD).exists() else SegmentationModel(folder)


def _decoded(text: Any) -> bytes:
    if isinstance(text, bytes):
        return text
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except (binascii.Error, AttributeError, ValueError) as error:
        raise InputError('"nifti" must be the content of a NIfTI file in base64, not its path.') from error

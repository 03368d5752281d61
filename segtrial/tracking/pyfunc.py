"""A model as an MLflow pyfunc that carries its own code, preprocessing and scan windows."""

import base64
import binascii
import platform
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import nibabel as nib
import numpy as np
from mlflow.exceptions import MlflowException

from segtrial.data.channels import ChannelMismatch, channel_order
from segtrial.data.formats.nifti import encode_nifti, read_nifti
from segtrial.data.layers import holds, top
from segtrial.data.scans import as_image
from segtrial.errors import InputError
from segtrial.inference.familiarity import require_units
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

        A file for each channel goes under keys such as `nifti:flair`. Under `image`, a dictionary of arrays may
        stand in the same way. Channels without names are taken to be in the order of the card's `channel_names`.

        Where labels overlap, the mask has the smallest. A dictionary then also has each one whole, under `nifti:NAME`.
        """
        try:
            if isinstance(model_input, bytes):
                return self._from_files([model_input])
            if isinstance(model_input, np.ndarray):
                return self._from_arrays([model_input], np.diag([*self.segmenter.card.usual_spacing, 1]))
            keys = set(model_input.keys()) if hasattr(model_input, "keys") else set()
            named = {key.partition(":")[2]: key for key in keys if str(key).startswith("nifti:")}
            if named or "nifti" in keys:
                chosen = self._in_order(named) if named else ["nifti"]
                columns = [np.ravel(np.array(model_input[key], object)) for key in chosen]
                if len({len(column) for column in columns}) > 1:
                    raise InputError("Each channel must have as many files as the others.")
                return [self._as_texts([*map(_decoded, row)]) for row in zip(*columns, strict=True)]
            if {"image", "affine"} <= keys:
                image = model_input["image"]
                arrays = self._in_order(image) if isinstance(image, Mapping) else [image]
                return self._from_arrays([*map(np.asarray, arrays)], np.asarray(model_input["affine"]))
            raise InputError(f"Expected {_FORMS}.")
        except InputError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from error

    def _in_order(self, channels: Mapping[str, Any]) -> list[Any]:
        """The values of named channels, in the order that the model takes."""
        if not (wanted := self.segmenter.card.channel_names):
            raise InputError("This model knows no names for its channels. Send them as one 4D image, in its order.")
        names = sorted(channels)
        try:
            return [channels[names[index]] for index in channel_order(wanted, names)]
        except ChannelMismatch as error:
            raise InputError(f"Expected the channels {', '.join(wanted)}; received {', '.join(names)}.") from error

    def _from_files(self, contents: Sequence[bytes]) -> bytes:
        mask, header = self._mask(contents)
        return encode_nifti(top(mask), header)

    def _as_texts(self, contents: Sequence[bytes]) -> dict[str, str]:
        (mask, header), labels = self._mask(contents), self.segmenter.card.labels
        masks = {"nifti": top(mask)}
        if labels.overlaps:
            masks |= {f"nifti:{label.name}": holds(mask, [label.value]).view(np.uint8) for label in labels}
        return {key: base64.b64encode(encode_nifti(each, header)).decode() for key, each in masks.items()}

    def _from_arrays(self, images: Sequence[np.ndarray], affine: np.ndarray) -> np.ndarray:
        for image in images:
            if image.dtype.kind not in "iuf" or image.ndim not in (2, 3, 4) or affine.shape != (4, 4):
                raise InputError(f"Expected {_FORMS}; received a {image.dtype} array of shape {image.shape}.")
        mask, _ = self._mask([nib.Nifti1Image(image.astype(np.float32), affine).to_bytes() for image in images])
        return top(mask).reshape(images[0].shape[:3])

    def _mask(self, contents: Sequence[bytes]) -> tuple[np.ndarray, nib.Nifti1Header]:
        scan = as_image([read_nifti(Path("the input"), content) for content in contents])
        loaded = load_scan([self.segmenter], scan)
        require_units(self.segmenter.card, loaded.facts, scan.source)
        return predict_scan([self.segmenter], loaded).mask, scan.header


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

"""Other people's models: a `.keras` or `.onnx` file, with a YAML file of the same name that describes how to use it."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, Self

import numpy as np
from omegaconf import OmegaConf
from pydantic import field_validator
from scipy import special

from segtrial.data.intensity import CtWindow
from segtrial.data.labels import Label, LabelEncoding
from segtrial.data.resampling import Resampling
from segtrial.errors import FileError
from segtrial.models.card import ModelCard, Stage
from segtrial.models.predictors import Predictor, in_smaller_batches
from segtrial.models.runtimes import Runtime, open_runtime, require_window
from segtrial.planning.plan import Plan
from segtrial.settings import Window
from segtrial.settings.files import read_yaml, validated
from segtrial.settings.types import Frozen, LabelValues, Name, Size, Spacing
from segtrial.storage.records import digest, file_hash
from segtrial.text import format_size

_DIRECTIONS = ("RL", "AP", "SI")
_EXAMPLE = "spacing: [1.5, 1.5, 2]\n  normalisation: zscore\n  axes: RAS\n  outputs: logits\n  roi: [96, 96, 96]"


class Description(Frozen):
    """Sizes and spacings are in segtrial's order of right, front, head, whatever `axes` says."""

    spacing: Spacing
    """Voxel size in mm that the model was trained at; null leaves an axis as it is."""
    normalisation: Literal["zscore"] | CtWindow
    """`zscore` by scan, or clip to `low` and `high`, subtract `mean` and divide by `deviation`."""
    axes: str
    """Where the model's three axes point: one each of R or L, A or P, and S or I, such as RAS or SPL."""
    outputs: Literal["logits", "probabilities"]
    """Background first. A single channel is foreground."""
    channels_first: bool = False
    """Tensors are (batch, channels, ...), as in PyTorch."""
    roi: Size | None = None
    """The window. Needed unless the model's input has a fixed size."""
    multiple: Size = (16, 16, 16)
    """What the sides of a window must be multiples of, if the size is not fixed."""
    labels: dict[Name, LabelValues] | None = None
    """Names and mask values, in the order of the outputs. 1, 2 and so on if empty."""
    channels: tuple[Name, ...] = ()
    """The names of the input's channels, such as FLAIR, by which a scan's files are matched."""

    @field_validator("axes")
    @classmethod
    def _three_directions(cls, axes: str) -> str:
        if len(axes) != 3 or not all(set(pair) & set(axes.upper()) for pair in _DIRECTIONS):
            raise ValueError("expected one each of R or L, A or P, and S or I")
        return axes.upper()

    def order(self) -> list[int]:
        """For each of the model's axes, the index of the same axis in segtrial's order."""
        return [next(axis for axis, pair in enumerate(_DIRECTIONS) if code in pair) for code in self.axes]

    def run(self, network: Runtime, windows: np.ndarray) -> np.ndarray:
        """Run the model on (batch, x, y, z, channels) windows, and return probabilities in segtrial's axis order."""
        mirrored = tuple(1 + axis for axis, code in zip(self.order(), self.axes, strict=True) if code in "LPI")
        spatial = [1 + axis for axis in self.order()]
        layout = [0, 4, *spatial] if self.channels_first else [0, *spatial, 4]
        scores = network.run(np.ascontiguousarray(np.flip(windows, mirrored).transpose(layout)))
        scores = np.flip(scores.transpose(np.argsort(layout)), mirrored).astype(np.float32, copy=False)
        if self.outputs == "logits":
            scores = special.softmax(scores, axis=-1) if scores.shape[-1] > 1 else special.expit(scores)
        return scores if scores.shape[-1] > 1 else np.concatenate([1 - scores, scores], axis=-1)


@dataclass(frozen=True)
class ForeignModel:
    path: Path
    card: ModelCard
    description: Description
    network: Runtime
    fixed_roi: tuple[int, ...] | None
    locator: None = None
    """Such a model has one stage."""

    @classmethod
    def read(cls, path: Path, network: Runtime | None = None) -> Self:
        """`network` is the file, if it is open already."""
        network, beside = network or open_runtime(path), path.with_suffix(".yaml")
        if not beside.is_file():
            raise FileError(
                path, f"needs {beside.name} beside it, to describe its input and output. For example:\n  {_EXAMPLE}"
            )
        told = validated(Description, OmegaConf.to_container(read_yaml(beside)), str(beside))
        channels, sides = (
            (network.shape[1], network.shape[2:]) if told.channels_first else (network.shape[4], network.shape[1:4])
        )
        fixed = tuple(sides[axis] or 0 for axis in np.argsort(told.order())) if all(sides) else None
        if not (roi := told.roi or fixed) or not channels:
            found = f"takes tensors of {format_size(network.shape).replace('native', 'any')}"
            raise FileError(path, f"{found}. In {beside.name}, give the window as roi, and check channels_first.")
        if told.channels and not len(set(told.channels)) == len(told.channels) == channels:
            raise FileError(beside, f"must give each of the model's {channels} channel(s) a name of its own.")
        classes = _test_prediction(path, told, network, (1, *roi, channels)).shape[-1]
        values = told.labels or {f"label {value}": (value,) for value in range(1, classes)}
        if len(values) != classes - 1:
            raise FileError(
                beside, f"names {len(values)} label(s), but the model predicts {classes - 1}. Correct `labels`."
            )
        multiple = fixed or np.gcd(told.multiple, roi).tolist()
        grid, spec = Resampling(spacing=told.spacing, thick_as_thin=True), {"name": path.name, "multiple": multiple}
        stage = Stage(
            plan=Plan.model_validate({"resampling": grid, "patch": roi, "batch": 1, "network": spec}),
            normalisation=(None if told.normalisation == "zscore" else told.normalisation,) * channels,
            # These shortcuts' thresholds are meant for segtrial's own networks.
            window=Window(skip_air=False, coarse_pass=False),
        )
        card = ModelCard(
            stages=(stage,),
            labels=LabelEncoding(tuple(Label(name=name, values=merged) for name, merged in values.items())),
            flips=(),
            keep_largest=(),
            usual_spacing=(),
            spacing_range=(),
            contrast_range=(),
            trained_on=(),
            usual={},
            channel_names=told.channels,
        )
        return cls(path, card, told, network, fixed)

    def content(self) -> str:
        """A hash of the file and its description. Naming its channels does not make it another model."""
        return digest(file_hash(self.path), self.description.model_dump(mode="json", exclude={"channels"}))

    def predictor(self, window: Window) -> Predictor:
        require_window(self.path, window, self.fixed_roi)
        _test_prediction(
            self.path,
            self.description,
            self.network,
            (1, *(window.roi or self.card.plan.patch), len(self.card.normalisation)),
        )
        return in_smaller_batches(partial(self.description.run, self.network), self.network.memory_errors)


def _test_prediction(path: Path, told: Description, network: Runtime, shape: tuple[int, ...]) -> np.ndarray:
    """Return the scores for a window of noise. This reveals a wrong description before any scan is read."""
    remedy = f"Check roi, multiple, channels_first and outputs in {path.with_suffix('.yaml').name}."
    try:
        scores = told.run(network, np.random.default_rng(0).standard_normal(shape, np.float32))
    except Exception as error:  # Each runtime has exceptions of its own.
        raise FileError(
            path, f"cannot take a window of {format_size(shape[1:4])} ({str(error)[:200]}). {remedy}"
        ) from error
    if scores.shape[:4] != shape[:4]:
        raise FileError(
            path, f"gives {format_size(scores.shape[1:4])} scores for a window of {format_size(shape[1:4])}. {remedy}"
        )
    if not (scores.min() > -1e-3 and np.allclose(scores.sum(axis=-1), 1, atol=0.01)):
        raise FileError(path, f"gives scores that are not probabilities of classes. {remedy}")
    return scores

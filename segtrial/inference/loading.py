"""Any model on disk."""

from collections.abc import Sequence
from pathlib import Path

from segtrial.config import WindowChange
from segtrial.inference.foreign import ForeignModel
from segtrial.inference.model import SavedModel
from segtrial.inference.onnx_model import CARD_KEY, OnnxModel
from segtrial.inference.runtimes import SUFFIXES, open_runtime
from segtrial.inference.segmenter import Model, Segmenter


def read_model(path: Path) -> Model:
    """A folder or an ONNX file of segtrial's, or another tool's file."""
    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        return SavedModel.read(path)
    network = open_runtime(path)
    return OnnxModel.read(path, network) if CARD_KEY in network.metadata else ForeignModel.read(path, network)


def load_segmenter(path: Path, window: WindowChange, keep_largest: Sequence[int] | None = None) -> Segmenter:
    """Only the model's description and weights are read; code inside its folder never runs."""
    model = read_model(path)
    return Segmenter.load(model, window.on(model.card.window), keep_largest)

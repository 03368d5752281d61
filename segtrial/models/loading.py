"""Any model on disk."""

from pathlib import Path

from segtrial.models.foreign import ForeignModel
from segtrial.models.onnx_model import CARD_KEY, OnnxModel
from segtrial.models.runtimes import SUFFIXES, open_runtime
from segtrial.models.saved import SavedModel

Model = SavedModel | OnnxModel | ForeignModel


def read_model(path: Path) -> Model:
    """A folder or an ONNX file of segtrial's, or another tool's file."""
    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        return SavedModel.read(path)
    network = open_runtime(path)
    return OnnxModel.read(path, network) if CARD_KEY in network.metadata else ForeignModel.read(path, network)

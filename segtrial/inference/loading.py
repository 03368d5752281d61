"""Any model on disk."""

from pathlib import Path

from segtrial.inference.foreign import ForeignModel
from segtrial.inference.model import SavedModel
from segtrial.inference.runtimes import SUFFIXES


def read_model(path: Path) -> SavedModel | ForeignModel:
    """A folder of segtrial's, or another tool's file."""
    foreign = path.suffix.lower() in SUFFIXES and not path.is_dir()
    return ForeignModel.read(path) if foreign else SavedModel.read(path)

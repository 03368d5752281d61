"""Masks that are surely computed on the CPU in float32."""

import logging
import os
from pathlib import Path


def predict_on_cpu(model: Path, onnx_file: Path, scans: Path, out: Path, workspace: Path) -> None:
    """Export the model and predict with ONNX Runtime. Call it in a new process, before TensorFlow is imported."""
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    logging.getLogger("segtrial").setLevel(logging.CRITICAL)
    from segtrial import library
    from segtrial.models.onnx_export import write_onnx
    from segtrial.models.saved import SavedModel

    write_onnx(SavedModel.read(model), onnx_file)
    library.predict(onnx_file, scans, out, workspace=workspace)

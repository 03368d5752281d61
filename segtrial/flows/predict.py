"""The `predict` flow."""

from pathlib import Path

from prefect import flow
from prefect.runtime import flow_run

from segtrial.config import WindowChange
from segtrial.errors import InputError
from segtrial.flows.presence import flow_workspace
from segtrial.inference.predict import Predictions
from segtrial.tasks.predict import predict
from segtrial.tracking.models import newest_model
from segtrial.tracking.store import Store


@flow(name="predict", persist_result=False)
def predict_flow(
    data: str, model: str = "", out: str = "", window: WindowChange = WindowChange(), probabilities: bool = False
) -> Predictions:
    """Write masks for a scan or a folder of scans.

    Args:
        data: A scan or a folder of scans, as this machine sees it.
        model: An MLflow URI such as models:/NAME@champion, or an exported folder. The newest model if empty.
        out: The folder for the masks. A new one under `predictions` in the workspace if empty.
        window: Changes to the model's own scan windows.
        probabilities: Also save class probabilities.
    """
    with flow_workspace() as workspace:
        folder = Path(out).expanduser().absolute() if out else workspace.root / "predictions" / str(flow_run.id)
        model = model or newest_model(Store.open(workspace))
        result = predict(model, Path(data).expanduser(), folder, window, probabilities, workspace.root)
    if result.errors:
        raise InputError(
            "\n  ".join([f"The other masks are in {folder}; these scans failed:", *map(str, result.errors)])
        )
    return result

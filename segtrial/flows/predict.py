"""The `predict` flow."""

from pathlib import Path

from prefect import flow
from prefect.runtime import flow_run

from segtrial.config import WindowChange
from segtrial.data.cases import list_scans
from segtrial.errors import InputError
from segtrial.inference.predict import Predictions
from segtrial.orchestration.artifacts import show_table
from segtrial.orchestration.fan_out import gather, scan_parts
from segtrial.orchestration.presence import flow_workspace
from segtrial.tasks.predict import predict
from segtrial.tracking.models import newest_model
from segtrial.tracking.registry import pinned
from segtrial.tracking.store import Store


@flow(name="predict", persist_result=False)
def predict_flow(
    data: str,
    model: str = "",
    out: str = "",
    window: WindowChange = WindowChange(),
    probabilities: bool = False,
    ensemble: tuple[str, ...] = (),
    keep_going: bool = False,
) -> Predictions:
    """Write masks for a scan or a folder of scans.

    Args:
        data: A scan or a folder of scans, as this machine sees it.
        model: An MLflow URI such as models:/NAME@champion, or an exported folder. The newest model if empty.
        out: The folder for the masks. A new one under `predictions` in the workspace if empty.
        window: Changes to the model's own scan windows.
        probabilities: Also save class probabilities.
        ensemble: More models to average with.
        keep_going: Count the run as completed even if some scans were bad.
    """
    with flow_workspace() as workspace:
        folder = Path(out).expanduser().absolute() if out else workspace.root / "predictions" / str(flow_run.id)
        store, scans = Store.open(workspace), Path(data).expanduser()
        models = [pinned(store, each) for each in (model or newest_model(store), *ensemble)]
        parts = scan_parts("predict", len(list_scans(scans)[0]) if scans.is_dir() else 1)
        arguments = (models, scans, folder, window, probabilities, workspace.root)
        result = Predictions.joined(gather(predict, {name: (*arguments, part) for name, part in parts.items()}))
        counts = {"Masks": len(result.outputs), "Warnings": len(result.warnings), "Failed": len(result.errors)}
        show_table("masks", [{"Model": models[0], "Folder": str(folder)} | {k: str(n) for k, n in counts.items()}])
    if result.errors and not keep_going:
        raise InputError(
            "\n  ".join([f"The other masks are in {folder}; these scans failed:", *map(str, result.errors)])
        )
    return result

"""The `predict` flow."""

from pathlib import Path

from prefect.runtime import flow_run

from segtrial.data.layouts.scans_only import find_scans
from segtrial.errors import FileError, InputError
from segtrial.orchestration.artifacts import show_least_trusted, show_summary
from segtrial.orchestration.fan_out import gather, scan_parts
from segtrial.orchestration.flow_states import flow_workspace
from segtrial.orchestration.forms import flow_with_form
from segtrial.prediction.page import with_review
from segtrial.prediction.results import Predictions
from segtrial.settings import Code, MaskFormat, WindowChange
from segtrial.tasks.predict import predict
from segtrial.tracking.models import named_or_default
from segtrial.tracking.pages import prediction_page
from segtrial.tracking.registry import pinned
from segtrial.tracking.store import Store


@flow_with_form("predict")
def predict_flow(
    data: str,
    model: str = "",
    out: str = "",
    window: WindowChange = WindowChange(),
    probabilities: bool = False,
    ensemble: tuple[str, ...] = (),
    keep_going: bool = False,
    keep_largest: tuple[int, ...] | None = None,
    format: MaskFormat = "same",
    codes: dict[str, Code] | None = None,
) -> Predictions:
    """Write masks for a scan or a folder of scans.

    Args:
        data: A scan or a folder of scans, as this machine sees it.
        model: A URI such as models:/NAME/1, or an exported folder. If empty, the champion or the newest model.
        out: The folder for the masks. If empty, a new one in the service's folder of predictions.
        window: Changes to the model's own scan windows.
        probabilities: Also save class probabilities.
        ensemble: More models to average with.
        keep_going: Count the run as completed even if some scans were bad.
        keep_largest: Mask values for which only the largest cluster is kept. The model's own if empty.
        format: The masks' format. `same` is the scan's own, NIfTI for DICOM, and seg.nrrd if labels overlap.
        codes: The code of each label, by its name, in a DICOM SEG or RTSTRUCT.
    """
    with flow_workspace() as workspace:
        folder = Path(out).expanduser().absolute() if out else workspace.predictions / str(flow_run.id)
        store, scans = Store.open(workspace), Path(data).expanduser()
        if not scans.exists():
            raise FileError(scans, "does not exist. Give a scan or a folder of scans.")
        model, note = named_or_default(store, model)
        models = [model, *(pinned(store, each) for each in ensemble)]
        parts = scan_parts("predict", len(find_scans(scans, 1, [folder])[0]))
        arguments = (models, scans, folder, window, probabilities, workspace.root)
        is_divided = len(parts) > 1
        calls = {
            name: (*arguments, part if is_divided else None, keep_largest, format, codes)
            for name, part in parts.items()
        }
        results = gather(predict, calls)
        result = with_review(Predictions.joined(results), scans, folder, workspace) if is_divided else results[0]
        show_least_trusted(result)
        show_summary(prediction_page(result, models, folder).with_note(note))
    if result.errors and not keep_going:
        raise InputError(
            "\n  ".join([f"The other masks are in {folder}; these scans failed:", *map(str, result.errors)])
        )
    return result

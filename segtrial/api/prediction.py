"""The commands that run a trained model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from segtrial.api.paths import PathOrText, absolute
from segtrial.errors import FileError
from segtrial.runs.inputs import workspace_for
from segtrial.settings import Cluster, Code, MaskFormat, Reading, Sweep, WindowChange
from segtrial.storage.workspace import Workspace
from segtrial.text import is_model_uri

if TYPE_CHECKING:
    from segtrial.prediction.results import Predictions
    from segtrial.runs.results import ValidateResult
    from segtrial.tuning.candidates import TuneResult


def validate(
    model: PathOrText,
    data: PathOrText,
    window: WindowChange = WindowChange(),
    *,
    tolerance_mm: float | None = None,
    keep_largest: Sequence[int] | None = None,
    reading: Reading = Reading(),
    experiment: str = "segtrial",
    workspace: PathOrText | None = None,
) -> ValidateResult:
    """Score a model on the labelled cases that it never learned from. `keep_largest` replaces its own."""
    from segtrial.services.session import flow_session

    with flow_session(workspace_for(data, workspace)):
        from segtrial.flows.validate import validate_flow

        kept = None if keep_largest is None else tuple(keep_largest)
        return validate_flow(absolute(data), str(model), window, tolerance_mm, experiment, kept, reading)


def tune(
    model: PathOrText,
    data: PathOrText,
    sweep: Sweep = Sweep(),
    window: WindowChange = WindowChange(),
    *,
    reading: Reading = Reading(),
    experiment: str = "segtrial",
    workspace: PathOrText | None = None,
) -> TuneResult:
    """Find the fastest scan windows that keep a model's Dice on held-out cases."""
    from segtrial.services.session import flow_session

    with flow_session(workspace_for(data, workspace)):
        from segtrial.flows.tune import tune_flow

        return tune_flow(absolute(data), str(model), sweep, window, experiment, reading)


def predict(
    model: PathOrText | Sequence[PathOrText],
    scans: PathOrText,
    out: PathOrText,
    window: WindowChange = WindowChange(),
    *,
    probabilities: bool = False,
    keep_largest: Sequence[int] | None = None,
    format: MaskFormat = "same",
    codes: Mapping[str, Code | str] | None = None,
    cluster: Cluster = Cluster(),
    workspace: PathOrText | None = None,
) -> Predictions:
    """Write masks, summary.csv and review.html. Several models are averaged. Bad scans are listed in `errors`."""
    from segtrial.system.progress import show_messages, show_progress

    scans, out = Path(scans).expanduser(), Path(out).expanduser().absolute()
    if not scans.exists():
        raise FileError(scans, "does not exist. Give a scan or a folder of scans.")
    coded = {name: Code.model_validate(code) for name, code in (codes or {}).items()}
    models = [str(each) for each in ([model] if isinstance(model, PathOrText) else model)]
    if cluster.remote or cluster.workers > 1:
        from segtrial.data.cases import case_name
        from segtrial.services.cluster import cluster_session

        first, *others = [each if is_model_uri(each) else absolute(each) for each in models]
        # Create it now, so that a worker that does not share this file system is detected.
        (folder := out.parent if case_name(out) else out).mkdir(parents=True, exist_ok=True)
        with cluster_session(Workspace.open(workspace), cluster, [scans, folder]) as on_workers:
            from segtrial.flows.predict import predict_flow

            flow = on_workers(predict_flow)
            options = (window, probabilities, others, True, keep_largest, format, coded)
            return flow(absolute(scans), first, absolute(out), *options)
    from segtrial.inference.segmenter import load_segmenter
    from segtrial.prediction.predict import predict_and_review

    show_messages()
    space = Workspace.locate(workspace)
    if any(map(is_model_uri, models)):
        from segtrial.services.session import tracking_session

        with tracking_session(space):
            from segtrial.tracking.models import load_segmenters

            segmenters = load_segmenters(models, window, space, keep_largest)
    else:
        segmenters = [load_segmenter(Path(each).expanduser(), window, keep_largest) for each in models]
    with show_progress("Predicting") as update:
        return predict_and_review(
            segmenters, scans, out, space, update, probabilities=probabilities, format=format, codes=coded
        )

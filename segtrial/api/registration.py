"""The commands of registration."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from segtrial.api.paths import PathOrText, absolute
from segtrial.runs.inputs import workspace_for
from segtrial.settings import Reading, Registration, Settings
from segtrial.storage.workspace import Workspace

if TYPE_CHECKING:
    from segtrial.registration.results import Registered
    from segtrial.runs.results import RegistrationTrainResult, RegistrationValidateResult


def registration_train(
    data: PathOrText,
    settings: Settings = Settings(),
    registration: Registration = Registration(),
    *,
    resume: str = "",
    workspace: PathOrText | None = None,
) -> RegistrationTrainResult:
    """Train, score and log a model that aligns scans. Masks are optional. The same call again resumes or reuses it.

    After an upgrade of segtrial, also give the stopped run's id as `resume`.
    """
    from segtrial.services.session import flow_session

    with flow_session(workspace_for(data, workspace)):
        from segtrial.flows.registration import registration_train_flow

        return registration_train_flow(absolute(data), settings, registration, resume)


def registration_validate(
    model: PathOrText,
    data: PathOrText,
    registration: Registration = Registration(),
    *,
    reading: Reading = Reading(),
    labels: Mapping[str, Sequence[int]] | None = None,
    experiment: str = "segtrial",
    workspace: PathOrText | None = None,
) -> RegistrationValidateResult:
    """Score a registration model on pairs of scans that it never learned from."""
    from segtrial.services.session import flow_session

    with flow_session(workspace_for(data, workspace)):
        from segtrial.flows.registration import registration_validate_flow

        return registration_validate_flow(
            absolute(data),
            str(model),
            registration,
            experiment,
            reading,
            Settings.model_validate({"labels": labels}).labels,
        )


def registration_apply(
    model: PathOrText,
    moving: PathOrText,
    fixed: PathOrText,
    out: PathOrText,
    *,
    mask: PathOrText | None = None,
    inverse: bool = False,
    workspace: PathOrText | None = None,
) -> Registered:
    """Write the warped scan, its `mask` and the displacement field into `out`, on the fixed scan's grid.

    Like `predict`, it starts no flow.
    """
    from segtrial.services.session import tracking_session

    with tracking_session(space := Workspace.locate(workspace)):
        from segtrial.registration.applying import apply_files
        from segtrial.registration.model import RegistrationModel
        from segtrial.tracking.registry import model_folder

        with model_folder(str(model), space) as folder:
            loaded = RegistrationModel.read(folder)
    moving, fixed, out = (Path(path).expanduser().absolute() for path in (moving, fixed, out))
    return apply_files(loaded, moving, fixed, out, Path(mask).expanduser() if mask else None, inverse)

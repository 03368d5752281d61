"""`registration train`, `validate` and `apply`."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from segtrial import api
from segtrial.cli import output
from segtrial.cli.options import (
    CommonFlags,
    Config,
    Data,
    SettingOverrides,
    TrainFlags,
    load_settings,
    refuse_keys,
    require_only_keys,
)
from segtrial.errors import InputError
from segtrial.settings import Reading

if TYPE_CHECKING:
    from segtrial.runs.results import RegistrationTrainResult, RegistrationValidateResult

Model = Annotated[str, Parameter(help="An MLflow URI such as models:/NAME/1, or an exported folder.")]
Atlas = Annotated[str | None, Parameter(help="One of the data's scans, onto which the others are registered.")]
PairsFile = Annotated[Path | None, Parameter(name="--pairs", help="A CSV file with the columns moving and fixed.")]


def train(
    data: Data,
    /,
    *given: SettingOverrides,
    flags: TrainFlags = TrainFlags(),
    atlas: Atlas = None,
    pairs: PairsFile = None,
    dice_weight: Annotated[
        float | None, Parameter(help="Also learn from the masks, with this weight, such as 3. Default: 0.")
    ] = None,
    resume: Annotated[str, Parameter(help="The id of this same training, if it stopped before an upgrade.")] = "",
    common: CommonFlags = CommonFlags(),
) -> None:
    """Train a model that aligns pairs of scans. Masks are optional."""
    own = _pair_settings(atlas, pairs) | {"registration.dice_weight": dice_weight}
    settings = load_settings(
        flags.config, refuse_keys(given, "compare", "cluster", "tune", "retrain"), flags.flags() | own, flags.plugin
    )
    result = api.registration_train(
        data, settings.training(), settings.registration, resume=resume, workspace=common.workspace
    )
    use = f"segtrial registration apply {shlex.quote(result.model_uri)} MOVING FIXED OUT{output.workspace_flag(common)}"
    _show(result, common, {"Model": result.model_uri, "Use it": use})


def validate(
    model: Model,
    data: Data,
    /,
    *given: SettingOverrides,
    atlas: Atlas = None,
    pairs: PairsFile = None,
    batch: Annotated[int | None, Parameter(help="Pairs in one call of the network. Changes speed only.")] = None,
    experiment: Annotated[str | None, Parameter(help="The MLflow experiment.")] = None,
    config: Config = None,
    common: CommonFlags = CommonFlags(),
) -> None:
    """Score a registration model on pairs of scans that it never learned from."""
    own = _pair_settings(atlas, pairs) | {"registration.validation_batch": batch, "experiment": experiment}
    for pair in given:
        if re.match(r"registration\.(?!(atlas|pairs|validation_batch)=)", pair):
            raise InputError(f"'{pair}' has no effect here, since the model was trained with its own. Leave it out.")
    settings = load_settings(
        config, require_only_keys(given, "registration", "labels", "experiment", *Reading.model_fields), own
    )
    result = api.registration_validate(
        model,
        data,
        settings.registration,
        reading=settings.reading,
        labels=settings.labels,
        experiment=settings.experiment,
        workspace=common.workspace,
    )
    _show(result, common, {"Left out": f"{result.left_out} scans that the model learned from"})


def apply(
    model: Model,
    moving: Annotated[Path, Parameter(help="The scan that is warped.")],
    fixed: Annotated[Path, Parameter(help="The scan on whose grid the results are written.")],
    out: Annotated[Path, Parameter(help="The folder for the results.")],
    /,
    *,
    mask: Annotated[Path | None, Parameter(help="A mask of the moving scan, which is warped too.")] = None,
    inverse: Annotated[bool, Parameter(help="Also write the inverse field, on the moving scan's grid.")] = False,
    common: CommonFlags = CommonFlags(),
) -> None:
    """Write the warped scan and mask, and a displacement field for 3D Slicer and ITK."""
    result = api.registration_apply(model, moving, fixed, out, mask=mask, inverse=inverse, workspace=common.workspace)
    files = {"Scan": result.image, "Mask": result.mask, "Field": result.field, "Inverse": result.inverse_field}
    facts = {name: path for name, path in files.items() if path}
    output.show(result, common, facts={**facts, "Folding": f"{result.folding:.3%} of voxels"})


def _pair_settings(atlas: str | None, pairs: Path | None) -> dict[str, object]:
    return {"registration.atlas": atlas, "registration.pairs": str(pairs) if pairs else None}


def _show(
    result: RegistrationTrainResult | RegistrationValidateResult, common: CommonFlags, facts: Mapping[str, object]
) -> None:
    speed = {"Speed": f"{seconds:.3f} s a pair"} if (seconds := result.metrics["seconds_a_pair"]) else {}
    output.show(
        result,
        common,
        [result.rows()],
        {"Scored": result.headline(), **speed, **facts, **output.where(result.run_url, common)},
    )

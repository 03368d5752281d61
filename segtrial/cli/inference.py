"""`validate`, `predict` and `score`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from segtrial import api
from segtrial.cli import output
from segtrial.cli.options import Common, Data, Model, Pairs, Windows
from segtrial.config import Experiment, WindowChange
from segtrial.config_file import load_settings
from segtrial.errors import InputError

Tolerance = Annotated[float | None, Parameter(help="Distance within which borders agree, for NSD. Default: 2.")]


def validate(
    model: Model,
    data: Data,
    /,
    *pairs: Pairs,
    flags: Windows = Windows(),
    tolerance_mm: Tolerance = None,
    experiment: Annotated[str | None, Parameter(help="The MLflow experiment.")] = None,
    common: Common = Common(),
) -> None:
    """Score a model on the labelled cases that it never learned from."""
    given = flags.flags() | {"tolerance_mm": tolerance_mm, "experiment": experiment}
    settings = load_settings(flags.config, _only(pairs, "window", "tolerance_mm", "experiment"), given)
    result = api.validate(
        model,
        data,
        _window_change(settings),
        tolerance_mm=settings.tolerance_mm,
        experiment=settings.experiment,
        workspace=common.workspace,
    )
    output.scores(result, common, {"Left out": f"{result.left_out} cases that the model learned from"})


def predict(
    model: Model,
    scans: Annotated[Path, Parameter(name="INPUT", help="A scan, or a folder of scans.")],
    out: Annotated[Path, Parameter(help="The folder for the masks, which take the inputs' names.")],
    /,
    *pairs: Pairs,
    flags: Windows = Windows(),
    ensemble: Annotated[list[str] | None, Parameter(help="Another model to average with. May repeat.")] = None,
    probabilities: Annotated[bool, Parameter(help="Also save class probabilities, in OUT/probabilities.")] = False,
    common: Common = Common(),
) -> int:
    """Write masks for a file or a folder, on each scan's own grid."""
    window = _window_change(load_settings(flags.config, _only(pairs, "window"), flags.flags()))
    models = [model, *(ensemble or [])]
    result = api.predict(models, scans, out, window, probabilities=probabilities, workspace=common.workspace)
    output.show(result, common, facts={"Wrote": f"{len(result.outputs)} mask(s) to {out}"})
    return output.report_errors(result.errors)


def score(
    predictions: Annotated[Path, Parameter(help="A folder of masks.")],
    references: Annotated[Path, Parameter(help="A folder of reference masks of the same names.")],
    /,
    *,
    tolerance_mm: Tolerance = None,
    common: Common = Common(),
) -> None:
    """Dice, HD95, ASSD and NSD for two folders of masks."""
    output.scores(api.score(predictions, references, 2.0 if tolerance_mm is None else tolerance_mm), common)


def _only(pairs: Sequence[str], *keys: str) -> Sequence[str]:
    for pair in pairs:
        if "=" in pair and re.split("[.=]", pair)[0] not in keys:
            raise InputError(f"'{pair}' has no effect on a trained model. This command takes {', '.join(keys)}.")
    return pairs


def _window_change(settings: Experiment) -> WindowChange:
    return WindowChange(**settings.window.model_dump(exclude_unset=True))

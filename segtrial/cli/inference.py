"""`validate`, `tune`, `predict` and `score`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from segtrial import api
from segtrial.cli import output
from segtrial.cli.options import Common, Config, Data, Model, Pairs, Plugin, Windows, Workers, load_settings, only
from segtrial.config import MaskFormat, Reading, SettingsFile, WindowChange

Tolerance = Annotated[float | None, Parameter(help="For NSD, how many mm apart borders may be. Default: 2.")]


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
    settings = load_settings(
        flags.config,
        only(pairs, "window", "keep_largest", "tolerance_mm", "experiment", "plugins", *Reading.model_fields),
        given,
        flags.plugin,
    )
    result = api.validate(
        model,
        data,
        _window_change(settings),
        tolerance_mm=settings.tolerance_mm,
        keep_largest=settings.keep_largest,
        reading=settings.reading,
        experiment=settings.experiment,
        workspace=common.workspace,
    )
    output.scores(result, common, {"Left out": f"{result.left_out} cases that the model learned from"})


def tune(
    model: Model,
    data: Data,
    /,
    *pairs: Pairs,
    roi: Annotated[list[str] | None, Parameter(help="A window size to try, such as 96,96,64. May repeat.")] = None,
    overlap: Annotated[str | None, Parameter(help="Overlaps to try. Default: 0,0.25,0.5.")] = None,
    window_batch: Annotated[str | None, Parameter(help="Window batches to try. Default: 1,4,16.")] = None,
    dice_tolerance: Annotated[
        float | None, Parameter(help="How far below the best Dice a faster choice may be. Default: 0.002.")
    ] = None,
    experiment: Annotated[str | None, Parameter(help="The MLflow experiment.")] = None,
    config: Config = None,
    plugin: Plugin = None,
    common: Common = Common(),
) -> None:
    """Find the fastest scan windows that keep a model's Dice."""
    sweep = {"rois": roi, "overlaps": overlap, "batches": window_batch, "dice_tolerance": dice_tolerance}
    given = {f"tune.{name}": value for name, value in sweep.items()} | {"experiment": experiment}
    settings = load_settings(
        config, only(pairs, "tune", "window", "experiment", "plugins", *Reading.model_fields), given, plugin
    )
    window = _window_change(settings)
    result = api.tune(
        model,
        data,
        settings.tune,
        window,
        reading=settings.reading,
        experiment=settings.experiment,
        workspace=common.workspace,
    )
    output.tuning(result, common)


def predict(
    model: Model,
    scans: Annotated[Path, Parameter(name="INPUT", help="A scan, a folder of scans, or a CSV case list.")],
    out: Annotated[Path, Parameter(help="The folder for the masks. Each is named after its scan.")],
    /,
    *pairs: Pairs,
    flags: Windows = Windows(),
    ensemble: Annotated[list[str] | None, Parameter(help="Another model to average with. May repeat.")] = None,
    probabilities: Annotated[bool, Parameter(help="Also save class probabilities, in OUT/probabilities.")] = False,
    format: Annotated[
        MaskFormat, Parameter(help="The masks' format. Default: the scan's own, and NIfTI for DICOM.")
    ] = "same",
    workers: Workers = None,
    common: Common = Common(),
) -> int:
    """Write masks for a file or a folder, on each scan's own grid."""
    given = flags.flags() | {"cluster.workers": workers}
    settings = load_settings(
        flags.config, only(pairs, "window", "keep_largest", "cluster", "plugins"), given, flags.plugin
    )
    models = [model, *(ensemble or [])]
    result = api.predict(
        models,
        scans,
        out,
        _window_change(settings),
        probabilities=probabilities,
        keep_largest=settings.keep_largest,
        format=format,
        cluster=settings.cluster,
        workspace=common.workspace,
    )
    facts = {
        "Windows": output.windows(result.windows[0]),
        "Wrote": f"{len(result.outputs) - result.reused} mask(s) to {out}",
    }
    output.show(result, common, facts=facts)
    return output.report_errors(result.errors)


def score(
    predictions: Annotated[Path, Parameter(help="A folder of masks.")],
    references: Annotated[Path, Parameter(help="A folder of reference masks.")],
    /,
    *pairs: Pairs,
    tolerance_mm: Tolerance = None,
    config: Config = None,
    common: Common = Common(),
) -> None:
    """Compute Dice, HD95, ASSD and NSD between two folders of masks."""
    settings = load_settings(config, only(pairs, "labels", "segments", "tolerance_mm"), {})
    # The flag bypasses the settings, because they refuse a tolerance of 0, which is valid here.
    tolerance_mm = settings.tolerance_mm if tolerance_mm is None else tolerance_mm
    output.scores(api.score(predictions, references, tolerance_mm, settings.labels, settings.segments), common)


def _window_change(settings: SettingsFile) -> WindowChange:
    return WindowChange(**settings.window.model_dump(exclude_unset=True))

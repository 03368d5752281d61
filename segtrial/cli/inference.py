"""`validate`, `tune`, `predict` and `score`."""

import shlex
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from segtrial import api
from segtrial.cli import output
from segtrial.cli.options import (
    CommonFlags,
    Config,
    Data,
    Model,
    Plugin,
    SettingOverrides,
    WindowFlags,
    Workers,
    load_settings,
    require_only_keys,
)
from segtrial.settings import MaskFormat, Reading, SettingsFile, WindowChange

_MOST_SHOWN = 5
Tolerance = Annotated[
    float | None, Parameter(help="For NSD, how many mm apart borders may be. Default: 2 for a human.")
]


def validate(
    model: Model,
    data: Data,
    /,
    *pairs: SettingOverrides,
    flags: WindowFlags = WindowFlags(),
    tolerance_mm: Tolerance = None,
    experiment: Annotated[str | None, Parameter(help="The MLflow experiment.")] = None,
    common: CommonFlags = CommonFlags(),
) -> None:
    """Score a model on the labelled cases that it never learned from."""
    given = flags.flags() | {"tolerance_mm": tolerance_mm, "experiment": experiment}
    settings = load_settings(
        flags.config,
        require_only_keys(
            pairs, "window", "keep_largest", "tolerance_mm", "experiment", "plugins", *Reading.model_fields
        ),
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
    output.scores(
        result, common, {"Left out": f"{result.left_out} cases that the model learned from", "Report": result.report}
    )


def tune(
    model: Model,
    data: Data,
    /,
    *pairs: SettingOverrides,
    roi: Annotated[list[str] | None, Parameter(help="A window size to try, such as 96,96,64. May repeat.")] = None,
    overlap: Annotated[str | None, Parameter(help="Overlaps to try. Default: 0,0.25,0.5.")] = None,
    window_batch: Annotated[str | None, Parameter(help="Window batches to try. Default: 1,4,16.")] = None,
    dice_tolerance: Annotated[
        float | None, Parameter(help="How far below the best Dice a faster choice may be. Default: 0.002.")
    ] = None,
    experiment: Annotated[str | None, Parameter(help="The MLflow experiment.")] = None,
    config: Config = None,
    plugin: Plugin = None,
    common: CommonFlags = CommonFlags(),
) -> None:
    """Find the fastest scan windows that keep a model's Dice."""
    sweep = {"rois": roi, "overlaps": overlap, "batches": window_batch, "dice_tolerance": dice_tolerance}
    given = {f"tune.{name}": value for name, value in sweep.items()} | {"experiment": experiment}
    settings = load_settings(
        config,
        require_only_keys(pairs, "tune", "window", "experiment", "plugins", *Reading.model_fields),
        given,
        plugin,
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
    *pairs: SettingOverrides,
    flags: WindowFlags = WindowFlags(),
    ensemble: Annotated[list[str] | None, Parameter(help="Another model to average with. May repeat.")] = None,
    probabilities: Annotated[bool, Parameter(help="Also save class probabilities, in OUT/probabilities.")] = False,
    format: Annotated[
        MaskFormat,
        Parameter(help="The masks' format. Default: the scan's own, NIfTI for DICOM, and seg.nrrd if labels overlap."),
    ] = "same",
    workers: Workers = None,
    common: CommonFlags = CommonFlags(),
) -> int:
    """Write masks for a file or a folder, on each scan's own grid, with their volumes and a review page."""
    given = flags.flags() | {"cluster.workers": workers}
    settings = load_settings(
        flags.config,
        require_only_keys(pairs, "window", "keep_largest", "cluster", "codes", "plugins"),
        given,
        flags.plugin,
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
        codes=settings.codes,
        cluster=settings.cluster,
        workspace=common.workspace,
    )
    facts = {
        "Windows": output.windows(result.windows[0]),
        "Wrote": f"{len(result.outputs) - result.reused} mask(s) to {out}",
    }
    if flagged := result.least_trusted(flagged=True):
        facts["Flagged"] = f"{len(flagged)} of {len(result.outputs)} case(s)"
    if result.review:
        facts |= {"Volumes": str(result.summary), "Pictures": str(result.review)}
        facts["Review"] = f"segtrial review {shlex.quote(str(out))}"
    output.show(result, common, [(flagged or result.least_trusted())[:_MOST_SHOWN]], facts)
    return output.report_errors(result.errors)


def score(
    predictions: Annotated[Path, Parameter(help="A folder of masks.")],
    references: Annotated[Path, Parameter(help="A folder of reference masks, or a CSV case list.")],
    /,
    *pairs: SettingOverrides,
    tolerance_mm: Tolerance = None,
    csv: Annotated[Path | None, Parameter(help="Write each case's and label's scores to this file.")] = None,
    report: Annotated[Path | None, Parameter(help="Write a report, with its tables and plots, to this folder.")] = None,
    config: Config = None,
    common: CommonFlags = CommonFlags(),
) -> None:
    """Compute Dice, HD95, ASSD, NSD, volume error and lesion scores between two folders of masks."""
    keys = ("labels", "organs", "segments", "ignore_value", "empty_slices", "subject_pattern", "tolerance_mm")
    settings = load_settings(config, require_only_keys(pairs, *keys), {})
    # The flag bypasses the settings, because they refuse a tolerance of 0, which is valid here.
    tolerance_mm = settings.tolerance_mm if tolerance_mm is None else tolerance_mm
    result = api.score(
        predictions, references, tolerance_mm, settings.labels, reading=settings.reading, csv=csv, report=report
    )
    facts = {"Wrote": csv, "Report": report and report / "report.html"}
    output.scores(result, common, {name: path for name, path in facts.items() if path}, volumes=True)


def _window_change(settings: SettingsFile) -> WindowChange:
    return WindowChange(**settings.window.model_dump(exclude_unset=True))

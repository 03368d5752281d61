"""`demo`, `train`, `crossval`, `compare` and `report`."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from segtrial import api
from segtrial.api.training import DEMO_SETTINGS
from segtrial.cli import output
from segtrial.cli.options import (
    CommonFlags,
    CompareFlags,
    Data,
    SettingOverrides,
    TrainFlags,
    Workers,
    load_settings,
    refuse_keys,
)
from segtrial.errors import InputError
from segtrial.settings import SettingsFile

logger = logging.getLogger(__name__)
_NOT_TRAINED = ("compare", "cluster", "tune", "retrain", "registration")
_NOT_COMPARED = ("method", "tune", "retrain", "registration")


def demo(*pairs: SettingOverrides, flags: CompareFlags = CompareFlags(), common: CommonFlags = CommonFlags()) -> int:
    """Compare the methods on generated phantoms, in a few minutes."""
    settings = load_settings(
        flags.config, refuse_keys(pairs, *_NOT_COMPARED), flags.flags(), flags.plugin, defaults=DEMO_SETTINGS
    )
    return _comparing(api.demo, settings, common)


def train(
    data: Annotated[Path | None, Parameter(help="A data folder or a CSV case list.")] = None,
    /,
    *pairs: SettingOverrides,
    flags: TrainFlags = TrainFlags(),
    resume: Annotated[str | None, Parameter(help="Continue the training with this MLflow run id.")] = None,
    like: Annotated[
        str | None, Parameter(help="Take this run's data and settings, except for what else is given.")
    ] = None,
    common: CommonFlags = CommonFlags(),
) -> None:
    """Check the data, then prepare, train, validate and log one model."""
    if resume and (pairs or like or replace(flags, plugin=None) != TrainFlags()):
        raise InputError("A resumed run keeps its own settings. Give --resume without any.")
    if resume:
        result = api.resume(resume, data, plugins=flags.plugin or (), workspace=common.workspace)
    elif like:
        own, requested = api.request_of(like, workspace=common.workspace)
        # Without DATA, the first KEY=VALUE arrives in its place.
        if data and "=" in str(data) and not data.exists():
            data, pairs = None, (str(data), *pairs)
        plugins, earlier = flags.plugin or requested.plugins, requested.model_dump(mode="json", exclude={"plugins"})
        # Layers of settings are merged, which would add new labels to the earlier ones.
        if load_settings(flags.config, pairs, {}, plugins).labels:
            del earlier["labels"]
        given = load_settings(flags.config, refuse_keys(pairs, *_NOT_TRAINED), flags.flags(), plugins, defaults=earlier)
        result = api.train(data or own, given.training(), workspace=common.workspace)
    elif data:
        settings = load_settings(
            flags.config, refuse_keys(pairs, *_NOT_TRAINED), flags.flags(), flags.plugin
        ).training()
        result = api.train(data, settings, workspace=common.workspace)
    else:
        raise InputError("Give a data folder: segtrial train DATA")
    output.training(result, common)


def crossval(
    data: Data,
    /,
    *pairs: SettingOverrides,
    flags: TrainFlags = TrainFlags(),
    workers: Workers = None,
    common: CommonFlags = CommonFlags(),
) -> None:
    """Train every fold with one plan, score each case out of its fold, and join the folds into one model."""
    if flags.fold is not None:
        raise InputError("--fold has no effect here, since every fold is trained. Leave it out.")
    refuse_keys(pairs, "fold", *(key for key in _NOT_TRAINED if key != "cluster"))
    settings = load_settings(flags.config, pairs, flags.flags() | {"cluster.workers": workers}, flags.plugin)
    result = api.crossval(data, settings.training(), settings.cluster, workspace=common.workspace)
    output.training(result, common, {"Out-of-fold masks": result.out_of_fold, "Report": result.report})


def compare(
    data: Data, /, *pairs: SettingOverrides, flags: CompareFlags = CompareFlags(), common: CommonFlags = CommonFlags()
) -> int:
    """Train several methods on the same splits, labelled scans, network and budget."""
    settings = load_settings(flags.config, refuse_keys(pairs, *_NOT_COMPARED), flags.flags(), flags.plugin)
    return _comparing(partial(api.compare, data), settings, common)


def report(
    run_id: Annotated[str, Parameter(help="The MLflow run id of a comparison.")],
    /,
    *,
    out: Annotated[Path | None, Parameter(help="The folder to write to. Default: one in the workspace.")] = None,
    common: CommonFlags = CommonFlags(),
) -> None:
    """Rebuild a comparison's report from MLflow."""
    output.comparison(api.report(run_id, out, workspace=common.workspace), common)


def _comparing(function: Callable, settings: SettingsFile, common: CommonFlags) -> int:
    from segtrial.comparison.results import RunsFailed

    try:
        result = function(settings.training(), settings.compare, settings.cluster, workspace=common.workspace)
    except RunsFailed as error:
        output.comparison(error.result, common)
        logger.error("%s", error)
        return 1
    output.comparison(result, common)
    return 0

"""`demo`, `train` and `compare`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from segtrial import api
from segtrial.cli import output
from segtrial.cli.options import Common, Data, Many, One, Pairs
from segtrial.config_file import load_settings
from segtrial.errors import InputError


def demo(*pairs: Pairs, flags: Many = Many(), common: Common = Common()) -> None:
    """Compare the methods on generated phantoms, in a few minutes."""
    settings = load_settings(flags.config, pairs, flags.flags(), defaults=api.DEMO_SETTINGS)
    output.comparison(api.demo(settings.training(), settings.compare, workspace=common.workspace), common)


def train(
    data: Annotated[Path | None, Parameter(help="A data folder or a CSV case list.")] = None,
    /,
    *pairs: Pairs,
    flags: One = One(),
    resume: Annotated[str | None, Parameter(help="Continue the training with this MLflow run id.")] = None,
    common: Common = Common(),
) -> None:
    """Check, prepare, train, validate and register one model."""
    if resume and (pairs or flags != One()):
        raise InputError("A resumed run keeps its own settings. Give --resume without any.")
    if resume:
        result = api.resume(resume, data, workspace=common.workspace)
    elif data:
        settings = load_settings(flags.config, pairs, flags.flags()).training()
        result = api.train(data, settings, workspace=common.workspace)
    else:
        raise InputError("Give a data folder: segtrial train DATA")
    output.training(result, common)


def compare(data: Data, /, *pairs: Pairs, flags: Many = Many(), common: Common = Common()) -> None:
    """Train several methods on the same splits, labels, network and budget."""
    settings = load_settings(flags.config, pairs, flags.flags())
    output.comparison(api.compare(data, settings.training(), settings.compare, workspace=common.workspace), common)

"""`download`, `check` and `init`."""

import logging
from pathlib import Path
from typing import Annotated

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
    require_only_keys,
)
from segtrial.settings import Reading

logger = logging.getLogger(__name__)


def download(
    task: Annotated[str, Parameter(help="The task's name or number, such as Task07_Pancreas, pancreas or 7.")],
    folder: Annotated[Path, Parameter(name="DIR", help="The task's folder is made inside this one.")],
    /,
    *,
    common: CommonFlags = CommonFlags(),
) -> None:
    """Fetch a task of the Medical Segmentation Decathlon (CC BY-SA 4.0)."""
    path = api.download(task, folder)
    output.show({"path": path}, common, facts={"Data": path})


def check(
    data: Data,
    /,
    *pairs: SettingOverrides,
    config: Config = None,
    case_list: Annotated[Path | None, Parameter(help="Write the cases, as understood, to this CSV file.")] = None,
    new_split: Annotated[bool, Parameter(help="Replace the stored folds with new ones.")] = False,
    common: CommonFlags = CommonFlags(),
) -> int:
    """Read every file, list every problem, and summarise the data."""
    settings = load_settings(config, require_only_keys(pairs, "labels", *Reading.model_fields), {})
    result = api.check(
        data,
        labels=settings.labels,
        reading=settings.reading,
        case_list=case_list,
        new_split=new_split,
        workspace=common.workspace,
    )
    for warning in result.warnings:
        logger.warning("%s", warning)
    code = output.report_errors(result.errors)
    facts = {
        "Cases": f"{result.labelled} labelled, {result.unlabelled} unlabelled, of {result.subjects} subject(s)",
        "Found": f"{len(result.errors)} error(s), {len(result.warnings)} warning(s)",
    }
    tables = [[each.row() for each in result.summary], [fold.row() for fold in result.split]]
    output.show(result, common, tables, facts, result.notes)
    return code


def init(
    data: Data,
    /,
    *pairs: SettingOverrides,
    flags: TrainFlags = TrainFlags(),
    out: Annotated[Path | None, Parameter(help="The file to write. Default: named after the data.")] = None,
    common: CommonFlags = CommonFlags(),
) -> None:
    """Write the plan as a settings file that says why each value was chosen."""
    settings = load_settings(flags.config, pairs, flags.flags(), flags.plugin).training()
    path = api.init(data, settings, out, workspace=common.workspace)
    output.show({"path": path}, common, facts={"Settings": path})

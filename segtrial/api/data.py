"""The commands that read data and run no model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from segtrial.api.paths import PathOrText, absolute
from segtrial.errors import FileError, InputError
from segtrial.runs.inputs import survey_of, with_plugins_loaded, workspace_for
from segtrial.settings import Reading, Settings
from segtrial.storage.records import atomic_write
from segtrial.storage.tables import write_csv
from segtrial.text import read_text

if TYPE_CHECKING:
    from segtrial.data.summary import CheckResult
    from segtrial.evaluation.scores import ScoreResult


def check(
    data: Path | str,
    *,
    labels: Mapping[str, Sequence[int]] | None = None,
    reading: Reading = Reading(),
    case_list: Path | str | None = None,
    new_split: bool = False,
    workspace: Path | str | None = None,
) -> CheckResult:
    """Read every file. Problems with files are returned, not raised.

    Args:
        labels: As in `Settings`.
        case_list: A CSV file to which the cases are written as they were understood.
        new_split: Replace the stored folds with new ones, by today's subjects.
    """
    from segtrial.data.checking import with_data_warnings
    from segtrial.data.findings import Finding
    from segtrial.data.folds import split_anew
    from segtrial.data.layouts import find_cases
    from segtrial.data.layouts.case_list import write_case_list
    from segtrial.data.organs import LabelKind, describe_kinds, label_kinds
    from segtrial.data.splits import folds_of
    from segtrial.data.summary import CheckResult, summarise
    from segtrial.data.survey import survey_data
    from segtrial.data.undrawn import labels_of
    from segtrial.system.progress import show_progress

    notes: list[str] = []
    kinds: tuple[LabelKind, ...] = ()
    try:
        space, dataset = workspace_for(data, workspace), find_cases(Path(data), reading, labels=labels)
        if case_list:
            write_case_list(dataset, path := Path(case_list).expanduser().resolve())
            notes.append(f"Wrote {path}. Correct it, and give it in place of the folder.")
        with show_progress("Checking") as update:
            survey = survey_data(dataset, space, update)
        if new_split and dataset.folds:
            raise InputError(f"{dataset.source} has a split of its own, so none is stored. Correct that one.")
        if new_split and not survey.errors:
            old = split_anew(survey, space)
            notes.append("Made a new split." + (f" The old one is kept as {old}." if old else ""))
        result = summarise(with_data_warnings(survey, labels, space), labels, folds_of(survey, space))
        if survey.labelled and not result.errors:
            kinds = label_kinds(survey.labelled, labels_of(survey.cases, dataset), space, reading.organs)
    except FileError as error:
        return CheckResult(errors=(Finding.of(error),))
    return result.model_copy(update={"kinds": kinds, "notes": (*result.notes, *describe_kinds(kinds), *notes)})


def score(
    predictions: Path | str,
    references: Path | str,
    tolerance_mm: float | None = None,
    labels: Mapping[str, Sequence[int]] | None = None,
    *,
    reading: Reading = Reading(),
    csv: Path | str | None = None,
    report: Path | str | None = None,
) -> ScoreResult:
    """Dice, HD95, ASSD, NSD and volume error of each mask against its reference.

    Args:
        tolerance_mm: As in `Settings`, but 0 is allowed.
        labels: As in `Settings`.
        reading: Which segments to read, and what the references leave unknown.
        csv: A file to which each case's and label's scores are written.
        report: A folder to which a report is written, with its tables and plots.
    """
    from segtrial.evaluation.folders import score_folders
    from segtrial.evaluation.scores import ScoreResult, score_fields
    from segtrial.prediction.folder import label_names_in
    from segtrial.system.progress import show_progress

    target = Path(csv).expanduser() if csv else None
    if target and target.exists() and not (target.is_file() and read_text(target).startswith("case,label,dice,")):
        raise FileError(target, "exists and is not a table of scores. Give another file.")
    if report:
        # Imported only for a report, since its plots need Matplotlib.
        from segtrial.reporting.files import write_report
        from segtrial.reporting.score_reports import folders_report, require_report_folder

        require_report_folder(report := Path(report).expanduser())
    folders = Path(predictions).expanduser(), Path(references).expanduser()
    # `labels` names the labels itself, and counts on the numbers that the segments had in training.
    known = None if labels else label_names_in(folders[0])
    with show_progress("Scoring") as update:
        scores, tolerance_mm = score_folders(*folders, tolerance_mm, labels, update, reading, known)
    if report:
        write_report(folders_report(scores, folders, tolerance_mm, labels, reading).files(), Path(report))
    if target:
        write_csv(target, scores.rows())
    return ScoreResult(**score_fields(scores))


def download(task: str, folder: PathOrText) -> Path:
    """Fetch a Decathlon task into `folder`, and return the task's own folder."""
    from segtrial.data.download import download_task
    from segtrial.system.progress import show_progress

    with show_progress("Downloading") as update:
        return download_task(task, Path(absolute(folder)), update)


def init(
    data: PathOrText,
    settings: Settings = Settings(),
    out: PathOrText | None = None,
    *,
    workspace: PathOrText | None = None,
) -> Path:
    """Write the plan as a commented settings file. A file with other content is never replaced."""
    if settings.start_from:
        raise InputError("A run that starts from a model has that model's plan. Leave --from out here.")
    settings = with_plugins_loaded(settings)
    survey = survey_of(data, space := workspace_for(data, workspace), settings)
    survey.raise_errors()

    from segtrial.planning.explain import explain_plan
    from segtrial.planning.stages import choose_stages
    from segtrial.training.recipe import resolve, select_data

    recipe, run = resolve(settings, survey, space), select_data(survey, settings, space)
    planned = settings.with_network(recipe.plan.network.name)
    reason = choose_stages(run.split, run.labels, recipe.kinds, planned, recipe.budget, space).reason
    text = explain_plan(recipe.plan, run.split, settings, recipe.budget, recipe.ct, recipe.kinds, reason).encode()
    path = Path(absolute(out or f"{run.source.name}.yaml"))
    if path.is_dir() or (path.exists() and path.read_bytes() != text):
        raise FileError(path, "exists. Remove it, or give another --out.")
    with atomic_write(path) as file:
        file.write(text)
    return path

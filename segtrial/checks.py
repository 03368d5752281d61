"""`check` and `score`, which read files and run no model, for `api`. Heavy libraries are imported late."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from segtrial.config import Reading
from segtrial.errors import FileError, InputError
from segtrial.inputs import workspace_for
from segtrial.tabular import write_csv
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
    from segtrial.data.checking import with_doubts
    from segtrial.data.findings import Finding
    from segtrial.data.folds import split_anew
    from segtrial.data.layouts import find_cases
    from segtrial.data.layouts.case_list import write_case_list
    from segtrial.data.splits import folds_of
    from segtrial.data.summary import CheckResult, summarise
    from segtrial.data.survey import survey_data
    from segtrial.progress import show_progress

    notes = []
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
        result = summarise(with_doubts(survey, labels, space), labels, folds_of(survey, space))
    except FileError as error:
        return CheckResult(errors=(Finding.of(error),))
    return result.model_copy(update={"notes": (*result.notes, *notes)})


def score(
    predictions: Path | str,
    references: Path | str,
    tolerance_mm: float = 2.0,
    labels: Mapping[str, Sequence[int]] | None = None,
    segments: Sequence[str] = (),
    *,
    reading: Reading = Reading(),
    csv: Path | str | None = None,
) -> ScoreResult:
    """Dice, HD95, ASSD, NSD and volume error of each mask against its reference.

    Args:
        labels: As in `Settings`, as is `segments`.
        reading: What the references leave unknown.
        csv: A file to which each case's and label's scores are written.
    """
    from segtrial.evaluation.folders import score_folders
    from segtrial.evaluation.scores import ScoreResult, score_fields
    from segtrial.progress import show_progress

    target = Path(csv).expanduser() if csv else None
    if target and target.exists() and not (target.is_file() and read_text(target).startswith("case,label,dice,")):
        raise FileError(target, "exists and is not a table of scores. Give another file.")
    reading = reading.model_copy(update={"segments": tuple(segments) or reading.segments})
    with show_progress("Scoring") as update:
        folders = Path(predictions).expanduser(), Path(references).expanduser()
        scores = score_folders(*folders, tolerance_mm, labels, update, reading)
    if target:
        write_csv(target, scores.rows())
    return ScoreResult(**score_fields(scores))

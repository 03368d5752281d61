"""The reports of one set of scores: those of `score`, `validate` and `crossval`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from segtrial.data.learned import leakage_doubts
from segtrial.errors import FileError
from segtrial.evaluation.methods_text import MethodsText
from segtrial.evaluation.metrics import tolerance_for
from segtrial.evaluation.scores import ScoreResult, Scores, score_fields
from segtrial.models.card import ModelCard
from segtrial.reporting.cohorts import Cohort, cohort_figures, cohort_tables
from segtrial.reporting.files import CASES_FILE, PAGE, SETTINGS_FILE, Files, command_line, page_files
from segtrial.reporting.methods_paragraph import MethodsWriter, RecordedRun
from segtrial.reporting.tables import Row, label_rows, lesion_rows, metric_cells, size_rows
from segtrial.runs.folder import RunFolder
from segtrial.settings import Reading, Settings
from segtrial.settings.files import to_yaml
from segtrial.storage.tables import to_csv
from segtrial.storage.workspace import Workspace
from segtrial.system.machine import usable_cores
from segtrial.text import is_model_uri


@dataclass(frozen=True)
class ScoreReport:
    title: str
    scores: Scores
    facts: Mapping[str, object]
    methods: MethodsText
    command: str
    settings: str
    """YAML that `-c` accepts."""
    folds: Sequence[Row] = field(default_factory=list)
    is_timed: bool = False
    """Its training had a budget of minutes."""

    def files(self) -> Files:
        scores, result = self.scores, ScoreResult(**score_fields(self.scores))
        cohorts = [Cohort(scores.cases, scores.label_names)]
        tables = {
            "labels": label_rows(result, missed=True),
            "lesions": lesion_rows(result.lesions()),
            "lesion-sizes": size_rows(result.lesions()),
            "folds": list(self.folds),
            **cohort_tables(cohorts),
        }
        files = page_files(
            "scores.html",
            tables,
            cohort_figures(cohorts),
            self.methods,
            self.settings,
            title=self.title,
            command=self.command,
            is_timed=self.is_timed,
            report=self,
            result=result,
        )
        pictures = {f"figures/{rank}-case.png": png for rank, png in scores.pictures.items()}
        return files | pictures | {CASES_FILE: to_csv(scores.rows())}


def require_report_folder(folder: Path) -> None:
    """Refuse a folder in which a report could overwrite anything but an earlier report."""
    is_report = all((folder / name).exists() for name in (PAGE, SETTINGS_FILE, CASES_FILE))
    if folder.exists() and not is_report and (not folder.is_dir() or any(folder.iterdir())):
        raise FileError(folder, "exists and holds no report. Give --report a new or empty folder.")


def folders_report(
    scores: Scores,
    folders: Sequence[Path],
    tolerance_mm: float,
    labels: Mapping[str, Sequence[int]] | None,
    reading: Reading,
) -> ScoreReport:
    """The report of `score`. `folders` are the predictions and the references."""
    predictions, references = (folder.absolute() for folder in folders)
    writer = MethodsWriter()
    writer.opening("compare the masks with their references")
    writer.evaluation(scores.cases, len(scores.scored_cases), [tolerance_mm], bool(scores.lesion_labels))
    settings = reading.model_dump(mode="json", exclude={"use_test_scans"})
    return ScoreReport(
        f"Scores of {predictions.name}",
        scores,
        {"Masks": predictions, "References": references},
        writer.text(),
        command_line(["score", predictions, references, "--tolerance-mm", f"{tolerance_mm:g}"]),
        to_yaml(settings | {"labels": labels and {name: list(values) for name, values in labels.items()}}),
    )


def validation_report(
    scores: Scores,
    model: str,
    card: ModelCard,
    data: Path,
    left_out: int,
    tolerance_mm: float,
    reading: Reading,
    workspace: Workspace,
) -> ScoreReport:
    """`card` has the scan windows and the post-processing that were used."""
    writer = MethodsWriter()
    writer.opening(f"validate the model {model if is_model_uri(model) else Path(model).name} on {data.name}")
    if card.trained_on:
        writer.say(f"Scans from which, or from whose subjects, it had learned were left out; there were {left_out}.")
        if leakage_doubts(card.trained_on, workspace):
            writer.say("Its subjects could be recognised only by those of its training scans that lay in this data.")
        writer.networks([card])
    else:
        writer.say("The model does not record what it learned from, so it may have seen these scans.")
    if members := card.stages[-1].members:
        writer.say(f"The model averages the probabilities of {len(members)} such networks.")
    writer.prediction([card])
    writer.evaluation(scores.cases, len(scores.scored_cases), [tolerance_mm], bool(scores.lesion_labels))
    chosen = {"window": card.window.model_dump(mode="json"), "keep_largest": list(card.keep_largest)}
    return ScoreReport(
        f"Validation on {data.name}",
        scores,
        {"Model": model, "Left out": f"{left_out} case(s) that the model learned from"},
        writer.text(),
        command_line(["validate", model, data], usable_cores()),
        to_yaml(chosen | {"tolerance_mm": tolerance_mm} | reading.model_dump(mode="json")),
    )


def crossval_report(
    scores: Scores, data: Path, settings: Settings, folds: Sequence[RunFolder], method_title: str, model: str
) -> ScoreReport:
    runs, writer = [RecordedRun.read(fold) for fold in folds], MethodsWriter()
    first, results = runs[0], [run.summary.result for run in runs]
    writer.opening(f"run a {len(runs)}-fold cross-validation on {data.name}, split by subject")
    writer.say(
        f"All folds shared one plan; what the settings left open in it was derived by rules from the training scans of "
        f"fold {results[0].fold}. Each scan was scored with the one network that had not learned from its subject."
    )
    writer.networks([run.card for run in runs])
    writer.training(runs, {first.recipe.method: method_title})
    writer.prediction([run.card for run in runs])
    tolerances = [tolerance_for(settings.tolerance_mm, run.card.usual_spacing) for run in runs]
    writer.evaluation(scores.cases, len(scores.scored_cases), tolerances, bool(scores.lesion_labels))
    writer.say(f"The final model averages the probabilities of the {len(runs)} networks, and was not itself scored.")
    # A default budget depends on the machine, so the settings that repeat the run must state it.
    repeating = settings.model_copy(update=dict(first.recipe.budget))
    return ScoreReport(
        f"Cross-validation on {data.name}",
        scores,
        {"Model": f"{model}, the ensemble of {len(runs)} folds", "Method": first.recipe.method},
        writer.text(),
        command_line(["crossval", data], first.summary.cost.threads),
        to_yaml(repeating.model_dump(mode="json", exclude={"fold"})),
        [
            {"Fold": str(each.fold), **metric_cells(each.metrics), "Cases": str(len(each.validation_cases))}
            | {"Labelled scans": str(each.labelled), "Unlabelled scans": str(each.unlabelled)}
            | {"Steps": str(each.steps), "Seconds": f"{each.train_seconds:.0f}"}
            for each in results
        ],
        is_timed=not first.recipe.budget.steps,
    )

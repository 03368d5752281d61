"""The summary that leads a run's page, in MLflow and in Prefect alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from segtrial.comparison.folds import CrossvalResult
from segtrial.comparison.results import CompareResult
from segtrial.evaluation.scores import ScoreResult
from segtrial.prediction.results import Predictions
from segtrial.registration.results import PairScores
from segtrial.reporting.files import PAGE
from segtrial.reporting.report import by_heading, reading_notes
from segtrial.reporting.tables import lesion_sentence
from segtrial.retraining.results import RetrainResult
from segtrial.runs.results import Arm, TrainResult, ValidateResult
from segtrial.settings import Settings
from segtrial.text import markdown_text
from segtrial.tracking.params import as_params
from segtrial.tracking.store import Store
from segtrial.tuning.candidates import TuneResult

_MOST_LISTED = 20
_SHOWN_ELSEWHERE = ("method", "labelled", "experiment", "plugins")


@dataclass(frozen=True)
class Page:
    headline: str
    facts: Mapping[str, object] = field(default_factory=dict)
    """Those that are empty are not shown."""
    links: Mapping[str, str] = field(default_factory=dict)
    """URLs by the text of their links."""
    lists: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Lines by their headings."""

    def with_note(self, note: str) -> "Page":
        return replace(self, facts={**self.facts, "Note": note})

    def markdown(self, more_links: Mapping[str, str]) -> str:
        """Render the page as Markdown. All text but the links is escaped, so that a name cannot act as markup."""
        links = {**self.links, **more_links}
        blocks = [
            f"**{markdown_text(self.headline)}**" if self.headline else "",
            " · ".join(f"[{text}]({url})" for text, url in links.items()),
            "\n".join(f"- {name}: {markdown_text(value)}" for name, value in self.facts.items() if value),
        ]
        for heading, lines in self.lists.items():
            if lines:
                blocks += [f"**{markdown_text(heading)}**", "\n".join(f"- {markdown_text(line)}" for line in lines)]
        return "\n\n".join(filter(None, blocks))

    def text(self, more_links: Mapping[str, str]) -> str:
        """Render the page as plain text."""
        named = {**self.facts, **self.links, **more_links}
        lines = [self.headline, *(f"{name}: {value}" for name, value in named.items() if value)]
        for heading, listed in self.lists.items():
            if listed:
                lines += [f"{heading}:", *(f"- {line}" for line in listed)]
        return "\n".join(lines)


def training_page(result: TrainResult, data: object, settings: Settings) -> Page:
    defaults = as_params(Settings())
    changed = [
        f"{key}={value}"
        for key, value in as_params(settings).items()
        if value != defaults.get(key) and key not in _SHOWN_ELSEWHERE
    ]
    headline = f"{result.method} on {data}: {_scores(result)}"
    facts = {
        "Model": result.model_uri,
        "Trained": f"{result.steps} steps in {result.train_seconds:.0f} s, on {result.labelled} labelled and "
        f"{result.unlabelled} unlabelled scans",
        "Settings": " ".join(changed),
    }
    return Page(headline, facts, lists=_score_lists(result))


def comparison_page(store: Store, result: CompareResult, title: str) -> Page:
    lists = {heading: [each.text for each in group] for heading, group in by_heading(result.verdicts).items()}
    lists["Lesions"] = [
        f"{each.method}, {Arm(each.variant, each.labelled, each.method).setting()}, {name}: {lesion_sentence(counts)}"
        for each in result.methods
        for name, counts in each.lesions.items()
    ]
    lists["Failed runs"] = [f"{failure.run}: {failure.error}" for failure in result.failures]
    lists["Warnings"] = list(result.warnings)
    lists["Notes"] = reading_notes(result.verdicts, result.matched_by)
    scored = [run for run in result.runs if run.metrics["dice"] is not None]
    facts = {}
    if best := max(scored, key=lambda run: run.metrics["dice"] or 0, default=None):
        facts["Highest Dice of one run"] = f"{best.metrics['dice']:.3f}, {best.method}, {best.model_uri}"
    return Page(title, facts, _report_link(store, result.run_id), lists)


def crossval_page(store: Store, result: CrossvalResult, data: object) -> Page:
    facts = {"Model": result.model_uri, "Out-of-fold masks": result.out_of_fold}
    links = _report_link(store, result.run_id)
    return Page(f"{len(result.folds)} folds of {data}: {_scores(result)}", facts, links, _score_lists(result))


def validation_page(store: Store, result: ValidateResult, model: str, data: object) -> Page:
    facts = {"Model": model, "Cases left out, as the model learned from them": result.left_out}
    links = _report_link(store, result.run_id)
    return Page(f"On {data}: {_scores(result)}", facts, links, _score_lists(result))


def registration_page(result: PairScores, model: str, data: object) -> Page:
    return Page(f"Registration on {data}: {result.headline()}", {"Model": model}, lists={"Warnings": result.warnings})


def tuning_page(result: TuneResult, model: str) -> Page:
    facts = {"Model": model, "Settings file": result.settings}
    return Page(f"Recommended: {result.recommended.name}", facts, lists={"Warnings": result.warnings})


def prediction_page(result: Predictions, models: Sequence[str], folder: Path) -> Page:
    facts = {"Model": ", ".join(models), "Folder": folder, "Review page": result.review}
    return Page(result.headline(), facts, lists=prediction_lists(result))


def prediction_lists(result: Predictions) -> dict[str, list[str]]:
    flagged = ["{Case}: {Flags}; confidence {Confidence}".format(**row) for row in result.least_trusted(flagged=True)]
    lists = {"Flagged": flagged, "Failed": list(map(str, result.errors)), "Warnings": list(map(str, result.warnings))}
    return {heading: _few(lines) for heading, lines in lists.items()}


def _few(lines: list[str]) -> list[str]:
    more = len(lines[_MOST_LISTED:])
    return [*lines[:_MOST_LISTED], f"and {more} more"] if more else lines


def retraining_page(store: Store, name: str, result: RetrainResult, review_url: str | None) -> Page:
    champion = f"models:/{name}/{result.champion_version}" if result.champion_version else "none"
    facts, links = {"Champion": champion}, {"Open the model in MLflow": store.model_url(name)}
    if result.challenger:
        facts["Challenger"] = f"{result.challenger.model_uri}, {_scores(result.challenger)}"
        links["Open the challenger in MLflow"] = result.challenger.run_url
    lesions = result.evidence.lesions() if result.evidence else []
    by_use = sorted(result.reviewed, key=lambda each: each.use == "training")
    lists = {
        "Lesions": [f"Label {label}, {model}: {lesion_sentence(counts)}" for model, label, counts in lesions],
        "Skipped": list(map(str, result.skipped)),
        "Reviewed cases": _few([f"{each.case}: {each.use}. {each.reason}" for each in by_use]),
    }
    if review_url:
        links["Review the masks"] = review_url
    if result.incoming:
        facts |= {"Incoming scans": result.incoming.headline(), "Review page": str(result.incoming.review or "")}
        lists |= prediction_lists(result.incoming)
    return Page(f"{name}: {result.headline()}", facts, links, lists)


def _report_link(store: Store, run_id: str) -> dict[str, str]:
    return {"Open the report": store.run_url(run_id, PAGE)}


def _score_lists(result: ScoreResult) -> dict[str, Sequence[str]]:
    lesions = [f"{name}: {lesion_sentence(counts)}" for name, counts in result.lesions().items()]
    return {"Lesions": lesions, "Warnings": result.warnings}


def _scores(result: ScoreResult) -> str:
    return ScoreResult.headline(result)

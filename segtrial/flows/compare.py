"""The `compare` flow."""

import itertools
import time
from pathlib import Path

from segtrial.comparison.design import expand_runs, summarise_comparison
from segtrial.comparison.results import CompareResult, Failure, RunsFailed
from segtrial.comparison.shared_plans import PlannedComparison
from segtrial.comparison.summary import SUMMARY_FILE
from segtrial.comparison.worst_cases import runs_to_draw
from segtrial.data.survey import Survey
from segtrial.flows.train import train_run
from segtrial.orchestration.artifacts import describe_run, show_summary
from segtrial.orchestration.comparisons import log_time_estimate, open_comparison, run_all
from segtrial.orchestration.fan_out import gather, scan_parts
from segtrial.orchestration.flow_states import flow_workspace
from segtrial.orchestration.forms import flow_with_form
from segtrial.orchestration.isolation import shared_imports
from segtrial.plugins.loading import require_loaded
from segtrial.reporting.files import command_line
from segtrial.reporting.report import comparison_methods
from segtrial.runs.folder import RunFolder
from segtrial.runs.identity import code_digest
from segtrial.settings import Comparison, Settings, SettingsFile
from segtrial.tasks.check import check
from segtrial.tasks.compare import comparison_run, illustrate, overview, plan_all, prepare_all, report
from segtrial.tracking.models import fetch_ancestor
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.pages import comparison_page
from segtrial.tracking.resources import Meter
from segtrial.tracking.store import Store
from segtrial.training.ancestry import keep_ancestor


@flow_with_form("compare")
def compare_flow(data: str, settings: Settings = Settings(), compare: Comparison = Comparison()) -> CompareResult:
    """Train several methods on the same splits, labelled scans, network and budget.

    Args:
        data: A data folder or a CSV case list, as this machine sees it.
        settings: What the runs share.
        compare: What varies between them.
    """
    require_loaded(settings.plugins)
    with flow_workspace() as workspace, Meter() as meter:
        settings, ancestor = fetch_ancestor(settings, workspace)
        specs = expand_runs(settings, compare, keep_ancestor(ancestor, workspace) if ancestor else None)
        requested = SettingsFile(**dict(settings), compare=compare)
        store, root = Store.open(workspace), workspace.root
        channels = ancestor.card.channel_names if ancestor else ()
        survey_path = check(Path(data), root, settings.reading, settings.labels, channels=channels)
        survey, checked = Survey.read(survey_path), time.time()

        # On a worker, whose devices the plan must suit.
        [planned] = gather(plan_all, {"plan": (survey_path, specs, root)})
        log_time_estimate(planned)
        parts = scan_parts("prepare", len(survey.cases))
        gather(prepare_all, {name: (survey_path, planned.specs, root, part) for name, part in parts.items()})
        stages = {"stage/check_seconds": checked - meter.started, "stage/prepare_seconds": time.time() - checked}

        with open_comparison(store, survey, requested, planned, meter) as comparison:
            log = comparison.log
            log.metrics(stages)
            folders, failures = train_planned(store, survey_path, planned, log)

            groups = runs_to_draw(specs, folders)
            drawn = gather(illustrate, {f"draw {name}": (survey_path, groups[name], name) for name in groups})
            threads = next((RunFolder(folder).summary().cost.threads for folder in folders.values()), None)
            pictures, command = list(itertools.chain(*drawn)), command_line(["compare", survey.dataset.source], threads)
            summary = summarise_comparison(requested, survey, specs, folders, failures, pictures, command)
            [picture] = gather(overview, {"draw the overview": (survey_path, summary, folders)})
            finished = [folders[spec.name] for spec in specs if spec.name in folders]
            methods = comparison_methods(summary, survey.dataset.source, finished)
            summary = summary.model_copy(update={"overview": picture, "methods_text": methods})
            summary.write(comparison.folder / SUMMARY_FILE)
            result = summary.result(log.run_id, comparison.url, report(comparison.folder, log))
            describe_run(log, page := comparison_page(store, result, summary.title))
            show_summary(page, comparison.url)
            if failures:
                raise RunsFailed(result)
    return result


def train_planned(
    store: Store, survey: Path, planned: PlannedComparison, parent: RunLog
) -> tuple[dict[str, Path], list[Failure]]:
    """Train or reuse each run under the parent. Returns the finished runs' folders by name, and the failures."""
    runs = {
        spec.name: (train_run, survey, spec, code_digest(spec.settings), parent, planned.is_finished(spec))
        for spec in planned.specs
    }
    with shared_imports(train_run, len(planned.seconds)):
        return run_all(store, comparison_run, runs)

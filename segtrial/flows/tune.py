"""The `tune` flow."""

from contextlib import ExitStack
from pathlib import Path

from prefect import flow

from segtrial.config import Name, Sweep, WindowChange
from segtrial.config_file import to_yaml
from segtrial.data.architecture import require_divisible
from segtrial.data.survey import Survey
from segtrial.errors import FileError, SegtrialError
from segtrial.evaluation.sweep import TuneResult, plot_sweep, recommend
from segtrial.evaluation.tables import to_csv
from segtrial.flows.held_out import held_out
from segtrial.flows.presence import flow_workspace
from segtrial.inference.loading import read_model
from segtrial.inference.segmenter import Segmenter
from segtrial.tasks.artifacts import link_runs, show_picture, show_table
from segtrial.tasks.check import check
from segtrial.tasks.sweep import sweep
from segtrial.tracking.live import live_run
from segtrial.tracking.models import newest_model
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.registry import model_folder
from segtrial.tracking.resources import Meter
from segtrial.tracking.scores import as_params, log_warnings
from segtrial.tracking.store import Store
from segtrial.workspace import atomic_write, digest


@flow(name="tune", persist_result=False)
def tune_flow(
    data: str,
    model: str = "",
    tune: Sweep = Sweep(),
    window: WindowChange = WindowChange(),
    experiment: Name = "segtrial",
) -> TuneResult:
    """Find the fastest scan windows that keep a model's Dice. The model is not changed.

    Args:
        data: A data folder or a CSV case list, as this machine sees it.
        model: An MLflow URI such as models:/NAME@champion, an exported folder or a file. The newest model if empty.
        tune: The windows to try.
        window: Changes to the model's own scan windows and shortcuts, which the search starts from.
        experiment: The MLflow experiment.
    """
    with flow_workspace() as workspace, Meter() as meter, ExitStack() as files:
        store = Store.open(workspace)
        model = model or newest_model(store)
        folder = files.enter_context(model_folder(model, workspace)).absolute()
        loaded = read_model(folder)
        segmenter = Segmenter.load(loaded, window.on(loaded.card.window))
        for roi in tune.rois:
            require_divisible("window", roi, loaded.card.plan.levels)
        survey_path = check(Path(data), workspace.root)
        survey = Survey.read(survey_path)
        cases, left_out = held_out(survey, loaded.card, testing=False)
        cases = sorted((c for c in cases if c.mask and c.mask.counts), key=lambda c: digest(c.name))[: tune.cases]
        if not cases:
            raise FileError(data, "has no unseen case with foreground to measure Dice on. Add one.")
        segmenter.require_channels(cases[0].image, str(cases[0].case.images[0]))
        names = [case.name for case in cases]

        run_id = store.create_run(experiment, f"tune on {survey.dataset.source.name}", meter.started)
        log, url = RunLog(workspace, run_id), store.run_url(run_id)
        with live_run(store, log, meter, meter.started):
            link_runs(log, url)
            log.params({"model": model, "data.digest": survey.digest(), "cases.left_out": left_out})
            log.params(as_params(tune, "tune.") | as_params(segmenter.window, "window."))
            log_warnings(log, warnings := loaded.card.caveats())
            candidates = sweep(folder, survey_path, names, segmenter.window, tune, workspace.root)
            log.files({"candidates.csv": to_csv([each.model_dump() for each in candidates])})
            if (best := recommend(candidates, tune.dice_tolerance)) is None:
                raise SegtrialError(f"No candidate ran to its end. The model's own: {candidates[0].error}")
            chosen = segmenter.window.model_copy(update=best.model_dump(include={"roi", "overlap", "batch"}))
            text, plot = to_yaml({"window": chosen.model_dump(mode="json")}), plot_sweep(candidates, best)
            with atomic_write(path := workspace.root / "tuning" / f"{run_id}.yaml") as file:
                file.write(text.encode())
            log.files({"trade-off.png": plot, "recommended.yaml": text})
            log.metrics(best.model_dump(include={"dice", "seconds", "peak_memory_mb"}))
            show_table("candidates", [each.row() for each in candidates])
            show_picture("trade-off", plot, "Dice against time")
    return TuneResult(
        run_id=run_id,
        run_url=url,
        validation_cases=tuple(names),
        left_out=left_out,
        candidates=tuple(candidates),
        recommended=best,
        settings=path,
        warnings=tuple(warnings),
    )

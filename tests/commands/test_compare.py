import atexit
import colorsys
import csv
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import httpx
import numpy as np
import psutil
import pytest
from playwright.sync_api import sync_playwright

from segtrial import api
from segtrial.comparison.design import caveats, expand_runs
from segtrial.comparison.summary import ComparisonSummary
from segtrial.errors import InputError
from segtrial.settings import Comparison, DefaultMethod
from segtrial.settings.files import load_settings
from segtrial.storage.workspace import Workspace
from segtrial.system import processes
from segtrial.tracking.store import Store, database_uri
from tests.processes import FINAL, SEGTRIAL, PrefectApi, artifacts_of, eventually, program, started
from tests.reports import assert_readable
from tests.support import TINY_PAIRS, assert_exit, for_blobs, tiny, write_cases

HOSTILE = "<script>alert(1)<{x}$"


@pytest.fixture(scope="module")
def compared(prefect_api, phantoms, tmp_path_factory):
    """Four methods on data whose folder, cases and label have hostile names."""
    root = tmp_path_factory.mktemp("compared")
    data = shutil.copytree(phantoms, root / "<b>=1+1 'x'")
    for index, path in enumerate(sorted(data.glob("*/*.nii.gz"), key=lambda path: path.name)):
        path.rename(path.with_name(("=1+1" if index < 10 else HOSTILE) + path.name))
    settings = tiny(labelled=2, steps=3, batch=2, labels={"=1+1": [1], HOSTILE: [2]})
    result = api.compare(data, settings, workspace=root / "workspace")
    return SimpleNamespace(result=result, data=data, settings=settings, store=Store.open(Workspace(root / "workspace")))


def test_compare_is_a_parent_with_a_fair_child_for_each_method(compared, prefect_api):
    result, client = compared.result, compared.store.client
    runs = [client.get_run(run.run_id).data for run in result.runs]
    assert [run.params["method"] for run in runs] == list(get_args(DefaultMethod))
    assert {run.tags["mlflow.parentRunId"] for run in runs} == {result.run_id}
    differing = {key for run in runs for key in run.params if run.params[key] != runs[0].params[key]}
    assert differing == {"method", "cases.unlabelled"}
    # Copy-paste has no pseudo-labels before its first search, which three steps do not reach.
    assert ["guess/foreground_share" in run.metrics for run in runs[:3]] == [False, True, True]
    assert (result.matched_by, [each.verdict for each in result.verdicts]) == ("steps", ["no verdict"] * 3)
    parent = client.get_run(result.run_id).data
    assert "Only 2 case(s)" in runs[0].tags["segtrial.warnings"]
    assert "Only 2 case(s)" in parent.tags["segtrial.warnings"]
    flow_run = {"any_": [parent.tags["prefect.flow_run_id"]]}
    found = httpx.post(f"{prefect_api}/artifacts/filter", json={"artifacts": {"flow_run_id": flow_run}}).json()
    tasks = httpx.post(f"{prefect_api}/task_runs/filter", json={"flow_runs": {"id": flow_run}}).json()
    assert [task["state_type"] for task in tasks if task["name"].startswith("train")] == ["COMPLETED"] * 4
    # Prefect draws its graph from these.
    names = {task["id"]: task["name"] for task in tasks}
    validations = [task for task in tasks if task["name"].startswith("validate")]
    assert len(validations) == 4
    for task in validations:
        assert [names[each["id"]] for each in task["task_inputs"]["trained"]] == [
            task["name"].replace("validate", "train")
        ]
    summary = next(artifact["data"] for artifact in found if artifact["key"] == "summary")
    assert summary.count("no verdict is possible") == 1
    assert "<script>" not in summary


def test_mlflow_and_prefect_tell_the_runs_apart_and_give_the_reports_figures(compared, prefect_api):
    result, client, folder = compared.result, compared.store.client, compared.result.report.parent
    parent, *runs = (client.get_run(each.run_id) for each in (result, *result.runs))
    assert "method" not in parent.data.params
    assert "/artifacts/report.html" in parent.data.tags["mlflow.note.content"]
    for run, row in zip(runs, csv.DictReader((folder / "tables" / "cost.csv").open()), strict=True):
        logged = [run.data.metrics[f"cost/{key}"] for key in ("epoch_seconds", "cpu_percent", "peak_memory_mb")]
        assert [row["Epoch s"], row["CPU %"], row["Peak MB"]] == [f"{logged[0]:.1f}", *map("{:.0f}".format, logged[1:])]
    artifacts = artifacts_of(prefect_api, parent.data.tags["prefect.flow_run_id"])
    assert "/artifacts/report.html" in artifacts["summary"]
    assert all(any(key.startswith(f"scores-{method}") for key in artifacts) for method in get_args(DefaultMethod))


def test_the_report_has_what_a_paper_needs(compared):
    folder = compared.result.report.parent
    cases, methods = (list(csv.DictReader((folder / "tables" / name).open())) for name in ("cases.csv", "methods.csv"))
    assert len(cases) == 4 * 2 * 2
    for row in methods:
        dice = np.reshape([float(case["dice"]) for case in cases if case["method"] == row["Method"]], (2, 2)).mean(1)
        expected = ["2", "2", f"{dice.mean():.3f}", f"{dice.std(ddof=1):.3f}"]
        assert [row[key] for key in ("Labelled scans", "Cases", "Dice", "SD, cases")] == expected
    page = compared.result.report.read_text()
    named = re.findall(r"(?:tables|figures)/[\w-]+\.(?:csv|tex|svg|png)", page)
    # With one number of labelled scans and one epoch, these two would be plots of single points.
    assert {"figures/boxes-1.svg", "figures/dice-1.svg", "figures/learning-curves-1.svg"} & {*named} == {
        "figures/boxes-1.svg"
    }
    assert [row["Unlabelled scans"] for row in methods] == ["0", "8", "8", "8"]
    assert "Training by Mean Teacher [2] used 2 labelled and 8 unlabelled scans" in page
    assert assert_readable(compared.result.report).startswith("SEGTRIAL_THREADS=")
    assert all((folder / name).exists() for name in named)
    assert not re.search(r"-0\.0+\b| download=", page)


def test_a_result_is_short_in_a_script_and_a_table_in_a_notebook(compared):
    result = compared.result
    assert len(repr(result)) < 800
    assert "<table" in result._repr_html_()
    assert "<script>" not in result.runs[0]._repr_html_()
    assert result.to_frame()["dice"].tolist() == [each.metrics["dice"] for each in result.methods]
    assert len(result.to_frame("cases")) == 4 * 2 * 2


def test_another_split_is_another_comparison_and_the_default_budget_is_kept(data, workspace, stand_in, monkeypatch):
    file, results = write_cases(data, 4) / "cases.csv", []
    for held_out in (0, 1):
        rows = [f"images/case{n}.nii.gz,labels/case{n}.nii.gz,{'val' if n == held_out else 'train'}" for n in range(4)]
        file.write_text("\n".join(["image,label,split", *rows]))
        comparison = Comparison(methods=["supervised"])
        results.append(api.compare(file, for_blobs(steps=None), comparison, workspace=workspace.root))
    assert len({result.run_id for result in results}) == len({result.report for result in results}) == 2
    assert load_settings(results[0].report.with_name("settings.yaml")).minutes > 0
    assert results[0].methods[0].labelled_scans == 3


def test_the_traceback_of_a_runs_own_process_is_kept(warnings_logged):
    def fail():
        return {}["nothing"]

    with pytest.raises(api.SegtrialError, match="KeyError"):
        processes.in_own_process(fail)
    assert re.search(r"(?s)Traceback.*, in fail\n.*KeyError: 'nothing'", warnings_logged[0])


def test_the_report_opens_alone_and_names_stay_text(compared):
    errors, requests = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        for event in ("pageerror", "console", "dialog"):
            page.on(event, errors.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(compared.result.report.as_uri())
        text = page.inner_text("body")
        assert page.locator("h2").first.inner_text() == "Verdict"
        assert page.locator("script, b").count() == 0
        assert page.evaluate("document.images.length > 2 && [...document.images].every(image => image.naturalWidth)")
        page.set_viewport_size({"width": 360, "height": 740})
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert (errors, [url for url in requests if not url.startswith("data:")]) == ([], [compared.result.report.as_uri()])
    assert all(part in text for part in (HOSTILE, "<b>=1+1 'x'", "matched by steps", "Only 2 case(s)"))
    assert ",'=1+1," in (compared.result.report.parent / "tables" / "labels.csv").read_text()
    cases = Path(compared.store.client.download_artifacts(compared.result.runs[0].run_id, "cases.csv")).read_text()
    assert not any(cell.startswith("=") for line in cases.splitlines() for cell in line.split(","))


def test_the_report_is_rebuilt_from_mlflow_alone(compared, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database_uri(compared.store.workspace))
    done = cli("report", compared.result.run_id, "--workspace", tmp_path / "empty")
    rebuilt = Path(done.json["report"])
    assert (rebuilt.is_relative_to(tmp_path), rebuilt.read_text()) == (True, compared.result.report.read_text())
    assert load_settings(rebuilt.with_name("settings.yaml")).training() == compared.settings
    (own := tmp_path / "settings.yaml").write_text("seed: 1")
    assert cli("report", compared.result.run_id, "--out", tmp_path, "--workspace", tmp_path / "empty").code == 2
    assert own.read_text() == "seed: 1"
    for run_id, message in ((compared.result.runs[0].run_id, compared.result.run_id), ("../x", "holds no run")):
        refused = cli("report", run_id, "--workspace", tmp_path / "empty")
        assert_exit(refused, 2, message)


def test_the_first_variant_stays_the_measure_and_unequal_hardware_is_flagged(compared):
    summary = ComparisonSummary.read(compared.result.report.with_name("study.json"))
    first = summary.runs[0]
    runs = [
        first.model_copy(
            update={"arm": first.arm._replace(variant=name), "cost": first.cost.model_copy(update={"hardware": name})}
        )
        for name in "ba"
    ]
    varied = summary.model_copy(update={"runs": runs, "variants": ("a", "b")})
    assert [(each.variant, each.against) for each in varied.contrasts()] == [("b", "a")]
    assert not any("unequal hardware" in text for text in varied.warnings())
    assert "unequal hardware: a; b" in varied.model_copy(update={"matched_by": "wall time"}).warnings()[1]


def test_a_failed_run_loses_no_other_and_an_added_seed_trains_only_itself(
    prefect_api, phantoms, workspace, cli, monkeypatch
):
    variants = "compare.variants={usual: null, 'wild{}': {learning_rate: 1e30}}"
    command = [
        "compare",
        phantoms,
        "--methods",
        "supervised",
        "--steps",
        "6",
        *TINY_PAIRS,
        "--workspace",
        workspace.root,
    ]
    first = cli(*command, variants)
    assert (first.code, [run["variant"] for run in first.json["runs"]]) == (1, ["usual"]), first.err
    assert "supervised, wild{}, fold 0, seed 0: The" in Path(first.json["report"]).read_text()
    second = cli(*command, "--seeds", "2")
    assert (second.code, second.json["runs"][0]["run_id"]) == (0, first.json["runs"][0]["run_id"])
    assert "2 run(s), matched by steps; 1 finished already. They should take about 0:0" in second.err

    Store.open(workspace).client.delete_run(second.json["runs"][0]["run_id"])
    monkeypatch.setattr("segtrial.flows.compare.code_digest", lambda settings: "before an upgrade")
    third = cli(*command)
    assert_exit(third, 1, "0 finished already", "source changed")


@pytest.mark.long
def test_each_run_has_a_process_that_may_die_and_that_stops_with_the_command(
    prefect_api, phantoms, workspace, clean_environment
):
    flags = ["--methods", "supervised", "--steps", "1000000", *TINY_PAIRS, "--workspace", workspace.root]
    options = {"env": clean_environment | {"PREFECT_API_URL": prefect_api}, "stderr": subprocess.PIPE, "text": True}

    def training(command):
        """Its process, once that has written a checkpoint."""
        since = time.time()
        eventually(lambda: any(path.stat().st_mtime > since for path in workspace.runs.glob("*/checkpoint.npz")))
        [child] = [each for each in command.children(recursive=True) if not each.children()]
        return child

    def kill(child):
        child.kill()
        child.wait()

    def statuses():
        client = Store.open(workspace).client
        runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
        return sorted(run.info.status for run in runs)

    # With two runs, each is forked from a server.
    for stop, code, seeds in ((signal.SIGUSR1, 75, "2"), (signal.SIGINT, 130, "2"), (signal.SIGINT, 130, "1")):
        with started([SEGTRIAL, "compare", phantoms, *flags, "--seeds", seeds], **options) as command:
            child = training(command)
            if stop == signal.SIGUSR1:
                kill(child)
                child = training(command)
            command.send_signal(stop)
            said = command.communicate(timeout=240)[1]
            assert (command.wait(), child.is_running()) == (code, False), said
        assert "Resuming from the last checkpoint" in said
        assert "Traceback" not in said
        assert ("started once more" in said) == (stop == signal.SIGUSR1)
    assert statuses() == ["KILLED"] * 3

    with started([SEGTRIAL, "compare", phantoms, *flags], **options) as command:
        kill(training(command))
        kill(training(command))
        said = command.communicate(timeout=240)[1]
        assert command.wait() == 1, said
        assert "Its process ended with code -9" in said
    assert statuses() == ["FAILED", "KILLED", "KILLED"]
    prefect = PrefectApi(f"{prefect_api}/")
    last = {"id": {"any_": [prefect.post("flow_runs/filter", sort="START_TIME_DESC", limit=1)[0]["id"]]}}
    eventually(lambda: all(task["state_type"] in FINAL for task in prefect.post("task_runs/filter", flow_runs=last)))


def test_a_process_that_lingers_is_ended_and_its_answer_kept(prefect_api, monkeypatch):
    def linger():
        atexit.register(time.sleep, 3600)
        return os.getpid()

    monkeypatch.setattr(processes, "_STOP_SECONDS", 0.1)
    assert not psutil.pid_exists(processes.in_own_process(linger))


def test_processes_that_share_their_imports_are_apart_and_may_die():
    def state():
        was_set, sys.touched = hasattr(sys, "touched"), True
        return os.getppid(), "colorsys" in sys.modules, was_set

    with processes.sharing_imports(colorsys.rgb_to_hls):
        first, second = processes.in_own_process(state), processes.in_own_process(state)
        assert first == second == (first[0], True, False)
        with pytest.raises(processes.ProcessDied, match="code -9"):
            processes.in_own_process(lambda: os.kill(os.getpid(), signal.SIGKILL))
        os.kill(first[0], signal.SIGKILL)
        eventually(lambda: psutil.Process(first[0]).status() == psutil.STATUS_ZOMBIE)
        server, *same = processes.in_own_process(state)
        assert (server not in (first[0], os.getpid()), same) == (True, [True, False])
    assert not psutil.pid_exists(server)


def test_everything_is_crossed_and_the_ceiling_is_added():
    variants = {"3d": None, "2d": {"dimensions": 2, "window": {"overlap": 0.25}}}
    compare = Comparison(seeds=3, folds=[0, 1], labelled=[2, 8], ceiling=True, variants=variants)
    specs = expand_runs(tiny(window={"batch": 7}), compare)
    assert len({spec.name for spec in specs}) == len(specs) == 3 * 2 * 2 * (2 * 4 + 1)
    assert {spec.settings.method for spec in specs if spec.settings.labelled is None} == {"supervised"}
    assert {(t.variant, t.settings.window.overlap, t.settings.window.batch) for t in specs} == {
        ("3d", 0.5, 7),
        ("2d", 0.25, 7),
    }
    assert ["'2d' has scan windows of its own" in text for text in caveats(specs)] == [True]
    for changes, message in (({"seed": 1}, "sets seed"), ({"minutes": 1}, "same kind"), ({"stepz": 1}, "'steps'")):
        with pytest.raises(InputError, match=message):
            expand_runs(tiny(), Comparison(variants={"a": None, "b": changes}))
    with pytest.raises(InputError, match="the limit is 10,000"):
        expand_runs(tiny(), Comparison(seeds=1000, folds=[0, 1, 2]))


def test_a_flag_beats_the_files_list(tmp_path):
    (tmp_path / "s.yaml").write_text("compare: {folds: [0, 1], labelled: [2, 8]}")
    merged = load_settings(tmp_path / "s.yaml", ["labelled=4"], {"fold": "3"})
    assert {(t.settings.fold, t.settings.labelled) for t in expand_runs(merged.training(), merged.compare)} == {(3, 4)}


@pytest.mark.long
def test_memory_ranks_the_methods_alike_whether_or_not_a_run_is_reused(phantoms, tmp_path, clean_environment):
    def peaks(workspace, *commands):
        for command in commands:
            settings = ["--steps", "6", "--labelled", "2", "patch=48,48,48", "spacing=1,1,1", "batch=2"]
            line = [SEGTRIAL, *command, phantoms, *settings, "organs=[1]", "--workspace", workspace]
            subprocess.run(line, env=clean_environment, capture_output=True, check=True)
        runs = Store.open(Workspace(workspace)).client.search_runs(["1"], "metrics.`cost/peak_memory_mb` > 0")
        assert len(runs) == 2
        return {run.data.params["method"]: run.data.metrics["cost/peak_memory_mb"] for run in runs}

    compare = ["compare", "--methods", "supervised,mixmatch"]
    reused, fresh = peaks(tmp_path / "reused", ["train"], compare), peaks(tmp_path / "fresh", compare)
    assert reused == pytest.approx(fresh, rel=0.2)
    assert all(each["supervised"] < each["mixmatch"] for each in (reused, fresh))

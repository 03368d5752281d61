import json
import re
import signal
import socket
import subprocess
from datetime import UTC, datetime

import httpx
import psutil
import pytest
from mlflow import MlflowClient
from prefect.utilities.schema_tools.validation import preprocess_schema, validate

from segtrial import api
from segtrial.data.phantoms import write_phantoms
from segtrial.errors import InputError
from segtrial.registration.training import SETTINGS_USED
from segtrial.services.environment import variables
from segtrial.services.passwords import PREFECT_SECRET
from segtrial.services.process import answers, free_port
from segtrial.services.schedules import load_service
from segtrial.storage.workspace import Workspace
from segtrial.training.checkpoint import read_checkpoint
from tests.processes import SEGTRIAL, artifacts_of, as_another_account, browser_page, eventually, program, up
from tests.services import pages
from tests.support import EXAMPLES, TINY, assert_exit, tiny, write_plugin

PASSWORDS = {"PREFECT_SERVER_API_AUTH_STRING": "admin:for-prefect", "MLFLOW_AUTH_ADMIN_PASSWORD": "for-mlflow-only"}


@pytest.fixture(scope="class")
def service(tmp_path_factory, phantoms, prefect_api, clean_environment):
    workspace = Workspace.open(tmp_path_factory.mktemp("service"))
    earlier = api.train(phantoms, tiny(), workspace=workspace.root)
    environment = clean_environment | {"MLFLOW_SERVER_CORS_ALLOWED_ORIGINS": "https://allowed.example"}
    with up(workspace, environment, "--plugin", EXAMPLES / "plugin.py") as running:
        running.earlier, running.mlflow = earlier, MlflowClient(running.mlflow_url, running.mlflow_url)
        with variables({"MLFLOW_TRACKING_USERNAME": running.user, "MLFLOW_TRACKING_PASSWORD": running.password}):
            yield running


class TestRunningService:
    def test_every_form_needs_only_the_data(self, service):
        deployments = service.prefect.deployments()
        registration = {f"registration-{name}" for name in ("train", "validate", "apply")}
        assert set(deployments) == {
            "train",
            "crossval",
            "compare",
            "validate",
            "tune",
            "predict",
            "retrain",
            *registration,
        }
        needs = {"registration-validate": ["data", "model"], "registration-apply": ["model", "moving", "fixed"]}
        for deployment in deployments.values():
            schema = deployment["parameter_openapi_schema"]
            assert schema["required"] == needs.get(deployment["name"], ["data"])
            for owner in (schema, *schema.get("definitions", {}).values()):
                assert all(field.get("description") or "$ref" in field for field in owner["properties"].values())
            defaults = {name: field["default"] for name, field in schema["properties"].items() if "default" in field}
            validate(
                defaults | dict.fromkeys(schema["required"], "scans"), preprocess_schema(schema), raise_on_error=True
            )
        with pytest.raises(httpx.HTTPStatusError, match="409"):
            service.prefect.start("train", data="x", settings={"method": "nonsense"})

    def test_the_form_of_registration_has_only_its_own_fields(self, service):
        schema = service.prefect.deployments()["registration-train"]["parameter_openapi_schema"]
        assert schema["properties"]["registration"]["position"] < schema["properties"]["settings"]["position"]
        assert set(schema["definitions"]["Settings"]["properties"]) == set(SETTINGS_USED)
        assert set(schema["definitions"]["Network"]["properties"]) == {"levels", "norm"}

    def test_another_account_can_use_neither_server(self, service):
        def status(url, *more):
            asked = ["-s", "-o", "/dev/null", "-w", "%{http_code}", "--noproxy", "*", *more, url]
            return as_another_account(program("curl"), *asked).stdout

        deployment, login = service.prefect.deployments()["train"]["id"], ["-u", f"{service.user}:{service.password}"]
        posting = ["-H", "Content-Type: application/json", "-d", "{}"]
        picture = f"get-artifact?run_uuid={service.earlier.run_id}&path=pictures/median.png"
        for url, *more in (
            [f"{service.prefect_url}/api/artifacts/filter", *posting],
            [f"{service.mlflow_url}/ajax-api/2.0/mlflow/runs/search", *posting],
            [f"{service.mlflow_url}/{picture}"],
        ):
            assert (status(url, *more), status(url, *more, *login)) == ("401", "200"), url
        assert status(f"{service.prefect_url}/api/deployments/{deployment}/create_flow_run", *posting) == "401"
        assert not any(
            service.password in " ".join(each.cmdline()) for each in service.process.children(recursive=True)
        )

    @pytest.mark.parametrize(
        ("headers", "status"),
        [
            ({"Host": "10.1.2.3:5000", "Origin": "http://10.1.2.3:5000"}, 200),
            ({"Host": "box.lab.example", "Origin": "https://box.lab.example"}, 200),
            ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
            ({"Origin": "https://allowed.example"}, 200),
            ({"Origin": "https://other.example", "Sec-Fetch-Site": "cross-site"}, 403),
        ],
    )
    def test_mlflows_own_page_works_under_any_name_and_no_other_does(self, service, headers, status):
        url, login = f"{service.mlflow_url}/ajax-api/2.0/mlflow/runs/search", (service.user, service.password)
        assert httpx.post(url, json={"experiment_ids": ["1"]}, headers=headers, auth=login).status_code == status

    def test_settings_that_contradict_each_other_give_their_cause(self, service, phantoms):
        run = service.prefect.start("train", data=str(phantoms), settings={"steps": 5, "minutes": 1})
        assert service.prefect.ended(run)["message"].endswith("settings: give steps or minutes, not both")
        errors = {"flow_run_id": {"any_": [run]}, "level": {"ge_": 40}}
        assert len(eventually(lambda: service.prefect.post("logs/filter", logs=errors))) == 1

    def test_forms_offer_the_loaded_plugins_and_cannot_name_code(self, service, phantoms, tmp_path):
        kinds = service.prefect.deployments()["compare"]["parameter_openapi_schema"]["definitions"]
        settings = kinds["Settings"]["properties"]
        assert settings["loss"]["enum"] == ["dice-ce", "plain-dice-ce", "focal"]
        assert "plugins" not in settings
        assert "method" not in settings
        assert "entropy" in kinds["Comparison"]["properties"]["methods"]["items"]["enum"]
        own = TINY | {"method": "entropy", "loss": "focal", "network": {"name": "small"}}
        state = service.prefect.ended(service.prefect.start("train", data=str(phantoms), settings=own, resume=""))
        assert state["type"] == "COMPLETED", state["message"]
        with pytest.raises(httpx.HTTPStatusError, match="409"):
            service.prefect.start("train", data="x", settings={"plugins": [write_plugin(tmp_path, "")]})

    def test_earlier_runs_are_there_and_commands_use_the_servers(self, service, phantoms, clean_environment):
        assert service.mlflow.get_run(service.earlier.run_id).info.status == "FINISHED"
        at = ["--workspace", service.workspace.root, "--json"]
        command = [SEGTRIAL, "validate", service.earlier.model_uri, phantoms, *at]
        result = json.loads(subprocess.run(command, env=clean_environment, stdout=subprocess.PIPE, check=True).stdout)
        assert result["run_url"].startswith(service.mlflow_url)
        flow_run = service.mlflow.get_run(result["run_id"]).data.tags["prefect.flow_run_id"]
        assert service.prefect.state(flow_run)["type"] == "COMPLETED"
        second = subprocess.run([SEGTRIAL, "up", *at], env=clean_environment, capture_output=True, text=True)
        assert second.returncode == 2, second.stderr
        assert "already running" in second.stderr

    def test_a_mistake_in_a_form_gives_one_message(self, service, phantoms):
        run = service.prefect.start("train", data=f"{phantoms}\n", settings={"labelled": 9})
        state = service.prefect.ended(run)
        assert state["type"] == "FAILED"
        assert "more than the 8" in state["message"]
        assert "--" not in state["message"]
        # Prefect sends its log in batches, so that may arrive after the state.
        errors = {"flow_run_id": {"any_": [run]}, "level": {"ge_": 40}}
        logs = eventually(lambda: service.prefect.post("logs/filter", logs=errors))
        assert [entry["message"] for entry in logs] == [state["message"]]

    def test_a_comparison_from_the_form_leads_to_its_report_and_to_the_same_figures_in_mlflow(self, service, phantoms):
        login = {"username": service.user, "password": service.password, "origin": service.mlflow_url}
        with browser_page(viewport={"width": 2400, "height": 1000}, http_credentials=login) as page:
            run = pages.compare_from_form(page, service, phantoms, steps=3, without=("mixmatch", "copy-paste"))
            assert service.prefect.ended(run)["type"] == "COMPLETED"
            report = pages.follow_to_report(page, service, run)
            dice, cost = pages.report_table(report, "SD, runs"), pages.report_table(report, "Peak MB")
            columns = ["dice", "cost/epoch_seconds", "cost/cpu_percent", "cost/peak_memory_mb"]
            groups = pages.mlflow_groups(page, "method", columns)
        assert set(dice) == set(cost) == {"supervised", "mean-teacher"}
        for method in dice:
            shown = [dice[method]["Dice"], *(cost[method][heading] for heading in ("Epoch s", "CPU %", "Peak MB"))]
            for column, figure in zip(columns, shown, strict=True):
                # Each page rounds in its own way.
                last_digit = 10 ** -len(figure.partition(".")[2])
                assert float(groups[method][column]) == pytest.approx(float(figure), abs=last_digit), (method, column)

    @pytest.mark.long
    def test_runs_queue_and_cancel_keeps_the_checkpoint(self, service, phantoms):
        known = set(service.workspace.runs.glob("*/checkpoint.npz"))
        training = service.prefect.start(
            "train", data=str(phantoms), settings=TINY | {"steps": 10**7, "epoch_steps": 50}
        )
        (checkpoint,) = eventually(lambda: set(service.workspace.runs.glob("*/checkpoint.npz")) - known)
        queued = service.prefect.start("predict", data=str(phantoms / "images"))
        artifacts = {"flow_run_id": {"any_": [training]}, "type": {"any_": ["progress"]}}
        eventually(lambda: service.prefect.post("artifacts/filter", artifacts=artifacts))
        assert service.prefect.state(queued)["type"] == "SCHEDULED"
        api.clean(unfinished=True, workspace=service.workspace.root)
        assert (checkpoint.exists(), any(service.workspace.cache.glob("*/*"))) == (True, True)
        service.prefect.post(f"flow_runs/{training}/set_state", state={"type": "CANCELLING", "name": "Cancelling"})
        assert service.prefect.ended(training)["type"] == "CANCELLED"
        run_id = json.loads(checkpoint.with_name("run.json").read_text())["run_id"]
        eventually(lambda: service.mlflow.get_run(run_id).info.status == "KILLED")
        assert read_checkpoint(checkpoint)[0].step >= 50
        assert service.prefect.ended(queued)["type"] == "COMPLETED"
        assert len(list((service.workspace.root / "predictions" / queued).glob("*.nii.gz"))) == 12

    def test_ctrl_c_leaves_no_process(self, service):
        family = service.process.children(recursive=True)
        service.process.send_signal(signal.SIGINT)
        assert service.process.wait(60) == 0
        assert len(family) > 3
        eventually(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family), 10)
        assert not service.workspace.running.exists()


# Holds a training before its first step for as long as a file exists.
WAITING_LOSS = """
    import pathlib, time

    @extend.loss("waiting")
    def waiting(logits, targets, valid):
        hold = pathlib.Path({hold!r})
        hold.with_suffix(".reached").touch()
        while hold.exists():
            time.sleep(0.2)
        return tf.reduce_mean(tf.square(logits - targets))
"""


def kill_prefect(service):
    """Kill its server, and wait until `up` has started another."""
    port = service.prefect_url.rsplit(":", 1)[1]
    [server] = [
        each for each in service.process.children(recursive=True) if port in each.cmdline() and not each.children()
    ]
    server.kill()
    eventually(lambda: not answers(f"{service.prefect_url}/api/health"))
    eventually(lambda: answers(f"{service.prefect_url}/api/health"))


@pytest.mark.long
def test_schedules_outlive_prefect_behind_passwords_and_follow_their_file(
    workspace, phantoms, tmp_path, clean_environment
):
    (hold := tmp_path / "hold").touch()
    write_plugin(tmp_path, WAITING_LOSS.format(hold=str(hold)))
    settings = TINY | {"plugins": ["mine.py"], "loss": "waiting", "retrain": {"minimum_dice": 0, "settle_seconds": 0}}
    data = write_phantoms(tmp_path / "data", 6)
    often = {"name": "often", "data": str(data), "every_seconds": 15, "settings": settings}
    nightly = {"name": "nightly", "data": str(phantoms), "cron": "0 2 29 2 *", "timezone": "Asia/Tokyo"}
    often["incoming"] = str(write_phantoms(tmp_path / "new", 0, 1, seed=9))
    (file := tmp_path / "models.yaml").write_text(json.dumps({"models": [often, nightly]}))
    with up(workspace, clean_environment | PASSWORDS, "-c", file) as service:
        alias = f"{service.mlflow_url}/api/2.0/mlflow/registered-models/alias?name=often&alias=champion"
        assert httpx.get(alias).status_code == 401
        assert httpx.post(f"{service.prefect_url}/api/deployments/filter").status_code == 401

        def runs(state):
            return {run["id"] for run in service.prefect.post("flow_runs/filter") if run["state_type"] == state}

        eventually(hold.with_suffix(".reached").exists)
        [first] = runs("RUNNING")
        kill_prefect(service)
        hold.unlink()
        assert service.prefect.ended(first)["type"] == "COMPLETED"
        assert httpx.get(alias, auth=("admin", PASSWORDS["MLFLOW_AUTH_ADMIN_PASSWORD"])).is_success
        (app,) = service.review_urls.values()
        assert httpx.get(f"{app}api/cases").json()["schedule"]["model"] == "often"
        summary = artifacts_of(
            f"{service.prefect_url}/api", first, ("admin", PASSWORDS[PREFECT_SECRET].partition(":")[2])
        )["summary"]
        link = re.search(r"\[Review the masks\]\((.+?)\)", summary)[1]
        assert (app.startswith(link), httpx.get(f"{link}/api/cases").status_code) == (True, 401)
        kill_prefect(service)
        before = runs("COMPLETED") | runs("RUNNING") | runs("PENDING")
        eventually(lambda: runs("COMPLETED") - before)
        assert (service.password, service.prefect_sign_in_url) == (None, None)
        added = {"schedule": {"cron": "0 4 29 2 *"}, "active": False, "parameters": {"data": "scans"}}
        for name in ("train", "retrain nightly"):
            path = f"deployments/{service.prefect.deployments()[name]['id']}/schedules"
            eventually(lambda path=path: service.prefect.http.post(path, json=[added]).is_success)
        assert workspace.running.stat().st_mode & 0o077 == 0
        family = service.process.children(recursive=True)
        service.process.kill()
        assert not psutil.wait_procs(family, timeout=60)[1]
    assert not any("for-mlflow-only" in log.read_text() for log in workspace.logs.glob("*.log"))
    file.write_text(json.dumps({"models": [nightly | {"cron": "30 3 29 2 *"}]}))
    with up(workspace, clean_environment, "-c", file) as service:
        assert not runs("RUNNING")
        deployments = service.prefect.deployments()
        assert "retrain often" not in deployments
        schedule, by_hand = sorted(deployments["retrain nightly"]["schedules"], key=lambda each: not each["active"])
        for kept in (by_hand, *deployments["train"]["schedules"]):
            assert (kept["schedule"]["cron"], kept["active"], kept["parameters"]) == (
                "0 4 29 2 *",
                False,
                {"data": "scans"},
            )
        assert len(deployments["train"]["schedules"]) == 1
        assert (schedule["schedule"]["cron"], schedule["schedule"]["timezone"]) == ("30 3 29 2 *", "Asia/Tokyo")
        assert (schedule["active"], deployments["retrain nightly"]["paused"]) == (True, False)


@pytest.mark.long
def test_a_schedule_from_the_browser_runs_after_a_restart_with_its_models_settings(
    workspace, phantoms, tmp_path, clean_environment
):
    settings = TINY | {"retrain": {"minimum_dice": 0, "settle_seconds": 0}}
    model = {"name": "nightly", "data": str(phantoms), "cron": "0 2 29 2 *", "settings": settings}
    (file := tmp_path / "models.yaml").write_text(json.dumps({"models": [model]}))
    with up(workspace, clean_environment, "-c", file) as service, browser_page() as page:
        pages.add_schedule(page, service, "retrain nightly", "* * * * *")
    restarted = {"expected_start_time": {"after_": datetime.now(UTC).isoformat()}}
    with up(workspace, clean_environment, "-c", file) as service:
        completed = {"state": {"type": {"any_": ["COMPLETED"]}}}
        eventually(lambda: service.prefect.post("flow_runs/filter", flow_runs=restarted | completed), 300)
    models = api.models(workspace=workspace.root).models
    assert [each.name for each in models if "champion" in each.aliases] == ["nightly"]


def test_a_taken_port_and_a_short_password_are_refused(workspace, cli, monkeypatch):
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = ["--prefect-port", free_port(), "--mlflow-port", taken.getsockname()[1], "--workspace", workspace.root]
        done = cli("up", *ports)
        assert_exit(done, 2, f"port {ports[3]}", "--mlflow-port")
        monkeypatch.setenv("MLFLOW_AUTH_ADMIN_PASSWORD", "short")
        assert_exit(cli("up", *ports), 2, "12 characters or more")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cron": "nightly"}, "minute, hour"),
        ({"timezone": "Mars/Olympus"}, "time zone"),
        ({"cron": None}, "either cron or every_seconds"),
        ({"settings": {"minuts": 3}}, "minutes"),
    ],
)
def test_a_bad_schedule_is_named(tmp_path, changes, message):
    (file := tmp_path / "models.yaml").write_text(
        json.dumps({"models": [{"name": "a", "data": "d", "cron": "0 2 * * *"} | changes]})
    )
    with pytest.raises(InputError, match=message):
        load_service(file)

import asyncio
import json
import os
import re
import sqlite3
from pathlib import Path
from uuid import UUID

import httpx
import pytest
from prefect import get_client
from prefect.settings import temporary_settings

from segtrial.errors import InputError
from segtrial.orchestration.artifacts import may_show_scans
from segtrial.orchestration.flow_states import ui_of
from segtrial.orchestration.forms import in_form_words, over_deployment, strip_pasted_text
from segtrial.services import runner
from segtrial.services.environment import Running, service_variables, variables, workspace_variables
from segtrial.services.process import free_port
from segtrial.services.session import flow_session, require_prefect
from segtrial.storage.workspace import Workspace
from tests.processes import PrefectApi


def test_a_proxy_is_not_asked_for_this_machines_servers(prefect_api, workspace, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "intranet")
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{prefect_api}/health")
    with variables(chosen := workspace_variables(workspace)):
        assert httpx.get(f"{prefect_api}/health").is_success
    assert chosen["no_proxy"].startswith("intranet,")


def test_a_job_on_another_node_gets_the_public_address(workspace, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    private, public = ({"MLFLOW_TRACKING_URI": f"http://{host}:5000"} for host in ("127.0.0.1", "login"))
    with workspace.lock("up"):
        Running(variables=private, public=public, host="another node").write(workspace.running)
        assert service_variables(workspace) == public
        Running(variables=private, public=private, host="another node").write(workspace.running)
        with pytest.raises(InputError, match="to that machine only"):
            service_variables(workspace)


@pytest.mark.parametrize(
    ("host", "setting", "sent"),
    [("127.0.0.1", "", True), ("prefect.example", "", False), ("prefect.example", "1", True)],
)
def test_pictures_of_scans_leave_the_machine_only_by_a_setting(monkeypatch, host, setting, sent):
    monkeypatch.setenv("SEGTRIAL_PREFECT_PICTURES", setting)
    with temporary_settings({"api.url": f"https://{host}/api"}):
        assert may_show_scans() == sent


def test_prefect_cloud_has_its_own_address_and_credential():
    place = "accounts/1/workspaces/2"
    assert ui_of(f"https://api.prefect.cloud/api/{place}") == "https://app.prefect.cloud/account/1/workspace/2"
    with pytest.raises(InputError, match="PREFECT_API_KEY"):
        require_prefect(f"http://127.0.0.1:{free_port()}/api/{place}")


def test_two_workspaces_on_one_server_keep_their_own_deployments(prefect_api, tmp_path, clean_environment):
    def serve(name, models):
        model = {"data": str(tmp_path), "cron": "0 2 29 2 *"}
        (file := tmp_path / "models.yaml").write_text(json.dumps({"models": [model | {"name": m} for m in models]}))
        with flow_session(Workspace.open(tmp_path / name)):
            asyncio.run(runner.serve(tmp_path / "ready", file))
        found = PrefectApi(f"{prefect_api}/").deployments()
        return sorted(re.sub(r"-\w+\)", ")", name) for name in found if "retrain " in name and "retrain (" not in name)

    async def stop_at_once(self):
        pass

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "in_own_process", lambda function, *arguments: function(*arguments))
        patch.setattr(runner.Runner, "start", stop_at_once)
        assert serve("a", ["liver", "spleen"]) == ["retrain liver", "retrain spleen"]
        assert serve("b", ["liver"]) == ["retrain liver", "retrain liver (b)", "retrain spleen"]
        assert serve("a", ["liver"]) == ["retrain liver", "retrain liver (b)"]


def test_a_forms_text_is_tidied_and_its_errors_name_fields():
    assert strip_pasted_text((' "/data/my scans"\n', "it's")) == ("/data/my scans", "it's")
    message = "Give --fold all, or run `segtrial check --json`."
    assert in_form_words(message) == "Give settings.fold all, or run `segtrial check --json`."


def test_a_run_that_was_due_in_a_power_cut_is_not_made_up(prefect_api, workspace):
    home = Path(os.environ["PREFECT_HOME"])
    prefect = PrefectApi(f"{prefect_api}/")
    flow = prefect.post("flows/", name="missed")["id"]
    deployment = prefect.post("deployments/", name="missed", flow_id=flow)["id"]
    # Only the server's own scheduler may mark a run as its work.
    late = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2020-01-01T02:00:00Z"}}
    missed, by_hand = (prefect.post(f"deployments/{deployment}/create_flow_run", state=late)["id"] for _ in range(2))
    with sqlite3.connect(home / "prefect.db", timeout=60) as database:
        assert database.execute("UPDATE flow_run SET auto_scheduled = 1 WHERE id = ?", [missed]).rowcount == 1

    async def start():
        async with get_client() as client:
            await runner.cancel_overdue(client, [UUID(deployment)], keep_last=False)

    with flow_session(workspace):
        asyncio.run(start())
    assert [prefect.state(run)["type"] for run in (missed, by_hand)] == ["CANCELLED", "SCHEDULED"]


def test_a_schedules_empty_fields_keep_the_deployments_values():
    deployed = {"data": "a", "settings": {"name": "liver", "minutes": 5, "seed": 1, "window": {"roi": [8, 8, 8]}}}
    dialog = {"name": None, "minutes": None, "steps": 20, "seed": 0, "window": {"roi": None}}
    assert over_deployment({"data": "b", "settings": dialog, "retrain": {"notify": None}}, deployed) == {
        "data": "b",
        "settings": {"name": "liver", "minutes": None, "steps": 20, "seed": 0, "window": {"roi": [8, 8, 8]}},
        "retrain": {"notify": None},
    }

import httpx
import pytest

from segtrial.errors import InputError
from segtrial.services.environment import Running, service_variables, variables, workspace_variables
from segtrial.services.process import free_port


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

"""The Compose file's own commands, environments and health checks, as local processes on a real PostgreSQL."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import pg8000.native
import pytest
import yaml

from segtrial.services.process import free_port
from tests.processes import PrefectApi, eventually, program, started
from tests.support import TINY, load

DOCKER = Path(__file__).parents[2] / "docker"
TEXT = (DOCKER / "compose.yaml").read_text()
SECRETS = {
    "POSTGRES_PASSWORD": "forpostgres",
    "PREFECT_PASSWORD": "forprefect",
    "MLFLOW_PASSWORD": "for-mlflow-only",
    "MLFLOW_SECRET_KEY": "for-flask",
    "SEGTRIAL_DATA": "/data",
}


def test_no_password_has_a_default_and_ports_are_on_loopback():
    assert set(re.findall(r"\$\{(\w+):\?", TEXT)) == set(re.findall(r"\$\{(\w+)", TEXT)) == set(SECRETS)
    for service in yaml.safe_load(TEXT)["services"].values():
        assert service["healthcheck"]["test"]
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))


def localised(root, ports):
    """The services, with the containers' hosts, ports and volumes replaced by local ones."""
    text = re.sub(r"\$\{(\w+):\?[^}]*\}", lambda found: SECRETS[found[1]], TEXT)
    text = re.sub(r"\b(5432|4200|5000)\b", lambda found: str(ports[found[1]]), text)
    text = re.sub(r"(?<=[/@])(postgres|prefect|mlflow)(?=:\d)|0\.0\.0\.0", "127.0.0.1", text)
    text = re.sub(r"(?<= )/(prefect|mlflow|workspace|out)\b", rf"{root}/\1", text)
    return yaml.safe_load(text.replace("/etc/segtrial", str(DOCKER)))["services"]


def start_postgres(service, port, stack):
    folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"))
    initdb, postgres = program("initdb", *folders), program("postgres", *folders)
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    user, password = service["environment"].values()
    (folder / "password").write_text(password)
    # PostgreSQL refuses to run as root.
    owner = {"user": "postgres", "cwd": folder} if os.geteuid() == 0 else {}
    if owner:
        shutil.chown(folder, "postgres")
    options = ["-D", folder / "data", "-U", user, "--pwfile", folder / "password", "-A", "scram-sha-256", "-E", "UTF8"]
    subprocess.run([initdb, *options], check=True, capture_output=True, **owner)
    stack.enter_context(
        started([postgres, "-D", folder / "data", "-h", "127.0.0.1", "-p", port, "-k", folder], **owner)
    )
    check = [program("pg_isready", *folders), *service["healthcheck"]["test"][2:]]
    eventually(lambda: subprocess.run(check, capture_output=True).returncode == 0)
    with pg8000.native.Connection(user, "127.0.0.1", "postgres", port, password) as connection:
        for statement in (DOCKER / "databases.sql").read_text().splitlines():
            connection.run(statement)


@pytest.mark.skipif(sys.platform != "linux", reason="the containers are Linux")
@pytest.mark.long
def test_the_whole_chain_runs_on_postgresql_behind_passwords(phantoms, tmp_path, clean_environment):
    ports = {number: free_port() for number in ("5432", "4200", "5000")}
    services = localised(tmp_path, ports)
    base = clean_environment | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    prefect_url, mlflow_url = (f"http://127.0.0.1:{ports[number]}/api/" for number in ("4200", "5000"))

    def healthy(process, check):
        assert process.poll() is None
        return subprocess.run(check, env=base, capture_output=True).returncode == 0

    def start(*names):
        processes = {}
        for name in names:
            folder = Path(services[name].get("working_dir", tmp_path / "workspace"))
            folder.mkdir(exist_ok=True)
            options = {"env": base | services[name]["environment"], "cwd": folder}
            processes[name] = stack.enter_context(started(services[name]["command"], **options))
        for name, process in processes.items():
            eventually(partial(healthy, process, services[name]["healthcheck"]["test"][1:]))

    with ExitStack() as stack:
        start_postgres(services["postgres"], ports["5432"], stack)
        start("prefect", "mlflow")
        start("runner")
        alias = f"{mlflow_url}2.0/mlflow/registered-models/alias?name=phantoms&alias=champion"
        assert httpx.get(alias).status_code == httpx.post(f"{prefect_url}deployments/filter").status_code == 401

        asking = {"Origin": "https://other.example", "Access-Control-Request-Method": "POST"}
        assert httpx.options(f"{prefect_url}deployments/filter", headers=asking).status_code == 400

        prefect = PrefectApi(prefect_url, ("admin", SECRETS["PREFECT_PASSWORD"]))
        runs = [
            prefect.start("retrain", data=str(phantoms), settings=TINY, retrain={"minimum_dice": 0}),
            prefect.start("validate", data=str(phantoms)),
            prefect.start("compare", data=str(phantoms), settings=TINY, compare={"methods": ["mean-teacher"]}),
            prefect.start("predict", data=str(phantoms / "images"), model="models:/phantoms@champion"),
        ]
        states = [prefect.ended(run) for run in runs]
        assert [state["type"] for state in states] == ["COMPLETED"] * 4, [state["message"] for state in states]
        admin = ("admin", SECRETS["MLFLOW_PASSWORD"])
        assert httpx.get(alias, auth=admin).json()["model_version"]["version"] == "1"
        logged = httpx.post(f"{mlflow_url}2.0/mlflow/runs/search", auth=admin, json={"experiment_ids": ["1"]}).json()
        assert [run["info"]["status"] for run in logged["runs"]] == ["FINISHED"] * 4
        recorded = json.dumps([logged, prefect.post("logs/filter"), prefect.post("artifacts/filter")])
        assert not any(SECRETS[name] in recorded for name in SECRETS if name.endswith("PASSWORD"))
    assert not (tmp_path / "workspace" / "mlflow.db").exists()
    assert (
        np.shape(load(tmp_path / "out" / runs[-1] / "phantom_000.nii.gz"))
        == load(phantoms / "images" / "phantom_000.nii.gz").shape
    )

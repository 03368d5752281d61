"""Real servers and commands as child processes, for the tests."""

import itertools
import json
import os
import pwd
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from segtrial.services.process import free_port

SEGTRIAL = str(Path(sys.executable).with_name("segtrial"))
FINAL = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


def eventually(condition, seconds=240):
    """The first true value of `condition()`. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.3)
    return value


def program(name, *folders):
    """A system program's path. Without it the test skips, unless SEGTRIAL_TEST_ALL says that none may."""
    if found := shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, folders)])):
        return found
    (pytest.fail if os.environ.get("SEGTRIAL_TEST_ALL") else pytest.skip)(f"{name} is not installed")


def as_another_account(*command):
    """Run a program as `nobody`, which only root can do."""
    if os.geteuid() != 0:
        pytest.skip("only root can run a program as another account")
    account = {"user": "nobody", "group": pwd.getpwnam("nobody").pw_gid, "extra_groups": []}
    return subprocess.run(
        list(map(str, command)), cwd="/", env={"PATH": os.defpath}, capture_output=True, text=True, **account
    )


@contextmanager
def started(command, stop=psutil.Process.terminate, **options):
    """A process that has ended, with its children, when the block has."""
    process = psutil.Popen(list(map(str, command)), **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            family = process.children(recursive=True)
            stop(process)
            for survivor in psutil.wait_procs([process, *family], timeout=40)[1]:
                survivor.kill()


class PrefectApi:
    def __init__(self, url, auth=None):
        self.http = httpx.Client(base_url=url, auth=auth, timeout=60)

    def post(self, path, **body):
        # 503 means that its SQLite is busy, and Prefect's own client tries again too.
        reply = eventually(lambda: (reply := self.http.post(path, json=body)).status_code != 503 and reply)
        return reply.raise_for_status().json()

    def deployments(self):
        return {found["name"]: found for found in self.post("deployments/filter")}

    def start(self, deployment, **parameters):
        return self.post(f"deployments/{self.deployments()[deployment]['id']}/create_flow_run", parameters=parameters)[
            "id"
        ]

    def state(self, flow_run):
        return self.http.get(f"flow_runs/{flow_run}").json()["state"]

    def ended(self, flow_run):
        return eventually(lambda: (state := self.state(flow_run))["type"] in FINAL and state)


@contextmanager
def up(workspace, environment, *flags):
    """`segtrial up` on free ports, once it has announced them."""
    ports = ["--prefect-port", free_port(), "--mlflow-port", free_port()]
    command = [SEGTRIAL, "up", "--workspace", workspace.root, "--json", *ports, *flags]
    with started(command, env=environment, stdout=subprocess.PIPE, text=True, cwd=workspace.root) as process:
        addresses = json.loads("".join(itertools.takewhile(lambda line: line != "}\n", process.stdout)) + "}")
        assert "error" not in addresses, addresses
        secret = environment.get("PREFECT_SERVER_API_AUTH_STRING") or "{user}:{password}".format(**addresses)
        prefect = PrefectApi(f"{addresses['prefect_url']}/api/", tuple(secret.split(":")))
        yield SimpleNamespace(**addresses, process=process, prefect=prefect, workspace=workspace)


def artifacts_of(url, flow_run=None, auth=None):
    """The contents of a flow run's artifacts by their keys. By default, those of the run that started last."""
    prefect = PrefectApi(f"{url}/", auth)
    flow_run = flow_run or prefect.post("flow_runs/filter", sort="START_TIME_DESC", limit=1)[0]["id"]
    found = prefect.post("artifacts/filter", artifacts={"flow_run_id": {"any_": [flow_run]}})
    # A task that happens to take long also shows its progress, which has no key.
    return {artifact["key"]: artifact["data"] for artifact in found if artifact["key"]}


@contextmanager
def browser_page(**options):
    """A page in Chromium that reaches this machine only."""
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=program("chromium"), args=quiet).new_page(**options)
        page.route(lambda url: url.startswith("http") and "//127.0.0.1:" not in url, lambda route: route.abort())
        yield page

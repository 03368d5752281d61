"""Run a flow on Dask workers: local processes, SLURM jobs, or the workers of a running scheduler."""

import logging
import os
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from segtrial.errors import InputError, SegtrialError
from segtrial.plugins.loading import Snapshot
from segtrial.services.environment import service_variables, variables
from segtrial.services.process import LOOPBACK
from segtrial.services.session import flow_session
from segtrial.settings import Cluster, Slurm
from segtrial.storage.workspace import Workspace
from segtrial.system.machine import usable_cores

logger = logging.getLogger(__name__)

_FORWARDED_PREFIXES = ("PREFECT_", "MLFLOW_", "SEGTRIAL_", "DO_NOT_TRACK")
# Even without a dashboard a scheduler serves HTTP, by default on port 8787.
_NO_DASHBOARD = {"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"}
_WITHOUT_WORKER_PAGES = "export DASK_DISTRIBUTED__WORKER__HTTP__ROUTES=\"['distributed.http.health']\""
_DASK_SETTINGS = {
    # A long run may lose its worker several times, as SLURM jobs reach their time limit.
    "distributed.scheduler.allowed-failures": 20,
    # Dask's pages have no password, and would show the tasks' names and the log.
    "distributed.scheduler.http.routes": ["distributed.http.health"],
    "distributed.worker.http.routes": ["distributed.http.health"],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1h",
}


@contextmanager
def cluster_session(workspace: Workspace, cluster: Cluster, paths: Sequence[Path | str]) -> Iterator[Callable]:
    """Open a flow session, and yield a function that makes a flow run on the workers.

    The workers must be able to read `paths`.
    """
    if not cluster.remote and cluster.workers == 1:
        with flow_session(workspace):
            yield lambda flow: flow
        return
    with ExitStack() as stack:
        if cluster.remote:
            stack.enter_context(variables(service_variables(workspace, public=True)))
            _require_servers(workspace)
        stack.enter_context(flow_session(workspace))
        try:
            import dask.config
            from distributed import Client
            from prefect_dask import DaskTaskRunner
        except ImportError:
            raise InputError("Workers need Dask. Install segtrial with its `cluster` extra.") from None
        from prefect.settings import get_current_settings

        from segtrial.services.workers import Setup, require_reach

        waiting = {"distributed.scheduler.no-workers-timeout": f"{cluster.wait_minutes} minutes"}
        stack.enter_context(dask.config.set(_DASK_SETTINGS | waiting))
        own = None if cluster.scheduler else stack.enter_context(_start(cluster, workspace))
        try:
            client = stack.enter_context(Client(own or cluster.scheduler, set_as_default=False, timeout=20))
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler answers at {cluster.scheduler}. Check cluster.scheduler.") from error
        shared = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED_PREFIXES)}
        shared["PREFECT_API_URL"] = str(get_current_settings().api.url)
        if cluster.remote:
            shared.pop("SEGTRIAL_THREADS", None)
        local_workers = None if cluster.remote else cluster.workers
        client.register_plugin(Setup(shared, local_workers, usable_cores(), Snapshot.take()))
        client.forward_logging("segtrial", logging.WARNING)
        if cluster.scheduler:
            # The scheduler keeps running after this command, so it must not keep the command's passwords.
            stack.callback(client.unregister_worker_plugin, Setup.name)
            stack.callback(client.unforward_logging, "segtrial")
        logger.info("Waiting for a worker.")
        try:
            client.wait_for_workers(1, timeout=60 * cluster.wait_minutes)
        except TimeoutError:
            raise SegtrialError(
                f"No worker connected within {cluster.wait_minutes:g} minutes. Look at the job queue and at "
                f"{workspace.logs}, or raise cluster.wait_minutes."
            ) from None
        require_reach(client, workspace, [Path(path).expanduser().resolve() for path in paths])
        # The runner gets an address, because Prefect copies it, and a copy loses `cluster=` and starts a local cluster.
        address = own.scheduler_address if own else cluster.scheduler
        runner = DaskTaskRunner(address=address, client_kwargs={"security": client.security})
        yield lambda flow: flow.with_options(task_runner=runner)


def _require_servers(workspace: Workspace) -> None:
    if not os.environ.get("PREFECT_API_URL") or not os.environ.get("MLFLOW_TRACKING_URI", "").startswith("http"):
        raise InputError(
            "Workers on other nodes need a Prefect and an MLflow server, since SQLite must not be opened from "
            f"several nodes. Start `segtrial up --host 0.0.0.0` on {workspace.root}, or set PREFECT_API_URL and an "
            "http(s) MLFLOW_TRACKING_URI."
        )


def _start(cluster: Cluster, workspace: Workspace) -> Any:
    if cluster.slurm:
        return _slurm_jobs(cluster.slurm, cluster.workers, workspace)
    from distributed import LocalCluster

    # TLS is on, because anyone who can reach a scheduler can run code on its workers.
    return LocalCluster(
        n_workers=cluster.workers,
        threads_per_worker=1,
        memory_limit=0,
        host=LOOPBACK,
        security=True,
        scheduler_kwargs=_NO_DASHBOARD,
        silence_logs=logging.CRITICAL,
    )


def _slurm_jobs(slurm: Slurm, count: int, workspace: Workspace) -> Any:
    from dask_jobqueue import SLURMCluster

    if not shutil.which("sbatch"):
        raise InputError("cluster.slurm needs `sbatch`, which is not on the PATH. Run this on a login node.")
    if str(workspace.logs) != shlex.quote(str(workspace.logs)):
        raise InputError(f"{workspace.root}: SLURM job scripts cannot use this path. Use only A-Z, 0-9 and _-./")
    workspace.logs.mkdir(exist_ok=True)
    jobs = SLURMCluster(
        queue=slurm.partition,
        account=slurm.account,
        # Dask sees one core, so that a job trains one run at a time. That run uses all of `job_cpu`.
        cores=1,
        job_cpu=slurm.cores,
        memory=f"{slurm.memory_gb}GB",
        walltime=str(slurm.minutes),
        job_name="segtrial",
        job_extra_directives=[f"--gres=gpu:{slurm.gpus}"] if slurm.gpus else [],
        job_script_prologue=["export PYTHONSAFEPATH=1", _WITHOUT_WORKER_PAGES, *slurm.setup],
        worker_extra_args=["--memory-limit", "0", "--no-dashboard"],
        interface=slurm.interface,
        log_directory=str(workspace.logs),
        security=True,
        shared_temp_directory=str(workspace.logs),
        scheduler_options=_NO_DASHBOARD,
        silence_logs="critical",
    )
    # Dask submits jobs in the background and would not report a refusal, so the job script is tested first.
    dry_run = subprocess.run(["sbatch", "--test-only"], input=jobs.job_script(), capture_output=True, text=True)
    if dry_run.returncode:
        jobs.close()
        raise InputError(f"SLURM refuses the workers' job ({dry_run.stderr.strip()}). Check cluster.slurm.")
    # Adaptive scaling with equal bounds keeps the number of jobs fixed, and replaces a job that ends.
    jobs.adapt(minimum_jobs=count, maximum_jobs=count)
    return jobs

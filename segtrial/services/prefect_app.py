"""Build Prefect's web application for uvicorn. It is a file of its own so that the server imports nothing else."""

from typing import Any

from segtrial.system.start_up import collect_less_garbage


def create_app() -> Any:
    collect_less_garbage()
    from prefect.server.api import server

    return server.create_app()

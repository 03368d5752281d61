"""Prefect's server, as the application that uvicorn is given."""

from typing import Any

from segtrial.system.start_up import collect_less_garbage


def create_app() -> Any:
    collect_less_garbage()
    from prefect.server.api import server

    return server.create_app()

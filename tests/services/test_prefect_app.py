import pytest
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.testclient import TestClient

from segtrial.services import prefect_app


@pytest.mark.parametrize(("busy", "status", "attempts"), [(0, 200, 1), (2, 200, 3), (9, 503, 4)])
def test_a_request_is_repeated_whole_while_the_database_is_busy(monkeypatch, busy, status, attempts):
    # As Prefect's, it answers with a handler for all exceptions.
    app, bodies = FastAPI(exception_handlers={Exception: lambda *_: JSONResponse({}, 503)}), []

    @app.post("/runs")
    async def create(request: Request):
        bodies.append(await request.json())
        if len(bodies) <= busy:
            raise RuntimeError("database is locked")

    async def repeating(scope, receive, send):
        await prefect_app.repeated_while_busy(app, scope, receive, send)

    monkeypatch.setattr(prefect_app, "_PAUSES_SECONDS", (0, 0, 0))
    reply = TestClient(repeating, raise_server_exceptions=False).post("/runs", json={"data": "scans"})
    assert (reply.status_code, bodies) == (status, [{"data": "scans"}] * attempts)

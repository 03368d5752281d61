"""The web server of the review app. It answers nothing without its token.

    python -m segtrial.review.server FOLDER HOST PORT

serves a folder for `segtrial up`, with the token in `SEGTRIAL_REVIEW_TOKEN`.
"""

import os
import secrets
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import parse_qs

import uvicorn
from fastapi import FastAPI, Form, Request
from fastapi.responses import FileResponse, JSONResponse, RedirectResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from segtrial.errors import InputError, SegtrialError
from segtrial.prediction.folder import MaskFolder
from segtrial.review.browser import browser_routes
from segtrial.review.decisions import Outdated, UnknownCase
from segtrial.review.monai_label import monai_label_routes
from segtrial.review.volumes import Volumes

TOKEN = "SEGTRIAL_REVIEW_TOKEN"
FIRST_PORT, _PORTS_TRIED = 8800, 100
MOST_REQUEST_BYTES = 2**31
_MOST_LOGIN_BYTES = 4096
_STATIC = Path(__file__).with_name("static")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_STATUS: dict[type, int] = {UnknownCase: 404, Outdated: 409}
_OPEN_PATHS = ("/auth/", "/auth/token", "/static/login.js", "/static/style.css")
"""What it takes to log in. None of it tells anything about the folder."""


class TokenGuard:
    """Lets a request pass if its path starts with the token, or if it has the token as a bearer.

    The token is in the path because Slicer downloads scans without its login, and a cookie would also be sent to
    every other port of the machine.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app, self.token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        headers, first = Headers(scope=scope), scope["path"].removeprefix("/").partition("/")[0]
        if in_path := _is_same(first, self.token):
            scope["root_path"] = f"/{first}"
        scope["logged_in"] = in_path or _is_same(headers.get("authorization", "").partition(" ")[2], self.token)
        limit = MOST_REQUEST_BYTES if scope["logged_in"] else _MOST_LOGIN_BYTES
        answer = self.app
        if not scope["logged_in"] and scope["path"] not in _OPEN_PATHS:
            answer = self._refusal(scope)
        elif "transfer-encoding" in headers or int(headers.get("content-length", 0)) > limit:
            answer = JSONResponse({"detail": f"A request must state its length, of at most {limit:,} bytes."}, 413)
        await answer(scope, receive, with_headers)

    def _refusal(self, scope: Scope) -> Response:
        if _is_same(parse_qs(scope["query_string"].decode("latin-1")).get("token", [""])[0].strip(), self.token):
            return RedirectResponse(f"/{self.token}/", 303)
        if "text/html" in Headers(scope=scope).get("accept", ""):
            return FileResponse(_STATIC / "login.html", 401)
        return JSONResponse({"detail": "Give the address with the token that segtrial printed."}, 401)


def create_app(out: Path, token: str) -> ASGIApp:
    app, volumes = FastAPI(openapi_url=None), Volumes(MaskFolder(out))
    app.include_router(browser_routes(volumes))
    app.include_router(monai_label_routes(volumes))
    app.mount("/static", StaticFiles(directory=_STATIC))

    @app.get("/")
    def page() -> Response:
        return FileResponse(_STATIC / "index.html")

    @app.get("/auth/")
    def needs_login(request: Request) -> dict[str, bool]:
        return {"enabled": not request.scope["logged_in"]}

    @app.post("/auth/token")
    def log_in(password: Annotated[str, Form()]) -> Any:
        if not _is_same(password, token):
            return JSONResponse({"detail": "The password is the token that segtrial printed."}, 401)
        return {"access_token": token, "token_type": "Bearer"}

    @app.get("/auth/token/valid")
    def is_valid() -> dict[str, bool]:
        return {"valid": True}

    @app.exception_handler(SegtrialError)
    def explain(request: Request, error: SegtrialError) -> Response:
        return JSONResponse({"detail": str(error)}, _STATUS.get(type(error), 400))

    @app.exception_handler(OSError)
    def explain_disk(request: Request, error: OSError) -> Response:
        return JSONResponse({"detail": f"{error.filename}: cannot be used ({error.strerror})."}, 500)

    return TokenGuard(app, token)


def chosen_token() -> str:
    """The token that the environment gives, or a new one."""
    if (token := os.environ.get(TOKEN)) is None:
        return secrets.token_hex(20)
    if len(token) < 16 or not (token.isascii() and token.isalnum()):
        raise InputError(f"{TOKEN} must be 16 or more letters and digits. Correct or unset it.")
    return token


def listening(host: str, port: int | None, first: int = FIRST_PORT) -> socket.socket:
    """Listen on the port, or else on the first free one from `first` on."""
    cause = ""
    for each in range(first, first + _PORTS_TRIED) if port is None else [port]:
        try:
            return socket.create_server((host, each), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except (OSError, OverflowError) as error:
            cause = error.args[-1]
    raise InputError(f"Cannot listen on port {port or first} of {host} ({cause}). Give another --port or --host.")


@contextmanager
def serving(out: Path, token: str, listener: socket.socket) -> Iterator[None]:
    """Serve the folder from a thread, for the length of the block."""
    server = uvicorn.Server(_config(out, token))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def _config(out: Path, token: str) -> uvicorn.Config:
    # A log of the requests would hold the token.
    options: dict[str, Any] = {"access_log": False, "log_config": None, "lifespan": "off", "ws": "none"}
    return uvicorn.Config(create_app(out, token), timeout_graceful_shutdown=10, **options)


def _is_same(given: str, token: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), token.encode())


if __name__ == "__main__":
    uvicorn.Server(_config(Path(sys.argv[1]), os.environ[TOKEN])).run([listening(sys.argv[2], int(sys.argv[3]))])

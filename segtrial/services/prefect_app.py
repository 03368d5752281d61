"""Build Prefect's web application for uvicorn. It is a file of its own so that the server imports nothing else."""

import asyncio
from http import HTTPStatus

from starlette.responses import HTMLResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from segtrial.system.start_up import collect_less_garbage

SIGN_IN = "/sign-in"
# The password follows the #, so it reaches no log. Prefect's page looks for it under this key.
_SIGN_IN_PAGE = """<!doctype html><title>segtrial</title><script>
localStorage.setItem("prefect-password", btoa(decodeURIComponent(location.hash.slice(1))));
location.replace("v2/deployments");
</script>"""
_PAUSES_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4)


def create_app() -> ASGIApp:
    collect_less_garbage()
    from prefect.server.api import server

    prefect = server.create_app()

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] == SIGN_IN:
            await HTMLResponse(_SIGN_IN_PAGE)(scope, receive, send)
        elif scope["type"] == "http":
            await repeated_while_busy(prefect, scope, receive, send)
        else:
            await prefect(scope, receive, send)

    return app


async def repeated_while_busy(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Repeat a request that is answered with 503, as Prefect's own client does and its web page does not.

    SQLite refuses a transaction that has read, and then wants to write after another has. Nothing is changed by it.
    """
    received: list[Message] = []
    for pause in _PAUSES_SECONDS:
        if await _attempt(app, scope, received, receive, send, may_drop=True):
            return
        await asyncio.sleep(pause)
    await _attempt(app, scope, received, receive, send, may_drop=False)


async def _attempt(
    app: ASGIApp, scope: Scope, received: list[Message], receive: Receive, send: Send, may_drop: bool
) -> bool:
    """Whether the answer was sent. `received` is what earlier attempts have read of the request."""
    earlier, dropped = iter(list(received)), False

    async def again() -> Message:
        if (message := next(earlier, None)) is None:
            received.append(message := await receive())
        return message

    async def unless_busy(message: Message) -> None:
        nonlocal dropped
        dropped = dropped or (may_drop and message.get("status") == HTTPStatus.SERVICE_UNAVAILABLE)
        if not dropped:
            await send(message)

    try:
        await app(dict(scope), again, unless_busy)
    except Exception:
        # Starlette raises an error again after it has answered it.
        if not dropped:
            raise
    return not dropped

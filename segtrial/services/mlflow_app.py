"""MLflow's web application with its login. `mlflow server --app-name segtrial` finds it by an entry point."""

from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Receive, Scope, Send


def create_app() -> ASGIApp:
    from mlflow.server import auth

    app = auth.create_app()

    async def under_any_name(scope: Scope, receive: Receive, send: Send) -> None:
        """MLflow refuses its own page's requests unless their origin is listed, and a machine has many names."""
        if scope["type"] == "http" and _is_from_own_page(headers := MutableHeaders(scope=scope)):
            del headers["origin"]
        await app(scope, receive, send)

    return under_any_name


def _is_from_own_page(headers: MutableHeaders) -> bool:
    """A proxy may change the host. Over TLS, the browser itself tells, in a header that no page can set."""
    is_same_host = urlsplit(headers.get("origin", "")).netloc == headers.get("host")
    return is_same_host or headers.get("sec-fetch-site") == "same-origin"

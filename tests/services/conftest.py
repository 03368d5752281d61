import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from segtrial.services.session import flow_session


@pytest.fixture
def webhook(prefect_api, workspace):
    """A notification block named `custom-webhook/lab`, and the messages that it posts to a local server."""
    from prefect.blocks.notifications import CustomWebhookNotificationBlock

    messages = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with flow_session(workspace):
            url = f"http://127.0.0.1:{server.server_port}/"
            CustomWebhookNotificationBlock(name="lab", url=url, json_data={"text": "{{body}}"}).save(
                "lab", overwrite=True
            )
        yield messages
        server.shutdown()

"""The review apps that `segtrial up` serves, one for each scheduled model with incoming scans."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from segtrial.retraining.incoming import outgoing_folder
from segtrial.review.server import FIRST_PORT, TOKEN, chosen_token, listening
from segtrial.services.passwords import kept_passwords
from segtrial.services.process import Server, answers
from segtrial.services.schedules import Service
from segtrial.services.servers import Address
from segtrial.storage.workspace import Workspace


@dataclass(frozen=True)
class ReviewApp:
    model: str
    address: Address
    token: str
    server: Server

    @property
    def url(self) -> str:
        return f"{self.address.public_url}/{self.token}/"

    def is_ready(self) -> bool:
        return answers(f"{self.address.url}/auth/")


def start_review_apps(service: Service, host: str, workspace: Workspace, stack: ExitStack) -> Iterator[ReviewApp]:
    port = FIRST_PORT
    for model in service.models:
        if not (rules := model.settings.retrain).incoming:
            continue
        with listening(host, None, port) as probe:
            address, token = Address(host, probe.getsockname()[1]), _token(workspace)
        arguments = [
            "segtrial.review.server",
            str(outgoing_folder(rules, model.name, workspace)),
            host,
            str(address.port),
        ]
        server = stack.enter_context(Server(f"review-{address.port}", arguments, {TOKEN: token}, workspace))
        app, port = ReviewApp(model.name, address, token, server), address.port + 1
        server.wait_until(app.is_ready)
        yield app


def _token(workspace: Workspace) -> str:
    return chosen_token() if TOKEN in os.environ else kept_passwords(workspace).review

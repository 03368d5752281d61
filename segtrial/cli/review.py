"""`review`."""

import html
import os
import signal
import sys
import tempfile
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from segtrial import api
from segtrial.cli import output
from segtrial.cli.options import CommonFlags
from segtrial.errors import InputError


def review(
    out: Annotated[Path, Parameter(help="A folder of masks that predict or a schedule wrote.")],
    /,
    *,
    accept: Annotated[list[str] | None, Parameter(help="Accept this case's mask, and end. May repeat.")] = None,
    reject: Annotated[list[str] | None, Parameter(help="Reject this case's mask, and end. May repeat.")] = None,
    note: Annotated[str, Parameter(help="A note to keep with those decisions.")] = "",
    by: Annotated[str | None, Parameter(help="Who made them. Default: your account's name.")] = None,
    list_: Annotated[bool, Parameter(name="--list", help="List the cases with their states, and end.")] = False,
    scans: Annotated[Path | None, Parameter(help="A folder to which the scans have moved.")] = None,
    port: Annotated[int | None, Parameter(help="The app's port. Default: the first free one from 8800.")] = None,
    host: Annotated[str, Parameter(help="The address to listen on. Default: 127.0.0.1.")] = "127.0.0.1",
    no_browser: Annotated[bool, Parameter(help="Only print the app's address.")] = False,
    common: CommonFlags = CommonFlags(),
) -> None:
    """Accept, correct or reject predicted masks, in the browser or in 3D Slicer, until Ctrl-C."""
    if scans:
        api.review(out, scans=scans)
    if accept or reject or list_:
        result = api.review(out, accept=accept or (), reject=reject or (), note=note, by=by)
        named = {*(accept or ()), *(reject or ())}
        rows = [
            {
                "Case": row.case,
                "State": row.state,
                "Confidence": "" if row.confidence is None else f"{row.confidence:.2f}",
                "By": row.by,
                "Remarks": " ".join(
                    filter(None, ["; ".join(row.flags), row.note, row.use and f"Retraining: {row.use}."])
                ),
            }
            for row in result.cases
            if list_ or not named.isdisjoint([row.case, row.mask])
        ]
        output.show(result, common, [rows], {"Cases": result.headline()})
        return
    if note or by:
        raise InputError("--note and --by belong to a decision. Give --accept or --reject too.")
    with api.review_app(out, host=host, port=port) as served, tempfile.TemporaryDirectory() as private:
        facts = {"Cases": served.headline(), "Open": served.url, "In Slicer": "give MONAI Label that address"}
        output.show(served, common, facts=facts | {"To stop": "Ctrl-C"})
        has_screen = sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
        if has_screen and not (no_browser or common.json):
            # Every account can read a browser's command line, so the token goes through a file.
            page = Path(private) / "review.html"
            page.write_text(f'<meta http-equiv="refresh" content="0; url={html.escape(served.url or "")}">')
            webbrowser.open(page.as_uri())
        with suppress(KeyboardInterrupt):
            while True:
                signal.pause()

"""The commands that review predicted masks."""

from __future__ import annotations

import getpass
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from segtrial.api.paths import PathOrText
from segtrial.errors import FileError, InputError
from segtrial.text import first_few

if TYPE_CHECKING:
    from segtrial.prediction.folder import MaskFolder
    from segtrial.prediction.listing import Reviews

logger = logging.getLogger(__name__)


def review(
    out: PathOrText,
    *,
    accept: str | Sequence[str] = (),
    reject: str | Sequence[str] = (),
    note: str = "",
    by: str | None = None,
    scans: PathOrText | None = None,
    workspace: PathOrText | None = None,
) -> Reviews:
    """Accept and reject cases of a folder that `predict` wrote, and list all of its cases.

    `by` is the reviewer's name, by default the account's. `scans` is a folder to which the scans have moved. All
    records are in `out`, so no workspace is used.
    """
    from segtrial.prediction.page import write_page
    from segtrial.review.decisions import Reviewer, Ticket, find_case

    folder = _opened(out)
    if scans:
        _follow(folder, Path(scans).expanduser().resolve())
    names = [[each] if isinstance(each, str) else each for each in (accept, reject)]
    if any(names):
        reviewer = Reviewer(folder, by or getpass.getuser(), note)
        with folder.locked():
            records = [each for each in folder.records() if not each.is_removed]
            # All names are looked up first, so that a mistyped one changes nothing.
            accepted, rejected = ({Ticket.of(find_case(records, name)): name for name in own} for own in names)
            if both := accepted.keys() & rejected.keys():
                raise InputError(f"'{accepted[both.pop()]}' cannot be both accepted and rejected. Give it once.")
            for ticket in accepted:
                reviewer.accept(ticket)
            for ticket in rejected:
                reviewer.reject(ticket)
        write_page(folder)
    elif note:
        raise InputError("A note belongs to a decision. Give a case to accept or to reject.")
    return _listed(folder)


@contextmanager
def review_app(out: PathOrText, *, host: str = "127.0.0.1", port: int | None = None) -> Iterator[Reviews]:
    """Serve the review app for the length of a `with` block. The result's `url` opens it, in a browser or in Slicer."""
    from segtrial.prediction.page import write_page
    from segtrial.review.server import chosen_token, listening, serving
    from segtrial.services.servers import Address

    folder, token = _opened(out), chosen_token()
    cases = _listed(folder)
    with listening(host, port) as listener:
        url = f"{Address(host, listener.getsockname()[1]).public_url}/{token}/"
        try:
            with serving(folder.root, token, listener):
                yield cases.model_copy(update={"url": url})
        finally:
            write_page(folder)


def _opened(out: PathOrText) -> MaskFolder:
    from segtrial.prediction.folder import MaskFolder

    folder = MaskFolder(Path(out).expanduser().absolute())
    if not folder.record_files():
        raise FileError(
            folder.root,
            "holds no records of predictions. Give the folder that `segtrial predict` wrote. If its masks were copied "
            "without the hidden .review, copy that too, or predict into it again.",
        )
    return folder


def _follow(folder: MaskFolder, scans: Path) -> None:
    from segtrial.prediction.relocating import follow_scans

    if not scans.is_dir():
        raise FileError(scans, "is not a folder. Give the one that holds the scans now.")
    if lost := [record.case for record in follow_scans(folder, scans) if not record.is_of(record.scans)]:
        logger.warning("%s does not hold the scans of %s.", scans, first_few(lost))


def _listed(folder: MaskFolder) -> Reviews:
    from segtrial.prediction.listing import Reviews, case_rows

    return Reviews(
        cases=tuple(case_rows([each for each in folder.records() if not each.is_removed], folder.schedule()))
    )

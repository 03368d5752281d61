"""summary.csv and review.html for a folder of predicted masks."""

import hashlib
import itertools
import logging
import shlex
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2

from segtrial.data.cases import case_name
from segtrial.data.findings import Finding
from segtrial.data.labels import hex_colour
from segtrial.data.predicted import remember_predictions
from segtrial.evaluation.thumbnails import SIDE
from segtrial.prediction.folder import RECORDS_FOLDER, MaskFolder
from segtrial.prediction.listing import CaseRow, case_rows
from segtrial.prediction.records import CaseReview, Event
from segtrial.prediction.results import Predictions
from segtrial.storage.records import atomic_write, digest
from segtrial.storage.tables import to_csv
from segtrial.storage.workspace import Workspace
from segtrial.text import format_amount

logger = logging.getLogger(__name__)

MOST_CASES = 2000
"""The most cases that the page shows. summary.csv has all."""


def with_review(result: Predictions, source: Path, out: Path, workspace: Workspace) -> Predictions:
    """Finish a prediction of the scans in `source`: remember its masks, record its failures, and write both files."""
    remember_predictions(result.traces, workspace)
    if out.is_file() or (case_name(out) and not out.is_dir()):
        return result
    folder = MaskFolder(out)
    _record_failures(folder, source.absolute(), result.errors)
    return result.model_copy(update=write_page(folder))


def write_page(folder: MaskFolder) -> dict[str, Path]:
    """Write both files for all cases of the folder, if it has any. Returns their paths."""
    if not folder.own.is_dir():
        return {}
    with folder.locked():
        records, schedule = [each for each in folder.records() if not each.is_removed], folder.schedule()
        if not records and not (folder.root / "review.html").exists():
            return {}
        standing = [each for each in records if each.is_predicted(each.latest.mark) and each.state != "rejected"]
        rows = dict(zip((each.key for each in records), case_rows(records, schedule), strict=True))
        shown = [each for each in standing if each.state == "waiting"]
        for each in shown:
            del rows[each.key]
        page = _page(folder.root, shown, list(rows.values()), schedule.model if schedule else "")
        summary = to_csv([label.row() for each in standing for label in each.assessment.labels])
        return {
            "summary": _replace(folder.root / "summary.csv", summary),
            "review": _replace(folder.root / "review.html", page),
        }


def _page(out: Path, waiting: Sequence[CaseReview], others: Sequence[CaseRow], scheduled: str) -> str:
    legends = [list(each.assessment.legend.values()) for each in waiting]
    names = dict.fromkeys((name, index) for legend in legends for index, name in enumerate(legend))
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True).render(
        folder=out,
        format_amount=format_amount,
        command=f"segtrial review {shlex.quote(str(out))}",
        reviews=waiting[:MOST_CASES],
        count=len(waiting),
        failed=[row for row in others if row.state == "failed"],
        decided=[row for row in others if row.state != "failed"],
        flagged=sum(bool(each.assessment.flags) for each in waiting),
        legend=list(names),
        colours=[hex_colour(index) for index in range(max(map(len, legends), default=0))],
        side=SIDE,
        scheduled=scheduled,
    )


def _record_failures(folder: MaskFolder, source: Path, errors: Sequence[Finding]) -> None:
    """Record the scans that failed, and forget the failures that no longer hold."""
    if not (errors or folder.own.is_dir()):
        return
    with folder.locked():
        records = folder.records()
        masked = {path for each in records if each.mask and not each.is_removed for path in each.scans}
        for each in records:
            is_over = each.latest.origin == digest(source) or each.scans[0] in masked or not each.scans[0].exists()
            if each.state == "failed" and is_over:
                folder.forget(each)
        for error in errors:
            path = Path(error.file).absolute()
            folders = path.parent.relative_to(source).parts if source in path.parents else ()
            event = Event(
                action="failed", state="failed", by="", note=f"The scan {error.message}", origin=digest(source)
            )
            folder.store(
                CaseReview(case="_".join([*folders, case_name(path) or path.name]), scans=(path,), history=(event,))
            )


def _replace(path: Path, text: str) -> Path:
    """A file that is not the one written last time may hold someone's notes, so it is kept under another name."""
    content, receipt = text.encode(), path.parent / RECORDS_FOLDER / f"{path.name}.sha256"
    if path.exists():
        written = receipt.read_text().split() if receipt.exists() else []
        if not path.is_file() or hashlib.sha256(path.read_bytes()).hexdigest() not in written:
            names = (path.with_stem(f"{path.stem}-kept-{number}") for number in itertools.count(1))
            kept = path.rename(next(name for name in names if not name.exists()))
            logger.warning("%s was not as predict left it, so it is now %s.", path, kept.name)
    # The receipt comes first and keeps its past, so that a call which is stopped between the two does no harm.
    with receipt.open("a") as file:
        file.write(hashlib.sha256(content).hexdigest() + "\n")
    with atomic_write(path) as file:
        file.write(content)
    return path

"""summary.csv and review.html for a folder of predicted masks."""

import hashlib
import itertools
import logging
from importlib import resources
from pathlib import Path

import jinja2

from segtrial.data.labels import hex_colour
from segtrial.data.predicted import remember_predictions
from segtrial.evaluation.thumbnails import SIDE
from segtrial.prediction.records import RECORDS_FOLDER, Predictions, reviews_in
from segtrial.storage.records import atomic_write
from segtrial.storage.tables import to_csv
from segtrial.storage.workspace import Workspace

logger = logging.getLogger(__name__)

MOST_CASES = 2000
"""The most cases that the page shows. summary.csv has all."""


def with_review(result: Predictions, out: Path, workspace: Workspace, scheduled: str = "") -> Predictions:
    """Write both files for every uncorrected mask in `out`, also of earlier calls, and remember the new masks.

    `scheduled` is the name of the model whose retraining takes corrections from this folder, if there is one.
    """
    remember_predictions(result.marks, workspace)
    if not (every := reviews_in(out)):
        return result
    reviews = [review for review in every if not review.is_corrected(out)]
    names = dict.fromkeys((name, index) for review in every for index, name in enumerate(review.legend))
    source = resources.files(__package__).joinpath("review.html").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True).render(
        folder=out,
        reviews=reviews[:MOST_CASES],
        count=len(reviews),
        corrected=len(every) - len(reviews),
        flagged=sum(bool(review.flags) for review in reviews),
        legend=list(names),
        colours=[hex_colour(index) for index in range(max(index for _, index in names) + 1)],
        side=SIDE,
        scheduled=scheduled,
    )
    summary = to_csv([label.row() for review in reviews for label in review.labels])
    paths = {"summary": _replace(out / "summary.csv", summary), "review": _replace(out / "review.html", page)}
    return result.model_copy(update=paths)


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

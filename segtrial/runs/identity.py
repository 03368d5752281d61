"""What makes two runs the same run, which is then resumed or reused."""

import functools
import hashlib
from pathlib import Path

from segtrial.data.survey import Survey
from segtrial.errors import SegtrialError
from segtrial.registration.pairs import PairSplit
from segtrial.settings import Registration, Settings
from segtrial.storage.records import digest
from segtrial.training.plugins_used import plugin_digest
from segtrial.training.records import Recipe

PACKAGE = Path(__file__).resolve().parents[1]


@functools.cache
def source_digest() -> str:
    """A hash of segtrial's own code."""
    content = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*.py")):
        content.update(path.relative_to(PACKAGE).as_posix().encode() + path.read_bytes())
    return content.hexdigest()[:20]


def code_digest(settings: Settings) -> str:
    """A hash of all the code that a run with these settings uses."""
    return digest(source_digest(), plugin_digest(settings))


def require_same_code(settings: Settings, at_start: str) -> None:
    """Refuse to run if the code has changed since the comparison began, when its digest was `at_start`."""
    if code_digest(settings) != at_start:
        raise SegtrialError(
            "segtrial's or a plug-in's source changed during the comparison, so this run would not match the others. "
            "Restore it to keep the finished runs, and run the command again."
        )


def run_identity(recipe: Recipe) -> str:
    """The name of a segmentation run's folder."""
    return digest(recipe.inputs, source_digest())


def registration_identity(settings: Settings, options: Registration, survey: Survey, pairs: PairSplit) -> str:
    """The name of a registration run's folder."""
    # The validation's batch changes only its speed.
    requested = options.model_dump(mode="json", exclude={"validation_batch"})
    return digest(settings, requested, survey.digest(), pairs.digest(), source_digest())

"""Let a model's champion segment the scans that have arrived since last time."""

import logging
from pathlib import Path

from segtrial.config import Retraining, Settings
from segtrial.data.layouts import find_cases
from segtrial.experiments.incoming import Incoming
from segtrial.inference.predict import predict_files
from segtrial.inference.predictions import Predictions
from segtrial.inference.segmenter import Segmenter
from segtrial.orchestration.artifacts import show_least_trusted
from segtrial.orchestration.stage import progress, uncached_task
from segtrial.reporting.review import with_review
from segtrial.tracking.champion import current_champion, read_version
from segtrial.tracking.store import Store
from segtrial.workspace import Workspace

logger = logging.getLogger(__name__)


@uncached_task
def segment_incoming(
    incoming: Incoming, data: Path, name: str, settings: Settings, rules: Retraining, workspace: Path
) -> Predictions | None:
    """None if there is no champion, or no new scan."""
    store = Store.open(Workspace(workspace))
    if not (version := current_champion(store, name).champion_version):
        logger.warning("'%s' has no champion yet, so the scans in %s wait.", name, incoming.scans)
        return None
    champion = read_version(store, name, version)
    labelled = {case.images[0] for case in find_cases(data, settings.reading).cases if case.label}
    if not (new := incoming.new_scans(champion.card.channels, rules.settle_seconds, labelled)):
        logger.info("%s holds no new scan.", incoming.scans)
        # The page drops the masks that were corrected since.
        nothing = Predictions(outputs=(), probabilities=(), errors=(), warnings=(), windows=())
        with_review(nothing, incoming.masks, store.workspace, scheduled=name)
        return None
    with progress("Predicting") as update:
        result = predict_files([Segmenter.load(champion)], incoming.scans, incoming.masks, progress=update, only=new)
    result = with_review(result, incoming.masks, store.workspace, scheduled=name)
    show_least_trusted(result)
    return result

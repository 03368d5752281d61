"""A data folder into which scans are still arriving."""

import time

from segtrial.data.cases import Dataset
from segtrial.data.facts import file_states
from segtrial.data.scans import Finding


def settled(dataset: Dataset, seconds: float) -> tuple[Dataset, list[Finding]]:
    """Set aside the cases whose files change while they are watched. Only recent changes cause a wait."""
    before = {case.name: file_states(case) for case in dataset.cases}
    newest = max((modified for states in before.values() for _, modified in states), default=0)
    if time.time() - newest / 1e9 < seconds:
        time.sleep(seconds)
    changing = [case for case in dataset.cases if file_states(case) != before[case.name]]
    message = "is still being written, and is left for next time."
    still = tuple(case for case in dataset.cases if case not in changing)
    return dataset.model_copy(update={"cases": still}), [
        Finding(file=str(c.images[0]), message=message) for c in changing
    ]

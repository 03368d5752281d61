"""Masks that segtrial predicted and nobody corrected. They may be learned from, but are never a reference.

A predicted file says so in its header. A viewer may drop that when it saves, so the workspace also remembers marks.
"""

from collections.abc import Iterable

from segtrial.data.facts import CaseFacts
from segtrial.data.masks import empty_mark
from segtrial.storage.workspace import Workspace


def remember_predictions(marks: Iterable[str], workspace: Workspace) -> None:
    """Record the `mask_mark` of each predicted mask, if the workspace exists. A prediction does not create one."""
    if workspace.marker.exists():
        workspace.predicted.mkdir(exist_ok=True)
        for path in (workspace.predicted / mark for mark in marks):
            if not path.exists():
                path.touch()


def with_prediction_noted(case: CaseFacts, workspace: Workspace) -> CaseFacts:
    if not (case.mask and case.case.label):
        return case
    if not (path := workspace.predicted / (case.mask.mark or empty_mark(case.name, case.image.shape))).exists():
        return case
    # A mask that is older than the prediction is no copy of it. The model has then drawn it perfectly.
    if case.case.label.stat().st_mtime_ns < path.stat().st_mtime_ns:
        return case
    return case.model_copy(update={"mask": case.mask.model_copy(update={"predicted": True})})

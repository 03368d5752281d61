"""Write the masks of a data set's own cases, as a cross-validation does."""

from pathlib import Path

import numpy as np

from segtrial.data.facts import CaseFacts, read_again
from segtrial.data.formats import digest_of_files
from segtrial.data.masks import mask_mark
from segtrial.data.predicted import Trace, remember_predictions
from segtrial.inference.segmenter import Segmenter
from segtrial.prediction.outputs import Origin, mask_name, mask_output, write_output
from segtrial.storage.workspace import Workspace


def write_case_mask(folder: Path, model: Segmenter, workspace: Workspace, case: CaseFacts, mask: np.ndarray) -> None:
    """Write a mask that is in RAS order on its scan's own grid, signed as a prediction. An edited one is refused."""
    scan, labels, origin = (
        read_again(case),
        model.card.labels,
        Origin.of_scan([model], digest_of_files(case.case.images)),
    )
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / mask_name(case.name, case.case.images, "same", labels)
    write_output(
        target, mask_output(scan.as_stored(mask), scan, labels.names, str(origin), regions=labels.regions), origin
    )
    # If it equals its reference, as two empty masks do, a later copy of that would be taken for a prediction.
    if not case.mask or mask_mark(mask) != case.mask.mark:
        remember_predictions([Trace.of(case.name, mask)], workspace)

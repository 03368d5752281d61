"""Draw a comparison's worst cases, with the methods side by side."""

import base64
from collections import defaultdict
from pathlib import Path

import numpy as np

from segtrial.evaluation.pictures import Section, draw_side_by_side
from segtrial.evaluation.plots import case_dice
from segtrial.evaluation.study import Entry, Picture, method_title
from segtrial.inference.model import SavedModel
from segtrial.inference.segmenter import Segmenter
from segtrial.tasks.stage import uncached_task
from segtrial.training.run import Run
from segtrial.training.validation import Validator

_CASES = 3


@uncached_task
def illustrate(folders: list[Path], entries: list[Entry]) -> Picture:
    """The runs in `folders` share a fold and a seed. The cases are those with the lowest Dice over all of them."""
    first = entries[0].result
    dice = [case_dice([entry]) for entry in entries]
    shared = sorted(set.intersection(*map(set, dice)))
    worst = sorted(shared, key=lambda key: np.mean([each[key] for each in dice]))[:_CASES]
    rows: dict[str, dict[str, Section]] = defaultdict(dict)
    for run, entry, scores in zip(map(Run, folders), entries, dice, strict=True):
        model = SavedModel.read(run.model)
        validator = Validator(Segmenter.load(model), run.workspace)
        cases = {case.facts.name: case for case in run.prepared(model.card, run.read().split.validation)}
        for name, seed in worst:
            title = f"{method_title(entry.arm.method)}: Dice {scores[name, seed]:.2f}"
            rows[name][title] = validator.outlined(cases[name]).section()
    caption = f"{entries[0].arm.setting()}, fold {first.fold}, seed {first.seed}"
    return Picture(caption=caption, png_base64=base64.b64encode(draw_side_by_side(rows)).decode())

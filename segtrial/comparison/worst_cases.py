"""A comparison's worst cases, with the methods side by side."""

import base64
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from segtrial.comparison.design import RunSpec
from segtrial.comparison.summary import Picture, case_dice
from segtrial.data.survey import Survey
from segtrial.evaluation.pictures import Slice, draw_side_by_side
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.validation import Validator, prepare_cases
from segtrial.models.saved import SavedModel
from segtrial.runs.folder import RunFolder
from segtrial.training.methods import find_method

_MOST_PICTURES, _CASES = 6, 3


def runs_to_draw(specs: Sequence[RunSpec], folders: Mapping[str, Path]) -> dict[str, list[Path]]:
    """For each variant and number of labelled scans, the finished runs of its first fold and seed, by a caption."""
    first: dict[str, str] = {}
    groups = defaultdict(list)
    for spec in (spec for spec in specs if spec.name in folders):
        caption = f"{spec.arm.setting()}, fold {spec.settings.fold}, seed {spec.settings.seed}"
        has_foreground = any(row.reference_ml for row in RunFolder(folders[spec.name]).summary().result.cases)
        if has_foreground and first.setdefault(spec.arm.setting(), caption) == caption:
            groups[caption].append(folders[spec.name])
    return dict(list(groups.items())[:_MOST_PICTURES])


def draw_worst_cases(survey: Survey, runs: Sequence[RunFolder], caption: str) -> list[Picture]:
    """A picture for each of the cases with the lowest Dice over all the runs, which share a fold and a seed."""
    summaries = [run.summary() for run in runs]
    dice = [case_dice([summary]) for summary in summaries]
    shared = sorted(set.intersection(*map(set, dice)))
    worst = sorted(shared, key=lambda key: np.mean([each[key] for each in dice]))[:_CASES]
    facts = survey.named(name for name, _ in worst)
    rows: dict[str, dict[str, Slice]] = defaultdict(dict)
    for run, summary, scores in zip(runs, summaries, dice, strict=True):
        validator = Validator(Segmenter.load(SavedModel.read(run.model)), run.workspace)
        cases = prepare_cases(validator.segmenter, facts, run.workspace)
        for key, case in zip(worst, cases, strict=True):
            title = f"{find_method(summary.arm.method).title}: Dice {scores[key]:.2f}"
            rows[case.facts.name][title] = validator.volumes(case).best_slice()
    pngs = [draw_side_by_side({name: views}) for name, views in rows.items()]
    return [Picture(caption=caption, png_base64=base64.b64encode(png).decode()) for png in pngs]

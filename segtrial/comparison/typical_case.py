"""The case that shows what a comparison's best method gains."""

from collections.abc import Mapping
from pathlib import Path

from segtrial.comparison.summary import ComparisonSummary, case_dice
from segtrial.data.survey import Survey
from segtrial.evaluation.slices import TypicalCase
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.validation import Validator, prepare_cases
from segtrial.models.saved import SavedModel
from segtrial.runs.folder import RunFolder
from segtrial.runs.results import Arm, run_name


def typical_case(survey: Survey, summary: ComparisonSummary, folders: Mapping[str, Path]) -> TypicalCase | None:
    """Segment the scan whose gain is the median over all cases and seeds, with the baseline and the best method."""
    if not (contrasts := summary.leading_contrasts()):
        return None
    best = max(contrasts, key=lambda each: each.difference.mean)
    arms = [Arm(best.variant, best.labelled, method) for method in (summary.baseline, best.method)]
    before, after = (case_dice(summary.arms()[arm]) for arm in arms)
    ranked = sorted(before.keys() & after.keys(), key=lambda key: (after[key] - before[key], key))
    name, seed = key = ranked[(len(ranked) - 1) // 2]
    volumes = {}
    for arm, dice in zip(arms, (before, after), strict=True):
        result = next(run.result for run in summary.arms()[arm] if key in case_dice([run]))
        run = RunFolder(folders[run_name(arm, result.fold, seed)])
        validator = Validator(Segmenter.load(SavedModel.read(run.model)), run.workspace)
        (case,) = prepare_cases(validator.segmenter, survey.named([name]), run.workspace)
        volumes[f"{summary.titles[arm.method]}: Dice {dice[key]:.2f}"] = validator.volumes(case)
    return TypicalCase(name, volumes)

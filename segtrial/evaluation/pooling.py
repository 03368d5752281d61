"""Join the scores of a cross-validation's folds."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from segtrial.evaluation.scores import Scores
from segtrial.evaluation.suspicions import score_warnings


def pooled_over_folds(folds: Sequence[Scores], trainings: Mapping[object, Sequence[str]]) -> Scores:
    """The scores of all folds' cases. `trainings` has the warnings of each fold's run, by the fold's number.

    What those said of a fold's scores is judged again for the whole. The pictures are those of the worst and the best
    case.
    """
    rows = sorted((row for fold in folds for row in fold.cases), key=lambda row: (row.case, row.label))
    pooled = Scores(
        cases=tuple(rows),
        label_names=folds[0].label_names,
        scored_cases=tuple(sorted(case for fold in folds for case in fold.scored_cases)),
        boxes=tuple(box for fold in folds for box in fold.boxes),
        undrawn=sum((Counter(fold.undrawn) for fold in folds), Counter[int]()),
        lesion_labels=folds[0].lesion_labels,
    )
    concerned = defaultdict(list)
    for fold, (number, warnings) in zip(folds, trainings.items(), strict=True):
        for warning in (each for each in warnings if each not in fold.warnings):
            concerned[warning].append(str(number))
    own = [f"Fold {', '.join(numbers)}: {warning}" for warning, numbers in concerned.items()]
    pictures = {}
    if drawn := [fold for fold in folds if fold.pictures]:
        pictures["worst"] = min(drawn, key=lambda fold: fold.ranked_cases()[0][1]).pictures["worst"]
        pictures["best"] = max(drawn, key=lambda fold: fold.ranked_cases()[-1][1]).pictures["best"]
    return pooled.model_copy(update={"warnings": (*score_warnings(pooled), *own), "pictures": pictures})

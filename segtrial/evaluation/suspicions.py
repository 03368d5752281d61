"""Results that are too good or too bad to be taken as they stand."""

from collections.abc import Iterator, Mapping

from segtrial.evaluation.scores import Scores

_TOO_GOOD = 0.99
_FEW_CASES = 5
_COLLAPSED, _FLOODED = 0.1, 4.0
"""The pseudo-labels' foreground, as a multiple of the true foreground in the labelled patches."""


def doubt_scores(scores: Scores) -> Iterator[str]:
    count = len(scores.scored_cases)
    if 0 < count < _FEW_CASES:
        yield f"Only {count} case(s) were scored, so the figures may be far off. Hold out at least {_FEW_CASES}."
    means = scores.by_label()
    for value, name in scores.label_names.items() if count else ():
        rows = [row for row in scores.cases if row.label == value]
        if not any(row.reference_ml for row in rows):
            yield f"No validation case holds '{name}', so nothing shows whether it is found. Try another fold."
        elif not any(row.predicted_ml for row in rows):
            yield f"Every prediction of '{name}' is empty. Train longer, or look at its masks with `segtrial check`."
        elif (dice := means[value]["dice"]) > _TOO_GOOD:
            yield (
                f"Dice of '{name}' is {dice:.4f}, which is more than two people agree. Check that no copy of "
                "these scans was trained on, and that the images do not show the masks."
            )


def doubt_pseudo_labels(last_epoch: Mapping[str, float]) -> Iterator[str]:
    pseudo, true = last_epoch.get("guess/foreground_share"), last_epoch.get("guess/labelled_foreground_share")
    if pseudo is not None and true and not _COLLAPSED <= pseudo / true <= _FLOODED:
        yield (
            f"The pseudo-labels collapsed: {pseudo:.2%} of the unlabelled patches is foreground, against {true:.2%} "
            "of the labelled ones. Train longer, or lower unlabelled_weight."
        )

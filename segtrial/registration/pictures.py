"""A picture of one registration: the fixed, moving and warped scans, and the deformed grid."""

import io

import numpy as np
from matplotlib.figure import Figure

from segtrial.evaluation.pictures import colour_of
from segtrial.registration.fields import enlarged, warp
from segtrial.registration.pairs import Pair
from segtrial.registration.placing import OUTSIDE
from segtrial.registration.results import PairScores
from segtrial.registration.scoring import PairValidator

_LINES = 14


def draw_pairs(validator: PairValidator, scores: PairScores) -> dict[str, bytes]:
    """PNGs of the worst, median and best pair: by Dice, or without masks by how much they are deformed."""
    dice = {pair: np.mean([label.dice for label in pair.labels]) for pair in scores.pairs if pair.labels}
    ranked = sorted(dice or scores.pairs, key=lambda pair: dice[pair] if dice else -pair.log_jacobian_sd)
    pictures = {}
    for rank, position in ({"worst": 0, "median": len(ranked) // 2, "best": -1} if ranked else {}).items():
        score = ranked[position]
        [(pair, fields)] = validator.fields([Pair(score.moving, score.fixed)])
        title = f"{pair.moving} onto {pair.fixed}" + (f", Dice {dice[score]:.3f}" if dice else "")
        pictures[rank] = _draw(title, validator, pair, fields.field)
    return pictures


def _draw(title: str, validator: PairValidator, pair: Pair, coarse: np.ndarray) -> bytes:
    card, (moving, fixed) = validator.registrar.card, (validator.volumes[name] for name in pair)
    field = enlarged(coarse[None], card.coarsening)
    warped = warp(np.asarray(moving.image)[None], field)[0].numpy()
    reference = np.where(fixed.classes == OUTSIDE, 0, fixed.classes)
    centre = np.argwhere(reference if reference.any() else fixed.classes != OUTSIDE).mean(axis=0).round().astype(int)
    positions = np.moveaxis(np.indices(card.plan.patch), 0, -1) + field[0].numpy()
    axes = [axis for axis in (2, 0) if min(np.delete(card.plan.patch, axis)) > 1] or [1]
    figure = Figure(figsize=(8.4, 2.4 * len(axes) + 0.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    low, high = np.percentile(fixed.image[..., 0], [0.5, 99.5])
    for row, axis in zip(figure.subplots(len(axes), 4, squeeze=False), axes, strict=True):
        plane = (slice(None),) * axis + (centre[axis],)
        aspect = np.divide(*np.delete(card.spacing, axis)[::-1])
        for panel, image in zip(row, (fixed.image, moving.image, warped), strict=False):
            panel.imshow(image[plane][..., 0].T, "gray", origin="lower", vmin=low, vmax=high, aspect=aspect)
            for index in np.unique(reference[plane])[1:]:
                panel.contour((reference[plane] == index).T, [0.5], colors=colour_of(int(index)), linewidths=1)
        points = np.delete(positions[plane], axis, axis=-1)
        step = max(1, max(points.shape[:2]) // _LINES)
        for lines in (points[::step].transpose(1, 0, 2), points[:, ::step]):
            row[3].plot(lines[..., 0], lines[..., 1], color="black", linewidth=0.6)
        row[3].set(aspect=aspect, xlim=row[0].get_xlim(), ylim=row[0].get_ylim())
        for panel, name in zip(row, ("fixed", "moving", "warped", "deformed grid"), strict=True):
            panel.set(title=name, xticks=[], yticks=[])
    if reference.any():
        figure.supxlabel("The outlines are those of the fixed scan's mask.", fontsize=9)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    return png.getvalue()

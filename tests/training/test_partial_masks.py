import numpy as np
import pytest

from segtrial import library
from segtrial.data.labels import UNKNOWN_CLASS
from segtrial.data.organs import label_kinds
from segtrial.inference.validation import Validator
from segtrial.models.saved import SavedModel
from segtrial.networks.runtime import tf
from segtrial.planning.budget import Budget
from segtrial.planning.stages import choose_stages
from segtrial.training.losses import one_hot, segmentation_losses, with_undrawn_as_background
from segtrial.training.pseudo_label_metrics import pseudo_label_fractions, pseudo_label_metrics
from tests.support import assert_same_arrays, blob, for_blobs, learner_for, save, set_up, thresholding, tiny


def write_partial(data, hidden_seed):
    """Odd cases are drawn on every other slice, and even ones for label 1 alone. The rest of each mask is noise."""
    lines = ["image,label,drawn,split"]
    for index in range(6):
        image, mask = blob(index, values=(1, 2))
        if index % 2:
            mask[..., ::2] = 9
        else:
            mask = np.where(mask == 1, 1, 2 * np.random.default_rng(hidden_seed).integers(0, 2, mask.shape))
        save(data / f"{index}.nii.gz", image)
        save(data / f"{index}_mask.nii.gz", mask.astype(np.uint8))
        lines.append(f"{index}.nii.gz,{index}_mask.nii.gz,{'' if index % 2 else 1},{'val' if index > 3 else 'train'}")
    (data / "list.csv").write_text("\n".join(lines))
    return data / "list.csv"


def test_what_a_mask_holds_where_it_is_not_drawn_changes_no_weight_and_no_score(tmp_path, workspace):
    settings, outcomes = for_blobs(ignore_value=9, method="mean-teacher"), []
    for seed in range(2):
        prepared = library.prepare(write_partial(tmp_path / f"data{seed}", seed), settings, workspace=workspace.root)
        trained = library.train_model(prepared, tmp_path / f"run{seed}")
        validator = Validator(thresholding(prepared.card, level=1.5), workspace)
        scores = validator.score(prepared.cached(prepared.data.split.validation), 2.0)
        outcomes.append((SavedModel.read(trained.model).weights, scores))
    assert_same_arrays(outcomes[0][0], outcomes[1][0])
    assert outcomes[0][1] == outcomes[1][1]
    assert [(row.case, row.label, row.partial) for row in scores.cases] == [
        ("4", 1, False),
        ("5", 1, True),
        ("5", 2, True),
    ]
    assert (scores.summary()["both_empty"], scores.summary()["partial"], scores.cases[-1].dice) == (0, 3, 2 / 3)
    # No scan is unlabelled, so these come from the partly drawn ones.
    assert "guess/foreground_share" in trained.epochs[-1].metrics


@pytest.mark.parametrize("loss", ["dice-ce", "plain-dice-ce"])
def test_the_reference_under_unknown_voxels_changes_no_gradient(loss):
    from segtrial.plugins.catalogue import find

    rng, shape = np.random.default_rng(0), (2, 4, 4, 4)
    logits, valid = tf.Variable(rng.normal(size=(*shape, 3)), dtype=tf.float32), rng.random(shape) < 0.3
    known, gradients = rng.integers(0, 2, shape), []
    for hidden in (0, 2, rng.integers(0, 3, shape)):
        with tf.GradientTape() as tape:
            targets = one_hot(np.where(valid, known, hidden), 3)
            total = sum(find("loss", loss).function(logits, targets, tf.cast(valid, tf.float32)).values())
        gradients.append(tape.gradient(total, logits).numpy())
    assert all(np.array_equal(gradients[0], other) for other in gradients)
    assert (gradients[0][valid].all(), gradients[0][~valid].any()) == (True, False)


def test_an_undrawn_label_is_as_good_as_background_and_a_drawn_one_is_not():
    classes, undrawn = tf.zeros((1, 1, 1, 1), tf.uint8), tf.constant([[False, False, True]])

    def cross_entropy(probabilities):
        logits = with_undrawn_as_background(tf.math.log([[[[probabilities]]]]), classes, undrawn)
        return float(segmentation_losses(logits, one_hot(classes, 3))["cross_entropy"])

    assert cross_entropy([0.1, 0.2, 0.7]) == pytest.approx(-np.log(0.8), rel=1e-5)
    assert cross_entropy([0.7, 0.2, 0.1]) == pytest.approx(-np.log(0.8), rel=1e-5)
    assert cross_entropy([0.1, 0.7, 0.2]) == pytest.approx(-np.log(0.3), rel=1e-5)


def test_mixmatch_does_not_teach_what_an_unknown_partner_hides(data, workspace):
    settings = for_blobs(ignore_value=9, method="mixmatch", batch=2)
    _, _, card, patches = set_up(write_partial(data, 0), workspace, settings)
    group = patches.group(0)
    # Each unlabelled patch is blended with a labelled one.
    draws = np.array([[0.9, 0.8, 0], [0.9, 0.9, 0], [0.9, 0.1, 0], [0.9, 0.2, 0]], np.float32)
    learner = learner_for(card, settings)
    for fill, is_taught in ((UNKNOWN_CLASS, False), (1, True)):
        filled = tf.nest.map_structure(
            tf.constant, group._replace(classes=np.full_like(group.classes, fill), draws=draws)
        )
        assert (float(learner.losses(filled, tf.constant(0.9))[0]["consistency"]) > 0) == is_taught


def test_the_labelled_fraction_is_that_of_the_known_voxels():
    classes = np.full((1, 8, 8, 8), UNKNOWN_CLASS, np.uint8)
    classes[0, :, :, 0], classes[0, :4, :, 0] = 0, 1
    pseudo = one_hot(np.zeros_like(classes), 2)
    totals = {
        name: float(value)
        for name, value in pseudo_label_fractions(pseudo, pseudo, pseudo, classes, tf.zeros((1, 2), bool)).items()
    }
    assert pseudo_label_metrics(totals)["guess/labelled_foreground_share"] == 0.5


def test_slices_far_apart_still_show_one_organ_and_its_size(data, workspace):
    found = {}
    for step in (1, 8):
        for index in range(2):
            mask = np.zeros((60, 60, 80), np.uint8)
            mask[25:33, 25:33, 21:45] = 1
            image = np.random.default_rng(index).integers(0, 50, mask.shape).astype(np.int16) + 100 * mask
            mask[..., np.arange(80) % step > 0] = 9
            save(data / str(step) / "images" / f"{index}.nii.gz", image, np.diag([4, 4, 4, 1]))
            save(data / str(step) / "labels" / f"{index}.nii.gz", mask, np.diag([4, 4, 4, 1]))
        split, _, card, patches = set_up(
            data / str(step), workspace, tiny(fold="all", ignore_value=9, patch=[16, 16, 2], labels={"liver": [1]})
        )
        kinds = label_kinds(split.labelled, card.labels, workspace)
        box_mm = choose_stages(split, card.labels, kinds, library.Settings(), Budget(steps=1000), workspace).box_mm
        found[step] = card.keep_largest, box_mm, card.usual[1].volumes_ml[0]
    assert found[1][0] == found[8][0] == (1,)
    assert found[8][1] == pytest.approx(found[1][1], abs=16)
    assert found[8][2] == pytest.approx(found[1][2], rel=0.15)
    # Most thin patches at random places would hold no drawn slice.
    assert np.mean([patches.group(index).valid.numpy().any(axis=(1, 2, 3)) for index in range(20)]) > 0.9

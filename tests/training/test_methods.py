import time

import numpy as np
import pytest

from segtrial.data.geometry import bounding_box
from segtrial.data.labels import Label, LabelEncoding
from segtrial.networks.runtime import tf
from segtrial.training.listeners import CollapseWarner
from segtrial.training.losses import on_augmented, segmentation_losses
from segtrial.training.methods import copy_paste, find_method, mixmatch
from segtrial.training.methods.context import Context
from segtrial.training.patches.group import Group
from segtrial.training.patches.interpolation import BACKGROUND
from segtrial.training.pseudo_label_metrics import pseudo_label_fractions, pseudo_label_metrics
from segtrial.training.records import Epoch, TeacherFindings
from tests.support import Recorder, blob, learner_for, set_up, tiny, write_cases

BY_PATCH, BY_MASK = ["mean-teacher", "mixmatch"], ["copy-paste", "self-training"]
SEMI_SUPERVISED = BY_PATCH + BY_MASK


def tensors(group):
    return Group(*map(tf.constant, group))


def group_of(patches, index):
    """With a made-up mask of the first unlabelled scan, if the method needs one."""
    if patches.settings.method in BY_PATCH:
        return tensors(patches.group(index))
    return tensors(patches.group(index, TeacherFindings({0: ((5, 5, 5),)}, {0: np.ones((6, 6, 6), np.uint8)})))


def gradients(learner, group, weights):
    with tf.GradientTape() as tape:
        total = sum(learner.losses(group, tf.constant(0.9))[0].values())
    return tape.gradient(total, weights)


@pytest.mark.parametrize("method", SEMI_SUPERVISED)
def test_the_unlabelled_batch_moves_the_student_and_nothing_moves_the_teacher(phantoms, workspace, method):
    *_, card, patches = set_up(phantoms, workspace, settings := tiny(method=method))
    learner, group = learner_for(card, settings), group_of(patches, 0)
    first, again, other = (
        np.concatenate([np.ravel(part) for part in gradients(learner, batch, learner.student.weights)])
        for batch in (group, group, group._replace(views=group_of(patches, 1).views))
    )
    np.testing.assert_array_equal(first, again)
    assert np.abs(first - other).max() > 1e-5
    assert gradients(learner, group, learner.teacher.weights) == [None] * len(learner.teacher.weights)


@pytest.mark.parametrize("method", SEMI_SUPERVISED)
def test_the_unlabelled_loss_has_a_gradient_of_its_own(phantoms, workspace, method):
    *_, patches = set_up(phantoms, workspace, tiny(method=method))
    gain = tf.Variable([1.0, -1.0, 0.5])
    context = Context(lambda x: x * gain, lambda x: 2 * x * gain, tf.constant(0.9), 3, None)
    with tf.GradientTape() as tape:
        loss = find_method(method).function(context, group_of(patches, 0))["consistency"]
    assert np.abs(tape.gradient(loss, gain)).max() > 1e-3


@pytest.mark.parametrize("method", BY_PATCH)
def test_known_background_overrules_the_teacher(phantoms, workspace, method):
    *_, patches = set_up(phantoms, workspace, tiny(method=method))
    group = patches.group(0)
    context = Context(lambda x: x * [1, 1, 1], lambda x: 0 * x + [0, 9, 0], tf.constant(0.0), 3, None)
    find_method(method).function(context, tensors(group._replace(lookup=np.full_like(group.lookup, BACKGROUND))))
    np.testing.assert_allclose(context.noted[0][2][..., 0], 1, atol=1e-6)


def test_the_teacher_is_the_running_average(phantoms, workspace):
    *_, card, patches = set_up(phantoms, workspace, settings := tiny())
    learner, students = learner_for(card, settings), []
    for step in range(3):
        learner.step([patches.group(step)], 0.0, 0.01)
        students.append(learner.student.get_weights()[0])
    assert np.abs(students[0] - students[2]).max() > 1e-3
    expected = np.average(students, axis=0, weights=[2, 20, 110])  # Decays of 0, 1/11 and 2/12.
    np.testing.assert_allclose(learner.teacher.get_weights()[0], expected, atol=1e-6)


def test_losses_have_known_values_for_soft_targets():
    targets = tf.broadcast_to([0.75, 0.25], [1, 10, 10, 10, 2])
    losses = segmentation_losses(tf.zeros_like(targets), targets)
    assert float(losses["cross_entropy"]) == pytest.approx(np.log(2), abs=1e-5)
    dice = (2 * 125 + 1) / (500 + 250 + 1)
    assert float(losses["dice"]) == pytest.approx(1 - dice - 0.15 * np.log(dice), abs=1e-5)


def test_a_label_that_has_fallen_behind_is_still_pulled():
    classes = np.zeros((1, 40, 40, 40), int)
    classes[0, :10, :10, :10], classes[0, 20:30, :10, :10] = 1, 2
    targets = np.eye(3, dtype="f")[classes]
    # Label 1 has a probability of a half on its own voxels, and label 2 of 0.002, where Dice alone barely pulls.
    logits = tf.constant(np.where(targets, [0, 0, np.log(1 / 499)], [0, -20, -20]), tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        loss = segmentation_losses(logits, targets)["dice"]
    pull = -np.sum(tape.gradient(loss, logits) * targets, axis=(0, 1, 2, 3))
    assert pull[2] > 0.4 * pull[1] > 0


def test_voxels_that_are_not_valid_change_no_loss():
    rng = np.random.default_rng(0)
    logits, targets = (
        rng.normal(size=(1, 4, 4, 4, 3)).astype("f"),
        np.eye(3, dtype="f")[rng.integers(3, size=(1, 4, 4, 4))],
    )
    valid = (np.indices((1, 4, 4, 4))[1] < 2).astype("f")
    masked, cropped = segmentation_losses(logits, targets, valid), segmentation_losses(logits[:, :2], targets[:, :2])
    assert {name: float(loss) for name, loss in masked.items()} == pytest.approx(
        {k: float(v) for k, v in cropped.items()}
    )


def test_copy_paste_swaps_images_and_pseudo_labels_alike(phantoms, workspace):
    *_, patches = set_up(phantoms, workspace, tiny(method="copy-paste", batch=2))
    own = np.broadcast_to(np.arange(2).reshape(2, 1, 1, 1), (2, 16, 16, 16))
    group = group_of(patches, 0)._replace(views=np.stack([own[..., None]] * 2).astype("f"), pseudo_labels=own)
    context = Context(lambda x: x * [1, 1, 1], None, tf.constant(0.9), 3, None)
    copy_paste.losses(context, tensors(group))
    _, images, targets = context.noted[0]
    np.testing.assert_array_equal(images[..., 0], np.argmax(targets, -1))
    assert np.sum(images[0, ..., 0]) == 11**3


def test_mixmatch_leaves_the_labelled_patches_as_they_are(phantoms, workspace):
    *_, patches = set_up(phantoms, workspace, tiny(method="mixmatch"))
    context = Context(lambda x: x * [1, -1, 2], lambda x: x * [1, 2, 3], tf.constant(0.9), 3, None)
    group = tensors(patches.group(0))
    plain, mixed = (find_method(name).function(context, group) for name in ("supervised", "mixmatch"))
    assert float(mixed["cross_entropy"]) == pytest.approx(float(plain["cross_entropy"]))


def test_mixmatch_sharpens_and_mixes_images_and_targets_alike():
    np.testing.assert_allclose(mixmatch.sharpen(tf.constant([0.75, 0.25])), [0.9, 0.1], atol=1e-6)
    identity = tf.reshape(tf.eye(8), [8, 1, 1, 1, 8])
    images, targets = mixmatch.mix(
        identity, 2 * identity, tf.constant(1.0), np.random.default_rng(0).random((8, 3), np.float32)
    )
    own_share = np.diag(tf.squeeze(images))
    np.testing.assert_allclose(targets, 2 * images)
    np.testing.assert_allclose(np.sum(images, axis=-1), 1, atol=1e-6)
    assert 0.5 <= own_share.min() < 0.95


def test_a_pseudo_label_moves_with_the_augmented_view(phantoms, workspace):
    augment = {"spatial_share": 1, "intensity": 0, "flips": ["x", "y"], "rotation_degrees": 40}
    *_, patches = set_up(phantoms, workspace, tiny(method="mean-teacher", augment=augment))
    group = patches.group(0)
    moved, known = (np.array(part) for part in on_augmented(tf.constant(group.views[0]), group.lookup))
    inside = known > 0
    assert 0.4 < inside.mean() < 1
    assert np.corrcoef(moved[inside, 0], group.views[1][inside, 0])[0, 1] > 0.9
    assert np.corrcoef(group.views[0][inside, 0], group.views[1][inside, 0])[0, 1] < 0.6


def test_the_pasted_box_is_two_thirds_of_each_side():
    for draw, first in ((0.0, 0), (0.999, 3)):
        box = np.array(copy_paste.draw_box((9, 6, 1), tf.fill([3], draw)))[..., 0]
        assert (box.sum(), np.argwhere(box)[0, 0]) == (6 * 4, first)


def test_pseudo_labels_are_logged_as_fraction_confidence_and_agreement():
    def volume(values):
        return tf.constant(np.repeat(values, 2, axis=0).reshape(1, 8, 1, 1, -1), tf.float32)

    guess = volume([[0.2, 0.8], [0.4, 0.6], [1, 0], [1, 0]])
    logits = volume([[0, 1], [1, 0], [0, 1], [1, 0]])
    totals = pseudo_label_fractions(guess, logits, guess, tf.constant(np.ones((1, 8, 1, 1), np.uint8)))
    expected = {"foreground_share": 0.5, "labelled_foreground_share": 1, "confidence": 0.7, "agreement": 1 / 3}
    found = pseudo_label_metrics({name: float(value) for name, value in totals.items()})
    assert found == pytest.approx({f"guess/{name}": value for name, value in expected.items()})


def test_a_whole_mask_moves_with_the_augmented_view(data, workspace):
    augment = {"spatial_share": 1, "intensity": 0, "flips": ["x", "y"]}
    settings = tiny(method="self-training", labelled=1, fold="all", spacing=[1, 1, 1], augment=augment)
    *_, patches = set_up(write_cases(data, 2, shape=(24, 20, 16), values=(1, 2, 1)), workspace, settings)
    assert patches.group(0).views.shape[1] == 0
    mask = blob(shape=(24, 20, 16), values=(1, 2, 1))[1]
    group = tensors(
        patches.group(0, TeacherFindings({0: tuple(map(tuple, np.argwhere(mask)))}, {0: mask[bounding_box(mask)]}))
    )
    classes = np.array(group.pseudo_labels)
    assert set(np.unique(classes)) == {0, 1, 2}
    assert np.corrcoef(classes.ravel() > 0, np.ravel(group.views[1]) > 2)[0, 1] > 0.8


def test_a_vanishing_label_is_named_once_while_the_run_goes_on(warnings_logged):
    labels = LabelEncoding((Label(name="big", values=(1,)), Label(name="small", values=(4,))))
    totals = pseudo_label_fractions(
        tf.one_hot(np.ones((1, 2, 2, 2), int), 3), *[tf.zeros([1, 2, 2, 2, 3])] * 2, np.full((1, 2, 2, 2), 2)
    )
    metrics = pseudo_label_metrics({name: float(value) for name, value in totals.items()}, labels)
    assert (metrics["guess/foreground_share/1"], metrics["guess/foreground_share/4"]) == (1, 0)
    warner = CollapseWarner(Recorder(), labels, epoch_steps=10)
    for step in (10, 50, 60):
        warner.on_step(step / 100)
        warner.on_epoch(Epoch(step=step, ended=time.time(), metrics=metrics))
    assert [text.partition(" collapsed")[0] for text in warnings_logged] == ["At step 50: The pseudo-labels of 'small'"]

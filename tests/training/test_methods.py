import numpy as np
import pytest

from segtrial.networks.runtime import tf
from segtrial.training.learner import Learner
from segtrial.training.losses import segmentation_losses
from segtrial.training.methods import Context, load_method, mixmatch
from segtrial.training.patches import Group
from tests.support import set_up, tiny

SEMI_SUPERVISED = ["mean-teacher", "mixmatch", "copy-paste"]


def tensors(group):
    return Group(*map(tf.constant, group))


def gradients(learner, group, weights):
    with tf.GradientTape() as tape:
        total = sum(learner.losses(group, tf.constant(0.9))[0].values())
    return tape.gradient(total, weights)


@pytest.mark.parametrize("method", SEMI_SUPERVISED)
def test_the_unlabelled_batch_moves_the_student_and_nothing_moves_the_teacher(phantoms, workspace, method):
    *_, card, patches = set_up(phantoms, workspace, settings := tiny(method=method))
    learner, group = Learner(card, settings), tensors(patches.group(0))
    first, again, other = (
        np.concatenate([np.ravel(part) for part in gradients(learner, batch, learner.student.weights)])
        for batch in (group, group, group._replace(views=tf.constant(patches.group(1).views)))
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
        loss = load_method(method).losses(context, tensors(patches.group(0)))["consistency"]
    assert np.abs(tape.gradient(loss, gain)).max() > 1e-3


def test_the_teacher_is_the_running_average(phantoms, workspace):
    *_, card, patches = set_up(phantoms, workspace, settings := tiny())
    learner, students = Learner(card, settings), []
    for step in range(3):
        learner.step(patches.group(step), 0.0, 0.01)
        students.append(learner.student.get_weights()[0])
    assert np.abs(students[0] - students[2]).max() > 1e-3
    np.testing.assert_allclose(learner.teacher.get_weights()[0], np.mean(students, axis=0), atol=1e-6)


def test_losses_have_known_values_for_soft_targets():
    targets = tf.broadcast_to([0.75, 0.25], [1, 10, 10, 10, 2])
    losses = segmentation_losses(tf.zeros_like(targets), targets)
    assert float(losses["cross_entropy"]) == pytest.approx(np.log(2), abs=1e-5)
    assert float(losses["dice"]) == pytest.approx(1 - (2 * 125 + 1) / (500 + 250 + 1), abs=1e-5)


def test_mixmatch_sharpens_and_mixes_images_and_targets_alike():
    np.testing.assert_allclose(mixmatch.sharpen(tf.constant([0.75, 0.25])), [0.9, 0.1], atol=1e-6)
    identity = tf.reshape(tf.eye(8), [8, 1, 1, 1, 8])
    images, targets = mixmatch.mix(identity, 2 * identity, tf.constant(1.0), tf.constant([1, 2]))
    own_share = np.diag(tf.squeeze(images))
    np.testing.assert_allclose(targets, 2 * images)
    np.testing.assert_allclose(np.sum(images, axis=-1), 1, atol=1e-6)
    assert 0.5 <= own_share.min() < 0.95

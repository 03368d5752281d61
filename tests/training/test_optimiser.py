import numpy as np
import pytest

from segtrial.networks.runtime import tf
from segtrial.training.optimiser import orthogonalised, orthogonalised_in_full_precision
from tests.support import learner_for, set_up, tiny


@pytest.mark.parametrize("shape", [(200, 16), (16, 200), (16, 16)])
@pytest.mark.parametrize("scale", [1e-5, 1, 1e3])
def test_singular_values_come_near_one_and_directions_stay(shape, scale):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    matrix = left * np.geomspace(1, 0.01, 16) * scale @ right
    found = left.T @ orthogonalised(tf.constant(matrix, tf.float32)).numpy() @ right.T
    assert 0.65 < np.diag(found).min() < np.diag(found).max() < 1.25
    np.testing.assert_allclose(found, np.diag(np.diag(found)), atol=0.01)


@pytest.mark.parametrize("size", [0, 1e-30, 1e-12, 1e-9, 1])
def test_a_vanishing_gradient_or_one_of_rank_one_gives_a_bounded_update(size):
    assert np.linalg.norm(orthogonalised(tf.fill([50, 8], float(size))), 2) < 1.25


@pytest.mark.parametrize("shape", [(200, 16), (16, 200)])
def test_on_a_gpu_no_product_may_be_rounded(shape):
    matrix = tf.constant(np.random.default_rng(0).normal(size=shape), tf.float32)
    np.testing.assert_allclose(orthogonalised_in_full_precision(matrix), orthogonalised(matrix), atol=1e-4)
    program = orthogonalised_in_full_precision.experimental_get_compiler_ir(matrix)(stage="hlo")
    assert program.count(" dot(") == program.count("operand_precision={highest,highest}") > 0


@pytest.mark.parametrize(("optimiser", "like_adam"), [("muon", False), ("adamw", True)])
def test_only_hidden_kernels_use_muon(phantoms, workspace, optimiser, like_adam):
    """Adam's first step moves every weight by the learning rate."""
    *_, card, patches = set_up(phantoms, workspace, settings := tiny(optimiser=optimiser, weight_decay=0))
    learner = learner_for(card, settings)
    kernels = learner.student.first[0].kernel, learner.student.head.kernel
    before = [kernel.numpy() for kernel in kernels]
    learner.step([patches.group(0)], 0.0, 0.01)
    moves = [np.abs(kernel.numpy() - old) for kernel, old in zip(kernels, before, strict=True)]
    assert [np.mean(np.abs(move - 0.01) < 0.001) > 0.8 for move in moves] == [like_adam, True]

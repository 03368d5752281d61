import itertools
import shutil

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from segtrial.networks.runtime import tf
from segtrial.training.losses import on_augmented
from segtrial.training.patches.interpolation import Warp
from segtrial.training.patches.organ import OrganPrior
from segtrial.training.records import TeacherFindings
from segtrial.training.stream import Stream
from tests.support import blob, load, save, set_up, tiny, with_same_secret, write_cases


def same(first, second):
    return all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


def test_a_batch_is_a_pure_function_of_seed_and_step(phantoms, workspace):
    *_, patches = set_up(phantoms, workspace, tiny(method="mixmatch"))
    stream = itertools.islice(Stream(patches.group, first_step=5), 3)
    assert [same(group, patches.group(step)) for step, group in enumerate(stream, start=5)] == [True] * 3
    assert not same(patches.group(5), patches.group(6))
    assert not same(patches.group(5), set_up(phantoms, workspace, tiny(method="mixmatch", seed=1))[3].group(5))
    assert same(patches.group(5)[:2], set_up(phantoms, workspace, tiny())[3].group(5)[:2])


def test_hidden_and_validation_labels_never_reach_training(phantoms, tmp_path, workspace):
    """Plan, normalisation and patches stay the same whatever those masks and the held-out images hold."""
    settings = tiny(method="mean-teacher", labelled=2, normalisation="ct", spacing=None, patch=None)
    split, _, card, patches = set_up(phantoms, workspace, settings)
    spoiled = shutil.copytree(phantoms, tmp_path / "spoiled")
    seen, held_out = (set(split.names()[part]) for part in ("labelled", "validation"))
    for path in (spoiled / "labels").iterdir():
        name, affine = path.name.removesuffix(".nii.gz"), nib.load(path).affine
        if name not in seen:
            save(path, np.roll((3 - load(path)) % 3, 9, axis=0), affine)
        if name in held_out:
            save(spoiled / "images" / path.name, 5 * load(spoiled / "images" / path.name), affine)
    _, _, spoiled_card, spoiled_patches = set_up(spoiled, with_same_secret(workspace, tmp_path / "other"), settings)
    assert spoiled_card == card
    assert all(same(patches.group(step), spoiled_patches.group(step)) for step in range(8))


@pytest.mark.parametrize("flips", [[], ["x", "z"]])
def test_images_and_classes_stay_aligned_and_a_small_organ_is_found(data, workspace, flips):
    write_cases(data, 2, shape=(90, 80, 12))
    augment = {"spatial_share": 0.5, "elastic": 0.03, "intensity": 0, "flips": flips}
    *_, patches = set_up(data, workspace, tiny(fold="all", spacing=[1, 1, 1], augment=augment, foreground_share=0.5))
    groups = [patches.group(step) for step in range(30)]
    images, classes = (np.stack([group[part] for group in groups]) for part in (0, 1))
    assert classes.any(axis=(2, 3, 4))[:, 1].all()
    assert images[classes == 1].mean() > 5
    assert (classes[images[..., 0] > 5.5] == 1).mean() > 0.99


def test_2d_patches_come_from_all_slices(data, workspace):
    image, mask = blob(shape=(16, 16, 9))
    save(data / "images" / "a.nii", image + 1000 * np.arange(9, dtype=np.int16))
    save(data / "labels" / "a.nii", mask)
    settings = tiny(fold="all", dimensions=2, batch=64, spacing=None, patch=None, network={}, augment={"intensity": 0})
    *_, patches = set_up(data, workspace, settings)
    centres = np.concatenate([patches.group(step).images[:, 8, 8, 0, 0] for step in range(5)])
    assert set(np.rint(centres * np.arange(9).std() + 4).astype(int)) == set(range(9))


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_warping_agrees_with_scipy(dtype):
    rng = np.random.default_rng(0)
    volume, positions = rng.integers(-999, 999, (9, 8, 7)).astype(dtype), rng.uniform(-3, 11, (3, 6, 5, 4))
    warp = Warp(positions.astype(np.float32))
    for order, read in enumerate([warp.nearest, warp.linear]):
        expected = ndimage.map_coordinates(volume, positions, np.float32, order, "grid-constant", -5)
        np.testing.assert_allclose(read(volume, -5), expected, atol=0.01)


def test_unlabelled_patches_are_drawn_where_the_teacher_found_something(data, workspace):
    write_cases(data, 2, shape=(90, 80, 12))
    *_, patches = set_up(data, workspace, tiny(method="mixmatch", fold="all", labelled=1, spacing=[1, 1, 1]))

    def share_with_the_organ(sightings):
        views = np.concatenate([patches.group(step, TeacherFindings(sightings)).views[0] for step in range(10)])
        return (views > 5).any(axis=(1, 2, 3, 4)).mean()

    assert share_with_the_organ({}) < 0.2
    assert share_with_the_organ({0: ((3, 4, 5),)}) > 0.6


def test_with_many_cases_augmentation_starts_gently(data, workspace):
    *_, patches = set_up(write_cases(data, 100), workspace, tiny(fold="all", spacing=None))
    shares = [0.9 * patches._strength(sample) for sample in (0, 1500, 4000, 10**6)]
    assert shares == pytest.approx([0.18, 0.45, 0.9, 0.9])


@pytest.mark.parametrize(("far_label", "one_organ"), [(0, True), (1, True), (2, True), (0, False)])
def test_far_from_the_one_organ_that_was_found_a_pseudo_label_is_background(data, workspace, far_label, one_organ):
    image, mask = blob(shape=(64, 16, 16))
    mask[60, 4, 4 : 4 + (9 if far_label == 1 else 1)] = far_label
    save(data / "labels" / "a.nii.gz", mask)
    save(data / "images" / "a.nii.gz", image)
    save(data / "images" / "b.nii.gz", np.indices(image.shape, np.int16)[0])
    plain = {"patch": [64, 16, 16], "spacing": [1, 1, 1], "augment": {"spatial_share": 0}}
    *_, patches = set_up(
        data,
        workspace,
        tiny(method="mixmatch", fold="all", one_organ=one_organ, organs=[1, 2] if far_label == 2 else [1], **plain),
    )
    group = patches.group(0, TeacherFindings({0: ((5, 8, 8), (10, 8, 8))}))
    guess = tf.broadcast_to([0.0, 1.0], (*group.lookup.shape, 2))
    moved, known = (np.array(part) for part in on_augmented(guess, tf.constant(group.lookup)))
    # The unlabelled scan's intensity is its x, here z-scored.
    x = np.rint(group.views[0][..., 0] * np.arange(64).std() + 31.5)
    far = (x > 30) & (one_organ and not far_label)
    assert known.all()
    np.testing.assert_array_equal(moved[x > 1], np.stack([far, ~far], -1)[x > 1])


def test_an_organ_that_was_seen_in_part_may_extend_to_its_usual_size(data, workspace):
    split, cache, card, _ = set_up(write_cases(data), workspace, tiny(spacing=[1, 1, 1]))
    organ, case = OrganPrior(np.array([50, 1, 1]), card.plan.resampling), cache.locate(split.labelled[0])
    reach = organ.reach(np.array([[60, 30, 0], [69, 30, 0]]), np.array([120, 60, 1]), case)
    assert reach == (slice(20, 110), slice(10, 51), slice(0, 1))

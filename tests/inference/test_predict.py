import itertools

import nibabel as nib
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from segtrial.data.intensity import CtWindow
from segtrial.data.labels import LabelEncoding
from segtrial.data.resampling import Resampling
from segtrial.errors import FileError, InputError
from segtrial.prediction.predict import predict_files
from segtrial.settings import Window
from segtrial.storage.workspace import Workspace
from tests.support import blob, load, messages, save, set_up, thresholding, tiny, write_cases

GEOMETRY = ("qform_code", "sform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "srow_x", "srow_z")


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    root = tmp_path_factory.mktemp("card")
    settings = tiny(fold="all", spacing=[1, 1, 1], patch=[8, 8, 8], keep_largest=[])
    return set_up(write_cases(root / "data", 2, values=(7,)), Workspace.open(root / "workspace"), settings)[2]


def regridded(card, **resampling):
    """The card with another grid, and a fixed window in which 0.5 lies between blob and background."""
    plan = card.plan.model_copy(update={"resampling": Resampling(**resampling)})
    return card.with_stage(plan=plan, normalisation=(CtWindow(low=0, high=150, mean=25, deviation=100),))


@pytest.mark.parametrize("slices_last", [False, True])
def test_all_48_axis_orders_give_one_mask_in_world_space(card, tmp_path, slices_last):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec([0.3, -0.2, 0.4]).as_matrix() @ [[1.3, 0.02, 0], [0, 4, 0], [0, 0, 0.8]]
    original = nib.Nifti1Image(blob(shape=(13, 9, 11))[0], affine)
    orders = list(itertools.product(itertools.permutations(range(3)), itertools.product([1, -1], repeat=3)))
    for index, (axes, signs) in enumerate(orders):
        nib.save(original.as_reoriented(np.transpose([axes, signs])), tmp_path / f"{index}.nii")
    model = thresholding(regridded(card, spacing=(1.1, 2, 2), slices_last=slices_last))
    outputs = predict_files([model], tmp_path, tmp_path / "out").outputs
    masks = [np.asarray(nib.as_closest_canonical(nib.load(path)).dataobj) for path in outputs]
    assert (len(masks), np.unique(masks[0]).tolist()) == (48, [0, 7])
    assert all(np.array_equal(mask, masks[0]) for mask in masks)


@pytest.mark.parametrize("seed", range(30))
def test_a_mask_comes_back_on_its_inputs_grid(card, tmp_path, seed):
    rng = np.random.default_rng(seed)
    shape, spacing = rng.integers(14, 30, 3), rng.uniform(0.7, 2.5, 3)
    affine = np.eye(4)
    affine[:3] = np.c_[Rotation.random(rng=rng).as_matrix() * spacing * rng.choice([-1, 1], 3), rng.normal(0, 99, 3)]
    ball = (
        np.linalg.norm((np.moveaxis(np.indices(shape), 0, -1) - shape * rng.uniform(0.3, 0.7, 3)) / shape, axis=-1)
        < 0.27
    )
    image = nib.Nifti1Image((25 + 100 * ball).astype(np.int16), affine)
    qform_code, sform_code = [(1, 0), (0, 2), (1, 4)][seed % 3]
    image.set_qform(affine, qform_code)
    image.set_sform(affine, sform_code)
    nib.save(image, tmp_path / "scan.nii.gz")
    model = thresholding(regridded(card, spacing=rng.uniform(0.8, 1.8, 3).tolist()))
    mask = nib.load(predict_files([model], tmp_path / "scan.nii.gz", tmp_path / "out").outputs[0])
    stored, found = nib.load(tmp_path / "scan.nii.gz"), np.asarray(mask.dataobj) == 7
    assert all(np.array_equal(mask.header[field], stored.header[field]) for field in GEOMETRY)
    np.testing.assert_array_equal(mask.affine, stored.affine)
    assert 2 * (found & ball).sum() / (found.sum() + ball.sum()) > 0.9
    np.testing.assert_allclose(np.argwhere(found).mean(0), np.argwhere(ball).mean(0), atol=0.3)


def test_bad_scans_are_named_and_the_rest_are_predicted(card, data, tmp_path):
    scans = write_cases(data, 4) / "images"
    (scans / "case0.nii.gz").write_text("not a scan")
    save(scans / "case2.nii.gz", np.stack([blob()[0]] * 2, axis=-1))
    done = predict_files([thresholding(card)], scans, tmp_path / "out")
    assert [path.name for path in done.outputs] == ["case1.nii.gz", "case3.nii.gz"]
    assert "case0.nii.gz: is not a NIfTI file" in messages(done.errors)
    assert "case2.nii.gz: has 2 channel(s), but the model takes 1" in messages(done.errors)


def test_scans_unlike_the_training_ones_are_predicted_with_a_warning(card, data, tmp_path):
    save(data / "usual.nii", blob(9)[0])
    save(data / "coarse.nii", blob()[0], np.diag([1, 1, 5, 1]))
    save(data / "bright.nii", blob()[0] * np.float32(1000))
    done = predict_files([thresholding(card)], data, tmp_path / "out")
    assert len(done.outputs) == 3
    # The model z-scores each scan, so the bright one is as familiar as any.
    assert [(w.file, w.message[:14]) for w in done.warnings] == [(str(data / "coarse.nii"), "has voxels of ")]


def test_predict_never_overwrites_scans_or_other_peoples_masks(card, data, tmp_path):
    write_cases(data, 2)
    (tmp_path / "link").symlink_to(data / "images")
    before = {path: path.read_bytes() for path in data.rglob("*.gz")}
    for out in (data / "images", tmp_path / "link", data / "labels"):
        with pytest.raises(FileError, match="another output folder"):
            predict_files([thresholding(card)], data / "images", out)
    assert {path: path.read_bytes() for path in data.rglob("*.gz")} == before
    for _ in range(2):
        assert len(predict_files([thresholding(card)], data / "images", tmp_path / "out").outputs) == 2
    mask = nib.load(corrected := tmp_path / "out" / "case0.nii.gz")
    nib.save(nib.Nifti1Image(np.roll(mask.dataobj, 1, axis=0), mask.affine, mask.header), corrected)
    before = corrected.read_bytes()
    assert predict_files([thresholding(card)], data / "images", tmp_path / "out").reused == 1
    with pytest.raises(FileError, match="not an untouched prediction"):
        predict_files([thresholding(card)], data / "images" / "case0.nii.gz", corrected)
    assert corrected.read_bytes() == before


def test_an_ensemble_is_the_mean_of_its_models_probabilities(card, tmp_path):
    scan = save(tmp_path / "scan.nii", blob()[0], np.diag([-1, 1, 1, 1]))
    models = [thresholding(card, level=1), thresholding(regridded(card, spacing=(2, 1, 1)))]
    first, second, both = (
        predict_files(chosen, scan, tmp_path / str(index), probabilities=True)
        for index, chosen in enumerate([models[:1], models[1:], models])
    )
    mean = load(both.probabilities[0])
    np.testing.assert_allclose(mean, (load(first.probabilities[0]) + load(second.probabilities[0])) / 2, atol=1e-6)
    np.testing.assert_allclose(mean.sum(axis=-1), 1, atol=1e-5)
    np.testing.assert_array_equal(load(both.outputs[0]), 7 * mean.argmax(axis=-1))
    doubled = card.model_copy(update={"labels": LabelEncoding(card.labels.foreground * 2)})
    with pytest.raises(InputError, match="must share labels"):
        predict_files([models[0], thresholding(doubled)], scan, tmp_path)


def test_the_largest_cluster_keeps_near_pieces_and_drops_far_ones(card, tmp_path):
    image = np.full((60, 8, 8), 25, np.int16)
    image[2:10, 2:6, 2:6] = image[15:17, 2:6, 2:6] = image[50:53, 2:6, 2:6] = 125
    model = thresholding(regridded(card, spacing=(1, 1, 1)).model_copy(update={"keep_largest": (7,)}))
    mask = load(predict_files([model], save(tmp_path / "a.nii", image), tmp_path / "out").outputs[0])
    assert np.flatnonzero(mask[:, 3, 3]).tolist() == [*range(2, 10), 15, 16]


def test_flip_averaging_needs_training_flips(card):
    with pytest.raises(InputError, match="trained with flips"):
        thresholding(card, Window(flip_average=True))


def known(card, content, **options):
    """A segmenter that has weights to be known by."""
    model = thresholding(card, **options)
    model.content = content
    return model


def test_a_mask_that_is_corrected_while_predict_runs_is_kept(card, data, tmp_path):
    scans, out = write_cases(data, 3) / "images", tmp_path / "out"
    predict_files([known(card, "a")], scans, out)

    def correct(fraction):
        save(out / "case2.nii.gz", blob()[1])

    done = predict_files([known(card, "a", window=Window(overlap=0.25))], scans, out, progress=once(correct))
    assert (len(done.outputs), done.reused, done.errors) == (3, 1, ())
    np.testing.assert_array_equal(load(out / "case2.nii.gz"), blob()[1])


def once(action):
    calls = itertools.count()
    return lambda fraction: action(fraction) if next(calls) == 0 else None


def test_a_second_model_is_refused_in_a_folder_even_if_both_began_on_an_empty_one(card, data, tmp_path):
    scans, out = write_cases(data, 3) / "images", tmp_path / "out"
    other = once(lambda fraction: predict_files([known(card, "b")], scans / "case2.nii.gz", out))
    with pytest.raises(FileError, match=r"case2\.nii\.gz: is another model's prediction"):
        predict_files([known(card, "a")], scans, out, progress=other)
    with pytest.raises(FileError, match=r"case0\.nii\.gz: is another model's prediction"):
        predict_files([known(card, "b")], scans, out)


def test_a_repeated_predict_skips_what_is_done_but_not_a_changed_scan(card, data, tmp_path):
    scans, out = write_cases(data, 3) / "images", tmp_path / "out"

    def interrupt(fraction):
        if fraction > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        predict_files([known(card, "a")], scans, out, progress=interrupt)
    done = predict_files([known(card, "a")], scans, out)
    assert (len(done.outputs), done.reused) == (3, 2)
    save(scans / "case1.nii.gz", blob(9)[0])
    assert predict_files([known(card, "a")], scans, out).reused == 2
    assert predict_files([known(card.post_processing([7]), "a")], scans, out).reused == 0


def test_probabilities_that_would_not_fit_are_refused_before_inference(card, data, tmp_path, monkeypatch):
    monkeypatch.setattr("segtrial.prediction.one_scan.free_memory", lambda: 1000)
    model = thresholding(card)
    model.blender.predictor = pytest.fail
    done = predict_files([model], write_cases(data, 1) / "images", tmp_path / "out", probabilities=True)
    assert done.outputs == ()
    assert "Leave --probabilities out" in messages(done.errors)

import base64
import gzip
import json
import shutil
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from segtrial import api
from segtrial.data.layouts import find_cases
from segtrial.data.scans import read_image
from segtrial.data.survey import survey_data
from segtrial.errors import InputError
from segtrial.models.saved import SavedModel
from segtrial.planning.budget import Budget
from segtrial.registration import applying, placing, planning
from segtrial.registration.applying import align, warped_image
from segtrial.registration.model import RegistrationModel
from segtrial.registration.network import Registrar, VelocityNetwork
from segtrial.registration.pairs import pair_for_training, read_pairs
from segtrial.registration.training import prepare_registration, train_registration
from segtrial.runs.folder import RunFolder
from segtrial.settings import Registration, Settings
from segtrial.storage.workspace import Workspace
from segtrial.system import time_limit
from segtrial.tracking.models import named_or_default
from segtrial.tracking.store import Store
from segtrial.training.loop import Listener
from tests.processes import artifacts_of
from tests.support import assert_exit, assert_same_arrays, load, save, survey

SETTINGS = {
    "steps": 120,
    "epoch_steps": 60,
    "learning_rate": 0.01,
    "network": {"levels": [{"channels": 16}, {"channels": 16}]},
}


def ellipsoid(seed, shape=(16, 16, 16), affine=None, radii=None, shift=None):
    """A bright body near the middle of the scan, which is drawn in world millimetres."""
    rng, affine = np.random.default_rng(seed), np.diag([2.0, 2, 2, 1]) if affine is None else affine
    world = (np.moveaxis(np.indices(shape), 0, -1) - (np.array(shape) - 1) / 2) @ affine[:3, :3].T
    shift, radii = rng.uniform(-3, 3, 3) if shift is None else shift, rng.uniform(6, 11, 3) if radii is None else radii
    distance = np.linalg.norm((world - shift) / radii, axis=-1)
    image = 200 / (1 + np.exp(8 * (distance - 1))) + rng.uniform(0, 4, shape)
    return image.astype(np.float32), (distance < 1).astype(np.uint8), affine


def write_bodies(root, count, masks=True):
    for index in range(count):
        image, mask, affine = ellipsoid(index)
        save(root / "images" / f"body{index:02}.nii.gz", image, affine)
        if masks:
            save(root / "labels" / f"body{index:02}.nii.gz", mask, affine)
    return root


@pytest.fixture(scope="module")
def trained(tmp_path_factory, prefect_api):
    root = tmp_path_factory.mktemp("registration")
    data, workspace = write_bodies(root / "bodies", 25), Workspace.open(root / "workspace")
    arguments = data, Settings.model_validate(SETTINGS), Registration(dice_weight=1)
    result = api.registration_train(*arguments, workspace=workspace.root)
    folder = api.export(result.model_uri, root / "exported", workspace=workspace.root)
    return SimpleNamespace(result=result, data=data, workspace=workspace, folder=folder, arguments=arguments)


def test_it_learns_to_align_and_logs_the_run(trained, prefect_api):
    result, metrics = trained.result, trained.result.metrics
    assert (metrics["dice"] > metrics["dice_before"] + 0.1, metrics["folding"] < 0.001) == (True, True)
    names = [pair.moving for pair in result.pairs]
    assert [pair.fixed for pair in result.pairs] == [*sorted(names)[1:], min(names)]
    client = Store.open(trained.workspace).client
    logged = client.get_run(result.run_id).data.metrics
    assert {name: logged[name] for name in metrics} == pytest.approx(metrics)
    assert {"loss/dice", "epoch/seconds", "validation/dice", "stage/train_seconds"} <= set(logged)
    assert len(client.list_artifacts(result.run_id, "pictures")) == 3
    other_batch = Registration(dice_weight=1, validation_batch=2)
    assert api.registration_train(*trained.arguments[:2], other_batch, workspace=trained.workspace.root) == result
    assert {"scores", "median-pair"} <= artifacts_of(prefect_api).keys()
    assert api.models(workspace=trained.workspace.root).models[0].method == "registration"


def test_validation_leaves_out_the_training_scans_and_its_batch_changes_no_score(trained, cli):
    at = ["--workspace", trained.workspace.root]
    command = ["registration", "validate", trained.result.model_uri, trained.data]
    assert "trained with its own" in cli(*command, "registration.align=affine", *at).err
    done = cli(*command, "--batch", 3, "labels={body: [1]}", *at)
    assert done.json["labels"][0]["name"] == "body"
    assert (done.code, done.json["left_out"]) == (0, 20), done.err
    for name in ("dice", "dice_before", "hd95_mm", "folding"):
        assert done.json["metrics"][name] == pytest.approx(trained.result.metrics[name], abs=1e-4)


def test_scores_of_two_scans_come_with_a_warning(trained, data):
    for index in (101, 102):
        image, mask, affine = ellipsoid(index)
        save(data / "images" / f"{index}.nii", image, affine), save(data / "labels" / f"{index}.nii", mask, affine)
    result = api.registration_validate(trained.result.model_uri, data, workspace=trained.workspace.root)
    assert any("Only 2 case(s)" in warning for warning in result.warnings)


def test_a_registration_model_is_never_taken_for_segmenting(trained):
    with pytest.raises(InputError, match="nor any other segmentation model"):
        named_or_default(Store.open(trained.workspace), "")


def test_simpleitk_reproduces_the_warp_across_orientations_and_spacings(trained, tmp_path, cli):
    turned = Rotation.from_rotvec([0.2, -0.1, 0.3]).as_matrix() @ [[0, 0, -2.5], [1.5, 0, 0], [0, -1.8, 0]]
    image, mask, affine = ellipsoid(50, (22, 18, 13), from_matvec(turned, [40, -70, 300]))
    moving, own_mask = save(tmp_path / "moving.nii.gz", image, affine), save(tmp_path / "mask.nii.gz", 7 * mask, affine)
    image, reference, affine = ellipsoid(51, (20, 28, 11), from_matvec(np.diag([-1.6, -1.2, 3.0]), [5, 9, -20]))
    fixed = save(tmp_path / "fixed.nii.gz", image, affine)
    command = [
        "registration",
        "apply",
        trained.folder,
        moving,
        fixed,
        tmp_path / "out",
        "--mask",
        own_mask,
        "--inverse",
    ]
    written = cli(*command).json
    assert np.allclose(nib.load(written["image"]).affine, affine, atol=1e-5)

    def transform(path):
        return sitk.DisplacementFieldTransform(sitk.ReadImage(path, sitk.sitkVectorFloat64))

    def by_itk(path, method):
        return sitk.GetArrayFromImage(
            sitk.Resample(sitk.ReadImage(path), sitk.ReadImage(fixed), transform(written["field"]), method)
        ).T

    np.testing.assert_allclose(load(written["image"]), by_itk(moving, sitk.sitkLinear), atol=0.05)
    warped = load(written["mask"])
    assert np.mean(warped == by_itk(own_mask, sitk.sitkNearestNeighbor)) > 0.999
    assert 2 * np.sum((warped == 7) & (reference > 0)) / (np.sum(warped == 7) + reference.sum()) > 0.75
    point = sitk.ReadImage(fixed).TransformIndexToPhysicalPoint((12, 11, 5))
    back = transform(written["inverse_field"]).TransformPoint(transform(written["field"]).TransformPoint(point))
    assert back == pytest.approx(point, abs=0.5)
    assert cli(*command).code == 0
    assert cli(*command[:6]).code == 0
    other_mask = save(tmp_path / "other mask.nii.gz", 3 * mask, nib.load(moving).affine)
    assert_exit(cli(*command[:7], other_mask), 2, "_mask.nii.gz: is the result of another model, or of other files")
    namesake = save(tmp_path / "another" / "moving.nii.gz", *ellipsoid(52)[::2])
    assert "other files of the same name" in cli(*command[:3], namesake, *command[4:6]).err
    save(tmp_path / "out" / written["mask"], 0 * warped, affine)
    assert "not an untouched prediction" in cli(*command).err


def test_a_mask_that_is_saved_while_apply_runs_is_kept(trained, tmp_path, cli, monkeypatch):
    image, mask, affine = ellipsoid(50)
    moving, own = save(tmp_path / "a.nii.gz", image, affine), save(tmp_path / "mask.nii.gz", mask, affine)
    target, align = tmp_path / "out" / "a_onto_a_mask.nii.gz", applying.align

    def saving_meanwhile(*arguments):
        save(target, 5 * mask, affine)
        return align(*arguments)

    monkeypatch.setattr(applying, "align", saving_meanwhile)
    done = cli("registration", "apply", trained.folder, moving, moving, target.parent, "--mask", own)
    assert_exit(done, 2, "not an untouched prediction")
    np.testing.assert_array_equal(load(target), 5 * mask)


def test_the_model_loads_in_mlflow(trained, tmp_path):
    import mlflow.pyfunc

    files = {
        name: (trained.data / "images" / f"body0{index}.nii.gz").read_bytes()
        for index, name in enumerate(("moving", "fixed"))
    }
    [answer] = mlflow.pyfunc.load_model(str(trained.folder)).predict(files)
    warped = nib.Nifti1Image.from_bytes(gzip.decompress(base64.b64decode(answer["image"]))).get_fdata()
    moving, fixed = (ellipsoid(index)[0] for index in range(2))
    assert np.abs(warped - fixed).mean() < 0.6 * np.abs(moving - fixed).mean()
    (tmp_path / "field.nrrd").write_bytes(base64.b64decode(answer["field"]))
    field = sitk.DisplacementFieldTransform(sitk.ReadImage(tmp_path / "field.nrrd", sitk.sitkVectorFloat64))
    scans = [sitk.ReadImage(trained.data / "images" / f"body0{index}.nii.gz") for index in range(2)]
    np.testing.assert_allclose(sitk.GetArrayFromImage(sitk.Resample(*scans, field)).T, warped, atol=0.05)


def test_a_model_of_the_other_kind_is_named(trained, tmp_path):
    with pytest.raises(InputError, match="is a registration model"):
        SavedModel.read(trained.folder)
    with pytest.raises(InputError, match=f"^{trained.result.model_uri}: is a registration model"):
        api.predict(trained.result.model_uri, trained.data, tmp_path / "out", workspace=trained.workspace.root)
    (tmp_path / "model.json").write_text("{}")
    with pytest.raises(InputError, match="is a segmentation model"):
        RegistrationModel.read(tmp_path)


def test_it_trains_without_any_mask(data, workspace, cli, prefect_api):
    at = ["--steps", 2, "network.levels=[{channels: 8}]", "--workspace", workspace.root]
    done = cli(
        "registration", "train", write_bodies(data, 10, masks=False), "registration.similarity=squared-error", *at
    )
    assert (done.code, done.json["scans"], len(done.json["pairs"]), done.json["metrics"]["dice"]) == (0, 8, 2, None), (
        done.err
    )
    assert (
        "at least two training scans with whole masks"
        in cli("registration", "train", data, "--dice-weight", 1, *at).err
    )
    assert "method is a setting of segmentation" in cli("registration", "train", data, "--method", "mixmatch", *at).err


def test_pairs_onto_an_atlas_and_from_a_list(data, workspace):
    found = survey(write_bodies(data, 10), workspace)
    plain = pair_for_training(found, Settings(), Registration(), workspace)
    (first, second), _ = plain.validation
    onto = pair_for_training(found, Settings(), Registration(atlas=data / "images" / f"{first}.nii.gz"), workspace)
    assert (onto.validation, {pair.fixed for pair in onto.listed}, len(onto.listed)) == (((second, first),), {first}, 8)
    a, b = (case.name for case in plain.training[:2])
    text = f"My pairs\r\nFixed;Moving\r\n{a};images\\{b}.nii.gz\r\n\r\n{first}; {second}\r\n{a};{first}\r\n"
    (data / "pairs.csv").write_text(text, "utf-16")
    listed = pair_for_training(found, Settings(), Registration(pairs=data / "pairs.csv"), workspace)
    assert (listed.listed, listed.validation, len(listed.training)) == (((b, a),), ((second, first),), 2)
    (data / "pairs.csv").write_text(f"moving,fixed\n{a},nobody")
    with pytest.raises(InputError, match="names 'nobody', which is not a scan"):
        pair_for_training(found, Settings(), Registration(pairs=data / "pairs.csv"), workspace)


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\nFixed image;Moving_Path\nbody01;body00\n# checked\nN/A;N/A\n",
        "moving,fixed\nbody00,body01\nmoving,fixed\n",
        "moving,fixed,moving_path,fixed_path\nbody00,body01,x,y\n",
    ],
)
def test_a_list_of_pairs_is_read_as_a_case_list_is(data, workspace, text):
    found, path = survey(write_bodies(data, 2), workspace), data / "pairs.csv"
    path.write_text(text)
    assert read_pairs(path, found) == [("body00", "body01")]
    for header, message in (
        ("moving,other", "no `moving` and `fixed` column"),
        ("moving,fixed,Fixed", "more than one"),
    ):
        path.write_text(f"{header}\nbody00,body01")
        with pytest.raises(InputError, match=message):
            read_pairs(path, found)


def test_no_listed_pair_of_its_own_is_lost_to_the_split(data, workspace):
    found = survey(write_bodies(data, 20), workspace)
    (data / "pairs.csv").write_text("moving,fixed\n" + "\n".join(f"body{n:02},body{n + 10}" for n in range(10)))
    options = Registration(pairs=data / "pairs.csv")
    folds = [pair_for_training(found, Settings(fold=fold), options, workspace) for fold in range(5)]
    assert [len(each.listed) + len(each.validation) for each in folds] == [10] * 5
    assert sorted(pair.moving for each in folds for pair in each.validation) == [f"body{n:02}" for n in range(10)]


def test_a_stopped_training_resumes_or_is_cleaned_away(data, workspace, tmp_path, prefect_api):
    settings = Settings(steps=4, fold="all", network={"levels": [{"channels": 8}]})
    arguments, at = (write_bodies(data, 3), settings), {"workspace": workspace.root}
    time_limit.near.set()
    try:
        with pytest.raises(time_limit.TimeLimit):
            api.registration_train(*arguments, **at)
    finally:
        time_limit.near.clear()
    [run] = RunFolder.all_in(workspace)
    run_id = run.read().run_id
    left, of_1014cda = (shutil.copytree(run.path, workspace.registrations / name) for name in ("left", "1014cda"))
    (of_1014cda / "run.json").unlink()
    (of_1014cda / "comparison.json").write_text(json.dumps({"format": 1, "run_id": run_id, "started": 0}))

    assert (api.registration_train(*arguments, **at).run_id, run.read().attempt) == (run_id, 1)
    found, options = survey(data, workspace), Registration()
    pairs = pair_for_training(found, settings, options, workspace)
    train_registration(prepare_registration(found, pairs, settings, options, workspace, tmp_path / "once"), Listener())
    resumed, unbroken = (RegistrationModel.read(folder).weights for folder in (run.model, tmp_path / "once" / "model"))
    assert_same_arrays(resumed, unbroken)

    for unfinished in (False, True):
        api.clean(unfinished=unfinished, **at)
        assert [(folder / "checkpoint.npz").exists() for folder in (left, of_1014cda)] == [not unfinished] * 2
        assert (run.checkpoint.exists(), run.finished) == (False, True)


def test_an_affine_fit_finds_a_body_far_from_the_centre_of_its_scan():
    template = ellipsoid(0, (24, 24, 24), radii=(16, 12, 10), shift=(0, 0, 0))[0]
    padded = np.pad(template, [(44, 0), (0, 40), (0, 0)])
    fit = placing._best_fit(padded, from_matvec(np.eye(3), [22, 20, 0]), template, "scan")
    assert nib.affines.apply_affine(fit, [12, 12, 12]) == pytest.approx([56, 12, 12], abs=0.5)


def test_an_affine_fit_aligns_what_the_centres_do_not(data, workspace, tmp_path):
    for index, (shift, radii) in enumerate([((0, 0, 0), (16, 12, 10)), ((7, -5, 4), (19, 10, 12))]):
        image, _, affine = ellipsoid(index, (32, 32, 32), radii=radii, shift=shift)
        save(data / "images" / f"{index}.nii.gz", image, affine)
    found, settings, errors = (
        survey_data(find_cases(data), workspace, needs_masks=False),
        Settings(fold="all", steps=1),
        {},
    )
    scans = [read_image(case.case.images) for case in found.cases]
    for how in ("centres", "affine"):
        options = Registration(align=how)
        pairing = pair_for_training(found, settings, options, workspace)
        prepared = prepare_registration(found, pairing, settings, options, workspace, tmp_path / how)
        model = RegistrationModel(prepared.card, {}, prepared.template)
        mapping = align(model, Registrar(model.card, VelocityNetwork(model.card)), *scans).forward
        errors[how] = np.abs(warped_image(mapping, *scans) - scans[1].voxels[..., 0]).mean()
    assert errors["affine"] < 0.3 * errors["centres"]


def test_scans_too_large_for_memory_get_a_coarser_grid_and_a_note(data, workspace, monkeypatch):
    image = survey(write_bodies(data, 1), workspace).cases[0].image.model_copy(update={"shape": (512, 512, 300)})
    monkeypatch.setattr(planning, "free_memory", lambda: 2e9)
    monkeypatch.setattr(planning.logger, "info", lambda text, *values: notes.append(text % values))
    notes = []
    plan = planning.plan_grid([image], 0, Settings(spacing=(2, 2, 2)), Budget(steps=1), workspace)
    assert 0.4e6 < np.prod(plan.patch) <= 1e6
    assert "would not fit in memory" in notes[0]

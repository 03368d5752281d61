"""Structures that overlap, from DICOM contours to DICOM contours."""

import base64
import itertools
import subprocess
from types import SimpleNamespace

import mlflow.pyfunc
import numpy as np
import pydicom
import pytest
from rt_utils import RTStructBuilder
from scipy import ndimage

from segtrial import api
from segtrial.data.formats.volume import Coding
from segtrial.data.labels import Label, LabelEncoding
from segtrial.data.layers import holds
from segtrial.data.overlaps import with_overlaps
from segtrial.data.scans import read_image
from segtrial.errors import InputError
from segtrial.models.saved import SavedModel
from segtrial.prediction.outputs import Origin, mask_output, write_output
from segtrial.prediction.saved_masks import read_by_name
from segtrial.runs.folder import RunFolder
from segtrial.storage.workspace import Workspace
from tests.formats import box_outlines, save_itk, save_rtstruct, save_series, save_slicer
from tests.processes import program
from tests.support import assert_exit, blob, for_blobs, load, save

SHAPE, AFFINE = (24, 24, 8), np.array([[-1.0, 0, 0, 20], [0, -1, 0, 5], [0, 0, 2, -7], [0, 0, 0, 1]])


def patient(seed):
    """A tumour that lies wholly inside a target, and a gland that the target cuts into. Densities tell them apart."""
    rng = np.random.default_rng(seed)
    x, y = rng.integers(0, 4, 2)
    parts = {name: np.zeros(SHAPE, bool) for name in ("target", "tumour", "gland")}
    parts["target"][x + 2 : x + 14, y + 2 : y + 14, 1:7] = True
    parts["tumour"][x + 4 : x + 9, y + 4 : y + 10, 2:6] = True
    parts["gland"][x + 11 : x + 19, y + 5 : y + 17, 2:6] = True
    image = rng.normal(-100, 5, SHAPE) + 150 * parts["target"] + 200 * parts["tumour"] + 70 * parts["gland"]
    return image.astype(np.int16), parts


def write_patient(folder, seed, drawn=True):
    image, parts = patient(seed)
    series = save_series(folder / "ct", image, AFFINE, PatientID=f"P{seed}", SeriesNumber=1)
    if drawn:
        save_rtstruct(
            folder / "contours.dcm", series, AFFINE, {name: box_outlines(each) for name, each in parts.items()}
        )
    return folder / "ct"


@pytest.fixture(scope="module")
def learned(prefect_api, tmp_path_factory):
    root = tmp_path_factory.mktemp("overlaps")
    for seed in range(7):
        write_patient(root / "data" / f"p{seed}", seed)
    settings = for_blobs(steps=150, epoch_steps=50, learning_rate=0.02, spacing=[1, 1, 2], patch=[16, 16, 8])
    settings = settings.model_copy(
        update={"augment": settings.augment.model_copy(update={"intensity": 0, "spatial_share": 0})}
    )
    workspace = Workspace.open(root / "workspace").root
    result = api.train(root / "data", settings, workspace=workspace)
    return SimpleNamespace(result=result, workspace=workspace, scan=write_patient(root / "new" / "p9", 9))


def predicted(learned, out, **options):
    [path] = api.predict(learned.result.model_uri, learned.scan, out, workspace=learned.workspace, **options).outputs
    return path


def structures(path, scan):
    """By name, in the order of the scan's file."""
    mask, names = read_by_name(path, scan.canvas, {}, ())
    return {name: scan.as_stored(holds(mask, [value])) for value, name in names.items()}


def by_rt_utils(series, path):
    read = RTStructBuilder.create_from(str(series), str(path))
    return {name: read.get_roi_mask_by_name(name).transpose(1, 0, 2) for name in read.get_roi_names()}


def dicom_errors(path):
    done = subprocess.run([program("dciodvfy"), path], capture_output=True, text=True, check=False)
    return [line for line in done.stderr.splitlines() if "Error" in line]


def test_each_structure_is_learned_scored_and_measured_whole(learned, tmp_path):
    parts, names = patient(9)[1], {label.label: label.name for label in learned.result.labels}
    for row in learned.result.cases:
        assert row.reference_ml == pytest.approx(parts[names[row.label]].sum() * 2 / 1000)
        assert row.dice > 0.9
    path = predicted(learned, tmp_path / "out")
    found = structures(path, read_image([learned.scan]))
    assert path.name.endswith(".seg.nrrd")
    assert found["target"][found["tumour"]].all()
    assert (found["target"] & found["gland"]).any()
    scored = api.score(path, learned.scan.parent / "contours.dcm")
    assert {label.name: label.metrics["dice"] for label in scored.labels} == pytest.approx(
        {name: 2 * (found[name] & parts[name]).sum() / (found[name].sum() + parts[name].sum()) for name in parts}
    )
    summary = (tmp_path / "out" / "summary.csv").read_text()
    assert all(f"{found[name].sum() * 2 / 1000:g}" in summary for name in parts), summary


def test_contours_come_out_as_an_independent_reader_and_the_standard_expect(learned, tmp_path):
    scan = read_image([learned.scan])
    expected = structures(predicted(learned, tmp_path / "plain"), scan)
    contours = predicted(learned, tmp_path / "rt", format="rtstruct", codes={"Gland": "45289007"})
    seg = predicted(learned, tmp_path / "seg", format="dicom-seg", codes={"Gland": "45289007"})
    for found in (by_rt_utils(learned.scan, contours), structures(contours, scan), structures(seg, scan)):
        assert found.keys() == expected.keys()
        for name in expected:
            np.testing.assert_array_equal(found[name], expected[name], name)
    assert (dicom_errors(contours), dicom_errors(seg)) == ([], [])
    rt, segments = pydicom.dcmread(contours), pydicom.dcmread(seg).SegmentSequence
    assert {each.ROIGenerationAlgorithm for each in rt.StructureSetROISequence} == {"AUTOMATIC"}
    assert (rt.PatientID, rt.ApprovalStatus) == ("P9", "UNAPPROVED")
    assert {(each.SegmentAlgorithmType, each.SegmentAlgorithmName) for each in segments} == {("AUTOMATIC", "segtrial")}
    codes = {each.SegmentLabel: each.SegmentedPropertyTypeCodeSequence[0].CodeValue for each in segments}
    assert codes["gland"] == "45289007" != codes["tumour"]
    names = {each.ROINumber: each.ROIName for each in rt.StructureSetROISequence}
    coded = [each for each in rt.RTROIObservationsSequence if "RTROIIdentificationCodeSequence" in each]
    assert [(names[each.ReferencedROINumber], each.RTROIIdentificationCodeSequence[0].CodeValue) for each in coded] == [
        ("gland", "45289007")
    ]
    with pytest.raises(InputError, match="codes names 'liver'"):
        predicted(learned, tmp_path / "wrong", format="rtstruct", codes={"liver": "1"})


def test_a_format_with_one_value_a_voxel_shows_the_smaller_structure_and_says_so(learned, tmp_path, cli):
    whole = structures(predicted(learned, tmp_path / "whole"), read_image([learned.scan]))
    model, at = learned.result.model_uri, ["--workspace", learned.workspace]
    assert_exit(done := cli("predict", model, learned.scan, tmp_path / "flat", "--format", "nifti", *at), 0, "overlap")
    values = {label.name: label.label for label in learned.result.labels}
    np.testing.assert_array_equal(load(done.json["outputs"][0]) == values["tumour"], whole["tumour"])
    nifti = save(tmp_path / "scan.nii.gz", patient(9)[0], AFFINE)
    assert_exit(cli("predict", model, nifti, tmp_path / "rt", "--format", "rtstruct", *at), 2, "is no DICOM series")


def test_a_served_model_gives_each_structure_whole(learned, tmp_path):
    folder = api.export(learned.result.model_uri, tmp_path / "model", workspace=learned.workspace)
    scan = base64.b64encode(save(tmp_path / "scan.nii.gz", patient(9)[0], AFFINE).read_bytes()).decode()
    [reply] = mlflow.pyfunc.load_model(str(folder)).predict({"nifti": scan})
    for name, expected in structures(predicted(learned, tmp_path / "out"), read_image([learned.scan])).items():
        (tmp_path / "mask.nii.gz").write_bytes(base64.b64decode(reply[f"nifti:{name}"]))
        np.testing.assert_array_equal(load(tmp_path / "mask.nii.gz"), expected)


@pytest.mark.parametrize("seed", range(4))
def test_any_shape_with_holes_islands_and_single_voxels_survives_as_contours(tmp_path, seed):
    rng = np.random.default_rng(seed)
    save_series(tmp_path / "ct", patient(0)[0], AFFINE, SeriesNumber=1)
    scan = read_image([tmp_path / "ct"])
    inside = ndimage.gaussian_filter(rng.normal(size=SHAPE), (seed / 2, seed / 2, 0)) > -0.05
    inside[..., 0] = False
    inside[2:20, 2:20, 0], inside[5:17, 5:17, 0], inside[8:14, 8:14, 0], inside[10, 10, 0] = True, False, True, False
    output = mask_output(inside.astype(np.uint8), scan, {1: "Körper"}, "", Coding())
    write_output(path := tmp_path / "a.rtstruct.dcm", output, Origin(""))
    for found in (by_rt_utils(tmp_path / "ct", path), structures(path, scan)):
        np.testing.assert_array_equal(found["Körper"], inside)
    assert dicom_errors(path) == []


def encoding(counts, overlaps):
    labels = LabelEncoding(tuple(Label(name=str(value), values=(value,)) for value in counts))
    return with_overlaps(labels, [SimpleNamespace(mask=SimpleNamespace(counts=counts, overlaps=overlaps))])


def test_a_sliver_gets_no_class_and_counts_for_the_smaller_structure():
    labels = encoding({1: 9000, 2: 1000, 3: 50}, [((1, 2), 5), ((1, 3), 5)])
    assert labels.overlaps == ((3, 1),)
    assert [labels.members[labels.class_of(values)] for values in ([2, 1], [3, 2, 1])] == [(2,), (3, 1)]


def test_too_many_combinations_are_refused_with_the_remedy():
    pairs = [(pair, 10) for pair in itertools.combinations(range(1, 22), 2)]
    with pytest.raises(InputError, match=r"21 labels overlap in 210 ways.*`segments`"):
        encoding(dict.fromkeys(range(1, 22), 100), pairs)


def test_a_lesion_inside_an_organ_is_no_part_of_the_organs_classes(learned):
    card = SavedModel.read(RunFolder.find(Workspace(learned.workspace), learned.result.run_id).model).card
    values = {label.name: label.value for label in card.labels}
    card = card.model_copy(update={"organs": (values["target"], values["gland"])})
    lesions = set(range(1, card.labels.classes)) - set(card.organ_classes)
    assert lesions == set(card.class_indices([values["tumour"]]))
    assert len(lesions) == 2


def test_merged_segments_are_validated_and_scored_by_the_numbers_that_training_gave_them(
    data, workspace, stand_in, tmp_path
):
    for seed in range(7):
        image, mask = blob(seed, values=(1, 2, 3))
        folder = (data if seed < 5 else tmp_path / "new") / f"p{seed}"
        save_itk(folder / "ct.nrrd", image, np.eye(4))
        save_slicer(folder / "drawn.seg.nrrd", mask, np.eye(4), {1: "left", 2: "right", 3: "liver"})
    reading, labels = api.Reading(segments=["left", "right", "liver"]), {"kidneys": [1, 2], "liver": [3]}
    model = api.train(data, for_blobs(segments=reading.segments, labels=labels), workspace=workspace.root).model_uri
    api.predict(model, tmp_path / "new", tmp_path / "out", workspace=workspace.root)
    for result in (
        api.validate(model, tmp_path / "new", reading=reading, workspace=workspace.root),
        api.score(tmp_path / "out", tmp_path / "new", labels=labels, reading=reading),
    ):
        assert {row.label: round(row.reference_ml, 3) for row in result.cases} == {1: 0.06, 3: 0.03}


def test_registration_scores_and_carries_each_structure_whole(learned, tmp_path):
    data, settings = learned.workspace.parent / "data", api.Settings(steps=2, spacing=[2, 2, 2])
    result = api.registration_train(data, settings, api.Registration(dice_weight=1), workspace=learned.workspace)
    assert {label.name for pair in result.pairs for label in pair.labels} == {"target", "tumour", "gland"}
    moving = data / "p0"
    warped = api.registration_apply(
        result.model_uri,
        moving / "ct",
        learned.scan,
        tmp_path,
        mask=moving / "contours.dcm",
        workspace=learned.workspace,
    )
    found = structures(warped.mask, read_image([learned.scan]))
    assert found["tumour"].any()
    assert found["target"][found["tumour"]].all()

"""MONAI Label's own client, taking the steps of its plug-in for 3D Slicer."""

from urllib.parse import quote_plus

import httpx
import numpy as np
import pytest
import SimpleITK as sitk
from monailabel.client.client import MONAILabelClient, MONAILabelClientException
from scipy.spatial.transform import Rotation

from segtrial import api
from segtrial.data.scans import read_image
from segtrial.prediction.saved_masks import read_by_name
from tests.formats import save_series, save_slicer
from tests.review.support import patient, predict, states
from tests.support import load, save

pytestmark = pytest.mark.filterwarnings("ignore:'cgi' is deprecated")


def fetch(client, sample, folder):
    """The scan and the mask, as Slicer gets them. It downloads the scan without its login."""
    reply = httpx.get(f"{client.get_server_url()}/datastore/image?image={quote_plus(sample['id'])}").raise_for_status()
    (folder / sample["name"]).write_bytes(reply.content)
    file, params = client.infer("segtrial", sample["id"], {"result_extension": ".nrrd", "result_dtype": "uint8"})
    assert params["label_names"] == {"duct": 1, "gland": 2}
    return sitk.ReadImage(folder / sample["name"]), sitk.ReadImage(file)


def like(mask, voxels, path):
    image = sitk.GetImageFromArray(voxels)
    image.CopyInformation(mask)
    sitk.WriteImage(image, path)
    return str(path)


@pytest.mark.parametrize(("kind", "format"), [("nifti", "same"), ("dicom", "same"), ("dicom", "dicom-seg")])
def test_a_case_is_fetched_edited_and_submitted(two_labels, data, out, workspace, tmp_path, kind, format):
    affine = np.eye(4)
    affine[:3] = np.c_[Rotation.from_rotvec([0.1, 0.2, 3]).as_matrix(), [5, 6, 7]]
    source = data / ("a.nii.gz" if kind == "nifti" else "a")
    (save if kind == "nifti" else save_series)(source, patient(0), affine)
    (path,) = predict(two_labels, data, out, workspace, format=format).outputs
    with api.review_app(out, port=0) as served:
        client = MONAILabelClient(served.url, str(tmp_path), "first reader")
        info = client.info()
        assert (client.auth_enabled(), info["labels"], info["datastore"]) == (
            False,
            ["duct", "gland"],
            {"total": 1, "completed": 0},
        )
        sample = client.next_sample(next(iter(info["strategies"])), {})
        image, mask = fetch(client, sample, tmp_path)
        for part in ("GetOrigin", "GetDirection", "GetSpacing"):
            np.testing.assert_allclose(getattr(image, part)(), getattr(mask, part)(), atol=1e-4)
        voxels, grey = sitk.GetArrayFromImage(mask), sitk.GetArrayFromImage(image)
        np.testing.assert_array_equal(voxels, 2 * (grey > 75))
        # The segments are listed in another order than they came in, after one that Slicer leaves out.
        listed = [{"name": "gland", "idx": 2}, {"name": "duct", "idx": 3}]
        for level in (0, 1):
            drawn = np.where(grey <= level, 2, voxels // 2).astype(np.uint8)
            reply = client.save_label(
                sample["id"], like(mask, drawn, tmp_path / "edit.nii.gz"), params={"label_info": listed}
            )
            assert reply["state"] == "corrected"
        assert client.next_sample("random", {}) == {}
    scan = read_image([source])
    saved = read_by_name(path, scan.canvas, {3: "duct", 7: "gland"}, ())[0]
    np.testing.assert_array_equal(saved, np.select([scan.voxels[..., 0] <= 1, scan.voxels[..., 0] > 75], [3, 7]))
    assert [(row.state, row.by) for row in api.review(out).cases] == [("corrected", "first reader")]


def test_two_readers_get_different_cases_and_cannot_overwrite_each_other(two_labels, data, out, workspace, tmp_path):
    for number, name in enumerate("ab"):
        save(data / f"{name}.nii.gz", patient(number))
    predict(two_labels, data, out, workspace)
    with api.review_app(out, port=0) as served:
        root, token, _ = served.url.rsplit("/", 2)
        first, second = (
            MONAILabelClient(served.url, str(tmp_path), "first"),
            MONAILabelClient(root, str(tmp_path), "second"),
        )
        assert second.auth_enabled()
        for refused in (second.info, lambda: second.auth_token("second", "guess")):
            with pytest.raises(MONAILabelClientException, match="401"):
                refused()
        second.update_auth(second.auth_token("second", token))
        assert second.auth_valid_token()
        one, other, again = (client.next_sample("least-trusted", {}) for client in (first, second, second))
        assert one["case"] == again["case"] != other["case"]

        gland = load(out / f"{one['case']}.nii.gz") == 7
        save_slicer(named := tmp_path / "edit.seg.nrrd", gland.astype(np.uint8), np.eye(4), {1: "duct"})
        first.save_label(one["id"], str(named))
        with pytest.raises(MONAILabelClientException, match="edited by first"):
            second.save_label(again["id"], str(named))
        np.testing.assert_array_equal(load(out / f"{one['case']}.nii.gz"), 3 * gland)

        unchanged, _ = second.infer("segtrial", other["id"], {})
        with pytest.raises(MONAILabelClientException, match=r"cyst.*Rename or remove"):
            second.save_label(other["id"], unchanged, params={"label_info": [{"name": "cyst", "idx": 2}]})
        second.save_label(other["id"], unchanged)
    assert states(out) == {one["case"]: "corrected", other["case"]: "accepted"}

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from segtrial import library
from segtrial.errors import InputError
from segtrial.runs.folder import RunFolder
from segtrial.settings import Settings
from segtrial.settings.files import load_settings
from tests.formats import save_seg, save_series
from tests.processes import PrefectApi
from tests.support import TINY_PAIRS, assert_exit, blob, for_blobs, save, set_up, write_cases


def test_check_summarises_and_lists_all_problems(data, workspace, cli):
    write_cases(write_cases(data, 5), 2, labels=None, first=5)
    done = cli("check", data, "--workspace", workspace.root)
    assert (done.code, done.json["labelled"], done.json["unlabelled"], done.json["errors"]) == (0, 5, 2, [])
    medians = {row["name"]: row["median"] for row in done.json["summary"]}
    assert (medians["Size, voxels"], medians["label 1 in 5 cases, ml"]) == ([12, 10, 8], [0.03])
    for name in ("case0", "case6"):
        (data / "images" / f"{name}.nii.gz").write_text("")
    done = cli("check", data, "--workspace", workspace.root)
    assert (done.code, [set(error) for error in done.json["errors"]]) == (2, [{"file", "message"}] * 2)
    missing = cli("check", data / "missing", "--workspace", workspace.root)
    assert (missing.code, missing.json["errors"][0]["file"]) == (2, str(data / "missing"))


@pytest.mark.parametrize("dimensions", [2, 3])
def test_init_writes_the_plan_with_reasons_and_replaces_nothing(phantoms, workspace, cli, tmp_path, dimensions):
    file = tmp_path / "plan.yaml"
    command = [
        "init",
        phantoms,
        "--steps",
        "900",
        f"dimensions={dimensions}",
        "--out",
        file,
        "--workspace",
        workspace.root,
    ]
    assert cli(*command).json == {"path": str(file)}
    planned = set_up(phantoms, workspace, Settings(steps=900, dimensions=dimensions))[2].plan
    written = load_settings(file).training()
    assert (written.patch, written.network.levels) == (planned.patch, planned.levels)
    assert set_up(phantoms, workspace, written)[2].plan == planned
    assert all(block.startswith("# ") for block in file.read_text().split("\n\n"))
    file.write_text("seed: 3")
    assert (cli(*command).code, file.read_text()) == (2, "seed: 3")


def test_light_commands_import_no_heavy_library(phantoms, workspace):
    script = """
import sys
from segtrial.cli.main import run
data, workspace = sys.argv[1:]
assert run(["--help"]) == 0 and "numpy" not in sys.modules
assert run(["check", data, "--workspace", workspace]) == run(["score", data + "/labels", data + "/labels"]) == 0
assert not {"tensorflow", "prefect", "mlflow", "SimpleITK", "highdicom"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, phantoms, workspace.root], check=True)


def test_check_and_score_use_the_labels_names(data, workspace, cli, tmp_path):
    write_cases(data, 2, "imagesTr", "labelsTr")
    cases = [{"image": f"imagesTr/case{n}.nii.gz", "label": f"labelsTr/case{n}.nii.gz"} for n in range(2)]
    names = {"0": "background", "1": "liver"} | {str(value): f"rib {value}" for value in range(2, 58)}
    (data / "dataset.json").write_text(json.dumps({"labels": names, "modality": {"0": "MRI"}, "training": cases}))
    assert [label["name"] for label in cli("score", data / "labelsTr", data / "labelsTr").json["labels"]] == ["liver"]
    (file := tmp_path / "s.yaml").write_text("labels: {spleen: [1]}")
    for flags, name, rows in (([], "liver", 6), (["-c", file], "spleen", 5)):
        summary = cli("check", data, *flags, "--workspace", workspace.root).json["summary"]
        assert (summary[4]["name"], len(summary)) == (f"{name} in 2 cases, ml", rows)


def test_the_limit_on_mask_values_is_the_one_that_is_named(data, workspace, cli):
    for count, code in ((199, 0), (200, 2)):
        save(write_cases(data, 1) / "labels" / "case0.nii.gz", (np.arange(960) % (count + 1)).reshape(12, 10, 8) * 1.0)
        done = cli("check", data, "--workspace", workspace.root)
        assert done.code == code
    assert "holds 200 values besides 0; the limit is 199" in done.err


@pytest.mark.parametrize("pattern", ["prepared/*.npy", "prepared/*.json", "masks/*.npz", "facts/*.json"])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_damaged_cache_is_made_again(data, workspace, pattern, kept):
    def arrays():
        prepared = library.prepare(data, for_blobs(), workspace=workspace.root)
        return [(case.image().copy(), case.classes().copy()) for case in prepared.cached(prepared.data.split.labelled)]

    write_cases(data, 5)
    before, damaged = arrays(), list(workspace.cache.glob(pattern))
    assert damaged
    for path in damaged:
        path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    np.testing.assert_equal(arrays(), before)


def test_clean_goes_on_past_a_damaged_run_and_a_newer_record_is_called_newer(trained, workspace, cli):
    folder = RunFolder.find(trained.workspace, trained.result.run_id).path
    damaged, whole = (shutil.copytree(folder, workspace.runs / name) for name in "ab")
    (damaged / "run.json").write_text("{")
    RunFolder(damaged).summary_path.unlink()
    (whole / "checkpoint.npz").write_text("left over")
    done = cli("clean", "--workspace", workspace.root)
    assert_exit(done, 0, "run.json: is not a whole")
    assert not (whole / "checkpoint.npz").exists()
    (whole / "run.json").write_text(json.dumps(json.loads((folder / "run.json").read_text()) | {"novelty": 1}))
    with pytest.raises(InputError, match="'novelty' of a newer version"):
        RunFolder(whole).read()


def test_windows_is_told_what_it_needs():
    script = "import signal; del signal.SIGUSR1; from segtrial.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert "WSL 2" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_model_trains_from_dicom_and_no_patient_is_named(prefect_api, data, workspace, cli, tmp_path):
    for index in range(4):
        image, mask = blob(index)
        # The name lacks its parts, which the DICOM libraries would point out by quoting it.
        series = save_series(
            data / f"scan {index}", image, np.eye(4), PatientName=f"Quux{index}", PatientID=f"ZZ-{index}-4711"
        )
        save_seg(data / f"scan {index}" / "drawn.dcm", series, {"gland": mask > 0})
    at = ["--workspace", workspace.root]
    trained = cli("train", data, "--steps", 2, *TINY_PAIRS, "spacing=1,1,1", *at)
    assert (trained.code, [label["name"] for label in trained.json["labels"]]) == (0, ["gland"]), trained.err
    predicted = cli("predict", trained.json["model_uri"], data, tmp_path / "out", "--format", "dicom-seg", *at)
    assert (predicted.code, len(list((tmp_path / "out").glob("*.seg.dcm")))) == (0, 4), predicted.err
    stored = [path.read_bytes().decode("latin-1") for path in workspace.root.rglob("*") if path.is_file()]
    logs = PrefectApi(f"{prefect_api}/").post("logs/filter", sort="TIMESTAMP_DESC")
    assert not re.search(r"Quux|ZZ-\d-4711", str([trained, predicted, logs, stored]))

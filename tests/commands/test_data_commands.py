import subprocess
import sys

import pytest

from segtrial.config import Settings
from segtrial.config_file import load_settings
from tests.support import set_up, write_cases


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
assert not {"tensorflow", "prefect", "mlflow"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, phantoms, workspace.root], check=True)

"""The commands of docs/tutorial.md, taken from the page and run in a shell as a reader would type them."""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"
NEW_CASES = ["phantom_010", "phantom_011", "phantom_012"]


def sections():
    """The text under each heading of the page, by that heading."""
    parts = re.split(r"^#+ (.+)\n", PAGE.read_text(encoding="utf-8"), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def blocks(section, language):
    return re.findall(rf"^```{language}\n(.*?)^```", section, re.MULTILINE | re.DOTALL)


def without_figures(text):
    """The text with single spaces and no decimal numbers, since scores vary with the processor."""
    return " ".join(re.sub(r"\d+\.\d+", "#", text).split())


def follow(section, folder, environment):
    """Run a section's commands, check that they print each line that it shows, and return all that they print."""
    script = "".join(blocks(section, "sh"))
    done = subprocess.run(
        ["bash", "-ec", script],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, f"{script}\n{done.stdout}"
    for line in "".join(blocks(section, "text")).splitlines():
        assert without_figures(line) in without_figures(done.stdout), f"{line}\nis not in\n{done.stdout}"
    return done.stdout


def paint_over(path):
    """Do what the reader does in a viewer: erase the lesion's middle slice, and save under the same name."""
    mask = nib.load(path)
    voxels = np.asarray(mask.dataobj).copy()
    middle = voxels[:, :, (voxels == 2).sum(axis=(0, 1)).argmax()]
    assert (middle == 2).any(), "the model found no lesion"
    middle[middle == 2] = 1
    nib.save(nib.Nifti1Image(voxels, mask.affine, mask.header), path)


def check_review(masks):
    with (masks / "summary.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert sorted((row["case"], row["label"]) for row in rows) == [(case, n) for case in NEW_CASES for n in "12"]
    assert all(float(row["volume_ml"]) > 0 for row in rows)

    page = (masks / "review.html").read_text(encoding="utf-8")
    assert sorted(re.findall(r'alt="Views of (\w+)"', page)) == NEW_CASES
    confidences = [float(text) for text in re.findall(r"confidence (\d\.\d+)", page)]
    assert len(confidences) == len(NEW_CASES)
    assert confidences == sorted(confidences)


@pytest.mark.long
def test_the_tutorial_leads_from_a_folder_to_a_reviewed_mask(tmp_path, clean_environment):
    activated = clean_environment | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{clean_environment['PATH']}"}
    printed = {}
    for heading, section in sections().items():
        if heading == "6. Correct a mask":
            paint_over(tmp_path / "masks" / "phantom_011.nii.gz")
        printed[heading] = follow(section, tmp_path, activated)

    training = printed["3. Train a model"]
    assert "8 labelled, 2 validation" in training
    assert "Only 2 case(s) were scored" in training
    assert float(re.search(r"^ mean +(\S+)", training, re.MULTILINE)[1]) > 0.8, training
    assert (tmp_path / "segtrial-workspace").is_dir()
    assert sorted(path.name for path in (tmp_path / "masks").glob("*.nii.gz")) == [f"{c}.nii.gz" for c in NEW_CASES]
    check_review(tmp_path / "masks")
    assert "Found 11 labelled" in printed["7. Train further"]

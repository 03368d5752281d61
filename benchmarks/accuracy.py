"""Build one test bed, train on it through the command line, and print Dice for each label and case.

    python -m benchmarks.accuracy BED PUBLIC_DATA SCRATCH [flags and settings of `segtrial train`]

Check defaults on `abdomens-tuning`, not on the others. It shares no seed and no pancreas shape with `abdomens`.
"""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.abdomens import write_abdomens
from benchmarks.patients import ORGANS, write_deformed, write_thinned

BEDS = ("abdomens-tuning", "abdomens", "patient-example", "patient-chest", "thinned")
THREE_CLASSES = {"liver": [5], "pancreas": [7]}
"""The labels of a patient bed's model, where its speed is measured."""


def build(bed: str, public: Path, folder: Path) -> tuple[Path, list[str]]:
    """The bed's data, and the settings that select its labels."""
    shapes = sorted((public / "pancreas_masks" / "labels").glob("*.nii.gz"))
    if bed == "abdomens-tuning":
        return write_abdomens(folder, shapes[: len(shapes) // 2], first_seed=0, train=13, test=10), []
    if bed == "abdomens":
        return write_abdomens(folder, shapes[len(shapes) // 2 :], first_seed=1000, train=13, test=10), []
    if bed == "thinned":
        return write_thinned(folder, public / "Task04_Hippocampus"), []
    data = write_deformed(folder, public / "abdominal_ct", bed.removeprefix("patient-"))
    return data, [f"labels={json.dumps(ORGANS)}"]


def main(bed: str, public: str, scratch: str, *flags: str) -> None:
    if bed not in BEDS:
        sys.exit(f"There is no bed '{bed}'. Give one of {', '.join(BEDS)}.")
    data, settings = build(bed, Path(public), Path(scratch) / bed)
    command = [sys.executable, "-m", "segtrial", "train", str(data), *settings, *flags, "--json"]
    done = subprocess.run([*command, "--workspace", f"{scratch}/workspace"], stdout=subprocess.PIPE, check=True)
    result = json.loads(done.stdout)
    print(f"{bed}: mean Dice {result['metrics']['dice']:.3f} after {result['steps']} steps")
    for label in result["labels"]:
        cases = sorted(row["dice"] for row in result["cases"] if row["label"] == label["label"] and row["reference_ml"])
        lowest = " ".join(f"{dice:.2f}" for dice in cases[:10])
        print(f"  {label['name']}: {label['metrics']['dice']:.3f}; lowest cases {lowest}")


if __name__ == "__main__":
    main(*sys.argv[1:])

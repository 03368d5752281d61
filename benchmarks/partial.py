"""Does a tenth of the slices of every scan teach as much as whole masks, and more than a tenth of the scans?

    python -m benchmarks.partial DATA SCRATCH FOLD STEPS [ARM ...]

All arms are scored on the fold's whole masks. Slices are taken along the last axis of each file.
"""

import shutil
import sys
from pathlib import Path

import nibabel as nib
import numpy as np

from segtrial import api, library
from segtrial.data.splits import Split

EVERY, UNKNOWN = 10, 255
ARMS = ("whole", "slices", "scans", "slices-with-organs")


def write_sparse(split: Split, folder: Path, elsewhere: int) -> Path:
    """A case list of the training scans with every tenth slice, and `elsewhere` in the others."""
    folder.mkdir(parents=True)
    lines = ["image,label"]
    for index, facts in enumerate(split.labelled):
        file = nib.load(facts.case.label)
        whole = np.asarray(file.dataobj).astype(np.uint8)
        mask = np.full_like(whole, elsewhere)
        mask[..., index % EVERY :: EVERY] = whole[..., index % EVERY :: EVERY]
        nib.save(nib.Nifti1Image(mask, file.affine), folder / f"{facts.name}.nii.gz")
        lines.append(f"{facts.case.images[0]},{facts.name}.nii.gz")
    (folder / "cases.csv").write_text("\n".join(lines))
    return folder / "cases.csv"


def main(data: str, scratch: str, fold: str, steps: str, *arms: str) -> None:
    workspace, shared = Path(scratch) / "workspace", {"fold": int(fold), "steps": int(steps)}
    split = library.prepare(data, api.Settings(**shared), workspace=workspace).data.split
    (held_out := Path(scratch) / "held-out.csv").write_text(
        "\n".join(["image", *(str(each.case.images[0]) for each in split.validation)])
    )
    for arm in arms or ARMS:
        shutil.rmtree(folder := Path(scratch) / arm, ignore_errors=True)
        source, changes = data, {"labelled": round(len(split.labelled) / EVERY)} if arm == "scans" else {}
        if arm == "slices":
            source, changes = write_sparse(split, folder / "data", UNKNOWN), {"fold": "all", "ignore_value": UNKNOWN}
        if arm == "slices-with-organs":
            source, changes = write_sparse(split, folder / "data", 0), {"fold": "all", "empty_slices": "unknown"}
        prepared = library.prepare(source, api.Settings(**shared | changes), workspace=workspace)
        trained = library.train_model(prepared, folder / "run")
        library.predict(trained.model, held_out, folder / "masks")
        scores = api.score(folder / "masks", split.validation[0].case.label.parent)
        by_label = " ".join(f"{label.metrics['dice']:.3f}" for label in scores.labels)
        print(f"{arm}: Dice {scores.metrics['dice']:.3f} ({by_label}), {trained.train_seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

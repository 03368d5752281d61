"""How the time of `check` grows from 500 to 5,000 tiny cases, in each layout.

python -m benchmarks.checking [LAYOUT ...]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from segtrial import api
from tests.formats import save_seg, save_series
from tests.support import blob, save

# The scans and the masks of a case, as patterns for its number.
FOLDERS = {
    "plain": ("images/c{0}", "labels/c{0}"),
    "affixes": ("images/img{0}", "labels/label{0}"),
    "case-folders": ("c{0}/imaging", "c{0}/segmentation"),
    "sequences": ("c{0}/c{0}-t1 c{0}/c{0}-t2", "c{0}/c{0}-seg"),
    "structures": ("c{0}/ct", "c{0}/masks/liver c{0}/masks/spleen"),
    "index": ("x/a{0}", "y/b{0}"),
    "case-list": ("x/a{0}", "y/b{0}"),
}
LAYOUTS = (*FOLDERS, "dicom")


def write(layout: str, root: Path, count: int) -> Path:
    for number in range(count):
        image, mask = blob(number, (8, 8, 2), values=(1, 2))
        if layout == "dicom":
            # All in one folder, which is the hardest case.
            save_seg(root / f"{number}.dcm", save_series(root, image, np.eye(4)), {"liver": mask == 1})
            continue
        scans, masks = (patterns.format(number).split() for patterns in FOLDERS[layout])
        for name in scans:
            save(root / f"{name}.nii.gz", image)
        for value, name in enumerate(masks, start=1):
            save(root / f"{name}.nii.gz", (mask == value).astype(np.uint8))
    rows = [{"image": f"x/a{number}.nii.gz", "label": f"y/b{number}.nii.gz"} for number in range(count)]
    if layout == "index":
        (root / "dataset.json").write_text(json.dumps({"training": rows}))
    if layout == "case-list":
        (root / "cases.csv").write_text("\n".join(["image,label", *(",".join(row.values()) for row in rows)]))
    return root / "cases.csv" if layout == "case-list" else root


def seconds(layout: str, count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        data = write(layout, Path(folder) / "data", count)
        started = time.perf_counter()
        result = api.check(data, workspace=Path(folder) / "workspace")
        if result.errors or result.labelled != count:
            sys.exit(f"{layout} was misread: {result}")
        return time.perf_counter() - started


def main(*layouts: str) -> None:
    for layout in layouts or LAYOUTS:
        # The first call imports the libraries.
        _, few, many = (seconds(layout, count) for count in (5, 500, 5000))
        print(f"{layout}: {few:.1f} s and {many:.1f} s, {many / few:.1f} times as long", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

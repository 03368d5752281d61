"""Seeded, full-size synthetic abdominal CT, each scan with one real pancreas shape.

Every organ varies by itself in size, place and brightness. Bowel loops and two more real pancreas shapes, laid
elsewhere, have the pancreas's own intensity, so only context tells them apart. Scores on these scans compare
settings; they do not predict accuracy on patients.
"""

import functools
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from segtrial.data.formats.nifti import write_nifti
from segtrial.data.geometry import bounding_box
from segtrial.data.scans import read_mask
from segtrial.system.machine import map_scans

AIR, FAT, LUNG = -1000, -100, -820


class Canvas:
    """A scan being painted. Positions are in mm from the body's axis at the pancreas's level."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.spacing = np.array([*[rng.uniform(0.68, 0.95)] * 2, rng.choice([2.5, 2.5, 3.0, 4.0, 5.0])])
        shape = np.array([512, 512, int(rng.uniform(260, 440) / self.spacing[2])])
        self.origin = shape * self.spacing * [*rng.uniform(0.47, 0.53, 2), rng.uniform(0.45, 0.7)]
        self.axes = [
            (np.arange(size) * step - start).astype(np.float32)
            for size, step, start in zip(shape, self.spacing, self.origin, strict=True)
        ]
        self.image = np.full(shape, AIR, np.float32, order="F")

    def column(self, centre: tuple[float, float], radii: np.ndarray, value: float) -> np.ndarray:
        """Paint an elliptic cylinder from head to foot, and return its cross-section."""
        x, y = ((self.axes[axis] - centre[axis]) / radii[axis] for axis in range(2))
        section = x[:, None] ** 2 + y**2 < 1
        np.copyto(self.image, np.float32(value), where=section[..., None])
        return section

    def blob(self, centre: np.ndarray, radii: np.ndarray, value: float, within: np.ndarray) -> None:
        """Paint a tilted, lumpy ellipsoid where the (x, y) section `within` allows."""
        reach = 1.2 * radii.max()
        box = tuple(slice(*np.searchsorted(a, [c - reach, c + reach])) for a, c in zip(self.axes, centre, strict=True))
        offsets = np.ix_(*[a[part] - np.float32(c) for a, part, c in zip(self.axes, box, centre, strict=True)])
        turn = (Rotation.from_rotvec(self.rng.normal(0, 0.25, 3)).as_matrix() / radii[:, None]).astype(np.float32)
        distance = sum(sum(w * offset for w, offset in zip(row, offsets, strict=True)) ** 2 for row in turn)
        lumps = sum(np.sin(offset / np.float32(0.3 * radii.mean()) + self.rng.uniform(0, 7)) for offset in offsets)
        np.copyto(
            self.image[box],
            np.float32(value),
            where=(distance < 1 + 0.1 * lumps) & within[box[:2]][..., None],
        )

    def shape(self, source: Path, centre: np.ndarray, turn: np.ndarray) -> tuple[tuple[slice, ...], np.ndarray]:
        """A real mask, turned by a 3x3 matrix and moved to `centre`: its box in the scan, and its voxels."""
        mask, spacing = _real_shape(source)
        half = np.array(mask.shape) * spacing / 2
        reach = np.abs(turn) @ half
        box = tuple(
            slice(*np.searchsorted(a, [c - r, c + r])) for a, c, r in zip(self.axes, centre, reach, strict=True)
        )
        corner = np.array([part.start for part in box]) * self.spacing - self.origin - centre
        back = np.linalg.inv(turn)
        size = [part.stop - part.start for part in box]
        matrix, offset = back * self.spacing / spacing[:, None], (back @ corner + half) / spacing
        return box, ndimage.affine_transform(mask, matrix, offset, size, np.float32, order=1) > 0.5


def make_abdomen(seed: int, shapes: list[Path]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An int16 image in Hounsfield units, its pancreas mask and their affine. `shapes[0]` is the pancreas."""
    rng = np.random.default_rng(seed)
    canvas = Canvas(rng)
    build = np.array([*rng.uniform(0.88, 1.12, 2), 1.0])

    def near(*place: float, spread: float = 9) -> np.ndarray:
        return np.array(place) * build + rng.normal(0, spread, 3)

    def sized(*radii: float) -> np.ndarray:
        return np.array(radii) * rng.uniform(0.8, 1.2, 3)

    gland = rng.uniform(50, 120)
    trunk = np.array([148, 108]) * build[:2]
    canvas.column((0, 0), trunk + rng.uniform(4, 22), FAT)
    canvas.column((0, 0), trunk, rng.uniform(35, 65))
    cavity = canvas.column((0, 0), trunk - rng.uniform(8, 14), rng.uniform(-105, -45))
    for _ in range(rng.integers(14, 24)):
        place = np.array([rng.uniform(-105, 105), rng.uniform(-15, 80), rng.uniform(-220, 15)])
        heading, radius = rng.normal(size=3), rng.uniform(9, 16)
        for _ in range(rng.integers(4, 10)):
            canvas.blob(place, np.full(3, radius), gland + rng.normal(0, 3), cavity)
            if rng.random() < 0.12:
                canvas.blob(place, np.full(3, radius / 2), AIR, cavity)
            heading = heading / np.linalg.norm(heading) + rng.normal(0, 0.4, 3)
            place = place + heading * radius * 0.8
    for side in (-1, 1):
        canvas.blob(near(70 * side, 0, 190), sized(70, 95, 105), LUNG, cavity)
        canvas.blob(near(38 * side, -52, -130, spread=4), sized(19, 20, 110), rng.uniform(40, 70), cavity)
        canvas.blob(near(68 * side, -45, -35), sized(26, 27, 52), rng.uniform(110, 220), cavity)
    canvas.blob(near(75, 10, 58), sized(78, 78, 62), gland + rng.uniform(-5, 35), cavity)
    canvas.blob(near(-98, -42, 45), sized(28, 42, 45), gland + rng.uniform(-5, 35), cavity)
    stomach = near(-45, 45, 52)
    canvas.blob(stomach, wall := sized(46, 32, 38), gland, cavity)
    canvas.blob(stomach, wall - 7, rng.uniform(-20, 50), cavity)
    canvas.blob(near(52, 8, -18, spread=5), sized(12, 12, 38), gland + rng.normal(0, 5), cavity)
    for decoy, place in zip(shapes[1:], (near(0, 30, -95, spread=16), near(0, 35, -170, spread=20)), strict=True):
        box, inside = canvas.shape(decoy, place, Rotation.from_rotvec(rng.normal(0, 0.2, 3)).as_matrix())
        canvas.image[box][inside & cavity[box[:2]][..., None]] = gland
    spine = near(0, -60, 0, spread=3)
    canvas.column((spine[0], spine[1]), sized(21, 18, 1), rng.uniform(220, 420))
    canvas.column((spine[0] - 10, spine[1] + 31), sized(11, 11, 1), rng.uniform(120, 260))
    canvas.column((spine[0] + 22, spine[1] + 32), sized(13, 9, 1), gland + rng.uniform(0, 50))
    turn = Rotation.from_rotvec(rng.normal(0, 0.08, 3)).as_matrix()
    box, inside = canvas.shape(shapes[0], near(-22, 8, 0, spread=6), turn)
    canvas.image[box][inside] = gland
    mask = np.zeros(canvas.image.shape, np.uint8, order="F")
    mask[box] = inside

    slices = ndimage.gaussian_filter(canvas.image.T, (0.4, 1.1, 1.1), truncate=2)
    slices += rng.standard_normal(slices.shape, np.float32) * np.float32(rng.uniform(10, 24)) * (slices > -990)
    return slices.T.astype(np.int16), mask, np.diag([*canvas.spacing, 1.0])


def write_abdomens(folder: Path, shapes: list[Path], first_seed: int, train: int, test: int) -> Path:
    """Write scans clipped to -125..275 HU and return their case list. No test scan's pancreas is a training one."""

    def write(index: int) -> str:
        name, seed = f"abdomen_{first_seed + index}.nii.gz", first_seed + index
        if not (folder / "images" / name).exists():
            decoys = np.random.default_rng([seed, 1]).choice(len(shapes), 2)
            image, mask, affine = make_abdomen(seed, [shapes[i % len(shapes)] for i in (index, *decoys)])
            header = nib.Nifti1Image(image, affine).header
            write_nifti(folder / "labels" / name, mask, header)
            write_nifti(folder / "images" / name, image.clip(-125, 275), header)
        return f"images/{name},labels/{name},{'train' if index < train else 'val'}"

    (folder / "cases.csv").write_text("\n".join(["image,label,split", *map_scans(write, range(train + test))]))
    return folder / "cases.csv"


@functools.cache
def _real_shape(path: Path) -> tuple[np.ndarray, np.ndarray]:
    mask = read_mask(path)
    return np.pad(mask.voxels[bounding_box(mask.voxels)] > 0, 1).astype(np.uint8), np.array(mask.grid.spacing)

"""The scans of a data set on a model's grid. They are placed once, cached, and held in memory if they fit."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from segtrial.data.arrays import map_array
from segtrial.data.cache import Cache, PreparedCase
from segtrial.data.facts import CaseFacts
from segtrial.data.labels import LabelEncoding
from segtrial.machine import Progress, free_memory, map_scans
from segtrial.registration.model import RegistrationCard
from segtrial.registration.placing import Placed, place
from segtrial.storage import atomic_write, digest
from segtrial.workspace import Workspace

_MEMORY_FRACTION = 0.25


class Volumes:
    """`volumes[name]` is a case's `Placed`. Only whole masks are placed with their scans."""

    def __init__(
        self,
        cases: Sequence[CaseFacts],
        labels: LabelEncoding,
        card: RegistrationCard,
        template: np.ndarray | None,
        workspace: Workspace,
        progress: Progress | None = None,
    ) -> None:
        self.cases, self.labels, self.card = {case.name: case for case in cases}, labels, card
        self._template, self._folder = template, workspace.cache / "placed"
        self._grid = digest(card.plan.resampling, card.plan.patch, card.normalisation, _digest_of(template))
        whole = [case if has_whole_mask(case) else case.without_mask() for case in self.cases.values()]
        prepared = Cache(workspace, card.plan.resampling, labels).prepare(whole, progress)
        self._paths = dict(zip(self.cases, map_scans(self._place, prepared, progress), strict=True))
        needed = len(self.cases) * math.prod(card.plan.patch) * (4 * len(card.normalisation) + 1)
        self._held: dict[str, Placed] = {}
        if needed < _MEMORY_FRACTION * free_memory():
            self._held = {name: Placed(*map(np.array, self[name])) for name in self.cases}

    def __getitem__(self, name: str) -> Placed:
        return self._held.get(name) or Placed(*map(map_array, self._paths[name]))

    def _place(self, case: PreparedCase) -> list[Path]:
        key = digest(self._grid, (case.classes_path or case.image_path).name, case.facts.image.affine)
        paths = [self._folder / f"{key}.{part}.npy" for part in Placed._fields]
        if not all(map(Path.exists, paths)):
            classes = case.classes() if case.classes_path else None
            placed = place(
                case.image(), classes, case.facts.image, self.card, self._template, case.facts.case.images[0]
            )
            for path, array in zip(paths, placed, strict=True):
                with atomic_write(path) as file:
                    np.save(file, array)
        return paths


def has_whole_mask(case: CaseFacts) -> bool:
    return case.mask is not None and not case.mask.partial


def _digest_of(template: np.ndarray | None) -> str | None:
    return None if template is None else digest(template.tobytes().hex())

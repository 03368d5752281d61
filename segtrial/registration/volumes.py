"""The scans of a data set on a model's grid. They are placed once, cached, and held in memory if they fit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segtrial.data.arrays import map_array
from segtrial.data.cache import Cache, PreparedCase
from segtrial.data.facts import CaseFacts
from segtrial.data.labels import LabelEncoding
from segtrial.registration.model import RegistrationCard
from segtrial.registration.placing import Placed, place
from segtrial.storage.records import atomic_write, digest
from segtrial.storage.workspace import Workspace
from segtrial.system.machine import Progress, free_memory, map_scans

_MEMORY_FRACTION = 0.25


@dataclass(frozen=True)
class Volumes:
    """Cases on a model's grid. `volumes[name]` gives one case's arrays."""

    cases: Mapping[str, CaseFacts]
    labels: LabelEncoding
    card: RegistrationCard
    places: Mapping[str, Placed | list[Path]]
    """The arrays, or their files."""

    def __getitem__(self, name: str) -> Placed:
        found = self.places[name]
        return found if isinstance(found, Placed) else Placed(*map(map_array, found))


def place_cases(
    cases: Sequence[CaseFacts],
    labels: LabelEncoding,
    card: RegistrationCard,
    template: np.ndarray | None,
    workspace: Workspace,
    progress: Progress | None = None,
) -> Volumes:
    """Place the scans on the model's grid, or find them in the cache. A partly drawn mask is left out."""
    named = {case.name: case for case in cases}
    grid = digest(card.plan.resampling, card.plan.patch, card.normalisation, _digest_of(template))

    def cached(case: PreparedCase) -> list[Path]:
        key = digest(grid, (case.classes_path or case.image_path).name, case.facts.image.affine)
        paths = [workspace.cache / "placed" / f"{key}.{part}.npy" for part in Placed._fields]
        if not all(map(Path.exists, paths)):
            classes = case.classes() if case.classes_path else None
            placed = place(case.image(), classes, case.facts.image, card, template, case.facts.case.images[0])
            for path, array in zip(paths, placed, strict=True):
                with atomic_write(path) as file:
                    np.save(file, array)
        return paths

    whole = [case if has_whole_mask(case) else case.without_mask() for case in named.values()]
    prepared = Cache(workspace, card.plan.resampling, labels).prepare(whole, progress)
    mapped = Volumes(named, labels, card, dict(zip(named, map_scans(cached, prepared, progress), strict=True)))
    if len(named) * math.prod(card.plan.patch) * (4 * len(card.normalisation) + 1) > _MEMORY_FRACTION * free_memory():
        return mapped
    return Volumes(named, labels, card, {name: Placed(*map(np.array, mapped[name])) for name in named})


def has_whole_mask(case: CaseFacts) -> bool:
    return case.mask is not None and not case.mask.partial


def _digest_of(template: np.ndarray | None) -> str | None:
    return None if template is None else digest(template.tobytes().hex())

"""Score a registration model on fixed pairs, on the fixed scans' own grids."""

import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from threadpoolctl import threadpool_limits

from segtrial.data.facts import cached_mask, undrawn_classes
from segtrial.data.labels import UNKNOWN_CLASS
from segtrial.evaluation.metrics import dice, measure
from segtrial.evaluation.suspicions import few_cases_warning
from segtrial.registration.feed import batch_of
from segtrial.registration.network import Fields, Registrar
from segtrial.registration.pairs import Pair
from segtrial.registration.results import LabelOverlap, PairScore, PairScores
from segtrial.registration.volumes import Volumes
from segtrial.storage.workspace import Workspace
from segtrial.system.machine import MAX_SCANS_IN_MEMORY, Progress, ahead, usable_cores

_MUCH_FOLDING = 0.01


class PairValidator:
    def __init__(self, registrar: Registrar, volumes: Volumes, workspace: Workspace, batch: int) -> None:
        self.registrar, self.volumes, self._workspace, self._batch = registrar, volumes, workspace, batch
        self._classes = functools.lru_cache(MAX_SCANS_IN_MEMORY)(self._read_classes)

    @threadpool_limits.wrap(limits=1, user_api="blas")
    def score(self, pairs: Sequence[Pair], progress: Progress | None = None, distances: bool = True) -> PairScores:
        """While the network runs on one batch, the next is put together, and the last is scored on other threads."""
        started, threads = time.perf_counter(), min(usable_cores(), MAX_SCANS_IN_MEMORY)
        pending: list[Future[PairScore]] = []
        with ThreadPoolExecutor(threads) as pool:
            for pair, fields in self.fields(pairs):
                pending.append(pool.submit(self._score, pair, fields, distances))
                if len(pending) > (waiting := 2 * max(threads, self._batch)):
                    pending[-waiting].result()
                if progress:
                    progress(len(pending) / len(pairs))
        return _summarise([each.result() for each in pending], time.perf_counter() - started)

    def fields(self, pairs: Sequence[Pair]) -> Iterator[tuple[Pair, Fields]]:
        size = min(self._batch, len(pairs)) or 1
        groups = [list(pairs[first : first + size]) for first in range(0, len(pairs), size)]
        # A last, short group is filled up, so that the network sees one shape.
        batches = ahead(lambda group: batch_of(self.volumes, (group * size)[:size]), groups)
        for group, batch in zip(groups, batches, strict=True):
            found = self.registrar.fields(batch)
            yield from ((pair, Fields(*(part[row] for part in found))) for row, pair in enumerate(group))

    def _score(self, pair: Pair, fields: Fields, distances: bool) -> PairScore:
        labelled = all(self.volumes.cases[name].is_reference for name in pair)
        return PairScore(
            **pair._asdict(),
            folding=float(fields.folding),
            log_jacobian_sd=float(fields.log_jacobian_sd),
            labels=tuple(self._overlaps(pair, fields.field, distances)) if labelled else (),
        )

    def _overlaps(self, pair: Pair, field: np.ndarray, distances: bool) -> Iterator[LabelOverlap]:
        labels, (moving, fixed) = self.volumes.labels, (self.volumes.cases[name] for name in pair)
        placed, own, reference = [self.volumes[name] for name in pair], *map(self._classes, pair)
        before, after = (
            self.registrar.mapping(placed[0], placed[1], each).nearest(own, moving.image.grid, fixed.image.grid)
            for each in (None, field)
        )
        is_whole = all(case.mask and case.mask.known_fraction == 1 for case in (moving, fixed))
        undrawn = undrawn_classes(moving, labels) | undrawn_classes(fixed, labels)
        for region in labels.scored:
            members = labels.classes_of(region.values)
            of = region.model_copy(update={"values": tuple(members)}).of
            # A structure that one of the scans lacks cannot be aligned.
            if undrawn[members].any() or not (of(own).any() and of(reference).any()):
                continue
            overlaps = [
                dice(of(each) & (reference != UNKNOWN_CLASS), of(reference) & (each != UNKNOWN_CLASS))
                for each in (before, after)
            ]
            if overlaps[0] is not None and overlaps[1] is not None:
                found = measure(of(after), of(reference), fixed.image.spacing, 0) if distances and is_whole else None
                hd95_mm = found.hd95_mm if found else None
                yield LabelOverlap(
                    label=region.number, name=region.name, dice_before=overlaps[0], dice=overlaps[1], hd95_mm=hd95_mm
                )

    def _read_classes(self, name: str) -> np.ndarray:
        values, known = cached_mask(self.volumes.cases[name], self._workspace)
        classes = self.volumes.labels.to_classes(values)
        return classes if known is None else np.where(known, classes, np.uint8(UNKNOWN_CLASS))


def _summarise(pairs: Sequence[PairScore], seconds: float) -> PairScores:
    def mean(rows: Sequence, field: str) -> float | None:
        values = [value for row in rows if (value := getattr(row, field)) is not None]
        return statistics.mean(values) if values else None

    by_label, overlap = defaultdict(list), ("dice_before", "dice", "hd95_mm")
    for row in (row for pair in pairs for row in pair.labels):
        by_label[row.label].append(row)
    labels = [
        rows[0].model_copy(update={name: mean(rows, name) for name in overlap}) for _, rows in sorted(by_label.items())
    ]
    metrics = {name: mean(labels, name) for name in overlap} | {
        name: mean(pairs, name) for name in ("folding", "log_jacobian_sd")
    }
    metrics["seconds_a_pair"] = seconds / len(pairs) if pairs else None
    scans = {name for pair in pairs for name in (pair.moving, pair.fixed)}
    warnings = (*few_cases_warning(len(scans)), *_warnings(metrics))
    return PairScores(metrics=metrics, labels=tuple(labels), pairs=tuple(pairs), warnings=warnings)


def _warnings(metrics: dict[str, float | None]) -> Iterator[str]:
    if (metrics["folding"] or 0) > _MUCH_FOLDING:
        yield f"{metrics['folding']:.1%} of the voxels fold. Raise registration.smoothness."
    if (metrics["dice"] or 0) < (metrics["dice_before"] or 0):
        yield "The masks overlap less than before registering. Train longer, or with another registration.align."

"""Tell an organ from a lesion, once for each label.

An organ occurs once in every scan, so a second one may be deleted, or taught as background. Doing that to a lesion
gives a wrong result, while treating an organ as a lesion only loses some accuracy. So any doubt counts for a lesion.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from scipy import ndimage

from segtrial.data.boxes import corners
from segtrial.data.components import in_one_piece, largest_cluster_fraction, pieces_of
from segtrial.data.facts import CaseFacts, cached_mask, volume_ml
from segtrial.data.geometry import Box, bounding_box
from segtrial.data.labels import LabelEncoding
from segtrial.data.layers import holds
from segtrial.data.partial import completed
from segtrial.errors import InputError
from segtrial.settings import MAX_CLASSES
from segtrial.settings.types import Frozen
from segtrial.storage.workspace import Workspace
from segtrial.text import first_few

_ENOUGH_SCANS, _MOST_INSPECTED = 5, 30
"""In fewer scans than the first, lesions may be single and alike by chance."""
_MOST_ABSENT = 0.05
"""An organ may be missing from this fraction of the masks, as after surgery or by an oversight."""
_MOST_LOG_VOLUME_SD, _MOST_LOG_VOLUME_SD_IF_NAMED = 0.65, 1.0
"""Organs were measured at 0.1 to 0.45, and lesions at 0.9 and more. Organs that fill and empty lie between."""
_MOST_SHIFT_OF_OWN_SIZE, _MOST_SHIFT_OF_SCAN = 0.45, 0.08
"""The standard deviation of an organ's centre, as fractions of its own extent and of the scan's."""

_LESION_WORDS = re.compile(
    r"lesion|tumou?r|cancer|carcinom|sarcom|lymphom|adenom|gliom|glioblast|meningiom|schwannom|neoplas|metasta|nodul|"
    r"infarct|isch[ae]+mi|stroke|h[ae]+morrh|h[ae]+matom|bleed|o?edema|necro|enhanc|cyst|polyp|plaque|calcif|aneurysm|"
    r"thromb|embol|scars?\b|fibros|abscess|stone|fracture|hyperintens|infect|\b(mass(es)?|mets?|nodes?|wmh|[gcpi]tv[a-z]?)\b"
)
_ORGAN_WORD = re.compile(
    r"(liver|spleen|pancrea|kidney|adrenal|(gall)?bladder|stomach|duoden|o?esophag|rectum|prostat|uterus|heart|atri|"
    r"ventricl|ventricul|myocardi|aorta|cava|trachea|lung|brain(stem)?|cerebell|hippocamp|thalam|amygdal|putamen|"
    r"caudate|spinal(cord)?|parotid|mandib|thyroid|larynx|pharyn|cochlea|chiasm|optic|pituitar|femur|femoral|tibia|"
    r"patella|humerus|sternum|sacrum)\w{0,2}|lv|rv|la|ra|myo|cord|eye|lens"
)
_QUALIFIERS = set(
    "left right l r lt rt upper lower middle anterior posterior superior inferior normal whole urinary gall bone gland "
    "glnd lobe head body tail stem nerve nrv vena cavity wall blood pool of the".split()
)
"""The only other words that an organ's name may have. With any further one, it may be a lesion in that organ."""


class LabelKind(Frozen):
    """The decision on one label."""

    label: int
    """Its value in predicted masks."""
    name: str
    kind: Literal["organ", "lesion"]
    reason: str
    """A clause that can follow "because"."""
    undecided: bool = False
    """It looks like an organ, but in too few masks. Predictions on unlabelled scans may still show that it is one."""


@dataclass(frozen=True)
class Occurrence:
    """One label in one mask. Each array has an entry for each axis."""

    volume_ml: float
    connected: float
    """The fraction of it that lies in its largest 26-connected piece."""
    clustered: float
    """The same for its largest cluster, which bridges small gaps."""
    offset_mm: np.ndarray
    """From the scan's centre to its own."""
    extent_mm: np.ndarray
    scan_mm: np.ndarray

    @classmethod
    def of(cls, mask: np.ndarray, spacing_mm: Sequence[float]) -> Self | None:
        """Measure a boolean (x, y, z) mask. None if it is empty."""
        box = bounding_box(mask)
        return cls.in_box(mask[box], box, mask.shape, spacing_mm) if box else None

    @classmethod
    def in_box(cls, own: np.ndarray, box: Box, shape: Sequence[int], spacing_mm: Sequence[float]) -> Self:
        """Measure a mask of `shape`, given its bounding box and the part that lies in it."""
        spacing = np.asarray(spacing_mm)
        pieces = np.bincount(pieces_of(own)[own])
        return cls(
            volume_ml=pieces.sum() * math.prod(spacing_mm) / 1000,
            connected=pieces.max() / pieces.sum(),
            clustered=largest_cluster_fraction(own, spacing_mm) if len(pieces) > 2 else 1.0,
            offset_mm=(np.mean(corners(box), axis=0) - np.divide(shape, 2)) * spacing,
            extent_mm=spacing * own.shape,
            scan_mm=spacing * shape,
        )


def label_kinds(
    cases: Sequence[CaseFacts], labels: LabelEncoding, workspace: Workspace, organs: Sequence[int] | None = None
) -> tuple[LabelKind, ...]:
    """Decide each label's kind from the masks of these cases. `organs` is the setting of that name."""
    values = [label.value for label in labels]
    if organs is not None:
        if unknown := sorted(set(organs) - set(values)):
            raise InputError(f"organs names {unknown}, but the labels' values are {values}.")
        reason = "the setting organs says so"
        return tuple(_kind(each.value, each.name, each.value in organs, reason) for each in labels)
    found, kinds = occurrences(cases, labels, workspace), []
    for label in labels:
        # Where some slices are unknown, a small structure may lie between the drawn ones.
        whole = [
            case for case in cases if case.mask and case.mask.covers(label.values) and case.mask.known_fraction == 1
        ]
        absent = sum(not volume_ml(case, label.values) for case in whole)
        kinds.append(judge(label.value, label.name, found[label.value], absent, len(whole)))
    return tuple(kinds)


def occurrences(cases: Sequence[CaseFacts], labels: LabelEncoding, workspace: Workspace) -> dict[int, list[Occurrence]]:
    """By each label's value, its measurements in a sample of the masks that hold it."""
    found: dict[int, list[Occurrence]] = {label.value: [] for label in labels}
    # By content, so that the sample does not depend on the files' names.
    for case in sorted(cases, key=lambda case: case.image.digest):
        wanted = [each for each in labels if len(found[each.value]) < _MOST_INSPECTED and volume_ml(case, each.values)]
        if wanted := wanted[:MAX_CLASSES]:
            mask = completed(*cached_mask(case, workspace), case.image.spacing)
            if mask.ndim == 4:
                for label in wanted:
                    found[label.value] += filter(None, [Occurrence.of(holds(mask, label.values), case.image.spacing)])
                continue
            classes = LabelEncoding(tuple(wanted)).to_classes(mask)
            for index, (label, box) in enumerate(zip(wanted, ndimage.find_objects(classes), strict=False), start=1):
                if box:
                    own = classes[box] == index
                    found[label.value].append(Occurrence.in_box(own, box, classes.shape, case.image.spacing))
    return found


def judge(value: int, name: str, found: Sequence[Occurrence], absent: int, masks: int) -> LabelKind:
    """Decide on a label that `absent` of `masks` whole masks lack, from its measurements in the others."""
    if is_lesion_name(name):
        return _kind(value, name, False, "its name is that of a lesion")
    own_words = set(_words(name).split()) - _QUALIFIERS
    named = bool(own_words) and all(map(_ORGAN_WORD.fullmatch, own_words))
    if not found:
        return _kind(value, name, False, "no mask holds it")
    if absent > _MOST_ABSENT * masks:
        return _kind(value, name, False, f"{absent} of {masks} masks lack it")
    # A thin organ falls apart where the voxels are large.
    if not in_one_piece([each.clustered if named else each.connected for each in found]):
        return _kind(value, name, False, "it is often in several pieces")
    if len(found) < _ENOUGH_SCANS:
        if named:
            return _kind(value, name, True, f"it has an organ's name, and is in one piece in {len(found)} mask(s)")
        reason = f"{len(found)} mask(s) are too few to show that it is an organ"
        return LabelKind(label=value, name=name, kind="lesion", reason=reason, undecided=True)
    if feature := difference(found, named):
        return _kind(value, name, False, f"its {feature} differs widely between the masks")
    return _kind(value, name, True, "it is in every mask, in one piece, and alike in size and place")


def is_lesion_name(name: str) -> bool:
    return bool(_LESION_WORDS.search(_words(name)))


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+", " ", name).lower()


def with_predictions(kind: LabelKind, drawn: Sequence[Occurrence], predicted: Sequence[Occurrence | None]) -> LabelKind:
    """Settle an undecided label with its largest piece in each of some predicted masks, or None where it is absent.

    A model that has seen few masks also marks look-alikes, so further pieces prove nothing. But it finds an organ in
    the same place each time, and a lesion wherever that lies.
    """
    found = [each for each in predicted if each]
    if len(drawn) + len(found) < _ENOUGH_SCANS:
        return kind
    if len(found) < 0.75 * len(predicted):
        return _kind(kind.label, kind.name, False, "many of the masks predicted for unlabelled scans lack it")
    if feature := difference([*drawn, *found], named=False, spread=_robust_sd):
        return _kind(kind.label, kind.name, False, f"its {feature} differs widely between the predicted masks")
    return _kind(kind.label, kind.name, True, f"it is alike in size and place in {len(found)} predicted masks too")


def as_known_organ(kind: LabelKind) -> LabelKind:
    """Settle an undecided label that an earlier model, with more evidence, took for an organ."""
    return _kind(kind.label, kind.name, True, "the model that this run follows knew it as one")


def organ_values(kinds: Sequence[LabelKind]) -> tuple[int, ...]:
    return tuple(each.label for each in kinds if each.kind == "organ")


def describe_kinds(kinds: Sequence[LabelKind]) -> list[str]:
    """A sentence for each group of labels that have the same kind for the same reason."""
    groups = defaultdict(list)
    for each in kinds:
        groups["Organ" if each.kind == "organ" else "Treated as a lesion", each.reason].append(f"'{each.name}'")
    lines = [f"{kind}, because {reason}: {first_few(names, 8)}." for (kind, reason), names in groups.items()]
    if any(each.undecided for each in kinds):
        values = ",".join(str(each.label) for each in kinds if each.kind == "organ" or each.undecided)
        lines.append(f"If every scan has just one of each, set organs=[{values}], which is more accurate.")
    return lines


def _sd(values: np.ndarray) -> np.ndarray:
    return np.std(values, axis=0, ddof=1)


def _robust_sd(values: np.ndarray) -> np.ndarray:
    """The standard deviation that the interquartile range implies, which a few wrong predictions do not change."""
    return np.subtract(*np.percentile(values, [75, 25], axis=0)) / 1.349


def difference(
    found: Sequence[Occurrence], named: bool, spread: Callable[[np.ndarray], np.ndarray] = _sd
) -> str | None:
    """`size` or `place`, if that differs between scans more than an organ's does."""
    if spread(np.log([each.volume_ml for each in found])) > (
        _MOST_LOG_VOLUME_SD_IF_NAMED if named else _MOST_LOG_VOLUME_SD
    ):
        return "size"
    shift = spread(np.array([each.offset_mm for each in found]))
    own, scan = (np.median([getattr(each, name) for each in found], axis=0) for name in ("extent_mm", "scan_mm"))
    # The middle axis counts, since along one of them scans often cover different lengths of the body.
    moves = np.median(shift / own) > _MOST_SHIFT_OF_OWN_SIZE or np.median(shift / scan) > _MOST_SHIFT_OF_SCAN
    return "place" if moves and not named else None


def _kind(value: int, name: str, organ: bool, reason: str) -> LabelKind:
    return LabelKind(label=value, name=name, kind="organ" if organ else "lesion", reason=reason)

"""The words in the names of files and folders, and what people mean by them."""

import functools
import re
import unicodedata

from segtrial.data.channels import plain

MASK = frozenset(
    "label labels labelmap lbl mask masks seg segs segmentation segmentations segm gt groundtruth truth annotation "
    "annotations contour contours roi rois manual rtstruct".split()
)
IMAGE = frozenset("image images img imgs imaging volume volumes vol scan scans unlabelled unlabeled".split())
SEQUENCE = frozenset(
    "t1 t1w t1c t1n t1ce t1gd t2 t2w t2f t2s t2star flair pd adc dwi hbv swi psir lge ct cta ncct cect pet suv mr mri "
    "arterial venous portal delayed native dicom".split()
)
SIDES = frozenset("l r lt rt lh rh left right".split())
SPLITS = {
    **dict.fromkeys(("tr", "train", "training"), "train"),
    **dict.fromkeys(("va", "val", "valid", "validation"), "val"),
    **dict.fromkeys(("ts", "test", "testing"), "test"),
}
_ROLE_AND_SPLIT = re.compile(r"(images|labels|masks)(tr|ts|va|val)\b")


@functools.lru_cache(maxsize=2**16)
def words(name: str) -> tuple[str, ...]:
    """`words("Case007_T1c")` is ('case', '7', 't1c')."""
    return tuple(plain(_ROLE_AND_SPLIT.sub(r"\1 \2", unicodedata.normalize("NFC", name).casefold())).split())


def folder_role(name: str) -> str | None:
    """`mask` for a name such as `labelsTr`, `image` for one such as `TrainImages`, and otherwise None."""
    own = set(_folder_words(name)) - SPLITS.keys() - {"ground", "dicom"}
    if own and own <= MASK:
        return "mask"
    return "image" if own and own <= IMAGE else None


def folder_split(name: str) -> str | None:
    """`train`, `val` or `test` for a name such as `imagesTs`, `validation` or `test_cases`."""
    own = [word for word in _folder_words(name) if word not in MASK | IMAGE | {"set", "data"}]
    # `TS_01` may be anything, and `test_retest` is a kind of study.
    if not own or "retest" in own or (len(own) > 1 and len(own[0]) < 3):
        return None
    return SPLITS.get(own[0])


def _folder_words(name: str) -> tuple[str, ...]:
    return words(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))

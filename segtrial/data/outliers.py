"""Scans and masks that are unlike the rest of their data set. Each kind gives one warning that names the cases."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from segtrial.data.channels import says_ct
from segtrial.data.facts import CaseFacts, volume_ml
from segtrial.data.findings import Finding
from segtrial.text import first_few, format_size

_LEAST_CASES, _LEAST_MASKS = 3, 5
_FAR_SPACING, _FAR_SPREAD, _FAR_VOLUME = 3.0, 4.0, 5.0
_RARE = 0.25
"""Where more scans than this fraction differ in their voxel size, the data is mixed and they are no outliers."""
_DEVIATIONS = 6.0


def outliers(cases: Sequence[CaseFacts], modalities: Sequence[str] | None) -> Iterator[Finding]:
    left_out = "Such a scan is left out, unless normalisation=zscore."
    for channel, odd in not_in_hounsfield_units(cases, modalities).items():
        unlike, shifted = "not in Hounsfield units, unlike most", [c for c in odd if c.image.channels[channel].shifted]
        yield from _named(shifted, channel, f"{unlike}; the intercept seems to be missing. {left_out} Subtract 1024.")
        rest = [case for case in odd if case not in shifted]
        yield from _named(rest, channel, f"{unlike}: rescaled, or another kind of scan. {left_out} Export again.")
    if len(cases) >= _LEAST_CASES:
        for channel in range(len(cases[0].image.channels)):
            yield from _intensities(cases, channel)
        yield from _spacings(cases)


def not_in_hounsfield_units(cases: Sequence[CaseFacts], modalities: Sequence[str] | None) -> dict[int, list[CaseFacts]]:
    """For each channel that is CT in most labelled scans, the cases in which it plainly is not."""
    deciding, found = [case for case in cases if case.mask] or cases, {}
    for channel in range(len(cases[0].image.channels) if cases else 0):
        mostly_ct = 2 * sum(case.image.channels[channel].ct for case in deciding) > len(deciding)
        if mostly_ct and not (modalities and says_ct(modalities[channel]) is False):
            found[channel] = [case for case in cases if case.image.channels[channel].not_hounsfield]
    return found


def label_outliers(cases: Sequence[CaseFacts], labels: Mapping[str, Sequence[int]], named: bool) -> Iterator[Finding]:
    """Warn of labels with an unusual volume, and of two labels that never share a mask and so may be one structure.

    `cases` are labelled. With `named`, the user has declared the labels to be different, and only volumes are checked.
    """
    volumes = {name: np.array([volume_ml(case, values) for case in cases]) for name, values in labels.items()}
    for name, found in volumes.items():
        yield from _volumes(cases, name, found)
    drawn = sum(bool(case.mask and case.mask.counts) for case in cases)
    for one, other in [] if named or drawn < _LEAST_CASES else itertools.combinations(labels, 2):
        first, second = volumes[one] > 0, volumes[other] > 0
        if first.any() and second.any() and not (first & second).any() and (first | second).sum() >= 0.8 * drawn:
            rarer = [
                case for case, has in zip(cases, first if first.sum() < second.sum() else second, strict=True) if has
            ]
            merged = [*labels[one], *labels[other]]
            yield Finding(
                file=str(rarer[0].case.label),
                message=f"No mask holds both '{one}' and '{other}'; the rarer is in {_names(rarer)}. If they are one "
                f"structure, merge them with the setting `labels={{structure: {merged}}}`.",
            )


def _intensities(cases: Sequence[CaseFacts], channel: int) -> Iterator[Finding]:
    """Warn of CT among other scans, and of CT with a narrow window. MRI has no fixed scale to compare."""
    own = {case.name: case.image.channels[channel] for case in cases}
    ct, others = ([case for case in cases if own[case.name].ct == kind] for kind in (True, False))
    shifted = [case for case in others if own[case.name].shifted]
    if 2 * len(ct) < len(cases):
        remedy = "Add the intercept to the others" if 2 * len(shifted) > len(others) else "Remove other kinds of scan"
        yield from _named(ct, channel, f"in Hounsfield units, unlike most. {remedy}, or set normalisation=zscore.")
        return
    usual = np.median([own[case.name].high - own[case.name].low for case in ct])
    narrow = [case for case in ct if own[case.name].high - own[case.name].low < usual / _FAR_SPREAD]
    yield from _named(narrow, channel, "clipped to a narrower window than most. Export again with all values.")


def _spacings(cases: Sequence[CaseFacts]) -> Iterator[Finding]:
    sizes = np.sort([case.image.spacing for case in cases], axis=1)
    usual = np.median(sizes, axis=0)
    far = (np.abs(np.log(sizes / usual)) > np.log(_FAR_SPACING)).any(axis=1)
    # A converter that loses the voxel size writes 1 mm.
    far |= (sizes == 1).all(axis=1) & (np.abs(np.log(usual)).max() > np.log(1.4))
    if far.any() and far.mean() <= max(_RARE, 1 / len(cases)):
        odd = list(itertools.compress(cases, far))
        found = f"voxels of {format_size(odd[0].image.spacing)} mm, where most have about {format_size(usual.round(2))}"
        yield from _named(odd, 0, f"unlike most in voxel size: the first has {found}. Check the header, or remove.")


def _volumes(cases: Sequence[CaseFacts], name: str, volumes: np.ndarray) -> Iterator[Finding]:
    """Warn of masks in which a label's volume is far from the median. The limit is wider if volumes vary much."""
    if (present := volumes > 0).sum() < _LEAST_MASKS:
        return
    usual = np.median(volumes[present])
    distance = np.abs(np.log(volumes[present] / usual))
    far = distance > max(np.log(_FAR_VOLUME), _DEVIATIONS * 1.48 * np.median(distance))
    if odd := list(itertools.compress(itertools.compress(cases, present), far)):
        yield Finding(
            file=str(odd[0].case.label),
            message=f"'{name}' has an unusual volume in {_names(odd)}: {volumes[present][far][0]:.3g} ml in the first, "
            f"where most have about {usual:.3g}. Check the mask, its values and its voxel size.",
        )


def _named(cases: Sequence[CaseFacts], channel: int, what: str) -> Iterator[Finding]:
    if cases:
        images = cases[0].case.images
        message = f"{_names(cases)} {'are' if cases[1:] else 'is'} {what}"
        yield Finding(file=str(images[min(channel, len(images) - 1)]), message=message)


def _names(cases: Sequence[CaseFacts]) -> str:
    return first_few([case.name for case in cases], 10)

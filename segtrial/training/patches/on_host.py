"""Make the chosen patches in NumPy, which is the faster way on a CPU."""

import numpy as np

from segtrial.data.intensity import background, normalise
from segtrial.models.card import ModelCard
from segtrial.training.patches.augment import dense_offsets
from segtrial.training.patches.choices import GroupSpec, MaskCrop, PatchSpec
from segtrial.training.patches.group import VIEWS, Group
from segtrial.training.patches.interpolation import BACKGROUND, Warp, crop, nearest_voxels, outside


def make_group(choices: GroupSpec, card: ModelCard) -> Group:
    labelled, unlabelled = ([_Patch(each, card) for each in part] for part in (choices.labelled, choices.unlabelled))
    images, classes = np.stack([each.augmented() for each in labelled]), np.stack([each.classes() for each in labelled])
    if unlabelled:
        views = np.stack([(each.plain(), each.augmented()) for each in unlabelled], axis=1)
        lookup = np.stack([each.lookup() for each in unlabelled])
    else:
        views, lookup = np.empty((VIEWS, 0, *images.shape[1:]), np.float32), np.empty((0, *card.plan.patch), np.int32)
    pseudo_labels = np.array([each.classes() for each in unlabelled if each.choice.mask], np.uint8)
    return Group(
        images, classes, views, lookup, choices.draws, choices.undrawn, pseudo_labels.reshape(-1, *card.plan.patch)
    )


class _Patch:
    def __init__(self, choice: PatchSpec, card: ModelCard) -> None:
        self.choice, self.place, self.normalisation = choice, choice.place, card.normalisation
        self.size = np.array(card.plan.patch)
        self.offsets = dense_offsets(self.place.control, card.plan.patch)
        self.warp = self._warp_at(self.place.start)

    def plain(self) -> np.ndarray:
        return self._image(None)

    def augmented(self) -> np.ndarray:
        image = np.flip(self._image(self.warp), self.place.mirrored)
        return self.choice.change.apply(image) if self.choice.change else image

    def classes(self) -> np.ndarray:
        mask = self.choice.mask
        assert isinstance(mask, MaskCrop)
        warp = self.warp if np.array_equal(mask.start, self.place.start) else self._warp_at(mask.start)
        read = (
            warp.nearest(mask.classes, mask.outside)
            if warp
            else crop(mask.classes, mask.start, self.size, mask.outside)
        )
        return np.flip(read, self.place.mirrored)

    def lookup(self) -> np.ndarray:
        lookup = nearest_voxels(self.offsets, self.size)
        if self.choice.reach:
            lookup = np.where((lookup >= 0) & outside(self.choice.reach, self.size).ravel()[lookup], BACKGROUND, lookup)
        return np.flip(lookup, self.place.mirrored)

    def _warp_at(self, start: np.ndarray) -> Warp | None:
        centre = (start + (self.size - 1) / 2).astype(np.float32)
        return None if self.offsets is None else Warp(self.offsets + centre[:, None, None, None])

    def _image(self, warp: Warp | None) -> np.ndarray:
        source = self.choice.source
        volume = source.case.image()
        channels = [
            warp.linear(volume[..., index], fill)
            if warp
            else crop(volume[..., index], self.place.start, self.size, fill)
            for index, fill in enumerate(background(source.intensities))
        ]
        return normalise(np.stack(channels, axis=-1), source.intensities, self.normalisation)

"""Warp and change the chosen patches on the training device, in one function that XLA compiles.

Only the noise differs from what `on_host` makes. Indices are int64, since TensorFlow does int32 sums on the host.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from segtrial.networks.devices import training_devices
from segtrial.networks.runtime import tf
from segtrial.training.patches.augment import CONTROL_POINTS, LEAST_SPAN
from segtrial.training.patches.group import VIEWS, Group
from segtrial.training.patches.interpolation import BACKGROUND, UNKNOWN
from segtrial.training.patches.packing import BatchCrops, GroupCrops, IntensityParameters, PackedCrops, ResidentScans

Offsets = Sequence[tf.Tensor]
"""For each axis, how many voxels from the patch's centre each voxel is read. They broadcast to (batch, x, y, z)."""
Taps = list[tuple[tf.Tensor, tf.Tensor]]
"""The voxels along one axis that a position draws on, each with its weight."""


class Augmenter:
    """Turns each step's `GroupCrops` into its `Group`s. Each device holds the cohort, if that fits."""

    def __init__(self, cohort: ResidentScans, patch: Sequence[int]) -> None:
        self.cohort, self._patch, self._devices = cohort, tuple(patch), training_devices()
        self.compiled = tf.function(self._group, jit_compile=True, autograph=False)
        self._held: dict[str, tuple[tf.Tensor, ...]] = {}
        self._padded_length = 1

    def groups(self, step: Sequence[GroupCrops]) -> list[Group]:
        """Several devices take a step's groups in turn, as the step itself does."""
        groups = []
        for device, cuts in zip(itertools.cycle(self._devices), step):
            with tf.device(device):
                groups.append(self.compiled(self.with_voxels(cuts, device)))
        return groups

    def with_voxels(self, cuts: GroupCrops, device: str) -> GroupCrops:
        """The cuts with the cohort in place of empty voxels, and all others padded to one length.

        XLA compiles anew for each length, so that length is a power of two and only ever grows.
        """
        if self.cohort.first and device not in self._held:
            self._held[device] = tuple(map(tf.identity, self.cohort.arrays()))
        batches = (cuts.labelled, *cuts.unlabelled)
        longest = max(boxes.voxels.shape[0] for batch in batches for boxes in (batch.images, *batch.masks))
        self._padded_length = max(self._padded_length, 2 ** (longest - 1).bit_length())

        def filled(boxes: PackedCrops, kind: int) -> PackedCrops:
            if not (length := boxes.voxels.shape[0]):
                return boxes._replace(voxels=self._held[device][kind])
            # A GPU cannot pad integers of 16 bits.
            voxels = tf.cast(boxes.voxels, tf.float32)
            return boxes._replace(voxels=tf.pad(voxels, [[0, self._padded_length - length], [0, 0]]))

        labelled, *unlabelled = (
            batch._replace(images=filled(batch.images, 0), masks=tuple(filled(each, 1) for each in batch.masks))
            for batch in batches
        )
        return cuts._replace(labelled=labelled, unlabelled=tuple(unlabelled))

    def _group(self, cuts: GroupCrops) -> Group:
        offsets = self._spread(cuts.labelled.control)
        images, classes = _augmented(cuts.labelled, offsets), _nearest(cuts.labelled.masks[0], offsets)
        views, lookup = tf.zeros([VIEWS, 0, *images.shape[1:]]), tf.zeros([0, *self._patch], tf.int64)
        pseudo_labels = classes[:0]
        for batch in cuts.unlabelled:
            offsets = self._spread(batch.control)
            views = tf.stack([self._plain(batch), _augmented(batch, offsets)])
            lookup = self._lookup(batch.reach, offsets)
            if batch.masks:
                pseudo_labels = _nearest(batch.masks[0], offsets)
        return Group(images, classes, views, lookup, cuts.draws, cuts.undrawn, pseudo_labels)

    def _spread(self, control: tf.Tensor) -> Offsets:
        # Not by matrix products, which a GPU rounds to ten bits: that would be a quarter of a voxel.
        for axis, side in enumerate(self._patch, start=2):
            at = np.linspace(0, CONTROL_POINTS - 1, side)
            below = np.minimum(at.astype(np.int64), CONTROL_POINTS - 2)
            low, high = tf.gather(control, below, axis=axis), tf.gather(control, below + 1, axis=axis)
            control = low + (high - low) * (at - below).astype(np.float32).reshape(-1, *[1] * (4 - axis))
        return tf.unstack(control, axis=1)

    def _plain(self, batch: BatchCrops) -> tf.Tensor:
        steps = [np.arange(side, dtype=np.float32) - (side - 1) / 2 for side in self._patch]
        offsets = [tf.constant(along[None]) for along in np.meshgrid(*steps, indexing="ij", sparse=True)]
        return _normalised(_read(batch.images, offsets, _nearest_tap), batch.normalisation)

    def _lookup(self, reach: tf.Tensor, offsets: Offsets) -> tf.Tensor:
        flat, inside, near = 0, True, True
        for axis, (along, side) in enumerate(zip(offsets, self._patch, strict=True)):
            index = tf.cast(tf.floor(along + side / 2), tf.int64)
            flat = flat * side + index
            inside &= (index >= 0) & (index < side)
            near &= (index >= _by_patch(reach[:, 0, axis])) & (index < _by_patch(reach[:, 1, axis]))
        return tf.where(inside, tf.where(near, flat, np.int64(BACKGROUND)), np.int64(UNKNOWN))


def _augmented(batch: BatchCrops, offsets: Offsets) -> tf.Tensor:
    return _changed(_normalised(_read(batch.images, offsets, _linear_taps), batch.normalisation), batch.changes)


def _nearest(masks: PackedCrops, offsets: Offsets) -> tf.Tensor:
    return tf.cast(_read(masks, offsets, _nearest_tap)[..., 0], tf.uint8)


def _linear_taps(position: tf.Tensor) -> Taps:
    below = tf.floor(position)
    fraction = position - below
    return [(below, 1 - fraction), (below + 1, fraction)]


def _nearest_tap(position: tf.Tensor) -> Taps:
    return [(tf.floor(position + 0.5), 1.0)]


def _read(boxes: PackedCrops, offsets: Offsets, taps: Callable[[tf.Tensor], Taps]) -> tf.Tensor:
    """(batch, x, y, z, channels) float32: the weighted sum of the voxels that `taps` names along each axis."""
    sizes = [_by_patch(size) for size in tf.unstack(boxes.sizes, axis=1)]
    strides = [sizes[1] * sizes[2], sizes[2], 1]
    steps: list[Taps] = []
    for axis, size in enumerate(sizes):
        steps.append([])
        for at, weight in taps(offsets[axis] + _by_patch(boxes.centres[:, axis])):
            held = tf.clip_by_value(at, 0.0, tf.cast(size - 1, tf.float32))
            weight = tf.where(held == at, weight, 0.0)[..., None]
            steps[-1].append((tf.cast(held, tf.int64) * strides[axis], weight))
    fill = _by_patch(boxes.fill)

    # Summed as differences from the fill, so that a tap outside the volume needs only a weight of zero.
    def along(axis: int, index: tf.Tensor) -> tf.Tensor:
        if axis == 3:
            return tf.cast(tf.gather(boxes.voxels, index), tf.float32) - fill
        return tf.add_n([weight * along(axis + 1, index + step) for step, weight in steps[axis]])

    return along(0, _by_patch(boxes.first)) + fill


def _normalised(images: tf.Tensor, normalisation: tf.Tensor) -> tf.Tensor:
    low, high, mean, deviation = map(_by_patch, tf.unstack(normalisation, axis=1))
    return (tf.clip_by_value(images, low, high) - mean) / deviation


def _changed(images: tf.Tensor, changes: IntensityParameters) -> tf.Tensor:
    for axis, weights in enumerate(tf.unstack(changes.blur, axis=1), start=1):
        images = _blurred(images, weights, axis)
    low = tf.reduce_min(images, (1, 2, 3), keepdims=True)
    span = tf.reduce_max(images, (1, 2, 3), keepdims=True) - low + LEAST_SPAN
    images = ((images - low) / span) ** _by_patch(changes.gamma) * span + low
    images = images * _by_patch(changes.contrast) + _by_patch(changes.brightness)
    noise = tf.random.stateless_normal(images.shape, changes.noise_seed, alg="philox")
    return images + noise * _by_patch(changes.noise_deviation[:, None])


def _blurred(images: tf.Tensor, weights: tf.Tensor, axis: int) -> tf.Tensor:
    """Convolve each patch along one axis with its own row of (batch, taps) weights, mirroring it at the edges."""
    side, taps = images.shape[axis], weights.shape[1]
    neighbours = np.lib.stride_tricks.sliding_window_view(np.pad(np.arange(side), taps // 2, "symmetric"), side)
    # XLA makes this one loop, so the copy for each tap is never stored.
    shifted = tf.gather(images, neighbours, axis=axis)
    return tf.reduce_sum(shifted * tf.reshape(weights, [-1, *[1] * (axis - 1), taps, *[1] * (5 - axis)]), axis)


def _by_patch(values: tf.Tensor) -> tf.Tensor:
    """(batch, ...) as (batch, 1, 1, 1, ...)."""
    return values[:, None, None, None]

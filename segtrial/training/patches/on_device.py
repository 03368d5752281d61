"""Warp and change the boxes that the host cut, in TensorFlow operations on the training device.

Only the noise differs from what `on_host` makes. Indices are int64, since TensorFlow does int32 sums on the host.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from segtrial.networks.devices import training_devices
from segtrial.networks.runtime import tf
from segtrial.training.patches.augment import CONTROL_POINTS, LEAST_SPAN
from segtrial.training.patches.cutting import Batch, Boxes, Changes, Cuts
from segtrial.training.patches.group import VIEWS, Group
from segtrial.training.patches.sampling import BACKGROUND, UNKNOWN

Offsets = Sequence[tf.Tensor]
"""For each axis, how many voxels from the patch's centre each voxel is read. They broadcast to (batch, x, y, z)."""
Taps = list[tuple[tf.Tensor, tf.Tensor]]
"""The voxels along one axis that a position draws on, each with its weight."""


class Augmenter:
    """Turns each step's `Cuts` into its `Group`s."""

    def __init__(self, patch: Sequence[int]) -> None:
        self._patch, self._devices = tuple(patch), training_devices()
        self._traced = tf.function(self.group, autograph=False)

    def groups(self, steps: tf.data.Dataset) -> Iterator[tuple[Group, ...]]:
        """Several devices take a step's groups in turn, as the step itself does."""
        # Traced for the stream's specs, or else each new size of box would be traced again.
        make = self._traced.get_concrete_function(steps.element_spec[0])
        for step in steps:
            groups = []
            for device, cuts in zip(itertools.cycle(self._devices), step):
                with tf.device(device):
                    groups.append(make(cuts))
            yield tuple(groups)

    def group(self, cuts: Cuts) -> Group:
        offsets = self._spread(cuts.labelled.control)
        images, classes = _augmented(cuts.labelled, offsets), _nearest(cuts.labelled.masks[0], offsets)
        views, lookup = tf.zeros([VIEWS, 0, *images.shape[1:]]), tf.zeros([0, *self._patch], tf.int64)
        for batch in cuts.unlabelled:
            offsets = self._spread(batch.control)
            views = tf.stack([self._plain(batch), _augmented(batch, offsets)])
            if batch.masks:
                lookup = BACKGROUND - tf.cast(_nearest(batch.masks[0], offsets), tf.int64)
            else:
                lookup = self._lookup(batch.reach, offsets)
        return Group(images, tf.cast(classes, tf.uint8), views, tf.cast(lookup, tf.int32), cuts.draws, cuts.undrawn)

    def _spread(self, control: tf.Tensor) -> Offsets:
        # Not by matrix products, which a GPU rounds to ten bits: that would be a quarter of a voxel.
        for axis, side in enumerate(self._patch, start=2):
            at = np.linspace(0, CONTROL_POINTS - 1, side)
            below = np.minimum(at.astype(np.int64), CONTROL_POINTS - 2)
            low, high = tf.gather(control, below, axis=axis), tf.gather(control, below + 1, axis=axis)
            control = low + (high - low) * (at - below).astype(np.float32).reshape(-1, *[1] * (4 - axis))
        return tf.unstack(control, axis=1)

    def _plain(self, batch: Batch) -> tf.Tensor:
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


def specs_like(example: Cuts) -> Cuts:
    """Describe all cuts of the example's kind, whatever the sizes of their boxes."""
    batches = (example.labelled, *example.unlabelled)
    of_any_length = {id(boxes.voxels) for batch in batches for boxes in (batch.images, *batch.masks)}

    def spec(array: np.ndarray) -> tf.TensorSpec:
        return tf.TensorSpec((None, *array.shape[1:]) if id(array) in of_any_length else array.shape, array.dtype)

    return tf.nest.map_structure(spec, example)


def _augmented(batch: Batch, offsets: Offsets) -> tf.Tensor:
    return _changed(_normalised(_read(batch.images, offsets, _linear_taps), batch.normalisation), batch.changes)


def _nearest(masks: Boxes, offsets: Offsets) -> tf.Tensor:
    return _read(masks, offsets, _nearest_tap)[..., 0]


def _linear_taps(position: tf.Tensor) -> Taps:
    below = tf.floor(position)
    fraction = position - below
    return [(below, 1 - fraction), (below + 1, fraction)]


def _nearest_tap(position: tf.Tensor) -> Taps:
    return [(tf.floor(position + 0.5), 1.0)]


def _read(boxes: Boxes, offsets: Offsets, taps: Callable[[tf.Tensor], Taps]) -> tf.Tensor:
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
    # A GPU cannot gather integers of 8 or 16 bits.
    voxels, fill = tf.cast(boxes.voxels, tf.float32), _by_patch(boxes.fill)

    # Summed as differences from the fill, so that a tap outside the volume needs only a weight of zero.
    def along(axis: int, index: tf.Tensor) -> tf.Tensor:
        if axis == 3:
            return tf.gather(voxels, index) - fill
        return tf.add_n([weight * along(axis + 1, index + step) for step, weight in steps[axis]])

    return along(0, _by_patch(boxes.first)) + fill


def _normalised(images: tf.Tensor, normalisation: tf.Tensor) -> tf.Tensor:
    low, high, mean, deviation = map(_by_patch, tf.unstack(normalisation, axis=1))
    return (tf.clip_by_value(images, low, high) - mean) / deviation


def _changed(images: tf.Tensor, changes: Changes) -> tf.Tensor:
    for name, matrices in zip("xyz", changes.blur, strict=True):
        # As a difference, so that a GPU's rounding of the product leaves the patches that are not blurred untouched.
        images += tf.einsum(
            f"bn{name},bxyzc->{'bxyzc'.replace(name, 'n')}", matrices - tf.eye(matrices.shape[1]), images
        )
    low = tf.reduce_min(images, (1, 2, 3), keepdims=True)
    span = tf.reduce_max(images, (1, 2, 3), keepdims=True) - low + LEAST_SPAN
    images = ((images - low) / span) ** _by_patch(changes.gamma) * span + low
    images = images * _by_patch(changes.contrast) + _by_patch(changes.brightness)
    noise = tf.random.stateless_normal(images.shape, changes.noise_seed, alg="philox")
    return images + noise * _by_patch(changes.noise_deviation[:, None])


def _by_patch(values: tf.Tensor) -> tf.Tensor:
    """(batch, ...) as (batch, 1, 1, 1, ...)."""
    return values[:, None, None, None]

"""Scan windows on a GPU. The scan goes there once, and only what was asked for comes back, in one copy.

XLA compiles a function again for each new shape, and scans differ in size. So no compiled function sees a scan's
shape. The network sees batches of windows. The blending buffer is a flat list of voxels, whose length is rounded up and
never shrinks, and the scan's sides are passed as values. They are int64, since TensorFlow keeps int32 on the host.
"""

import itertools
import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from segtrial.data.labels import Rule
from segtrial.inference.shortcuts import covering_windows, needed_windows, possible_foreground
from segtrial.inference.windows import Output, WindowGrid, WindowIndex, in_order, mirrorings, windows_kept
from segtrial.networks.runtime import tf
from segtrial.networks.softmax import softmax
from segtrial.settings import Window

logger = logging.getLogger(__name__)
compiled = tf.function(jit_compile=True, autograph=False)

_LEAST_ROWS, _LEAST_TABLE = 2**16, 1024
"""The least lengths of the blending buffer and of an axis's interpolation table. Smaller scans share one shape."""
_CHUNK_VALUES = 2**26
"""The most float32 values that one read of the buffer gathers, which is 256 MiB."""


class DeviceWindows:
    """Runs a network over the windows of a scan, and blends its probabilities on the device."""

    def __init__(self, logits: Callable, classes: int, flip_axes: Sequence[int]) -> None:
        """`logits` maps a tensor of windows to their logits. `flip_axes` are the axes (0 to 2) to average over."""
        self._classes, self._flips = classes, mirrorings(flip_axes)
        self._network = compiled(lambda windows: softmax(tf.cast(logits(windows), tf.float32)))
        self._rules: dict[Rule, Callable] = {}
        self._rows, self._most_windows = _LEAST_ROWS, math.inf
        self._too_many_rows = math.inf
        """A buffer of this length did not fit. TensorFlow waits ten seconds for memory, so it is not tried again."""
        # Validation has two scans in hand, and the device should hold only one buffer.
        self._lock = threading.Lock()

    def run(
        self, grid: WindowGrid, window: Window, chosen: np.ndarray, outputs: Sequence[Output]
    ) -> list[np.ndarray] | None:
        """An array for each output, from the `chosen` windows. None if the scan does not fit the device's memory."""
        depth = grid.roi[2] + max(_tap_count(output.matrices[2]) for output in outputs)
        with self._lock:
            rows = max(self._rows, _rounded_up(depth * math.prod(grid.volume.shape[:2])))
            while rows < self._too_many_rows:
                batch, buffer = int(min(window.batch, self._most_windows)), None
                try:
                    volume, buffer = _to_device(grid.volume), _Buffer(grid, depth, rows, self._classes)
                    wanted = self._after_coarse_pass(grid, volume, batch, chosen, window)
                    results = self._blend(grid, volume, batch, wanted, buffer, outputs)
                except tf.errors.ResourceExhaustedError:
                    if buffer is None or batch == 1:
                        self._too_many_rows = rows
                    else:
                        self._most_windows = half = batch // 2
                        logger.warning("%d windows at once ran out of memory, so it is %d from here on.", batch, half)
                else:
                    self._rows = rows
                    return results
        return None

    def _after_coarse_pass(
        self, grid: WindowGrid, volume: tf.Tensor, batch: int, chosen: np.ndarray, window: Window
    ) -> np.ndarray:
        """Choose the same windows as `near_foreground` does, at the price of one more copy, of a byte for each voxel.

        No scores are kept for later. Those of a few windows are computed twice, which needs no memory on the device.
        """
        if not window.coarse_pass or not (covering := covering_windows(grid, chosen, window.skip_air)):
            return chosen
        finds = _to_host(list(map(self._rule(possible_foreground), self._predict(grid, volume, covering, batch))))
        # The host's pass ends once it can keep no more scores.
        found_before = np.cumsum([0, *(each.any() for each in finds[:-1])])
        reached = np.count_nonzero(found_before < windows_kept(grid.roi, self._classes))
        return needed_windows(grid, chosen, covering, [each.view(bool) for each in finds[:reached]])

    def _blend(
        self,
        grid: WindowGrid,
        volume: tf.Tensor,
        batch: int,
        chosen: np.ndarray,
        buffer: "_Buffer",
        outputs: Sequence[Output],
    ) -> list[np.ndarray]:
        """Add one layer of windows after another, and read the slices that each layer completes."""
        readers = [_Reader(output, grid, buffer, output.rule and self._rule(output.rule)) for output in outputs]
        indices = in_order(chosen)
        predictions = zip(indices, self._predict(grid, volume, indices, batch), strict=True)
        for layer, (start, end) in enumerate(itertools.pairwise([*grid.starts[2], grid.volume.shape[2]])):
            for index, scores in itertools.islice(predictions, int(chosen[..., layer].sum())):
                buffer.add(index, scores)
            for reader in readers:
                reader.read_before(end)
            buffer.clear(start + grid.roi[2], end - start)
        copied = iter(_to_host([chunk for reader in readers for chunk in reader.chunks]))
        return [reader.joined(list(itertools.islice(copied, len(reader.chunks)))) for reader in readers]

    def _predict(
        self, grid: WindowGrid, volume: tf.Tensor, indices: Sequence[WindowIndex], batch: int
    ) -> Iterator[tf.Tensor]:
        """Yield the (x, y, z, classes) probabilities of these windows, without waiting for the device."""
        for first in range(0, len(indices), batch):
            # A slice is one of TensorFlow's own kernels. It takes its place from the host, and any shape uncompiled.
            cut = [volume[grid.box(index)] for index in indices[first : first + batch]]
            windows = tf.stack(cut + cut[-1:] * (batch - len(cut)))
            total = self._probabilities(windows)
            for axes in self._flips[1:]:
                total = _plus_mirrored(total, self._probabilities(_mirrored(windows, axes)), axes)
            yield from _each_window(total, len(self._flips))[: len(cut)]

    def _probabilities(self, windows: tf.Tensor) -> tf.Tensor:
        try:
            return self._network(windows)
        except tf.errors.InvalidArgumentError as error:
            if "unsupported operations" not in error.message:
                raise
            logger.warning("XLA cannot compile a layer of this network, so it predicts more slowly, without XLA.")
            self._network = tf.function(self._network.python_function, autograph=False)
            return self._network(windows)

    def _rule(self, rule: Rule) -> Callable:
        """The rule, compiled. Classes and truth values become one byte each."""

        def apply(probabilities: tf.Tensor) -> tf.Tensor:
            result = rule(probabilities, tf)
            return result if result.dtype.is_floating else tf.cast(result, tf.uint8)

        return self._rules.setdefault(rule, compiled(apply))


class _Buffer:
    """The blended probabilities of `depth` slices, which are reused in turn as the windows move along z.

    Voxel (x, y, z) is row x + X * (y + Y * (z % depth)). It holds the difference from sure background, so a window
    that is skipped, and all that lies outside a box, counts as background without any work.
    """

    def __init__(self, grid: WindowGrid, depth: int, rows: int, classes: int) -> None:
        self.shape = (*grid.volume.shape[:2], depth)
        self.values = tf.Variable(tf.zeros([rows, classes]), trainable=False)
        # A copy to the device waits for the work that is queued there, so all that the windows need goes first.
        self._shape = _to_device(np.array(self.shape, np.int64))
        self._starts = [tf.unstack(_to_device(np.array(starts, np.int64))) for starts in grid.starts]
        self._weights = [tf.unstack(_to_device(weights)) for weights in grid.weights]

    def add(self, index: WindowIndex, probabilities: tf.Tensor) -> None:
        starts = [along[i] for along, i in zip(self._starts, index, strict=True)]
        weights = [along[i] for along, i in zip(self._weights, index, strict=True)]
        _add_window(self.values, self._shape, probabilities, starts, weights)

    def clear(self, first: int, count: int) -> None:
        """Make `count` slices from z = `first` on ready for their first windows."""
        _clear_slices(self.values, self._shape, tf.constant([first, count], tf.int64))


class _Reader:
    """Interpolates the buffer to an output's grid, and applies the output's rule, in chunks of a fixed length."""

    def __init__(self, output: Output, grid: WindowGrid, buffer: _Buffer, rule: Callable | None) -> None:
        self._output, self._buffer, self._rule = output, buffer, rule
        self._shape = [len(matrix) for matrix in output.matrices]
        places, weights = zip(*map(_taps, output.matrices), strict=True)
        x, y, z = (along + inside.start for along, inside in zip(places, grid.inside, strict=True))
        self._last_slices = np.maximum.accumulate(z.max(axis=1))
        width, height, depth = buffer.shape
        self._offsets = [_table(each) for each in (x, y * width, z % depth * width * height)]
        self._weights = [_table(each) for each in weights]
        rows, classes = buffer.values.shape
        self._length = min(rows, max(1, _CHUNK_VALUES // (classes * math.prod(each.shape[1] for each in weights))))
        self._done, self._counts = 0, list[int]()
        self.chunks: list[tf.Tensor] = []
        """The rule's results, which are still on the device."""
        self._probabilities: list[np.ndarray] = []

    def read_before(self, z: int) -> None:
        """Read the voxels that depend only on the buffer's slices before `z`."""
        end = int(np.searchsorted(self._last_slices, z)) * self._shape[0] * self._shape[1]
        for first in range(self._done, end, self._length):
            place = tf.constant([first, end, *self._shape[:2]], tf.int64)
            chunk = _interpolate(self._buffer.values, self._offsets, self._weights, place, self._length)
            self._counts.append(min(self._length, end - first))
            if self._rule:
                self.chunks.append(self._rule(chunk))
            else:
                # A whole scan's probabilities may not fit the device, so they leave it at once.
                self._probabilities += _to_host([chunk[: self._counts[-1]]])
        self._done = end

    def joined(self, chunks: list[np.ndarray]) -> np.ndarray:
        """The output's array, from the host's copies of `chunks`."""
        if self._output.is_summary:
            return np.stack(chunks)
        parts = zip(chunks or self._probabilities, self._counts, strict=True)
        voxels = np.concatenate([chunk[:count] for chunk, count in parts])
        return voxels.reshape(*self._shape[::-1], *voxels.shape[1:]).swapaxes(0, 2)


@compiled
def _mirrored(windows: tf.Tensor, axes: tuple[int, ...]) -> tf.Tensor:
    return tf.reverse(windows, axes)


@compiled
def _plus_mirrored(total: tf.Tensor, probabilities: tf.Tensor, axes: tuple[int, ...]) -> tf.Tensor:
    return total + tf.reverse(probabilities, axes)


@compiled
def _each_window(total: tf.Tensor, passes: int) -> list[tf.Tensor]:
    return tf.unstack(total / passes)


@compiled
def _add_window(
    buffer: tf.Variable, shape: tf.Tensor, probabilities: tf.Tensor, starts: list[tf.Tensor], weights: list[tf.Tensor]
) -> None:
    """XLA updates the variable in place. One window meets no row twice, so the order of the sums is fixed."""
    *roi, classes = probabilities.shape
    x, y, z = (start + tf.range(side, dtype=tf.int64) for start, side in zip(starts, roi, strict=True))
    rows = x + shape[0] * (y[:, None] + shape[1] * (z[:, None, None] % shape[2]))
    weight = weights[0] * weights[1][:, None] * weights[2][:, None, None]
    change = weight[..., None] * (tf.transpose(probabilities, [2, 1, 0, 3]) - tf.one_hot(0, classes))
    buffer.scatter_nd_add(tf.reshape(rows, [-1, 1]), tf.reshape(change, [-1, classes]))


@compiled
def _clear_slices(buffer: tf.Variable, shape: tf.Tensor, first_and_count: tf.Tensor) -> None:
    slices = tf.range(buffer.shape[0], dtype=tf.int64) // (shape[0] * shape[1])
    is_cleared = (slices - first_and_count[0]) % shape[2] < first_and_count[1]
    buffer.assign(tf.where(is_cleared[:, None], 0.0, buffer))


@compiled
def _interpolate(
    buffer: tf.Variable, offsets: list[tf.Tensor], weights: list[tf.Tensor], place: tf.Tensor, length: int
) -> tf.Tensor:
    """The (length, classes) probabilities of an output's voxels from number `first` on. From `end` on, background.

    They are weighted sums of gathered rows, and no matrix products, which a GPU would round to 10 bits as TF32.
    """
    first, end, width, height = tf.unstack(place)
    numbers = first + tf.range(length, dtype=tf.int64)
    inside = tf.minimum(numbers, end - 1)
    position = (inside % width, inside // width % height, inside // (width * height))
    x, y, z = map(tf.gather, offsets, position)
    rows = tf.reshape(x[:, None, None, :] + y[:, None, :, None] + z[:, :, None, None], [length, -1])
    x, y, z = map(tf.gather, weights, position)
    weight = tf.reshape(x[:, None, None, :] * y[:, None, :, None] * z[:, :, None, None], [length, -1, 1])
    change = tf.reduce_sum(weight * tf.gather(buffer, rows), axis=1)
    return tf.maximum(tf.where(numbers[:, None] < end, change, 0.0) + tf.one_hot(0, buffer.shape[1]), 0.0)


def _taps(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns and the values of each row's band of non-zero weights, as two (rows, taps) arrays."""
    columns = (matrix > 0).argmax(axis=1)[:, None] + np.arange(_tap_count(matrix), dtype=np.int64)
    inside = np.minimum(columns, matrix.shape[1] - 1)
    return inside, np.take_along_axis(matrix, inside, axis=1) * (columns == inside)


def _tap_count(matrix: np.ndarray) -> int:
    """The most weights in a row, rounded up to a power of two, so that few shapes occur."""
    return 1 << (int(np.count_nonzero(matrix, axis=1).max()) - 1).bit_length()


def _table(values: np.ndarray) -> tf.Tensor:
    length = max(_LEAST_TABLE, 1 << (len(values) - 1).bit_length())
    return _to_device(np.pad(values, [(0, length - len(values)), (0, 0)]))


def _rounded_up(rows: int) -> int:
    """Round up to one of four lengths between each two powers of two, which wastes at most a quarter."""
    step = 1 << max(0, rows.bit_length() - 3)
    return math.ceil(rows / step) * step


def _to_device(array: np.ndarray) -> tf.Tensor:
    # A constant stays on the host, and would be copied for each use.
    return tf.identity(tf.constant(array))


def _to_host(tensors: Sequence[tf.Tensor]) -> list[np.ndarray]:
    """Bring tensors of any types back in one copy."""
    if not tensors:
        return []
    data = tf.concat([tf.reshape(tf.bitcast(each, tf.uint8), [-1]) for each in tensors], axis=0).numpy()
    ends = np.cumsum([math.prod(each.shape) * each.dtype.size for each in tensors])
    parts = zip(np.split(data, ends[:-1]), tensors, strict=True)
    return [part.view(each.dtype.as_numpy_dtype).reshape(each.shape) for part, each in parts]

"""A stride-1 3D convolution whose gradient is fast on every CPU.

On AVX2, oneDNN's 3D filter gradient falls back to a reference kernel hundreds of times slower than its 2D one.
The same sum is taken here as one 2D filter gradient for each depth tap, with depth as the batch axis.
"""

from collections.abc import Callable

from segtrial.networks.runtime import tf


def convolve(x: tf.Tensor, kernel: tf.Tensor, sliced: bool) -> tf.Tensor:
    """Convolve (batch, depth, height, width, in) with a (d, h, w, in, out) kernel of odd sides, with zero padding."""
    if kernel.shape[0] == 1:
        slices = convolve_slices(tf.reshape(x, [-1, *x.shape[2:]]), kernel[0])
        return tf.reshape(slices, [*x.shape[:-1], kernel.shape[-1]])
    return _sliced_convolution(x, kernel) if sliced else _convolution(x, kernel)


def convolve_slices(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """The same for (batch, height, width, in) and a (h, w, in, out) kernel."""
    x, padding = _padded_if_low(x, *kernel.shape[:2])
    return tf.nn.conv2d(x, kernel, 1, padding)


def _padded_if_low(x: tf.Tensor, height: int, width: int) -> tuple[tf.Tensor, str]:
    """The input and the name of its padding. oneDNN is 40 times slower if it must pad slices lower than the kernel."""
    if x.shape[1] >= height:
        return x, "SAME"
    return tf.pad(x, [[0, 0], [height // 2] * 2, [width // 2] * 2, [0, 0]]), "VALID"


def _convolution(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    return tf.nn.conv3d(x, kernel, [1] * 5, "SAME")


@tf.custom_gradient
def _sliced_convolution(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    def gradient(dy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        mirrored = tf.transpose(tf.reverse(kernel, [0, 1, 2]), [0, 1, 2, 4, 3])
        return _convolution(dy, mirrored), _filter_gradient(x, dy, kernel.shape)

    return _convolution(x, kernel), gradient


def _filter_gradient(x: tf.Tensor, dy: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    batch, depth = x.shape[:2]
    # With samples end to end, every range of slices is a view, which costs no copy.
    x, dy = tf.reshape(x, [-1, *x.shape[2:]]), tf.reshape(dy, [-1, *dy.shape[2:]])
    x, padding = _padded_if_low(x, *shape[1:3])
    taps = []
    for shift in range(-(shape[0] // 2), shape[0] // 2 + 1):
        count = depth - abs(shift)
        if count <= 0:
            taps.append(tf.zeros(shape[1:], x.dtype))
            continue
        # The middle tap pairs each slice with itself, so it can take all samples at once.
        ranges = [(0, batch * depth)] if shift == 0 else [(sample * depth, count) for sample in range(batch)]
        parts = [
            tf.raw_ops.Conv2DBackpropFilter(
                input=x[start + max(shift, 0) : start + max(shift, 0) + length],
                filter_sizes=shape[1:],
                out_backprop=dy[start + max(-shift, 0) : start + max(-shift, 0) + length],
                strides=[1] * 4,
                padding=padding,
            )
            for start, length in ranges
        ]
        taps.append(tf.add_n(parts))
    return tf.stack(taps)

"""Keras's `Conv3D` with a gradient that is fast on every CPU, for users' networks."""

from segtrial.networks.convolution import convolve
from segtrial.networks.runtime import has_gpu, keras, tf


class Conv3D(keras.layers.Conv3D):
    """It has the arguments, weights and results of `keras.layers.Conv3D`, and a model stores it as that layer."""

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        if has_gpu() or self.data_format != "channels_last" or not inputs.shape.is_fully_defined():
            return super().convolution_op(inputs, kernel)
        kernel = tf.cast(kernel, inputs.dtype)
        simple = {*self.strides, *self.dilation_rate, self.groups} == {1}
        if simple and self.padding == "same" and all(side % 2 for side in self.kernel_size):
            return convolve(inputs, kernel, sliced=True)
        return self._by_depth(inputs, kernel)

    def _by_depth(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        """The sum of one 2D convolution for each depth of the kernel."""
        batch, depth, stride, dilation = x.shape[0], x.shape[1], self.strides[0], self.dilation_rate[0]
        reach = (self.kernel_size[0] - 1) * dilation + 1
        count = self.compute_output_shape(x.shape)[1]
        if self.padding == "same":
            missing = max(0, (count - 1) * stride + reach - depth)
            x = tf.pad(x, [[0, 0], [missing // 2, missing - missing // 2], [0, 0], [0, 0], [0, 0]])
        parts = []
        for tap, plane in enumerate(tf.unstack(kernel)):
            slices = tf.reshape(x[:, tap * dilation :: stride][:, :count], [-1, *x.shape[2:]])
            parts.append(
                keras.ops.conv(slices, plane, self.strides[1:], self.padding, "channels_last", self.dilation_rate[1:])
            )
        return tf.reshape(tf.add_n(parts), [batch, count, *parts[0].shape[1:]])

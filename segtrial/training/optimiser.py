"""Muon (Jordan et al. 2024): each kernel moves equally far in all the directions of its gradient.

Keras's own Muon leaves convolution kernels to Adam, and iterates on the whole matrix, which costs a tenth of a step.
"""

import math
from collections.abc import Callable, Sequence

from segtrial.networks.precision import full_precision_product
from segtrial.networks.runtime import has_gpu, keras, tf
from segtrial.networks.weights import Variables

_MOMENTUM = 0.85
_UPDATE_SIZE = 0.8
"""The root mean square of a kernel's update, in learning rates."""
_PRETRAINED_RATE = 0.05
"""The learning rate of pretrained weights, as a fraction of the others'."""
_ROUNDS, _POLYNOMIAL = 4, (3.4445, -4.7750, 2.0315)


class Optimiser(keras.optimizers.AdamW):
    """Muon for `kernels`, and AdamW for all other weights."""

    def __init__(
        self,
        kernels: Sequence[keras.Variable],
        weight_decay: float,
        max_gradient_norm: float,
        pretrained: Sequence[keras.Variable] = (),
    ) -> None:
        """The `pretrained` weights always get AdamW, and move slowly, so that they keep what they have learned."""
        super().__init__(weight_decay=weight_decay, beta_2=0.99, global_clipnorm=max_gradient_norm)
        self.exclude_from_weight_decay(var_names=["scale", "offset", "bias", "gamma", "beta"])
        self._orthogonalised = orthogonalised_in_full_precision if has_gpu() else orthogonalised
        self._pretrained_keys = frozenset(map(self._var_key, pretrained))
        self._kernel_keys = frozenset(map(self._var_key, kernels)) - self._pretrained_keys

    def state(self, weights: Sequence[str]) -> Variables:
        """Its own variables by name. `weights` are the names of those that it was built for."""
        named = {"optimiser/iteration": self._iterations, "optimiser/learning_rate": self._learning_rate}
        for name, momentum, velocity in zip(weights, self._momentums, self._velocities, strict=True):
            named |= {f"momentum/{name}": momentum, f"velocity/{name}": velocity}
        return named

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        if self._var_key(variable) in self._pretrained_keys:
            learning_rate = _PRETRAINED_RATE * learning_rate
        if self._var_key(variable) not in self._kernel_keys:
            super().update_step(gradient, variable, learning_rate)
            return
        stored = self._momentums[self._get_variable_index(variable)]
        momentum = _MOMENTUM * stored + gradient
        self.assign(stored, momentum)
        matrix = tf.reshape(gradient + _MOMENTUM * momentum, [-1, variable.shape[-1]])
        size = learning_rate * _UPDATE_SIZE * math.sqrt(max(matrix.shape))
        self.assign_sub(variable, size * tf.reshape(self._orthogonalised(matrix), variable.shape))


def orthogonalised(matrix: tf.Tensor, product: Callable[..., tf.Tensor] = tf.matmul) -> tf.Tensor:
    """Orthogonalise a matrix: keep its singular vectors, and bring all but the smallest singular values near 1.

    The Newton-Schulz rounds run on the small Gram matrix, so that the large one takes part in two products only.
    """
    if matrix.shape[0] < matrix.shape[1]:
        return tf.transpose(orthogonalised(tf.transpose(matrix), product))
    gram, identity = product(matrix, matrix, transpose_a=True), tf.eye(matrix.shape[1])
    bound = tf.norm(gram) + 1e-16
    gram, whitening = gram / bound, identity * tf.math.rsqrt(bound)
    a, b, c = _POLYNOMIAL
    for _ in range(_ROUNDS):
        factor = a * identity + b * gram + product(c * gram, gram)
        gram, whitening = product(product(factor, gram), factor), product(whitening, factor)
    return product(matrix, whitening)


@tf.function(jit_compile=True, autograph=False)
def orthogonalised_in_full_precision(matrix: tf.Tensor) -> tf.Tensor:
    """Orthogonalise in full float32. A GPU's TF32 keeps 10 bits, and each round multiplies that error by 12."""
    return orthogonalised(matrix, full_precision_product)

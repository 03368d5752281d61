"""The student, its running average and the optimiser: all that one step changes."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from segtrial.errors import FileError, SegtrialError
from segtrial.networks.devices import training_devices
from segtrial.networks.runtime import has_gpu, keras, tf
from segtrial.networks.weights import Variables, assign, named_variables, named_weights, values_of
from segtrial.planning.plan import Plan
from segtrial.plugins.catalogue import Definition
from segtrial.plugins.faults import place_of
from segtrial.text import by
from segtrial.training.averaging import Average
from segtrial.training.methods.context import Losses
from segtrial.training.optimiser import Optimiser
from segtrial.training.records import Optimisation

logger = logging.getLogger(__name__)

_MAX_GRADIENT_NORM = 1.0
_XLA_REFUSALS = ("unsupported operations when trying to compile", "tf2xla conversion failed")
"""What TensorFlow says when a graph cannot be translated for XLA. Its exceptions' types do not tell."""

StepFigures = dict[tuple[str, ...], tf.Tensor]
"""One entry: the names of a step's losses and tallies, and a vector of their values that lies on the device."""
Columns = dict[str, np.ndarray]
"""By name, a value for each step."""


class OutOfMemory(SegtrialError):
    """A training step does not fit the device's memory."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.plan = plan

    def __str__(self) -> str:
        return (
            f"A step of {self.plan.batch} patches of {by(self.plan.patch)} ran out of memory. Lower batch or patch, or "
            "choose a narrower network; `segtrial init` writes the planned values to a file."
        )


class Descent(ABC):
    """`teacher` is the average of the student's weights. It is the model that every method reports."""

    plugins: Sequence[Definition] = ()
    """Users' code that the step runs, and that its errors are therefore laid to."""

    def __init__(
        self,
        plan: Plan,
        optimisation: Optimisation,
        weights: Mapping[str, np.ndarray] | None = None,
        devices: Sequence[str] | None = None,
    ) -> None:
        self._plan, self.optimisation, settings = plan, optimisation, optimisation.request
        self.groups, devices = optimisation.groups, devices or training_devices()
        # As many devices as get an equal number of groups each.
        self._replicas = max(count for count in range(1, len(devices) + 1) if self.groups % count == 0)
        mirrored = self._replicas > 1
        self.input_device = devices[0] if has_gpu() and not mirrored else None
        """The GPU to which all of a step's input goes, if there is just one."""
        # The default, collective operations, refuses a second network of another size in one process.
        exchange = tf.distribute.ReductionToOneDevice()
        self._strategy = tf.distribute.MirroredStrategy(devices[: self._replicas], exchange) if mirrored else None
        with (self._strategy or tf.distribute.get_strategy()).scope():
            self._build(weights)
        # XLA cannot compile the exchange of gradients between devices, and on a CPU it makes the update slower.
        fused = not mirrored and (has_gpu() or settings.xla)
        self._update = tf.function(self._apply, jit_compile=True, autograph=False) if fused else self._apply
        self._probing = settings.xla is None and has_gpu()
        self._trace(xla=bool(settings.xla) or self._probing)

    def step(self, groups: Sequence[tuple], progress: ArrayLike, learning_rate: ArrayLike) -> StepFigures:
        """Queue one update on the device, without waiting for it. The figures are means over the groups."""
        try:
            figures = self._traced(tuple(groups), tf.cast(progress, tf.float32), tf.cast(learning_rate, tf.float32))
        except tf.errors.ResourceExhaustedError as error:
            raise OutOfMemory(self._plan) from error
        except tf.errors.OpError as error:
            if not (self._probing and any(refusal in error.message for refusal in _XLA_REFUSALS)):
                if not self.plugins:
                    raise
                cause = " ".join(error.message.strip().splitlines()[-2:])[:400]
                raise self._fault(f"a step with this plug-in failed with {type(error).__name__}: {cause}") from error
            logger.warning("XLA cannot compile the step here, so it runs without (%s).", error.message[:200])
            self._probing = False
            self._trace(xla=False)
            return self.step(groups, progress, learning_rate)
        self._probing = False
        return figures

    def read(self, steps: Sequence[StepFigures]) -> tuple[Columns, Columns]:
        """Wait for these steps, and copy their figures to the host: the losses with their total, and the tallies."""
        [names] = steps[0]
        table = tf.stack([step[names] for step in steps], axis=1).numpy().astype(float)
        columns = dict(zip(names, table, strict=True))
        losses = {name.removeprefix("loss/"): values for name, values in columns.items() if name.startswith("loss/")}
        tallies = {name: values for name, values in columns.items() if not name.startswith("loss/")}
        return losses | {"total": np.sum(list(losses.values()), axis=0)}, tallies

    def tally_metrics(self, tallies: Columns) -> dict[str, float]:
        """What an epoch logs of its tallies."""
        return {}

    @abstractmethod
    def new_network(self, sliced: bool, precision: str) -> keras.Layer:
        """With random weights that the seed decides."""

    @abstractmethod
    def losses(self, group: Any, progress: tf.Tensor) -> tuple[Losses, Losses]:
        """The losses whose sum is minimised, and figures that are only logged."""

    def weights(self) -> dict[str, np.ndarray]:
        """The teacher's, which are the model's."""
        return values_of(named_weights(self.teacher))

    def snapshot(self) -> dict[str, tf.Tensor]:
        """All that a checkpoint needs, still on the device. Later steps do not change these tensors."""
        return {name: tf.convert_to_tensor(variable) for name, variable in self._variables().items()}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        assign(self._variables(), state)

    def _build(self, weights: Mapping[str, np.ndarray] | None) -> None:
        settings, precision = self.optimisation.request, self.optimisation.precision
        sliced = settings.convolution == "sliced" or (settings.convolution == "auto" and not has_gpu())
        self.student, self.teacher = (self.new_network(sliced, precision) for _ in range(2))
        if weights is not None:
            assign(named_weights(self.student), weights)
        self.teacher.set_weights(self.student.get_weights())
        self._average = Average(self.student, self.teacher)
        # The last kernel gives the logits, and Muon is for hidden layers.
        hidden = [weight for weight in self.student.trainable_weights if weight.name == "kernel" and weight.ndim > 1]
        kernels = hidden[:-1] if settings.optimiser == "muon" else []
        self._inner = Optimiser(kernels, settings.weight_decay, _MAX_GRADIENT_NORM / self._replicas)
        # In float16 small gradients would vanish, unless the loss is scaled up first.
        self.optimiser = keras.optimizers.LossScaleOptimizer(self._inner) if precision == "float16" else self._inner
        self.optimiser.build(self.student.trainable_weights)

    def _variables(self) -> Variables:
        student, teacher = named_variables(self.student), named_variables(self.teacher)
        names = {id(variable): name for name, variable in student.items()}
        optimiser = self._inner.state([names[id(weight)] for weight in self.student.trainable_weights])
        inner = set(map(id, self._inner.variables))
        return {
            **{f"student/{name}": variable for name, variable in student.items()},
            **{f"teacher/{name}": variable for name, variable in teacher.items()},
            **{f"loss_scale/{each.name}": each for each in self.optimiser.variables if id(each) not in inner},
            **optimiser,
        }

    def _trace(self, xla: bool) -> None:
        self._differentiate = (
            tf.function(self._gradients, jit_compile=True, autograph=False) if xla else self._gradients
        )
        self._traced = tf.function(self._step, autograph=False)

    def _step(self, groups: tuple[tuple, ...], progress: tf.Tensor, learning_rate: tf.Tensor) -> StepFigures:
        if self._strategy is None:
            return self._on_device(groups, progress, learning_rate)
        portions = self._strategy.experimental_distribute_values_from_function(
            lambda context: groups[context.replica_id_in_sync_group :: self._replicas]
        )
        parts = self._strategy.run(self._on_device, (portions, progress, learning_rate))
        return {names: self._strategy.reduce("sum", values, axis=None) for names, values in parts.items()}

    def _on_device(self, groups: tuple[tuple, ...], progress: tf.Tensor, learning_rate: tf.Tensor) -> StepFigures:
        """These groups' part of the mean over all. The optimiser adds up the devices' gradients."""
        found = [self._differentiate(group, progress) for group in groups]
        if self.groups > 1:
            found = [tf.nest.map_structure(lambda *values: tf.add_n(values) / self.groups, *found)]
        gradients, figures = found[0]
        if self._strategy:
            # Keras clips, and looks for overflow, on each device before it adds them up. So all must hold the same.
            gradients = tf.distribute.get_replica_context().all_reduce("mean", gradients)
        self._update(gradients, learning_rate)
        return figures

    def _gradients(self, group: tuple, progress: tf.Tensor) -> tuple[list[tf.Tensor], StepFigures]:
        with tf.GradientTape() as tape:
            losses, tallies = self.losses(group, progress)
            total = self.optimiser.scale_loss(tf.add_n(list(losses.values())))
        weights = self.student.trainable_weights
        gradients = tape.gradient(total, weights)
        if all(gradient is None for gradient in gradients):
            raise self._fault("no loss depends on the student, so nothing would be learned. Check for stop_gradient.")
        # A plug-in's network may hold weights that no loss depends on, or give sparse gradients.
        pairs = zip(gradients, weights, strict=True)
        dense = [tf.zeros_like(w) if g is None else tf.convert_to_tensor(g) for g, w in pairs]
        figures = {f"loss/{name}": value for name, value in losses.items()} | tallies
        return dense, {tuple(figures): tf.stack(list(figures.values()))}

    def _apply(self, gradients: list[tf.Tensor], learning_rate: tf.Tensor) -> None:
        steps = tf.cast(self._inner.iterations, tf.float32)
        self._inner.learning_rate.assign(learning_rate)
        self.optimiser.apply(gradients)
        self._average.update(steps)

    def _fault(self, message: str) -> FileError:
        """For an error of the step as a whole, which any of the run's plug-ins may have caused."""
        return FileError("; ".join(place_of(each.function) for each in self.plugins), message)

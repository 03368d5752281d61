"""The devices that TensorFlow found."""

from segtrial.doctor.installation import check_gpu
from segtrial.doctor.results import DoctorResult
from segtrial.networks.devices import training_devices
from segtrial.networks.precision import fastest_precision
from segtrial.networks.runtime import tf
from segtrial.system.machine import processor_name, usable_cores
from segtrial.system.nvidia import Card


def try_devices() -> DoctorResult:
    details = [tf.config.experimental.get_device_details(gpu) for gpu in tf.config.get_visible_devices("GPU")]
    cards = [Card(each["device_name"], each["compute_capability"]) for each in details]
    names = [f"{card.name}, compute capability {card.capability[0]}.{card.capability[1]}" for card in cards]
    return DoctorResult(
        device="GPU" if cards else "CPU",
        devices=tuple(names or [f"{processor_name()}, {usable_cores()} usable cores"] * len(training_devices())),
        precision=fastest_precision(),
        checks=(check_gpu(cards),),
    )

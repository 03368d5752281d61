"""What the doctor reports."""

import getpass
import re
import socket
from contextlib import suppress

from segtrial.settings.types import Frozen

_LONGEST_ERROR = 500


class Check(Frozen):
    name: str
    ok: bool
    detail: str
    """What was seen. For a failure, the cause and any remedy."""


class DoctorResult(Frozen):
    device: str = "unknown"
    """What training runs on: `GPU` or `CPU`, or `unknown` if TensorFlow does not start."""
    devices: tuple[str, ...] = ()
    """The model of each device that training uses."""
    precision: str | None = None
    """The number type that training uses by default."""
    versions: dict[str, str] = {}
    """Of the system, the driver and the libraries."""
    steps_per_second: float | None = None
    """Of supervised training, without the time to compile."""
    busy_percent: float | None = None
    """During those steps: NVML's utilisation on GPUs, and the share of the usable cores on a CPU."""
    checks: tuple[Check, ...] = ()

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)

    def joined(self, other: "DoctorResult") -> "DoctorResult":
        """This result with the other's checks added, and with the fields that the other has set."""
        fields = {name: getattr(other, name) for name in other.model_fields_set}
        return self.model_copy(update=fields | {"checks": self.checks + other.checks})


def describe_error(error: BaseException) -> str:
    """The error on one line that is fit for a public bug report: without folders, the user's name or the host's."""
    text = re.sub(r"(?<![\w:/])/(?:[^\s/:'\"]+/)+", "", " ".join(str(error).split()))
    names = {socket.gethostname(): "HOST"}
    # A container's user may have no name.
    with suppress(KeyError, OSError):
        names[getpass.getuser()] = "USER"
    for name, stand_in in names.items():
        text = re.sub(rf"\b{re.escape(name)}\b", stand_in, text)
    if len(text) > _LONGEST_ERROR:
        # TensorFlow gives the cause last, after the stack of the failed operation.
        text = f"{text[: _LONGEST_ERROR // 5]} ... {text[-_LONGEST_ERROR * 4 // 5 :]}"
    return f"{type(error).__name__}: {text}"

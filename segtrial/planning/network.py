"""The network that suits a data set. docs/results.md has the measurements behind the rule."""

import functools
from collections.abc import Sequence

from segtrial.data.resampling import THICK
from segtrial.data.splits import Split
from segtrial.errors import InputError
from segtrial.networks.pretrained import find_pretrained
from segtrial.planning.plan import fingerprint, training_images
from segtrial.planning.speed import device
from segtrial.settings import AUTO, RESNET, UNET, Settings

_FEW_LABELLED = 6


def choose_network(split: Split, settings: Settings, ct: Sequence[bool]) -> tuple[str, str | None]:
    """Return the network's name, and the reason for it unless that is the usual U-Net or the user's own choice."""
    network = settings.network
    if network.name != AUTO:
        return network.name, None
    if network.weights:
        return RESNET, "network.weights gives its weights"
    # Settings that shape a U-Net, or that only a U-Net may fit, ask for one.
    if network.levels or network.norm or settings.patch or settings.window.roi:
        return UNET, None
    scans = fingerprint(training_images(split), settings)
    given = zip(settings.spacing or (None,) * 3, scans.spacing_mm, strict=True)
    _, middle, thickest = sorted(size or median for size, median in given)
    is_thick = scans.slice_axis is None and thickest > THICK * middle
    if not is_thick or any(ct) or len(split.labelled) > _FEW_LABELLED or device() != "cpu":
        return UNET, None
    suits = f"a pretrained encoder helps with thick slices and only {len(split.labelled)} labelled scan(s)"
    if missing := _why_no_weights():
        return UNET, f"{RESNET} cannot be had, though {suits}. {missing.removesuffix('.')}"
    return RESNET, suits


@functools.cache
def _why_no_weights() -> str | None:
    """Asked once, since a comparison plans many runs, and a download may take long to fail."""
    try:
        find_pretrained(None)
    except InputError as error:
        return str(error)
    return None

"""The host's CPU time for a batch of the plan that a GPU gets on pancreas CT, in this version or in 0.1.0.

python benchmarks/versus/feeding.py DATA WORKSPACE METHOD, from the root of that version's source.
"""

import itertools
import json
import sys
import time
from pathlib import Path

BATCHES = 30
PLAN = {"patch": [352, 320, 56], "batch": 2, "spacing": [0.8, 0.8, 2.5], "steps": 1}


def main(data: str, folder: str, method: str) -> None:
    sys.path.insert(0, str(Path.cwd()))
    from segtrial.settings import Settings
    from segtrial.storage.workspace import Workspace
    from tests.support import set_up

    one_stage = {"stages": 1} if "stages" in Settings.model_fields else {}
    settings = Settings.model_validate(PLAN | one_stage | {"method": method, "labelled": 6})
    *_, patches = set_up(Path(data), Workspace.open(folder), settings)
    if hasattr(patches, "cuts"):
        from segtrial.training.patches.streams import stream

        from segtrial.training.patches.on_device import specs_like

        steps = stream(patches.cuts, specs_like(patches.cuts(0)), 0, 1)
    else:
        steps = patches.dataset(0)
    # All threads count, and so do the few batches that are drawn ahead and never taken.
    started = time.process_time()
    for _ in itertools.islice(steps, BATCHES):
        pass
    print(json.dumps({"cpu_seconds": (time.process_time() - started) / BATCHES}))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""What a GPU compiles with XLA is compiled once, and not again for each step or scan.

XLA's own dumps count the compilations, in a process of its own. Counting traces would miss them: a traced function is
compiled anew whenever an input that XLA takes for a constant has changed.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from segtrial.plugins.catalogue import BUILT_IN


@pytest.mark.long
def test_later_steps_and_scans_compile_nothing(phantoms, workspace, tmp_path):
    flags = f"--xla_dump_to={tmp_path / 'dumps'} --xla_dump_hlo_as_text"
    command = [sys.executable, "-m", "tests.training.test_compiling", phantoms, workspace.root, tmp_path / "dumps"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"XLA_FLAGS": flags})
    parts = [*BUILT_IN["method"], "partial-masks", "plug-in", "registration", "windows"]
    assert done.stdout.splitlines() == [f"{part}: once" for part in parts], done.stderr


def main(phantoms, root, dumps):
    import numpy as np

    from segtrial.inference.confidence import Certainty
    from segtrial.inference.segmenter import Segmenter
    from segtrial.models.network import as_predictor
    from segtrial.networks.runtime import tf
    from segtrial.registration.feed import PairBatch
    from segtrial.registration.learner import RegistrationLearner
    from segtrial.registration.model import RegistrationCard
    from segtrial.settings import Registration
    from segtrial.storage.workspace import Workspace
    from segtrial.training.records import TeacherFindings
    from tests.support import EXAMPLES, learner_for, set_up, tiny

    def report(name, work):
        counts = []
        for index in range(3):
            counts.append(len(list(dumps.glob("*before_optimizations.txt"))))
            work(index)
        later = len(list(dumps.glob("*before_optimizations.txt"))) - counts[1]
        print(f"{name}:", "once" if counts[1] > counts[0] and not later else f"{counts} and then {later} more")

    def steps(name, change=lambda group: group, **changes):
        settings = tiny(xla=True, batch=2, patch=[8, 8, 8], convolution="native", **changes)
        split, cache, card, patches = set_up(phantoms, Workspace(root), settings, on_device=True)
        learner, masks = learner_for(card, settings), {0: np.ones((6, 6, 6), np.uint8)}
        findings = TeacherFindings({0: ((5, 5, 5),)}, masks if patches.method.whole_masks else {})

        def step(index):
            [group] = patches.finish([tf.nest.map_structure(tf.constant, patches.draw(index, findings))])
            learner.step([change(group)], 0.5 + index / 10, 0.01 / (1 + index))

        report(name, step)
        return learner, card, cache.prepare(split.labelled)

    for method in BUILT_IN["method"]:
        learner, card, cases = steps(method, method=method)
    steps("partial-masks", lambda group: group._replace(undrawn=tf.constant([[False, False, True]] * 2)))
    steps("plug-in", plugins=EXAMPLES / "plugin.py", method="entropy", loss="focal", network={"name": "small"})

    own = RegistrationCard(plan=card.plan, normalisation=(None,), align="centres", trained_on=())
    registering, rng = (
        RegistrationLearner(own, learner.optimisation, Registration(dice_weight=1), 2),
        np.random.default_rng(0),
    )

    def pairs():
        return PairBatch(
            rng.random((2, 8, 8, 8, 2), np.float32), *rng.integers(3, size=(2, 2, 8, 8, 8), dtype=np.uint8)
        )

    report("registration", lambda index: registering.step([pairs()], 0.5 + index / 10, 0.01))

    segmenter = Segmenter(card, as_predictor(learner.teacher, on_device=True))
    voxels, facts = cases[0].image(), cases[0].facts.image
    report(
        "windows", lambda index: segmenter.raw_classes(np.roll(voxels, index, 0), facts, None, Certainty(card.labels))
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

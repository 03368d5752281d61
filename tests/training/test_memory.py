"""A plan that does not fit a GPU's memory is made smaller before the run begins."""

import math

import pytest

from segtrial.errors import SegtrialError
from segtrial.settings import Settings
from segtrial.system.processes import in_own_process
from segtrial.training import memory
from segtrial.training.recipe import optimisation_for, resolve
from tests.support import set_up, survey, tiny


@pytest.fixture
def small_gpu(monkeypatch):
    """Its steps run out of memory over 12,000 voxels, which is far less than the estimate allows."""
    tried = []

    def trial(plan, optimisation, method, *_):
        tried.append((plan, method))
        return plan.batch * math.prod(plan.patch) <= 12_000

    monkeypatch.setattr(memory, "has_gpu", lambda: True)
    monkeypatch.setattr(memory, "step_memory_bytes", lambda: 2**25)
    monkeypatch.setattr(memory, "_LEAST_BYTES", 2**16)
    monkeypatch.setattr(memory, "_trial", trial)
    return tried


def test_a_plan_shrinks_until_its_step_fits_and_says_so(phantoms, workspace, small_gpu, warnings_logged):
    plan = resolve(Settings(steps=500), survey(phantoms, workspace), workspace).plan
    assert small_gpu[-1] == (plan, "mixmatch")
    assert plan.batch * math.prod(plan.patch) <= 12_000
    assert sum("the plan is made smaller" in text for text in warnings_logged) == len(small_gpu) - 1 > 0


def test_what_the_user_fixed_is_refused_and_not_changed(phantoms, workspace, small_gpu):
    with pytest.raises(SegtrialError, match="4 patches of 32x32x32 ran out of memory"):
        resolve(Settings(steps=500, patch=(32, 32, 32), batch=4), survey(phantoms, workspace), workspace)
    assert len(small_gpu) == 1


def test_a_plan_far_below_the_memory_is_not_tried(phantoms, workspace, small_gpu):
    resolve(tiny(batch=1), survey(phantoms, workspace), workspace)
    assert small_gpu == []


def test_the_trial_makes_real_steps_and_notices_a_lack_of_memory(phantoms, workspace):
    *_, card, _ = set_up(phantoms, workspace, settings := tiny(batch=2))
    trial = (card.plan, optimisation_for(settings, "unet", workspace), "mixmatch", card.labels, 1)
    assert in_own_process(memory.steps_fit, *trial, 1000)
    assert not memory.steps_fit(*trial, 2**50)

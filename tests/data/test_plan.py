import numpy as np
import pytest

from segtrial.data.facts import ImageFacts
from segtrial.errors import InputError
from segtrial.planning.architecture import total_stride, training_bytes, training_flops
from segtrial.planning.budget import Budget
from segtrial.planning.plan import make_plan
from segtrial.planning.sizing import default_gpu_minutes, step_flops
from segtrial.settings import Settings

CPU, GPU = step_flops(Budget(minutes=10), "cpu", 112e9), step_flops(Budget(minutes=120), "gpu", 100e12)


def image(shape, spacing):
    return ImageFacts.model_construct(shape=shape, spacing=spacing, channels=(None,))


CT, CARDIAC = image((512, 512, 120), (0.8, 0.8, 2.5)), image((216, 256, 10), (1.4, 1.4, 10))


def test_a_cpu_budget_trades_resolution_for_context_and_a_gpu_budget_need_not():
    cpu, gpu = make_plan([CT], Settings(), CPU), make_plan([CT], Settings(), GPU)
    assert min(cpu.resampling.spacing) > 2
    assert min(np.multiply(cpu.patch, cpu.resampling.spacing)) > 90
    assert gpu.resampling.spacing == (0.8, 0.8, 2.5)
    assert np.prod(gpu.patch) > 1.3e6


def test_thick_slices_get_anisotropic_kernels_and_strides():
    first, *_, last = make_plan([CARDIAC], Settings(), CPU).levels
    assert (first.kernel, first.stride, last.kernel) == ((3, 3, 1), (2, 2, 1), (3, 3, 3))


@pytest.mark.parametrize(
    ("scan", "dimensions", "axis"),
    [(CARDIAC, 2, 2), (image((12, 90, 70), (5, 1, 1)), 2, 0), (image((50, 60, 1), (1, 1, 1)), 3, 2)],
)
def test_2d_takes_whole_slices_and_never_mixes_them(scan, dimensions, axis):
    plan = make_plan([scan], Settings(dimensions=dimensions), CPU)
    assert (plan.patch[axis], plan.resampling.spacing[axis]) == (1, None)
    assert all(level.kernel[axis] == level.stride[axis] == 1 for level in plan.levels)
    assert (np.delete(plan.patch, axis) >= np.delete(scan.shape, axis)).all()
    assert plan.resampling.shape(scan.shape, scan.spacing) == scan.shape


def test_oblique_stacks_share_one_slice_axis():
    plan = make_plan([CARDIAC, image((216, 10, 256), (1.4, 10, 1.4))], Settings(), CPU)
    assert (plan.resampling.slices_last, plan.resampling.spacing[2]) == (True, 10)


@pytest.mark.parametrize("seed", range(40))
def test_any_data_gets_a_usable_plan_near_its_budget(seed):
    rng = np.random.default_rng(seed)
    scan = image(tuple(np.exp(rng.uniform(1, 6.5, 3)).astype(int).tolist()), tuple(np.exp(rng.uniform(-2, 2.3, 3))))
    budget = rng.choice([CPU, GPU])
    plan = make_plan([scan], Settings(), budget)
    assert not np.mod(plan.patch, total_stride(plan.levels)).any()
    assert plan.batch * training_flops(plan.patch, plan.levels, 1) <= 1.2 * budget


def test_a_short_time_keeps_the_resolution_but_not_a_wide_network():
    plan = make_plan([image((35, 50, 9), (1, 1, 4))], Settings(), 4e9, needed_flops=14e9)
    assert (plan.resampling.spacing, plan.batch, plan.levels[0].channels) == ((1, 1, 4), 2, 32)


def test_only_a_timed_run_depends_on_measured_speed():
    assert step_flops(Budget(steps=3000), "cpu", 1e11) == step_flops(Budget(steps=3000), "cpu", 1e12)
    assert step_flops(Budget(minutes=15), "cpu", 1e11) < step_flops(Budget(minutes=15), "cpu", 1e12)


def test_an_impossible_window_is_refused_with_the_nearest_sizes():
    with pytest.raises(InputError, match="Use 24,32,32 or 32,32,40"):
        make_plan([image((35, 50, 36), (1, 1, 1))], Settings(window={"roi": (30, 32, 33)}), CPU)


@pytest.mark.parametrize("dimensions", [2, 3])
def test_a_plan_fits_the_gpu_s_memory(dimensions):
    settings, unlimited = Settings(dimensions=dimensions), make_plan([CT], Settings(dimensions=dimensions), GPU)
    for gib in (2, 4, 8):
        plan = make_plan([CT], settings, GPU, 300e9, memory_bytes=gib * 2**30)
        assert 0.3 < plan.batch * training_bytes(plan.patch, plan.levels) / (gib * 2**30) <= 1
    assert make_plan([CT], settings, GPU, memory_bytes=80 * 2**30) == unlimited


def test_ten_minutes_on_a_fast_gpu_plan_a_network_of_nnunet_s_size():
    """An A100 multiplies 16-bit matrices at about 250 TFLOP/s."""
    plan = make_plan([CT], Settings(), step_flops(Budget(minutes=10), "gpu", 250e12), 300e9)
    assert plan.resampling.spacing == (0.8, 0.8, 2.5)
    assert [level.channels for level in plan.levels] == [32, 64, 128, 256, 320, 320]
    assert np.prod(plan.patch) > 0.6 * 128**3


def test_a_faster_gpu_gets_a_shorter_default_budget():
    assert [default_gpu_minutes(speed) for speed in (10e12, 100e12, 250e12, 2000e12)] == [120, 90, 30, 10]

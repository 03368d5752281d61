"""The path that a GPU takes, forced on the CPU and held to NumPy's results."""

import re

import numpy as np
import pytest
from scipy import ndimage

from segtrial.data.facts import ImageFacts
from segtrial.data.intensity import CtWindow, describe
from segtrial.data.labels import Label, LabelEncoding, Region
from segtrial.data.resampling import Resampling
from segtrial.errors import SegtrialError
from segtrial.inference import device
from segtrial.inference.confidence import Certainty
from segtrial.inference.locating import NOTHING_FOUND, WIDENED, Locator
from segtrial.inference.segmenter import Segmenter
from segtrial.models import network
from segtrial.models.network import as_predictor, build_network, prediction_precision
from segtrial.networks.runtime import tf
from segtrial.settings import UNET, Window
from segtrial.storage.workspace import Workspace
from tests.support import for_blobs, set_up, write_cases

PLAIN = Window(batch=3, skip_air=False, coarse_pass=False)
SHORTCUTS = Window(batch=3)
AS_IT_IS = CtWindow(low=0, high=10, mean=0, deviation=1)


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    root = tmp_path_factory.mktemp("card")
    settings = for_blobs(fold="all", patch=[8, 8, 8])
    card = set_up(write_cases(root / "data", 2), Workspace.open(root / "workspace"), settings)[2]
    regions = (Region(name="both", values=(1, 2), number=1), Region(name="b", values=(2,), number=2))
    labels = LabelEncoding((Label(name="a", values=(1,)), Label(name="b", values=(2,))), regions)
    return card.model_copy(update={"labels": labels, "flips": ("x", "z"), "organs": (1, 2)}).with_stage(
        normalisation=(AS_IT_IS,)
    )


def logits(windows):
    """Class 1 from an intensity of about 3, and 2 from 6. It varies over the window, so places and flips matter."""
    ramp = np.tensordot([0.11, 0.07, -0.05], np.indices(windows.shape[1:4]), 1).astype(np.float32)
    value = tf.reduce_mean(windows, -1) + ramp
    return tf.stack([tf.zeros_like(value), 3 * (value - 3), 6 * (value - 4.5)], -1)


def scan(shape, zoom=(1, 1, 1), channels=1, organ=0.3):
    """Air, a body and an organ of two classes, and the facts of a scan with `zoom` times as many voxels."""
    places = (np.indices(shape).T + 0.5) / shape
    distance = np.linalg.norm(places - (0.6, 0.5, 0.45), axis=-1).T
    noise = ndimage.gaussian_filter(np.random.default_rng(0).random((*shape, channels)), 0.5)
    voxels = (9 * np.clip(1 - distance / organ, 0, 1)[..., None] + noise).astype(np.float32)
    voxels[: shape[0] // 3] = 0
    original = np.maximum(1, np.multiply(shape, zoom).round().astype(int))
    spacing = np.divide(shape, original).tolist()
    return voxels, ImageFacts(voxels="", digest="", shape=original.tolist(), spacing=spacing, channels=describe(voxels))


def segmenter(card, window, on_device, box_mm=None, function=logits):
    predictor, locator = as_predictor(function, on_device), None
    if box_mm:
        locator = Locator(Segmenter(card, predictor).foreground, Resampling(spacing=(2, 2, 2)), box_mm)
    return Segmenter(card, predictor, window, locator)


def assert_alike(host, other, voxels, facts):
    """Returns the mask and the searches. Rounding may turn a voxel that is on the edge of a tie."""
    certainties, searches = [Certainty(host.card.labels), Certainty(host.card.labels)], [[], []]
    expected = host.raw_classes(voxels, facts, searches[0].append, certainties[0])
    found = other.raw_classes(voxels, facts, searches[1].append, certainties[1])
    assert (found.shape, found.dtype, searches[1]) == (facts.shape, np.uint8, searches[0])
    assert np.count_nonzero(found != expected) <= 1
    np.testing.assert_allclose(other.scores(voxels, facts), host.scores(voxels, facts), atol=1e-5)
    for index, region in enumerate(host.card.labels.scored):
        for fraction in (0, region.of(expected).mean()):
            ours, theirs = (each.expected_dice(index, fraction) for each in certainties)
            assert theirs == pytest.approx(ours, abs=1e-4)
    return expected, searches[0]


@pytest.fixture
def copies(monkeypatch):
    """The bytes of each tensor that is read on the host. `numpy()`, `float`, `bool` and the like all end here."""
    kind, sizes = type(tf.constant(0)), []
    read = kind._numpy

    def counted(tensor):
        sizes.append((array := read(tensor)).nbytes)
        return array

    monkeypatch.setattr(kind, "_numpy", counted)
    return sizes


@pytest.mark.parametrize(
    ("window", "channels"), [(PLAIN, 2), (SHORTCUTS, 1), (Window(batch=3, flip_average=True, overlap=0.25), 1)]
)
def test_masks_scores_and_confidence_are_numpys(card, window, channels):
    card = card.with_stage(normalisation=(AS_IT_IS,) * channels)
    host, other = (segmenter(card, window, on_device) for on_device in (False, True))
    for shape, zoom in [((27, 19, 33), (1.7, 2, 1.3)), ((5, 7, 3), (2, 2, 3)), ((13, 6, 41), (1, 1.5, 0.3))]:
        mask, _ = assert_alike(host, other, *scan(shape, zoom, channels))
        assert mask.any()


def test_a_coarse_pass_that_can_keep_no_more_scores_ends_alike(card, monkeypatch):
    monkeypatch.setattr("segtrial.inference.windows._KEPT_BYTES", 7000)
    assert_alike(*(segmenter(card, SHORTCUTS, each) for each in (False, True)), *scan((27, 19, 33)))


@pytest.mark.parametrize(("organ", "side", "note"), [(0.3, 20, None), (0.4, 12, WIDENED), (0.001, 20, NOTHING_FOUND)])
def test_two_stages_place_the_same_box_and_give_the_same_mask(card, organ, side, note):
    host, other = (segmenter(card, SHORTCUTS, each, (side,) * 3) for each in (False, True))
    mask, [search] = assert_alike(host, other, *scan((30, 26, 28), (1.7, 2, 1.3), organ=organ))
    assert search.note == note
    assert mask.any() == (note != NOTHING_FOUND)


def test_the_teachers_masks_are_numpys(card):
    host, other = (segmenter(card, Window(batch=3, coarse_pass=False), each) for each in (False, True))
    voxels, facts = scan((27, 19, 33))
    np.testing.assert_array_equal(other.class_map(voxels, facts.channels), host.class_map(voxels, facts.channels))
    expected, found = (each.likeliest_labels(voxels, facts.channels, lambda p: p > 0.01) for each in (host, other))
    np.testing.assert_array_equal(found, expected, strict=True)
    assert set(np.unique(found)) == {0, 1, 2}


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.02), ("float16", 0.005)])
def test_the_u_net_compiles_in_each_precision(card, precision, tolerance, warnings_logged):
    voxels, facts = scan((11, 8, 13))
    expected = segmenter(card, PLAIN, False, function=build_network(card)).scores(voxels, facts)
    found = segmenter(card, PLAIN, True, function=build_network(card, precision=precision)).scores(voxels, facts)
    np.testing.assert_allclose(found, expected, atol=tolerance)
    assert not warnings_logged


def test_scans_of_new_sizes_compile_nothing_new(card):
    model = segmenter(card, Window(batch=3, flip_average=True), True)

    def traces_after(*shapes):
        for shape in shapes:
            model.raw_classes(*scan(shape, (1.5, 1.5, 1.5)), certainty=Certainty(card.labels))
        functions = [*vars(device).values(), model.blender.device._network, *model.blender.device._rules.values()]
        functions = [each for each in functions if isinstance(each, tf.types.experimental.PolymorphicFunction)]
        assert len(functions) >= 10
        assert all(each._jit_compile for each in functions)
        return [each.experimental_get_tracing_count() for each in functions]

    assert traces_after((20, 20, 20)) == traces_after((17, 29, 23), (31, 9, 12), (5, 6, 7), (12, 33, 26))


def test_large_buffers_have_few_lengths_and_waste_little():
    needed = np.arange(2**24 + 1, 2**25, 99_991)
    lengths = np.array([device._rounded_up(int(rows)) for rows in needed])
    assert len(set(lengths)) == 4
    assert np.all((needed <= lengths) & (lengths <= 1.25 * needed))


def test_a_window_is_added_to_the_buffer_in_place():
    starts, weights = [tf.constant(0, tf.int64)] * 3, [tf.ones(8)] * 3
    arguments = (tf.Variable(tf.zeros([4096, 3])), tf.constant([16, 16, 9], tf.int64), tf.ones([8, 8, 8, 3]))
    program = device._add_window.experimental_get_compiler_ir(*arguments, starts, weights)("optimized_hlo")
    assert "input_output_alias" in program
    assert not re.search(r"f32\[4096,3\]\S* copy\(", program)


@pytest.mark.parametrize(
    ("window", "box_mm", "expected"), [(PLAIN, None, 1), (SHORTCUTS, None, 2), (PLAIN, (20, 20, 20), 2)]
)
def test_one_copy_comes_back_and_one_more_for_a_coarse_pass_or_a_locator(card, copies, window, box_mm, expected):
    model, (voxels, facts) = segmenter(card, window, True, box_mm), scan((30, 26, 28), (1.5, 1.5, 1.5))
    # Tracing reads constants.
    model.raw_classes(voxels, facts, certainty=Certainty(card.labels))
    copies.clear()
    assert model.raw_classes(voxels, facts, certainty=Certainty(card.labels)).any()
    assert len(copies) == expected


def test_many_classes_are_read_in_small_chunks(card, monkeypatch):
    monkeypatch.setattr(device, "_CHUNK_VALUES", 10_000)
    assert_alike(*(segmenter(card, PLAIN, each) for each in (False, True)), *scan((13, 12, 21), (2, 2, 2)))


def running_out_above(most):
    def function(windows):
        if windows.shape[0] > most:
            raise tf.errors.ResourceExhaustedError(None, None, "out of memory")
        return logits(windows)

    return function


def test_a_batch_that_does_not_fit_is_halved_and_a_window_that_does_not_is_refused(card, warnings_logged):
    voxels, facts = scan((13, 12, 21))
    small = segmenter(card, PLAIN, True, function=running_out_above(1))
    assert_alike(segmenter(card, PLAIN, False), small, voxels, facts)
    assert warnings_logged == ["3 windows at once ran out of memory, so it is 1 from here on."]
    with pytest.raises(SegtrialError, match="Lower --roi"):
        segmenter(card, PLAIN, True, function=running_out_above(0)).classes(voxels, facts)


def test_a_buffer_that_does_not_fit_leaves_the_blending_to_the_host(card, monkeypatch, warnings_logged):
    monkeypatch.setattr(device, "_LEAST_ROWS", 2**50)
    assert_alike(*(segmenter(card, PLAIN, each) for each in (False, True)), *scan((13, 12, 21)))
    assert "does not fit the GPU's memory, so the CPU does it" in warnings_logged[0]


def test_a_network_that_xla_refuses_runs_without_it(card, warnings_logged):
    def function(windows):
        return logits(tf.ensure_shape(tf.numpy_function(np.abs, [windows], tf.float32), windows.shape))

    assert_alike(*(segmenter(card, PLAIN, each, function=function) for each in (False, True)), *scan((13, 12, 9)))
    assert len(warnings_logged) == 1
    assert "without XLA" in warnings_logged[0]


def test_only_a_gpu_gives_the_u_net_16_bits_by_default(monkeypatch):
    monkeypatch.setattr(network, "fastest_precision", lambda: "bfloat16")
    monkeypatch.setattr(network, "has_gpu", lambda: False)
    assert prediction_precision(UNET, Window()) == "float32"
    monkeypatch.setattr(network, "has_gpu", lambda: True)
    assert prediction_precision(UNET, Window()) == "bfloat16"
    assert prediction_precision("plug-in", Window()) == "float32"
    monkeypatch.setenv("SEGTRIAL_PREDICT_FLOAT32", "1")
    assert prediction_precision(UNET, Window()) == "float32"

import numpy as np

from segtrial import library
from segtrial.data.arrays import map_array
from tests.support import for_blobs, write_cases


def test_it_teaches_with_labelled_scans_in_the_shapes_of_unlabelled_ones(data, workspace, tmp_path):
    write_cases(data, 1)
    write_cases(data, 2, first=1, labels=None, shape=(14, 10, 8))
    prepared = library.prepare(data, for_blobs(method="atlas", fold="all", steps=8), workspace=workspace.root)
    trained = library.train_model(prepared, tmp_path / "run")
    assert (trained.steps, trained.epochs[-1].step) == (8, 6)
    for index in range(2):
        [image], [classes] = (
            [map_array(path) for path in (tmp_path / "run").rglob(f"{index}-{part}.npy")]
            for part in ("image", "classes")
        )
        assert classes.shape == (14, 10, 8)
        # The mask has moved with its scan, whose structure is brighter than 100.
        assert np.mean((image[..., 0] > 75) == (classes > 0)) > 0.99
        assert 20 <= np.count_nonzero(classes) <= 40

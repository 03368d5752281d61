import ast

import numpy as np
import pytest

from segtrial.data.arrays import map_array, read_arrays


@pytest.fixture
def parses(monkeypatch):
    """The headers that are parsed. The first fails, as when two threads meet in Python's parser."""
    seen, parse = [], ast.literal_eval

    def racing(text):
        seen.append(text)
        if len(seen) == 1:
            raise SystemError("AST constructor recursion depth mismatch")
        return parse(text)

    monkeypatch.setattr(ast, "literal_eval", racing)
    return seen


@pytest.mark.parametrize("order", "CF")
def test_a_mapped_files_header_is_parsed_once_until_it_changes(tmp_path, parses, order):
    for shape, count in (((2, 3, 4), 2), ((5, 2, 4), 3)):
        np.save(path := tmp_path / "a.npy", array := np.asarray(np.random.default_rng(0).random(shape), order=order))
        for _ in range(3):
            np.testing.assert_array_equal(map_array(path), array)
        assert len(parses) == count


def test_an_archive_is_read_despite_the_race(tmp_path, parses):
    np.savez(tmp_path / "a.npz", first=[1, 2])
    assert read_arrays(tmp_path / "a.npz")["first"].tolist() == [1, 2]

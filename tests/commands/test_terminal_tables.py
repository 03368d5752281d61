import random

import pytest
from rich.cells import cell_len

from segtrial.cli import output
from segtrial.cli.options import CommonFlags


@pytest.fixture
def printed(capsys, monkeypatch):
    def lines(rows, width):
        monkeypatch.setenv("COLUMNS", str(width))
        output.show(None, CommonFlags(), [rows])
        return capsys.readouterr().out.splitlines()

    return lines


def test_headings_wrap_before_cells_and_a_table_too_wide_keeps_its_rows_whole(printed):
    rows = [{"Label": "left kidney", "Labelled scans": "16", "Model": "models:/kidneys/1"}]

    def text(width):
        return [line.rstrip() for line in printed(rows, width) if line.strip(" ─")]

    assert text(48) == [
        " Label        Labelled scans              Model",
        " left kidney              16  models:/kidneys/1",
    ]
    assert text(42)[1:] == [" Label           scans              Model", " left kidney        16  models:/kidneys/1"]
    assert text(37)[2:] == [" left          16  models:/kidneys/1", " kidney"]
    assert text(36) == text(42)


@pytest.mark.parametrize("seed", range(20))
def test_no_word_is_split_or_cropped_and_what_can_fit_does(printed, seed):
    rng = random.Random(seed)

    def words(least):
        return " ".join("".join(rng.choices("ab/-[1]肝", k=rng.randint(1, 12))) for _ in range(rng.randint(least, 3)))

    headings = dict.fromkeys(words(1) for _ in range(rng.randint(1, 6)))
    rows = [{heading: words(0) for heading in headings} for _ in range(3)]
    columns = [" ".join([heading, *(row[heading] for row in rows)]).split() for heading in headings]
    least = sum(max(map(cell_len, column)) + 2 for column in columns)
    for width in (10, least - 1, least, least + 7, 300):
        lines = printed(rows, width)
        shown = " ".join(lines).replace("─", "").split()
        assert sorted(shown) == sorted(word for column in columns for word in column)
        assert (max(map(cell_len, lines)) <= width) == (width >= least)

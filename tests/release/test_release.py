"""Programs that were written against a release's user docs keep working."""

import pydantic
import pytest

from segtrial import api
from tests.release import surface
from tests.release.archives import recorded
from tests.stored.write import write_small_phantoms


def test_functions_attributes_deployments_flags_and_settings_are_all_still_there():
    promised = {line for line in recorded("surface") if not line.startswith(surface.OBSERVED)}
    # Each break has its upgrade step in the changelog.
    assert sorted(promised - set(surface.declared())) == [
        "api score takes tolerance_mm at 2, by default 2.0",
        "api validate takes tolerance_mm by keyword, by default 2.0",
        "default empty_slices = background",
        "default network.name = unet",
        "default tolerance_mm = 2.0",
    ]


@pytest.mark.long
def test_commands_still_print_return_and_log_every_key(prefect_api, tmp_path):
    promised = {line for line in recorded("surface") if line.startswith(surface.OBSERVED)}
    observed = set(surface.observed(write_small_phantoms(tmp_path / "phantoms"), tmp_path))
    # The changelog names these.
    assert sorted(promised - observed) == ["result predict marks", "result retrain incoming.marks"]


def test_bad_settings_still_raise_pydantics_error():
    for values in ({"method": "nonsense"}, {"steps": 0}, {"stepz": 1}):
        with pytest.raises(pydantic.ValidationError):
            api.Settings(**values)

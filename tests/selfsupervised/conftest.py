import pytest
from support.stripes import write_sites


@pytest.fixture
def recipe(tmp_path):
    return write_sites(tmp_path / "data")

"""Potluck's own JSON files, some of which people also edit."""

import pytest

from potluck.core.errors import InputError
from potluck.core.formats import read_stored


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (b'{"format": 1,\n "a": yes}', "damaged.* line 2 column 7"),
        ('{"format": 1, "a": "é"}'.encode("cp1252"), "damaged.* UTF-8"),
        (b'{"format": 1, "a": {"secure": true, "secure": false}}', "damaged.* 'secure' twice"),
        (b'{"format": 1}', "damaged.* no 'a'"),
        (b"[]", "damaged"),
        (b'{"format": 2}', "newer format"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, stored, cause):
    (tmp_path / "file.json").write_bytes(stored)
    with pytest.raises(InputError, match=cause):
        read_stored(tmp_path / "file.json", "a")

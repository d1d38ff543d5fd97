import pytest

from potluck.core import disk


def test_a_write_that_fails_leaves_the_old_file_and_no_draft(tmp_path):
    disk.write_text(path := tmp_path / "file", "old")
    with pytest.raises(OSError, match="full"), disk.replacing(path) as draft:
        draft.write_text("ne")
        raise OSError("full")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("file", "old")]


def test_a_folder_is_replaced_whole_whatever_an_earlier_crash_left(tmp_path):
    for leftover in ("model", ".model.draft"):
        (tmp_path / leftover).mkdir()
        (tmp_path / leftover / "old").touch()
    with disk.replacing(tmp_path / "model") as draft:
        draft.mkdir()
        (draft / "new").touch()
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "model", tmp_path / "model" / "new"]

"""On Windows, a run reads an owner's models and files without the privilege to make links."""

import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from potluck.network import recipes


def test_a_folder_gets_a_junction_and_a_file_is_copied(tmp_path, monkeypatch):
    windows = mock.Mock()
    monkeypatch.setattr(recipes, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setitem(sys.modules, "_winapi", windows)
    monkeypatch.setattr(Path, "symlink_to", mock.Mock(side_effect=OSError("WinError 1314")))
    (tmp_path / "base").mkdir()
    (tmp_path / "questions.csv").write_text("Why?")
    recipes._link(tmp_path / "model", tmp_path / "base")
    recipes._link(tmp_path / "copy.csv", tmp_path / "questions.csv")
    windows.CreateJunction.assert_called_once_with(str(tmp_path / "base"), str(tmp_path / "model"))
    assert (tmp_path / "copy.csv").read_text() == "Why?"

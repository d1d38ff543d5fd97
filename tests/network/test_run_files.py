from pathlib import Path
from types import SimpleNamespace

from potluck.network.coordinator.redaction import visible_files


def test_a_folder_that_vanishes_while_a_runs_files_are_listed_is_passed_over(tmp_path, monkeypatch):
    for name in ("model", ".best.draft"):
        (tmp_path / name).mkdir()
    (tmp_path / "model" / "model.safetensors").touch()
    iterdir = Path.iterdir

    def list_and_remove_the_draft(folder):
        entries = list(iterdir(folder))
        if folder == tmp_path:
            (tmp_path / ".best.draft").rmdir()
        return iter(entries)

    monkeypatch.setattr(Path, "iterdir", list_and_remove_the_draft)
    run = SimpleNamespace(order=None)
    access = SimpleNamespace(run=run, is_given_code=True, withholding=lambda right: [])
    assert list(visible_files(access, tmp_path)) == ["model/model.safetensors"]
    assert not (tmp_path / ".best.draft").exists()

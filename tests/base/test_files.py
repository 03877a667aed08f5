from pathlib import Path

from distquant.base.files import restrict


def test_restricting_a_folder_passes_over_a_file_that_has_just_gone(tmp_path, monkeypatch):
    kept = tmp_path / "kept"
    kept.touch()
    kept.chmod(0o644)
    monkeypatch.setattr(Path, "rglob", lambda *_: [tmp_path / "gone", kept])
    restrict(tmp_path, 0o700)
    assert kept.stat().st_mode & 0o777 == 0o600

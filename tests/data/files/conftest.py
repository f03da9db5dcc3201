import pytest


@pytest.fixture(autouse=True)
def _own_home_and_directory(tmp_path, monkeypatch):
    """Imports keep their records under the home directory."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)

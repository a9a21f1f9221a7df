import pytest

from outrider.workers.checkpoint.gguf import converted


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Not through XDG_CACHE_HOME, which would move the compiled kernels too."""
    monkeypatch.setattr(converted, "cache_root", lambda: tmp_path / "converted")
    return tmp_path / "converted"

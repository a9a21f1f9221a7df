import sys

import pytest

from outrider.serve_app.cli.main import main


@pytest.fixture(autouse=True)
def no_ray_starts(monkeypatch):
    """Many of Ray's functions start one unasked, and that one would reach beyond loopback."""
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started in the test's own process"))


@pytest.fixture
def outrider(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["outrider", *map(str, words)])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code or 0, *capsys.readouterr()

    return run

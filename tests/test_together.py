"""A few whole servers, each drawn from a seed. `python -m tests.together` goes through many more."""

from collections import Counter

from outrider.workers.checkpoint.gguf import converted
from tests.together import check

SEEDS = range(3)


def test_any_server_gives_plain_decodings_answers_and_holds_nothing_after(tmp_path, monkeypatch):
    monkeypatch.setattr(converted, "cache_root", lambda: tmp_path / "converted")
    totals = sum((check(seed, tmp_path / str(seed)) for seed in SEEDS), Counter())
    assert 0 < totals["accepted"] < totals["drafted"]
    assert totals["preempted"] and totals["aborted"] and totals["cached"]

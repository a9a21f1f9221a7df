import pytest

from outrider.benchmarks.client import ChatClient
from outrider.benchmarks.load import Load, Run, Sample, Target, Turn
from outrider.benchmarks.report import summarise
from outrider.benchmarks.workloads import Prompt, select, take


def run_of(*turns):
    return Run(Target("t", ChatClient("127.0.0.1", "m", None), {}), list(turns))


def test_rates_leave_out_the_first_token_and_failed_requests():
    samples = [Sample(0.5, 1.0, 100, 11, steps=4), Sample(1.5, 3.0, 200, 21, steps=12), Sample(9, 9, error="HTTP 429")]
    [result] = summarise("w", Load(concurrency=2), [run_of(Turn(8.0, samples))])
    assert (result.requests, result.failed, result.first_error) == (3, 1, "HTTP 429")
    assert (result.ttft_ms["p50"], result.tpot_ms["mean"]) == (1000, 125)
    assert (result.prefill_tokens_per_s, result.decode_tokens_per_s, result.output_tokens_per_s) == (150, 7.5, 4)
    assert result.tokens_per_step == 2


def test_a_ratio_is_taken_over_pairs_so_that_a_wandering_machine_cancels():
    fast, slow = (run_of(*(Turn(t * pace, [Sample(0.1, t * pace, 5, 11)]) for t in (1, 5, 2, 9))) for pace in (1, 2))
    ratio = summarise("w", Load(concurrency=1), [fast, slow])[1].first_target_over_this["decode"]
    assert (ratio.value, *ratio.interval) == pytest.approx((2, 2, 2))


def test_categories_take_turns_and_repeats_are_marked():
    prompts = [Prompt(category, [{}]) for category in ("writing", "writing", "stem", "qa")]
    chosen = take(select(prompts, "chat"), 4)
    assert [(one.category, one.repeat) for one in chosen] == [
        ("writing", 0),
        ("stem", 0),
        ("writing", 0),
        ("writing", 1),
    ]

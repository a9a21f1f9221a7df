"""Benchmark results, as a table and as JSON."""

import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from rich.table import Table
from rich.text import Text

from .. import __version__
from .load import Load, Run, Sample, Turn

FORMAT_VERSION = 1
_RESAMPLES = 1000


@dataclass(frozen=True)
class Ratio:
    value: float
    interval: tuple[float, float] | None  # 95%, by resampling the pairs of turns; None with fewer than 4


@dataclass(frozen=True)
class Result:
    workload: str
    target: str
    model: str | None
    concurrency: int | None
    request_rate: float | None
    requests: int
    failed: int
    first_error: str | None
    prompt_tokens: int
    output_tokens: int
    seconds: float
    ttft_ms: dict[str, float]
    tpot_ms: dict[str, float]
    prefill_tokens_per_s: float | None
    decode_tokens_per_s: float | None  # of one stream, after its first token
    output_tokens_per_s: float | None  # of all streams, over the whole run
    tokens_per_step: float | None
    first_target_over_this: dict[str, Ratio]
    cached_tokens: int = 0  # of the prompts'


def summarise(workload: str, load: Load, runs: list[Run]) -> list[Result]:
    return [_summarise(workload, load, run, runs[0]) for run in runs]


def document(results: list[Result], body: dict[str, Any]) -> dict[str, Any]:
    header = {"format_version": FORMAT_VERSION, "outrider_version": __version__, "request_body": body}
    return header | {"results": [asdict(result) for result in results]}


def table(results: list[Result]) -> Table:
    columns: dict[str, Callable[[Result], object]] = {
        "workload": lambda result: result.workload,
        "target": lambda result: result.target,
        "load": lambda result: Load(result.concurrency, result.request_rate),
        "done": lambda result: f"{result.requests - result.failed}/{result.requests}",
        "TTFT ms\np50 / p99": lambda result: _percentiles(result.ttft_ms),
        "TPOT ms\np50 / p99": lambda result: _percentiles(result.tpot_ms),
        "prefill\ntokens/s": lambda result: _number(result.prefill_tokens_per_s),
        "decode\ntokens/s": lambda result: _number(result.decode_tokens_per_s),
        "throughput\ntokens/s": lambda result: _number(result.output_tokens_per_s),
        "tokens\nper step": lambda result: _number(result.tokens_per_step, 2),
    }
    if any(result.first_target_over_this for result in results):
        columns["first over this:\ndecode"] = lambda result: _ratio(result.first_target_over_this.get("decode"))
        columns["\nthroughput"] = lambda result: _ratio(result.first_target_over_this.get("output"))
    shown = Table(*columns, box=None)
    for result in results:
        shown.add_row(*(Text(str(cell(result))) for cell in columns.values()))
    return shown


def _summarise(workload: str, load: Load, run: Run, first: Run) -> Result:
    samples = _succeeded(run.turns)
    errors = [sample.error for turn in run.turns for sample in turn.samples if sample.error]
    output_tokens = sum(sample.output_tokens for sample in samples)
    rates = {"prefill": _prefill_rate, "decode": _decode_rate, "output": _output_rate}
    ratios = {name: _compare(rate, first.turns, run.turns) for name, rate in rates.items() if run is not first}
    return Result(
        workload=workload,
        target=run.target.name,
        model=run.target.client.model,
        concurrency=load.concurrency,
        request_rate=load.rate,
        requests=len(samples) + len(errors),
        failed=len(errors),
        first_error=errors[0] if errors else None,
        prompt_tokens=sum(sample.prompt_tokens for sample in samples),
        cached_tokens=sum(sample.cached_tokens for sample in samples),
        output_tokens=output_tokens,
        seconds=sum(turn.seconds for turn in run.turns),
        ttft_ms=_spread([sample.first_token_s for sample in samples]),
        tpot_ms=_spread(
            [sample.decode_s / (sample.output_tokens - 1) for sample in samples if sample.output_tokens > 1]
        ),
        prefill_tokens_per_s=_prefill_rate(run.turns),
        decode_tokens_per_s=_decode_rate(run.turns),
        output_tokens_per_s=_output_rate(run.turns),
        tokens_per_step=_divide(output_tokens, sum(sample.steps or 0 for sample in samples)),
        first_target_over_this={name: ratio for name, ratio in ratios.items() if ratio},
    )


def _succeeded(turns: Sequence[Turn]) -> list[Sample]:
    return [sample for turn in turns for sample in turn.samples if not sample.error]


def _prefill_rate(turns: Sequence[Turn]) -> float | None:
    samples = _succeeded(turns)
    computed = sum(sample.prompt_tokens - sample.cached_tokens for sample in samples)
    return _divide(computed, sum(sample.first_token_s for sample in samples))


def _decode_rate(turns: Sequence[Turn]) -> float | None:
    samples = [sample for sample in _succeeded(turns) if sample.output_tokens > 1]
    return _divide(sum(sample.output_tokens - 1 for sample in samples), sum(sample.decode_s for sample in samples))


def _output_rate(turns: Sequence[Turn]) -> float | None:
    return _divide(sum(sample.output_tokens for sample in _succeeded(turns)), sum(turn.seconds for turn in turns))


def _compare(rate: Callable[[Sequence[Turn]], float | None], first: list[Turn], other: list[Turn]) -> Ratio | None:
    def ratio(pairs: list[tuple[Turn, Turn]]) -> float | None:
        return _divide(rate([pair[0] for pair in pairs]), rate([pair[1] for pair in pairs]))

    pairs = list(zip(first, other, strict=True))
    rng = random.Random(0)
    if (value := ratio(pairs)) is None:
        return None
    if len(pairs) < 4:
        return Ratio(value, None)
    resampled = list(filter(None, (ratio(rng.choices(pairs, k=len(pairs))) for _ in range(_RESAMPLES))))
    low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
    return Ratio(value, (low, high))


def _divide(amount: float | None, per: float | None) -> float | None:
    return amount / per if amount and per else None


def _spread(seconds: list[float]) -> dict[str, float]:
    if not seconds:
        return {}
    values = [float(np.mean(seconds)), *np.percentile(seconds, [50, 99]).tolist()]
    return {name: 1000 * value for name, value in zip(("mean", "p50", "p99"), values, strict=True)}


def _percentiles(spread: dict[str, float]) -> str:
    return f"{_number(spread.get('p50'))} / {_number(spread.get('p99'))}"


def _number(value: float | None, digits: int = 1) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _ratio(ratio: Ratio | None) -> str:
    if ratio is None:
        return ""
    return f"{ratio.value:.2f}x" + (" ({:.2f}-{:.2f})".format(*ratio.interval) if ratio.interval else "")

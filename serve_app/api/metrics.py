"""`/metrics`, from the ranks' own counts, so that any ingress answers for the whole deployment."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ...workers.core.draft_tree import DraftSource
from ...workers.core.metrics import EngineMetrics, Histogram
from ..routing.rank_client import RankClient
from ..routing.router import Router
from .access import RequestKind

_LABELS = ("model_name", "engine", "role")
_Series = Iterable[tuple[tuple[str, ...], float]]


def _by_proposer(engine_metrics: EngineMetrics) -> _Series:
    counts = Counter[str]()
    for source in DraftSource:
        counts[source.label] += engine_metrics.drafted[source]
    return [((proposer,), count) for proposer, count in counts.items()]


def _accepted(engine_metrics: EngineMetrics) -> Counter[tuple[str, int]]:
    counts = Counter[tuple[str, int]]()
    for source in DraftSource:
        counts.update(
            {(source.label, depth): count for depth, count in enumerate(engine_metrics.accepted[source]) if count}
        )
    return counts


def _by_position(engine_metrics: EngineMetrics) -> _Series:
    totals = [sum(column) for column in zip(*engine_metrics.accepted, strict=True)]
    return [((str(position),), count) for position, count in enumerate(totals) if count or not position]


def _named(counts: dict[str, float] | dict[str, int], *always: str) -> _Series:
    return [((name,), count) for name, count in (dict.fromkeys(always, 0) | counts).items()]


_GAUGES: dict[str, tuple[str, Callable[[RankClient], float]]] = {
    "vllm:num_requests_running": ("Requests in the running batch.", lambda rank: rank.stats.running),
    "vllm:num_requests_waiting": ("Requests that wait to join it.", lambda rank: rank.stats.waiting),
    "vllm:kv_cache_usage_perc": (
        "Share of the KV pool that requests hold, from 0 to 1.",
        lambda rank: rank.stats.kv_blocks_used / rank.stats.kv_blocks_total,
    ),
    "outrider:prefill_backlog_tokens": ("Prompt tokens yet to be computed.", lambda rank: rank.stats.backlog_tokens),
    "outrider:draft_budget_rows": (
        "Drafts that the last step verified.",
        lambda rank: rank.engine_metrics.draft_budget,
    ),
}
_ENGINE_COUNTERS: dict[str, tuple[str, Callable[[RankClient], float]]] = {
    "vllm:num_preemptions": ("Requests that gave up their KV for others.", lambda rank: rank.stats.preemptions),
    "outrider:steps": ("Engine steps.", lambda rank: rank.stats.steps),
}
_REQUEST_COUNTERS: dict[str, tuple[str, Callable[[EngineMetrics], float]]] = {
    "vllm:prompt_tokens": ("Tokens of prompts.", lambda metrics: metrics.prompt_tokens),
    "vllm:generation_tokens": ("Tokens of replies.", lambda metrics: metrics.generation_tokens),
    "vllm:prefix_cache_queries": (
        "Prompt tokens looked up in the cache.",
        lambda metrics: metrics.prompt_tokens,
    ),
    "vllm:prefix_cache_hits": (
        "Prompt tokens found in the cache.",
        lambda metrics: metrics.cached_tokens,
    ),
    "vllm:spec_decode_num_drafts": ("Draft trees verified.", lambda metrics: metrics.trees),
    "vllm:spec_decode_num_draft_tokens": ("Draft tokens verified.", lambda metrics: sum(metrics.drafted)),
    "vllm:spec_decode_num_accepted_tokens": (
        "Draft tokens accepted.",
        lambda metrics: _accepted(metrics).total(),
    ),
}
_SPLIT_COUNTERS: dict[str, tuple[str, tuple[str, ...], Callable[[EngineMetrics], _Series]]] = {
    "vllm:request_success": (
        "Requests that ended.",
        ("finished_reason",),
        lambda metrics: _named(metrics.endings, "stop", "length", "abort"),
    ),
    "vllm:spec_decode_num_accepted_tokens_per_pos": ("Accepted drafts by depth, from 0.", ("position",), _by_position),
    "outrider:draft_tokens": ("Draft tokens verified.", ("proposer",), _by_proposer),
    "outrider:accepted_tokens": (
        "Accepted drafts by depth, from 1.",
        ("proposer", "depth"),
        lambda metrics: [
            ((proposer, str(depth + 1)), count) for (proposer, depth), count in _accepted(metrics).items()
        ],
    ),
    "outrider:handoffs": (
        "Prompts paired with a prefill replica.",
        ("outcome",),
        lambda metrics: _named(metrics.handoffs),
    ),
}
_HISTOGRAMS: dict[str, tuple[str, Callable[[EngineMetrics], Histogram]]] = {
    "vllm:request_queue_time_seconds": (
        "Until a request is admitted.",
        lambda metrics: metrics.queue_time,
    ),
    "vllm:time_to_first_token_seconds": (
        "Until its first token.",
        lambda metrics: metrics.time_to_first_token,
    ),
    "vllm:inter_token_latency_seconds": (
        "Between two of its steps.",
        lambda metrics: metrics.inter_token_latency,
    ),
    "vllm:request_time_per_output_token_seconds": (
        "For each later token.",
        lambda metrics: metrics.time_per_output_token,
    ),
    "vllm:e2e_request_latency_seconds": ("Until its last token.", lambda metrics: metrics.whole_time),
    "vllm:request_prefill_time_seconds": ("From admission to its first token.", lambda metrics: metrics.prefill_time),
    "vllm:request_decode_time_seconds": ("From its first token to its last.", lambda metrics: metrics.decode_time),
    "vllm:request_prompt_tokens": ("Tokens of a prompt.", lambda metrics: metrics.prompt_lengths),
    "vllm:request_generation_tokens": ("Tokens of a reply.", lambda metrics: metrics.reply_lengths),
    "vllm:request_max_num_generation_tokens": (
        "The same: each sample is a request.",
        lambda metrics: metrics.reply_lengths,
    ),
}


class DeploymentMetrics(Collector):
    def __init__(self, router: Router, model_name: str, requests: Mapping[RequestKind, int]) -> None:
        self._requests = requests
        self._router = router
        self._model_name = model_name

    def collect(self) -> Iterator[Metric]:
        ranks: dict[tuple[str, str, str], RankClient] = {
            (self._model_name, f"{replica.info.id}-{index}", replica.info.role): rank
            for replica in self._router.replicas
            for index, rank in enumerate(replica.ranks)
        }
        yield from _engine_families(ranks)
        # A prefill replica's requests are those of a decode replica, and would count twice.
        yield from _request_families(
            {labels: rank.engine_metrics for labels, rank in ranks.items() if labels[2] != "prefill"}
        )
        replicas = GaugeMetricFamily("outrider:replicas", "Replicas.", labels=("model_name", "role", "state"))
        for labels, count in Counter((status["role"], status["state"]) for status in self._router.status()).items():
            replicas.add_metric((self._model_name, *labels), count)
        yield replicas
        requests = CounterMetricFamily(
            "outrider:http_requests", "Requests, refused ones too.", labels=("model_name", *RequestKind._fields)
        )
        for kind, count in self._requests.items():
            requests.add_metric((self._model_name, *map(str, kind)), count)
        yield requests


def _engine_families(ranks: dict[tuple[str, str, str], RankClient]) -> Iterator[Metric]:
    for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _ENGINE_COUNTERS)):
        for name, (meaning, read) in table.items():
            family = kind(name, meaning, labels=_LABELS)
            for labels, rank in ranks.items():
                family.add_metric(labels, read(rank))
            yield family
    phases = CounterMetricFamily("outrider:step_phase_seconds", "Time in steps.", labels=(*_LABELS, "phase"))
    for labels, rank in ranks.items():
        for phase, seconds in rank.engine_metrics.phase_seconds.items():
            phases.add_metric((*labels, phase), seconds)
    yield phases


def _request_families(by_labels: dict[tuple[str, str, str], EngineMetrics]) -> Iterator[Metric]:
    for name, (meaning, count) in _REQUEST_COUNTERS.items():
        counter = CounterMetricFamily(name, meaning, labels=_LABELS)
        for labels, engine_metrics in by_labels.items():
            counter.add_metric(labels, count(engine_metrics))
        yield counter
    for name, (meaning, more_labels, series) in _SPLIT_COUNTERS.items():
        counter = CounterMetricFamily(name, meaning, labels=(*_LABELS, *more_labels))
        for labels, engine_metrics in by_labels.items():
            for more, value in series(engine_metrics):
                counter.add_metric((*labels, *more), value)
        yield counter
    for name, (meaning, pick) in _HISTOGRAMS.items():
        family = HistogramMetricFamily(name, meaning, labels=_LABELS)
        for labels, engine_metrics in by_labels.items():
            histogram = pick(engine_metrics)
            buckets = zip(
                [*(str(float(bound)) for bound in histogram.bounds), "+Inf"], accumulate(histogram.counts), strict=True
            )
            family.add_metric(labels, list(buckets), histogram.sum)
        yield family

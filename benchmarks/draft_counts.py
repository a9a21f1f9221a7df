"""How far drafts are accepted, from the counters of a server's /metrics."""

from collections import Counter
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

_DRAFTS = "vllm:spec_decode_num_drafts_total"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_per_pos_total"


@dataclass(frozen=True)
class DraftCounts:
    drafts: int  # steps of a sequence that verified a draft
    accepted_at_depth: list[int]  # of those, how many accepted a token at depth 1, 2 and so on

    @classmethod
    def between(cls, earlier: str, later: str) -> "DraftCounts":
        """From two readings of /metrics. Series by series, since those of a replica that has gone are gone too."""
        drafts = 0
        accepted = Counter[int]()
        for (name, labels), gain in (_read(later) - _read(earlier)).items():
            if name == _DRAFTS:
                drafts += gain
            else:
                accepted[int(dict(labels)["position"])] += gain
        depths = max(accepted, default=0) + 1 if drafts else 0
        return cls(drafts, [accepted[position] for position in range(depths)])


def _read(page: str) -> Counter[tuple[str, frozenset[tuple[str, str]]]]:
    samples = (sample for family in text_string_to_metric_families(page) for sample in family.samples)
    wanted = (sample for sample in samples if sample.name in (_DRAFTS, _ACCEPTED))
    return Counter({(sample.name, frozenset(sample.labels.items())): int(sample.value) for sample in wanted})

"""The sums that the API and offline generation make of logprobs."""

from collections.abc import Iterable
from typing import Any

from ...workers.core.outputs import TokenLogprobs

_LEAST_LOGPROB = -9999.0


def finite_logprob(logprob: float) -> float:
    """JSON has neither -inf nor NaN."""
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def add_logprobs(total: float, logprobs: Iterable[TokenLogprobs]) -> float:
    """One at a time, unlike `sum`, so that the bits do not depend on how a reply was split into chunks."""
    for scores in logprobs:
        total += finite_logprob(scores.logprob)
    return total


def loss_of(logprobs: Iterable[TokenLogprobs]) -> dict[str, Any]:
    """The cross-entropy of a prompt in nats, from its second token on."""
    losses = [-finite_logprob(scores.logprob) for scores in logprobs]
    total = sum(losses, 0.0)
    return {"total": total, "mean": total / len(losses) if losses else None, "per_token": losses}

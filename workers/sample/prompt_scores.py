"""Reports a prompt's logprobs, hidden states and logits, from the states of its prefill."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...kernels.interface import Ops
from ..batch.async_output import AsyncOutput, bits, floats
from ..batch.input_batch import Rows
from ..batch.packed_inputs import upload
from ..batch.request_states import RequestStates
from ..core.outputs import STATE_UNIT, PromptScores
from ..core.scheduler_output import ModelRunnerOutput, PromptScoreSpec, SchedulerOutput
from .logprobs import logprob_table, read_logprobs


class PromptScorer:
    """It makes logits for `rows_at_once` rows at a time, so a long prompt needs no more memory than a step may."""

    def __init__(
        self, ops: Ops, logits_of: Callable[[Tensor], Tensor], req_states: RequestStates, rows_at_once: int
    ) -> None:
        self._ops = ops
        self._logits_of = logits_of
        self._req_states = req_states
        self._rows_at_once = rows_at_once

    def score(
        self, plan: SchedulerOutput, row_starts: np.ndarray, rows: Rows, states: Tensor, report: AsyncOutput
    ) -> None:
        for reading in plan.prompt_score_specs:
            start = int(row_starts[reading.segment])
            first = start + reading.first
            last = start + plan.scheduled_reqs[reading.segment].num_new_tokens - 1
            if reading.state_sum and reading.rows:
                units = (states[first : first + reading.rows].float() / STATE_UNIT).round().long().sum(0)
                report.add(units.view(torch.int32), partial(_read_sum, reading))
            for at in range(first, first + reading.rows, self._rows_at_once) if reading.top is not None else ():
                own = slice(at, min(at + self._rows_at_once, first + reading.rows))
                following = self._req_states.tokens[rows.req_indices[own], rows.positions[own] + 1]
                table = logprob_table(self._ops, self._logits_of(states[own]), following)
                report.add(table, partial(_read_logprobs, reading))
            if reading.hidden_state:
                report.add(bits(states[last]), partial(_read_vector, reading, "hidden_state"))
            if reading.logits is not None:
                [logits] = self._logits_of(states[last : last + 1])
                listed = logits[upload(np.array(reading.logits), states.device)] if reading.logits else logits
                report.add(bits(listed), partial(_read_vector, reading, "logits"))


def _read_logprobs(reading: PromptScoreSpec, table: np.ndarray, result: ModelRunnerOutput) -> None:
    scores = result.scores.setdefault(reading.segment, PromptScores())
    scores.logprobs += [read_logprobs(row, reading.top or 0) for row in table]


def _read_sum(reading: PromptScoreSpec, words: np.ndarray, result: ModelRunnerOutput) -> None:
    result.scores.setdefault(reading.segment, PromptScores()).state_sum = words.copy().view(np.int64).tolist()


def _read_vector(reading: PromptScoreSpec, name: str, words: np.ndarray, result: ModelRunnerOutput) -> None:
    setattr(result.scores.setdefault(reading.segment, PromptScores()), name, floats(words))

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
        self, scheduled: SchedulerOutput, row_starts: np.ndarray, rows: Rows, states: Tensor, output: AsyncOutput
    ) -> None:
        for spec in scheduled.prompt_score_specs:
            start = int(row_starts[spec.segment])
            first = start + spec.first
            last = start + scheduled.scheduled_reqs[spec.segment].num_new_tokens - 1
            if spec.state_sum and spec.rows:
                units = (states[first : first + spec.rows].float() / STATE_UNIT).round().long().sum(0)
                output.add(units.view(torch.int32), partial(_read_sum, spec))
            for at in range(first, first + spec.rows, self._rows_at_once) if spec.top is not None else ():
                part = slice(at, min(at + self._rows_at_once, first + spec.rows))
                following = self._req_states.tokens[rows.req_indices[part], rows.positions[part] + 1]
                table = logprob_table(self._ops, self._logits_of(states[part]), following)
                output.add(table, partial(_read_logprobs, spec))
            if spec.hidden_state:
                output.add(bits(states[last]), partial(_read_vector, spec, "hidden_state"))
            if spec.logits is not None:
                [logits] = self._logits_of(states[last : last + 1])
                listed = logits[upload(np.array(spec.logits), states.device)] if spec.logits else logits
                output.add(bits(listed), partial(_read_vector, spec, "logits"))


def _read_logprobs(spec: PromptScoreSpec, table: np.ndarray, result: ModelRunnerOutput) -> None:
    scores = result.scores.setdefault(spec.segment, PromptScores())
    scores.logprobs += [read_logprobs(row, spec.top or 0) for row in table]


def _read_sum(spec: PromptScoreSpec, words: np.ndarray, result: ModelRunnerOutput) -> None:
    result.scores.setdefault(spec.segment, PromptScores()).state_sum = words.copy().view(np.int64).tolist()


def _read_vector(spec: PromptScoreSpec, name: str, words: np.ndarray, result: ModelRunnerOutput) -> None:
    setattr(result.scores.setdefault(spec.segment, PromptScores()), name, floats(words))

"""Writes what was scheduled as the `SchedulerOutput` that every rank runs."""

from collections.abc import Callable

from ..core.request import Adapter, Scoring
from ..core.scheduler_output import (
    DraftPlan,
    KVTransfers,
    NewRequestData,
    PromptScoreSpec,
    ScheduledRequest,
    SchedulerOutput,
)
from .encoder_cache import EncoderCacheManager
from .kv_cache_manager import KVCacheManager
from .sequence import ScheduledSequence, Sequence


class SchedulerOutputBuilder:
    def __init__(
        self, kv_cache_manager: KVCacheManager, encoder_cache: EncoderCacheManager | None, clock: Callable[[], float]
    ) -> None:
        self._kv_cache_manager = kv_cache_manager
        self._encoder_cache = encoder_cache
        self._clock = clock

    def build(
        self,
        new_reqs: list[NewRequestData],
        scheduled: list[ScheduledSequence],
        drafts: list[DraftPlan],
        transfers: KVTransfers,
        adapter_to_read: Adapter | None,
    ) -> SchedulerOutput:
        """Also counts the scheduled tokens as in flight."""
        output = SchedulerOutput(new_reqs, [], transfers=transfers, adapter_to_read=adapter_to_read)
        now = self._clock()
        window_manager = self._kv_cache_manager.window_manager
        state_manager = self._kv_cache_manager.state_manager
        if state_manager:
            output.state_copies.extend(state_manager.take_copies())
        for index, (entry, draft) in enumerate(zip(scheduled, drafts, strict=True)):
            sequence = entry.sequence
            request = sequence.request
            num_new_tokens = entry.num_new_tokens
            in_flight = sequence.in_flight
            start = sequence.num_computed_tokens + in_flight.num_scheduled + in_flight.max_accepted  # at most
            if draft.slots:  # drafts take what blocks are free, and never preempt
                num_slots = self._kv_cache_manager.reserve(sequence, num_new_tokens + draft.slots)
                draft = draft.within(num_slots - num_new_tokens)
            output.scheduled_reqs.append(
                ScheduledRequest(sequence.req_index, start, num_new_tokens, entry.should_sample, draft)
            )
            if sequence.kv.num_device_blocks < len(sequence.kv.blocks):
                output.new_blocks.extend(_take_new_blocks(sequence))
            if window_manager:
                window_manager.schedule(sequence, start + num_new_tokens + draft.rows, output)
            if state_manager:
                state_manager.schedule(sequence, start + num_new_tokens + draft.depth, output)
            if request.scoring and not sequence.has_output:
                output.prompt_score_specs.append(_take_prompt_scores(index, entry, start, request.scoring))
            if request.images and self._encoder_cache and start < len(request.prompt) - 1:
                image_slice = self._encoder_cache.image_slice(index, sequence, start, start + num_new_tokens)
                output.image_slices.append(image_slice)
            if sequence.grammar_matcher and entry.should_sample and sequence.is_constrained:
                output.grammar_matchers[index] = sequence.grammar_matcher

            if sequence.timings.admitted_at is None:
                sequence.timings.admitted_at = now
            in_flight.num_scheduled += num_new_tokens
            in_flight.max_accepted += draft.depth
            if entry.should_sample:
                in_flight.num_placeholders += 1
        return output


def _take_new_blocks(sequence: Sequence) -> list[tuple[int, int, int]]:
    kv = sequence.kv
    places = range(kv.num_device_blocks, len(kv.blocks))
    kv.num_device_blocks = len(kv.blocks)
    return [(sequence.req_index, place, kv.blocks[place]) for place in places]


def _take_prompt_scores(index: int, entry: ScheduledSequence, start: int, scoring: Scoring) -> PromptScoreSpec:
    """After a preemption, tokens that were scored are computed again, and are not scored twice."""
    sequence = entry.sequence
    first = sequence.num_scored_tokens - start
    num_tokens = max(0, min(entry.num_new_tokens - first, sequence.num_unscored_tokens))
    sequence.num_scored_tokens += num_tokens
    return PromptScoreSpec(
        index,
        first,
        num_tokens,
        top=scoring.logprobs,
        hidden_state=scoring.hidden_state and entry.should_sample,
        logits=scoring.logits if entry.should_sample else None,
        state_sum=scoring.state_sum,
    )

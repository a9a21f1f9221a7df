"""Takes a step's sampled tokens into their sequences, and makes the requests' outputs."""

import logging
from collections.abc import Callable

from ..core.metrics import EngineMetrics
from ..core.outputs import Finish, RequestUpdate
from ..core.scheduler_output import NO_DRAFTS, DraftPlan, ModelRunnerOutput, SampledTokens, SchedulerOutput
from ..structured_output.grammar_state import GrammarError
from .commit import commit_token
from .kv_cache_manager import KVCacheManager
from .request_queues import RequestQueues
from .request_table import RequestTable
from .sequence import ScheduledSequence, Sequence, SequenceStatus

logger = logging.getLogger(__name__)


class Committer:
    def __init__(
        self,
        requests: RequestTable,
        queues: RequestQueues,
        kv_cache_manager: KVCacheManager,
        engine_metrics: EngineMetrics,
        token_bytes: list[bytes],
        clock: Callable[[], float],
    ) -> None:
        self._requests = requests
        self._queues = queues
        self._kv_cache_manager = kv_cache_manager
        self._engine_metrics = engine_metrics
        self._token_bytes = token_bytes
        self._clock = clock

    def commit_step(
        self, scheduled: list[ScheduledSequence], scheduler_output: SchedulerOutput, runner_output: ModelRunnerOutput
    ) -> list[RequestUpdate]:
        now = self._clock()
        # First, so that KV which was made without its adapter is never cached.
        outputs = self._fail_users_of(runner_output.lost_adapters)
        self._kv_cache_manager.on_step_done()
        for index, scores in runner_output.scores.items():
            if scores_so_far := scheduled[index].sequence.scores:
                scores_so_far.merge(scores)

        all_sampled = iter(runner_output.accepted)
        finished = SequenceStatus.FINISHED
        for entry, scheduled_req in zip(scheduled, scheduler_output.scheduled_reqs, strict=True):
            sequence = entry.sequence
            sampled = next(all_sampled) if entry.should_sample else None
            if sequence.status is finished:  # while this step was in flight
                continue
            in_flight = sequence.in_flight
            in_flight.num_scheduled -= entry.num_new_tokens
            in_flight.max_accepted -= scheduled_req.draft.depth
            if sampled is None:
                self._advance(entry)
                continue
            in_flight.num_placeholders -= 1
            if sequence.timings.first_token_at is None:
                self._record_first_token(sequence, now)
            if sequence.request.beams:
                self._advance(entry)
                outputs += self._advance_beam_search(sequence, sampled)
                continue
            output = self._append_tokens(sequence, sampled, scheduled_req.draft, now)
            if not (output.finish and output.finish.reason == "error"):  # or its KV could not be trusted
                sequence.num_computed_tokens = len(sequence.tokens) - 1
                self._kv_cache_manager.cache_and_trim(sequence)
            if output.finish:
                self._requests.finish(sequence, output.finish.reason)
            if not sequence.is_internal:
                outputs.append(output)
        return outputs

    def commit_remote_token(self, sequence: Sequence, remote: RequestUpdate) -> RequestUpdate:
        """The first token and the prompt's scores, from a prefill replica."""
        now = self._clock()
        sequence.scores = remote.scores
        sequence.num_scored_tokens = len(sequence.request.prompt) - 1
        sequence.num_cached_tokens = remote.cached_tokens
        sequence.metrics.disaggregated = True
        self._record_first_token(sequence, now)
        output = self._append_tokens(sequence, SampledTokens(remote.tokens, logprobs=remote.logprobs), NO_DRAFTS, now)
        if output.finish:
            self._requests.finish(sequence, output.finish.reason)
        return output

    def _fail_users_of(self, lost_adapters: dict[bytes, str]) -> list[RequestUpdate]:
        outputs = []
        for digest, message in lost_adapters.items():
            users = [
                sequence
                for sequence in self._requests.sequences.values()
                if sequence.request.adapter and sequence.request.adapter.digest == digest
            ]
            outputs += self._requests.fail(users, message)
        return outputs

    def _advance(self, entry: ScheduledSequence) -> None:
        """Past tokens that got their KV, with no new token to append."""
        entry.sequence.num_computed_tokens += entry.num_new_tokens
        self._kv_cache_manager.cache_and_trim(entry.sequence)

    def _record_first_token(self, sequence: Sequence, now: float) -> None:
        sequence.timings.first_token_at = now
        num_prompt_tokens = len(sequence.request.prompt)
        if sequence.is_internal or len(sequence.tokens) > num_prompt_tokens:  # a later beam, or a resumed request
            return
        seconds = now - sequence.timings.arrived_at
        self._engine_metrics.count_start(num_prompt_tokens, sequence.num_cached_tokens or 0, seconds)

    def _append_tokens(self, sequence: Sequence, sampled: SampledTokens, draft: DraftPlan, now: float) -> RequestUpdate:
        """One at a time, until one of them finishes the request."""
        scores = None if sequence.metrics.steps else sequence.scores
        output = RequestUpdate(sequence.request.id, [], [], sequence.num_cached_tokens or 0, None, scores)
        failure = "the model's logits were not finite" if sampled.failed else ""
        try:
            for token in sampled.tokens:
                output.finish = commit_token(sequence, token, self._token_bytes)
                output.tokens.append(token)
                if output.finish:
                    break
        except GrammarError as error:
            failure = str(error)
        except Exception:
            logger.exception("request %s failed", output.id)
            failure = "an internal error ended the request"
        if failure and not output.finish:
            output.finish = Finish("error", sequence.metrics, message=failure)
        if sampled.logprobs:
            output.logprobs += sampled.logprobs[: len(output.tokens)]
        sequence.remote_kv.drafts = None

        timings = sequence.timings
        if timings.last_token_at is not None:
            self._engine_metrics.inter_token_latency.add(now - timings.last_token_at)
        timings.last_token_at = now
        sequence.metrics.steps += 1
        if not sequence.is_internal:
            self._engine_metrics.generation_tokens += len(output.tokens)
        if draft.rows or sequence.request.reports_sources:
            self._record_sources(sequence, sampled, draft, output)
        return output

    def _record_sources(
        self, sequence: Sequence, sampled: SampledTokens, draft: DraftPlan, output: RequestUpdate
    ) -> None:
        sources = sampled.sources(draft.host_drafts) if draft.rows else []
        committed_nodes = sampled.nodes[: len(output.tokens)]
        if draft.rows:
            sequence.count_drafts(sources, committed_nodes)
            self._engine_metrics.count_drafts(sources, committed_nodes)
        if sequence.request.reports_sources:
            labels = [sources[node].label for node in committed_nodes]
            output.sources = [*labels, "target"][: len(output.tokens)]

    def _advance_beam_search(self, beam: Sequence, sampled: SampledTokens) -> list[RequestUpdate]:
        search = self._requests.beam_searches[beam.request.parent_id]
        search.add_candidates(beam, sampled)
        if not search.has_all_candidates:
            return []
        parents = search.beams
        self._queues.branch(parents, search.choose())
        if search.beams:
            return []
        outputs = [search.output_for(receiver) for receiver in search.receivers]
        for output in outputs:
            self._engine_metrics.generation_tokens += len(output.tokens)
            reason = output.finish.reason if output.finish else "error"
            self._requests.finish(self._requests.sequences[output.id], reason)
        return outputs

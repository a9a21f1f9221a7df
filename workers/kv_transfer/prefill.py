"""The prefill side: has a prompt, its first token and its first drafts computed, and sends them as they come."""

import logging
from dataclasses import dataclass, replace

from ..core.draft_tree import NO_DRAFT, DraftTree
from ..core.outputs import RequestUpdate
from ..core.request import Request
from ..core.scheduler_output import NO_DRAFTS, DrafterPlan, DraftPlan, KVExport, ModelRunnerOutput
from ..scheduler.kv_events import Admit, FreeRequest, HoldBlocks, KVEvent
from ..scheduler.sequence import ScheduledSequence, Sequence, SequenceStatus
from ..spec_decode.drafter_context import first_key_position, max_draft_depth
from ..spec_decode.proposer_spec import ProposerSpec
from .connector import SchedulerView
from .messages import Cancel, FirstToken, KVRequest, Message, PeerInfo, Reserve, Route, TransferDone
from .paired import Handoff, PairedConnector
from .worker import KVConnectorWorker

logger = logging.getLogger(__name__)

_NUM_FIRST_DRAFTS = 4


@dataclass(kw_only=True)
class _OutgoingHandoff(Handoff):
    uses_drafter: bool
    next_block: int | None = None  # to send; unknown until the decode side has asked
    num_computed_tokens: int = 0  # the most so far, to tell progress by
    num_preemptions: int | None = None  # when its first token came
    drafts: DraftTree = NO_DRAFT


class PrefillConnector(PairedConnector[_OutgoingHandoff]):
    def __init__(
        self, scheduler: SchedulerView, worker: KVConnectorWorker, block_size: int, proposer_spec: ProposerSpec | None
    ) -> None:
        """`proposer_spec` is the model drafter's, if there is one."""
        super().__init__(scheduler, worker, block_size)
        self._proposer_spec = proposer_spec

    def add(self, request: Request, waited: float, route: Route | None) -> list[KVEvent]:
        """It starts at once, while the decode side finds room."""
        if route and request.id not in self._handoffs and (handoff := self._open(request, route)):
            self._send(handoff, Reserve(request.id))
        return self._take_events()

    def plan_drafts(self, scheduled: list[ScheduledSequence]) -> list[DraftPlan]:
        drafts = [NO_DRAFTS] * len(scheduled)
        if self._proposer_spec is None:
            return drafts
        token_budget = self._proposer_spec.max_num_tokens + len(scheduled)
        for index, entry in enumerate(scheduled):
            handoff = self._handoffs.get(entry.sequence.request.id)
            if not (handoff and handoff.uses_drafter):
                continue
            if drafter_plan := _plan_drafter(self._proposer_spec, entry.sequence, token_budget):
                drafts[index] = DraftPlan(model=drafter_plan)
                token_budget -= drafter_plan.tokens
        return drafts

    def on_step_done(
        self, scheduled: list[ScheduledSequence], runner_output: ModelRunnerOutput, outputs: list[RequestUpdate]
    ) -> list[KVEvent]:
        for output in outputs:
            if output.tokens:
                self._send(self._handoffs[output.id], FirstToken(output))
                if output.finish:  # it ends there on the other side too
                    self._close(output.id)
        for index, entry in enumerate(scheduled):
            sequence = entry.sequence
            handoff = self._handoffs.get(sequence.request.id)
            if handoff is None or sequence.is_finished or not sequence.metrics.steps:
                continue
            if handoff.num_preemptions is None:
                handoff.num_preemptions = sequence.metrics.preemptions
            handoff.drafts = runner_output.chains.get(index, NO_DRAFT)
            # A drafter needs one more step, to read the first token.
            if sequence.num_pending_tokens <= (0 if handoff.uses_drafter else 1):
                self._events.append(HoldBlocks(sequence.request.id))
        return self._take_events()

    def _on_message(self, message: Message) -> None:
        match message:
            case Cancel():
                self._close(message.id)
                self._transfers.closed.append(message.id)  # chunks may be queued though the hand-off is closed
            case KVRequest():
                if handoff := self._handoffs.get(message.id) or self._open(message.request, message.route):
                    handoff.next_block = message.num_cached_blocks
                    handoff.record_progress()

    def _advance(self, handoff: _OutgoingHandoff) -> None:
        request = handoff.request
        sequence = self._scheduler.get_sequence(request.id)
        if sequence is None:  # its grammar is compiling, or it has failed
            if handoff.is_overdue or not self._scheduler.has_request(request.id):
                self._give_up(handoff)
            return
        if sequence.num_computed_tokens > handoff.num_computed_tokens:
            handoff.num_computed_tokens = sequence.num_computed_tokens
            handoff.record_progress()
        preempted_since_first_token = handoff.num_preemptions not in (None, sequence.metrics.preemptions)
        if preempted_since_first_token or handoff.is_overdue:
            self._give_up(handoff)
        elif handoff.next_block is not None and request.stopping.max_tokens > 1:
            self._export(handoff, sequence, handoff.next_block)

    def _export(self, handoff: _OutgoingHandoff, sequence: Sequence, first_block: int) -> None:
        """As many of its final blocks as may be on their way to the partner."""
        request = handoff.request
        partner = handoff.route.partner
        num_final_blocks = self._num_final_blocks(handoff, sequence)
        end_block = min(num_final_blocks, first_block + self._num_sendable_blocks(partner))
        for start in range(first_block, end_block, self._worker.blocks_per_chunk):
            blocks = sequence.kv.blocks[start : min(start + self._worker.blocks_per_chunk, end_block)]
            is_last = (start + len(blocks)) * self._block_size >= len(request.prompt)
            state_slot = sequence.kv.state.slot if is_last else None
            export = KVExport(
                request.id, start, blocks, partner.addresses, partner.heads, state_slot, partner.memory_domains
            )
            self._transfers.exports.append(export)
            handoff.record_progress()
        handoff.next_block = max(first_block, end_block)
        if sequence.status is SequenceStatus.SENDING_KV and handoff.next_block >= num_final_blocks:
            num_drafter_tokens = min(sequence.kv.num_drafter_tokens, len(request.prompt)) if handoff.uses_drafter else 0
            self._send(handoff, TransferDone(request.id, num_drafter_tokens, handoff.drafts))
            self._close(request.id)  # the next step copies the blocks out before it writes to any

    def _num_final_blocks(self, handoff: _OutgoingHandoff, sequence: Sequence) -> int:
        """The whole blocks that the target and the drafter have filled, and after the prefill all of the prompt's."""
        num_prompt_tokens = len(handoff.request.prompt)
        if sequence.status is SequenceStatus.SENDING_KV:
            return -(-num_prompt_tokens // self._block_size)
        num_tokens = min(sequence.num_computed_tokens, num_prompt_tokens - 1)
        if handoff.uses_drafter:
            num_tokens = min(num_tokens, sequence.kv.num_drafter_tokens)
        return num_tokens // self._block_size

    def _num_sendable_blocks(self, partner: PeerInfo) -> int:
        planned = [export for export in self._transfers.exports if export.addresses == partner.addresses]
        return self._worker.num_sendable_blocks(partner) - sum(len(export.blocks) for export in planned)

    def _open(self, request: Request, route: Route) -> _OutgoingHandoff | None:
        spec = self._proposer_spec
        uses_drafter = spec is not None and request.max_drafts != 0 and len(request.prompt) < spec.max_length
        handoff = _OutgoingHandoff(request=request, route=route, uses_drafter=uses_drafter)
        if not self._worker.peer_info.can_share(route.partner, len(request.prompt)):
            logger.warning("refused to prefill request %s: other weights or settings, or too long", request.id)
            self._send(handoff, Cancel(request.id))
            return None
        self._handoffs[request.id] = handoff
        # Siblings, the deadline and the predicted output are the decode side's concern.
        self._events.append(Admit(replace(request, parent_id="", timeout=None, prediction=())))
        return handoff

    def _give_up(self, handoff: _OutgoingHandoff) -> None:
        request_id = handoff.request.id
        self._close(request_id)
        self._send(handoff, Cancel(request_id))
        self._transfers.closed.append(request_id)

    def _close(self, request_id: str) -> None:
        if self._handoffs.pop(request_id, None):
            self._events.append(FreeRequest(request_id))


def _plan_drafter(spec: ProposerSpec, sequence: Sequence, token_budget: int) -> DrafterPlan | None:
    """The drafter reads each chunk in the step after the target has, and then grows a chain from the first token."""
    first_key = first_key_position(spec, sequence)
    start = max(sequence.kv.num_drafter_tokens, first_key)
    depth = min(_NUM_FIRST_DRAFTS, max_draft_depth(spec, sequence)) if sequence.has_output else 0
    if depth > 0 and sequence.length - start <= token_budget:
        return DrafterPlan(start, sequence.length - start, first_key, depth)
    num_tokens = min(sequence.num_computed_tokens + sequence.in_flight.num_scheduled - start, token_budget)
    return DrafterPlan(start, num_tokens, first_key) if num_tokens > 0 else None

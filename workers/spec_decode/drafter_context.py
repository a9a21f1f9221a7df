"""Where a device proposer stands in a sequence: what it has yet to read, and how deep it may draft."""

from ..scheduler.sequence import Sequence
from .proposer_spec import ProposerSpec


def max_draft_depth(spec: ProposerSpec, sequence: Sequence) -> int:
    """A sequence that is still in prefill has no hidden state to draft from, and its first token must not wait."""
    if sequence.num_pending_tokens > 1:
        return 0
    if sequence.length < first_key_position(spec, sequence) + max(1, spec.num_state_readers):
        return 0
    positions_left = spec.max_length - sequence.length - sequence.in_flight.max_accepted + 1
    return min(spec.max_depth, sequence.min_tokens_left - 1, positions_left)


def first_key_position(spec: ProposerSpec, sequence: Sequence) -> int:
    """A head pairs each token with the state before it, so the first token that has a state has no KV."""
    if not spec.num_state_readers:
        return sequence.kv.first_block * spec.block_size
    return max(sequence.kv.first_block, sequence.kv.first_state_block) * spec.block_size + 1


def num_unread_tokens(spec: ProposerSpec, sequence: Sequence) -> int:
    if not spec.reads_context:
        return 1
    start = max(sequence.kv.num_drafter_tokens, first_key_position(spec, sequence))
    return max(1, sequence.length - start)


def num_catch_up_tokens(spec: ProposerSpec, sequence: Sequence) -> int | None:
    """How many of the newest tokens surely hold all that is unread, or None if it cannot read so many.

    If the step in flight accepts fewer drafts than it might, some are read again, which does no harm.
    """
    num_tokens = num_unread_tokens(spec, sequence)
    if spec.reads_context:
        num_tokens += sequence.in_flight.max_accepted
    if sequence.length - num_tokens < first_key_position(spec, sequence):
        return None
    return num_tokens

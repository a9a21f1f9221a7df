"""What the model drafter can do for a sequence, whatever it costs."""

from dataclasses import dataclass

from ..scheduler.sequence import Sequence


@dataclass(frozen=True)
class ProposerSpec:
    state_readers: int  # how many of its modules read hidden states; each has its first KV one position later
    max_length: int
    block_size: int
    rows: int  # of one pass
    reads: bool = True  # all the text, and not just its last token

    def depth(self, sequence: Sequence) -> int:
        """A sequence that is still in prefill has no hidden state to draft from, and its first token must not wait."""
        if sequence.num_pending_tokens > 1 or sequence.length < self.first_key(sequence) + max(1, self.state_readers):
            return 0
        return min(
            sequence.min_tokens_left - 1, self.max_length - sequence.length - sequence.in_flight.max_accepted + 1
        )

    def first_key(self, sequence: Sequence) -> int:
        """A head pairs each token with the state before it, so the first token that has a state has no KV."""
        if not self.state_readers:
            return sequence.kv.first_block * self.block_size
        return max(sequence.kv.first_block, sequence.kv.first_state_block) * self.block_size + 1

    def unread(self, sequence: Sequence) -> int:
        return (
            max(1, sequence.length - max(sequence.kv.num_drafter_tokens, self.first_key(sequence))) if self.reads else 1
        )

    def to_newest(self, sequence: Sequence) -> int | None:
        """How many of the newest tokens surely hold all that is unread, or None if it cannot read so many.

        If the step in flight accepts fewer drafts than it might, some are read again, which does no harm.
        """
        tokens = self.unread(sequence) + sequence.in_flight.max_accepted * self.reads
        return tokens if sequence.length - tokens >= self.first_key(sequence) else None

"""Works out how one call's replies are to be spelt."""

from ...workers.checkpoint.vocabulary import Vocabulary
from ...workers.core.params import SamplingParams
from ...workers.core.request import Spelling


def spelling_for(params: SamplingParams, vocabulary: Vocabulary, new_turn: bool) -> Spelling:
    """A new turn of a chat is a text of its own. Any other reply goes on from its prompt, and keeps its first space."""
    special_tokens = vocabulary.special_tokens
    if params.skip_special_tokens:
        stops = b"\0".join(stop.encode() for stop in params.stop_strings)
        special_tokens = {token: text for token, text in special_tokens.items() if text in stops} if stops else {}
    return Spelling(
        special_tokens=special_tokens,
        shows_special_tokens=not params.skip_special_tokens,
        strips_first_space=new_turn and vocabulary.strips_first_space,
    )

"""The one place where a token joins a reply, and so the one place that knows EOS, stops and limits."""

from ..core.outputs import Finish
from .sequence import Sequence


def commit_token(sequence: Sequence, token: int, token_bytes: list[bytes]) -> Finish | None:
    """Raises `GuideError` if the request's grammar has failed."""
    request = sequence.request
    stopping = sequence.request.stopping
    if sequence.grammar_matcher:
        sequence.grammar_matcher.advance(token)
    sequence.tokens.append(token)
    if token in stopping.token_ids:
        return Finish("stop", sequence.metrics, stop=token)
    reply_length = len(sequence.tokens) - len(request.prompt)
    if stopping.strings and reply_length > stopping.min_tokens:
        text = sequence.recent_text + request.spelling.spell(token, token_bytes, is_first=reply_length == 1)
        stops = sequence.stops
        if matches := [(text.find(stop), stop) for stop in stops if stop in text]:
            return Finish("stop", sequence.metrics, stop=min(matches)[1].decode())
        sequence.recent_text = text[-max(map(len, stops)) :]
    return None if sequence.tokens_left else Finish("length", sequence.metrics)

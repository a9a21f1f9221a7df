"""The one place where a token joins an output, and so the one place that knows EOS, stops and limits."""

from ..core.outputs import Finish
from .sequence import Sequence


def commit_token(sequence: Sequence, token: int, token_bytes: list[bytes]) -> Finish | None:
    """Raises `GrammarError` if the request's grammar has failed."""
    request = sequence.request
    stopping = request.stopping
    if sequence.grammar_matcher:
        sequence.grammar_matcher.advance(token)
    sequence.tokens.append(token)
    if token in stopping.token_ids:
        return Finish("stop", sequence.metrics, stop=token)
    num_output_tokens = len(sequence.tokens) - len(request.prompt)
    if stopping.strings and num_output_tokens > stopping.min_tokens:
        text = sequence.recent_text + request.spelling.spell(token, token_bytes, is_first=num_output_tokens == 1)
        if matches := [(text.find(stop), stop) for stop in sequence.stop_strings if stop in text]:
            _, earliest = min(matches)
            return Finish("stop", sequence.metrics, stop=earliest.decode())
        longest = max(map(len, sequence.stop_strings))
        sequence.recent_text = text[-longest:]
    if num_output_tokens == stopping.max_tokens:
        return Finish("length", sequence.metrics)
    return None

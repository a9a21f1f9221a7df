"""The one place where a token joins a reply, and so the one place that knows EOS, stops and limits."""

from ..outputs import Finish
from .sequence import Sequence


def commit_token(sequence: Sequence, token: int, token_bytes: list[bytes]) -> Finish | None:
    stopping = sequence.request.stopping
    sequence.tokens.append(token)
    if token in stopping.token_ids:
        return Finish("stop", sequence.metrics, stop=token)
    if stopping.strings:
        text = sequence.recent_text + token_bytes[token]
        stops = [stop.encode() for stop in stopping.strings]
        if matches := [(text.find(stop), stop) for stop in stops if stop in text]:
            return Finish("stop", sequence.metrics, stop=min(matches)[1].decode())
        sequence.recent_text = text[-max(map(len, stops)) :]
    return None if sequence.tokens_left else Finish("length", sequence.metrics)

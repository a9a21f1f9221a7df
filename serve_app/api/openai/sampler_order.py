"""llama.cpp's `samplers`, which its clients send with every request."""

from ....workers.core.errors import InvalidRequest

_USUAL_ORDER = {"k": "top_k", "p": "top_p", "m": "min_p", "t": "temperature"}  # by the letter that also names each


def check_sampler_order(samplers: str | list[str]) -> None:
    """The other samplers may stand anywhere, since a request that turns one of them on is refused."""
    names = [_USUAL_ORDER.get(letter) for letter in samplers] if isinstance(samplers, str) else samplers
    usual = list(_USUAL_ORDER.values())
    if samplers and [name for name in names if name in usual] != usual:
        raise InvalidRequest("samplers", f"cannot leave out or reorder {', '.join(usual)} on this server")

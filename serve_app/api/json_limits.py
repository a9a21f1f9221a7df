"""Bounds the cost of parsing a body, from its punctuation alone: a parsed value takes many times its bytes."""

import numpy as np

from .errors import ApiError

MAX_DEPTH = 128
MAX_CONTAINERS = 1 << 18
MAX_KEYS = 1 << 19
MAX_VALUES = 1 << 22

_OTHER_BYTES = bytes(set(range(256)) - set(b'"[]{}:,'))
_AS_LISTS = bytes.maketrans(b"{}", b"[]")


def check_json_size(body: bytes) -> None:
    """Whether it is valid JSON is for the parser to say."""
    if b"\0" in body:  # the parser would take it for UTF-16 or UTF-32
        raise ApiError(400, "the body is not valid JSON in UTF-8")
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_AS_LISTS, _OTHER_BYTES)
    if len(marks) <= MAX_DEPTH:
        return
    codes = np.frombuffer(marks, np.uint8)
    outside = codes[~np.logical_xor.accumulate(codes == ord('"'))].tobytes()
    _require_at_most(MAX_CONTAINERS, max(outside.count(b"["), outside.count(b"]")), "lists and objects")
    _require_at_most(MAX_KEYS, outside.count(b":"), "keys")
    _require_at_most(MAX_VALUES, outside.count(b",") + 1, "values")
    opens = np.frombuffer(outside.translate(None, b'":,'), np.uint8) == ord("[")
    _require_at_most(MAX_DEPTH, np.where(opens, 1, -1).cumsum().max(initial=0), "levels of nesting")


def _require_at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise ApiError(400, f"the body may have {limit} {what}")

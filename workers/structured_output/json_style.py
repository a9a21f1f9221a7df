"""How a JSON text has been laid out so far, and so how it is likely to go on. It only ever affects drafts."""

from typing import NamedTuple

_CLOSERS = {b"{": b"}", b"[": b"]"}
_USUAL_INDENT = b"  "
_MAX_DEPTH = 64


class JsonStyle(NamedTuple):
    place: str = "start"  # "key", "string" or "scalar" inside one; else what came last; "other" if this is no JSON
    brackets: bytes = b""  # those that are open
    gap: bytes = b""  # the white space just read
    length: int = 0  # of the string or scalar so far
    escaped: bool = False
    indent: bytes | None = None  # of one level; empty if all is on one line
    space: bytes = b" "  # after a colon

    def read(self, text: bytes) -> "JsonStyle":
        place, brackets, gap, length, escaped, indent, space = self
        for index in range(len(text) if place != "other" else 0):
            byte = text[index : index + 1]
            if place in ("key", "string"):
                if byte == b'"' and not escaped:
                    place = "after key" if place == "key" else "after value"
                length = length + 1
                escaped = byte == b"\\" and not escaped
                continue
            if byte.isspace():
                gap = (gap + byte)[-_MAX_DEPTH:]
                continue
            if (not brackets and byte not in _CLOSERS) or len(brackets) > _MAX_DEPTH:
                return JsonStyle("other")
            if place == "opened" and indent is None:
                indent = gap[1:] if gap.startswith(b"\n") else b""
            elif place == "colon":
                space = gap[:1]
            if byte == b'"':
                place = "key" if brackets.endswith(b"{") and place != "colon" else "string"
                length = 0
            elif byte in _CLOSERS:
                place = "opened"
                brackets = brackets + byte
            elif byte in b"}]":
                place = "after value"
                brackets = brackets[:-1]
            elif byte in b",:":
                place = "comma" if byte == b"," else "colon"
            else:
                place, length = "scalar", length + 1 if place == "scalar" else 1
            gap = b""
        return JsonStyle(place, brackets, gap, length, escaped, indent, space)

    def continuations(self) -> list[bytes]:
        """Likeliest first. Each runs on a little, so that its first token is split off as it would be in a text."""
        depth = len(self.brackets)
        comma = b"," + (self._line(len(self.brackets)) or self.space) + b'"'
        closer = self._line(depth - 1) + _CLOSERS.get(self.brackets[-1:], b"")
        inner = self._line(depth + 1)
        values = [b'"a', b"1", b"{" + inner + b'"', b"[" + inner + b'"', b"true", b"false", b"null"]
        match self.place:
            case "start":
                texts = values[2:4]
            case "key" if self.length:
                texts = [b'":' + self.space + b'"']
            case "string" if self.length:
                texts = [b'"' + comma, b'"' + closer]
            case "after key":
                texts = [b":" + self.space + b'"']
            case "colon":
                texts = [self.space + value for value in values]
            case "opened" | "comma":
                lead = self._line(depth) or (self.space if self.place == "comma" else b"")
                texts = [lead + value for value in values]
            case "scalar" | "after value" if depth:
                texts = [comma, closer + b"," * (depth > 1), closer]
            case _:
                texts = []
        return [text[len(self.gap) :] if text.startswith(self.gap) else text.lstrip() for text in texts]

    def _line(self, depth: int) -> bytes:
        indent = _USUAL_INDENT if self.indent is None else self.indent
        return b"\n" + indent * depth if indent else b""

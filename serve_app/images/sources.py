"""Finds the images of a conversation, and reads those that come as data URLs."""

import binascii
from collections.abc import Mapping, Sequence
from typing import Any

from ...workers.core.errors import InvalidRequest

MAX_IMAGES = 64
MAX_IMAGE_BYTES = 48 << 20  # of all the images in a request

# What a URL's encoder escapes of base64. `unquote` would take a hundred bytes of memory for each.
_ESCAPES = {form % byte: bytes([byte]) for byte in b"+/= \r\n" for form in (b"%%%02X", b"%%%02x")}
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")


def refusal(number: int, problem: str) -> InvalidRequest:
    return InvalidRequest("messages", f"image {number} {problem}")


def image_urls(messages: Sequence[Any]) -> list[str]:
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    parts = [part for content in contents if isinstance(content, list | tuple) for part in content]
    given = [part.get("image_url") for part in parts if isinstance(part, Mapping) and part.get("type") == "image_url"]
    urls: list[Any] = [image.get("url") if isinstance(image, Mapping) else image for image in given]
    if len(urls) > MAX_IMAGES or not all(isinstance(url, str) for url in urls):
        raise InvalidRequest("messages", f"may have up to {MAX_IMAGES} images, each with a url")
    return urls


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(number: int, url: str) -> bytes:
    """The media type is not believed: the bytes tell the format."""
    head = url[: url.find(",") + 1]
    if not (is_data_url(head) and head.lower().endswith(";base64,")):
        raise refusal(number, "must be a URL of the form data:image/png;base64,...")
    try:
        letters = url[len(head) :].encode("ascii")
        for escape, letter in _ESCAPES.items() if b"%" in letters else ():
            letters = letters.replace(escape, letter)
        letters = letters.translate(_STANDARD_ALPHABET, b"= \t\r\n")
        if len(letters) * 3 // 4 <= MAX_IMAGE_BYTES:
            return binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True)
    except ValueError:
        raise refusal(number, "is not valid base64") from None
    raise refusal(number, f"is larger than {MAX_IMAGE_BYTES >> 20} MiB")

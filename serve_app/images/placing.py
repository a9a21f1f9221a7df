"""Spells images out in a prompt, where the chat template has left one placeholder for each."""

import hashlib
import threading
from collections.abc import Sequence

from ...workers.checkpoint.checkpoint import Checkpoint
from ...workers.core.errors import InvalidRequest
from ...workers.core.request import Image
from ..text.tokenizer import Tokenizer
from .sources import MAX_IMAGE_BYTES, refusal

_DECODING = threading.Semaphore(2)  # a large photo takes hundreds of megabytes


class ImagePlacer:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._context = checkpoint.max_model_len
        self._processor = None
        if checkpoint.vision:
            # It needs Pillow, and takes seconds to import.
            from ...workers.multimodal.vision_adapters import ImageProcessor

            self._processor = ImageProcessor(checkpoint)
            self._token = checkpoint.vision.image_token
            self._marker = self._processor.adapter.marker(self._token)

    @property
    def has_vision(self) -> bool:
        return self._processor is not None

    def require_vision(self, num_images: int) -> None:
        if num_images and not self.has_vision:
            raise InvalidRequest("messages", "have an image, and this model reads only text")

    def place(self, tokens: list[int], files: Sequence[bytes]) -> tuple[list[int], tuple[Image, ...]]:
        self.require_vision(len(files))
        if not (files and self._processor):
            return tokens, ()
        placeholder = self._tokenizer.decode([self._token])
        places = _places_of(self._marker, tokens)
        if len(places) != len(files) or places[-1] == len(tokens) - 1:
            why = "the chat template must show each image once, and not last of all"
            marker = self._tokenizer.decode([self._marker])
            raise InvalidRequest("messages", f"have {len(files)} image(s) and {len(places)} of {marker}: {why}")
        if sum(map(len, files)) > MAX_IMAGE_BYTES:
            raise InvalidRequest("messages", f"may have {MAX_IMAGE_BYTES >> 20} MiB of images in all")
        prompt = tokens[: places[0]]
        images = []
        for number, (data, place, end) in enumerate(zip(files, places, [*places[1:], len(tokens)], strict=True), 1):
            try:
                with _DECODING:
                    text, grid = self._processor.placeholders_for(data, placeholder)
            except ValueError as error:
                raise refusal(number, str(error)) from None
            following = tokens[place + 1 : end]
            # Line ends on both sides of a join are one token.
            if text.startswith("\n") and self._are_line_ends(prompt[-1:]):
                text = self._tokenizer.decode([prompt.pop()]) + text
            if text.endswith("\n") and self._are_line_ends(following[:1]):
                text += self._tokenizer.decode([following.pop(0)])
            image_tokens = self._tokenizer.encode(text, "messages", add_special_tokens=False)
            own_places = _places_of(self._token, image_tokens, len(prompt))
            images.append(Image(data, hashlib.sha256(data).digest(), own_places, grid))
            prompt += image_tokens + following
            if len(prompt) >= self._context:
                raise refusal(number, f"takes the prompt past this model's maximum context length of {self._context}")
        return prompt, tuple(images)

    def _are_line_ends(self, tokens: list[int]) -> bool:
        return set(self._tokenizer.decode(tokens)) == {"\n"}


def _places_of(wanted: int, tokens: list[int], first: int = 0) -> tuple[int, ...]:
    return tuple(at for at, token in enumerate(tokens, first) if token == wanted)

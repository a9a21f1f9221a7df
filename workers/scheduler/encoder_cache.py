"""Lets a prefill go as far as its images are encoded. An image whose KV is cached, or is sent here, never is."""

from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, wait

from ..core.encoding import Encoding
from ..core.mrope import grid_positions
from ..core.request import Image
from ..core.scheduler_output import ImageSlice
from .sequence import Sequence

_IDLE_WAIT_S = 0.01  # short, since new requests are read only between steps


class EncoderCacheManager:
    def __init__(self, encode: Callable[[Image, bytes], Encoding], looks_ahead: bool = False) -> None:
        """With `looks_ahead`, a token of an image sees all of that image."""
        self._looks_ahead = looks_ahead
        self._encode = encode
        self._encodings: dict[Sequence, dict[Image, Encoding]] = {}

    def num_ready_tokens(self, sequence: Sequence, num_new_tokens: int) -> int:
        """How many of its next tokens can be computed now. Starts to encode every image that lies ahead."""
        request = sequence.request
        start = sequence.num_computed_tokens + sequence.in_flight.num_scheduled
        started = self._encodings.get(sequence, {})
        encodings = {
            image: started.get(image) or self._encode(image, request.cache_namespace)
            for image in request.images
            if image.places[-1] >= start
        }
        self._encodings[sequence] = encodings
        for image, encoding in encodings.items():
            if not encoding.states.done() or encoding.states.exception():
                num_new_tokens = min(num_new_tokens, max(0, image.places[0] - start))
        return num_new_tokens

    def num_undivided_tokens(self, sequence: Sequence, num_new_tokens: int) -> int:
        """A chunk must not end inside an image that looks ahead. A cached prefix may: it was computed with the rest."""
        start = sequence.num_computed_tokens + sequence.in_flight.num_scheduled
        for image in sequence.request.images if self._looks_ahead else ():
            if image.places[0] < start + num_new_tokens <= image.places[-1]:
                return max(0, image.places[0] - start)
        return num_new_tokens

    def keep_only(self, sequences: list[Sequence]) -> None:
        self._encodings = {sequence: self._encodings[sequence] for sequence in sequences if sequence in self._encodings}

    def failures(self) -> list[tuple[Image, str]]:
        return [
            (image, f"an image could not be encoded: {error}")
            for image, encoding in self._all_encodings()
            if encoding.states.done() and (error := encoding.states.exception())
        ]

    def wait_briefly(self) -> None:
        unfinished = [encoding.states for _, encoding in self._all_encodings() if not encoding.states.done()]
        wait(unfinished, _IDLE_WAIT_S, FIRST_COMPLETED)

    def image_slice(self, index: int, sequence: Sequence, start: int, end: int) -> ImageSlice:
        """For the tokens from `start` to `end` of the step's sequence with this index."""
        offsets: list[int] = []
        states = []
        whole_images = []
        for image, encoding in self._encodings.get(sequence, {}).items():
            first = bisect_left(image.places, start)
            last = bisect_left(image.places, end)
            if first < last:
                offsets += [place - start for place in image.places[first:last]]
                states.append(encoding.states.result()[first:last])
                whole_images.append((image.places[first] - start, image.places[last - 1] + 1 - start))
        positions = grid_positions(sequence.request.images, start, end)
        width = states[0][0].numel() if states else 0
        return ImageSlice(index, offsets, states, width, positions.tobytes(), whole_images if self._looks_ahead else [])

    def _all_encodings(self) -> list[tuple[Image, Encoding]]:
        return [entry for encodings in self._encodings.values() for entry in encodings.items()]

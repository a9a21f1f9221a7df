"""Lets a prefill go as far as its images are encoded. One whose KV is cached, or comes from elsewhere, never is."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, wait

from ..core.encoding import Encoding
from ..core.mrope import grid_positions
from ..core.request import Image
from ..core.scheduler_output import ImageSlice
from .sequence import Sequence

_IDLE_WAIT_S = 0.01  # short, since new requests are read only between steps


class EncoderCacheManager:
    def __init__(self, encode: Callable[[Image, bytes], Encoding]) -> None:
        self._encode = encode
        self._held: dict[Sequence, dict[Image, Encoding]] = {}

    def ready_rows(self, sequence: Sequence, wanted: int) -> int:
        start = sequence.num_computed_tokens + sequence.launched
        held = self._held.get(sequence, {})
        request = sequence.request
        ahead = [image for image in request.images if image.places[-1] >= start]
        held = self._held[sequence] = {
            one: held.get(one) or self._encode(one, request.cache_namespace) for one in ahead
        }
        late = (image for image, one in held.items() if not one.states.done() or one.states.exception())
        return min([wanted, *(max(0, image.places[0] - start) for image in late)])

    def keep_only(self, prefilling: list[Sequence]) -> None:
        self._held = {one: self._held[one] for one in prefilling if one in self._held}

    def failures(self) -> Iterator[tuple[Image, str]]:
        for image, encoding in [entry for held in self._held.values() for entry in held.items()]:
            if encoding.states.done() and (error := encoding.states.exception()):
                yield image, f"an image could not be encoded: {error}"

    def rest(self) -> None:
        pending = [one.states for held in self._held.values() for one in held.values() if not one.states.done()]
        wait(pending, _IDLE_WAIT_S, FIRST_COMPLETED)

    def overlay(self, segment: int, sequence: Sequence, start: int, end: int) -> ImageSlice:
        rows = list[int]()
        states = b""
        for image, encoding in self._held.get(sequence, {}).items():
            first = bisect_left(image.places, start)
            last = bisect_left(image.places, end)
            if first < last:
                rows += [place - start for place in image.places[first:last]]
                states += encoding.states.result()[first:last].tobytes()
        return ImageSlice(segment, rows, states, grid_positions(sequence.request.images, start, end).tobytes())

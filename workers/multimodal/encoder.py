"""Runs the vision tower on a thread of TP rank 0, so that no step waits for it."""

import weakref
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor, nn

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.opening import open_weights
from ..core.encoding import Encoding
from ..core.request import Image
from ..layers.weight_loader import WeightLoader
from .vision_adapters import ImageProcessor

_KEPT_BYTES = 256 << 20  # of states, for when the KV that was made of them has gone

_Key = tuple[bytes, bytes]


class Encoder:
    """Each image is encoded alone, so its states do not depend on any other."""

    def __init__(self, checkpoint: Checkpoint, load_format: str, loader: WeightLoader, threads: int) -> None:
        self._processor = ImageProcessor(checkpoint)
        weights = open_weights(checkpoint, load_format)
        device = loader.ops.device
        dtype = self._dtype = loader.dtype if device.type == "cuda" else torch.float32
        with device:
            tower = self._processor.adapter.new_tower()
        for prefix, module in tower.items():
            shapes = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
            tensors = {
                name: weights.take(prefix + name, size).to(device, dtype, copy=True) for name, size in shapes.items()
            }
            module.eval().load_state_dict(tensors, assign=True)
            weights.check_all_taken(prefix)
            loader.mesh.heartbeat.beat()
        self._tower: list[nn.Module] = list(tower.values())
        self._thread = ThreadPoolExecutor(1, "outrider-vision", _fix_threads, (threads,))
        self._wanted: weakref.WeakValueDictionary[_Key, Encoding] = weakref.WeakValueDictionary()
        self._kept: OrderedDict[_Key, Tensor] = OrderedDict()  # only that thread touches it

    def start(self, image: Image, namespace: bytes) -> Encoding:
        """Tenants share nothing, or the time would tell one of them which images another has sent."""
        key = namespace, image.digest
        if (encoding := self._wanted.get(key)) is None:
            encoding = self._wanted[key] = Encoding(Future())
            encoding.states = self._thread.submit(self._states_of, key, image, weakref.ref(encoding))
        return encoding

    @torch.no_grad()
    def _states_of(self, key: _Key, image: Image, wanted: weakref.ref[Encoding]) -> Tensor:
        if key not in self._kept:
            pieces = []
            for piece in (
                self._processor.adapter.encode(self._processor.inputs_for(image.data), *self._tower) if wanted() else ()
            ):
                pieces.append(piece.to(self._dtype))
                if not wanted():
                    break
            if not wanted():
                return torch.empty(0)
            self._kept[key] = torch.cat(pieces)
        self._kept.move_to_end(key)
        states = self._kept[key]
        while sum(kept.nbytes for kept in self._kept.values()) > _KEPT_BYTES:
            self._kept.popitem(last=False)
        if len(states) != len(image.places):
            raise ValueError(f"it gave {len(states)} states for {len(image.places)} placeholders")
        return states


def _fix_threads(count: int) -> None:
    """The bits depend on it. A thread's first question to torch takes over the count that any other thread last set."""
    torch.get_num_threads()
    torch.set_num_threads(count)

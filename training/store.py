"""One worker's samples on disk. They are read one at a time, and the oldest make room for new ones."""

import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..workers.core.errors import StartupError
from .sample import TrainingSample
from .work_folder import replacing

_SHARD_BYTES = 256 << 20


class SampleShard:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.bytes = path.stat().st_size
        try:
            with safe_open(path, "pt") as file:
                lengths, self._prompt_lengths, self._first_own = file.get_tensor("lengths").T.tolist()
                self.tokens: Sequence[Tensor] = file.get_tensor("tokens").clone().split(lengths)
        except SafetensorError as error:
            raise StartupError(f"{path} is damaged; remove it to go on without it ({error})") from None

    @staticmethod
    def write(path: Path, samples: Sequence[TrainingSample]) -> "SampleShard":
        tensors = {f"states.{index}": sample.states for index, sample in enumerate(samples)}
        tensors["tokens"] = torch.cat([sample.tokens for sample in samples])
        tensors["lengths"] = torch.tensor(
            [[len(sample.tokens), sample.prompt_length, sample.first_own] for sample in samples]
        )
        with replacing(path) as partial:
            save_file(tensors, partial)
        return SampleShard(path)

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> TrainingSample:
        tokens = self.tokens[index]
        with safe_open(self.path, "pt") as file:
            states = file.get_tensor(f"states.{index}")
        return TrainingSample(tokens, states, self._prompt_lengths[index], self._first_own[index])

    def own_tokens(self) -> Tensor:
        return torch.cat([tokens[first:] for tokens, first in zip(self.tokens, self._first_own, strict=True)])


class SampleStore:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder
        self.max_bytes = max_bytes
        self._held_out_file = folder / "held-out.safetensors"
        self._shards = [SampleShard(path) for path in sorted(folder.glob("replies-*.safetensors"))]
        self._held_out = SampleShard(self._held_out_file) if self._held_out_file.exists() else None

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    @property
    def has_held_out(self) -> bool:
        return self._held_out is not None

    def hold_out(self, samples: Sequence[TrainingSample]) -> None:
        self._held_out = SampleShard.write(self._held_out_file, samples)

    def held_out(self) -> Iterator[TrainingSample]:
        assert self._held_out
        return (self._held_out[index] for index in range(len(self._held_out)))

    def add(self, samples: Sequence[TrainingSample]) -> None:
        number = int(self._shards[-1].path.stem.removeprefix("replies-")) + 1 if self._shards else 0
        room = self.max_bytes - sum(sample.states.nbytes for sample in samples)
        while self._shards and sum(shard.bytes for shard in self._shards) > room:
            self._shards.pop(0).path.unlink()
        self._shards.append(SampleShard.write(self._folder / f"replies-{number:08}.safetensors", samples))

    def token_counts(self, vocab_size: int) -> Tensor:
        return torch.bincount(torch.cat([shard.own_tokens() for shard in self._shards]), minlength=vocab_size)

    def shuffled(self, rng: random.Random) -> Iterator[TrainingSample]:
        """Each sample once."""
        places = [(shard, index) for shard in self._shards for index in range(len(shard))]
        return (shard[index] for shard, index in rng.sample(places, len(places)))


class SampleIntake:
    """Gathers new samples into shards. Those that are held out are stored together, once all of them have ended."""

    def __init__(self, store: SampleStore) -> None:
        self._store = store
        self._unsaved = list[TrainingSample]()
        self._held_out = list[TrainingSample]()

    @property
    def kinds(self) -> set[bool]:
        """True is in it if any sample is held out, and False if any is not."""
        store = self._store
        present = {True: store.has_held_out or self._held_out, False: self._unsaved or len(store)}
        return {kind for kind, any_sample in present.items() if any_sample}

    def take(self, samples: Iterable[tuple[TrainingSample, bool]], held_out_is_whole: bool) -> int:
        """Returns the bytes of those that are not held out."""
        taken = 0
        for sample, is_held_out in samples:
            (self._held_out if is_held_out else self._unsaved).append(sample)
            taken += 0 if is_held_out else sample.states.nbytes
            if sum(sample.states.nbytes for sample in self._unsaved) >= min(_SHARD_BYTES, self._store.max_bytes // 8):
                self.flush()
        if held_out_is_whole and self._held_out:
            self._store.hold_out(self._held_out)
            self._held_out = []
        return taken

    def flush(self) -> None:
        if self._unsaved:
            self._store.add(self._unsaved)
            self._unsaved = []

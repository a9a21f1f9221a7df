"""A run from its checks to its result, in this process or on Ray."""

import hashlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from ..parallel.mesh import lone_mesh
from ..serve_app.text.tokenizer import require_tokenizer
from ..workers.checkpoint.checkpoint import Checkpoint
from ..workers.checkpoint.files import read_json
from ..workers.checkpoint.fingerprint import model_facts, weights_digest
from ..workers.core.errors import StartupError
from ..workers.engine.startup import pick_device
from .acceptance import HeadAcceptance
from .config import TrainingConfig
from .export import require_free
from .progress import showing_progress
from .prompts import Prompts
from .speedup import Speedup
from .work_folder import WorkFolder
from .worker import Worker

_SAMPLED_PIECES = 256
_PIECE_BYTES = 4096


@dataclass(frozen=True)
class TrainingResult:
    acceptance: HeadAcceptance
    speedup: Speedup


def train_head(config: TrainingConfig, prompts: Prompts | None, ray_address: str | None = None) -> TrainingResult:
    on_ray = config.num_workers > 1 or ray_address is not None
    folder = WorkFolder(config.work_dir)
    if on_ray and config.engine.tensor_parallel_size > 1:
        raise StartupError("each Ray worker has one device; use --tensor-parallel-size with one worker and no Ray")
    if on_ray and not all(map(find_spec, ("pandas", "pyarrow"))):
        raise StartupError("--num-workers and --ray-address need Ray Train: pip install 'ray[train]'")
    try:
        require_free(config.output)
        target = Checkpoint(config.engine)
        require_tokenizer(target.tokenizer_folder)
        engine = replace(
            config.engine, model=target.pinned_name, revision=target.revision, tokenizer=target.pinned_tokenizer
        )
        config = replace(config, engine=engine)
        config.output.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(config.output.parent, os.W_OK):
            raise StartupError(f"cannot write to {config.output.parent}")
        with folder.claimed(identity_of(config, target, prompts), details_of(config, target)), showing_progress():
            if on_ray:
                from .ray_workers import run_on_ray

                run_on_ray(config, prompts, ray_address)
            else:
                with _deferred_interrupts() as is_interrupted:
                    Worker(config, prompts, lone_mesh(pick_device(config.engine)), is_interrupted).run()
            result = read_json(folder.result)
    except OSError as error:
        raise StartupError(f"{error}; once that is mended, the same command goes on") from None
    return TrainingResult(HeadAcceptance(result["reached"]), Speedup(**result["speedup"]))


def identity_of(config: TrainingConfig, target: Checkpoint, prompts: Prompts | None) -> dict[str, Any]:
    """What stored replies and checkpoints depend on. A fine-tune saved over its older self is another model."""
    model = hashlib.sha256(repr((target.config, config.engine.hf_overrides)).encode())
    for path in target.weight_files():
        with path.open("rb") as file:
            for offset in range(0, size := path.stat().st_size, max(_PIECE_BYTES, size // _SAMPLED_PIECES)):
                model.update(os.pread(file.fileno(), _PIECE_BYTES, offset))
    return {
        "model": model.hexdigest(),
        "--data": prompts.digest if prompts else None,
        "--chat-template": config.chat_template,
        "--method": None if config.method == "eagle3" else config.method,
        "--num-workers": config.num_workers,
    }


def details_of(config: TrainingConfig, target: Checkpoint) -> dict[str, Any]:
    """What they also depend on, and a work folder may not have recorded yet."""
    return model_facts(config.engine, target) | {"the model's weights": weights_digest(target)}


@contextmanager
def _deferred_interrupts() -> Iterator[Callable[[], bool]]:
    """A first Ctrl-C or SIGTERM lets the step end and the run be saved. A second stops it at once."""
    asked = threading.Event()

    def handle(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    usual = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked.is_set
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)

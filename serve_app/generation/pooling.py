"""Makes an embedding of a prompt's hidden states, as the checkpoint's sentence-transformers files say."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...workers.checkpoint.checkpoint import Checkpoint
from ...workers.core.errors import InvalidRequest, StartupError
from ...workers.core.outputs import STATE_UNIT, PromptScores

_MODES = {"lasttoken": "last", "mean": "mean", "mean_tokens": "mean"}


@dataclass(frozen=True)
class Pooling:
    width: int
    mean: bool = False
    normalize: bool = True
    obstacle: str = ""  # the model still generates, so this is told only to those who want embeddings

    def check(self, dimensions: int | None) -> None:
        if self.obstacle:
            raise InvalidRequest("model", f"gives no embeddings here: {self.obstacle}")
        if dimensions is not None and not (isinstance(dimensions, int) and 1 <= dimensions <= self.width):
            raise InvalidRequest("dimensions", f"must be a whole number from 1 to {self.width}")

    def embedding(
        self, scores: PromptScores, num_tokens: int, dimensions: int | None, normalize: bool | None
    ) -> np.ndarray:
        vector = np.array(scores.hidden_state)
        if self.mean:
            vector = (vector + STATE_UNIT * np.array(scores.state_sum or 0, np.float64)) / num_tokens
        vector = vector[:dimensions]
        if self.normalize if normalize is None else normalize:
            vector /= max(float(np.linalg.norm(vector)), 1e-12)
        return vector.astype("<f4")


def read_pooling(checkpoint: Checkpoint, chosen: str) -> Pooling:
    width = checkpoint.model_config.hidden_size
    try:
        listed = checkpoint.optional_json("modules.json") or ()
        modules = {module["type"].rpartition(".")[2]: module["path"] for module in listed}
        settings = checkpoint.optional_json(f"{modules['Pooling']}/config.json") if "Pooling" in modules else None
        if chosen != "auto":
            modes = [chosen]
        elif "Pooling" in modules:
            modes = _modes_in(settings)
        else:
            modes = ["last"]
    except (StartupError, TypeError, KeyError, AttributeError):
        return Pooling(width, obstacle="its modules.json or its pooling config is missing a part, or is broken")
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        return Pooling(width, obstacle=f"its {', '.join(sorted(others))} module is not supported")
    if modes not in (["last"], ["mean"]):
        return Pooling(width, obstacle=f"it pools by {' and '.join(modes) or 'nothing'}; set pooling to last or mean")
    return Pooling(width, modes == ["mean"], normalize=not modules or "Normalize" in modules)


def _modes_in(settings: Any) -> list[str]:
    """Older files have a switch for each mode."""
    switched = [key.removeprefix("pooling_mode_") for key, on in settings.items() if "pooling_mode_" in key and on]
    named = settings.get("pooling_mode") or switched
    return [_MODES.get(mode, str(mode)) for mode in ([named] if isinstance(named, str) else named)]

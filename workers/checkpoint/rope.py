"""Rotary position embeddings: each scaling method as frequencies, a magnitude and a context length."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.errors import StartupError

_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    magnitude: float
    context_length: int
    axes: tuple[int, ...] = ()  # for each frequency, if a position is a time, a row and a column
    short: "Rope | None" = None  # LongRoPE's, for a context that it covers. A switch in a sequence would spoil its KV.

    def unrotated(self) -> "Rope":
        """For a layer with no positions: it turns one pair of elements, by 0."""
        return replace(self, frequencies=(0.0,), magnitude=1.0)

    def table(self, positions: int) -> np.ndarray:
        """[positions, rotary_dim]: cosines, then sines. The angles are float32, as they were in training."""
        if self.short and positions <= self.short.context_length:
            return self.short.table(positions)
        try:
            with np.errstate(over="raise", invalid="raise"):
                angles = np.outer(np.arange(positions, dtype=np.float32), np.array(self.frequencies, dtype=np.float32))
                return np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * np.float32(self.magnitude)
        except FloatingPointError:
            raise StartupError("the model's rope settings give angles that are not finite") from None
        except MemoryError:
            raise StartupError(f"a context of {positions} tokens does not fit in memory; set max_model_len") from None


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def read_rope(config: dict[str, Any], head_dim: int, partial: bool) -> Rope:
    settings = rope_settings(config)
    kind = settings.get("rope_type") or settings.get("type") or "default"
    kind = "default" if kind == "mrope" and "mrope_section" in config else kind
    if kind not in _KINDS:
        raise StartupError(f"the rope type {kind!r} is not supported; these are: {', '.join(_KINDS)}")
    share = settings.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
    width = head_dim if kind == "proportional" else int(head_dim * share)
    if (width != head_dim and not partial) or width % 2 or not 0 < width <= head_dim:
        raise StartupError(f"a partial_rotary_factor of {share} is not supported for this model")
    if any(isinstance(value, dict) for value in settings.values()):
        raise StartupError("rope settings that differ by layer are not supported")

    theta = settings.get("rope_theta") or config.get("rope_theta") or 10000.0
    context = config["max_position_embeddings"]
    original = "original_max_position_embeddings"
    trained = config.get(original) or settings.get(original) or context
    frequencies = float(theta) ** -(np.arange(0, width, 2) / width)
    if divisors := settings.get("frequency_divisors"):  # how a GGUF file states Llama 3's scaling
        if len(divisors) != len(frequencies) or not all(divisor > 0 for divisor in divisors):
            raise StartupError(f"the rope needs a positive divisor for each of its {len(frequencies)} frequencies")
        frequencies /= divisors
    axes = _axes(config, settings, len(frequencies))
    if kind == "default":
        return Rope(tuple(frequencies), 1.0, context, axes)
    if kind == "proportional":  # the slower pairs do not turn at all
        frequencies[int(share * head_dim // 2) :] = 0
        return Rope(tuple(frequencies / settings.get("factor", 1.0)), 1.0, context, axes)
    if kind == "longrope":
        return _long_rope(settings, frequencies, context, trained)

    # Each method slows some share of every frequency by `factor`.
    try:
        factor = settings["factor"] or context / trained
        if kind == "linear":
            slowed = np.ones_like(frequencies)
            magnitude = 1.0
        elif kind == "llama3":
            turns = trained * frequencies / (2 * math.pi)
            low = settings["low_freq_factor"]
            high = settings["high_freq_factor"]
            slowed = np.clip((high - turns) / (high - low or 1e-9), 0, 1)
            magnitude = 1.0
        else:
            slowed = _yarn_ramp(settings, width, theta, trained)
            magnitude = _yarn_magnitude(settings, factor)
    except KeyError as error:
        raise StartupError(f"config.json's {kind} rope settings lack {error}") from None
    if kind != "llama3":  # whose configs always state the extended length
        context = max(context, int(trained * factor))
    return Rope(tuple(frequencies * (1 - slowed + slowed / factor)), magnitude, context, axes)


def _long_rope(settings: dict[str, Any], frequencies: np.ndarray, context: int, trained: int) -> Rope:
    short, long = (np.array(settings.get(name) or (), float) for name in ("short_factor", "long_factor"))
    if not all(factors.shape == frequencies.shape and (factors > 0).all() for factors in (short, long)):
        raise StartupError(f"the rope type 'longrope' needs {len(frequencies)} positive short and long factors")
    factor = max(1.0, settings.get("factor") or context / trained)
    magnitude = settings.get("attention_factor") or math.sqrt(1 + math.log(factor, trained))
    short_rope = Rope(tuple(frequencies / short), magnitude, trained)
    return Rope(tuple(frequencies / long), magnitude, context, short=short_rope)


def _axes(config: dict[str, Any], settings: dict[str, Any], count: int) -> tuple[int, ...]:
    """Only a model with a vision tower has `mrope_section` at the top. For text, all three axes are one."""
    if "mrope_section" not in config:
        return ()
    sections = settings.get("mrope_section") or config["mrope_section"]
    if sum(sections) != count:
        raise StartupError(f"config.json's mrope_section must add up to {count}")
    if not config.get("mrope_interleaved"):
        return tuple(index % 3 for index, size in enumerate(sections) for _ in range(size))
    if len(sections) != 3:
        raise StartupError("config.json's mrope_section must have three numbers")
    return tuple(index % 3 if index < 3 * sections[index % 3] else 0 for index in range(count))


def _yarn_ramp(settings: dict[str, Any], width: int, theta: float, trained: int) -> np.ndarray:
    def pair_that_turns(times: float) -> float:
        return width / 2 * math.log(trained / (2 * math.pi * times), theta)

    first = pair_that_turns(settings.get("beta_fast") or 32)
    last = pair_that_turns(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, width - 1)
    return np.clip((np.arange(width // 2) - first) / (last - first or 1e-3), 0, 1)


def _yarn_magnitude(settings: dict[str, Any], factor: float) -> float:
    if settings.get("attention_factor") is not None:
        return settings["attention_factor"]
    log_factor = 0.1 * math.log(max(factor, 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return (1 + log_factor * settings["mscale"]) / (1 + log_factor * settings["mscale_all_dim"])
    return 1 + log_factor

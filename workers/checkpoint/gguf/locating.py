"""Finds the GGUF file that a model's name means, and its other parts."""

import re
from pathlib import Path, PurePosixPath

from ...core.errors import StartupError
from ..repository import Repository

_USUAL_TAGS = ("Q4_K_M", "Q8_0")  # llama.cpp's choices, in its order
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_COMPANION = re.compile(r"mmproj|^(mtp|eagle3|dflash|dspark)-|(^|[-._])imatrix\.gguf$", re.IGNORECASE)
_OTHER_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_NAMES_SHOWN = 12


def split_model_name(name: str) -> tuple[str, str | None]:
    """A folder or a hub id, and the tag or the file's name if there is one."""
    path = Path(name).expanduser()
    if path.is_file():
        return str(path.parent), path.name
    if path.is_dir():
        return name, None
    location, colon, tag = name.rpartition(":")
    if colon and location and tag:
        return location, tag
    if name.endswith(".gguf"):
        raise StartupError(f"cannot load {name}: no such file. One on the hub is named as ORG/REPO:FILE.gguf")
    return name, None


def find_parts(repository: Repository, tag: str | None) -> list[Path]:
    """Fetches them. There are none if the model is of another format."""
    if tag is None:
        name = _untagged_model(repository)
    elif tag.endswith(".gguf") or repository.at_hand(tag):
        name = tag
    else:
        name = _tagged_model(repository, tag)
    return _fetch_parts(repository, name) if name else []


def _untagged_model(repository: Repository) -> str | None:
    if _has_other_weights([name for name in ("config.json", *_OTHER_WEIGHTS) if repository.at_hand(name)]):
        return None
    try:
        names = repository.file_names()
    except StartupError:
        return None  # some mirrors list nothing, and fetching config.json will tell what is wrong
    models = _models_in(names)
    if not models or _has_other_weights(names):
        return None
    if len(models) == 1:
        return models[0]
    for tag in _USUAL_TAGS:
        if model := _match(repository, models, tag):
            return model
    raise StartupError(f"{repository.name} has several GGUF models; name one as {repository.name}:TAG{_listed(models)}")


def _tagged_model(repository: Repository, tag: str) -> str:
    models = _models_in(repository.file_names())
    if model := _match(repository, models, tag):
        return model
    raise StartupError(f"{repository.name} has no GGUF file with the tag {tag}{_listed(models)}")


def _has_other_weights(names: list[str]) -> bool:
    """config.json alone says nothing, since many GGUF repositories have one."""
    return "config.json" in names and any(name in names for name in _OTHER_WEIGHTS)


def _models_in(names: list[str]) -> list[str]:
    """One file of each. A model that is there both whole and in parts is taken whole."""
    files = [name for name in names if name.endswith(".gguf") and not _COMPANION.search(PurePosixPath(name).name)]
    return list({_stem(name): name for name in sorted(files)}.values())


def _match(repository: Repository, models: list[str], tag: str) -> str | None:
    """A tag is a whole word, so F16 is not BF16. NAME-TAG goes before a variant such as NAME-UD-TAG."""
    word = re.compile(rf"(?<![^-./]){re.escape(tag)}(?![^-./])", re.IGNORECASE)
    rests = {model: word.sub("", PurePosixPath(_stem(model)).name) for model in models if word.search(_stem(model))}
    plainest = [model for model, rest in rests.items() if all(other.startswith(rest) for other in rests.values())]
    if rests and len(plainest) != 1:
        raise StartupError(f"several files of {repository.name} have the tag {tag}; name one{_listed(list(rests))}")
    return plainest[0] if plainest else None


def _fetch_parts(repository: Repository, name: str) -> list[Path]:
    names = [name]
    if numbered := _PART.search(name):
        count = numbered[1]
        names = [f"{_stem(name)}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1)] or names
    parts: list[Path] = []
    for part_name in names:
        part = repository.file(part_name) if parts else repository.pin(part_name)
        if part is None:
            role = f", which is one of the model's {len(names)} parts" if numbered else ""
            raise StartupError(f"{repository.name} lacks {part_name}{role}{repository.outage}")
        parts.append(part)
    return parts


def _stem(name: str) -> str:
    return _PART.sub("", name).removesuffix(".gguf")


def _listed(models: list[str]) -> str:
    more = f" and {len(models) - _NAMES_SHOWN} more" if len(models) > _NAMES_SHOWN else ""
    return f". It has {', '.join(models[:_NAMES_SHOWN])}{more}" if models else ""

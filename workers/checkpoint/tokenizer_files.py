"""Fetches a tokenizer's files, from beside the model or from where the setting `tokenizer` says."""

from ..core.errors import StartupError
from .repository import Repository

TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
OLDER_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "merges.txt")


def fetch_tokenizer(repository: Repository) -> None:
    for name in TOKENIZER_FILES + (() if repository.file("tokenizer.json") else OLDER_TOKENIZER_FILES):
        repository.file(name)


def open_tokenizer(name: str, cache_dir: str | None) -> Repository:
    """A folder or a hub repository that need hold nothing else."""
    repository = Repository(name, None, cache_dir)
    if not (repository.pin("tokenizer_config.json") or repository.pin("tokenizer.json")):
        raise StartupError(f"{name} has no tokenizer: it needs tokenizer.json")
    fetch_tokenizer(repository)
    return repository

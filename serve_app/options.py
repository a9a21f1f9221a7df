"""The server's settings, read the same way from flags, a config file or a Serve application's arguments."""

import difflib
import json
import os
from collections.abc import Mapping
from dataclasses import Field, dataclass, fields
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from ..workers.config import EngineConfig, SpeculativeConfig, require, setting
from ..workers.errors import StartupError
from .foreign_options import FOREIGN, FOREIGN_SPECULATION, Foreign

CONFIG_VERSION = 1
_MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    engine: EngineConfig
    notices: tuple[str, ...] = ()
    host: str = setting("127.0.0.1", "Address to listen on. Default: 127.0.0.1.")
    port: int = setting(8000, "Port to listen on. Default: 8000.")
    api_key: tuple[str, ...] = setting((), "Keys that clients must send, each with caches of its own.")
    admin_key: str | None = setting(None, "Key needed for /worker_status and for a priority above the default.")
    served_model_name: tuple[str, ...] = setting((), "Names of the model in the API. Default: MODEL.")
    chat_template: str | None = setting(None, "A Jinja chat template, or a file that holds one.")
    ray_address: str | None = setting(None, "Join this Ray cluster. Default: start a private Ray on loopback.")
    max_num_queued_reqs: int = setting(1024, "Requests that may wait beyond --max-num-seqs. Default: 1024.")

    def __post_init__(self) -> None:
        require(1 <= self.port <= 65535, "port", "from 1 to 65535", self.port)
        queued = self.max_num_queued_reqs
        require(0 <= queued <= 10**6, "max_num_queued_reqs", "from 0 to 1000000", queued)
        if any(key is not None and not key.strip() for key in (*self.api_key, self.admin_key)):
            raise StartupError("api_key and admin_key must not be empty")

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.engine.model,)


def _settings_of(config: Any) -> dict[str, Field[Any]]:
    return {field.name: field for field in fields(config) if "help" in field.metadata}


SETTINGS = _settings_of(ServerConfig) | _settings_of(EngineConfig)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_config_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
        if len(text) > _MAX_FILE_BYTES:
            raise StartupError(f"{path} is larger than 1 MiB, the limit for a config file")
        content = yaml.safe_load(text) or {}
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise StartupError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold `flag: value` lines")
    return {str(key).replace("-", "_"): value for key, value in content.items()}


def read_options(given: Mapping[str, Any]) -> ServerConfig:
    """Raises one error that names everything wrong, so that a long command line is fixed in one go."""
    options = {str(key).replace("-", "_"): value for key, value in given.items() if value is not None}
    problems: list[str] = []
    notices: list[str] = []
    if (version := options.pop("version", CONFIG_VERSION)) != CONFIG_VERSION:
        problems.append(f"the config has version {version!r}, and this release reads version {CONFIG_VERSION}")
    if not (model := options.pop("model", None)):
        problems.append("no model is given")
    if "api_key" not in options and os.environ.get("OUTRIDER_API_KEY"):
        options["api_key"] = os.environ["OUTRIDER_API_KEY"]
    for name in ("speculative_config", "hf_overrides"):
        if isinstance(options.get(name), str):
            options[name] = _parse_json(name, options[name], problems)
    if isinstance(speculation := options.get("speculative_config"), Mapping):
        known = {field.name: field for field in fields(SpeculativeConfig)}
        checked = _check(speculation, known, FOREIGN_SPECULATION, "speculative_config.", problems, notices)
        options["speculative_config"] = checked
    values = _check(
        {key: value for key, value in options.items() if value is not None}, SETTINGS, FOREIGN, "--", problems, notices
    )
    if problems:
        raise StartupError("; ".join(problems))

    engine = {name: values.pop(name) for name in _settings_of(EngineConfig) if name in values}
    if "chat_template" in values:
        values["chat_template"] = read_chat_template(values["chat_template"])
    return ServerConfig(engine=EngineConfig(model=str(model), **engine), notices=tuple(notices), **values)


def _check(
    options: Mapping[str, Any],
    known: Mapping[str, Field[Any]],
    foreign: Mapping[str, Foreign],
    prefix: str,
    problems: list[str],
    notices: list[str],
) -> dict[str, Any]:
    def shown(name: str) -> str:
        return flag_of(name) if prefix == "--" else prefix + name

    values = {}
    for name, value in options.items():
        if name in known:
            try:
                values[name] = _convert(known[name].type, value)
            except ValidationError as error:
                first = error.errors()[0]
                cause = first.get("ctx", {}).get("error")
                problems.append(str(cause) if isinstance(cause, StartupError) else f"{shown(name)}: {first['msg']}")
        elif name in foreign:
            if foreign[name].matters(value):
                (problems if foreign[name].refused else notices).append(f"{shown(name)} {foreign[name].why}")
        else:
            close = difflib.get_close_matches(str(name), [*known, *foreign], n=1)
            problems.append(f"{shown(str(name))} is unknown" + (f" (did you mean {shown(close[0])}?)" if close else ""))
    return values


def _convert(kind: Any, value: Any) -> Any:
    if kind == tuple[str, ...]:
        # YAML reads a key such as 12345 as a number.
        value = [str(item) if type(item) is int else item for item in (value if isinstance(value, list) else [value])]
    elif kind == str | None and type(value) is int:
        value = str(value)
    return TypeAdapter(kind).validate_python(value)


def _parse_json(name: str, text: str, problems: list[str]) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        problems.append(f"{flag_of(name)} is not valid JSON: {error}")
        return None


def read_chat_template(template: str) -> str:
    if "{" in template:
        return template
    try:
        return Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"--chat-template is neither a template nor a readable file: {error}") from None

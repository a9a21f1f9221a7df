"""The server's settings, read the same way from flags, a config file or a Serve application's arguments."""

import contextlib
import difflib
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from ...workers.core.config import USUAL_ADAPTER_SLOTS, EngineConfig, SpeculativeConfig, require, require_count, setting
from ...workers.core.errors import StartupError
from ...workers.core.request import Adapter
from ...workers.kv_transfer.messages import Entrance
from ..text.reasoning import REASONING_PARSERS, check_reasoning_parser
from ..text.tools.parsers import TOOL_CALL_PARSERS
from .foreign_options import FOREIGN, FOREIGN_SPECULATION, SHORT_FLAGS, Foreign
from .keys import KEY_VARIABLES, is_loopback, keys_from_environment
from .llama_cpp_options import LLAMA_CPP
from .system_prompts_file import read_system_prompts

CONFIG_VERSION = 1
ANY_MODEL = "*"
LogLevel = Literal["debug", "info", "warning", "error"]
_JSON_SETTINGS = ("speculative_config", "hf_overrides", "default_chat_template_kwargs")
# A shell's or Compose's, Kubernetes', a template's, and a whole value that is a shell's or Windows'.
_VARIABLE = re.compile(r"\$\{[^{}]+\}|\$\(\w+\)|\{\{[^{}]+\}\}|^\$[A-Z][A-Z_]+$|^%[A-Z][A-Z_]+%$")


@dataclass(frozen=True)
class Size:
    least: int
    most: int


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    engine: EngineConfig
    notices: tuple[str, ...] = ()
    tasks: Mapping[str, str] = field(default_factory=dict)  # what the file of system prompts held at the start
    adapters: tuple[Adapter, ...] = ()  # what the folders of lora_modules held
    host: str = setting("127.0.0.1", "Address to listen on. Default: 127.0.0.1.")
    port: int = setting(8000, "Port to listen on. Default: 8000.")
    api_key: tuple[str, ...] = setting((), "Keys that clients must send, each with caches of its own.")
    admin_key: str | None = setting(
        None, "Key needed for /worker_status, /profile, loading adapters and a priority above the default."
    )
    allow_unauthenticated: bool = setting(False, "Listen beyond loopback with no API key, open to all who reach it.")
    allowed_origins: tuple[str, ...] = setting((), "Sites whose pages may call the API; '*' is all. Default: none.")
    ssl_keyfile: str | None = setting(None, "With --ssl-certfile, serve HTTPS.")
    ssl_certfile: str | None = setting(None, "The certificate of that key.")
    ssl_ca_certs: str | None = setting(None, "The certificates of its authority.")
    root_path: str = setting("", "The path under which a proxy shows the server.")
    served_model_name: tuple[str, ...] = setting((), "Names of the model in the API; '*' is any. Default: MODEL.")
    chat_template: str | None = setting(None, "A Jinja chat template, or a file that holds one.")
    default_chat_template_kwargs: dict[str, Any] | None = setting(
        None, "JSON of template variables, under a request's own."
    )
    system_prompts: str | None = setting(None, "A YAML or JSON file of prompts with pinned KV, picked by task_id.")
    lora_dir: str | None = setting(None, "Lets adapters be loaded at run time, from inside this folder.")
    allowed_media_domains: tuple[str, ...] = setting((), "Hosts that images may be fetched from. Default: none.")
    reasoning_parser: str | None = setting(
        None, f"{', '.join(REASONING_PARSERS)} or none. A server's default: as the chat template shows."
    )
    tool_call_parser: str | None = setting(
        None, f"{', '.join(TOOL_CALL_PARSERS)}. Default: as the chat template shows."
    )
    enable_auto_tool_choice: bool = setting(False, "Accepted as in vLLM; it is always on.")
    ray_address: str | None = setting(None, "Join this Ray cluster. Default: start a private Ray on loopback.")
    max_num_queued_reqs: int = setting(1024, "Requests that may wait beyond --max-num-seqs. Default: 1024.")
    num_replicas: int = setting(1, "Engines that share nothing, each of DP x TP ranks. Default: 1.")
    min_replicas: int | None = setting(None, "Scale with the load, down to so many replicas; may be 0. Default: 1.")
    max_replicas: int | None = setting(None, "Scale with the load, up to so many replicas.")
    target_ongoing_requests: float | None = setting(None, "For each DP rank. Default: 3/4 of --max-num-seqs.")
    upscale_delay: float = setting(10.0, "Seconds of too much load before a replica is added. Default: 10.")
    downscale_delay: float = setting(300.0, "Seconds of too little before one is removed. Default: 300.")
    num_ingress_replicas: int = setting(1, "Processes that parse, tokenize and route requests. Default: 1.")
    prefill_replicas: int = setting(0, "Replicas that only compute prompts. Default: none.")
    max_prefill_replicas: int | None = setting(None, "Scale those with their load, up to so many.")
    prefill_tensor_parallel_size: int | None = setting(None, "Their TP size. Default: that of the others.")
    pd_entrance: Entrance = setting("decode", "The side that begins a hand-off: decode (default) or prefill.")
    pd_min_prompt_tokens: int = setting(256, "With fewer uncached tokens, decode computes a prompt. Default: 256.")
    pd_timeout: float = setting(60.0, "Seconds with no progress after which a hand-off is given up. Default: 60.")
    log_level: LogLevel = setting("info", "warning leaves only refusals and failures; debug adds polls. Default: info.")
    drain_timeout: float = setting(60.0, "Seconds that requests get to end when a replica stops. Default: 60.")
    stall_timeout: float = setting(60.0, "Seconds with no progress after which a replica is replaced. Default: 60.")
    resume_timeout: float = setting(600.0, "Seconds that a lost replica's requests wait for another. Default: 600.")
    placement_timeout: float = setting(600.0, "Seconds that a replica waits for its devices. Default: 600.")

    def __post_init__(self) -> None:
        require_count("port", self.port, 1, 65535)
        require_count("max_num_queued_reqs", self.max_num_queued_reqs, 0, 10**6)
        for name in ("num_replicas", "max_replicas", "max_prefill_replicas", "num_ingress_replicas"):
            require_count(name, getattr(self, name), 1, 1024)
        require_count("min_replicas", self.min_replicas, 0, 1024)
        require_count("prefill_replicas", self.prefill_replicas, 0, 1024)
        require_count("prefill_tensor_parallel_size", self.prefill_tensor_parallel_size, 1, 128)
        require_count("pd_min_prompt_tokens", self.pd_min_prompt_tokens, 0, 2**24)
        for name in ("stall_timeout", "resume_timeout", "placement_timeout", "pd_timeout", "drain_timeout"):
            require(1 <= getattr(self, name) <= 86400, name, "from 1 to 86400 seconds", getattr(self, name))
        for name in ("upscale_delay", "downscale_delay"):
            require(0 <= getattr(self, name) <= 86400, name, "from 0 to 86400 seconds", getattr(self, name))
        target = self.target_ongoing_requests
        require(target is None or 0 < target <= 10**6, "target_ongoing_requests", "above 0 and up to a million", target)
        for host in self.allowed_media_domains:
            require(not set(host) & set("/* "), "allowed_media_domains", "whole host names such as example.com", host)
        self._check_sizes()
        require(
            re.fullmatch(r"(/[\w.~-]+)*", self.root_path) is not None,
            "root_path",
            "a path such as /llm",
            self.root_path,
        )
        if bool(self.ssl_keyfile) != bool(self.ssl_certfile) or (self.ssl_ca_certs and not self.ssl_keyfile):
            raise StartupError("--ssl-keyfile and --ssl-certfile go together")
        check_reasoning_parser(self.reasoning_parser)
        parsers = f"one of {', '.join(TOOL_CALL_PARSERS)}"
        parser = self.tool_call_parser
        require(parser is None or parser in TOOL_CALL_PARSERS, "tool_call_parser", parsers, parser)
        if any(key is not None and key.split() != [key] for key in (*self.api_key, self.admin_key)):
            raise StartupError("api_key and admin_key must not be empty or hold white space")

    def require_key_beyond_loopback(self) -> None:
        if not (self.api_key or self.allow_unauthenticated or is_loopback(self.host)):
            raise StartupError(
                f"the server would answer anyone who reaches {self.host or 'this machine'}. Set OUTRIDER_API_KEY, "
                "or --allow-unauthenticated if it is meant to be open"
            )

    def _check_sizes(self) -> None:
        if self.num_replicas > 1 and (self.min_replicas, self.max_replicas) != (None, None):
            raise StartupError("num_replicas fixes the number of replicas; leave it out to use min and max_replicas")
        if self.size.least > self.size.most:
            raise StartupError(f"min_replicas is {self.min_replicas}, which is above max_replicas")
        if self.prefill_size.least > self.prefill_size.most:
            raise StartupError(f"prefill_replicas is {self.prefill_replicas}, which is above max_prefill_replicas")
        if self.prefill_tensor_parallel_size and not self.prefill_size.most:
            raise StartupError("prefill_tensor_parallel_size needs prefill_replicas")

    @property
    def size(self) -> Size:
        least = self.num_replicas if self.min_replicas is None else self.min_replicas
        return Size(least, self.max_replicas or max(1, least))

    @property
    def prefill_size(self) -> Size:
        return Size(self.prefill_replicas, self.max_prefill_replicas or self.prefill_replicas)

    @property
    def decode_engine(self) -> EngineConfig:
        return replace(self.engine, role="decode") if self.prefill_size.most else self.engine

    @property
    def prefill_engine(self) -> EngineConfig | None:
        ranks = self.prefill_tensor_parallel_size or self.engine.tensor_parallel_size
        return replace(self.engine, role="prefill", tensor_parallel_size=ranks) if self.prefill_size.most else None

    @property
    def ranks(self) -> int:
        """At most."""
        prefilling = self.prefill_size.most * self.prefill_engine.layout.ranks if self.prefill_engine else 0
        return self.size.most * self.engine.layout.ranks + prefilling

    @property
    def model_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.served_model_name if name != ANY_MODEL) or (self.engine.model,)

    def answers_to(self, model_name: object) -> bool:
        """Some SDKs take what stands before a slash for a provider."""
        short_name = self.model_names[0].rstrip("/").rpartition("/")[2]
        if not model_name or model_name in (*self.model_names, short_name):
            return True
        return ANY_MODEL in self.served_model_name and str(model_name).isprintable()  # a reply repeats it


def _settings_of(config: Any) -> dict[str, Field[Any]]:
    return {setting.name: setting for setting in fields(config) if "help" in setting.metadata}


SETTINGS = _settings_of(ServerConfig) | _settings_of(EngineConfig)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def name_of(key: object) -> str:
    name = str(key).replace("-", "_")
    return SHORT_FLAGS.get(name, name)


def read_server_options(given: Mapping[str, Any], typed: Mapping[str, str] | None = None) -> ServerConfig:
    config = read_options({**keys_from_environment(list(map(name_of, given))), **given}, typed)
    if config.engine.speculative_config.acceptance == "simulated":
        raise StartupError("simulated acceptance gives meaningless replies; it is for `outrider bench engine`")
    return config


def read_options(given: Mapping[str, Any], typed: Mapping[str, str] | None = None) -> ServerConfig:
    """Raises one error that names everything wrong, so that a long command line is fixed in one go.

    `typed` has each setting's flag as the user spelt it.
    """
    typed = typed or {}
    dotted = {
        key: value for key, value in given.items() if "." in str(key) and name_of(key).split(".")[0] in _JSON_SETTINGS
    }
    named = [_without_no(name_of(key), value) for key, value in given.items() if key not in dotted]
    options = dict(named)
    counts = Counter(name for name, _ in named)
    problems = [f"{flag_of(name)} is given twice" for name, count in counts.items() if count > 1]
    # An unset variable in a template must not leave the server open.
    problems += [f"{flag_of(name)} is given, but empty" for name in KEY_VARIABLES if options.get(name, 1) in (None, [])]
    problems += filter(None, (_unexpanded_variable(name, value) for name, value in options.items()))
    options = {name: value for name, value in options.items() if value is not None}
    notices: list[str] = []
    if str(version := options.pop("version", CONFIG_VERSION)) != str(CONFIG_VERSION):
        problems.append(f"the config has version {version!r}, and this release reads version {CONFIG_VERSION}")
    if not (model := options.pop("model", None)):
        problems.append("no model is given")
    for name in _JSON_SETTINGS:
        if isinstance(options.get(name), str):
            options[name] = _parse_json(name, options[name], problems)
    for key, value in dotted.items():
        options = _with_value_at(options, name_of(key).split("."), value)
    if options.get("load_format") == "mistral":
        notices.append(f"--load-format mistral {FOREIGN['config_format'].why}")
        del options["load_format"]
    if isinstance(speculation := options.get("speculative_config"), Mapping):
        known = {setting.name: setting for setting in fields(SpeculativeConfig)}
        checked = _check(speculation, known, FOREIGN_SPECULATION, "speculative_config.{}".format, problems, notices)
        options["speculative_config"] = checked
    values = _check(
        options, SETTINGS, FOREIGN | LLAMA_CPP, lambda name: typed.get(name) or flag_of(name), problems, notices
    )
    if problems:
        raise StartupError("; ".join(problems))

    engine = {name: values.pop(name) for name in _settings_of(EngineConfig) if name in values}
    if "chat_template" in values:
        values["chat_template"] = read_chat_template(values["chat_template"])
    if "lora_dir" in values:
        if not (values["lora_dir"] and (folder := Path(values["lora_dir"]).expanduser().resolve()).is_dir()):
            raise StartupError(f"--lora-dir: {values['lora_dir']!r} is not a folder")
        values["lora_dir"] = str(folder)
        engine = {"max_loras": USUAL_ADAPTER_SLOTS} | engine
    if "system_prompts" in values:
        values["tasks"] = read_system_prompts(values["system_prompts"])
    try:
        return ServerConfig(engine=EngineConfig(model=str(model), **engine), notices=tuple(notices), **values)
    except StartupError as error:
        name, _, problem = str(error).partition(" ")
        if typed.get(name, flag_of(name)) == flag_of(name):
            raise
        raise StartupError(f"{typed[name]} ({flag_of(name)}) {problem}") from None


def _without_no(name: str, value: Any) -> tuple[str, Any]:
    """A config file may spell a switch as its flag does."""
    switch = name.removeprefix("no_")
    is_switch = SETTINGS[switch].type in (bool, bool | None) if switch in SETTINGS else switch in FOREIGN
    return (switch, not value) if switch != name and is_switch and isinstance(value, bool) else (name, value)


def _with_value_at(settings: Any, path: list[str], value: Any) -> Any:
    """As vLLM reads `--speculative-config.method ngram`: the value is JSON if it can be."""
    if path:
        settings = settings if isinstance(settings, Mapping) else {}
        return {**settings, path[0]: _with_value_at(settings.get(path[0]), path[1:], value)}
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def _unexpanded_variable(name: str, value: Any) -> str | None:
    """Taken as it is, `${KEY}` would be a key that everyone can guess."""
    if name in ("chat_template", *_JSON_SETTINGS):  # braces belong in these
        return None
    for text in value if isinstance(value, list) else [value]:
        if isinstance(text, str) and (variable := _VARIABLE.search(text)):
            remedy = f"leave it out, and set {KEY_VARIABLES[name][0]}" if name in KEY_VARIABLES else "give its value"
            return f"{flag_of(name)} holds {variable[0]}, but variables are not expanded here; {remedy}"
    return None


def _check(
    options: Mapping[str, Any],
    known: Mapping[str, Field[Any]],
    foreign: Mapping[str, Foreign],
    shown: Callable[[str], str],
    problems: list[str],
    notices: list[str],
) -> dict[str, Any]:
    values = {}
    for key, value in options.items():
        if value is None:
            continue
        if (name := name_of(key)) in known:
            try:
                values[name] = _convert(name, known[name].type, value)
            except ValidationError as error:
                first = error.errors()[0]
                cause = first.get("ctx", {}).get("error")
                problems.append(str(cause) if isinstance(cause, StartupError) else f"{shown(name)}: {first['msg']}")
        elif name in foreign:
            if foreign[name].matters(value):
                (problems if foreign[name].refused else notices).append(f"{shown(name)} {foreign[name].why}")
        else:
            close = difflib.get_close_matches(name, [*known, *foreign], n=1)
            problems.append(f"{shown(name)} is unknown" + (f" (did you mean {shown(close[0])}?)" if close else ""))
    return values


def _convert(name: str, kind: Any, value: Any) -> Any:
    if name == "allowed_origins":  # vLLM takes a JSON list
        value = [origin for text in (value if isinstance(value, list) else [value]) for origin in _listed_in(str(text))]
    elif kind == tuple[str, ...] and not isinstance(value, list):
        value = [value]
    elif name == "log_level":
        value = str(value).lower()
    elif name == "max_model_len" and str(value) in ("-1", "auto"):  # vLLM's spellings
        value = None
    elif kind == int | None and (short := re.fullmatch(r"(\d{1,9})([kKmM])", str(value))):
        value = int(short[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[short[2]]
    return TypeAdapter(kind).validate_python(value)


def _listed_in(text: str) -> list[str]:
    return re.findall(r'"([^"]*)"', text) if text.startswith("[") else [text]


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

"""`outrider check-config`: finds a file's mistakes before a cluster does. It contacts nothing."""

import codecs
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from ....workers.core.errors import CommandError, StartupError
from ...console.terminal import printable, say
from ...settings.config_file import parsing, read_config_file, read_yaml_bytes, refuse_repeated_keys
from ...settings.options import read_server_options
from .ray_configs import Findings, as_keys, check_launcher_config, check_ray_service, check_serve_config

_MAX_VALUES = 100_000  # YAML's aliases let a small file stand for a huge or endless one
# Any of these keys tells a kind, so that a misspelt one does not hide it.
_KINDS = {
    "a KubeRay RayService": ({"apiVersion", "kind", "spec"}, check_ray_service),
    "a Ray cluster-launcher config": ({"cluster_name", "provider", "available_node_types"}, check_launcher_config),
    "a Ray Serve config": ({"applications", "http_options", "proxy_location"}, check_serve_config),
}


def check_config(file: Annotated[Path, typer.Argument(help="YAML for Outrider, Serve, `ray up` or KubeRay.")]) -> None:
    """Check a config file, misspelt keys included."""
    text = read_yaml_bytes(file)
    findings = Findings()
    content = _document_to_check(file, text)
    refuse_repeated_keys(file, text)
    if kind := next((kind for kind, (keys, _) in _KINDS.items() if keys & content.keys()), None):
        if kind != "a KubeRay RayService" and text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            findings.problems.append("Ray cannot read UTF-16; save it as UTF-8")
        _KINDS[kind][1](content, findings)
    else:
        kind = "a config of `outrider serve`"
        options = read_config_file(file)
        try:
            findings.notices += read_server_options({"model": "given on the command line"} | options).notices
        except StartupError as error:
            findings.problems.append(as_keys(error))
    for notice in findings.notices:
        say(f"notice: {notice}")
    if findings.problems:
        raise CommandError(f"{file}: {'; '.join(findings.problems)}")
    print(printable(f"{file} is valid as {kind}"))


def _document_to_check(file: Path, text: bytes) -> dict[Any, Any]:
    """A Kubernetes manifest may hold other objects beside its RayService."""
    with parsing(file):
        documents = [document for document in yaml.safe_load_all(text) if document is not None]
    if len(documents) > 1:
        documents = [
            document for document in documents if isinstance(document, dict) and document.get("kind") == "RayService"
        ]
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise CommandError(f"{file} must hold one config, as `key: value` lines")
    _require_bounded(file, documents[0])
    return documents[0]


def _require_bounded(file: Path, content: Any) -> None:
    values = [content]
    for value in values:
        values += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if len(values) > _MAX_VALUES:
            raise CommandError(f"{file} holds more than {_MAX_VALUES} values, the limit for a config file")

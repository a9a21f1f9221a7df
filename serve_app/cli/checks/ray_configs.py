"""Checks the files that Ray reads. Its own checks let most misspelt keys pass, and know nothing of ours."""

import json
import logging
import re
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import yaml
from pydantic import ValidationError

from ....workers.core.errors import StartupError
from ...settings.keys import is_loopback, refuse_keys_in_args
from ...settings.options import name_of, read_server_options
from .unknown_keys import open_schema, unknown_keys

_IMPORT_PATHS = ("outrider.serve_app:build_app", "outrider.serve_app.build_app")
_NOT_FOR_ARGS = {"host": "set http_options.host", "port": "set http_options.port", "ray_address": "remove it"}

# Only a cluster has the whole schema of a RayService, so these find near misses of the common keys.
_CONTAINER = open_schema(
    *("name", "image", "imagePullPolicy", "command", "args", "envFrom", "securityContext", "lifecycle"),
    *("livenessProbe", "readinessProbe", "startupProbe"),
    env=open_schema("name", "value", valueFrom=open_schema(secretKeyRef=open_schema("name", "key", "optional"))),
    ports=open_schema("name", "containerPort", "protocol"),
    resources=open_schema("limits", "requests"),
    volumeMounts=open_schema("name", "mountPath", "readOnly", "subPath", "subPathExpr"),
)
_POD = open_schema(
    "metadata",
    spec=open_schema(
        *("affinity", "imagePullSecrets", "nodeSelector", "securityContext", "serviceAccount", "serviceAccountName"),
        *("terminationGracePeriodSeconds", "tolerations"),
        containers=_CONTAINER,
        initContainers=_CONTAINER,
        volumes=open_schema("name", "configMap", "persistentVolumeClaim", "secret", emptyDir=open_schema("medium")),
    ),
)
_RAY_CLUSTER = open_schema(
    *("rayVersion", "enableInTreeAutoscaling", "gcsFaultToleranceOptions", "headServiceAnnotations"),
    authOptions=open_schema("mode", "secretName"),
    autoscalerOptions=open_schema("idleTimeoutSeconds", "upscalingMode", "resources", "image", "env", "version"),
    headGroupSpec=open_schema("rayStartParams", "serviceType", "headService", "enableIngress", template=_POD),
    workerGroupSpecs=open_schema(
        *("groupName", "replicas", "minReplicas", "maxReplicas", "numOfHosts", "idleTimeoutSeconds", "rayStartParams"),
        template=_POD,
    ),
)
_RAY_SERVICE = open_schema(
    *("apiVersion", "kind"),
    metadata=open_schema("name", "namespace", "labels", "annotations"),
    spec=open_schema("serveConfigV2", "serveService", "upgradeStrategy", rayClusterConfig=_RAY_CLUSTER),
)
_PROVIDER_KEYS_THAT_THE_SCHEMA_LACKS = ("coordinator_address", "external_head_ip", "use_external_head_ip")


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def check_serve_config(content: dict[Any, Any], findings: Findings, place: str = "") -> None:
    from ray.runtime_env import RuntimeEnv
    from ray.serve.schema import ServeDeploySchema

    schema = ServeDeploySchema.model_json_schema()
    schema["$defs"]["ServeApplicationSchema"]["properties"]["runtime_env"] = open_schema(*RuntimeEnv.known_fields)
    findings.problems += (unknown := [place + problem for problem in unknown_keys(content, schema)])
    try:
        config = ServeDeploySchema.model_validate(content)
    except ValidationError as error:
        # A key that is missing or not allowed is the other side of one that is misspelt.
        errors = [
            detail for detail in error.errors() if not (unknown and detail["type"] in ("missing", "extra_forbidden"))
        ]
        findings.problems += [f"{place}{_path(detail['loc'])}: {detail['msg']}" for detail in errors]
        return
    ours = {
        index: application
        for index, application in enumerate(config.applications)
        if application.import_path in _IMPORT_PATHS
    }
    if not ours:
        findings.problems.append(f"{place}applications has none whose import_path is {_IMPORT_PATHS[0]}")
    for index, application in ours.items():
        args = application.args
        where = f"{place}applications[{index}].args"
        names = [name_of(key) for key in args]
        findings.problems += [
            f"{where}.{name} has no effect; {_NOT_FOR_ARGS[name]}" for name in names if name in _NOT_FOR_ARGS
        ]
        try:
            refuse_keys_in_args(names)
            findings.notices += read_server_options(args).notices
        except StartupError as error:
            findings.problems.append(f"{where}: {as_keys(error)}")
        host = config.http_options.host
        is_meant_open = any(value for key, value in args.items() if name_of(key) == "allow_unauthenticated")
        if not (is_loopback(host or "") or is_meant_open):
            findings.notices.append(f"it listens on {host}, so to start it, set OUTRIDER_API_KEY where Ray starts")


def check_launcher_config(content: dict[Any, Any], findings: Findings) -> None:
    from ray.autoscaler._private.util import prepare_config, validate_config

    logging.getLogger(prepare_config.__module__).setLevel(logging.WARNING)
    schema = json.loads(resources.files("ray.autoscaler").joinpath("ray-schema.json").read_text())
    provider = schema["properties"]["provider"]
    provider["properties"] |= {key: {} for key in _PROVIDER_KEYS_THAT_THE_SCHEMA_LACKS}
    provider["additionalProperties"] = True
    schema["properties"]["min_workers"] = {}  # for one's own machines; Ray moves it before it checks
    if unknown := list(unknown_keys(content, schema)):
        findings.problems += unknown
        return
    given = content.get("provider")
    is_manual = isinstance(given, dict) and given.get("type") == "local" and "coordinator_address" not in given
    if is_manual and not content["provider"].keys() >= {"head_ip", "worker_ips"}:
        findings.problems.append("provider needs head_ip and worker_ips")  # Ray would print this and exit
        return
    try:
        validate_config(prepare_config(content))
    except KeyError as error:
        findings.problems.append(f"the key {error} is missing")
    except Exception as error:  # Ray raises many kinds
        where = _path(getattr(error, "absolute_path", ()))
        findings.problems.append(f"{where}: {getattr(error, 'message', error)}".removeprefix(": "))


def check_ray_service(content: dict[Any, Any], findings: Findings) -> None:
    findings.problems += unknown_keys(content, _RAY_SERVICE)
    try:
        serve_config = yaml.safe_load(content["spec"]["serveConfigV2"])
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        findings.problems.append(f"spec.serveConfigV2 is not YAML: {error}")
        return
    except (LookupError, TypeError, AttributeError):
        serve_config = None
    if content.get("kind") == "RayService" and isinstance(serve_config, dict):
        check_serve_config(serve_config, findings, "spec.serveConfigV2: ")
    elif not findings.problems:
        findings.problems.append("it needs `kind: RayService`, and a Serve config as the text of spec.serveConfigV2")


def as_keys(error: StartupError) -> str:
    """Our messages spell settings as flags, and a file has keys."""
    return re.sub(r"--([a-z][a-z0-9-]*)", lambda flag: name_of(flag[1]), str(error))


def _path(parts: Any) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).removeprefix(".")

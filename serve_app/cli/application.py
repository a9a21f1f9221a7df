"""Gets a model ready for Ray, and deploys and removes the Serve application."""

import asyncio
import contextlib
import logging
import os
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...parallel.ports import free_port
from ...parallel.topology import usable_cores
from ...workers.core.errors import StartupError
from ..console.terminal import say, stage
from ..settings.keys import is_loopback
from ..settings.options import ServerConfig

APPLICATION = "outrider"
_HEAD = "node:__internal_head__"  # a resource of the head node alone
_ANY_ADDRESS = ("0.0.0.0", "::", "")
_QUIET = {"enable_access_log": False}  # the ingress logs each generation itself
_TLS_FILES = ("ssl_keyfile", "ssl_certfile", "ssl_ca_certs")
_START_PERIOD_S = 0.25


def share_cores(server: ServerConfig) -> ServerConfig:
    """A replica's ranks share out a node's cores themselves, but know nothing of other replicas."""
    if server.ranks == server.engine.layout.ranks or server.engine.cpu_threads:
        return server
    return replace(server, engine=replace(server.engine, cpu_threads=max(1, usable_cores() // server.ranks)))


def fetch_model(server: ServerConfig) -> ServerConfig:
    """Returns the settings with the model pinned, so that every process and every restart loads the same files."""
    from ..deploy.pinning import pinned
    from ..deploy.preflight import check_model

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    checkpoint = check_model(server)
    server = pinned(server)
    for files in filter(None, (checkpoint, checkpoint.drafter)):
        # A cluster's ranks download a hub model themselves.
        if server.engine.load_format != "dummy" and not files.is_local and server.ray_address is None:
            say(f"Fetching {files.pinned_name} ...")  # no spinner: the download draws its own bar
            files.weight_files(allow_pickle=files is checkpoint.drafter)
    for notice in (*server.notices, *checkpoint.notices):
        say(f"notice: {notice}")
    cache = server.engine.download_dir
    speculation = server.engine.speculative_config
    if drafter := checkpoint.drafter:
        speculation = replace(speculation, model=drafter.pinned_name, revision=drafter.revision)
    engine = replace(
        server.engine,
        model=checkpoint.pinned_name,
        revision=checkpoint.revision,
        tokenizer=checkpoint.pinned_tokenizer,
        download_dir=cache and str(Path(cache).expanduser().resolve()),
        speculative_config=speculation,
    )
    names = tuple(dict.fromkeys((*server.model_names, *server.served_model_name)))
    return replace(server, engine=engine, served_model_name=names, notices=())


def deploy(server: ServerConfig) -> ServerConfig:
    """Returns the settings with the host and port that it listens on: a Serve that already runs keeps its own."""
    from ray import serve as ray_serve

    from ..deploy.deployments import bind
    from ..deploy.serve_instance import wait_for_proxies

    if server.ray_address is None:
        _check_gpus(server)
    logging.getLogger("ray.serve").addFilter(_concerns_user)
    try:
        server = _start_serve(server)
        target = ray_serve.RunTarget(bind(server), name=APPLICATION, logging_config=_QUIET)
        ray_serve.run_many([target], wait_for_applications_running=False)
        _wait_until_running()
        wait_for_proxies()
    except RuntimeError as error:
        raise StartupError(f"the server did not start: {error}") from None
    return server


def _concerns_user(record: logging.LogRecord) -> bool:
    """`call_replicas` uses each handle once, so it is no error that a handle gets no updates after that."""
    return record.levelno >= logging.ERROR and "event loop is not running" not in record.getMessage()


def _start_serve(asked: ServerConfig) -> ServerConfig:
    from ray import serve as ray_serve

    from ..deploy.serve_instance import at_serve_address

    on_every_node = is_loopback(asked.host) or asked.host in _ANY_ADDRESS  # only one node has any other address
    files = {name: os.path.abspath(file) for name in _TLS_FILES if (file := getattr(asked, name))}
    http_options = {"host": asked.host, "port": asked.port, "root_path": asked.root_path, **files}
    ray_serve.start("EveryNode" if on_every_node else "HeadOnly", http_options=http_options, logging_config=_QUIET)
    server = at_serve_address(asked)
    if (server.host, server.port) != (asked.host, asked.port):
        say(f"notice: Serve already runs on this cluster, and keeps its host {server.host} and port {server.port}")
    return server


def _wait_until_running() -> None:
    """Serve's own wait would sit through its retries, which go on for ever once one replica runs."""
    from ray import serve as ray_serve

    while True:
        application = ray_serve.status().applications.get(APPLICATION)
        if application is None:
            raise StartupError("the application was removed as it started")
        if application.status == "RUNNING":
            return
        messages = "\n".join(status.message for status in application.deployments.values())
        if reason := startup_failure(messages):
            raise StartupError(reason)
        if application.status == "DEPLOY_FAILED":
            say(messages)
            raise StartupError(f"the server did not start: {application.message}")
        time.sleep(_START_PERIOD_S)


def call_replicas(deployment: str, method: str, *arguments: object, timeout: float) -> list[Any]:
    from ray import serve as ray_serve

    async def call() -> list[Any]:  # a handle needs an event loop when Serve is tuned for throughput
        handle = ray_serve.get_deployment_handle(deployment, APPLICATION)
        return await handle.broadcast(method, *arguments).results_async(timeout_s=timeout)

    return asyncio.run(call())


def running_applications() -> list[str]:
    from ray import serve as ray_serve

    return list(ray_serve.status().applications)


def remove_application() -> None:
    from ray import serve as ray_serve

    ray_serve.delete(APPLICATION)
    if not running_applications():
        ray_serve.shutdown()  # frees the port


@contextlib.contextmanager
def application_at_head(server: ServerConfig, stage_name: str) -> Iterator[str]:
    """For a cluster with no other application. Gives a URL that every node can reach."""
    from ray import serve as ray_serve

    host = _head_node()["NodeManagerAddress"]
    ray_serve.shutdown()  # one that was left with no application would keep its host and port
    try:
        with stage(stage_name):
            server = replace(server, host=host)
            with contextlib.suppress(OSError):  # the head may be another machine
                server = replace(server, port=free_port(host))
            server = deploy(server)
        yield url_of(server)
    finally:
        remove_application()


def url_of(server: ServerConfig) -> str:
    """The head always has a proxy. Other nodes have one only while they hold a replica."""
    host = _head_node()["NodeManagerAddress"] if server.host in _ANY_ADDRESS else server.host
    scheme = "https" if server.ssl_certfile else "http"
    return f"{scheme}://[{host}]:{server.port}/v1" if ":" in host else f"{scheme}://{host}:{server.port}/v1"


def answers_only_at(server: ServerConfig) -> str | None:
    """The head's address, if the URL is for its loopback and this is another machine."""
    import ray

    head = _head_node()["NodeManagerAddress"]
    return head if is_loopback(server.host) and head != ray.util.get_node_ip_address() else None


def _head_node() -> dict[str, Any]:
    import ray

    return next(node for node in ray.nodes() if node["Alive"] and _HEAD in node["Resources"])


def _check_gpus(server: ServerConfig) -> None:
    """A private Ray never grows, so there is nothing to wait for."""
    from ..deploy.replica.placement import cluster_gpus

    gpus = cluster_gpus()
    if server.engine.device == "cuda" and not gpus:
        raise StartupError("device is cuda, but this machine has no GPU")
    if server.engine.device != "cpu" and 0 < gpus < server.ranks:
        raise StartupError(f"TP x DP x replicas needs {server.ranks} GPUs, but this machine has {gpus}")


def deployment_statuses() -> dict[str, Any]:
    from ray import serve as ray_serve

    application = ray_serve.status().applications.get(APPLICATION)
    return application.deployments if application else {}


def startup_failure(messages: str) -> str | None:
    """Serve hands a constructor's failure on only as the text of its traceback."""
    return next(reversed(re.findall(r"StartupError: (.*)", messages)), None)

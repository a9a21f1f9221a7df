"""`outrider serve`: check all that is quick to check, then start Ray and the deployments, and wait for Ctrl-C."""

import contextlib
import os
import signal
import ssl
from pathlib import Path
from typing import Annotated, Any

import typer

from ...parallel.ports import listen_on
from ...workers.core.errors import StartupError
from ..console.terminal import say, stage
from ..deploy.cluster import ray_at
from ..settings.config_file import read_config_file
from ..settings.options import SETTINGS, ServerConfig, read_server_options
from .application import (
    APPLICATION,
    answers_only_at,
    call_replicas,
    deploy,
    fetch_model,
    remove_application,
    running_applications,
    share_cores,
    url_of,
)
from .flags import given_settings, typed_flags, with_settings
from .supervisor import supervise

_SUMMARY_TIMEOUT_S = 30
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@with_settings(SETTINGS)
def serve(
    context: typer.Context,
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="A hub id, a folder or a GGUF file.", show_default=False)
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A YAML file of these flags. The command line wins.")
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", help="With --ray-address: exit, and leave it running.")] = False,
    **settings: Any,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs."""
    options = (read_config_file(config) if config else {}) | given_settings(context, settings)
    if not options.get("ray_address") and isinstance(options.get("hf_token"), str):
        os.environ["HF_TOKEN"] = options.pop("hf_token")  # a setting would be in Ray's logs
    server = read_server_options(options | ({"model": model} if model else {}), typed_flags(context))
    server.require_key_beyond_loopback()
    if server.ray_address is None:
        if detach:
            raise StartupError("--detach needs --ray-address: a private Ray ends with this command")
        _check_port(server.host, server.port)
        _check_certificate(server)
        server = share_cores(server)
    server = fetch_model(server)

    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _stop)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as cleanup:
        check_ray = cleanup.enter_context(ray_at(server.ray_address, server.ranks * (server.engine.cpu_threads or 1)))
        removal = cleanup.enter_context(contextlib.ExitStack())
        if server.ray_address:
            if APPLICATION in running_applications():
                raise StartupError(
                    f"the cluster at {server.ray_address} already runs an application named {APPLICATION}"
                )
            removal.callback(remove_application)
        signal.signal(signal.SIGTERM, _stop)  # Ray installs a handler of its own
        with stage("Loading the model and warming up (the first start also compiles the kernels)"):
            server = deploy(server)
        _announce(server)
        if detach:
            removal.pop_all()
            return
        try:
            signal.signal(signal.SIGTERM, _terminate)
            supervise(check_ray)
        except _Terminated:
            _drain(server.drain_timeout)
            _stop()


def _announce(server: ServerConfig) -> None:
    from ray.serve.exceptions import DeploymentUnavailableError

    from ..deploy.deployments import ENGINE, PREFILL

    for deployment in (ENGINE, PREFILL) if server.prefill_engine else (ENGINE,):
        with contextlib.suppress(DeploymentUnavailableError):  # it has been scaled to zero already
            for summary in dict.fromkeys(
                filter(None, call_replicas(deployment, "summary", timeout=_SUMMARY_TIMEOUT_S))
            ):
                say(f"{deployment}: {summary}")
    where = url_of(server)
    if head := answers_only_at(server):
        where += f" on the head node, {head}. To reach it from here, use --host 0.0.0.0 and a key"
    print(f"Outrider is serving {server.model_names[0]} at {where}", flush=True)


class _Terminated(BaseException):
    pass


def _terminate(*_: object) -> None:
    signal.signal(signal.SIGTERM, _stop)
    raise _Terminated


def _drain(timeout: float) -> None:
    from ..deploy.deployments import INGRESS

    say(f"Taking no more requests, and waiting up to {timeout:g} s for those that run ...")
    try:
        call_replicas(INGRESS, "drain", timeout=timeout)
    except Exception as error:  # whatever has become of Ray, the next thing is to stop
        say(f"warning: requests may be cut short: {error!r}")


def _stop(*_: object) -> None:
    for number in _STOP_SIGNALS:  # a second Ctrl-C must not cut the clean-up short
        signal.signal(number, signal.SIG_IGN)
    say("Stopping ...")
    raise KeyboardInterrupt


def _check_certificate(server: ServerConfig) -> None:
    if server.ssl_certfile is None:
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(server.ssl_certfile, server.ssl_keyfile, password="")
    except OSError as error:
        raise StartupError(f"cannot use --ssl-certfile and --ssl-keyfile: {error}") from None


def _check_port(host: str, port: int) -> None:
    try:
        listen_on(host, port).close()
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise StartupError(f"cannot listen on {host}, port {port}: {reason}. Pick another --port or --host") from None

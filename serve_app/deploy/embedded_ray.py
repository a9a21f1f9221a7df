"""A private Ray that talks to nothing but loopback, and leaves no process behind.

Left alone, a Ray head queries cloud metadata services, may post a usage report, and binds the machine's outside
address. The settings against that are read at import, so this module must be entered before Ray is imported.
"""

import contextlib
import logging
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from ...workers.core.errors import StartupError

_OBJECT_STORE_BYTES = 256 << 20  # tokens do not pass through it; Ray's default is a third of the memory


def loopback_environment(home: Path) -> dict[str, str]:
    """Settings for every process of a local cluster. `home` becomes their HOME."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")  # the only switch for the metadata queries
    token = home / ".ray" / "auth_token"
    token.parent.mkdir(mode=0o700)
    token.touch(mode=0o600)
    token.write_text(secrets.token_hex(32))
    keep_in_place = {
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),  # the hub's cache and token, and our compiled kernels
        "TRITON_HOME": str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    kept = {name: os.environ.get(name) or path for name, path in keep_in_place.items()}
    kept |= {
        name: os.path.expanduser(value)
        for name, value in os.environ.items()
        if name.startswith(("HF_", "NUMBA_", "TRITON_", "XDG_")) and value.startswith("~")
    }
    return kept | {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes the node's address 127.0.0.1
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }


_TUNING = {
    "RAY_worker_niceness": "0",
    # Whatever Ray does beside a step, it does on the kernels' cores: fewer thread hops, and less polling.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.4",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    # The console shows our lines, each time they come. Serve's stay in Ray's log folder.
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


@contextlib.contextmanager
def embedded_ray(cpus: int) -> Iterator[Callable[[], None]]:
    """Gives a function that raises once this Ray has died."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before its loopback settings were made")
    with tempfile.TemporaryDirectory(prefix="outrider-home-") as home:
        os.environ.update(_TUNING | dict(os.environ) | loopback_environment(Path(home)))
        import ray

        try:
            ray.init(
                address="local",
                num_cpus=cpus,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
            )
            daemons = {
                child.name(): child for child in psutil.Process().children() if child.name() in ("gcs_server", "raylet")
            }
            yield lambda: _check_alive(daemons)
        finally:
            _end_descendants()


def keep_replica_on_loopback() -> None:
    """Call from a replica's constructor. Serve then opens a gRPC port on every interface, with no setting for it."""
    import ray
    from ray.serve._private import replica

    add_port = getattr(replica, "add_port_to_grpc_server", None)
    if add_port and ray.util.get_node_ip_address() == "127.0.0.1":
        replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))


def _check_alive(daemons: dict[str, psutil.Process]) -> None:
    for name, daemon in daemons.items():
        if not daemon.is_running() or daemon.status() == psutil.STATUS_ZOMBIE:
            raise StartupError(f"Ray's {name} has died; its log is in /tmp/ray/session_latest/logs")


def _end_descendants() -> None:
    """Nothing in this Ray is worth a graceful exit, which takes Serve seconds."""
    import ray

    processes = psutil.Process().children(recursive=True)
    ray.shutdown()
    processes += psutil.Process().children(recursive=True)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=1)

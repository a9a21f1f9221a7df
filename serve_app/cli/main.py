"""The commands, and how their failures reach the user: as one line."""

import io
import sys
from typing import Annotated

import typer

from ... import __version__
from ...workers.core.errors import CommandError, InvalidRequest, StartupError
from ..console.terminal import say
from .bench.cluster import bench_cluster
from .bench.load import bench_engine, bench_serve
from .bench.shapes import bench_host, bench_kernels
from .bench.soak import bench_soak
from .chat import chat
from .checks.check_config import check_config
from .checks.doctor import doctor
from .flags import SettingsCommand
from .generate import generate
from .serve import serve
from .train_draft import train_draft

app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command(cls=SettingsCommand)(serve)
app.command(cls=SettingsCommand)(generate)
app.command(cls=SettingsCommand)(train_draft)
app.command()(chat)
app.command()(doctor)
app.command()(check_config)
bench = typer.Typer(help="Benchmarks.", rich_markup_mode=None)
bench.command("serve")(bench_serve)
bench.command("engine", cls=SettingsCommand)(bench_engine)
bench.command("cluster", cls=SettingsCommand)(bench_cluster)
bench.command("soak", cls=SettingsCommand)(bench_soak)
bench.command("kernels")(bench_kernels)
bench.command("host")(bench_host)
app.add_typer(bench, name="bench")


@app.callback(invoke_without_command=True)
def outrider(context: typer.Context, version: Annotated[bool, typer.Option("--version")] = False) -> None:
    """An LLM inference server built around speculative decoding."""
    if version or context.invoked_subcommand is None:
        print(__version__ if version else context.get_help())
        raise typer.Exit


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a reply may hold characters that the terminal's encoding lacks
    try:
        sys.exit(app(prog_name="outrider", standalone_mode=False))
    except (StartupError, InvalidRequest, CommandError) as error:
        say(f"error: {' '.join(str(error).split())}")
        sys.exit(1)
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except Exception as error:
        if not hasattr(error, "format_message"):  # the base class of usage errors differs between typer's versions
            raise
        say(f"error: {error.format_message()}")
        sys.exit(2)

"""Makes a flag of each setting, so that a setting is declared once, and sets aside the flags that are not ours."""

import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

from ...workers.core.config import EngineConfig
from ...workers.core.errors import CommandError
from ..settings.foreign_options import FOREIGN
from ..settings.llama_cpp_options import LLAMA_CPP, as_ours, is_alias
from ..settings.options import SETTINGS, flag_of, name_of
from .help_groups import GROUPS, value_name

OFFLINE_SETTINGS = [*(field.name for field in fields(EngineConfig) if field.name in SETTINGS), "chat_template"]
_Command = TypeVar("_Command", bound=Callable[..., None])
_FOREIGN_KEY = "outrider.foreign"
_TYPED_KEY = "outrider.typed"
_FLAG = re.compile(r"-(?![\d.])")  # and not a negative number
_SWITCHES = {name for name, foreign in (FOREIGN | LLAMA_CPP).items() if foreign.switch}


def with_settings(names: Iterable[str]) -> Callable[[_Command], _Command]:
    """The command's `**settings` become flags. Their values stay text, for `read_options` to check."""

    def declare(command: _Command) -> _Command:
        declared = [
            parameter
            for parameter in inspect.signature(command).parameters.values()
            if parameter.kind is not parameter.VAR_KEYWORD
        ]
        added = [_parameter(name) for name in names]
        command.__signature__ = inspect.Signature([*declared, *added])  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in (*declared, *added)}
        return command

    return declare


def given_settings(context: typer.Context, settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value not in (None, [])} | context.meta[_FOREIGN_KEY]


def typed_flags(context: typer.Context) -> dict[str, str]:
    return context.meta[_TYPED_KEY]


def _parameter(name: str) -> inspect.Parameter:
    setting = SETTINGS[name]
    flag = flag_of(name)
    kind: Any = bool if setting.type in (bool, bool | None) else list[str] if _takes_several(name) else str
    spelling = f"{flag}/--no-{flag[2:]}" if kind is bool else flag
    option = typer.Option(spelling, help=setting.metadata["help"], metavar=value_name(name), show_default=False)
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _takes_several(name: str) -> bool:
    return name in SETTINGS and SETTINGS[name].type == tuple[str, ...]


class SettingsCommand(TyperCommand):
    """Reads a command line as vLLM does: `--a_b` is `--a-b`, and `--api-key one two` gives two keys."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {
            flag: parameter
            for parameter in self.get_params(ctx)
            for flag in (*parameter.opts, *parameter.secondary_opts)
        }
        words = list(args)
        ours = []
        foreign: dict[str, Any] = {}
        typed: dict[str, str] = {}
        has_model = False
        while words:
            word = words.pop(0)
            if not _FLAG.match(word):
                ours.append(word)
                has_model = True
                continue
            spelling, equals, given = word.partition("=")
            name = name_of(spelling.lstrip("-"))
            values = [given] if equals else []
            if is_alias(name) or name == "model":
                value = _take_value(spelling, values, words)
                name, converted = as_ours(name, value) if is_alias(name) else (name, value)
                if converted is None:
                    continue
                values = [converted]
            typed[name] = spelling
            if name == "model":
                ours += values
                has_model = True
            elif option := options.get(flag_of(name)):
                if words and not values and not getattr(option, "is_flag", False):
                    values.append(words.pop(0))
                # Before the model, a second word could be the model.
                while has_model and _takes_several(name) and words and not _FLAG.match(words[0]):
                    values.append(words.pop(0))
                ours += [f"{flag_of(name)}={value}" for value in values] or [flag_of(name)]
            elif name.removeprefix("no_") in _SWITCHES:
                foreign[name.removeprefix("no_")] = not name.startswith("no_")
            else:
                while words and not _FLAG.match(words[0]) and (has_model or not values):
                    values.append(words.pop(0))
                foreign[name] = " ".join(values) or True
        ctx.meta[_FOREIGN_KEY] = foreign
        ctx.meta[_TYPED_KEY] = typed
        return super().parse_args(ctx, ours)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        records = {parameter.name: parameter.get_help_record(ctx) for parameter in self.get_params(ctx)}
        own = [name for name in records if name not in SETTINGS]
        for title, names in {"This command": own, **GROUPS}.items():
            if rows := [record for name in names if (record := records.get(name))]:
                with formatter.section(title):
                    formatter.write_dl(rows)


def _take_value(flag: str, attached: list[str], words: list[str]) -> str:
    if not attached and (not words or _FLAG.match(words[0])):
        raise CommandError(f"{flag} needs a value")
    return attached[0] if attached else words.pop(0)

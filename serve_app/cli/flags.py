"""Makes a flag of each setting, so that a setting is declared once, and sets aside the flags that are not ours."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

from ...workers.core.config import EngineConfig
from ..settings.foreign_options import FOREIGN
from ..settings.options import SETTINGS, flag_of, name_of

OFFLINE_SETTINGS = [*(field.name for field in fields(EngineConfig) if field.name in SETTINGS), "chat_template"]
_Command = TypeVar("_Command", bound=Callable[..., None])
_FOREIGN_KEY = "outrider.foreign"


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


def _parameter(name: str) -> inspect.Parameter:
    setting = SETTINGS[name]
    flag = flag_of(name)
    kind: Any = bool if setting.type in (bool, bool | None) else list[str] if _takes_several(name) else str
    spelling = f"{flag}/--no-{flag[2:]}" if kind is bool else flag
    option = typer.Option(spelling, help=setting.metadata["help"], metavar="VALUE", show_default=False)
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
        has_model = False
        while words:
            word = words.pop(0)
            if not word.startswith("-"):
                ours.append(word)
                has_model = True
                continue
            spelling, equals, value = word.partition("=")
            name = name_of(spelling.lstrip("-"))
            values = [value] if equals else []
            if option := options.get(flag_of(name)):
                if words and not equals and not getattr(option, "is_flag", False):
                    values.append(words.pop(0))
                # Before the model, a second word could be the model.
                while has_model and _takes_several(name) and words and not words[0].startswith("-"):
                    values.append(words.pop(0))
                ours += [f"{flag_of(name)}={value}" for value in values] or [flag_of(name)]
            elif name.removeprefix("no_") in FOREIGN and FOREIGN[name.removeprefix("no_")].switch:
                foreign[name.removeprefix("no_")] = not name.startswith("no_")
            else:
                while words and not words[0].startswith("-") and (has_model or not values):
                    values.append(words.pop(0))
                foreign[name] = " ".join(values) or True
        ctx.meta[_FOREIGN_KEY] = foreign
        return super().parse_args(ctx, ours)

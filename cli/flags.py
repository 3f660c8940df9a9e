"""Flags made from the fields of the trainer's settings, so that each is defined once."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any, TypeVar

import typer

from ..core.errors import flag
from ..trainer.options import Settings, duration
from ..trainer.study.settings import BUILT_IN

Command = TypeVar("Command", bound=Callable[..., None])
StudyArgument = Annotated[
    str | None,
    typer.Argument(metavar="[STUDY]", help=f"A TOML file, or one of: {', '.join(BUILT_IN)}. Default: quick."),
]


def with_flags(kind: type[Settings], only: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Give a command a flag for each option of this class, which it receives as text in `**flags`."""

    def decorate(command: Command) -> Command:
        parameters = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        for setting in (f for f in fields(kind) if f.metadata and (not only or f.name in only)):
            unit = "s" if setting.metadata["parse"] is duration else ""  # as it would have to be typed
            default = f"{setting.default:g}{unit}" if isinstance(setting.default, float) else setting.default
            help = setting.metadata["help"] + ("" if default is None else f" Default: {default}.")
            name, metavar = flag(setting.name), setting.metadata["metavar"]
            if metavar:
                typed: Any = Annotated[str | None, typer.Option(name, metavar=metavar, help=help)]
            else:
                typed = Annotated[bool | None, typer.Option(f"{name}/--no-{name[2:]}", help=help)]
            command.__annotations__[setting.name] = typed
            keyword = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(setting.name, keyword, default=None, annotation=typed))
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def pick(kind: type[Settings], flags: dict[str, Any]) -> dict[str, Any]:
    return {setting.name: flags[setting.name] for setting in fields(kind) if setting.name in flags}

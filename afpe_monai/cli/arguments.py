"""Registering commands, and keeping Fire from misreading their arguments."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fire.decorators import SetParseFn
from fire.parser import DefaultParseValue

from afpe_monai.errors import InputError, unknown_name

COMMANDS: dict[str, Callable[..., None]] = {}


def command(name: str, values: Sequence[str] = ()) -> Callable:
    """Register a command. Arguments stay text, so that a file may be called 1e3, except those in `values`."""

    def register(function: Callable[..., None]) -> Callable[..., None]:
        SetParseFn(str)(function)
        if values:
            SetParseFn(DefaultParseValue, *values)(function)
        COMMANDS[name] = function
        return function

    return register


def check_flags(arguments: Sequence[str]) -> None:
    """Fire would run the command first, and only then notice a mistyped flag."""
    if not arguments or arguments[0].startswith("-"):
        return
    if arguments[0] not in COMMANDS:
        raise unknown_name("command", arguments[0], COMMANDS)
    parameters = inspect.signature(COMMANDS[arguments[0]]).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    flags = [name for name, parameter in parameters.items() if parameter.kind is not parameter.VAR_POSITIONAL]
    for word, following in zip(arguments, [*arguments[1:], "--"], strict=True):
        name = word.removeprefix("--").split("=")[0].replace("-", "_")
        if not word.startswith("--") or name in ("", "help"):
            continue
        if name not in flags:
            raise unknown_name("option", name, flags)
        if "=" not in word and following.startswith("--") and parameters[name].annotation is not bool:
            raise InputError(f"--{name} needs a value.")


def given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def paths(texts: Sequence[str]) -> list[Path]:
    return [Path(text) for text in texts]


def optional_path(text: str | None) -> Path | None:
    return None if text is None else Path(text)

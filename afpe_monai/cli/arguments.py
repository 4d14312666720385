"""Turning a function's signature and docstring into a command's arguments and help."""

import argparse
import inspect
from collections.abc import Callable, Iterator, Sequence
from inspect import Parameter
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn, get_args

from fire import docstrings
from fire.parser import DefaultParseValue

from afpe_monai.errors import InputError, unknown_name

Command = Callable[..., None]
COMMANDS: dict[str, Command] = {}


def command(name: str) -> Callable[[Command], Command]:
    """Register a command. Arguments of type `str` or `Path` stay as typed, so that a file may be called 1e3.

    The others are read as `python -m monai.bundle` reads its settings. `**settings` takes any other option.
    """
    return lambda function: COMMANDS.setdefault(name, function)


def summary(function: Command) -> str:
    return docstrings.parse(function.__doc__).summary


def run_command(name: str, words: Sequence[str]) -> None:
    if name not in COMMANDS:
        raise unknown_name("command", name, COMMANDS)
    parser = _Parser(name, COMMANDS[name])
    parser.call(words)


def given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def words(text: str) -> list[str]:
    """The items of `a,b` or `[a,b]`."""
    return [word for part in text.strip("[]").split(",") if (word := part.strip(" '\""))]


class _Parser(argparse.ArgumentParser):
    def __init__(self, name: str, function: Command) -> None:
        super().__init__(f"afpe-monai {name}", description=summary(function), allow_abbrev=False)
        self.function = function
        self.positionals: list[Parameter] = []
        self.options: dict[str, Parameter] = {}
        meanings = {each.name: each.description for each in docstrings.parse(function.__doc__).args or ()}
        for parameter in inspect.signature(function).parameters.values():
            self._add(parameter, meanings[parameter.name])

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def call(self, words: Sequence[str]) -> None:
        values = vars(self.parse_intermixed_args(list(self._spell_out(words))))
        from afpe_monai.bundle.settings import check_as  # only now, since help and typing errors need none

        positional: list[Any] = []
        for parameter in self.positionals:
            value = values.pop(parameter.name)
            positional += value if parameter.kind is Parameter.VAR_POSITIONAL else [value]
        check_as("flag", **{name: values[name] for name in values if self._is_flag(name)})
        self.function(*positional, **values)

    def _add(self, parameter: Parameter, meaning: str) -> None:
        name, required = parameter.name, parameter.default is Parameter.empty
        shown = "" if required or parameter.default in (None, "", False) else f" Default: {parameter.default}"
        usual: dict[str, Any] = {"type": _reader(parameter), "help": (meaning + shown).replace("%", "%%")}
        if parameter.kind is Parameter.VAR_KEYWORD:
            self.epilog = meaning
        elif parameter.kind is Parameter.KEYWORD_ONLY:
            self.options[name] = parameter
            shape = {"nargs": "?", "metavar": "True"} if self._is_flag(name) else {}
            self.add_argument(f"--{name}", required=required, default=argparse.SUPPRESS, **shape, **usual)
        else:
            self.positionals.append(parameter)
            count = "*" if parameter.kind is Parameter.VAR_POSITIONAL else None if required else "?"
            default: list | None = [] if count == "*" else None
            self.add_argument(name, nargs=count, default=default, metavar=name.upper(), **usual)

    def _is_flag(self, name: str) -> bool:
        return name in self.options and self.options[name].annotation is bool

    def _spell_out(self, words: Sequence[str]) -> Iterator[str]:
        """Keep a bare flag from taking the next file as its value, and add the settings that are named."""
        settings = set()
        for word, following in pairwise([*words, ""]):
            if not word.startswith("--") or word in ("--", "--help"):
                yield word
                continue
            name, equals, value = word.removeprefix("--").partition("=")
            name = name.replace("-", "_")
            if name not in self.options and name not in settings:
                if self.epilog is None:
                    raise unknown_name("option", name, self.options)
                settings.add(name)
                self.add_argument(f"--{name}", nargs="?", const="True", help=argparse.SUPPRESS)
            if self._is_flag(name) and not equals and following.lower() not in ("true", "false"):
                equals, value = "=", "True"
            yield f"--{name}{equals}{value}"


def _reader(parameter: Parameter) -> Callable[[str], Any]:
    kind = next(iter(get_args(parameter.annotation)), parameter.annotation)
    return kind if kind in (str, Path) else DefaultParseValue

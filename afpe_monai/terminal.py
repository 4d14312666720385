"""What users type and read in a terminal."""

import logging
import os
import re
import shlex
import subprocess
import sys
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from types import TracebackType
from typing import Any

from fire.parser import DefaultParseValue
from tabulate import tabulate

from afpe_monai.errors import InputError, find_input_error

PRINTED_ROWS = 40
# For libraries with a log of their own, and for the processes that this one starts.
_QUIET_VARIABLES = {
    "PYTHONWARNINGS": "ignore",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HOLOSCAN_LOG_LEVEL": "ERROR",
}


def quiet_libraries() -> None:
    """Keep libraries' warnings from the terminal, unless AFPE_MONAI_DEBUG is set.

    Call it once logging is configured. This package's own warnings go through its logger, and stay.
    """
    if os.environ.get("AFPE_MONAI_DEBUG"):
        return
    if not sys.warnoptions:
        warnings.showwarning = lambda *_, **__: None  # A filter would not last: imports add their own.
    for name, value in _QUIET_VARIABLES.items():
        os.environ.setdefault(name, value)
    logging.getLogger("nibabel.global").addFilter(_is_for_users)  # It has a handler of its own.
    for handler in logging.getLogger().handlers:
        if type(handler) is logging.StreamHandler:  # Log files keep everything.
            handler.addFilter(_is_for_users)


def _is_for_users(record: logging.LogRecord) -> bool:
    package = record.name.partition(".")[0]
    # The readers of files also log what they go on to raise, or to repair.
    is_noise = record.levelno == logging.WARNING or package in ("pydicom", "nibabel")
    return package == "afpe_monai" or not is_noise


def typed_text(setting: str) -> str | None:
    """What was typed for `--setting`, before Fire read `1e3` as a number or `a#b` as `a` and a comment."""
    words = [part for word in sys.argv for part in (word.split("=", 1) if word.startswith("--") else [word])]
    following = {word.replace("-", "_"): text for word, text in pairwise(words)}.get(f"__{setting}")
    return None if following is None or following.startswith("--") else following


def words(text: str) -> list[str]:
    """The items of `a,b` or `[a,b]`."""
    return [word for part in text.strip("[]").split(",") if (word := part.strip(" '\""))]


def typed_names(text: str) -> Any:
    """One column's name, or those of `a,b`, as text. A name with a comma needs Python's `['a, left']`."""
    if text == "None" or re.match(r"[\[(]?\s*['\"]", text):
        return DefaultParseValue(text)
    names = [name.strip() for name in (text[1:-1] if re.fullmatch(r"\[.*\]", text) else text).split(",")]
    return names[0] if names == [text] else list(filter(None, names))


def typed_structures(text: str) -> Any:
    """`rv=600,lv=500` as a dictionary, `rv,lv` as a list, or either as Python writes it."""
    if text == "None" or text.startswith(("{", "[")):
        return DefaultParseValue(text)
    if "=" not in text:
        return words(text)
    pairs = [part.partition("=") for part in re.split(r",(?![^\[]*\])", text)]  # not within [2,3]
    values = {name.strip(): DefaultParseValue(value.strip()) for name, _, value in pairs if value}
    if len(values) < len(pairs):
        raise InputError(f"structures takes each name once, with its value, as in rv=1,lv=2; got {text!r}.")
    return values


def bundle_command(workflow: str, configs: Sequence[Path], *options: str) -> str:
    """A command that runs `configs`, to be pasted into this system's shell."""
    files = str([path.as_posix() for path in configs])
    if sys.platform == "win32":
        arguments = f'"{files}" {subprocess.list2cmdline(options)}'
    else:
        quoted = shlex.quote(files) if set(files) & set('"$`\\!') else f'"{files}"'
        arguments = f"{quoted} {shlex.join(options)}"
    return f"python -m monai.bundle run {workflow} --config_file {arguments}".rstrip()


def format_table(columns: Sequence[str], rows: Iterable[Sequence[str]], right: Sequence[bool] = ()) -> str:
    """Aligned columns, those marked `right` to the right. Control characters cannot reach the terminal."""
    lines = [
        ["".join(c if c.isprintable() else "?" for c in cell) for cell in row] for row in [columns, *rows]
    ]
    sides = ["right" if marked else "left" for marked in right]
    return tabulate(lines, tablefmt="plain", colalign=sides or None, disable_numparse=True)


def print_rows(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print the start of a table that is also written to a file."""
    more = f"\nand {len(rows) - PRINTED_ROWS} more" * (len(rows) > PRINTED_ROWS)
    with suppress(BrokenPipeError):  # As after `| head`. The file must still be written.
        print(format_table(columns, rows[:PRINTED_ROWS]) + more)


def shorten_errors() -> None:
    """Have `python -m monai.bundle` print an `InputError` as one message, without its wrappers."""
    main = getattr(sys.modules["__main__"], "__spec__", None)
    if main is not None and main.name == "monai.bundle.__main__" and not os.environ.get("AFPE_MONAI_DEBUG"):
        sys.excepthook = print_error


def print_error(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    cause = find_input_error(error) or _unknown_argument(error)
    if cause is not None:
        print(f"Error: {cause}", file=sys.stderr)
    elif isinstance(error, KeyboardInterrupt):
        print("Interrupted.", *getattr(error, "__notes__", ()), file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, traceback)


def _unknown_argument(error: BaseException) -> BaseException | None:
    """The `TypeError` behind a mistyped nested override, such as `--network_def#num_layer`."""
    cause = error.__cause__
    return cause if isinstance(cause, TypeError) and "unexpected keyword argument" in str(cause) else None

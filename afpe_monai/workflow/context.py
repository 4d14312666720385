"""What MONAI does not tell a config about the command that runs it, read from the call stack."""

import inspect
import os
import sys
from collections.abc import Iterator
from itertools import pairwise
from types import FrameType, TracebackType
from typing import Any

from monai.bundle import ConfigWorkflow

from afpe_monai.errors import InputError, find_input_error


def current_workflow() -> ConfigWorkflow:
    for frame in _frames():
        if isinstance(workflow := frame.f_locals.get("self"), ConfigWorkflow):
            return workflow
    raise InputError("This needs a ConfigWorkflow. Run the config with `python -m monai.bundle run`.")


def monai_call(name: str) -> dict[str, Any] | None:
    """The variables of `monai.bundle.<name>`, if that is what is running the config."""
    for frame in _frames():
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("monai.bundle.scripts", name):
            return frame.f_locals
    return None


def typed_text(setting: str) -> str | None:
    """What was typed for `--setting`, before Fire read `1e3` as a number or `a,b` as a tuple."""
    words = [part for word in sys.argv for part in (word.split("=", 1) if word.startswith("--") else [word])]
    following = dict(pairwise(words)).get(f"--{setting}")
    return None if following is None or following.startswith("--") else following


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


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back

"""What MONAI does not tell a config about the command that runs it, read from the call stack."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

import monai
from monai.bundle import ConfigWorkflow

from afpe_monai.errors import InputError


def current_workflow() -> ConfigWorkflow:
    for frame in _frames():
        if isinstance(workflow := frame.f_locals.get("self"), ConfigWorkflow):
            return workflow
    raise InputError("This needs a ConfigWorkflow. Run the config with `python -m monai.bundle run`.")


def monai_call(name: str, *variables: str) -> list[Any] | None:
    """Those variables of `monai.bundle.<name>`, if that is what is running the config."""
    code = inspect.unwrap(getattr(monai.bundle, name)).__code__
    for frame in _frames():
        if frame.f_code is code:
            if missing := [each for each in variables if each not in frame.f_locals]:
                raise InputError(
                    f"afpe-monai does not work with MONAI {monai.__version__}, whose monai.bundle.{name} "
                    f"has no {missing[0]}. Upgrade afpe-monai, or install MONAI 1.6."
                )
            return [frame.f_locals[each] for each in variables]
    return None


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
